"""Ranking models by their per-example scores, and testing whether the lead is significant."""

import math
import statistics
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Literal, TypeVar

from mlx_report.analysis.intervals import ALPHA, Interval
from mlx_report.analysis.measurement import (
    Measurement,
    average_measurements,
    restrict_to_shared_examples,
)
from mlx_report.utils.metrics import MIN_EXAMPLES, Metric

RankingOutcome = Literal["win", "tie", "not_comparable", "unmeasured"]
ModelT = TypeVar("ModelT")


@dataclass(frozen=True)
class RankingEntry(Generic[ModelT]):
    """One model to be ranked, with its scores.

    Attributes:
        model: What is being ranked, such as a run or a set of weights.
        config_key: Equal for entries that differ only in `seed`. By default it is unique.
        has_failed_seeds: A run of the same config gave no result, which is worse than any result.
        picked_from: The number of checkpoints that it was the best of, on these examples.
    """

    model: ModelT
    measurement: Measurement
    config_key: Hashable = field(default_factory=object)
    seed: Hashable = None
    has_failed_seeds: bool = False
    picked_from: int = 1


@dataclass(frozen=True)
class Margin(Generic[ModelT]):
    """The leader's lead over one runner-up, on the examples that all the models share.

    Attributes:
        leader: The leader's mean.
        leader_interval: The confidence interval of that mean.
        value: The leader's mean minus the runner-up's.
        interval: The confidence interval of `value`.
        leaked: The number of rows that are excluded because they were trained on.
        examples_to_settle: How many examples would break a tie, or None if no number would.
        includes_seed_variance: Some runs were repeated with other seeds, and `interval` allows
            for the variance between them.
        step: The leader's step up to which the two are compared, if the runner-up was stopped.
    """

    metric: Metric
    runner_up: ModelT
    leader: float
    leader_interval: Interval
    value: float
    interval: Interval
    examples: int
    leaked: int
    examples_to_settle: int | None
    includes_seed_variance: bool
    step: int | None = None

    @property
    def has_too_few_examples(self) -> bool:
        """Whether there are too few examples for the interval to be trusted."""
        return self.examples < MIN_EXAMPLES

    @property
    def cost_bounds(self) -> list[float]:
        """The ends of the interval, signed so that a negative value favours the leader."""
        return [self.metric.cost(end) for end in self.interval]

    @property
    def outcome(self) -> Literal["better", "tie", "worse"]:
        """Whether the leader is significantly better, significantly worse, or tied."""
        if max(self.cost_bounds) < 0:
            return "better"
        return "worse" if min(self.cost_bounds) > 0 else "tie"


@dataclass(frozen=True)
class Ranking(Generic[ModelT]):
    """Models in order, best first, with the leader's margin over each other config."""

    outcome: RankingOutcome
    order: list[ModelT]
    margins: list[Margin[ModelT]] = field(default_factory=list)

    @property
    def margin(self) -> Margin[ModelT] | None:
        """The margin over the closest runner-up."""
        return _find_closest(self.margins) if self.margins else None


def rank_entries(
    entries: Sequence[RankingEntry[ModelT]], *, keep_order: bool = False
) -> Ranking[ModelT]:
    """Rank models by their means on the examples that all share, and test the leader's lead.

    Args:
        entries: The models, whose examples must have been scored in the same way.
        keep_order: Keep the order of `entries`, unless the examples contradict it.
    """
    shared = []
    if len(entries) > 1:
        shared = restrict_to_shared_examples([entry.measurement for entry in entries])
    if not any(shared):
        return Ranking("unmeasured", [entry.model for entry in entries])
    has_dropped_examples = any(len(entry.measurement) > len(shared[0]) for entry in entries)
    entries = [
        replace(entry, measurement=measurement)
        for entry, measurement in zip(entries, shared, strict=True)
    ]
    if not keep_order or has_dropped_examples or _is_first_entry_beaten(entries):
        entries = sort_by_config_mean(entries, _get_mean_cost)
    margins = compute_margins(entries)
    has_several_configs = len({entry.config_key for entry in entries}) > 1
    return Ranking(
        outcome="win" if is_win(margins) and has_several_configs else "tie",
        order=[entry.model for entry in entries],
        margins=margins,
    )


