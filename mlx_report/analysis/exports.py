"""What was shipped, and how much of the fine-tune is in it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from mlx_report.analysis.measurement import on_shared_examples
from mlx_report.analysis.verdict import Control, Evaluation, Verdict
from mlx_report.runs.results import Usage
from mlx_report.runs.run import Run
from mlx_report.utils.metrics import SCORE, UNFINISHED
from mlx_report.utils.training_config import TrainingConfig

ShipmentOutcome = Literal["verified", "falls_short", "no_gain", "unverified"]
USUAL_KEEP = 0.9
# Rounding can lower a loss by luck. A share of the gain above this is that, and not the adapter.
MOSTLY_ROUNDING = 1.5


class Kept(NamedTuple):
    """The share of an adapter's gain over a control that another form of it has. 1 is all."""

    share: float
    over: Control


def gain_kept(verdict: Verdict | None, adapter: Evaluation, other: Evaluation) -> Kept | None:
    """From the strongest control that the adapter beats. None if the base is not one."""
    if verdict is None or verdict.base.outcome != "better":
        return None
    metric = verdict.base.metric
    beaten = [
        each for each in verdict.controls if each.metric is metric and each.outcome == "better"
    ]
    strongest = min(beaten, key=lambda each: each.gain)
    own, theirs = on_shared_examples([adapter.measurement(metric), other.measurement(metric)])
    lost = metric.cost(theirs.weighed_as(own).mean - own.mean)
    share = 1 - lost / strongest.gain if math.isfinite(lost) else 0.0
    stops = stops_kept(adapter, other) if metric is SCORE else 1
    return Kept(share if stops >= 1 else min(share, stops), strongest)


def stops_kept(adapter: Evaluation, other: Evaluation) -> float:
    """Return how many answers stop, as a share of the adapter's. A scorer may read only a start."""
    before, after = on_shared_examples(
        [adapter.measurement(UNFINISHED), other.measurement(UNFINISHED)]
    )
    return (1 - after.mean) / (1 - before.mean) if before.mean < 1 else 1.0


@dataclass(frozen=True)
class Packaging:
    """One way to write the weights, and what was measured after reloading it.

    Attributes:
        bits: Those of the adapted layers. None for the adapter alone, and for a GGUF.
        gguf: Its type, if it is one.
    """

    name: str
    bits: int | None
    size: int
    reloaded: Evaluation
    gguf: str | None = None


@dataclass(frozen=True, kw_only=True)
class Shipment:
    """What `ship` made, which is the last of `tried`.

    Attributes:
        hub_base: The base model's name on the Hub, if that is known.
        licence: The fields of the base model's card that state it.
        is_as_trained: False if the adapter is known to have been trained on another base.
        source: Where the adapter is.
        knows_its_rows: There is a record of the rows that it was trained on.
        chose_the_step: The held-out rows are those that the run validated on.
        adapter: What was measured of it, and the drift that `eval` found on the same basis.
        example: The flags of `mlx_lm.generate` that ask a held-out question. They are private.
        is_written: False if an earlier shipment has stayed in its place.
        no_modelfile: Why a GGUF has none.
    """

    training_config: TrainingConfig
    hub_base: str | None
    licence: dict[str, str]
    is_as_trained: bool
    source: Path
    run: Run | None
    training_rows: int | None
    knows_its_rows: bool
    chose_the_step: bool
    adapter: Evaluation
    usage: Usage
    example: list[str]
    tried: list[Packaging]
    keep: float
    is_written: bool = True
    has_lost_vision: bool = False
    no_modelfile: str | None = None

    @property
    def files(self) -> Packaging:
        return self.tried[-1]

    @property
    def is_fused(self) -> bool:
        return self.files.bits is not None or self.files.gguf is not None

    @property
    def verdict(self) -> Verdict | None:
        return self.adapter.verdict

    def kept_of_the_task(self, packaging: Packaging) -> Kept | None:
        verdict = self.adapter.by_task or self.adapter.by_exact_answers
        return gain_kept(verdict, self.adapter, packaging.reloaded)

    def kept_of_the_loss(self, packaging: Packaging) -> Kept | None:
        return gain_kept(self.adapter.by_loss, self.adapter, packaging.reloaded)

    def kept(self, packaging: Packaging) -> Kept | None:
        """The lesser of the two. None if there is no gain to keep."""
        both = self.kept_of_the_task(packaging), self.kept_of_the_loss(packaging)
        return min(filter(None, both), key=lambda each: round(each.share, 3), default=None)

    @property
    def is_good_enough(self) -> bool:
        """Whether there is no reason to try a larger form."""
        kept = self.kept(self.files)
        return kept is None or self.keep <= kept.share <= MOSTLY_ROUNDING

    @property
    def outcome(self) -> ShipmentOutcome:
        if self.verdict is None:
            return "unverified"
        kept = self.kept(self.files)
        if kept is None or not self.verdict.is_worth_shipping:
            return "no_gain"
        return "verified" if kept.share >= self.keep else "falls_short"
