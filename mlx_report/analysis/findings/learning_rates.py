"""Suggesting a learning rate: one that worked in a similar run, or else an estimate."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from mlx_report.analysis import comparability
from mlx_report.analysis.findings import advice
from mlx_report.analysis.findings.commands import make_retrain_action
from mlx_report.analysis.monitored_metrics import get_best_cost
from mlx_report.analysis.stored_results import read_verdict
from mlx_report.runs.layout import HEADER_FILE, RUNS_DIR
from mlx_report.runs.run import StoredRun
from mlx_report.utils.advice import Advice
from mlx_report.utils.messages import UsageError

DIVERGENCE_FACTOR = 0.1  # What to multiply the learning rate by after a divergence.

_LEARNING_RATE_KEYS = ("learning_rate", "lr")
# Runs count as similar even if they differ in these settings.
_IGNORED_SETTINGS = (*_LEARNING_RATE_KEYS, "iters", "epochs")
# Learning rates for a language model under mlx-lm, whose default is the lowest of these.
_LOW_RATE = 1e-5
_TYPICAL_RATE = 1e-4
_HIGH_RATE = 1e-3


class _RateTrial(NamedTuple):
    """A run's learning rate, and the factor by which it was off, or None if it worked."""

    run: StoredRun
    rate: float
    factor: float | None


class LearningRateAdvisor:
    """Suggests a learning rate for a run, from what happened in similar runs.

    A run's curves are read only when a similar run needs advice.

    Args:
        runs: The runs to learn from.
        get_factor: Returns what a run's learning rate should be multiplied by, or None if
            nothing was wrong with it.
        leader: The best run of a comparison. Its learning rate comes before any other.
    """

    def __init__(
        self,
        runs: Iterable[StoredRun],
        get_factor: Callable[[StoredRun], float | None],
        leader: StoredRun | None = None,
    ) -> None:
        self._leader = leader
        self._runs = runs
        self._get_factor = get_factor
        self._trials_by_config: dict[Hashable, list[_RateTrial]] = {}

    def suggest(self, run: StoredRun, factor: float) -> Advice:
        """Advise which learning rate to try next, with the command to do so if there is one.

        Args:
            run: The run whose learning rate seems wrong.
            factor: What its own curves suggest that the learning rate be multiplied by.
        """
        verb = "Raise" if factor > 1 else "Lower"
        if run.training_config.lr_schedule and advice.get_run_origin(run) == "launcher":
            multiple = max(factor, 1 / factor)
            return Advice(f"{verb} the values in lr_schedule by a factor of {multiple:.2g}.")
        rate = get_learning_rate(run)
        if not rate:
            return Advice(f"{verb} the learning rate.")

        trials = self._find_similar_trials(run)
        diverged_rates = [trial.rate for trial in trials if trial.factor == DIVERGENCE_FACTOR]
        ceiling = min(diverged_rates, default=rate * 100)
        successes = [trial for trial in trials if trial.factor is None]
        same_rate = [trial for trial in successes if trial.rate == rate]
        if factor > 1 and _find_trial_of_same_task(run, same_rate):
            return Advice("This learning rate worked in a similar run, so check the data.")

        limit = ceiling if factor > 1 else min(ceiling, rate)
        candidates = [*self._list_leading_trial(), *successes]
        other_rates = [trial for trial in candidates if trial.rate != rate and trial.rate < limit]
        if success := _find_trial_of_same_task(run, other_rates):
            suggested = f"{success.rate:g}"
            is_similar = success in successes
            reason = ", which worked in a similar run" if is_similar else ", as in the best run"
        else:
            suggested = f"{_estimate_better_rate(run, rate, factor, ceiling):.1g}"
            reason = ""
        verb = "Raise" if float(suggested) > rate else "Lower"
        action = make_retrain_action("To train again", run, {"--learning-rate": suggested})
        if action is not None:
            return Advice.combine(f"{verb} the learning rate to {suggested}{reason}.", action)
        if advice.uses_mlx_lm_flags(run):
            return Advice(f"Train again with --learning-rate {suggested}{reason}.")
        return Advice(f"{verb} the learning rate to about {suggested}{reason}.")

    def _list_leading_trial(self) -> list[_RateTrial]:
        """Return the leader's trial, unless it did not improve or its own rate seems wrong."""
        leader = self._leader
        if leader is None or not (leader.best and leader.best.step) or self._get_factor(leader):
            return []
        rate = get_learning_rate(leader)
        return [_RateTrial(leader, rate, None)] if rate else []

    @cached_property
    def _runs_by_config(self) -> dict[Hashable, list[StoredRun]]:
        groups = defaultdict(list)
        for run in self._runs:
            groups[comparability.make_config_key(run, ignore=_IGNORED_SETTINGS)].append(run)
        return groups

    def _find_similar_trials(self, run: StoredRun) -> list[_RateTrial]:
        """Return the similar runs whose learning rate clearly worked or failed, best first."""
        key = comparability.make_config_key(run, ignore=_IGNORED_SETTINGS)
        if key not in self._trials_by_config:
            trials = []
            for similar in self._runs_by_config[key]:
                trial = _RateTrial(similar, get_learning_rate(similar), self._get_factor(similar))
                if trial.rate and (trial.factor or _has_learned(similar)):
                    trials.append(trial)
            self._trials_by_config[key] = sorted(trials, key=_get_trial_cost)
        return self._trials_by_config[key]


