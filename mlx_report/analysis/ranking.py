"""Which of several models leads, and whether it really does: a pure function of measurements."""

import math
import statistics
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Literal, TypeVar

from mlx_report.analysis.intervals import ALPHA, Interval
from mlx_report.analysis.measurement import Measurement, averaged, on_shared_examples
from mlx_report.utils.metrics import MIN_EXAMPLES, Metric

RankingOutcome = Literal["win", "tie", "not_comparable", "unmeasured"]
Who = TypeVar("Who")


@dataclass(frozen=True)
class Entrant(Generic[Who]):
    """Those with one `training_config` differ in nothing but the `seed`.

    Attributes:
        has_lost_seeds: A run of its recipe gave no result, which is worse than any.
        picked_from: The number of checkpoints that it was the best of, on these examples.
    """

    who: Who
    measurement: Measurement
    training_config: Hashable = field(default_factory=object)
    seed: Hashable = None
    has_lost_seeds: bool = False
    picked_from: int = 1


@dataclass(frozen=True)
class Margin(Generic[Who]):
    """The leader's value minus that of a rival, on the examples that all share."""

    metric: Metric
    runner_up: Who
    leader: float
    leader_interval: Interval
    value: float
    interval: Interval
    examples: int
    leaked: int
    examples_to_settle: int | None  # examples; None if no number of them would do
    includes_seed_variance: (
        bool  # Some runs were repeated with other seeds, and the interval allows for it.
    )

    @property
    def has_too_few_examples(self) -> bool:
        return self.examples < MIN_EXAMPLES

    @property
    def costs(self) -> list[float]:
        """The interval's ends, turned so that lower is better for the leader."""
        return [self.metric.cost(end) for end in self.interval]


@dataclass(frozen=True)
class Ranking(Generic[Who]):
    """`order` has the leader first. There is a margin for each rival recipe."""

    outcome: RankingOutcome
    order: list[Who]
    margins: list[Margin[Who]] = field(default_factory=list)

    @property
    def margin(self) -> Margin[Who] | None:
        return _closest(self.margins) if self.margins else None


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
    if not keep_order or is_narrowed or min(_closest(_margins(entrants)).costs) > 0:
        entrants = by_setting(entrants, _cost)
    margins = _margins(entrants)
    wins = max(_closest(margins).costs) < 0 and len({each.training_config for each in entrants}) > 1
    return Ranking("win" if wins else "tie", [each.who for each in entrants], margins)


def by_setting(
    entrants: Sequence[Entrant[Who]], cost: Callable[[Entrant[Who]], float]
) -> list[Entrant[Who]]:
    """The best recipe first, by the mean over its seeds, and within it the best entrant."""
    by_own = sorted(entrants, key=cost)
    groups = sorted(seeds_of(by_own), key=lambda group: statistics.fmean(map(cost, group)))
    groups.sort(key=lambda group: group[0].has_lost_seeds)
    places = {group[0].training_config: place for place, group in enumerate(groups)}
    return sorted(by_own, key=lambda each: places[each.training_config])


def seeds_of(entrants: Sequence[Entrant[Who]]) -> list[list[Entrant[Who]]]:
    """Each recipe's. A repeat with the same seed says nothing of luck, and is left out."""
    groups: dict[Hashable, dict[Hashable, Entrant[Who]]] = {}
    for each in entrants:
        groups.setdefault(each.training_config, {}).setdefault(each.seed, each)
    return [list(by_seed.values()) for by_seed in groups.values()]


def _cost(entrant: Entrant[Who]) -> float:
    return entrant.measurement.metric.cost(entrant.measurement.mean)


def _margins(entrants: Sequence[Entrant[Who]]) -> list[Margin[Who]]:
    """Each group of seeds stands as its mean. Bonferroni's rule allows for the number of rivals."""
    groups = seeds_of(entrants)
    if len(groups) == 1:
        groups = [[each] for each in entrants]
    degrees = sum(len(group) - 1 for group in groups)
    squares = sum(
        len(group) * statistics.pvariance([each.measurement.mean for each in group])
        for group in groups
        if len(group) > 1
    )
    leader, *rivals = (averaged([each.measurement for each in group]) for group in groups)
    alpha, margins = ALPHA / len(rivals), []
    mean, own_interval = leader.mean, leader.interval()
    picked_from = math.prod(entrant.picked_from for entrant in groups[0])
    for group, rival in zip(groups[1:], rivals, strict=True):
        seed_variance = squares / max(degrees, 1) * (1 / len(groups[0]) + 1 / len(group))
        difference = leader.minus(rival).with_seeds(seed_variance, degrees)
        margins.append(
            Margin(
                leader.metric,
                group[0].who,
                mean,
                own_interval,
                difference.value,
                difference.interval(alpha, picked_from),
                difference.examples,
                leader.leaked,
                difference.examples_to_settle(alpha, picked_from),
                includes_seed_variance=degrees > 0,
            )
        )
    return margins


def _closest(margins: list[Margin[Who]]) -> Margin[Who]:
    beaten_by = [each for each in margins if min(each.costs) > 0]
    return max(beaten_by or margins, key=lambda each: max(each.costs))
