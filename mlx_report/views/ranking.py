"""The outcome of a comparison of runs as text, for the terminal and the HTML page."""

import shlex
from collections import Counter

from mlx_report.analysis import comparability, per_example
from mlx_report.analysis.findings.advice import get_run_origin
from mlx_report.analysis.findings.comparison import Comparison
from mlx_report.analysis.ranking import Margin
from mlx_report.analysis.run_names import make_run_labels
from mlx_report.analysis.run_ranking import RunRanking, SeedGroup
from mlx_report.runs.run import StoredRun
from mlx_report.utils.formatting import format_count, format_number
from mlx_report.utils.metrics import EVAL_METRICS, get_display_name
from mlx_report.views.verdicts import format_interval, list_sample_caveats
from mlx_report.views.wording import (
    Statement,
    explain_missing_best,
    format_best,
    format_setting,
    suggest_generate,
)

SEED_GROUP_HEADINGS = ["config", "seeds", "mean", "range", "best run"]
_MAX_LABEL_LENGTH = 80


def describe_comparison(comparison: Comparison) -> Statement:
    """State which run won, or why none did.

    The leader is called the winner only if its lead is significant or cannot be tested.
    """
    leader = comparison.winner
    ranking = comparison.ranking
    if leader is None or leader.best is None:
        return Statement("No winner:", explain_missing_best(comparison.ranked))
    key = leader.best.key
    if ranking.outcome == "not_comparable":
        return _describe_mismatches(ranking, key)
    labels = make_run_labels(comparison.ranked)
    result = format_best(leader.best)
    best_run = f"{labels[leader]}, with {result}"
    if len(ranking.seed_groups) == 1:
        return _describe_seed_only_tie(ranking.seed_groups[0], key, best_run)
    details = []
    if ranking.compares_seed_groups:
        labels = make_seed_group_labels(comparison)
        result = _format_mean(ranking.seed_groups[0], key)
        diverged = format_diverged_count(comparison, ranking.seed_groups[0])
        if diverged:
            result += f" ({diverged})"
        details.append(f"Its best run is {best_run}.")
        if any(group.failed_runs for group in ranking.seed_groups):
            details.append("A config with a failed run is ranked after the others.")

    summary = f"{labels[leader]}, {result}"
    margin = ranking.margin
    if margin is None:
        tied_run = _find_run_tied_with_leader(ranking)
        if tied_run:
            return Statement("Tie:", f"{summary}, is tied with {labels[tied_run]}.")
        if len(ranking.order) > 1:
            summary += ", though the lead may be noise"
            details += _explain_untested_lead(comparison, key)
        return Statement("Winner:", summary, details=tuple(details))
    statement = _describe_tested_lead(ranking, margin, labels, leader=leader, result=result)
    return statement._replace(details=(*details, *statement.details))


def _describe_mismatches(ranking: RunRanking, key: str) -> Statement:
    """State why the runs cannot be compared and, if `eval` can fix that, how."""
    text = f"these runs have different {' and '.join(ranking.mismatches)}."
    if key in EVAL_METRICS or not all(run.launcher for run in ranking.order):
        return Statement("Not comparable:", text, tone="bad")
    advice = (
        "Evaluate them on the same rows with `mlx_report eval PATH... --data DIR`, "
        "and then compare with --monitor eval/score."
    )
    return Statement("Not comparable:", text, tone="bad", details=(advice,))


def _describe_seed_only_tie(group: SeedGroup, key: str, best_run: str) -> Statement:
    """State that runs which differ only in their seed are tied."""
    details = []
    if len(group.values) > 1:
        details.append(f"They have {_format_mean(group, key)}, {_format_range(group)}.")
    details.append(f"The best is {best_run}.")
    text = "only the seed differs, so any lead is due to chance."
    return Statement("Tie:", text, details=tuple(details))


def _describe_tested_lead(
    ranking: RunRanking,
    margin: Margin[StoredRun],
    labels: dict[StoredRun, str],
    *,
    leader: StoredRun,
    result: str,
) -> Statement:
    """State a win or a tie, for a lead that has a confidence interval.

    Args:
        result: The leader's value, already formatted.
    """
    if leader.best and leader.best.key not in EVAL_METRICS and margin.metric.key in EVAL_METRICS:
        # Its validation did not decide the ranking.
        result = f"the best {margin.metric.key} ({format_number(margin.leader)})"
    summary = f"{labels[leader]}, {result}"
    details = [_format_margin(ranking, margin, labels)]
    details += list_sample_caveats(has_too_few=margin.has_too_few_examples, leaked=margin.leaked)
    if ranking.outcome == "win":
        return Statement("Winner:", summary, tone="good", details=tuple(details))
    if margin.examples_to_settle is not None:
        details.append(f"About {margin.examples_to_settle:,} held-out examples would settle it.")
    elif margin.value:
        details.append("More seeds might settle it.")
    if margin.value:
        text = f"{labels[leader]} leads, with {result}, but not significantly."
    else:
        text = f"{summary}, is tied with {labels[margin.runner_up]}."
    return Statement("Tie:", text, details=tuple(details))