def is_win(margins: list[Margin[ModelT]]) -> bool:
    """Return whether every one of the leader's margins is significant."""
    return max(_find_closest(margins).cost_bounds) < 0


def sort_by_config_mean(
    entries: Sequence[RankingEntry[ModelT]], cost: Callable[[RankingEntry[ModelT]], float]
) -> list[RankingEntry[ModelT]]:
    """Sort entries by their config's mean cost over its seeds, and then by their own cost.

    A config with a failed seed comes after all configs without one.
    """
    by_cost = sorted(entries, key=cost)
    groups = sorted(group_seeds(by_cost), key=lambda group: statistics.fmean(map(cost, group)))
    groups.sort(key=lambda group: group[0].has_failed_seeds)
    positions = {group[0].config_key: position for position, group in enumerate(groups)}
    return sorted(by_cost, key=lambda entry: positions[entry.config_key])


def group_seeds(entries: Sequence[RankingEntry[ModelT]]) -> list[list[RankingEntry[ModelT]]]:
    """Group entries by their config, keeping the first entry of each seed.

    A repeat with the same seed says nothing about the variance between seeds.
    """
    groups: dict[Hashable, dict[Hashable, RankingEntry[ModelT]]] = {}
    for entry in entries:
        groups.setdefault(entry.config_key, {}).setdefault(entry.seed, entry)
    return [list(by_seed.values()) for by_seed in groups.values()]


def _get_mean_cost(entry: RankingEntry[ModelT]) -> float:
    """Return the entry's mean, negated if necessary so that lower is better."""
    return entry.measurement.metric.cost(entry.measurement.mean)


def _is_first_entry_beaten(entries: Sequence[RankingEntry[ModelT]]) -> bool:
    """Return whether another config is significantly better than that of the first entry."""
    return min(_find_closest(compute_margins(entries)).cost_bounds) > 0


def compute_margins(entries: Sequence[RankingEntry[ModelT]]) -> list[Margin[ModelT]]:
    """Compare the first entry's config with each other config, by their means over seeds.

    The intervals have a Bonferroni correction for the number of comparisons.
    """
    groups = group_seeds(entries)
    if len(groups) == 1:
        groups = [[entry] for entry in entries]
    seed_variance, seed_degrees = _pool_seed_variance(groups)
    leader_group, *other_groups = groups
    leader = average_measurements([entry.measurement for entry in leader_group])
    leader_mean = leader.mean
    leader_interval = leader.interval()
    alpha = ALPHA / len(other_groups)
    picked_from = math.prod(entry.picked_from for entry in leader_group)
    margins = []
    for group in other_groups:
        runner_up = average_measurements([entry.measurement for entry in group])
        variance = seed_variance * (1 / len(leader_group) + 1 / len(group))
        difference = leader.subtract(runner_up).with_seed_variance(variance, seed_degrees)
        margins.append(
            Margin(
                metric=leader.metric,
                runner_up=group[0].model,
                leader=leader_mean,
                leader_interval=leader_interval,
                value=difference.value,
                interval=difference.interval(alpha, picked_from),
                examples=difference.examples,
                leaked=leader.leaked,
                examples_to_settle=difference.examples_to_settle(alpha, picked_from),
                includes_seed_variance=seed_degrees > 0,
            )
        )
    return margins


def _pool_seed_variance(groups: list[list[RankingEntry[ModelT]]]) -> tuple[float, int]:
    """Return the pooled variance between the seeds of a config, and its degrees of freedom."""
    degrees = sum(len(group) - 1 for group in groups)
    sum_of_squares = sum(
        len(group) * statistics.pvariance([entry.measurement.mean for entry in group])
        for group in groups
        if len(group) > 1
    )
    return sum_of_squares / max(degrees, 1), degrees


def _find_closest(margins: list[Margin[ModelT]]) -> Margin[ModelT]:
    """Return the margin that is least favourable to the leader. A significant defeat goes first."""
    defeats = [margin for margin in margins if min(margin.cost_bounds) > 0]
    return max(defeats or margins, key=lambda margin: max(margin.cost_bounds))
