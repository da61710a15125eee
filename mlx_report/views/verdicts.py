"""A verdict in words and as a table, for the terminal, the page and the model card."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from mlx_report.analysis.answers import (
    CHRF_SCORER,
    NO_LABEL_REASON,
    compute_field_accuracies,
    is_right_or_wrong,
    list_scored_samples,
)
from mlx_report.analysis.intervals import Interval
from mlx_report.analysis.json_answers import JSON_SCORER
from mlx_report.analysis.measurement import Measurement
from mlx_report.analysis.verdict import NEGLIGIBLE_SHARE, BaselineResult, Conclusion, Verdict
from mlx_report.runs.results import BaselineSetup, Drift, TaskScores
from mlx_report.utils.formatting import format_count, format_number, format_percent, shorten_to_line
from mlx_report.utils.metrics import (
    ANSWER_ACCURACY,
    DETAILS,
    DRIFT,
    MIN_EXAMPLES,
    NLL,
    PREFERRED,
    SCORE,
    Metric,
)
from mlx_report.views.wording import ResultTable, Statement

FINE_TUNED = "Fine-tuned"

_CONCLUSION_TEMPLATES = {
    Conclusion.TOO_FEW_EXAMPLES: "too few examples to tell",
    Conclusion.WORSE_THAN_BASE: "worse than {base}",
    Conclusion.NO_BETTER_THAN_BASE: "no better than {base}",
    Conclusion.BARELY_CHANGED: "barely better than {base}",
    Conclusion.LENGTH_ONLY: "better than {base}, but no better than choosing the {rule} answer",
    Conclusion.FORMAT_ONLY: "it has not learned the task, and is no better than {no_input}",
    Conclusion.STYLE_ONLY: "it learned the style of the answers, but little of their content",
    Conclusion.WORSE_THAN_FEW_SHOT: "better than {base}, but worse than few-shot prompting",
    Conclusion.NO_BETTER_THAN_FEW_SHOT: "better than {base}, but no better than few-shot prompting",
    Conclusion.INPUT_USE_UNPROVEN: "better than {base}, but not clearly better than {no_input}",
    Conclusion.INPUT_USE_UNTESTED: "better than {base}, but not yet tested against other baselines",
    Conclusion.TASK_NOT_SCORED: "the loss fell, but the task is not yet scored",
}
# By the stored name of the baseline.
_SKIPPED_BASELINE_NAMES = {"prompted": "Few-shot", "blind": "Shuffled-prompt"}
_HEADINGS = {NLL: "loss without padding", ANSWER_ACCURACY: "accuracy"}
_TONES = {"better": "good", "worse": "bad", "tie": "bad"}


@dataclass(frozen=True)
class ScoreFormat:
    """How the values of a metric are shown.

    Attributes:
        heading: The metric's name above a column.
        scale: The factor of a value: 100 for a percentage, and for chrF.
    """

    heading: str
    scale: float = 1
    is_percentage: bool = False

    @classmethod
    def for_metric(cls, metric: Metric, task: TaskScores | None = None) -> Self:
        """Choose the format of a metric, which for a task's score depends on its scorer."""
        if metric is not SCORE or task is None:
            heading = _HEADINGS.get(metric, metric.heading)
            return cls(heading, 100, is_percentage=True) if metric.is_percentage else cls(heading)
        if task.scorer == CHRF_SCORER:
            return cls("chrF", 100)
        if is_right_or_wrong(task):
            return cls("accuracy", 100, is_percentage=True)
        if task.scorer == JSON_SCORER:
            return cls("fields correct", 100, is_percentage=True)
        return cls("reward" if task.controls and task.controls.goal == "reward" else "score")

    def format_value(self, value: float | None) -> str:
        """Format one value, or a missing one."""
        if value is None or self.scale == 1 or not math.isfinite(value):
            return format_number(value)
        return format_percent(value) if self.is_percentage else f"{value * self.scale:.1f}"

    def format_difference(self, interval: Interval) -> str:
        """Format the interval of a difference. That of a percentage is in points."""
        scaled = Interval(interval.low * self.scale, interval.high * self.scale)
        if self.scale == 1:
            return format_interval(scaled)
        is_near_zero = min(map(abs, scaled)) < 1  # Rounding must not hide which side it is on.
        return format_interval(
            scaled, "+.0f" if self.is_percentage and not is_near_zero else "+.1f"
        )


