"""The last and best values of a run's metrics, and choosing the metric that ranks several runs."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from mlx_report.analysis.stored_results import prefer_shared_sources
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

_MAX_KEYS_IN_ERROR = 60


class MetricSummary(NamedTuple):
    """The last and the best value of one metric of a run. The field names are JSON keys.

    `mode`, `best` and `best_step` are None if it is unknown whether lower or higher is better.
    """

    last: float
    last_step: int
    mode: Mode | None
    best: float | None
    best_step: int | None


def summarize_metric(run: StoredRun, key: str) -> MetricSummary | None:
    """Return a metric's last and best value, or None if the run has no value for it."""
    history = run.journals.history()
    curve = history.curve(key)
    if not len(curve.steps):
        return None
    mode = run.objective.mode if run.objective and run.objective.key == key else infer_mode(key)
    best = history.best(MonitoredMetric(key, mode)) if mode else None
    return MetricSummary(
        last=float(curve.values[-1]),
        last_step=int(curve.steps[-1]),
        mode=mode,
        best=best.value if best else None,
        best_step=best.step if best else None,
    )


def summarize_metrics(run: StoredRun) -> dict[str, MetricSummary]:
    """Return the last and best value of each of a run's metrics, except the system metrics."""
    summaries = {}
    for key in run.keys():
        if run.journals.history().is_system_metric(key):
            continue
        summary = summarize_metric(run, key)
        if summary is not None:
            summaries[key] = summary
    return summaries


def list_metric_keys(runs: Iterable[StoredRun]) -> list[str]:
    """Return the metric keys that any of the runs has, in order of first use."""
    return list(dict.fromkeys(key for run in runs for key in run.keys()))


def check_metric_keys(keys: Iterable[str], runs: Iterable[StoredRun]) -> None:
    """Raise UsageError if one of the keys is not a metric of any of the runs."""
    for key in keys:
        known_keys = list_metric_keys(runs)
        if key not in known_keys:
            choices = ", ".join(known_keys[:_MAX_KEYS_IN_ERROR])
            raise UsageError(f"no metric is named {key!r}; choose from {choices}")


def apply_monitor(runs: list[StoredRun], monitor: str | None, mode: Mode | None) -> list[StoredRun]:
    """Return views of the runs whose best step is chosen by `--monitor` and `--mode`.

    The runs are returned unchanged if both are None. For a metric of `eval`, they prefer results
    on data that all of them were evaluated on.

    Raises:
        UsageError: No run has the metric, or it is unclear whether lower or higher is better.
    """
    if monitor is None and mode is None:
        return runs
    monitored = [run.objective for run in runs if run.objective]
    if monitor is None:
        monitor = monitored[0].key if monitored else _find_held_out_key(runs)
    if monitor is None:
        raise UsageError("--mode needs --monitor KEY")
    stored_mode = next((metric.mode for metric in monitored if metric.key == monitor), None)
    if stored_mode is None:
        check_metric_keys([monitor], runs)
    mode = mode or stored_mode or infer_mode(monitor)
    if mode is None:
        raise UsageError(
            f"cannot tell whether a lower or a higher {monitor!r} is better. Pass --mode min or "
            "--mode max"
        )
    if monitor in EVAL_METRICS:
        runs = prefer_shared_sources(runs)
    return [_with_monitor(run, MonitoredMetric(monitor, mode)) for run in runs]


def _find_held_out_key(runs: list[StoredRun]) -> str | None:
    """Return the first validation or test metric that any of the runs has."""
    keys = list_metric_keys(runs)
    return next((key for key in keys if infer_split(key) in ("validation", "test")), None)


def apply_common_monitor(runs: list[StoredRun], fallback: str | None = None) -> list[StoredRun]:
    """Return views of the runs that all monitor one metric: the one that most of them monitor.

    Args:
        runs: The runs to be ranked together.
        fallback: The metric to use if no run has a best value. Without it, a held-out metric
            that was reported only once is used.
    """
    monitored = [run.objective for run in runs if run.objective and run.best]
    if monitored and all(metric.is_validation_loss for metric in monitored):
        return runs
    common = _pick_common_monitor(monitored) if monitored else _pick_fallback(runs, fallback)
    if common is None:
        return runs
    return [_with_monitor(run, common) for run in runs]


def _pick_common_monitor(monitored: list[MonitoredMetric]) -> MonitoredMetric:
    """Return the most common metric, or the validation loss if it is mixed with the answer loss."""
    others = [metric for metric in monitored if not metric.is_validation_loss]
    has_validation_loss = len(others) < len(monitored)
    if has_validation_loss and all(metric.key == VAL_ANSWER_LOSS.key for metric in others):
        return VALIDATION_LOSS  # Only `mlx_report.lora` has the answer loss too.
    return Counter(monitored).most_common(1)[0][0]


def _pick_fallback(runs: list[StoredRun], fallback: str | None) -> MonitoredMetric | None:
    """Return the fallback metric if its direction is known, or else a held-out metric."""
    if fallback and (mode := infer_mode(fallback)):
        return MonitoredMetric(fallback, mode)
    candidates = find_monitor_candidates(list_metric_keys(runs))
    return candidates[0] if candidates else None


def _with_monitor(run: StoredRun, monitor: MonitoredMetric) -> StoredRun:
    """Return a view of a run that monitors a metric. Any spelling of validation loss matches."""
    key = monitor.key
    if monitor.is_validation_loss and monitor != run.objective and key not in run.keys():
        key = find_loss_key(run.keys(), "validation") or key
    return run.judged_by(key, monitor.mode)


def get_best_cost(run: StoredRun) -> float | None:
    """Return the run's best monitored value, negated if necessary so that lower is better."""
    best = run.best
    return run.objective.cost(best.value) if run.objective and best else None


def sort_best_first(runs: list[StoredRun]) -> list[StoredRun]:
    """Sort runs by their best value. Runs without one follow, by their last training loss."""

    def sort_key(run: StoredRun) -> list[float]:
        costs = (get_best_cost(run), run.summary.train_loss)
        return [math.inf if cost is None or not math.isfinite(cost) else cost for cost in costs]

    return sorted(runs, key=sort_key)
