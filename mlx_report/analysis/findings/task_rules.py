"""Rules about the answers that a fine-tuned model gives: what it gets wrong, and why."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from mlx_report.analysis.answers import (
    LABEL_SCORER,
    NO_LABEL_REASON,
    is_right_or_wrong,
    list_scored_samples,
)
from mlx_report.analysis.findings.finding import Finding
from mlx_report.analysis.findings.learning_rates import DIVERGENCE_FACTOR
from mlx_report.analysis.groups import MissedLabel, find_missed_labels
from mlx_report.analysis.verdict import Conclusion, Evaluation, Verdict
from mlx_report.runs.results import TaskScores, TrainingFit
from mlx_report.utils.advice import Advice
from mlx_report.utils.formatting import format_count, shorten_to_line
from mlx_report.utils.metrics import ANSWER_LOSS, MIN_EXAMPLES

_MAX_NAMED_LABELS = 3
_MAX_LABEL_LENGTH = 60
_HIGH_LEARNING_RATE = 5e-4  # for a pretrained language model
_LOW_LEARNING_RATE = 2e-5
# A model has learned the format of its labels if it is within these margins of guessing among them.
_MAX_INVALID_SHARE = 0.2
_MAX_EXCESS_NATS = 1.0
_MAX_EXCESS_NATS_PER_TOKEN = 0.25  # Each token of a long label adds a little loss.
_MIN_DISAGREEMENT = 0.12  # of the training labels. Clean data of a hard task have up to this.

_NOT_LEARNED = (
    Conclusion.WORSE_THAN_BASE,
    Conclusion.NO_BETTER_THAN_BASE,
    Conclusion.BARELY_CHANGED,
    Conclusion.FORMAT_ONLY,
)


def diagnose_answers(
    evaluation: Evaluation | None,
    verdict: Verdict | None,
    *,
    learning_rate: float,
    training_fit: TrainingFit | None = None,
    is_still_improving: bool = False,
) -> Iterator[Finding]:
    """Yield what is wrong with a model, from its held-out results.

    Args:
        evaluation: The results behind the verdict. A custom loop has none.
        learning_rate: The highest learning rate of the training, or 0 if it is unknown.
        training_fit: How many of its own training answers the model reproduces.
        is_still_improving: Whether the validation metric was still improving when training ended.
    """
    if verdict is None:
        return
    task = evaluation.task if evaluation else None
    cause = _explain_verdict(evaluation, verdict, learning_rate)
    if cause is not None:
        yield cause
    if verdict.conclusion in _NOT_LEARNED:
        return  # Such a model misses most labels, which is no separate problem.
    missed = find_missed_labels(task)
    if missed:
        yield _report_missed_labels(missed, verdict.step)
    if task is None or training_fit is None:
        return
    if _disagrees_with_labels(task, training_fit, is_still_improving=is_still_improving):
        yield _report_suspect_labels(training_fit, verdict.step)


def _explain_verdict(
    evaluation: Evaluation | None, verdict: Verdict, learning_rate: float
) -> Finding | None:
    """Return the most likely cause of a verdict against the model, if there is one."""
    conclusion = verdict.conclusion
    no_input = verdict.get_baseline("blind")
    if learning_rate >= _HIGH_LEARNING_RATE:
        if_data_is_right = "If it does, lower the learning rate."
    else:
        if_data_is_right = "If it does, train for longer or on more rows."
    if conclusion is Conclusion.LENGTH_ONLY and no_input:
        rule = no_input.length_rule
        return _make_finding(
            "length_only",
            verdict,
            f"Choosing the {rule} answer is enough to get these pairs right.",
            f"Add pairs in which the {rule} answer is the rejected one, to both sets.",
        )
    if conclusion is Conclusion.STYLE_ONLY:
        return _make_finding(
            "style_only",
            verdict,
            "Its answers look like the expected ones, but lack their content.",
            f"Check that each training answer states what its prompt asks for. {if_data_is_right}",
        )
    if conclusion not in _NOT_LEARNED or verdict.base.has_too_few_examples:
        return None
    finding = _explain_wrong_answers(evaluation, verdict, learning_rate) if evaluation else None
    if finding is not None:
        return finding
    if conclusion is not Conclusion.FORMAT_ONLY and not _guesses_labels(evaluation, verdict):
        return None
    pairing = "answer belongs to its prompt" if verdict.setup else "target belongs to its input"
    return _make_finding(
        "format_only",
        verdict,
        "The model ignores its input. The training labels may be shuffled or misaligned.",
        f"Check that each {pairing}. {if_data_is_right}",
    )


def _explain_wrong_answers(
    evaluation: Evaluation, verdict: Verdict, learning_rate: float
) -> Finding | None:
    """Return a finding if the learning rate, or too little training, explains the answers."""
    has_learned_part = _has_learned_part(evaluation, verdict)
    is_unusable = _scores_nothing(evaluation.task) or not _has_learned_format(evaluation, verdict)
    tolerates_high_rate = has_learned_part and learning_rate >= _HIGH_LEARNING_RATE
    if is_unusable and not tolerates_high_rate:
        finding = _blame_learning_rate(verdict, learning_rate)
        if finding is not None:
            return finding
    if not has_learned_part:
        return None
    return _make_finding(
        "partly_learned",
        verdict,
        "The loss shows that the model has learned part of the task, but few of its answers are "
        "entirely right.",
        "Train for longer or, if the validation loss has stopped falling, add training rows.",
    )


def _blame_learning_rate(verdict: Verdict, learning_rate: float) -> Finding | None:
    """Return a finding if the learning rate can explain why not even the format was learned."""
    if learning_rate >= _HIGH_LEARNING_RATE:
        kind = "high"
        factor = DIVERGENCE_FACTOR
    elif 0 < learning_rate <= _LOW_LEARNING_RATE and _may_be_undertrained(verdict):
        kind = "low"
        factor = 10
    else:
        return None
    return Finding(
        kind=f"{kind}_learning_rate",
        step=verdict.step,
        message=(
            f"The model gives no usable answers. The learning rate, {learning_rate:g}, is probably "
            f"too {kind}."
        ),
        advice=Advice(),
        learning_rate_factor=factor,
    )


def _has_learned_part(evaluation: Evaluation, verdict: Verdict) -> bool:
    """Return whether a model is mostly wrong, but uses its prompt more than the base model does."""
    task = evaluation.task
    by_loss = evaluation.loss_verdict
    if task is None or by_loss is None or not is_right_or_wrong(task):
        return False
    if verdict.base.outcome != "tie" or verdict.base.tuned >= 0.5:
        return False
    shuffled = by_loss.get_baseline("blind")
    if shuffled is None or shuffled.base_gain is None or by_loss.base.outcome != "better":
        return False
    # A pretrained model uses its prompt already, and still does if it learns only a format.
    return replace(shuffled, required_margin=max(shuffled.base_gain, 0)).outcome == "better"


def _guesses_labels(evaluation: Evaluation | None, verdict: Verdict) -> bool:
    """Return whether the model gives valid labels, but is right no more often than the majority.

    Guessing among many labels scores so little that it can tie with a base model that scores 0.
    """
    majority = verdict.get_baseline("blind")
    if evaluation is None or majority is None or not (verdict.setup and verdict.setup.has_labels):
        return False
    if majority.uses_input or majority.tuned > majority.value:
        return False
    if verdict.conclusion is Conclusion.BARELY_CHANGED:
        return False
    return _has_learned_format(evaluation, verdict)


def _scores_nothing(task: TaskScores | None) -> bool:
    """Return whether every answer scores 0, however far the loss has fallen."""
    return task is not None and not any(sample.tuned.score for sample in list_scored_samples(task))


def _may_be_undertrained(verdict: Verdict) -> bool:
    """Return False if training did harm, or began from weights that had learned already."""
    is_second_stage = verdict.setup is not None and verdict.setup.starts_from_adapter
    return verdict.base.outcome != "worse" and not is_second_stage


def _has_learned_format(evaluation: Evaluation, verdict: Verdict) -> bool:
    """Return whether the model is at least as good as one that imitates answers at random.

    Wrong labels still teach the format. A learning rate that wrecks the model does not.
    """
    task = evaluation.task
    losses = evaluation.losses
    if task is not None and task.scorer == LABEL_SCORER:
        outputs = [sample.tuned for sample in list_scored_samples(task)]
        invalid = sum(output.why == NO_LABEL_REASON or not output.stopped for output in outputs)
        if invalid > _MAX_INVALID_SHARE * len(outputs):
            return False
    if losses is None or losses.goal != "answers":
        return True
    answers = [loss.answer for loss in losses.tuned if loss.answer]
    if answers and verdict.setup and verdict.setup.has_labels:
        label_count = len(Counter(answer.tokenization for answer in answers))
        mean_loss = sum(answer.nll for answer in answers) / len(answers)
        mean_tokens = sum(answer.tokens for answer in answers) / len(answers)
        margin = max(_MAX_EXCESS_NATS, _MAX_EXCESS_NATS_PER_TOKEN * mean_tokens)
        return mean_loss < math.log(label_count) + margin
    return not evaluation.measure(ANSWER_LOSS).mean >= evaluation.measure(ANSWER_LOSS, "base").mean


def _report_missed_labels(missed: list[MissedLabel], step: int | None) -> Finding:
    sentences = []
    for label in missed[:_MAX_NAMED_LABELS]:
        name = shorten_to_line(label.label, _MAX_LABEL_LENGTH)
        answer = shorten_to_line(label.answer, _MAX_LABEL_LENGTH)
        sentences.append(
            f'The model never gets "{name}" right (0 of {label.examples:,}). It answers "{answer}" '
            f"for {label.answer_count:,} of those rows."
        )
    if len(missed) > _MAX_NAMED_LABELS:
        sentences.append(
            f"It misses {format_count(len(missed) - _MAX_NAMED_LABELS, 'more label')}."
        )
    message = " ".join(sentences)
    if any(label.is_confused for label in missed):
        advice = (
            "Review the training rows of both labels. Correct any that are mislabelled, add rows "
            "if the missed label has few, and train again."
        )
        return Finding(kind="confused_label", step=step, message=message, advice=Advice(advice))
    advice = "Train for longer, or add training rows with that label."
    return Finding(kind="unlearned_label", step=step, message=message, advice=Advice(advice))


def _disagrees_with_labels(task: TaskScores, fit: TrainingFit, *, is_still_improving: bool) -> bool:
    """Return whether the model gets many training labels wrong, and no fewer than held-out ones.

    A model normally does better on the rows that it was trained on. One that is still improving
    may only need more steps, so it has to do clearly worse on them.
    """
    if task.scorer != LABEL_SCORER or fit.rows < MIN_EXAMPLES:
        return False
    samples = list_scored_samples(task)
    held_out_errors = sum(sample.tuned.score < 1 for sample in samples) / len(samples)
    if is_still_improving:
        held_out_errors += 1 / math.sqrt(len(samples))  # At least two standard errors.
    return 1 - fit.reproduced / fit.rows >= max(_MIN_DISAGREEMENT, held_out_errors)


def _report_suspect_labels(fit: TrainingFit, step: int | None) -> Finding:
    return Finding(
        kind="suspect_labels",
        step=step,
        message=(
            f"The model disagrees with {fit.rows - fit.reproduced:,} of {fit.rows:,} sampled "
            "training labels. Those rows may be mislabelled, or it may need more training."
        ),
        advice=Advice("Review the training labels, correct the wrong ones, and train again."),
    )


def _make_finding(kind: str, verdict: Verdict, message: str, advice: str) -> Finding:
    return Finding(kind=kind, step=verdict.step, message=message, advice=Advice(advice))
