"""What was shipped, and how much of the fine-tune is in it."""

import math
from dataclasses import dataclass
from typing import Literal

from ..core.metrics import NLL
from ..core.recipe import Recipe
from ..store.run import Run
from .verdict import Evaluation, Verdict

ShipmentOutcome = Literal["verified", "falls_short", "no_gain", "unverified"]
# Rounding can lower a loss by luck. A share of the gain above this is that, and not the adapter.
MOSTLY_ROUNDING = 1.5


@dataclass(frozen=True)
class Packaging:
    """One way to write the weights, and what was measured after reloading it."""

    name: str
    bits: int | None  # None for the adapter alone
    size: int
    reloaded: Evaluation


@dataclass(frozen=True, kw_only=True)
class Shipment:
    """What `ship` made, which is the last of `tried`.

    Attributes:
        hub_base: The base model's name on the Hub, if that is known.
        is_as_trained: False if the adapter is known to have been trained on another base.
        knows_its_rows: There is a record of the rows that it was trained on.
        chose_the_step: The held-out rows are those that the run validated on.
        adapter: Its losses, if there are held-out rows, and what `eval` found on the same basis.
        is_written: False if an earlier shipment has stayed in its place.
    """

    recipe: Recipe
    hub_base: str | None
    is_as_trained: bool
    run: Run | None
    training_rows: int | None
    knows_its_rows: bool
    chose_the_step: bool
    adapter: Evaluation
    tried: list[Packaging]
    keep: float
    is_written: bool = True

    @property
    def files(self) -> Packaging:
        return self.tried[-1]

    @property
    def is_fused(self) -> bool:
        return self.files.bits is not None

    @property
    def verdict(self) -> Verdict | None:
        return self.adapter.by_loss

    def gain_kept(self, packaging: Packaging) -> float | None:
        """1 is all of the adapter's gain over the base. None if there is no gain to keep."""
        verdict, written = self.verdict, packaging.reloaded.measurement(NLL).mean
        if verdict is None or not verdict.start > verdict.best:
            return None
        if not math.isfinite(written):
            return 0.0
        return (verdict.start - written) / (verdict.start - verdict.best)

    @property
    def outcome(self) -> ShipmentOutcome:
        if self.verdict is None:
            return "unverified"
        if self.verdict.outcome != "better":
            return "no_gain"
        return "verified" if (self.gain_kept(self.files) or 0) >= self.keep else "falls_short"
