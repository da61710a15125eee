"""The verdict as a picture: runs and controls as points with their intervals, on one axis."""

import math
from dataclasses import dataclass, field

from mlx_report.analysis.findings.comparison import Comparison
from mlx_report.analysis.intervals import Interval
from mlx_report.analysis.verdict import BaselineResult
from mlx_report.runs.run import StoredRun
from mlx_report.utils.formatting import format_number, format_percent
from mlx_report.utils.metrics import Metric, get_display_name, make_logged_metric
from mlx_report.views import verdicts
from mlx_report.views.ranking import diverged_words, setting_names
from mlx_report.views.wording import Statement

_MOST_RIVALS = 5
_BESIDE = {"better": ", beaten", "tie": ", a tie", "worse": ", ahead"}


@dataclass
class Point:
    """`run` is an index among the ranked runs, and None for a control."""

    name: str
    value: float
    interval: Interval | None
    words: str
    run: int | None = None
    seeds: list[float] = field(default_factory=list)


@dataclass
class Axis:
    """Its first point is the leader's. Each other bar is the interval of the gap to that."""

    title: str
    is_a_share: bool
    points: list[Point]
    left_out: int = 0

    @classmethod
    def of(cls, metric: Metric, points: list[Point]) -> "Axis":
        better = "lower" if metric.mode == "min" else "higher"
        return cls(f"{metric.heading} ({better} is better)", metric.is_percentage, points)


def standings(comparison: Comparison, names: list[str], said: Statement | None) -> list[Axis]:
    """`said` is the leader's verdict. A control by another metric gets an axis of its own."""
    if comparison.ranking.mismatches:
        return []
    axes = _of_rivals(comparison, names)
    if said is None or (found := said.verdict) is None:
        return axes
    for control in found.controls:
        if not math.isfinite(control.tuned - control.value):
            continue
        axis = next((each for each in axes if _is_of(each, control)), None)
        if axis is None:
            tuned = _point(names[0], control.metric, control.tuned, control.tuned_interval, run=0)
            axes.append(axis := Axis.of(control.metric, [tuned]))
        point = _point(
            verdicts.name_of(control, found, said.task),
            control.metric,
            control.value,
            _bar(control),
        )
        if point.interval and said.task and said.task.has_built_in_scorer:
            point.interval = _between_0_and_1(point.interval)
        point.words += _BESIDE[control.outcome]
        axis.points.append(point)
    return axes


def _is_of(axis: Axis, control: BaselineResult) -> bool:
    has_its_heading = axis.title == Axis.of(control.metric, []).title
    return has_its_heading and math.isclose(axis.points[0].value, control.tuned, rel_tol=1e-6)


def _bar(control: BaselineResult) -> Interval:
    """It crosses the tuned value exactly when the outcome is a tie."""
    low, high = control.tuned - control.interval.high, control.tuned - control.interval.low
    if control.outcome == "worse":
        return Interval(low, high)
    if control.metric.mode == "min":
        return Interval(low - control.required_margin, high)
    return Interval(low, high + control.required_margin)


def _of_rivals(comparison: Comparison, names: list[str]) -> list[Axis]:
    """A setting with several seeds stands as their mean."""
    contest, places = comparison.ranking, {run: at for at, run in enumerate(comparison.ranked)}
    if len(contest.order) < 2 or (objective := contest.order[0].objective) is None:
        return []
    named = {run: names[at] for run, at in places.items()}
    seeds = {}
    if contest.compares_seed_groups:
        named = setting_names(comparison)
        seeds = {each.runs[0]: each.values for each in contest.seed_groups if each.values[1:]}
    figures: dict[StoredRun, tuple[float, Interval | None]]
    if contest.margin:
        metric, lead = contest.margin.metric, contest.margin.leader
        figures = {contest.order[0]: (lead, contest.margin.leader_interval)}
        for each in contest.margins:
            bar = Interval(lead - each.interval.high, lead - each.interval.low)
            figures[each.runner_up] = (lead - each.value, bar)
    else:
        metric = make_logged_metric(get_display_name(objective.key), objective.mode)
        figures = {each.runs[0]: (each.mean, None) for each in contest.seed_groups}
        if len(figures) == 1:
            figures = {run: (run.best.value, None) for run in contest.order if run.best}
    points, of_run = [], {each.runs[0]: each for each in contest.seed_groups}
    for run, (value, interval) in list(figures.items())[: 1 + _MOST_RIVALS]:
        points.append(point := _point(named[run], metric, value, interval, places[run]))
        if contest.compares_seed_groups and (diverged := diverged_words(comparison, of_run[run])):
            point.words += f", {diverged}"
        elif run in seeds:
            point.words += f", mean of {len(seeds[run])}"
            # The reported values are on this axis only if no other metric stood in for them.
            is_on_it = math.isclose(sum(seeds[run]) / len(seeds[run]), value, rel_tol=1e-3)
            point.seeds = seeds[run] if is_on_it else []
    axis = Axis.of(metric, [each for each in points if math.isfinite(each.value)])
    axis.left_out = len(figures) - len(axis.points)
    return [axis] if axis.points else []


def _point(
    name: str, metric: Metric, value: float, bar: Interval | None, run: int | None = None
) -> Point:
    if bar is not None and not math.isfinite(bar.high - bar.low):
        bar = None
    if bar is not None and metric.is_percentage:
        bar = _between_0_and_1(bar)
    return Point(
        name,
        value,
        bar,
        format_percent(value, 1) if metric.is_percentage else format_number(value),
        run,
    )


def _between_0_and_1(bar: Interval) -> Interval:
    return Interval(max(bar.low, 0), min(bar.high, 1))
