"""What was shipped, and how much of the fine-tune is in it."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from ..store.examples import ExampleLoss, Losses
from ..store.run import Run
from . import paired
from .verdict import Evaluation, Verdict

Outcome = Literal["verified", "falls_short", "no_gain", "unverified"]

# Rounding can lower a loss by luck. A share of the gain above this is that, and not the adapter.
MOSTLY_ROUNDING = 1.5


@dataclass(frozen=True)
class Form:
    """One way to write the weights. `losses` were measured after reloading it."""

    name: str
    bits: int | None  # None for the adapter alone
    size: int
    losses: list[ExampleLoss]


@dataclass(frozen=True, kw_only=True)
class Shipment:
    """What `ship` wrote, which is the last of `tried`. Without held-out data there are no losses.

    Attributes:
        hub_base: The base model's name on the Hub, if that is known.
        is_as_trained: False if the adapter is known to have been trained on another base.
        evaluation: What `mlx_report eval` has found of the same weights.
    """

    settings: dict[str, Any]
    hub_base: str | None
    is_as_trained: bool
    run: Run | None
    step: int | None
    evaluation: Evaluation | None
    training_rows: int | None
    chose_the_step: bool  # The held-out rows are those that the run validated on.
    base: list[ExampleLoss]
    adapter: list[ExampleLoss]
    tried: list[Form]
    keep: float

    @property
    def form(self) -> Form:
        return self.tried[-1]

    @property
    def is_fused(self) -> bool:
        return self.form.bits is not None

    def against_base(self, losses: list[ExampleLoss]) -> Verdict | None:
        return Verdict.on_losses(Losses("", losses, self.base), self.step)

    def gain_kept(self, form: Form) -> float | None:
        """1 is all of the adapter's gain over the base. None if there is no gain to keep."""
        base, adapter, written = (
            paired.mean_of("eval/nll", each) for each in (self.base, self.adapter, form.losses)
        )
        if not base > adapter:
            return None
        return (base - written) / (base - adapter) if math.isfinite(written) else 0.0

    @property
    def outcome(self) -> Outcome:
        if (verdict := self.against_base(self.adapter)) is None:
            return "unverified"
        if verdict.outcome != "better":
            return "no_gain"
        return "verified" if (self.gain_kept(self.form) or 0) >= self.keep else "falls_short"
