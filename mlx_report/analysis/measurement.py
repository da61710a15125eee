"""Per-example values of a metric, so that two models can be compared on the same examples."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from mlx_report.analysis.intervals import Difference, Interval
from mlx_report.runs.results import Drift, Losses, ResultFingerprint, TaskScores
from mlx_report.utils.metrics import Metric

# Whose results to read, by the name of the stored field: the fine-tuned model, the base model,
# the few-shot baseline, the baseline that ignores the input, or the base on shuffled prompts.
ModelVariant = Literal["tuned", "base", "prompted", "blind", "base_blind"]

# Begins the id of an example that is known only by its position in an array.
POSITIONAL_ID_PREFIX = "\0"


class ExampleScore(NamedTuple):
    """One example's contribution to a metric. All copies or turns of a row are one example.

    Attributes:
        total: Its part of the metric's numerator, such as its summed loss.
        weight: Its part of the denominator, such as its number of tokens.
        scored_as: Identifies the tokens or the scorer. Two scores compare only if it is equal.
        copies: The number of copies or turns that `total` is the mean of.
        chat: The id of its conversation. Examples from one conversation are not independent.
    """

    total: float
    weight: float
    scored_as: Hashable = None
    copies: int = 1
    chat: str | None = None


class _ResultRow(NamedTuple):
    """One stored loss, score or drift, with the fields that all three kinds share."""

    id: str
    result: Any
    scored_as: Hashable
    leaked: bool = False
    chat: str | None = None


@dataclass(frozen=True)
class Measurement:
    """One model's value of a metric on each example. It is falsy if it has no examples.

    Attributes:
        parts: The scores by example id, without the rows that were trained on.
        leaked: The number of rows that are excluded because they were trained on.
        fingerprint: Identifies the weights and the data that were measured.
    """

    metric: Metric
    parts: Mapping[str, ExampleScore] = field(default_factory=dict)
    leaked: int = 0
    fingerprint: ResultFingerprint | None = None

    @classmethod
    def from_results(
        cls,
        metric: Metric,
        results: Losses | TaskScores | Drift | None,
        variant: ModelVariant = "tuned",
    ) -> Self:
        """Compute a metric for each example of some results. No results give an empty one."""
        if results is None:
            return cls(metric)
        rows = _list_rows(metric, results, variant)
        scores_by_id: dict[str, list[ExampleScore]] = defaultdict(list)
        for row in rows:
            weight = metric.weight(row.result)
            if weight and not row.leaked:
                score = ExampleScore(
                    total=metric.total(row.result),
                    weight=weight,
                    scored_as=row.scored_as,
                    chat=row.chat,
                )
                scores_by_id[row.id].append(score)
        parts = {
            example_id: scores[0]._replace(total=_average_total(scores), copies=len(scores))
            for example_id, scores in scores_by_id.items()
        }
        never_scored = 0 if isinstance(results, Drift) else results.left_out
        leaked = never_scored + sum(row.leaked for row in rows)
        return cls(metric=metric, parts=parts, leaked=leaked, fingerprint=results.basis)

    def __len__(self) -> int:
        return len(self.parts)

    @property
    def examples(self) -> int:
        """The number of independent examples. The rows of one conversation count once."""
        return len({score.chat or example_id for example_id, score in self.parts.items()})

    @property
    def mean(self) -> float:
        """The weighted mean over the examples, or NaN if there are none."""
        weight = sum(score.weight * score.copies for score in self.parts.values())
        total = sum(score.total * score.copies for score in self.parts.values())
        return total / weight if weight else math.nan

    @property
    def scale(self) -> Hashable:
        """A key for the examples and how they were scored. Two means compare if it is equal."""
        return frozenset((example_id, score.scored_as) for example_id, score in self.parts.items())

    @property
    def has_positional_ids(self) -> bool:
        """Whether examples are known only by position, so another model's may not be the same."""
        return any(example_id.startswith(POSITIONAL_ID_PREFIX) for example_id in self.parts)

    def with_weights_from(self, other: "Measurement") -> Self:
        """Return a copy in which each example has the weight that it has in `other`.

        The same answer may be split into another number of tokens after another prompt.
        """
        parts = {
            example_id: score._replace(weight=other.parts[example_id].weight)
            for example_id, score in self.parts.items()
        }
        return replace(self, parts=parts)

    def interval(self) -> Interval:
        """Return the confidence interval of the mean.

        It says less than the interval of a paired difference, because examples vary so much.
        """
        if not math.isfinite(self.mean):
            return Interval(self.mean, self.mean)
        zeros = {example_id: score._replace(total=0) for example_id, score in self.parts.items()}
        return self.subtract(replace(self, parts=zeros)).interval()

    def subtract(self, other: "Measurement") -> Difference:
        """Return the paired difference from a measurement that has the same examples.

        The examples of one conversation are summed, and count once.
        """
        table = [
            (score.total, other.parts[example_id].total, score.weight, score.copies)
            for example_id, score in self.parts.items()
        ]
        totals, other_totals, weights, copies = np.array(table, float).T
        index_by_chat: dict[str, int] = {}
        chat_indices = [
            index_by_chat.setdefault(score.chat or example_id, len(index_by_chat))
            for example_id, score in self.parts.items()
        ]
        differences = np.bincount(chat_indices, (totals - other_totals) * copies).astype(float)
        chat_weights = np.bincount(chat_indices, weights * copies).astype(float)
        is_binary = np.isin([totals, other_totals], (0, 1)).all() and (weights == 1).all()
        if is_binary and (chat_weights == 1).all():
            return Difference.from_binary(differences)
        difference = Difference.from_sums(differences, chat_weights, scale=abs(self.mean) or 1.0)
        return replace(difference, limit=1) if is_binary else difference


