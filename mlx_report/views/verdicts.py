"""Which of a run's stored verdicts to show, and what to do next.

Verdicts in words, for the terminal and the page.
"""

import math

from mlx_report.analysis import per_example
from mlx_report.analysis.answers import NO_LABEL_REASON, compute_field_accuracies
from mlx_report.analysis.intervals import Interval
from mlx_report.analysis.measurement import Measurement
from mlx_report.analysis.stored import (
    has_prompts,
    read_evaluation,
    read_evaluations,
    read_measurement,
    read_verdict,
)
from mlx_report.analysis.verdict import BaselineResult, Conclusion, Evaluation, Verdict
from mlx_report.runs.events import NO_VERDICT
from mlx_report.runs.results import Drift, TaskScores
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import find_best_weights, find_weights_at_step
from mlx_report.utils.advice import Action
from mlx_report.utils.formatting import format_count, format_number, format_percent, shorten_to_line
from mlx_report.utils.metrics import (
    ANSWER_LOSS,
    DRIFT,
    MIN_EXAMPLES,
    NLL,
    PREFERRED,
    SCORE,
    VAL_NLL,
    Metric,
)
from mlx_report.views.terminal import short_path
from mlx_report.views.wording import Statement

_CONCLUSIONS = {
    Conclusion.TOO_FEW_EXAMPLES: "too few examples to tell",
    Conclusion.WORSE_THAN_BASE: "worse than {base}",
    Conclusion.NO_BETTER_THAN_BASE: "no better than {base}",
    Conclusion.BARELY_CHANGED: "hardly better than {base}",
    Conclusion.LENGTH_ONLY: "better than {base}, but no better than always choosing the {rule}",
    Conclusion.FORMAT_ONLY: "it learned what answers look like, not which one fits",
    Conclusion.WORSE_THAN_FEW_SHOT: "better than {base}, but worse than prompting it",
    Conclusion.NO_BETTER_THAN_FEW_SHOT: "better than {base}, but no better than prompting it",
    Conclusion.INPUT_USE_UNPROVEN: (
        "better than {base}, but these examples cannot show that it {uses_input}"
    ),
}
_BLIND = {"pairs": "going by length", "pictures": "ignoring the picture"}


def interval_words(interval: Interval, form: str = "+.3g") -> str:
    if not math.isfinite(interval.high - interval.low):
        return "unknown"
    return f"{interval.low:{form}} to {interval.high:{form}}"


def of_evaluation(
    evaluated: Evaluation, which: str = "", *, with_private: bool = True
) -> list[Statement]:
    statements = []
    if evaluated.losses and (found := evaluated.loss_verdict):
        what = "Pairs" if found.training_mode == "pairs" else "Loss"
        statements.append(statement(f"{what}{which} on {evaluated.losses.file}:", found, "example"))
    if evaluated.task and (found := evaluated.task_verdict):
        label = f"Task{which} on {evaluated.task.file}:"
        statements.append(statement(label, found, "example", evaluated.task))
    if evaluated.drift:
        said = _on_drift(f"Drift{which}:", evaluated.drift)
        statements.append(said if with_private else said._replace(details=said.details[:1]))
    return statements


def statement(label: str, found: Verdict, unit: str, task: TaskScores | None = None) -> Statement:
    """With the figures of each control. `unit` is what its examples are called."""
    base, metric = found.base, found.base.metric
    subject = "Loss without padding" if metric is NLL else metric.heading.capitalize()
    subject = metric.key if metric.kind == "logged" else subject
    subject = "Reward" if found.training_mode == "reward" else subject
    subject = f"Score by {task.scorer}" if task else subject
    details = [
        f"{subject} {figure(base, base.tuned)}, on {format_count(base.examples, unit)}, against:"
    ]
    for each in found.controls:
        value = figure(each, each.value)
        if each.metric is not metric:
            value = f"{value} right, to its {figure(each, each.tuned)}"
        details.append(f"- {name_of(each, found, task)}, {value}: {outcome_of(each)}")
    details += remarks(found, task)
    return Statement(
        label, describe_verdict(found), tone_of(found), tuple(details), None, found, task
    )


