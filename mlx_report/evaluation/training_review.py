"""`eval --split train`: scoring the training rows on purpose, to find those that may be wrong.

A model learns the pattern of the right rows before it memorizes the wrong ones. So a row's loss is
averaged over the run's checkpoints, which ranks errors better than the final weights do.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mlx_report.data.held_out import TokenizedSample
from mlx_report.data.labels import find_labels
from mlx_report.data.rows import is_replayed
from mlx_report.evaluation.checkpoints import find_intermediate_checkpoints
from mlx_report.evaluation.evaluator import EvalOptions, resolve_config
from mlx_report.evaluation.models import load_mlx_model
from mlx_report.evaluation.tasks import ScoringConfig, Task
from mlx_report.runs.results import AnswerLoss, ExampleLoss
from mlx_report.runs.weights import Weights
from mlx_report.utils.arrays import Floats
from mlx_report.utils.messages import UsageError

_MAX_CHECKPOINTS = 5  # besides the weights under review
_MAX_SUSPECTS = 1000
_MIN_EXCESS_NATS = 2.0
_LABEL_SIGMAS = 1.5  # The absolute limit does most of the work for labels.
_TEXT_SIGMAS = 2.5
_SIGMAS_PER_QUARTILE = 0.6745


class Suspect(NamedTuple):
    """A training row that the model disagrees with. The field names are JSON keys.

    Attributes:
        answer: The model's own answer. It may be the expected one, if it has memorized that.
        loss: The summed loss of the expected answer in nats, as a mean over the checkpoints.
    """

    file: str
    line: int
    prompt: str
    expected: str
    answer: str
    loss: float


@dataclass(frozen=True, kw_only=True)
class TrainingReview:
    """How one model does on its own training rows.

    Attributes:
        unit: What the file's rows are counted in, such as "line".
        reproduced: How many of the answers greedy decoding gives exactly.
        checkpoints: The number of weights that the losses are averaged over.
        suspects: The rows that it disagrees with, the worst first.
    """

    name: str
    path: str
    file: str
    unit: str
    examples: int
    reproduced: int
    checkpoints: int
    suspects: list[Suspect]


def review_training_rows(
    adapter: Weights, adapters: list[Weights], options: EvalOptions
) -> TrainingReview:
    """Score an adapter's training rows, without the replayed ones.

    Raises:
        UsageError: The rows cannot be read, or have no prompts and answers.
    """
    config = resolve_config(adapter, adapters, options)
    if config.training_mode != "answers":
        raise UsageError("--split train needs a supervised fine-tune of a language model")
    trusted = options.trust_remote_code
    source = str(adapter.file) if adapter.is_whole_model else config.model
    checkpoints = _choose_checkpoints(adapter)
    scoring = ScoringConfig.from_training_config(config, "exact", options.max_tokens)

    task = None
    all_losses = []
    for weights in (*checkpoints, adapter):
        loaded = None if weights.is_whole_model else weights
        with load_mlx_model(weights.name, source, loaded, trusted=trusted) as model:
            task = task or _keep_scorable_samples(
                Task(model.dataset(config, options.rows, []), scoring)
            )
            samples = task.dataset.samples
            losses = model.loss(samples, task, "training rows")
            all_losses.append(_list_answer_losses(samples, losses))
            if weights is adapter:
                mean_losses = _average_losses(all_losses)
                indices = _find_outliers(samples, mean_losses)
                outputs = model.generate([samples[i] for i in indices], task, "answers", losses)

    assert task is not None
    file = task.dataset.source.name
    suspects = [
        Suspect(
            file=file,
            line=samples[index].line,
            prompt=samples[index].prompt,
            expected=samples[index].expected,
            answer=output.text,
            loss=float(mean_losses[index]),
        )
        for index, output in zip(indices, outputs, strict=True)
    ]
    return TrainingReview(
        name=adapter.name,
        path=str(adapter.path),
        file=file,
        unit=task.dataset.source.unit,
        examples=len(samples),
        reproduced=sum(loss.correct == loss.tokens for loss in all_losses[-1]),
        checkpoints=len(all_losses),
        suspects=suspects,
    )


def _choose_checkpoints(adapter: Weights) -> list[Weights]:
    """Return a few of the run's intermediate checkpoints, spread evenly over the training."""
    checkpoints = list(find_intermediate_checkpoints(adapter))
    count = min(len(checkpoints), _MAX_CHECKPOINTS)
    return [checkpoints[round(index)] for index in np.linspace(0, len(checkpoints) - 1, count)]


def _keep_scorable_samples(task: Task) -> Task:
    """Keep the samples whose whole answer can be scored. Raises UsageError if there are none."""
    samples = [
        sample
        for sample in task.dataset.samples
        if sample.has_prompt_and_answer
        and sample.has_full_answer
        and sample.answer_tokens
        and not is_replayed(sample.record)
    ]
    if not samples:
        raise UsageError(
            f"--split train needs prompts and answers, and {task.dataset.source.name} has none. "
            "For text rows, pass --answer-after TEXT to mark where the answer begins"
        )
    return replace(task, dataset=replace(task.dataset, samples=samples))


def _list_answer_losses(
    samples: list[TokenizedSample], losses: list[ExampleLoss]
) -> list[AnswerLoss]:
    """Return the losses of the answers, in the order of the samples."""
    by_line = {loss.line: loss.answer for loss in losses if loss.answer}
    return [by_line[sample.line] for sample in samples]


def _average_losses(all_losses: list[list[AnswerLoss]]) -> Floats:
    """Return each sample's mean loss over the checkpoints whose losses are all finite."""
    table = np.array([[loss.nll for loss in losses] for losses in all_losses])
    is_finite = np.isfinite(table).all(axis=1)
    if not is_finite[-1]:
        raise UsageError("the loss on the training rows is not finite, so the weights are unusable")
    means: Floats = table[is_finite].mean(axis=0)
    return means


def _find_outliers(samples: list[TokenizedSample], losses: Floats) -> list[int]:
    """Return the indices of the samples whose loss is far above the others', the worst first."""
    labels = find_labels(sample.expected for sample in samples)
    if labels:
        excess = losses - np.median(losses)
        ranks = excess
        sigmas = _LABEL_SIGMAS
        # The more labels there are, the less likely is each wrong one.
        min_excess = (1 + math.log(len(labels))) / 2 - float(np.median(losses))
    else:
        # A longer answer has a higher loss, which varies with the square root of its length.
        tokens = np.array([len(sample.answer_tokens) for sample in samples])
        excess = losses - np.median(losses / tokens) * tokens
        ranks = excess / np.sqrt(tokens)
        sigmas = _TEXT_SIGMAS
        min_excess = _MIN_EXCESS_NATS
    # The lower half shows the spread, since errors may be a large part of the upper one.
    lower_quartile, median = np.percentile(ranks, [25, 50])
    threshold = median + sigmas * (median - lower_quartile) / _SIGMAS_PER_QUARTILE
    is_outlier = (ranks > threshold) & (excess > min_excess)
    worst_first = np.argsort(-ranks, kind="stable")
    return [int(index) for index in worst_first if is_outlier[index]][:_MAX_SUSPECTS]