def restrict_to_shared_examples(measurements: Sequence[Measurement]) -> list[Measurement]:
    """Return each measurement with only the examples, and copies, that all of them have."""
    first, *others = measurements
    shared_copies = {
        example_id: min(measurement.parts[example_id].copies for measurement in measurements)
        for example_id in first.parts
        if all(example_id in other.parts for other in others)
    }
    restricted = []
    for measurement in measurements:
        parts = {
            example_id: measurement.parts[example_id]._replace(copies=copies)
            for example_id, copies in shared_copies.items()
        }
        restricted.append(replace(measurement, parts=parts))
    return restricted


def average_measurements(measurements: Sequence[Measurement]) -> Measurement:
    """Average the scores of several models on the same examples, example by example."""
    parts = {}
    for example_id, score in measurements[0].parts.items():
        scores = [measurement.parts[example_id] for measurement in measurements]
        parts[example_id] = score._replace(total=_average_total(scores))
    return replace(measurements[0], parts=parts)


def _average_total(scores: Sequence[ExampleScore]) -> float:
    return sum(score.total for score in scores) / len(scores)


def _list_rows(
    metric: Metric, results: Losses | TaskScores | Drift, variant: ModelVariant
) -> list[_ResultRow]:
    """List the per-example results that a metric is computed from."""
    if isinstance(results, Drift):
        return [_ResultRow(drift.prompt, drift, drift.tokens) for drift in results.prompts]
    if isinstance(results, TaskScores):
        return _list_task_rows(results, variant)
    if metric.part == "reply":
        return _list_task_rows(results.task, variant) if results.task else []
    return _list_loss_rows(metric, results, variant)


def _list_task_rows(task: TaskScores, variant: ModelVariant) -> list[_ResultRow]:
    token_limit = None if task.has_fitted_limit else task.max_tokens
    scored_as = (task.scorer, task.scorer_version, token_limit)
    rows = [
        _ResultRow(
            id=sample.id,
            result=getattr(sample, variant),
            scored_as=scored_as,
            leaked=sample.leaked,
            chat=sample.chat,
        )
        for sample in task.questions
    ]
    return [row for row in rows if row.result is not None]


def _list_loss_rows(metric: Metric, losses: Losses, variant: ModelVariant) -> list[_ResultRow]:
    rows = []
    for example in getattr(losses, variant):
        loss = example if metric.part == "learned" else getattr(example, metric.part)
        if loss is None:
            continue
        rows.append(
            _ResultRow(
                id=example.id,
                result=loss,
                scored_as=loss.tokenization if metric.depends_on_tokenizer else loss.size,
                leaked=example.leaked,
                chat=example.chat,
            )
        )
    return rows