def format_interval(interval: Interval, format_spec: str = "+.3g") -> str:
    """Format a confidence interval as "low to high", or as "unknown" if it is not finite."""
    if not math.isfinite(interval.high - interval.low):
        return "unknown"
    return f"{interval.low:{format_spec}} to {interval.high:{format_spec}}"


def build_report(
    verdict: Verdict, task: TaskScores | None, *, rows: str, with_private: bool = True
) -> Statement:
    """Describe a verdict: how good the model is, a table of its baselines, and the conclusion.

    Args:
        task: The scored answers, if the verdict comes from them.
        rows: What the model was evaluated on, such as a file's name.
        with_private: Whether text from the data may be quoted.
    """
    return Statement(
        label="Verdict:" if verdict.outcome else "No verdict yet:",
        text=f"{describe_verdict(verdict)}.",
        tone=get_tone(verdict),
        details=tuple(list_remarks(verdict, task, with_private=with_private)),
        headline=format_result(verdict, task, rows),
        table=build_baseline_table(verdict, task),
        verdict=verdict,
        task=task,
    )


def format_result(verdict: Verdict, task: TaskScores | None, rows: str) -> str:
    """Say how good a model is, such as "357 of 400 correct (89%) on data/test.jsonl"."""
    base = verdict.base
    score_format = ScoreFormat.for_metric(base.metric, task)
    value = score_format.format_value(base.tuned)
    if task is not None and score_format.is_percentage:
        scores = [sample.tuned.score for sample in list_scored_samples(task)]
        count = f"{scores.count(1):,} of {len(scores):,} correct"
        if is_right_or_wrong(task):
            return f"{count} ({value}) on {rows}"
        return f"{count}, with {value} of the fields, on {rows}"
    if base.metric is PREFERRED:
        pairs = format_count(base.examples, "pair")
        return f"prefers the chosen answer in {value} of {pairs} of {rows}"
    return f"{score_format.heading} {value} on {format_count(base.examples, 'example')} of {rows}"


def build_baseline_table(
    verdict: Verdict,
    task: TaskScores | None,
    derived: Sequence[tuple[str, float | None]] = (),
) -> ResultTable:
    """Return a row for the fine-tuned model, and then one for each baseline.

    Args:
        derived: The names and values of models that were made from it, which go above it.
    """
    main_format = ScoreFormat.for_metric(verdict.base.metric, task)
    rows = [
        (name, main_format.format_value(value), "", "")
        for name, value in (*derived, (FINE_TUNED, verdict.base.tuned))
    ]
    for baseline in verdict.controls:
        name = name_baseline(baseline, verdict, task)
        score_format = ScoreFormat.for_metric(baseline.metric, task)
        value = score_format.format_value(baseline.value)
        if baseline.metric is not verdict.base.metric:
            name += f" ({value} correct, against {score_format.format_value(baseline.tuned)})"
            value = ""
        difference = score_format.format_difference(baseline.interval)
        rows.append((name, value, difference, _format_outcome(baseline, score_format)))
    return ResultTable(("", main_format.heading, "difference (95% CI)", ""), tuple(rows))


def _format_outcome(baseline: BaselineResult, score_format: ScoreFormat) -> str:
    """Return the outcome against a baseline. A tie whose interval excludes 0 is explained."""
    excludes_zero = baseline.interval.low > 0 or baseline.interval.high < 0
    if baseline.outcome != "tie" or not excludes_zero:
        return baseline.outcome
    if baseline.name == "base":
        return f"tie (may be under {NEGLIGIBLE_SHARE:.1%})"
    return f"tie (needs a lead of {baseline.required_margin * score_format.scale:.3g})"


