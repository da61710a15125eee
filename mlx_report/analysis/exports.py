"""The result of `ship`: what was exported, and how much of the fine-tuning gain it retains."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from mlx_report.analysis.findings.memorization import Memorization
from mlx_report.analysis.measurement import restrict_to_shared_examples
from mlx_report.analysis.retention import Retention, RetentionOutcome
from mlx_report.analysis.verdict import BaselineResult, Evaluation, Verdict
from mlx_report.runs.results import PromptUsage, TrainingFit
from mlx_report.runs.run import StoredRun
from mlx_report.utils.metrics import SCORE, UNFINISHED
from mlx_report.utils.training_config import TrainingConfig

ExportOutcome = Literal["verified", "falls_short", "no_gain", "memorized", "unverified"]
DEFAULT_KEEP = 0.9
# Quantization can lower a loss by luck. A share of the gain above this comes from that rounding,
# and not from the adapter.
MAX_PLAUSIBLE_SHARE = 1.5


def is_successful(outcome: ExportOutcome, regression: RetentionOutcome | None) -> bool:
    """Return whether an export failed none of the tests that could be run on it.

    `memorized` is a failure, because a model that has overfitted gives the same result.
    """
    return outcome in ("verified", "unverified") and regression != "worse"


class RetainedGain(NamedTuple):
    """The share of an adapter's gain over a baseline that an exported model retains. 1 is all."""

    share: float
    baseline: BaselineResult


def compute_retained_gain(
    verdict: Verdict | None, adapter: Evaluation, exported: Evaluation
) -> RetainedGain | None:
    """Compute how much of an adapter's gain remains in an exported or served model.

    The gain is measured from the strongest baseline that the adapter beats.

    Args:
        verdict: The adapter's verdict, whose metric and baselines are used.
        adapter: The evaluation of the adapter.
        exported: The evaluation of the model that was made from it.

    Returns:
        None if the adapter does not beat the base model.
    """
    if verdict is None or verdict.base.outcome != "better":
        return None
    metric = verdict.base.metric
    beaten = [
        baseline
        for baseline in verdict.controls
        if baseline.metric is metric and baseline.outcome == "better"
    ]
    strongest = min(beaten, key=lambda baseline: baseline.gain)
    before, after = restrict_to_shared_examples([adapter.measure(metric), exported.measure(metric)])
    lost_gain = metric.cost(after.with_weights_from(before).mean - before.mean)
    share = 1 - lost_gain / strongest.gain if math.isfinite(lost_gain) else 0.0
    if metric is SCORE:
        # A scorer may read only the start of an answer, and so miss that it never stops.
        stop_ratio = compute_stop_ratio(adapter, exported)
        if stop_ratio < 1:
            share = min(share, stop_ratio)
    return RetainedGain(share, strongest)


def compute_stop_ratio(adapter: Evaluation, exported: Evaluation) -> float:
    """Return how many of an exported model's answers stop, relative to the adapter's."""
    before, after = restrict_to_shared_examples(
        [adapter.measure(UNFINISHED), exported.measure(UNFINISHED)]
    )
    return (1 - after.mean) / (1 - before.mean) if before.mean < 1 else 1.0


