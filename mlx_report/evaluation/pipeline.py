"""The two steps of every evaluation: `predict` needs the model, and `score` only its outputs."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from msgspec import structs

from mlx_report.analysis.answers import CHRF_SCORER
from mlx_report.analysis.verdict import Evaluation
from mlx_report.data.held_out import Sample
from mlx_report.data.rows import get_tool_calls
from mlx_report.evaluation.baselines import find_shuffle_partners
from mlx_report.evaluation.content import Shares, measure_details, measure_grounding
from mlx_report.evaluation.models import Model
from mlx_report.evaluation.outputs import ModelOutput
from mlx_report.evaluation.tasks import Task
from mlx_report.runs.results import (
    BaselineSetup,
    ExampleLoss,
    Losses,
    ResultFingerprint,
    ResultsT,
    ScoredOutput,
    ScoredSample,
    TaskScores,
    TrainingFit,
    number_turns,
)
from mlx_report.utils.formatting import escape_surrogates, format_count
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.sequences import group_indices
from mlx_report.utils.system.secrets import Masker

Baseline = Literal["few_shot", "shuffled"]


class ScorerError(UsageError):
    """The scorer failed on most of a model's answers, so the rest are not a fair sample."""


@dataclass(kw_only=True)
class Predictions:
    """One model's losses and outputs on a task. The outputs follow the order of its questions."""

    losses: list[ExampleLoss]
    outputs: list[ModelOutput] = field(default_factory=list)
    shuffled_losses: list[ExampleLoss] = field(default_factory=list)
    few_shot_losses: list[ExampleLoss] = field(default_factory=list)
    few_shot_outputs: dict[int, ModelOutput] = field(default_factory=dict)
    has_few_shot_failed: bool = False

    @property
    def has_diverged(self) -> bool:
        return not all(math.isfinite(loss.nll) for loss in self.losses)


def predict(
    task: Task, model: Model, *baselines: Baseline, losses: list[ExampleLoss] | None = None
) -> Predictions:
    """Compute each sample's loss, and generate outputs if the task has a scorer.

    Args:
        baselines: The other inputs to run the model on.
        losses: The samples' losses, if a trainer's validation has already computed them.
    """
    dataset = task.dataset
    if losses is None:
        losses = model.loss(dataset.samples, task, "loss")
    predictions = Predictions(losses=losses)
    if predictions.has_diverged:
        return predictions
    predictions.outputs = model.generate(task.questions, task, task.label, losses)
    if "shuffled" in baselines:
        predictions.shuffled_losses = shuffled_losses(task, model)
    if "few_shot" in baselines and dataset.few_shot:
        predictions.few_shot_losses = _keep_finite(
            model.loss(dataset.few_shot, task, "few-shot loss")
        )
        predictions.has_few_shot_failed = not predictions.few_shot_losses
        prompted = enumerate(map(dataset.with_few_shot, task.questions))
        fitting = {index: sample for index, sample in prompted if sample}
        outputs = model.generate(
            list(fitting.values()), task, "few-shot answers", predictions.few_shot_losses
        )
        predictions.few_shot_outputs = dict(zip(fitting, outputs, strict=True))
    return predictions


def shuffled_losses(task: Task, model: Model) -> list[ExampleLoss]:
    """Compute the loss of each answer after another sample's input."""
    return _keep_finite(model.loss(task.dataset.shuffled, task, "shuffled-prompt loss"))


def measure_training_fit(task: Task, model: Model) -> TrainingFit | None:
    """Count how many answers of a sample of the training rows the model would reproduce."""
    losses = model.loss(task.dataset.training_samples, task, "training rows")
    answers = [loss.answer for loss in losses if loss.answer and loss.answer.is_whole]
    if not answers:
        return None
    return TrainingFit(len(answers), sum(answer.correct == answer.tokens for answer in answers))


def _keep_finite(losses: list[ExampleLoss]) -> list[ExampleLoss]:
    return [loss for loss in losses if math.isfinite(loss.nll)]


def score(
    task: Task,
    predictions: Predictions,
    base: Evaluation | None,
    fingerprint: ResultFingerprint | None = None,
    *,
    name: str = "the model",
) -> Evaluation:
    """Score a model's outputs, and combine its results with those of its baselines.

    Args:
        base: An evaluation that has the base model's results. None if this is the base model.
        fingerprint: Identifies the model.
        name: What to call the model in a warning.

    Raises:
        ScorerError: The scorer failed on most rows.
    """
    dataset = task.dataset
    if fingerprint is not None:
        fingerprint = structs.replace(fingerprint, rows=dataset.checksum)
    if base is None or base.losses is None:
        losses = Losses(
            file=dataset.source.name,
            tuned=predictions.losses,
            base=predictions.losses,
            is_plain_text=not any(sample.has_prompt_and_answer for sample in dataset.samples),
            left_out=dataset.left_out,
            controls=_get_baseline_setup(task, predictions),
            prompted=predictions.few_shot_losses,
            base_blind=predictions.shuffled_losses,
            usage=dataset.usage,
        )
    else:
        losses = structs.replace(
            base.losses, tuned=predictions.losses, blind=predictions.shuffled_losses
        )
    losses = structs.replace(losses, basis=fingerprint, task=None)
    scores = None
    if predictions.outputs and (base is None or base.task is not None):
        base_scores = base.task if base else None
        scores = make_storable(_score_outputs(task, predictions, base_scores, losses, name))
    return Evaluation(None, make_storable(losses) if predictions.losses else None, scores)