def find_sibling_runs(run: StoredRun) -> Iterator[StoredRun]:
    """Yield the runs in a run's adapter folder, and in the folders next to that one."""
    with contextlib.suppress(OSError):
        for header in run.adapter_folder.resolve().parent.glob(f"*/{RUNS_DIR}/*/{HEADER_FILE}"):
            with contextlib.suppress(UsageError):
                yield StoredRun(header.parent)


def _find_trial_of_same_task(run: StoredRun, trials: list[_RateTrial]) -> _RateTrial | None:
    """Return the first trial that has the run's base model and data."""
    for trial in trials:
        if comparability.have_same_model_and_data([run, trial.run]):
            return trial
    return None


def _estimate_better_rate(run: StoredRun, rate: float, factor: float, ceiling: float) -> float:
    """Scale a learning rate by `factor`, but stay well below `ceiling`, which has diverged."""
    safe_limit = ceiling * DIVERGENCE_FACTOR if factor < 1 else ceiling / 3
    estimate = min(rate * factor, safe_limit, 1)
    if not advice.uses_mlx_lm_flags(run):
        return estimate
    # A run can also fail to learn because its learning rate is too high.
    if factor == DIVERGENCE_FACTOR or (factor > 1 and rate >= _HIGH_RATE):
        return min(estimate, _TYPICAL_RATE)
    return max(estimate, _LOW_RATE) if factor > 1 else estimate


def get_learning_rate(run: StoredRun) -> float:
    """Return the highest learning rate that a run reported, or else the configured one, or 0."""
    curves = [run.curve(key).finite() for key in _LEARNING_RATE_KEYS]
    rate = max(float(curve.values.max(initial=0)) for curve in curves)
    if not rate:
        configured = (run.config.get(key) for key in _LEARNING_RATE_KEYS)
        rate = next((value for value in configured if isinstance(value, float)), 0)
    return float(f"{rate:.6g}")


def _has_learned(run: StoredRun) -> bool:
    """Return whether a run ended normally, improved on step 0, and has no verdict against it."""
    if run.status not in ("finished", "stopped") or not (run.best and run.best.step):
        return False
    verdict = read_verdict(run)
    return verdict is None or verdict.is_worth_shipping


def _get_trial_cost(trial: _RateTrial) -> float:
    """Return the trial's best value, signed so that lower is better, or infinity without one."""
    cost = get_best_cost(trial.run)
    return float("inf") if cost is None else cost
