"""Measurements and verdicts from the `PerExample` values that a custom training loop logged."""

from msgspec import structs

from mlx_report.analysis.measurement import POSITIONAL_ID_PREFIX, ExampleScore, Measurement
from mlx_report.analysis.verdict import BaselineResult, Verdict
from mlx_report.runs.results import LoggedExamples, read_results
from mlx_report.runs.run import StoredRun
from mlx_report.utils.metrics import (
    Metric,
    MonitoredMetric,
    find_monitor_candidates,
    make_logged_metric,
)


def list_keys(run: StoredRun) -> list[str]:
    """Return the metric keys for which the run logged per-example values."""
    return list(dict.fromkeys(key for key, _ in run.journals.history().examples))


def list_steps(run: StoredRun, key: str) -> list[int]:
    """Return the steps at which the run logged per-example values for a key, in order."""
    return sorted(step for logged_key, step in run.journals.history().examples if logged_key == key)


def read_measurement(
    run: StoredRun, metric: Metric, step: int, *, majority_class: bool = False
) -> Measurement:
    """Read the per-example values of one report, from all ranks.

    A rank that only repeats the values of the first rank adds nothing.

    Args:
        majority_class: Return the values that always predicting the majority class would get.
    """
    first_rank = run.ranks[0]
    first_files = _get_files_by_step(run, first_rank, metric.key)
    parts: dict[str, ExampleScore] = {}
    for rank in run.ranks:
        if rank != first_rank:
            files = _get_files_by_step(run, rank, metric.key)
            if files.items() <= first_files.items():
                continue
        event = run.journals.history(rank).examples.get((metric.key, step))
        logged = read_results(run.path, event, LoggedExamples)
        if logged and majority_class:
            logged = _score_majority_class(logged, metric)
        if logged:
            parts = _to_example_scores(logged, rank) | parts
    return Measurement(metric, parts)


def _get_files_by_step(run: StoredRun, rank: int, key: str) -> dict[int, str]:
    """Return the files of a rank's per-example values. Equal values have equal file names."""
    events = run.journals.history(rank).examples.values()
    return {event.step: event.file for event in events if event.key == key}


def _score_majority_class(logged: LoggedExamples, metric: Metric) -> LoggedExamples | None:
    """Return the scores of always predicting the majority class, or None without targets."""
    if not logged.majority:
        return None
    # Under "min", such as for an error rate, it is the wrong prediction that counts 1.
    counts_correct = metric.mode == "max"
    values = [float(is_correct == counts_correct) for is_correct in logged.majority]
    return structs.replace(logged, values=values)


def _to_example_scores(logged: LoggedExamples, rank: int) -> dict[str, ExampleScore]:
    """Return the scores by example id. Without ids, the examples are known by their position."""
    count = len(logged.values)
    # The length is part of the id, because an array of another length has other examples.
    ids = logged.ids or [f"{POSITIONAL_ID_PREFIX}{rank} {count} {index}" for index in range(count)]
    weights = logged.weights or [1.0] * count
    return {
        example_id: ExampleScore(value * weight, weight)
        for example_id, value, weight in zip(ids, logged.values, weights, strict=True)
        if weight
    }


def read_verdict(run: StoredRun) -> Verdict | None:
    """Compare the run's best report with its first, and with the majority class if it is known.

    Returns:
        None unless a held-out metric was logged per example at two or more steps.
    """
    monitor = _pick_metric(run)
    if monitor is None:
        return None
    steps = list_steps(run, monitor.key)
    if len(steps) < 2:
        return None
    first_step, *later_steps = steps
    best_step = _pick_best_step(run, monitor, later_steps)
    metric = make_logged_metric(monitor.key, monitor.mode)
    start = read_measurement(run, metric, first_step)
    tuned = read_measurement(run, metric, best_step)
    picked_from = run.journals.history().count_candidates(monitor.key, after_step=first_step)
    base = BaselineResult.from_measurements("base", start, tuned, picked_from)
    if base is None:
        return None
    majority_scores = read_measurement(run, metric, best_step, majority_class=True)
    majority = BaselineResult.from_majority_class(majority_scores, tuned, picked_from)
    return Verdict(
        controls=(base, majority) if majority else (base,),
        step=best_step,
        picked_from=picked_from,
        first_step=first_step,
    )


def _pick_metric(run: StoredRun) -> MonitoredMetric | None:
    """Return the monitored metric if it was logged per example, or else a held-out one that was."""
    keys = list_keys(run)
    if run.objective and run.objective.key in keys:
        return run.objective
    candidates = find_monitor_candidates(keys)
    return candidates[0] if candidates else None


def _pick_best_step(run: StoredRun, monitor: MonitoredMetric, steps: list[int]) -> int:
    """Return the run's best step if it is one of `steps`, or else the best of those."""
    if run.best and run.best.step in steps:
        return run.best.step
    reported_steps, values = run.series(monitor.key)
    value_by_step = dict(zip(reported_steps.tolist(), values.tolist(), strict=True))
    return min(steps, key=lambda step: monitor.cost(value_by_step.get(step)))