def _format_margin(
    ranking: RunRanking, margin: Margin[StoredRun], labels: dict[StoredRun, str]
) -> str:
    """Describe the gap to the runner-up, with its interval and what that is corrected for."""
    corrections = []
    if len(ranking.seed_groups) > 2:
        noun = "config" if ranking.compares_seed_groups else "run"
        corrections.append(format_count(len(ranking.seed_groups), noun))
    if margin.includes_seed_variance:
        corrections.append("seed variance")
    allowing_for = f", corrected for {' and '.join(corrections)}" if corrections else ""
    metric = margin.metric.heading if margin.metric.kind == "validation" else margin.metric.key
    point = "" if margin.step is None else f" up to step {margin.step:,}, which both reached,"
    return (
        f"Against the runner-up, {labels[margin.runner_up]},{point} its {metric} differs by "
        f"{margin.value:+.3g} (95% interval {format_interval(margin.interval)}{allowing_for}), on "
        f"{format_count(margin.examples, 'shared example')}."
    )


def _find_run_tied_with_leader(ranking: RunRanking) -> StoredRun | None:
    """Return the best run of the first other seed group whose mean equals the leader's."""
    groups = ranking.seed_groups
    for group in groups[1:]:
        if group.mean == groups[0].mean:
            return group.runs[0]
    return None


def _explain_untested_lead(comparison: Comparison, key: str) -> list[str]:
    """Explain why the lead in a metric has no significance test, and how to get one."""
    runs = comparison.ranking.order
    keys_by_run = [per_example.list_keys(run) for run in runs]
    for other_key in keys_by_run[0]:
        if other_key != key and all(other_key in keys for keys in keys_by_run):
            flag = f"--monitor {shlex.quote(other_key)}"
            return [f"The lead in {key} was not tested for significance. To test one, use {flag}."]
    unscored = comparison.ranking.unscored
    if not unscored:
        cause = "the runs share no example"
    elif len(unscored) == 1:
        label = make_run_labels(comparison.ranked)[unscored[0]]
        cause = f"there are no per-example scores for {label}"
    else:
        cause = f"there are no per-example scores for {len(unscored):,} runs"
    sentences = [f"The lead was not tested for significance, because {cause}."]
    if key == "val_loss" and all(map(_is_loadable_by_mlx_lm, runs)):
        sentences.append("To test it, run `mlx_report eval`, then use --monitor eval/nll.")
    elif all(get_run_origin(run) == "loop" for run in unscored or runs):
        sentences.append(f"To test it, log {key} as PerExample(values).")
    return sentences


def _is_loadable_by_mlx_lm(run: StoredRun) -> bool:
    return suggest_generate(run, "") is not None


def make_seed_group_labels(comparison: Comparison) -> dict[StoredRun, str]:
    """Label each run that has a best value with the settings that set its seed group apart.

    If that label would be long or ambiguous, the group is named after its best run.
    """
    groups = comparison.ranking.seed_groups
    differences = comparability.find_readable_differences([group.runs[0] for group in groups])
    names = [name for name in differences if not comparability.is_incidental_setting(name)]
    candidates = []
    for index in range(len(groups)):
        assignments = [
            f"{name.rpartition('.')[2]}={format_setting(differences[name][index])}"
            for name in names
        ]
        candidates.append(" ".join(assignments))
    counts = Counter(candidates)
    run_labels = make_run_labels(comparison.ranked)
    labels: dict[StoredRun, str] = {}
    for group, candidate in zip(groups, candidates, strict=True):
        is_usable = counts[candidate] == 1 and len(candidate) <= _MAX_LABEL_LENGTH
        label = candidate if is_usable else f"the config of {run_labels[group.runs[0]]}"
        labels.update(dict.fromkeys(group.runs, label))
    return labels


def format_seed_groups(comparison: Comparison) -> list[list[str]]:
    """Return a table row for each seed group, to go under `SEED_GROUP_HEADINGS`.

    There are no rows unless the runs are comparable and configs were repeated with several seeds.
    """
    ranking = comparison.ranking
    if not ranking.compares_seed_groups or ranking.mismatches:
        return []
    group_labels = make_seed_group_labels(comparison)
    run_labels = make_run_labels(comparison.ranked)
    rows = []
    for group in ranking.seed_groups:
        best_run = group.runs[0]
        spread = [_format_range(group), format_diverged_count(comparison, group)]
        rows.append(
            [
                group_labels[best_run],
                f"{len(group.values):,}",
                format_number(group.mean),
                ", ".join(part for part in spread if part),
                run_labels[best_run],
            ]
        )
    return rows


def format_diverged_count(comparison: Comparison, group: SeedGroup) -> str:
    """Say how many runs of a seed group diverged, or return "" if none did."""
    diverged = comparison.count_diverged(group)
    if not diverged:
        return ""
    return f"{diverged} of {len(group.runs) + len(group.failed_runs)} diverged"


def _format_range(group: SeedGroup) -> str:
    """Format a seed group's lowest and highest values, or return "" if it has only one."""
    if len(group.values) < 2:
        return ""
    return f"from {format_number(min(group.values))} to {format_number(max(group.values))}"


def _format_mean(group: SeedGroup, key: str) -> str:
    prefix = "a mean " if len(group.values) > 1 else ""
    seeds = format_count(len(group.values), "seed")
    return f"{prefix}{get_display_name(key)} of {format_number(group.mean)} over {seeds}"
