"""What was shipped, and how much of the fine-tune is in it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from mlx_report.analysis.measurement import on_shared_examples
from mlx_report.analysis.verdict import BaselineResult, Evaluation, Verdict
from mlx_report.runs.results import PromptUsage
from mlx_report.runs.run import StoredRun
from mlx_report.utils.metrics import SCORE, UNFINISHED
from mlx_report.utils.training_config import TrainingConfig

ExportOutcome = Literal["verified", "falls_short", "no_gain", "unverified"]
DEFAULT_KEEP = 0.9
# Rounding can lower a loss by luck. A share of the gain above this is that, and not the adapter.
MAX_PLAUSIBLE_SHARE = 1.5


class RetainedGain(NamedTuple):
    """The share of an adapter's gain over a control that another form of it has. 1 is all."""

    share: float
    baseline: BaselineResult


def compute_retained_gain(
    verdict: Verdict | None, adapter: Evaluation, other: Evaluation
) -> RetainedGain | None:
    """From the strongest control that the adapter beats. None if the base is not one."""
    if verdict is None or verdict.base.outcome != "better":
        return None
    metric = verdict.base.metric
    beaten = [
        each for each in verdict.controls if each.metric is metric and each.outcome == "better"
    ]
    strongest = min(beaten, key=lambda each: each.gain)
    own, theirs = on_shared_examples([adapter.measure(metric), other.measure(metric)])
    lost = metric.cost(theirs.weighed_as(own).mean - own.mean)
    share = 1 - lost / strongest.gain if math.isfinite(lost) else 0.0
    stops = compute_stop_ratio(adapter, other) if metric is SCORE else 1
    return RetainedGain(share if stops >= 1 else min(share, stops), strongest)


def compute_stop_ratio(adapter: Evaluation, other: Evaluation) -> float:
    """Return how many answers stop, as a share of the adapter's. A scorer may read only a start."""
    before, after = on_shared_examples([adapter.measure(UNFINISHED), other.measure(UNFINISHED)])
    return (1 - after.mean) / (1 - before.mean) if before.mean < 1 else 1.0


@dataclass(frozen=True)
class ExportAttempt:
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
class ExportResult:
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
    run: StoredRun | None
    training_rows: int | None
    has_training_record: bool
    evaluated_on_validation_set: bool
    adapter: Evaluation
    usage: PromptUsage
    example: list[str]
    attempts: list[ExportAttempt]
    keep: float
    is_written: bool = True
    has_lost_vision: bool = False
    no_modelfile_reason: str | None = None

    @property
    def final_attempt(self) -> ExportAttempt:
        return self.attempts[-1]

    @property
    def is_fused(self) -> bool:
        return self.final_attempt.bits is not None or self.final_attempt.gguf is not None

    @property
    def verdict(self) -> Verdict | None:
        return self.adapter.verdict

    def retained_task_gain(self, packaging: ExportAttempt) -> RetainedGain | None:
        verdict = self.adapter.task_verdict or self.adapter.by_exact_answers
        return compute_retained_gain(verdict, self.adapter, packaging.reloaded)

    def retained_loss_gain(self, packaging: ExportAttempt) -> RetainedGain | None:
        return compute_retained_gain(self.adapter.loss_verdict, self.adapter, packaging.reloaded)

    def retained_gain(self, packaging: ExportAttempt) -> RetainedGain | None:
        """The lesser of the two. None if there is no gain to keep."""
        both = self.retained_task_gain(packaging), self.retained_loss_gain(packaging)
        return min(filter(None, both), key=lambda each: round(each.share, 3), default=None)

    @property
    def is_good_enough(self) -> bool:
        """Whether there is no reason to try a larger form."""
        kept = self.retained_gain(self.final_attempt)
        return kept is None or self.keep <= kept.share <= MAX_PLAUSIBLE_SHARE

    @property
    def outcome(self) -> ExportOutcome:
        if self.verdict is None:
            return "unverified"
        kept = self.retained_gain(self.final_attempt)
        if kept is None or not self.verdict.is_worth_shipping:
            return "no_gain"
        return "verified" if kept.share >= self.keep else "falls_short"