def _get_baseline_setup(task: Task, predictions: Predictions) -> BaselineSetup:
    setup = task.dataset.setup
    if predictions.has_few_shot_failed and "prompted" not in setup.left_out:
        left_out = setup.left_out | {"prompted": "it could not be measured"}
        return structs.replace(setup, left_out=left_out)
    return setup


def _score_outputs(
    task: Task, predictions: Predictions, base: TaskScores | None, losses: Losses, name: str
) -> TaskScores:
    """Score each output. Exclude a row if the scorer fails on the model's or the base's answer."""
    scorer = task.scorer
    base_questions = base.by_turn() if base else {}
    no_input: dict[int, ScoredOutput] = {}
    is_majority = False
    details: Shares = {}
    grounding: Shares = {}
    if base:
        no_input, is_majority = _score_input_free_baseline(task, predictions.outputs)
    if no_input and scorer.name == CHRF_SCORER:
        texts = [output.text for output in predictions.outputs]
        details = measure_details(task.questions, texts)
        grounding = measure_grounding(task.questions, texts)
    questions = []
    errors: dict[str, str] = {}
    for index, key in enumerate(number_turns(sample.id for sample in task.questions)):
        sample = task.questions[index]
        if base and key not in base_questions:
            continue
        answer = scorer.score(predictions.outputs[index], sample)
        if isinstance(answer, str):
            errors.setdefault(sample.id, f"{scorer.name} failed on {sample.place}: {answer}")
            continue
        if base:
            base_answer = base_questions[key].base
            few_shot = base_questions[key].prompted
        else:
            base_answer = answer
            few_shot = _score_or_none(task, predictions.few_shot_outputs.get(index), sample)
        questions.append(
            ScoredSample(
                id=sample.id,
                line=sample.line,
                prompt=sample.prompt,
                expected=sample.expected,
                base=base_answer,
                tuned=answer,
                leaked=sample.leaked,
                prompted=few_shot,
                blind=no_input.get(index),
                chat=sample.chat,
                group=task.get_group(sample),
                details=details.get(index),
                grounding=grounding.get(index),
            )
        )
    questions = [question for question in questions if question.id not in errors]
    if errors:
        first_error = next(iter(errors.values()))
        failures = f"{format_count(len(errors), 'row')} of {name}"
        if len(errors) > len({question.id for question in questions}):
            raise ScorerError(f"{first_error}. The scorer failed on most rows: {failures}")
        warn(f"{first_error}. Skipped {failures}")
    return TaskScores(
        file=task.dataset.source.name,
        unit=task.dataset.source.unit,
        scorer=scorer.name,
        scorer_version=scorer.version,
        max_tokens=task.max_tokens,
        questions=questions,
        left_out=losses.left_out + task.count_skipped_leaks(),
        basis=losses.basis,
        controls=base.controls if base else losses.controls,
        has_fitted_limit=task.scoring.max_tokens is None,
        is_blind_constant=is_majority,
        unscored=len(errors) + (base.unscored if base else 0),
        group_by=task.scoring.group_by,
    )


def _score_or_none(task: Task, output: ModelOutput | None, sample: Sample) -> ScoredOutput | None:
    answer = None if output is None else task.scorer.score(output, sample)
    return answer if isinstance(answer, ScoredOutput) else None


def _score_input_free_baseline(
    task: Task, outputs: list[ModelOutput]
) -> tuple[dict[int, ScoredOutput], bool]:
    """Score what a model could answer without reading the question.

    That is its answer to another question, or the majority answer where that scores more.

    Returns:
        The scores by the question's index, and whether all are of the majority answer.
    """
    questions = task.questions
    others = find_shuffle_partners(questions)
    if not others or "blind" in task.dataset.setup.left_out:
        return {}, False

    def score_all(candidates: dict[int, ModelOutput | None]) -> dict[int, float]:
        answers = {i: _score_or_none(task, out, questions[i]) for i, out in candidates.items()}
        return {index: answer.score for index, answer in answers.items() if answer}

    no_input: dict[int, ScoredOutput] = {}
    is_majority = True
    for group in group_indices([question.row.kind() for question in questions]):
        scores = score_all({index: outputs[others[index]] for index in group})
        majority = score_all(
            dict.fromkeys(group, _find_majority_answer([questions[i] for i in group]))
        )
        if majority and (not scores or _mean(majority) >= _mean(scores)):
            scores = majority
        else:
            is_majority = False
        no_input |= {
            index: ScoredOutput("", stopped=True, score=value) for index, value in scores.items()
        }
    return no_input, is_majority


def _mean(scores: dict[int, float]) -> float:
    return statistics.fmean(scores.values())


def _find_majority_answer(questions: list[Sample]) -> ModelOutput | None:
    """Return the most common expected answer, or None if no two are the same."""
    ((text, count),) = Counter(question.expected for question in questions).most_common(1)
    row = next(question.row for question in questions if question.expected == text)
    return ModelOutput(text, calls=tuple(get_tool_calls(row.turns[-1]))) if count > 1 else None


def make_storable(results: ResultsT) -> ResultsT:
    """Return the results with each text free of secrets, and valid as UTF-8."""
    masker = Masker()

    def masked(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: masked(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [masked(item) for item in value]
        return masker.mask_text(escape_surrogates(value)) if isinstance(value, str) else value

    return msgspec.convert(masked(msgspec.to_builtins(results)), type(results))