@dataclass(frozen=True)
class ExportAttempt:
    """The weights written in one export format, and their evaluation after reloading.

    Attributes:
        name: A description of the format, for the user.
        bits: The precision of the adapted layers. None for an unfused adapter, and for a GGUF.
        size: The size on disk, in bytes.
        reloaded: The evaluation of the written files.
        gguf: The GGUF type, if the format is GGUF.
        training_fit: How many training answers the files reproduce, if they were chosen for that.
    """

    name: str
    bits: int | None
    size: int
    reloaded: Evaluation
    gguf: str | None = None
    training_fit: TrainingFit | None = None


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    """Everything that `ship` tried and measured. The last of `attempts` is the export itself.

    Attributes:
        hub_base: The base model's name on the Hub, if that is known.
        licence: The fields of the base model's card that state its licence.
        is_as_trained: False if the adapter is known to have been trained on another base model.
        source: The adapter's path.
        has_training_record: There is a record of the rows that the adapter was trained on.
        evaluated_on_validation_set: The held-out rows are the ones that chose the run's best step.
        adapter: The adapter's evaluation, with any drift that `eval` measured for the same
            weights and base model.
        usage: How the model has to be prompted.
        example: The flags of `mlx_lm.generate` that ask a held-out question. They are private.
        keep: The share of the adapter's gain that the export has to retain.
        memorization: Set if the adapter was chosen for the training answers that it reproduces,
            since it has no gain on held-out rows.
        is_written: False if an earlier export was left in place of this one.
        is_peft: The files are an adapter in PEFT's format.
        no_modelfile_reason: Why a GGUF has no Modelfile for Ollama.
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
    memorization: Memorization | None = None
    is_written: bool = True
    has_lost_vision: bool = False
    is_peft: bool = False
    no_modelfile_reason: str | None = None

    @property
    def final_attempt(self) -> ExportAttempt:
        """The attempt whose files are the export."""
        return self.attempts[-1]

    @property
    def is_fused(self) -> bool:
        """Whether the adapter was merged into the base model's weights."""
        return self.final_attempt.bits is not None or self.final_attempt.gguf is not None

    @property
    def verdict(self) -> Verdict | None:
        """The verdict on the adapter, before it was exported."""
        return self.adapter.verdict

    @property
    def regression_outcome(self) -> RetentionOutcome | None:
        """How the exported files do on the user's regression rows, if any were given."""
        retention = Retention.from_results(self.retention.regression)
        return retention.outcome if retention else None

    @property
    def retention(self) -> Evaluation:
        """The adapter's evaluation, with the exported files' own results on the regression rows."""
        regression = self.final_attempt.reloaded.regression or self.adapter.regression
        return replace(self.adapter, regression=regression)

    def retained_task_gain(self, attempt: ExportAttempt) -> RetainedGain | None:
        """Return how much an attempt retains of the gain in task score, or else in exact match."""
        verdict = self.adapter.task_verdict or self.adapter.exact_match_verdict
        return compute_retained_gain(verdict, self.adapter, attempt.reloaded)

    def retained_loss_gain(self, attempt: ExportAttempt) -> RetainedGain | None:
        """Return how much an attempt retains of the gain in held-out loss."""
        return compute_retained_gain(self.adapter.loss_verdict, self.adapter, attempt.reloaded)

    def retained_gain(self, attempt: ExportAttempt) -> RetainedGain | None:
        """Return the lower of the retained task and loss gains, or None if there was no gain."""
        if self.memorization is not None:
            return None
        gains = [self.retained_task_gain(attempt), self.retained_loss_gain(attempt)]
        measured = [gain for gain in gains if gain is not None]
        return min(measured, key=lambda gain: round(gain.share, 3), default=None)

    @property
    def retained_answers(self) -> float | None:
        """The export's reproduced training answers as a share of the adapter's, if measured."""
        fit = self.final_attempt.training_fit
        if fit is None or self.memorization is None or fit.rows != self.memorization.fit.rows:
            return None
        return fit.reproduced / self.memorization.fit.reproduced

    @property
    def is_good_enough(self) -> bool:
        """Whether there is no reason to try a larger export format."""
        if self.memorization is not None:
            return (self.retained_answers or 0) >= self.keep
        gain = self.retained_gain(self.final_attempt)
        return gain is None or self.keep <= gain.share <= MAX_PLAUSIBLE_SHARE

    @property
    def outcome(self) -> ExportOutcome:
        """Whether the export was shown to retain enough of a real gain."""
        if self.verdict is None:
            return "unverified"
        if self.memorization is not None:
            share = self.retained_answers
            return "memorized" if share is None or share >= self.keep else "falls_short"
        gain = self.retained_gain(self.final_attempt)
        if gain is None or not self.verdict.is_worth_shipping:
            return "no_gain"
        return "verified" if gain.share >= self.keep else "falls_short"