def figure(control: BaselineResult, value: float) -> str:
    return format_percent(value, 1) if control.metric.is_percentage else format_number(value)


def table_metrics(evaluation: Evaluation) -> list[Metric]:
    """The figures that a table of weights has columns for."""
    losses, figures = evaluation.losses, evaluation.metric_means()
    hidden = ANSWER_LOSS if losses and losses.goal == "reward" else None
    loss = ANSWER_LOSS if ANSWER_LOSS in figures else NLL
    return [each for each in (SCORE, PREFERRED, loss) if each in figures and each is not hidden]


def name_of(control: BaselineResult, found: Verdict, task: TaskScores | None = None) -> str:
    setup = found.setup
    if found.first_step is not None:
        first_report = f"its first report, of step {found.first_step:,}"
        return first_report if control.name == "base" else "the majority class"
    if control.name == "base" or setup is None:
        return _base_name(found)
    if control.name == "prompted":
        given = ["your instruction"] if setup.has_instruction else []
        given += [format_count(setup.shots, "example")] if setup.shots else []
        return f"{_base_name(found)} with {' and '.join(given)}"
    if control.length_rule:
        return f"always choosing the {control.length_rule}"
    if setup.goal == "pictures" and not (task and task.is_blind_constant):
        return "itself with another row's picture"
    if control.metric is not SCORE:
        return "the commonest answer" if setup.has_labels else "itself after another row's prompt"
    if task is None:
        return "ignoring the question"
    return "the commonest answer" if task.is_blind_constant else "its answers to other rows"


def outcome_of(control: BaselineResult) -> str:
    form = "+.0%" if control.metric.is_percentage else "+.3g"
    bounds = interval_words(control.interval, form)
    if control.outcome == "tie" and max(map(control.metric.cost, control.interval)) < 0:
        bounds += f"; a placebo could lead by {control.required_margin:.3g}"
    return f"{control.outcome} ({bounds})"


def control_rows(evaluation: Evaluation, found: Verdict, metrics: list[Metric]) -> list[list[str]]:
    """For a table: each control's name, its figures, and how the tuned weights do against it."""
    rows = []
    for control in found.controls:
        cells = []
        for metric in metrics:
            # The blind control of a task is another thing than that of the loss.
            is_measured = control.name != "blind" and metric is not DRIFT
            measured = evaluation.measure(metric, control.name) if is_measured else None
            other = measured.mean if measured else None
            cells.append(format_number(control.value if metric is control.metric else other))
        outcome = outcome_of(control)
        if control.metric not in metrics:
            values = (figure(control, each) for each in (control.tuned, control.value))
            outcome += f" by {control.metric.heading}, {' to '.join(values)}"
        rows.append([name_of(control, found, evaluation.task), *cells, outcome])
    return rows


def describe_verdict(found: Verdict) -> str:
    """Put a verdict's conclusion into words."""
    blind = found.get_baseline("blind")
    names = {
        "base": _base_name(found),
        "prompted": "prompting it",
        "blind": _BLIND.get(found.training_mode, "ignoring the question"),
    }
    if found.first_step is not None:
        names = {"base": "at its start", "blind": "always predicting the majority class"}
    if found.outcome == "improved":
        return "improved on its first report, but not tested against a baseline"
    if (
        found.first_step is not None
        and blind
        and found.against is blind
        and blind.outcome != "better"
    ):
        return f"better than at its start, but no better than {names['blind']}"
    if found.conclusion in _CONCLUSIONS:
        uses_input = (
            "sees the picture" if found.training_mode == "pictures" else "reads the question"
        )
        template = _CONCLUSIONS[found.conclusion]
        return template.format(
            base=names["base"], rule=blind and blind.length_rule, uses_input=uses_input
        )
    *others, last = (f"than {names[control.name]}" for control in found.controls)
    return f"better {', '.join(others)} and {last}" if others else f"better {last}"


