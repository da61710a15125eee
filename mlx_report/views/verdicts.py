"""Verdicts in words, for the terminal and the page."""

import math
import statistics

from ..core.advice import Action
from ..core.formatting import counted, number, without_middle
from ..core.metrics import ENOUGH_EXAMPLES, OF_EVAL, VAL_NLL, metric_for
from ..findings.comparison import Comparison, better_at_the_task
from ..judge.intervals import Interval
from ..judge.names import labels
from ..judge.ranking import Margin
from ..judge.stored import evaluation, evaluations, has_prompts, measurement, verdict
from ..judge.verdict import Evaluation, Verdict
from ..store.results import Drift, Question, Task
from ..store.run import Run
from ..store.weights import best_of, weights_at
from .terminal import short_path
from .wording import Statement, best_words, no_best, trying

_OUTCOMES = {"better": "better than", "tie": "tied with", "worse": "worse than"}


def interval_words(interval: Interval, form: str = "+.3g") -> str:
    if not math.isfinite(interval.high - interval.low):
        return "unknown"
    return f"{interval.low:{form}} to {interval.high:{form}}"


def of_run(run: Run, *, folder: str | None = None, with_private: bool = True) -> list[Statement]:
    """The verdict of its validations, and those of `mlx_report eval`.

    Args:
        folder: How a command names the run. By default, by its own folder.
        with_private: False leaves out commands and prompts.
    """
    folder = folder or short_path(run.path)
    statements, evaluated = [], evaluation(run)
    is_best = bool(evaluated and run.best and run.best.step == evaluated.step)
    if (found := verdict(run)) is not None:
        said = on_loss("Verdict:", found, "the starting weights", "validation example")
        said = said._replace(words=said.words + which_weights(run, found))
        has_task_score = bool(evaluated and evaluated.task and is_best)
        can_be_scored = with_private and has_prompts(run) and best_of(run)
        if not has_task_score and (not can_be_scored or found.outcome == "worse"):
            said = said._replace(details=(*said.details, "That rests on loss alone."))
        elif not has_task_score:
            said = said._replace(
                details=(*said.details, "That rests on loss alone; `eval` scores the task."),
                action=Action.of("Next", "mlx_report", "eval", folder, "--generate"),
            )
        statements.append(said)
    elif (start := measurement(run, VAL_NLL, 0)).leaked and not start:
        words = f"all {counted(start.leaked, 'validation row')} leaked from the training set"
        statements.append(Statement("No verdict:", words, "bad"))
    for each in sorted(evaluations(run), key=lambda each: (not each.losses, not each.task)):
        which = "" if run.best and run.best.step == each.step else f" of step {each.step:,}"
        statements += of_evaluation(each, which, with_private=with_private)
    return statements


def which_weights(run: Run, found: Verdict) -> str:
    """Words for after a verdict that is not of the run's best weights, as they are on disk."""
    if (best := best_of(run)) and best.step == found.step:
        return ""
    if found.step is not None and weights_at(run, found.step):
        return f" (the weights of step {found.step:,})"
    return f" (at step {found.step:,}, whose weights were not kept)"


def of_evaluation(
    evaluated: Evaluation, which: str = "", *, with_private: bool = True
) -> list[Statement]:
    statements = []
    if evaluated.losses and (found := evaluated.by_loss):
        subject = "Loss without padding" if evaluated.losses.share_their_tokens else "Bits per byte"
        label = f"Loss{which} on {evaluated.losses.file}:"
        statements.append(on_loss(label, found, "the base model", "example", subject))
    if evaluated.task and (found := evaluated.by_task):
        statements.append(on_task(f"Task{which} on {evaluated.task.file}:", found, evaluated.task))
    if evaluated.drift:
        said = _on_drift(f"Drift{which}:", evaluated.drift)
        statements.append(said if with_private else said._replace(details=said.details[:1]))
    return statements


