"""The leaderboard plot of the HTML page: runs and baselines as points with error bars."""

import math
from dataclasses import dataclass, field

from mlx_report.analysis.findings.comparison import Comparison
from mlx_report.analysis.intervals import Interval
from mlx_report.analysis.run_ranking import RunRanking, SeedGroup
from mlx_report.analysis.verdict import BaselineResult
from mlx_report.runs.run import StoredRun
from mlx_report.utils.formatting import format_number, format_percent
from mlx_report.utils.metrics import Metric, MonitoredMetric, get_display_name, make_logged_metric
from mlx_report.views.ranking import format_diverged_count, make_seed_group_labels
from mlx_report.views.verdicts import name_baseline
from mlx_report.views.wording import Statement

_MAX_RUNNERS_UP = 5
# What follows a baseline's value, by the outcome of the fine-tuned model against it.
_OUTCOME_SUFFIXES = {"better": ", beaten", "tie": ", a tie", "worse": ", ahead"}

_Estimates = dict[StoredRun, tuple[float, Interval | None]]  # Each run's value and error bar.


@dataclass(kw_only=True)
class LeaderboardPoint:
    """A run, a seed group or a baseline in the plot. The page's script reads these fields.

    Attributes:
        interval: The ends of the error bar, if there is one.
        words: The formatted value and any remark, shown beside the name.
        run: The run's position among the ranked runs. None for a baseline.
        seeds: For a seed group, the value of each seed.
    """

    name: str
    value: float
    interval: Interval | None
    words: str
    run: int | None = None
    seeds: list[float] = field(default_factory=list)


@dataclass(kw_only=True)
class LeaderboardAxis:
    """The points of one metric. The page's script reads these fields.

    Attributes:
        is_a_share: Whether the values are shown as percentages.
        points: The leader comes first. Each other error bar is the interval of the gap to it.
        left_out: The number of runs that are not plotted.
    """

    title: str
    is_a_share: bool
    points: list[LeaderboardPoint]
    left_out: int = 0

    @classmethod
    def from_metric(cls, metric: Metric, points: list[LeaderboardPoint]) -> "LeaderboardAxis":
        """Create an axis with the title and the number format of a metric."""
        return cls(title=_format_title(metric), is_a_share=metric.is_percentage, points=points)


def _format_title(metric: Metric) -> str:
    direction = "lower" if metric.mode == "min" else "higher"
    return f"{metric.heading} ({direction} is better)"


def build_leaderboard(
    comparison: Comparison, labels: list[str], headline: Statement | None
) -> list[LeaderboardAxis]:
    """Build the plot of the best runs and the leader's baselines, with an axis for each metric.

    Args:
        labels: The names of the ranked runs.
        headline: The statement of the leader's verdict, whose baselines are plotted.
    """
    if comparison.ranking.mismatches:
        return []
    run_axis = _build_run_axis(comparison, labels)
    axes = [run_axis] if run_axis else []
    if headline is None or headline.verdict is None:
        return axes
    task = headline.task
    for baseline in headline.verdict.controls:
        if not math.isfinite(baseline.tuned - baseline.value):
            continue
        metric = baseline.metric
        axis = _find_axis(axes, baseline)
        if axis is None:
            leader = _make_point(
                labels[0], metric, baseline.tuned, interval=baseline.tuned_interval, run_index=0
            )
            axis = LeaderboardAxis.from_metric(metric, [leader])
            axes.append(axis)
        name = name_baseline(baseline, headline.verdict, task)
        point = _make_point(name, metric, baseline.value, interval=_compute_error_bar(baseline))
        if point.interval and task and task.has_built_in_scorer:
            point.interval = _clip_to_unit_range(point.interval)
        point.words += _OUTCOME_SUFFIXES[baseline.outcome]
        axis.points.append(point)
    return axes


def _find_axis(axes: list[LeaderboardAxis], baseline: BaselineResult) -> LeaderboardAxis | None:
    """Return the axis that has the baseline's metric and the same value for the leader."""
    title = _format_title(baseline.metric)
    for axis in axes:
        if axis.title == title and math.isclose(axis.points[0].value, baseline.tuned, rel_tol=1e-6):
            return axis
    return None


