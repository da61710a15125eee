"""How the runs of a page stand against the leader: in words, and as a plot of the gaps."""

import math
from dataclasses import dataclass, replace

from mlx_report.analysis.findings.comparison import Comparison
from mlx_report.analysis.intervals import Interval
from mlx_report.analysis.ranking import Margin
from mlx_report.analysis.run_names import make_run_labels
from mlx_report.analysis.run_ranking import RunRanking, SeedGroup
from mlx_report.analysis.trials import is_paused
from mlx_report.runs.results import TaskScores
from mlx_report.runs.run import StoredRun
from mlx_report.utils.metrics import get_display_name, make_logged_metric
from mlx_report.views.ranking import format_diverged_count, make_seed_group_labels
from mlx_report.views.verdicts import ScoreFormat
from mlx_report.views.wording import Statement

_MAX_RUNNERS_UP = 5
_MAX_NAMED_TIES = 3
# A gap is drawn up to this many times the smallest. A huge one would make the rest look like ties.
_MAX_GAP_RATIO = 8
_TIE = "tie"
# How a run stands, by the outcome of the leader against it.
_STANDINGS = {"better": "behind", "tie": _TIE, "worse": "ahead"}


@dataclass(frozen=True, kw_only=True)
class LeaderboardRow:
    """A run or a seed group in the plot.

    Attributes:
        run_index: The run's position among the ranked runs.
        value: Its formatted value.
        remark: How it stands, and what the value rests on.
        gap: Its value minus the leader's.
        interval: The confidence interval of the gap, if it was tested.
    """

    name: str
    run_index: int
    value: str
    remark: str
    gap: float = 0.0
    interval: Interval | None = None


@dataclass(frozen=True, kw_only=True)
class Leaderboard:
    """The plot of the best runs' gaps to the leader, which is the first row.

    Attributes:
        omitted_count: The number of runs or seed groups that are not plotted.
    """

    title: str
    rows: list[LeaderboardRow]
    omitted_count: int

    @property
    def span(self) -> Interval:
        """The gaps at the two ends of the plot."""
        ends = [[row.gap, *(row.interval or ())] for row in self.rows]
        sizes = [max(map(abs, row_ends)) for row_ends in ends]
        limit = _MAX_GAP_RATIO * min((size for size in sizes if size), default=0)
        return Interval(max(min(map(min, ends)), -limit), min(max(map(max, ends)), limit))

    def locate(self, gap: float) -> float:
        """Return the position of a gap, in percent of the plot's width."""
        low, high = self.span
        if low == high:
            return 50
        return round(100 * min(max((gap - low) / (high - low), 0), 1), 2)


def list_standings(ranking: RunRanking) -> dict[StoredRun, str]:
    """Mark each run as "leader", "tie", "behind" or "ahead", unless its gap was not tested."""
    if ranking.mismatches or not ranking.seed_groups:
        return {}
    leading_group, *other_groups = ranking.seed_groups
    standings = dict.fromkeys(leading_group.runs, _TIE)  # Only their seeds differ.
    standings[ranking.order[0]] = "leader"
    margins = {margin.runner_up: margin for margin in ranking.margins}
    for group in other_groups:
        margin = next((margins[run] for run in group.runs if run in margins), None)
        if margin is not None:
            standings |= dict.fromkeys(group.runs, _STANDINGS[margin.outcome])
        elif group.mean == leading_group.mean:
            standings |= dict.fromkeys(group.runs, _TIE)
    return standings


def recommend_run(comparison: Comparison, report: Statement | None) -> Statement | None:
    """State which run to use, or why none. Return None if the runs have no leader.

    Args:
        report: The statement of the leader's own verdict.
    """
    leader = comparison.winner
    if leader is None or leader.best is None or comparison.ranking.mismatches:
        return None
    is_running = any(run.status == "running" for run in comparison.ranked)
    label = "Recommended so far:" if is_running else "Recommended:"
    names = make_run_labels(comparison.ranked)
    if not leader.best.step:
        text = f"none. The leader, {names[leader]}, never improved on its starting weights."
        return Statement(label, text, tone="bad")
    if report is not None and report.verdict is not None and not report.verdict.is_worth_shipping:
        text = f"none. The leader, {names[leader]}, does not clearly beat its baselines."
        return Statement(label, text, tone="bad")
    text = names[leader]
    config = make_seed_group_labels(comparison).get(leader, "")
    if config not in text and not config.endswith(f" of {text}"):
        text += f" ({config})"
    text += f", at step {leader.best.step:,}."
    standings = list_standings(comparison.ranking)
    tied = [names[run] for run, standing in standings.items() if standing == _TIE]
    if tied:
        text += f" It is tied with {', '.join(tied[:_MAX_NAMED_TIES])}"
        more = len(tied) - _MAX_NAMED_TIES
        text += f" and {more:,} more." if more > 0 else "."
    return Statement(label, text)