def describe_verdict(verdict: Verdict) -> str:
    """Return a verdict's conclusion as a phrase, such as "no better than the base model"."""
    no_input = verdict.get_baseline("blind")
    if verdict.first_step is not None:  # A custom loop's first validation stands in for the base.
        base = "its first validation"
        if verdict.outcome == "improved":
            return f"better than {base}, but not tested against a baseline"
    elif verdict.setup and verdict.setup.starts_from_adapter:
        base = "the adapter that it started from"
    else:
        base = "the base model"
    if verdict.conclusion is Conclusion.BETTER:
        return "better than every baseline" if len(verdict.controls) > 1 else f"better than {base}"
    if _may_beat_few_shot(verdict):
        return f"better than {base}, but not clearly better than few-shot prompting"
    has_classes = verdict.setup is None or verdict.setup.has_labels
    ignored = "image" if verdict.training_mode == "pictures" else "prompt"
    return _CONCLUSION_TEMPLATES[verdict.conclusion].format(
        base=base,
        rule=no_input.length_rule if no_input else None,
        no_input="the majority class" if has_classes else f"ignoring the {ignored}",
    )


def _may_beat_few_shot(verdict: Verdict) -> bool:
    """Return whether only a tie with few-shot prompting remains, and it may hide a gain."""
    is_tied = verdict.conclusion is Conclusion.NO_BETTER_THAN_FEW_SHOT
    return is_tied and verdict.against.is_inconclusive


def get_tone(verdict: Verdict) -> str:
    """Return the tone of a statement about the verdict: "good", "bad" or "plain"."""
    if verdict.is_worth_shipping and verdict.outcome != "better":
        return "plain"
    if verdict.outcome == "tie" and verdict.against.is_inconclusive:
        return "plain"
    return _TONES.get(verdict.outcome or "", "plain")


def name_baseline(
    baseline: BaselineResult, verdict: Verdict, task: TaskScores | None = None
) -> str:
    """Return the name of a baseline in a table, such as "Base model, 8-shot"."""
    if verdict.first_step is not None:
        if baseline.name == "base":
            return f"First validation (step {verdict.first_step:,})"
        return "Majority class"
    setup = verdict.setup
    base = "Starting adapter" if setup and setup.starts_from_adapter else "Base model"
    if baseline.name == "base" or setup is None:
        return base
    if baseline.name == "blind":
        return _name_no_input_baseline(baseline, setup, task)
    parts = [base]
    if setup.has_instruction:
        parts.append("instructed")
    if setup.shots:
        parts.append(f"{setup.shots}-shot")
    return ", ".join(parts)


def _name_no_input_baseline(
    baseline: BaselineResult, setup: BaselineSetup, task: TaskScores | None
) -> str:
    """Name the baseline that ignores the input: a length rule, the majority or a shuffle."""
    if baseline.length_rule:
        return f"Always the {baseline.length_rule} answer"
    is_constant = task.is_blind_constant if task else setup.has_labels
    if is_constant:
        return "Majority class" if setup.has_labels else "Most common answer"
    return f"{FINE_TUNED}, shuffled {'images' if setup.goal == 'pictures' else 'prompts'}"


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
        f"it predicts a different token at {format_percent(changed_share)} of the positions"
        " in the base model's answers."
    )
    return Statement(label, text, details=tuple(details))


