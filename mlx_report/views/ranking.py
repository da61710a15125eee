"""A sweep's outcome in words, for the terminal and the page."""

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
from mlx_report.views.verdicts import caveats, interval_words
from mlx_report.views.wording import Statement, best_words, no_best, setting, trying

SETTING_HEADINGS = ["setting", "seeds", "mean", "spread", "best run"]
_LONGEST_NAME = 80


def of_comparison(comparison: Comparison) -> Statement:
    """Only a win, or a lead that cannot be tested, is called one."""
    leader, contest, names = (
        comparison.winner,
        comparison.ranking,
        make_run_labels(comparison.ranked),
    )
    if leader is None or leader.best is None:
        return Statement("No winner:", no_best(comparison.ranked))
    if contest.outcome == "not_comparable":
        return _not_comparable(contest, leader.best.key)
    figure, details = best_words(leader.best), []
    best_run = f"{names[leader]}, with {figure}"
    if len(contest.seed_groups) == 1:
        words = "no setting but the seed differs, so any lead is the luck of training."
        (only,) = contest.seed_groups
        spread = f"They have {_mean_words(only, leader.best.key)}, {spread_of(only)}."
        details = [spread] if only.values[1:] else []
        return Statement("Tie:", words, details=(*details, f"The best is {best_run}."))
    rivals = names
    if contest.compares_seed_groups:
        rivals = setting_names(comparison)
        figure = _mean_words(contest.seed_groups[0], leader.best.key)
        if diverged := diverged_words(comparison, contest.seed_groups[0]):
            figure += f" ({diverged})"
        details.append(f"Its best run is {best_run}.")
        if any(each.failed_runs for each in contest.seed_groups):
            details.append("A setting with a run that gave no result is ranked after the others.")
    words = f"{rivals[leader]}, {figure}"
    if (margin := contest.margin) is None:
        if rival := _level_with_the_leader(contest):
            return Statement("Tie:", f"{words}, is level with {rivals[rival]}.")
        if contest.order[1:]:
            words += ", though that may be luck"
            details += _why_untested(contest, leader.best.key, names)
        return Statement("Winner:", words, details=tuple(details))
    details += [
        _margin_words(margin, rivals, contest),
        *caveats(margin.has_too_few_examples, margin.leaked),
    ]
    if contest.outcome == "win":
        return Statement("Winner:", words, "good", tuple(details))
    if margin.examples_to_settle is not None:
        details.append(f"About {margin.examples_to_settle:,} held-out examples would settle it.")
    elif margin.value:
        details.append("More seeds might settle it.")
    if margin.value:
        words = f"{rivals[leader]} leads, with {figure}, but not clearly."
    else:
        words = f"{words}, is level with {rivals[margin.runner_up]}."
    return Statement("Tie:", words, details=tuple(details))


def _not_comparable(contest: RunRanking, key: str) -> Statement:
    words = f"these runs have different {' and '.join(contest.mismatches)}."
    if key in EVAL_METRICS or not all(run.launcher for run in contest.order):
        return Statement("Not comparable:", words, "bad")
    advice = (
        "Score their answers to the same rows, with `mlx_report eval PATH... --data DIR`, "
        "and then compare with --monitor eval/score."
    )
    return Statement("Not comparable:", words, "bad", (advice,))


def _why_untested(contest: RunRanking, key: str, names: dict[StoredRun, str]) -> list[str]:
    lacking, cause = contest.unscored, "the runs share no example"
    if lacking:
        whose = names[lacking[0]] if len(lacking) == 1 else f"{len(lacking):,} runs"
        cause = f"there are no scores by example for {whose}"
    said = [f"The lead is untested, since {cause}."]
    others = [per_example.list_keys(run) for run in contest.order]
    if shared := [each for each in others[0] if each != key and all(each in own for own in others)]:
        return [f"The lead in {key} is untested. --monitor {shlex.quote(shared[0])} has a test."]
    if key == "val_loss" and all(map(_mlx_lm_can_load, contest.order)):
        said.append("`mlx_report eval`, and then --monitor eval/nll, would test it.")
    elif all(get_run_origin(run) == "loop" for run in lacking or contest.order):
        said.append(f"Log {key} as PerExample(values) to have it tested.")
    return said


def _mlx_lm_can_load(run: StoredRun) -> bool:
    return trying(run, "") is not None


def _margin_words(
    margin: Margin[StoredRun], names: dict[StoredRun, str], contest: RunRanking
) -> str:
    rivals = format_count(
        len(contest.seed_groups), "setting" if contest.compares_seed_groups else "run"
    )
    allowances = [rivals] if len(contest.seed_groups) > 2 else []
    if margin.includes_seed_variance:
        allowances.append("their seeds")
    measure = margin.metric.heading if margin.metric.kind == "validation" else margin.metric.key
    allowing = f", allowing for {' and '.join(allowances)}" if allowances else ""
    return (
        f"Against its closest rival, {names[margin.runner_up]}, its {measure} differs by "
        f"{margin.value:+.3g} (95% interval {interval_words(margin.interval)}{allowing}), on "
        f"{format_count(margin.examples, 'shared example')}."
    )


def setting_names(comparison: Comparison) -> dict[StoredRun, str]:
    """For each run that has a best, what tells its setting from the others."""
    settings, run_names = comparison.ranking.seed_groups, make_run_labels(comparison.ranked)
    differing = comparability.find_config_differences([each.runs[0] for each in settings])
    shown = [name for name in differing if not comparability.is_incidental_setting(name)]
    names = [
        " ".join(f"{name.rpartition('.')[2]}={setting(differing[name][at])}" for name in shown)
        for at in range(len(settings))
    ]
    uses = Counter(names)
    return {
        run: name
        if uses[name] == 1 and len(name) <= _LONGEST_NAME
        else f"the setting of {run_names[each.runs[0]]}"
        for each, name in zip(settings, names, strict=True)
        for run in each.runs
    }


def setting_rows(comparison: Comparison) -> list[list[str]]:
    """Under `SETTING_HEADINGS`. There are none unless settings were tried with several seeds."""
    if not comparison.ranking.compares_seed_groups or comparison.ranking.mismatches:
        return []
    names, run_names = setting_names(comparison), make_run_labels(comparison.ranked)
    return [
        [
            names[each.runs[0]],
            f"{len(each.values):,}",
            format_number(each.mean),
            ", ".join(filter(None, [spread_of(each), diverged_words(comparison, each)])),
            run_names[each.runs[0]],
        ]
        for each in comparison.ranking.seed_groups
    ]


def diverged_words(comparison: Comparison, tried: SeedGroup) -> str:
    diverged = comparison.count_diverged(tried)
    return f"{diverged} of {len(tried.runs) + len(tried.failed_runs)} diverged" if diverged else ""


def spread_of(tried: SeedGroup) -> str:
    low, high = min(tried.values), max(tried.values)
    return f"from {format_number(low)} to {format_number(high)}" if tried.values[1:] else ""


def _mean_words(tried: SeedGroup, key: str) -> str:
    mean = "a mean " if tried.values[1:] else ""
    over = format_count(len(tried.values), "seed")
    return f"{mean}{get_display_name(key)} of {format_number(tried.mean)} over {over}"


def _level_with_the_leader(contest: RunRanking) -> StoredRun | None:
    means = {each.runs[0]: each.mean for each in contest.seed_groups}
    return next((run for run in list(means)[1:] if means[run] == contest.seed_groups[0].mean), None)