def _base_name(found: Verdict) -> str:
    return "its starting adapter" if found.setup and found.setup.starts_from_adapter else "the base"


def tone_of(found: Verdict) -> str:
    return {"better": "good", "worse": "bad"}.get(found.outcome or "", "plain")


def remarks(
    found: Verdict, task: TaskScores | None = None, *, with_private: bool = True
) -> list[str]:
    """What the figures rest on, and what to do about them. The data's own words are private."""
    picks = f", and allow for picking the best of {found.picked_from:,}" * (found.picked_from > 1)
    said = [f"The ranges are 95% intervals of the difference{picks}."]
    said += caveats(found.base.has_too_few_examples, found.leaked)
    if found.first_step is not None:
        if found.get_baseline("blind") is None:
            said.append(
                "Ignoring the input may beat its start too. For a classifier, "
                "PerExample(is_right, targets=labels) tests that."
            )
    elif found.setup is None:
        said.append("It was not tested against a prompt, or against ignoring the question.")
    else:
        said += [f"No {name} control: {why}." for name, why in found.setup.left_out.items()]
    if found.has_lowered_both_answers:
        said.append(
            "It made both answers less likely, the chosen ones too, so it may give neither. Read "
            "some of its answers; a lower learning rate, or fewer steps, loses less."
        )
    if found.awaits_shuffled_baseline:
        said.append("Whether it reads the question is tested when a training ends, and by `eval`.")
    said += _on_the_answers(task, with_private) if task else []
    return said + _what_to_do(found)


def caveats(has_too_few: bool, leaked: int) -> list[str]:
    said = []
    if has_too_few:
        said.append(f"That is too few to be sure: the interval needs {MIN_EXAMPLES} examples.")
    if leaked:
        said.append(f"Left out: {format_count(leaked, 'row')} that leaked from the training set.")
    return said


def _on_the_answers(task: TaskScores, with_private: bool) -> list[str]:
    answers, said = [each.tuned for each in task.questions if not each.leaked], []
    if task.unscored:
        said.append(f"Left out: {format_count(task.unscored, 'row')} on which the scorer failed.")
    if endless := sum(not answer.stopped for answer in answers):
        said.append(
            f"{format_count(endless, 'answer')} had not stopped after {task.max_tokens:,} tokens."
        )
    if task.scorer in ("text", "exact") and not any(answer.score for answer in answers):
        said.append("None is right. If answers can be worded in several ways, give --scorer chrf.")
    if blind := [each.name for each in compute_field_accuracies(task) if each.is_guessed]:
        which = f": {', '.join(blind[:5])}" if with_private else ""
        said.append(
            f"{format_count(len(blind), 'field')} did no better than the commonest value{which}."
        )
    if invented := sum(answer.why == NO_LABEL_REASON for answer in answers):
        said.append(f"{format_count(invented, 'answer')} named none of the labels.")
    return said


def _what_to_do(found: Verdict) -> list[str]:
    blind = found.get_baseline("blind")
    if found.base.outcome != "better" or found.conclusion is Conclusion.BARELY_CHANGED:
        return []
    if blind and found.conclusion is Conclusion.LENGTH_ONLY:
        return [
            f"Hold out, and train on, pairs in which the {blind.length_rule} answer is rejected too."
        ]
    if found.conclusion is Conclusion.FORMAT_ONLY:
        given = "answer belongs to its prompt" if found.setup else "target belongs to its input"
        return [f"See that each {given}. If it does, train longer or on more rows."]
    if any(control.is_inconclusive for control in found.controls):
        return ["More held-out rows may settle it."]
    if found.conclusion in (Conclusion.WORSE_THAN_FEW_SHOT, Conclusion.NO_BETTER_THAN_FEW_SHOT):
        return ["Use the base with a few examples in its prompt, or train on more rows."]
    return []


