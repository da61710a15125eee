"""Whether training made the model better than it was: pure functions of measurements."""

import math
from dataclasses import dataclass
from typing import Literal, Self

from ..core.metrics import BITS_PER_BYTE, ENOUGH_EXAMPLES, NLL, OF_EVAL, SCORE, Metric
from ..store.results import Drift, Losses, Task
from .intervals import Interval
from .measurement import Measurement, Side, on_shared_examples

Outcome = Literal["better", "tie", "worse"]


@dataclass(frozen=True)
class Verdict:
    """Trained weights against those that they started from. `interval` is of `best - start`.

    `leaked` counts the rows that are left out, because they were trained on.
    """

    outcome: Outcome
    examples: int
    start: float
    best: float
    interval: Interval
    leaked: int
    step: int | None

    @classmethod
    def of(cls, start: Measurement, best: Measurement, step: int | None = None) -> Self | None:
        """None if the two have no example in common."""
        start, best = on_shared_examples([start, best])
        if not start:
            return None
        change = best.mean - start.mean
        # Spoiled weights have an infinite loss and no spread, so their interval is a point.
        interval = (
            best.minus(start).interval() if math.isfinite(change) else Interval(change, change)
        )
        costs = [best.metric.cost(end) for end in interval]
        outcome: Outcome = "tie"
        if max(costs) < 0:
            outcome = "better"
        elif min(costs) > 0:
            outcome = "worse"
        return cls(outcome, len(start), start.mean, best.mean, interval, best.leaked, step)

    @property
    def has_too_few(self) -> bool:
        return self.examples < ENOUGH_EXAMPLES


@dataclass(frozen=True)
class Evaluation:
    """What was measured of one set of weights, and of their base."""

    step: int | None
    losses: Losses | None
    task: Task | None = None
    drift: Drift | None = None

    def results(self, kind: str) -> Losses | Task | Drift | None:
        by_kind: dict[str, Losses | Task | Drift | None]
        by_kind = {"loss": self.losses, "task": self.task, "drift": self.drift}
        return by_kind[kind]

    def measurement(self, metric: Metric, side: Side = "tuned") -> Measurement:
        return Measurement.of(metric, self.results(metric.kind), side)

    def against_base(self, metric: Metric) -> Verdict | None:
        return Verdict.of(self.measurement(metric, "base"), self.measurement(metric), self.step)

    @property
    def by_loss(self) -> Verdict | None:
        """By token or, if the two models have different tokens, by byte."""
        is_by_token = self.losses is None or self.losses.share_their_tokens
        return self.against_base(NLL if is_by_token else BITS_PER_BYTE)

    @property
    def by_task(self) -> Verdict | None:
        return self.against_base(SCORE)

    def figures(self) -> dict[Metric, float]:
        """The mean of each metric that was measured."""
        measurements = map(self.measurement, OF_EVAL.values())
        return {each.metric: each.mean for each in measurements if each}
