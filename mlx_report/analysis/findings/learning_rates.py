"""Which learning rate to advise: one that has worked beside the run, or else a guess."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from mlx_report.analysis import comparability
from mlx_report.analysis.findings import advice
from mlx_report.analysis.stored import read_verdict
from mlx_report.runs.layout import HEADER_FILE, RUNS_DIR
from mlx_report.runs.run import StoredRun
from mlx_report.utils.messages import UsageError

BLEW_UP = 0.1  # the factor that a divergence asks for

_NAMES = ("learning_rate", "lr")
_BESIDE_THE_POINT = (*_NAMES, "iters", "epochs")
# For a language model under mlx-lm, whose own default is the lowest of these.
_LOW, _USUAL, _HIGH = 1e-5, 1e-4, 1e-3


class _Trial(NamedTuple):
    """`factor` is None if nothing was wrong with its rate."""

    run: StoredRun
    rate: float
    factor: float | None


class Rates:
    """What some runs show of their rates. A run is read only when a like one needs advice."""

    def __init__(
        self, runs: Iterable[StoredRun], factor_of: Callable[[StoredRun], float | None]
    ) -> None:
        self._runs, self._factor_of = runs, factor_of
        self._trials: dict[Hashable, list[_Trial]] = {}

    def advice_for(self, run: StoredRun, factor: float) -> str:
        """`factor` is how many times as high its rate should be, by the look of its own curves."""
        verb, rate = "Raise" if factor > 1 else "Lower", _rate_of(run)
        if run.recipe.lr_schedule and advice.get_run_origin(run) == "launcher":
            return f"{verb} the rates in lr_schedule, about {max(factor, 1 / factor):g} times over."
        if not rate:
            return f"{verb} the learning rate."
        trials = self._trials_like(run)
        ceiling = min((each.rate for each in trials if each.factor == BLEW_UP), default=rate * 100)
        same = (each.run for each in trials if each.factor is None and each.rate == rate)
        if factor > 1 and any(comparability.have_one_task([run, each]) for each in same):
            return "This rate worked in a run beside it, so look at the data."
        worked = (each for each in trials if each.factor is None and rate != each.rate < ceiling)
        if trial := next((t for t in worked if comparability.have_one_task([run, t.run])), None):
            wanted, why = f"{trial.rate:g}", ", which worked in a run beside it"
        else:
            wanted, why = f"{_guess(run, rate, factor, ceiling):.1g}", ""
        if advice.has_flags(run):
            return f"Train again with --learning-rate {wanted}{why}."
        verb = "Raise" if float(wanted) > rate else "Lower"
        return f"{verb} the learning rate, to about {wanted}{why}."

    @cached_property
    def _by_setting(self) -> dict[Hashable, list[StoredRun]]:
        groups = defaultdict(list)
        for run in self._runs:
            groups[comparability.setting_key(run, but=_BESIDE_THE_POINT)].append(run)
        return groups

    def _trials_like(self, run: StoredRun) -> list[_Trial]:
        """The best first."""
        key = comparability.setting_key(run, but=_BESIDE_THE_POINT)
        if key not in self._trials:
            trials = (_Trial(r, _rate_of(r), self._factor_of(r)) for r in self._by_setting[key])
            telling = [t for t in trials if t.rate and (t.factor or _has_learned(t.run))]
            self._trials[key] = sorted(telling, key=_cost)
        return self._trials[key]


def runs_beside(run: StoredRun) -> Iterator[StoredRun]:
    """Those in its adapter folder, and in the folders next to that."""
    with contextlib.suppress(OSError):
        for header in run.adapter_folder.resolve().parent.glob(f"*/{RUNS_DIR}/*/{HEADER_FILE}"):
            with contextlib.suppress(UsageError):
                yield StoredRun(header.parent)


def _guess(run: StoredRun, rate: float, factor: float, ceiling: float) -> float:
    """Well below the lowest rate that has blown up."""
    wanted = min(rate * factor, ceiling * BLEW_UP if factor < 1 else ceiling / 3, 1)
    if not advice.has_flags(run):
        return wanted
    if factor == BLEW_UP or (factor > 1 and rate >= _HIGH):  # Too high a rate learns nothing too.
        return min(wanted, _USUAL)
    return max(wanted, _LOW) if factor > 1 else wanted


def _rate_of(run: StoredRun) -> float:
    """The highest that it reported, or else was given. It is 0 if it is not known."""
    reported = (float(run.curve(name).finite().values.max(initial=0)) for name in _NAMES)
    given = (value for name in _NAMES if isinstance(value := run.config.get(name), float))
    return float(f"{max(reported) or next(given, 0):.6g}")


def _has_learned(run: StoredRun) -> bool:
    if run.status not in ("finished", "stopped") or not (run.best and run.best.step):
        return False
    found = read_verdict(run)
    return found is None or found.is_worth_shipping


def _cost(trial: _Trial) -> float:
    objective, best = trial.run.objective, trial.run.best
    return objective.cost(best.value) if objective and best else float("inf")