def _on_drift(label: str, drift: Drift) -> Statement:
    tokens = sum(each.tokens for each in drift.prompts)
    changed = sum(each.changed for each in drift.prompts) / tokens
    divergence = Measurement.from_results(DRIFT, drift).mean
    furthest = max(drift.prompts, key=lambda each: each.divergence / each.tokens)
    details = (
        f"KL divergence {format_number(divergence)} nats per token, on {len(drift.prompts):,} "
        f"{drift.source}.",
        f"It moved furthest on: {shorten_to_line(furthest.prompt)}",
    )
    words = f"it would choose otherwise for {format_percent(changed)} of the tokens"
    words += " in the base model's answers"
    return Statement(label, words, details=details)


def of_run(
    run: StoredRun, *, folder: str | None = None, with_private: bool = True
) -> list[Statement]:
    """The verdict of its validations, and those of `mlx_report eval`.

    Args:
        folder: How a command names the run. By default, by its own folder.
        with_private: False leaves out commands and prompts.
    """
    folder = folder or short_path(run.path)
    statements, evaluated = [], read_evaluation(run)
    is_best = bool(evaluated and run.best and run.best.step == evaluated.step)
    found = read_verdict(run)
    if found and (same := read_evaluation(run, found.step)) and found == same.verdict:
        pass  # It is among those of `eval`, below.
    elif found is not None:
        label = "No verdict yet:" if found.outcome is None else "Verdict:"
        said = statement(label, found, "validation example")
        said = said._replace(words=said.words + which_weights(run, found))
        if not (evaluated and evaluated.task and is_best):
            said = _with_next_step(said, found, run, folder if with_private else None)
        statements.append(said)
    elif (start := read_measurement(run, VAL_NLL, 0)).leaked and not start:
        words = f"all {format_count(start.leaked, 'validation row')} leaked from the training set"
        statements.append(Statement("No verdict:", words, "bad"))
    elif reasons := [
        note.message for note in run.journals.history().notes if note.kind == NO_VERDICT
    ]:
        statements.append(
            Statement("No verdict:", reasons[0] if with_private else "it cannot be measured")
        )
    elif (key := run.objective and run.objective.key) and per_example.list_steps(run, key)[1:]:
        words = f"its first and its best report of {key} have no example in common"
        statements.append(Statement("No verdict:", words))
    for each in sorted(
        _not_outdated(list(read_evaluations(run))),
        key=lambda each: (not each.losses, not each.task),
    ):
        which = "" if run.best and run.best.step == each.step else f" of step {each.step:,}"
        statements += of_evaluation(each, which, with_private=with_private)
    return statements


def _not_outdated(stored: list[Evaluation]) -> list[Evaluation]:
    """Results with only the base as a control give way to fuller ones of the same rows."""
    pairs = [(each, each.losses or each.task) for each in stored]
    fuller = {(each.step, type(r), r.file) for each, r in pairs if r and r.controls}
    return [
        each
        for each, r in pairs
        if not r or r.controls or (each.step, type(r), r.file) not in fuller
    ]


def _with_next_step(
    said: Statement, found: Verdict, run: StoredRun, folder: str | None
) -> Statement:
    """`eval` is worth the wait for weights that beat the base."""
    can_be_scored = has_prompts(run) and find_best_weights(run) and found.base.outcome != "worse"
    flags = ["--scorer", run.recipe.custom_scorer] if run.recipe.custom_scorer else []
    action = (
        Action.from_arguments("Next", "mlx_report", "eval", folder, *flags)
        if folder and can_be_scored
        else None
    )
    if not found.rests_on_loss:
        return said._replace(action=action)
    caveat = (
        "That rests on loss alone; `eval` scores the task."
        if action
        else "That rests on loss alone."
    )
    return said._replace(details=(*said.details, caveat), action=action)


def which_weights(run: StoredRun, found: Verdict) -> str:
    """Words for after a verdict that is not of the run's best weights, as they are on disk."""
    if (best := find_best_weights(run)) and best.step == found.step:
        return ""
    if found.step is not None and find_weights_at_step(run, found.step):
        return f" (the weights of step {found.step:,})"
    return f" (at step {found.step:,}, whose weights were not kept)"