def on_loss(
    label: str, found: Verdict, other: str, unit: str, subject: str = "Loss without padding"
) -> Statement:
    figures = (
        f"{subject} {number(found.start)} → {number(found.best)}, a change of "
        f"{found.best - found.start:+.3g} (95% interval {interval_words(found.interval)}), on "
        f"{counted(found.examples, unit)}."
    )
    words = _outcome_words(found, other)
    return Statement(label, words, _tone(found), (figures, *caveats(found)))


def on_task(label: str, found: Verdict, task: Task) -> Statement:
    questions, limit = task.questions, task.max_tokens
    base, tuned = ([getattr(each, side) for each in questions] for side in ("base", "tuned"))
    if all(answer.score in (0, 1) for answer in base + tuned):
        right = [int(sum(answer.score for answer in side)) for side in (base, tuned)]
        change = f"{right[0]:,} → {right[1]:,} of {len(questions):,} right"
        interval = interval_words(found.interval, "+.0%")
    else:
        change = f"{number(found.start)} → {number(found.best)} on {len(questions):,} examples"
        interval = interval_words(found.interval)
    details = [f"By {task.scorer}, {change} (95% interval of the change {interval})."]
    if endless := sum(not answer.stopped for answer in tuned):
        details.append(
            f"{counted(endless, 'answer')} had not stopped after {limit:,} tokens, against "
            f"{sum(not answer.stopped for answer in base):,} of the base model's."
        )
    words = _outcome_words(found, "the base model")
    return Statement(label, words, _tone(found), (*details, *caveats(found)))


def _on_drift(label: str, drift: Drift) -> Statement:
    tokens = sum(each.tokens for each in drift.prompts)
    changed = sum(each.changed for each in drift.prompts) / tokens
    divergence = sum(each.divergence for each in drift.prompts) / tokens
    furthest = max(drift.prompts, key=lambda each: each.divergence / each.tokens)
    details = (
        f"KL divergence {number(divergence)} nats per token, on {len(drift.prompts):,} "
        f"{drift.source}.",
        f"It moved furthest on: {shortened(furthest.prompt)}",
    )
    words = f"it would choose otherwise for {changed:.0%} of the tokens in the base model's answers"
    return Statement(label, words, details=details)


def _outcome_words(found: Verdict, other: str) -> str:
    if found.outcome == "tie" and math.isinf(found.interval.high):
        return f"too few examples to tell it from {other}"
    return f"{_OUTCOMES[found.outcome]} {other}"


def _tone(found: Verdict) -> str:
    return {"better": "good", "worse": "bad"}.get(found.outcome, "plain")


def caveats(found: Verdict | Margin[Run]) -> list[str]:
    said = []
    if found.has_too_few:
        said.append(f"That is too few to be sure: the interval needs {ENOUGH_EXAMPLES} examples.")
    if found.leaked:
        said.append(f"Left out: {counted(found.leaked, 'row')} that leaked from the training set.")
    return said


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
            "Score their answers to the same rows, with `mlx_report eval PATH... --data DIR "
            "--generate`, and then compare with --monitor eval/score."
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
        if metric_for(leader.best.key) is None:
            cause = f"{leader.best.key} is not kept by example"
        untested = [f"The lead may be luck. It is untested, since {cause}."]
        if leader.best.key == "val_loss" and all(map(_mlx_lm_can_load, contest.order)):
            untested.append("`mlx_report eval`, and then --monitor eval/nll, would test it.")
        has_rivals = len(contest.order) > 1
        return Statement("Winner:", words, details=(*untested, *groups) if has_rivals else ())
    details = [_margin_words(margin, names, len(contest.order)), *caveats(margin), *groups]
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
    measure = margin.metric.heading if margin.metric.key == VAL_NLL.key else margin.metric.key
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


def worst_first(task: Task) -> list[Question]:
    """Among equally bad answers, those come first that the base model did better."""
    return sorted(task.questions, key=lambda q: (q.tuned.score, -q.base.score, q.line))


def shortened(text: str, most: int = 160) -> str:
    """On one line."""
    return without_middle(" ".join(text.split()), most)
