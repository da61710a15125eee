"""Verdicts as text, for the terminal and the HTML page, and the choice of which ones to show."""

import math

from mlx_report.analysis import per_example
from mlx_report.analysis.answers import NO_LABEL_REASON, compute_field_accuracies
from mlx_report.analysis.intervals import Interval
from mlx_report.analysis.measurement import Measurement
from mlx_report.analysis.stored_results import (
    has_prompts,
    read_evaluation,
    read_evaluations,
    read_measurement,
    read_verdict,
)
from mlx_report.analysis.verdict import (
    NEGLIGIBLE_SHARE,
    BaselineResult,
    Conclusion,
    Evaluation,
    Verdict,
)
from mlx_report.runs.events import NO_VERDICT
from mlx_report.runs.results import BaselineSetup, Drift, TaskScores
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
from mlx_report.views.terminal import shorten_path
from mlx_report.views.wording import Statement

_CONCLUSION_TEMPLATES = {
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
# The name of the baseline that ignores the input (stored as "blind"), by training mode.
_NO_INPUT_BASELINE_NAMES = {"pairs": "going by length", "pictures": "ignoring the picture"}


def describe_run(
    run: StoredRun, *, folder: str | None = None, with_private: bool = True
) -> list[Statement]:
    """Describe a run's verdicts: that of its validations, then those of `mlx_report eval`.

    Args:
        folder: The path that names the run in a suggested command. By default, its own folder.
        with_private: Whether to include commands and prompts.
    """
    verdict = read_verdict(run)
    statements = []
    if verdict is None:
        explanation = _explain_missing_verdict(run, with_private=with_private)
        if explanation:
            statements.append(explanation)
    elif not _is_from_eval(run, verdict):
        folder = folder or shorten_path(run.path)
        statements.append(_describe_validation(run, verdict, folder if with_private else None))
    evaluations = _drop_superseded(list(read_evaluations(run)))
    evaluations.sort(key=lambda evaluation: (not evaluation.losses, not evaluation.task))
    for evaluation in evaluations:
        suffix = "" if _is_best_step(run, evaluation) else f" of step {evaluation.step:,}"
        statements += _describe_evaluation(evaluation, suffix, with_private=with_private)
    return statements


def _is_from_eval(run: StoredRun, verdict: Verdict) -> bool:
    """Return whether the verdict is that of a stored evaluation, which is described separately."""
    evaluation = read_evaluation(run, verdict.step)
    return evaluation is not None and evaluation.verdict == verdict


def _is_best_step(run: StoredRun, evaluation: Evaluation) -> bool:
    return run.best is not None and run.best.step == evaluation.step


def _explain_missing_verdict(run: StoredRun, *, with_private: bool) -> Statement | None:
    """State why a run has no verdict, if the reason is known."""
    initial_losses = read_measurement(run, VAL_NLL, 0)
    if initial_losses.leaked and len(initial_losses) == 0:
        rows = format_count(initial_losses.leaked, "validation row")
        return Statement("No verdict:", f"all {rows} leaked from the training set", tone="bad")
    for note in run.journals.history().notes:
        if note.kind == NO_VERDICT:
            reason = note.message if with_private else "it cannot be measured"
            return Statement("No verdict:", reason)
    if run.objective and len(per_example.list_steps(run, run.objective.key)) > 1:
        reason = f"its first and its best report of {run.objective.key} have no example in common"
        return Statement("No verdict:", reason)
    return None


def _describe_validation(run: StoredRun, verdict: Verdict, folder: str | None) -> Statement:
    """Describe the verdict of a run's validations, and suggest `eval` if it has not been run.

    Args:
        folder: The path that names the run in the command. None leaves the command out.
    """
    label = "No verdict yet:" if verdict.outcome is None else "Verdict:"
    statement = _build_statement(label, verdict, "validation example")
    statement = statement._replace(text=statement.text + format_weights_suffix(run, verdict))
    evaluation = read_evaluation(run)
    if evaluation and evaluation.task and _is_best_step(run, evaluation):
        return statement
    action = _suggest_eval(run, verdict, folder) if folder else None
    details = statement.details
    if verdict.rests_on_loss and action:
        details += ("That rests on loss alone; `eval` scores the task.",)
    elif verdict.rests_on_loss:
        details += ("That rests on loss alone.",)
    return statement._replace(details=details, action=action)


def _suggest_eval(run: StoredRun, verdict: Verdict, folder: str) -> Action | None:
    """Build the `eval` command, if the best weights can be scored and are not worse than base."""
    if not has_prompts(run) or not find_best_weights(run) or verdict.base.outcome == "worse":
        return None
    flags = (
        ["--scorer", run.training_config.custom_scorer] if run.training_config.custom_scorer else []
    )
    return Action.from_arguments("Next", "mlx_report", "eval", folder, *flags)


def format_weights_suffix(run: StoredRun, verdict: Verdict) -> str:
    """Return a suffix that names a verdict's step, or "" for the saved best weights."""
    best_weights = find_best_weights(run)
    if best_weights and best_weights.step == verdict.step:
        return ""
    if verdict.step is not None and find_weights_at_step(run, verdict.step):
        return f" (the weights of step {verdict.step:,})"
    return f" (at step {verdict.step:,}, whose weights were not kept)"


def _drop_superseded(evaluations: list[Evaluation]) -> list[Evaluation]:
    """Drop results whose only baseline is the base, if the same step and file have fuller ones."""
    with_all_baselines = set()
    for evaluation in evaluations:
        results = evaluation.losses or evaluation.task
        if results and results.controls:
            with_all_baselines.add((evaluation.step, type(results), results.file))

    def is_superseded(evaluation: Evaluation) -> bool:
        results = evaluation.losses or evaluation.task
        if results is None or results.controls:
            return False
        return (evaluation.step, type(results), results.file) in with_all_baselines

    return [evaluation for evaluation in evaluations if not is_superseded(evaluation)]


def _describe_evaluation(
    evaluation: Evaluation, label_suffix: str, *, with_private: bool
) -> list[Statement]:
    """Return a statement for each part that an evaluation has: loss, task and drift."""
    statements = []
    if evaluation.losses and (verdict := evaluation.loss_verdict):
        kind = "Pairs" if verdict.training_mode == "pairs" else "Loss"
        label = f"{kind}{label_suffix} on {evaluation.losses.file}:"
        statements.append(_build_statement(label, verdict, "example"))
    if evaluation.task and (verdict := evaluation.task_verdict):
        label = f"Task{label_suffix} on {evaluation.task.file}:"
        statements.append(_build_statement(label, verdict, "example", evaluation.task))
    if evaluation.drift:
        label = f"Drift{label_suffix}:"
        statements.append(describe_drift(label, evaluation.drift, with_private=with_private))
    return statements


def describe_drift(label: str, drift: Drift, *, with_private: bool = True) -> Statement:
    """State how far the fine-tuned model has moved from the base on prompts outside its task.

    Args:
        with_private: Whether to quote the prompt on which it moved the most.
    """
    total_tokens = sum(prompt.tokens for prompt in drift.prompts)
    changed_share = sum(prompt.changed for prompt in drift.prompts) / total_tokens
    divergence = Measurement.from_results(DRIFT, drift).mean
    details = [
        f"KL divergence {format_number(divergence)} nats per token, on {len(drift.prompts):,} "
        f"{drift.source}."
    ]
    if with_private:
        furthest = max(drift.prompts, key=lambda prompt: prompt.divergence / prompt.tokens)
        details.append(f"It moved furthest on: {shorten_to_line(furthest.prompt)}")
    text = (
        f"it would choose otherwise for {format_percent(changed_share)} of the tokens"
        " in the base model's answers"
    )
    return Statement(label, text, details=tuple(details))


def _build_statement(
    label: str, verdict: Verdict, unit: str, task: TaskScores | None = None
) -> Statement:
    """Describe a verdict, with a line of detail for each baseline.

    Args:
        unit: The noun for one of the verdict's examples.
    """
    base = verdict.base
    details = [
        f"{_name_metric(verdict, task)} {format_value(base, base.tuned)}, "
        f"on {format_count(base.examples, unit)}, against:"
    ]
    for baseline in verdict.controls:
        name = name_baseline(baseline, verdict, task)
        value = format_value(baseline, baseline.value)
        if baseline.metric is not base.metric:
            value += f" right, to its {format_value(baseline, baseline.tuned)}"
        details.append(f"- {name}, {value}: {_format_outcome(baseline)}")
    details += list_remarks(verdict, task)
    return Statement(
        label=label,
        text=describe_verdict(verdict),
        tone=get_tone(verdict),
        details=tuple(details),
        verdict=verdict,
        task=task,
    )


def _name_metric(verdict: Verdict, task: TaskScores | None) -> str:
    """Return the name of a verdict's main metric, to begin a sentence."""
    metric = verdict.base.metric
    if task:
        return f"Score by {task.scorer}"
    if verdict.training_mode == "reward":
        return "Reward"
    if metric.kind == "logged":
        return metric.key
    if metric is NLL:
        return "Loss without padding"
    return metric.heading.capitalize()


def describe_verdict(verdict: Verdict) -> str:
    """Return a verdict's conclusion as a phrase, such as "no better than the base"."""
    if verdict.outcome == "improved":
        return "improved on its first report, but not tested against a baseline"
    no_input = verdict.get_baseline("blind")
    if verdict.first_step is None:
        names = {
            "base": _name_base(verdict),
            "prompted": "prompting it",
            "blind": _NO_INPUT_BASELINE_NAMES.get(verdict.training_mode, "ignoring the question"),
        }
    else:  # A custom training loop, whose first validation stands in for the base.
        names = {"base": "at its start", "blind": "always predicting the majority class"}
        if no_input and verdict.against is no_input and no_input.outcome != "better":
            return f"better than at its start, but no better than {names['blind']}"
    if verdict.conclusion in _CONCLUSION_TEMPLATES:
        has_images = verdict.training_mode == "pictures"
        return _CONCLUSION_TEMPLATES[verdict.conclusion].format(
            base=names["base"],
            rule=no_input.length_rule if no_input else None,
            uses_input="sees the picture" if has_images else "reads the question",
        )
    *others, last = [f"than {names[baseline.name]}" for baseline in verdict.controls]
    if others:
        return f"better {', '.join(others)} and {last}"
    return f"better {last}"


def get_tone(verdict: Verdict) -> str:
    """Return the tone of a statement about the verdict: "good", "bad" or "plain"."""
    return {"better": "good", "worse": "bad"}.get(verdict.outcome or "", "plain")


def name_baseline(
    baseline: BaselineResult, verdict: Verdict, task: TaskScores | None = None
) -> str:
    """Return the display name of one of a verdict's baselines, such as "the base"."""
    if verdict.first_step is not None:
        if baseline.name == "base":
            return f"its first report, of step {verdict.first_step:,}"
        return "the majority class"
    setup = verdict.setup
    if baseline.name == "base" or setup is None:
        return _name_base(verdict)
    if baseline.name == "prompted":
        additions = []
        if setup.has_instruction:
            additions.append("your instruction")
        if setup.shots:
            additions.append(format_count(setup.shots, "example"))
        return f"{_name_base(verdict)} with {' and '.join(additions)}"
    return _name_no_input_baseline(baseline, setup, task)


def _name_base(verdict: Verdict) -> str:
    if verdict.setup and verdict.setup.starts_from_adapter:
        return "its starting adapter"
    return "the base"


def _name_no_input_baseline(
    baseline: BaselineResult, setup: BaselineSetup, task: TaskScores | None
) -> str:
    """Name the baseline that ignores the input: a length rule, majority class or shuffle."""
    if baseline.length_rule:
        return f"always choosing the {baseline.length_rule}"
    if setup.goal == "pictures" and not (task and task.is_blind_constant):
        return "itself with another row's picture"
    if baseline.metric is not SCORE:
        return "the commonest answer" if setup.has_labels else "itself after another row's prompt"
    if task is None:
        return "ignoring the question"
    return "the commonest answer" if task.is_blind_constant else "its answers to other rows"


def format_value(baseline: BaselineResult, value: float) -> str:
    """Format a value of the baseline's metric, as a percentage if the metric is one."""
    return format_percent(value, 1) if baseline.metric.is_percentage else format_number(value)


def format_interval(interval: Interval, format_spec: str = "+.3g") -> str:
    """Format a confidence interval as "low to high", or as "unknown" if it is not finite."""
    if not math.isfinite(interval.high - interval.low):
        return "unknown"
    return f"{interval.low:{format_spec}} to {interval.high:{format_spec}}"


def _format_outcome(baseline: BaselineResult) -> str:
    """Format how the fine-tuned model did against a baseline, with the difference's interval."""
    format_spec = "+.0%" if baseline.metric.is_percentage else "+.3g"
    bounds = format_interval(baseline.interval, format_spec)
    excludes_zero = baseline.interval.low > 0 or baseline.interval.high < 0
    if baseline.outcome == "tie" and excludes_zero:
        if baseline.name == "base":
            bounds += f"; the change may be under {NEGLIGIBLE_SHARE:.1%}"
        else:
            bounds += f"; a placebo could lead by {baseline.required_margin:.3g}"
    return f"{baseline.outcome} ({bounds})"


def select_table_metrics(evaluation: Evaluation) -> list[Metric]:
    """Select the columns for a table of models: the score, the preference rate and one loss."""
    means = evaluation.metric_means()
    metrics = [SCORE, PREFERRED]
    is_reward_training = evaluation.losses is not None and evaluation.losses.goal == "reward"
    if ANSWER_LOSS not in means:
        metrics.append(NLL)
    elif not is_reward_training:
        metrics.append(ANSWER_LOSS)
    return [metric for metric in metrics if metric in means]


def format_baseline_rows(
    evaluation: Evaluation, verdict: Verdict, metrics: list[Metric]
) -> list[list[str]]:
    """Return a table row for each baseline: its name, its metrics, and the outcome against it."""
    rows = []
    for baseline in verdict.controls:
        name = name_baseline(baseline, verdict, evaluation.task)
        values = [_measure_baseline(evaluation, baseline, metric) for metric in metrics]
        outcome = _format_outcome(baseline)
        if baseline.metric not in metrics:
            tuned_value = format_value(baseline, baseline.tuned)
            baseline_value = format_value(baseline, baseline.value)
            outcome += f" by {baseline.metric.heading}, {tuned_value} to {baseline_value}"
        rows.append([name, *map(format_number, values), outcome])
    return rows


def _measure_baseline(
    evaluation: Evaluation, baseline: BaselineResult, metric: Metric
) -> float | None:
    """Return a baseline's mean value of a metric, or None if it has none."""
    if metric is baseline.metric:
        return baseline.value
    # The task and the loss have different no-input baselines, so they cannot share a row.
    if baseline.name == "blind" or metric is DRIFT:
        return None
    measurement = evaluation.measure(metric, baseline.name)
    return measurement.mean if measurement else None


def list_remarks(
    verdict: Verdict, task: TaskScores | None = None, *, with_private: bool = True
) -> list[str]:
    """List sentences on a verdict's method and limits, followed by advice on what to do next.

    Args:
        with_private: Whether the remarks may quote text from the data.
    """
    method = "The ranges are 95% intervals of the difference"
    if verdict.picked_from > 1:
        method += f", and allow for picking the best of {verdict.picked_from:,}"
    remarks = [f"{method}."]
    remarks += list_sample_caveats(
        has_too_few=verdict.base.has_too_few_examples, leaked=verdict.leaked
    )
    if verdict.unscored:
        rows = format_count(verdict.unscored, "row")
        remarks.append(f"Left out: {rows} on which the scorer failed.")
    remarks += _list_missing_baselines(verdict)
    if verdict.has_lowered_both_answers:
        remarks.append(
            "It made both answers less likely, the chosen ones too, so it may give neither. Read "
            "some of its answers; a lower learning rate, or fewer steps, loses less."
        )
    if verdict.awaits_baselines:
        remarks.append("The other baselines are measured when the training ends, and by `eval`.")
    if task:
        remarks += _list_output_remarks(task, with_private=with_private)
    advice = _suggest_improvement(verdict)
    if advice:
        remarks.append(advice)
    return remarks


def list_sample_caveats(*, has_too_few: bool, leaked: int) -> list[str]:
    """List the caveats for a test that had too few examples or excluded leaked ones."""
    caveats = []
    if has_too_few:
        caveats.append(f"That is too few to be sure: the interval needs {MIN_EXAMPLES} examples.")
    if leaked:
        rows = format_count(leaked, "row")
        caveats.append(f"Left out: {rows} that leaked from the training set.")
    return caveats


def _list_missing_baselines(verdict: Verdict) -> list[str]:
    """List a sentence for each baseline that the model was not compared with."""
    if verdict.first_step is not None:
        if verdict.get_baseline("blind") is not None:
            return []
        return [
            "Ignoring the input may beat its start too. For a classifier, "
            "PerExample(is_right, targets=labels) tests that."
        ]
    if verdict.setup is None:
        return ["It was not tested against a prompt, or against ignoring the question."]
    return [f"No {name} control: {reason}." for name, reason in verdict.setup.left_out.items()]


def _list_output_remarks(task: TaskScores, *, with_private: bool) -> list[str]:
    """List what is notable in the generated outputs, such as unfinished ones."""
    outputs = [sample.tuned for sample in task.questions if not sample.leaked]
    remarks = []
    unfinished = sum(not output.stopped for output in outputs)
    if unfinished:
        answers = format_count(unfinished, "answer")
        remarks.append(f"{answers} had not stopped after {task.max_tokens:,} tokens.")
    if task.scorer in ("text", "exact") and not any(output.score for output in outputs):
        remarks.append(
            "None is right. If answers can be worded in several ways, give --scorer chrf."
        )
    guessed_fields = [field.name for field in compute_field_accuracies(task) if field.is_guessed]
    if guessed_fields:
        fields = format_count(len(guessed_fields), "field")
        names = f": {', '.join(guessed_fields[:5])}" if with_private else ""
        remarks.append(f"{fields} did no better than the commonest value{names}.")
    without_label = sum(output.why == NO_LABEL_REASON for output in outputs)
    if without_label:
        remarks.append(f"{format_count(without_label, 'answer')} named none of the labels.")
    return remarks


def _suggest_improvement(verdict: Verdict) -> str | None:
    """Return advice for a model that beats the base, but not every other baseline."""
    if verdict.base.outcome != "better" or verdict.conclusion is Conclusion.BARELY_CHANGED:
        return None
    no_input = verdict.get_baseline("blind")
    if no_input and verdict.conclusion is Conclusion.LENGTH_ONLY:
        rule = no_input.length_rule
        return f"Hold out, and train on, pairs in which the {rule} answer is rejected too."
    if verdict.conclusion is Conclusion.FORMAT_ONLY:
        pairing = "answer belongs to its prompt" if verdict.setup else "target belongs to its input"
        return f"See that each {pairing}. If it does, train longer or on more rows."
    if any(baseline.is_inconclusive for baseline in verdict.controls):
        return "More held-out rows may settle it."
    if verdict.conclusion in (Conclusion.WORSE_THAN_FEW_SHOT, Conclusion.NO_BETTER_THAN_FEW_SHOT):
        return "Use the base with a few examples in its prompt, or train on more rows."
    return None