def list_remarks(
    verdict: Verdict, task: TaskScores | None = None, *, with_private: bool = True
) -> list[str]:
    """List what limits a verdict, and what would settle a tie.

    Args:
        with_private: Whether the remarks may quote text from the data.
    """
    remarks = []
    if verdict.missing_content is not None and verdict.conclusion is Conclusion.STYLE_ONLY:
        remarks.append(_describe_missing_content(verdict.missing_content))
    remarks += list_sample_caveats(
        has_too_few=verdict.base.has_too_few_examples, leaked=verdict.leaked
    )
    if verdict.unscored:
        remarks.append(
            f"Excluded {format_count(verdict.unscored, 'row')} that the scorer failed on."
        )
    remarks += _list_missing_baselines(verdict)
    if verdict.has_lowered_both_answers:
        remarks.append(
            "Both the chosen and the rejected answers became less likely, so it may give neither. "
            "Read some of its answers, and try a lower learning rate or fewer steps."
        )
    if task:
        remarks += _list_output_remarks(task, with_private=with_private)
    if verdict.conclusion in (Conclusion.WORSE_THAN_FEW_SHOT, Conclusion.NO_BETTER_THAN_FEW_SHOT):
        remarks.append(
            "Few-shot prompting may be all that you need. More training rows may beat it."
        )
    majority = verdict.get_baseline("blind")
    if majority and majority.uses_input and majority.outcome != "better":
        remarks.append(
            "It does use its input: it gets rare answers right, but they add little to accuracy."
        )
    is_open = verdict.base.outcome == "better" and verdict.against.is_inconclusive
    if is_open and not verdict.base.has_too_few_examples:
        remarks.append("More held-out rows may settle the tie.")
    return remarks


def _describe_missing_content(result: BaselineResult) -> str:
    own = format_percent(max(result.tuned, 0))
    reference = format_percent(result.value)
    if result.metric is DETAILS:
        return (
            f"Its answers have {own} of the details of the expected ones, and its answers to "
            f"other rows have {reference}."
        )
    return (
        f"It may be making up facts: {own} of the content of its answers comes from the prompt, "
        f"against {reference} in the expected answers."
    )


def list_sample_caveats(*, has_too_few: bool, leaked: int) -> list[str]:
    """List the caveats for a test that had too few examples or excluded leaked ones."""
    caveats = []
    if has_too_few:
        caveats.append(f"These are too few examples to be sure. Score at least {MIN_EXAMPLES}.")
    if leaked:
        caveats.append(f"Excluded {format_count(leaked, 'row')} that leaked from the training set.")
    return caveats


def _list_missing_baselines(verdict: Verdict) -> list[str]:
    """List a sentence for each baseline that the model was not compared with."""
    if verdict.first_step is not None:
        if verdict.get_baseline("blind") is not None:
            return []
        return [
            "For a classifier, log PerExample(correct, targets=labels) to add the majority-class "
            "baseline."
        ]
    if verdict.setup is None:
        return ["The base model was the only baseline. `mlx_report eval` measures the others."]
    remarks = [
        f"{_SKIPPED_BASELINE_NAMES.get(name, name)} baseline skipped: {reason}."
        for name, reason in verdict.setup.left_out.items()
    ]
    if verdict.awaits_baselines:
        remarks.append(
            "The other baselines are measured when training ends, or by `mlx_report eval`."
        )
    return remarks


def _list_output_remarks(task: TaskScores, *, with_private: bool) -> list[str]:
    """List what is notable in the generated outputs, such as unfinished ones."""
    outputs = [sample.tuned for sample in list_scored_samples(task)]
    remarks = []
    unfinished = sum(not output.stopped for output in outputs)
    if unfinished:
        answers = format_count(unfinished, "answer")
        remarks.append(f"{answers} did not stop within {task.max_tokens:,} tokens.")
    if task.scorer in ("text", "exact") and not any(output.score for output in outputs):
        remarks.append("If answers can be worded in several ways, score them with --scorer chrf.")
    guessed_fields = [field.name for field in compute_field_accuracies(task) if field.is_guessed]
    if guessed_fields:
        fields = format_count(len(guessed_fields), "field")
        names = f": {', '.join(guessed_fields[:5])}" if with_private else ""
        remarks.append(f"On {fields}, it is no better than the most common value{names}.")
    without_label = sum(output.why == NO_LABEL_REASON for output in outputs)
    if without_label:
        remarks.append(f"{format_count(without_label, 'answer')} gave no valid label.")
    return remarks
