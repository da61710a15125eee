"""Choosing the objective that several runs are ranked by, and ranking them.

The last and the best value of each of a run's metrics.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from mlx_report.analysis.stored import on_shared_sources
from mlx_report.runs.run import StoredRun
from mlx_report.utils.messages import UsageError
from mlx_report.utils.metrics import (
    EVAL_METRICS,
    VAL_ANSWER_LOSS,
    VALIDATION_LOSS,
    Mode,
    MonitoredMetric,
    find_loss_key,
    find_monitor_candidates,
    infer_mode,
    infer_split,
)

_KEYS_LISTED = 60


class MetricSummary(NamedTuple):
    """`mode` and the best are None where nothing tells which direction is better."""

    last: float
    last_step: int
    mode: Mode | None
    best: float | None
    best_step: int | None


def summarize_metric(run: StoredRun, key: str) -> MetricSummary | None:
    """None for a key that the run has no value of."""
    history = run.journals.history()
    curve = history.curve(key)
    if not len(curve.steps):
        return None
    mode = run.objective.mode if run.objective and run.objective.key == key else infer_mode(key)
    best = history.best(MonitoredMetric(key, mode)) if mode else None
    last, last_step = float(curve.values[-1]), int(curve.steps[-1])
    return MetricSummary(last, last_step, mode, best and best.value, best and best.step)


def summarize_metrics(run: StoredRun) -> dict[str, MetricSummary]:
    """All but the machine's samples."""
    keys = (key for key in run.keys() if not run.journals.history().is_system_metric(key))
    return {key: found for key in keys if (found := summarize_metric(run, key))}


def list_metric_keys(runs: Iterable[StoredRun]) -> list[str]:
    """The keys that any of the runs has, in order of first use."""
    return list(dict.fromkeys(key for run in runs for key in run.keys()))


def check_metric_keys(wanted: Iterable[str], runs: Iterable[StoredRun]) -> None:
    """Raises UsageError for a key that none of the runs has."""
    for key in wanted:
        if key not in (keys := list_metric_keys(runs)):
            listed = ", ".join(keys[:_KEYS_LISTED])
            raise UsageError(f"no metric is named {key!r}; choose from {listed}")


def apply_monitor(runs: list[StoredRun], monitor: str | None, mode: Mode | None) -> list[StoredRun]:
    """The runs under `--monitor` and `--mode`, or as they are if neither was given.

    Raises:
        UsageError: No run has the metric, or its direction is unclear.
    """
    if monitor is None and mode is None:
        return runs
    objectives = [run.objective for run in runs if run.objective]
    if monitor is None:
        held_out = [
            key for key in list_metric_keys(runs) if infer_split(key) in ("validation", "test")
        ]
        monitor = next(iter([each.key for each in objectives] or held_out), None)
    if monitor is None:
        raise UsageError("--mode needs --monitor KEY")
    stored = next((each.mode for each in objectives if each.key == monitor), None)
    check_metric_keys([] if stored else [monitor], runs)
    if (mode := mode or stored or infer_mode(monitor)) is None:
        raise UsageError(f"is a low or a high {monitor!r} better? Give --mode min or --mode max")
    runs = on_shared_sources(runs) if monitor in EVAL_METRICS else runs
    return [_under(MonitoredMetric(monitor, mode), run) for run in runs]


def apply_common_monitor(runs: list[StoredRun], fallback: str | None = None) -> list[StoredRun]:
    """The runs under the objective that most of them have.

    If none has a best, they go by the key `fallback`, or by a held-out metric reported only once.
    """
    own = [run.objective for run in runs if run.objective and run.best]
    if own and all(each.is_validation_loss for each in own):
        return runs
    candidates = [each for each, _ in Counter(own).most_common()]
    if any(each.is_validation_loss for each in own) and all(map(_is_a_held_out_loss, own)):
        candidates = [VALIDATION_LOSS]  # Only `mlx_report.lora` has the answers' loss too.
    if not own:
        mode = infer_mode(fallback) if fallback else None
        fallbacks = [MonitoredMetric(fallback, mode)] if fallback and mode else []
        candidates = fallbacks or find_monitor_candidates(list_metric_keys(runs))
    if not candidates:
        return runs
    return [_under(candidates[0], run) for run in runs]


def _is_a_held_out_loss(objective: MonitoredMetric) -> bool:
    return objective.is_validation_loss or objective.key == VAL_ANSWER_LOSS.key


def _under(objective: MonitoredMetric, run: StoredRun) -> StoredRun:
    """The validation loss is one metric, however each run spells it."""
    key = objective.key
    if objective.is_validation_loss and objective != run.objective and key not in run.keys():
        key = find_loss_key(run.keys(), "validation") or key
    return run.judged_by(key, objective.mode)


def get_best_cost(run: StoredRun) -> float | None:
    """The run's best value, turned so that lower is better."""
    best = run.best
    return run.objective.cost(best.value) if run.objective and best else None


def ranked(runs: list[StoredRun]) -> list[StoredRun]:
    """Best first. Runs without a best follow, by their last training loss."""

    def standing(run: StoredRun) -> list[float]:
        figures = (get_best_cost(run), run.summary.train_loss)
        return [math.inf if f is None or not math.isfinite(f) else f for f in figures]

    return sorted(runs, key=standing)
