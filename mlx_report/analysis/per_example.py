"""What a loop has logged by example, and the verdict that it gives."""

from msgspec import structs

from mlx_report.analysis.measurement import BY_PLACE, Measurement, Part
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
    """Those that it has by example."""
    return list(dict.fromkeys(key for key, _ in run.journals.history().examples))


def list_steps(run: StoredRun, key: str) -> list[int]:
    """Those at which it has the key by example."""
    return sorted(step for own, step in run.journals.history().examples if own == key)


def measurement(
    run: StoredRun, metric: Metric, step: int, *, of_majority: bool = False
) -> Measurement:
    """Gather a report's values from all ranks. A rank that only repeats the first adds nothing.

    Args:
        of_majority: Take the values that always predicting the majority class would have had.
    """
    parts: dict[str, Part] = {}
    first = _files(run, run.ranks[0], metric.key)
    for rank in run.ranks:
        if rank == run.ranks[0] or not _files(run, rank, metric.key).items() <= first.items():
            line = run.journals.history(rank).examples.get((metric.key, step))
            logged = read_results(run.path, line, LoggedExamples)
            if logged and of_majority:
                # Under "min", such as an error rate, a wrong prediction is the one that counts 1.
                values = [float(right == (metric.mode == "max")) for right in logged.majority or ()]
                logged = structs.replace(logged, values=values) if values else None
            if logged:
                parts = _parts(logged, rank) | parts
    return Measurement(metric, parts)


def _files(run: StoredRun, rank: int, key: str) -> dict[int, str]:
    lines = run.journals.history(rank).examples.values()
    return {each.step: each.file for each in lines if each.key == key}


def _parts(logged: LoggedExamples, rank: int) -> dict[str, Part]:
    """An array of another length is of other examples."""
    count = len(logged.values)
    ids = logged.ids or [f"{BY_PLACE}{rank} {count} {at}" for at in range(count)]
    rows = zip(ids, logged.values, logged.weights or [1.0] * count, strict=True)
    return {each: Part(value * weight, weight) for each, value, weight in rows if weight}


def verdict(run: StoredRun) -> Verdict | None:
    """Its best report against its first: by its objective, or else by another held-out key."""
    keys = list_keys(run)
    own = run.objective
    objective = own if own and own.key in keys else next(iter(find_monitor_candidates(keys)), None)
    if objective is None or len(steps := list_steps(run, objective.key)) < 2:
        return None
    first, *later = steps
    step = run.best.step if run.best and run.best.step in later else _best_of(run, objective, later)
    metric = make_logged_metric(objective.key, objective.mode)
    start, tuned = measurement(run, metric, first), measurement(run, metric, step)
    picked_from = run.journals.history().count_candidates(objective.key, after_step=first)
    base = BaselineResult.of("base", start, tuned, picked_from)
    if base is None:
        return None
    majority = measurement(run, metric, step, of_majority=True)
    blind = BaselineResult.of("blind", majority, tuned, picked_from)
    controls = (base, blind) if blind else (base,)
    return Verdict(controls, step=step, picked_from=picked_from, first_step=first)


def _best_of(run: StoredRun, objective: MonitoredMetric, steps: list[int]) -> int:
    values = dict(zip(*(column.tolist() for column in run.series(objective.key)), strict=True))
    return min(steps, key=lambda step: objective.cost(values.get(step)))
