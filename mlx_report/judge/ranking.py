"""Which of several models leads, and whether it really does: a pure function of measurements."""

import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Literal, TypeVar

from ..core.metrics import ANSWER_BITS, ENOUGH_EXAMPLES, PREFERRED, SCORE, Metric
from .intervals import ALPHA, Interval
from .measurement import Measurement, averaged, on_shared_examples
from .verdict import Evaluation

RankingOutcome = Literal["win", "tie", "not_comparable", "unmeasured"]
Who = TypeVar("Who")


@dataclass(frozen=True)
class Entrant(Generic[Who]):
    """Those with one `recipe` differ in nothing but the `seed`."""

    who: Who
    measurement: Measurement
    recipe: Hashable = field(default_factory=object)
    seed: Hashable = None


@dataclass(frozen=True)
class Margin(Generic[Who]):
    """The leader's value minus that of its closest rival, on the examples that all share."""

    metric: Metric
    rival: Who
    value: float
    interval: Interval
    examples: int
    leaked: int
    to_settle: int | None  # examples; None if no number of them would do
    seeds_count: bool  # Some runs were repeated with other seeds, and the interval allows for it.

    @property
    def has_too_few(self) -> bool:
        return self.examples < ENOUGH_EXAMPLES

    @property
    def costs(self) -> list[float]:
        """The interval's ends, turned so that lower is better for the leader."""
        return [self.metric.cost(end) for end in self.interval]


@dataclass(frozen=True)
class Ranking(Generic[Who]):
    """`order` has the leader first."""

    outcome: RankingOutcome
    order: list[Who]
    margin: Margin[Who] | None = None


def rank(entrants: Sequence[Entrant[Who]], *, keep_order: bool = False) -> Ranking[Who]:
    """By their means on the examples that all share, which must be scored alike.

    With `keep_order`, the order given stands unless the examples speak against it.
    """
    given = [each.who for each in entrants]
    shared = on_shared_examples([each.measurement for each in entrants]) if entrants[1:] else []
    if not any(shared):
        return Ranking("unmeasured", given)
    is_narrowed = any(len(each.measurement) > len(shared[0]) for each in entrants)
    entrants = [replace(each, measurement=one) for each, one in zip(entrants, shared, strict=True)]
    if not keep_order or is_narrowed or min(_margin(entrants).costs) > 0:
        entrants = sorted(entrants, key=_cost)
    margin = _margin(entrants)
    wins = max(margin.costs) < 0 and len({each.recipe for each in entrants}) > 1
    return Ranking("win" if wins else "tie", [each.who for each in entrants], margin)


def by_evaluation(evaluations: Sequence[Evaluation]) -> list[int]:
    """Their indices, the leader first: by the task if it was scored, and among equals by loss."""
    order = list(range(len(evaluations)))
    for metric in (ANSWER_BITS, PREFERRED, SCORE):
        entrants = [Entrant(at, evaluations[at].measurement(metric)) for at in order]
        ranked = rank([each for each in entrants if each.measurement]).order
        order = [*ranked, *(at for at in order if at not in ranked)]
    return order


def _cost(entrant: Entrant[Who]) -> float:
    return entrant.measurement.metric.cost(entrant.measurement.mean)


def _margin(entrants: Sequence[Entrant[Who]]) -> Margin[Who]:
    """Each group of seeds stands as its mean. Bonferroni's rule allows for the number of rivals."""
    groups = _by_recipe(entrants)
    degrees = sum(len(group) - 1 for group in groups)
    squares = sum(
        len(group) * statistics.pvariance([each.measurement.mean for each in group])
        for group in groups
        if len(group) > 1
    )
    leader, *rivals = (averaged([each.measurement for each in group]) for group in groups)
    alpha, margins = ALPHA / len(rivals), []
    for group, rival in zip(groups[1:], rivals, strict=True):
        seed_variance = squares / max(degrees, 1) * (1 / len(groups[0]) + 1 / len(group))
        difference = leader.minus(rival).with_seeds(seed_variance, degrees)
        margins.append(
            Margin(
                leader.metric,
                group[0].who,
                difference.value,
                difference.interval(alpha),
                difference.examples,
                leader.leaked,
                difference.examples_to_settle(alpha),
                seeds_count=degrees > 0,
            )
        )
    beaten_by = [each for each in margins if min(each.costs) > 0]
    return max(beaten_by or margins, key=lambda each: max(each.costs))


def _by_recipe(entrants: Sequence[Entrant[Who]]) -> list[list[Entrant[Who]]]:
    """A repeat with the same seed says nothing of luck. If all have one recipe, each is alone."""
    groups: dict[Hashable, dict[Hashable, Entrant[Who]]] = {}
    for each in entrants:
        groups.setdefault(each.recipe, {}).setdefault(each.seed, each)
    if len(groups) == 1:
        return [[each] for each in entrants]
    return [list(by_seed.values()) for by_seed in groups.values()]
