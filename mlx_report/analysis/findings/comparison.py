"""Comparing several runs: their ranking, the settings that differ, and warnings about both."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mlx_report.analysis import comparability, monitored_metrics, stored_results
from mlx_report.analysis.findings.advice import suggest_resume
from mlx_report.analysis.findings.commands import get_run_argument
from mlx_report.analysis.findings.finding import Finding
from mlx_report.analysis.findings.machine_rules import describe_power_state
from mlx_report.analysis.findings.rules import diagnose_runs
from mlx_report.analysis.run_names import make_run_labels
from mlx_report.analysis.run_ranking import RunRanking, SeedGroup, rank_runs
from mlx_report.runs.run import StoredRun, get_objective_override
from mlx_report.utils.advice import Action, Advice
from mlx_report.utils.formatting import format_count
from mlx_report.utils.metrics import SCORE, MonitoredMetric


@dataclass(frozen=True)
class Comparison:
    """Everything that `compare` and the HTML report say about several runs.

    Attributes:
        ranked: The runs, best first, including copies and runs without a best value.
        winner: The leading run, whether or not its lead is significant.
        differences: The values of each setting that differs, in the order of `ranked`.
        ranking: The statistical test of the lead.
    """

    ranked: list[StoredRun]
    winner: StoredRun | None
    differences: dict[str, list[Any]]
    warnings: list[Advice]
    ranking: RunRanking

    @cached_property
    def findings(self) -> dict[StoredRun, list[Finding]]:
        """The findings about each run."""
        return diagnose_runs(self.ranked, None if self.ranking.mismatches else self.winner)

    @cached_property
    def described_differences(self) -> dict[str, list[Any]]:
        """`differences` for display, with the changes in the training rows instead of hashes."""
        return comparability.describe_config_differences(self.ranked)

    def count_diverged(self, group: SeedGroup) -> int:
        """Count the runs of a seed group that diverged or gave no finite validation loss."""
        count = len(group.failed_runs)
        for run in group.runs:
            kinds = {finding.kind for finding in self.findings[run]}
            if kinds & {"divergence", "nan_validation"}:
                count += 1
        return count


def compare_runs(runs: list[StoredRun], fallback: str | None = None) -> Comparison:
    """Rank runs by one metric, and collect their differences and any warnings.

    Runs that ended before their first step are excluded, unless all of them did.

    Args:
        fallback: The metric to rank by if no run has a best value.
    """
    unstarted = [run for run in runs if _ended_before_first_step(run)]
    if len(unstarted) == len(runs):
        unstarted = []
    else:
        runs = [run for run in runs if not _ended_before_first_step(run)]
    views = monitored_metrics.apply_common_monitor(
        stored_results.prefer_shared_sources(runs), fallback
    )
    by_value = monitored_metrics.sort_best_first(views)
    originals = comparability.map_copies_to_originals(by_value)
    ranking = rank_runs(
        [run for run in by_value if originals[run] is run],
        by_evaluation=_may_rank_by_evaluation(runs),
    )
    # A copy follows its original, and runs without a best value come last.
    order = dict.fromkeys(ranking.order + by_value)
    positions = {run: position for position, run in enumerate(order)}
    ranked = sorted(by_value, key=lambda run: positions[originals[run]])
    winner = ranked[0] if ranked[0].best else None
    labels = make_run_labels(ranked)
    warnings = [
        *_warn_about_copies(labels, originals),
        *_warn_about_ranking(ranking, labels, leader=ranked[0]),
        *_warn_about_power_states(labels),
        *_warn_about_other_monitors(runs, winner),
        *_warn_about_interrupted_runs(labels),
        *_warn_about_unstarted_runs(unstarted),
    ]
    return Comparison(
        ranked=ranked,
        winner=winner,
        differences=comparability.find_config_differences(ranked),
        warnings=warnings,
        ranking=ranking,
    )


def _ended_before_first_step(run: StoredRun) -> bool:
    return run.status in ("failed", "crashed", "interrupted") and not run.summary.step


def _may_rank_by_evaluation(runs: list[StoredRun]) -> bool:
    """Return True unless the user asked to rank by a metric other than the score of `eval`."""
    for run in runs:
        if override := get_objective_override(run):
            return override == MonitoredMetric(SCORE.key, SCORE.mode)
    return True


def _warn_about_copies(
    labels: dict[StoredRun, str], originals: dict[StoredRun, StoredRun]
) -> list[Advice]:
    return [
        Advice(f"{label} is a copy of {labels[originals[run]]}, and counts as the same run.")
        for run, label in labels.items()
        if originals[run] is not run
    ]


def _warn_about_ranking(
    ranking: RunRanking, labels: dict[StoredRun, str], leader: StoredRun
) -> list[Advice]:
    """Warn if the runs are not comparable, or if the leader lacks the best reported value."""
    messages = []
    if ranking.mismatches:
        mismatches = " and ".join(ranking.mismatches)
        messages.append(f"The losses are not comparable: these runs have different {mismatches}.")
    if ranking.margin and ranking.overruled:
        messages.append(
            f"{labels[ranking.overruled]} has the best reported value, but {labels[leader]} has "
            f"the best {ranking.margin.metric.key} on the examples that all the runs share."
        )
    return [Advice(message) for message in messages]


def _warn_about_power_states(labels: dict[StoredRun, str]) -> list[Advice]:
    """Warn if the speeds are not comparable, such as when only some runs were on battery."""
    states = {run: state for run in labels if (state := describe_power_state(run))}
    if len(set(states.values())) < 2:
        return []
    details = "; ".join(f"{labels[run]} {state}" for run, state in states.items())
    return [Advice(f"The speeds are not comparable, since power states differ: {details}.")]


def _warn_about_other_monitors(runs: list[StoredRun], winner: StoredRun | None) -> list[Advice]:
    """Warn if some runs monitored another metric than the one that they are ranked by."""
    if winner is None or winner.best is None:
        return []
    key = winner.best.key
    monitors = {run.objective for run in runs if run.objective and run.best}
    if MonitoredMetric(key, "min").is_validation_loss:
        monitors = {monitor for monitor in monitors if not monitor.is_validation_loss}
    other_keys = sorted({monitor.key for monitor in monitors} - {key})
    if not other_keys:
        return []
    message = (
        f"All runs are ranked by {key}, although some monitored "
        f"{' or '.join(other_keys)}. Use --monitor to choose the metric."
    )
    return [Advice(message)]


def _warn_about_interrupted_runs(labels: dict[StoredRun, str]) -> list[Advice]:
    """Name the runs that can be resumed, and so might still overtake the others."""
    if len(labels) < 2:
        return []
    warnings = []
    for run, label in labels.items():
        if action := suggest_resume(run):
            message = f"{label} was interrupted, and may still improve."
            warnings.append(Advice.combine(message, action))
    return warnings


def _warn_about_unstarted_runs(runs: list[StoredRun]) -> list[Advice]:
    if not runs:
        return []
    message = f"Excluded {format_count(len(runs), 'run')} that ended before the first step."
    path = get_run_argument(runs[0])
    action = Action.from_arguments("To delete one", "mlx_report", "clean", "--run", path)
    return [Advice.combine(message, action)]