def _compute_error_bar(baseline: BaselineResult) -> Interval:
    """Return a baseline's error bar, which crosses the fine-tuned value exactly if it is a tie."""
    low = baseline.tuned - baseline.interval.high
    high = baseline.tuned - baseline.interval.low
    if baseline.outcome == "worse":
        return Interval(low, high)
    if baseline.metric.mode == "min":
        return Interval(low - baseline.required_margin, high)
    return Interval(low, high + baseline.required_margin)


def _build_run_axis(comparison: Comparison, labels: list[str]) -> LeaderboardAxis | None:
    """Build the axis that compares the best runs. A seed group is one point, at its mean."""
    ranking = comparison.ranking
    if len(ranking.order) < 2:
        return None
    monitored = ranking.order[0].objective
    if monitored is None:
        return None
    run_indices = {run: index for index, run in enumerate(comparison.ranked)}
    if ranking.compares_seed_groups:
        names = make_seed_group_labels(comparison)
    else:
        names = dict(zip(comparison.ranked, labels, strict=True))
    groups = {group.runs[0]: group for group in ranking.seed_groups}
    metric, estimates = _collect_estimates(ranking, monitored)
    points = []
    for run, (value, interval) in list(estimates.items())[: 1 + _MAX_RUNNERS_UP]:
        if not math.isfinite(value):
            continue
        point = _make_point(
            names[run], metric, value, interval=interval, run_index=run_indices[run]
        )
        if ranking.compares_seed_groups:
            _annotate_seed_group(point, comparison, groups[run])
        points.append(point)
    if not points:
        return None
    axis = LeaderboardAxis.from_metric(metric, points)
    axis.left_out = len(estimates) - len(points)
    return axis


def _collect_estimates(
    ranking: RunRanking, monitored: MonitoredMetric
) -> tuple[Metric, _Estimates]:
    """Return the metric to plot and each run's value, with error bars if the lead was tested."""
    estimates: _Estimates
    if ranking.margin:
        leading_value = ranking.margin.leader
        estimates = {ranking.order[0]: (leading_value, ranking.margin.leader_interval)}
        for margin in ranking.margins:
            bar = Interval(
                leading_value - margin.interval.high, leading_value - margin.interval.low
            )
            estimates[margin.runner_up] = (leading_value - margin.value, bar)
        return ranking.margin.metric, estimates
    if len(ranking.seed_groups) == 1:
        estimates = {run: (run.best.value, None) for run in ranking.order if run.best}
    else:
        estimates = {group.runs[0]: (group.mean, None) for group in ranking.seed_groups}
    return make_logged_metric(get_display_name(monitored.key), monitored.mode), estimates


def _annotate_seed_group(point: LeaderboardPoint, comparison: Comparison, group: SeedGroup) -> None:
    """Add the number of diverged runs to a point, or else the values of its seeds."""
    diverged = format_diverged_count(comparison, group)
    if diverged:
        point.words += f", {diverged}"
    elif len(group.values) > 1:
        point.words += f", mean of {len(group.values)}"
        # The logged values belong on this axis only if no other metric was tested in their place.
        if math.isclose(sum(group.values) / len(group.values), point.value, rel_tol=1e-3):
            point.seeds = group.values


def _make_point(
    name: str,
    metric: Metric,
    value: float,
    *,
    interval: Interval | None,
    run_index: int | None = None,
) -> LeaderboardPoint:
    """Create a point with a formatted value. An error bar that is not finite is dropped."""
    if interval is not None and not math.isfinite(interval.high - interval.low):
        interval = None
    if interval is not None and metric.is_percentage:
        interval = _clip_to_unit_range(interval)
    text = format_percent(value, 1) if metric.is_percentage else format_number(value)
    return LeaderboardPoint(name=name, value=value, interval=interval, words=text, run=run_index)


def _clip_to_unit_range(interval: Interval) -> Interval:
    return Interval(max(interval.low, 0), min(interval.high, 1))
