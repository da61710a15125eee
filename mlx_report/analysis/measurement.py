"""A metric's value for each example, so that two models can be set side by side on each."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from mlx_report.analysis.intervals import Difference, Interval
from mlx_report.runs.results import Drift, Losses, ResultFingerprint, TaskScores
from mlx_report.utils.metrics import Metric

Side = Literal["tuned", "base", "prompted", "blind", "base_blind"]


BY_PLACE = "\0"  # begins the id of an example that is known only by its place in an array


class Part(NamedTuple):
    """An example's part in a metric. A row with two copies, or two turns, is one example."""

    total: float
    weight: float
    scored_as: Hashable = None  # Two parts measure the same thing only if this is equal.
    copies: int = 1
    chat: str | None = None  # Parts of one chat are not independent.


class _Row(NamedTuple):
    """A stored result, in the terms that all kinds share."""

    id: str
    result: Any
    scored_as: Hashable
    leaked: bool = False
    chat: str | None = None


@dataclass(frozen=True)
class Measurement:
    """`parts` are by example id. Rows that were trained on have none, and `leaked` counts them."""

    metric: Metric
    parts: Mapping[str, Part] = field(default_factory=dict)
    leaked: int = 0
    basis: ResultFingerprint | None = None

    @classmethod
    def from_results(
        cls, metric: Metric, results: Losses | TaskScores | Drift | None, side: Side = "tuned"
    ) -> Self:
        """It is empty if there are no results."""
        if results is None:
            return cls(metric)
        rows = _rows(metric, results, side)
        copies: dict[str, list[Part]] = defaultdict(list)
        for row in rows:
            if metric.weight(row.result) and not row.leaked:
                total, weight = metric.total(row.result), metric.weight(row.result)
                copies[row.id].append(Part(total, weight, row.scored_as, chat=row.chat))
        parts = {
            each: same[0]._replace(total=_mean_total(same), copies=len(same))
            for each, same in copies.items()
        }
        left_out = 0 if isinstance(results, Drift) else results.left_out
        return cls(metric, parts, left_out + sum(row.leaked for row in rows), results.basis)

    def __len__(self) -> int:
        return len(self.parts)

    @property
    def examples(self) -> int:
        """The number of independent examples. The rows of one chat are one."""
        return len({part.chat or key for key, part in self.parts.items()})

    @property
    def mean(self) -> float:
        """NaN if it is empty."""
        weight = sum(part.weight * part.copies for part in self.parts.values())
        total = sum(part.total * part.copies for part in self.parts.values())
        return total / weight if weight else math.nan

    @property
    def scale(self) -> Hashable:
        """Two means can stand in one column only if this is equal."""
        return frozenset((each, part.scored_as) for each, part in self.parts.items())

    @property
    def goes_by_place(self) -> bool:
        """Then nothing shows that another model's examples are the same ones."""
        return any(each.startswith(BY_PLACE) for each in self.parts)

    def weighed_as(self, other: "Measurement") -> Self:
        """The same answers may have other tokens after another prompt."""
        parts = self.parts.items()
        return replace(self, parts={k: p._replace(weight=other.parts[k].weight) for k, p in parts})

    def interval(self) -> Interval:
        """Of its own mean. It says less than that of a difference, since examples vary so much."""
        if not math.isfinite(self.mean):
            return Interval(self.mean, self.mean)
        nothing = {each: part._replace(total=0) for each, part in self.parts.items()}
        return self.minus(replace(self, parts=nothing)).interval()

    def minus(self, other: "Measurement") -> Difference:
        """Return the paired difference. The two have the same examples, and a chat counts once."""
        table = [
            (part.total, other.parts[key].total, part.weight, part.copies)
            for key, part in self.parts.items()
        ]
        totals, other_totals, weights, copies = np.array(table, float).T
        numbers: dict[str, int] = {}
        chats = [numbers.setdefault(p.chat or key, len(numbers)) for key, p in self.parts.items()]
        differences = np.bincount(chats, (totals - other_totals) * copies).astype(float)
        chat_weights = np.bincount(chats, weights * copies).astype(float)
        is_right_or_wrong = np.isin([totals, other_totals], (0, 1)).all() and (weights == 1).all()
        if is_right_or_wrong and (chat_weights == 1).all():
            return Difference.of_right_or_wrong(differences)
        difference = Difference.of(differences, chat_weights, scale=abs(self.mean) or 1.0)
        return replace(difference, limit=1) if is_right_or_wrong else difference


def on_shared_examples(measurements: Sequence[Measurement]) -> list[Measurement]:
    """Each on the examples that all of them have."""
    first, *others = measurements
    ids = [each for each in first.parts if all(each in other.parts for other in others)]
    copies = {each: min(one.parts[each].copies for one in measurements) for each in ids}
    return [
        replace(one, parts={each: one.parts[each]._replace(copies=copies[each]) for each in ids})
        for one in measurements
    ]


def averaged(measurements: Sequence[Measurement]) -> Measurement:
    """The mean of models that have the same examples."""
    parts = {
        each: part._replace(total=_mean_total([one.parts[each] for one in measurements]))
        for each, part in measurements[0].parts.items()
    }
    return replace(measurements[0], parts=parts)


def _mean_total(parts: Sequence[Part]) -> float:
    return sum(part.total for part in parts) / len(parts)


def _rows(metric: Metric, results: Losses | TaskScores | Drift, side: Side) -> list[_Row]:
    if isinstance(results, Drift):
        return [_Row(each.prompt, each, each.tokens) for each in results.prompts]
    if isinstance(results, TaskScores):
        limit = None if results.has_fitted_limit else results.max_tokens
        how = results.scorer, results.scorer_version, limit
        rows = [
            _Row(each.id, getattr(each, side), how, each.leaked, each.chat)
            for each in results.questions
        ]
        return [row for row in rows if row.result is not None]
    if metric.part == "reply":
        return _rows(metric, results.task, side) if results.task else []
    rows = []
    for each in getattr(results, side):
        if part := each if metric.part == "learned" else getattr(each, metric.part):
            scored_as = part.tokenization if metric.depends_on_tokenizer else part.size
            rows.append(_Row(each.id, part, scored_as, each.leaked, each.chat))
    return rows