def build_leaderboard(
    comparison: Comparison, labels: list[str], task: TaskScores | None
) -> Leaderboard | None:
    """Build the plot of the best runs, if several can be compared. A seed group is one row.

    Args:
        labels: The names of the ranked runs.
        task: The leader's scored answers, which decide how a score is shown.
    """
    ranking = comparison.ranking
    monitored = ranking.order[0].objective if ranking.order else None
    if ranking.mismatches or len(ranking.order) < 2 or monitored is None:
        return None
    metric = make_logged_metric(get_display_name(monitored.key), monitored.mode)
    if ranking.margin is not None and len(ranking.seed_groups) > 1:
        metric = ranking.margin.metric
        score_format = ScoreFormat.for_metric(metric, task)
        rows = _list_tested_rows(comparison, labels, score_format)
    else:
        score_format = ScoreFormat.for_metric(metric)
        rows = _list_untested_rows(comparison, labels, score_format)
    if ranking.compares_seed_groups:
        rows = _describe_seed_groups(comparison, rows)
    shown = [row for row in rows if math.isfinite(row.gap)][: 1 + _MAX_RUNNERS_UP]
    direction = "lower" if metric.mode == "min" else "higher"
    return Leaderboard(
        title=f"{score_format.heading} ({direction} is better)",
        rows=shown,
        omitted_count=len(rows) - len(shown),
    )


def _list_tested_rows(
    comparison: Comparison, labels: list[str], score_format: ScoreFormat
) -> list[LeaderboardRow]:
    """Return a row for the leader, and one for each of its margins."""
    margins = comparison.ranking.margins
    final_values = [margin.leader for margin in margins if margin.step is None]
    value = score_format.format_value(final_values[0]) if final_values else ""
    rows = [LeaderboardRow(name=labels[0], run_index=0, value=value, remark="leader")]
    indices = {run: index for index, run in enumerate(comparison.ranked)}
    for margin in margins:
        interval = Interval(-margin.interval.high, -margin.interval.low)
        index = indices[margin.runner_up]
        rows.append(
            LeaderboardRow(
                name=labels[index],
                run_index=index,
                value=score_format.format_value(margin.leader - margin.value),
                remark=_describe_margin(margin, score_format),
                gap=-margin.value,
                interval=interval if math.isfinite(interval.high - interval.low) else None,
            )
        )
    return rows


def _describe_margin(margin: Margin[StoredRun], score_format: ScoreFormat) -> str:
    standing = _STANDINGS[margin.outcome]
    if margin.step is None:
        return standing
    leader = score_format.format_value(margin.leader)
    return f"{standing} at step {margin.step:,}, where the leader had {leader}"


def _list_untested_rows(
    comparison: Comparison, labels: list[str], score_format: ScoreFormat
) -> list[LeaderboardRow]:
    """Return a row for each seed group's mean or, if there is only one group, for each run."""
    ranking = comparison.ranking
    if len(ranking.seed_groups) == 1:
        values = {run: run.best.value for run in ranking.order if run.best}
    else:
        values = {group.runs[0]: group.mean for group in ranking.seed_groups}
    leading_value = next(iter(values.values()))
    standings = list_standings(ranking)
    indices = {run: index for index, run in enumerate(comparison.ranked)}
    rows = []
    for run, value in values.items():
        remark = standings.get(run, "not tested")
        if is_paused(run):
            remark += f", stopped at step {run.summary.step or 0:,}"
        rows.append(
            LeaderboardRow(
                name=labels[indices[run]],
                run_index=indices[run],
                value=score_format.format_value(value),
                remark=remark,
                gap=value - leading_value,
            )
        )
    return rows


def _describe_seed_groups(
    comparison: Comparison, rows: list[LeaderboardRow]
) -> list[LeaderboardRow]:
    """Name each row after its seed group, and add how many seeds it has or lost."""
    names = make_seed_group_labels(comparison)
    groups = {run: group for group in comparison.ranking.seed_groups for run in group.runs}
    described = []
    for row in rows:
        run = comparison.ranked[row.run_index]
        remarks = [row.remark, _count_seeds(comparison, groups[run])]
        described.append(replace(row, name=names[run], remark=", ".join(filter(None, remarks))))
    return described


def _count_seeds(comparison: Comparison, group: SeedGroup) -> str:
    mean = f"mean of {len(group.values)}" if len(group.values) > 1 else ""
    return format_diverged_count(comparison, group) or mean
