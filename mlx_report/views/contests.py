"""A sweep's outcome in words, for the terminal and the page."""

import statistics

from ..core.formatting import counted, number
from ..core.metrics import OF_EVAL
from ..findings.comparison import Comparison, better_at_the_task
from ..judge.names import labels
from ..judge.ranking import Margin
from ..store.run import Run
from .verdicts import caveats, interval_words
from .wording import Statement, best_words, no_best, trying


def of_comparison(comparison: Comparison) -> Statement:
    """Only a win, or a lead that cannot be tested, is called one."""
    leader, contest, names = comparison.winner, comparison.contest, labels(comparison.ranked)
    if leader is None or leader.best is None:
        return Statement("No winner:", no_best(comparison.ranked))
    words = f"{names[leader]}, {best_words(leader.best)}"
    named = {leader, contest.margin and contest.margin.rival}
    groups = [_group_words(group, names) for group in contest.groups if group[0] in named]
    if contest.outcome == "not_comparable":
        words = f"these runs have different {' and '.join(contest.unlike)}."
        if leader.best.key in OF_EVAL or not all(run.launcher for run in contest.order):
            return Statement("Not comparable:", words, "bad")
        advice = (
            "Score their answers to the same rows, with `mlx_report eval PATH... --data DIR`, "
            "and then compare with --monitor eval/score."
        )
        return Statement("Not comparable:", words, "bad", (advice,))
    if (margin := contest.margin) is None:
        for rival in contest.order[1:]:
            if rival.best and rival.best.value == leader.best.value:
                return Statement("Tie:", f"{words}, is level with {names[rival]}.")
        lacking = contest.unscored
        cause = "the runs share no example"
        if lacking:
            whose = names[lacking[0]] if len(lacking) == 1 else f"{len(lacking):,} runs"
            cause = f"there are no scores by example for {whose}"
        untested = [f"The lead may be luck. It is untested, since {cause}."]
        if leader.best.key == "val_loss" and all(map(_mlx_lm_can_load, contest.order)):
            untested.append("`mlx_report eval`, and then --monitor eval/nll, would test it.")
        elif not any(
            run.launcher or "imported_from" in run.environment for run in lacking or [leader]
        ):
            untested.append(f"Log {leader.best.key} as PerExample(values) to have it tested.")
        has_rivals = len(contest.order) > 1
        return Statement("Winner:", words, details=(*untested, *groups) if has_rivals else ())
    details = [
        _margin_words(margin, names, len(contest.order)),
        *caveats(margin.has_too_few, margin.leaked),
        *groups,
    ]
    if contest.outcome == "win":
        return Statement("Winner:", words, "good", tuple(details))
    if [len(group) for group in contest.groups] == [len(contest.order)]:
        words = "no setting but the seed differs, so any lead is the luck of training."
        return Statement("Tie:", words, details=tuple(details))
    if margin.to_settle is not None:
        details.append(f"About {margin.to_settle:,} held-out examples would settle it.")
    elif margin.value:
        details.append("The seeds vary too much for more examples to settle it. More seeds might.")
    if ablest := better_at_the_task(comparison):
        details.append(f"{names[ablest]} has the best task score; --monitor eval/score tests that.")
    if margin.value:
        words = f"{names[leader]} leads, with {best_words(leader.best)}, but not clearly."
    else:
        words = f"{words}, is level with {names[margin.rival]}."
    return Statement("Tie:", words, details=tuple(details))


def _mlx_lm_can_load(run: Run) -> bool:
    return trying(run, "") is not None


def _margin_words(margin: Margin[Run], names: dict[Run, str], runs: int) -> str:
    allowances = [f"{runs:,} runs"] if runs > 2 else []
    if margin.seeds_count:
        allowances.append("their seeds")
    measure = margin.metric.heading if margin.metric.kind == "validation" else margin.metric.key
    allowing = f", allowing for {' and '.join(allowances)}" if allowances else ""
    return (
        f"Against its closest rival, {names[margin.rival]}, its {measure} differs by "
        f"{margin.value:+.3g} (95% interval {interval_words(margin.interval)}{allowing}), on "
        f"{counted(margin.examples, 'shared example')}."
    )


def _group_words(group: list[Run], names: dict[Run, str]) -> str:
    values = [run.best.value for run in group if run.best]
    return (
        f"{names[group[0]]} is one of {len(group)} runs that differ in seed at most: mean "
        f"{number(statistics.fmean(values))}, from {number(min(values))} to {number(max(values))}."
    )
