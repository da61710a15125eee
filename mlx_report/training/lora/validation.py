"""Validate during a fine-tune: compute mlx-lm's validation loss, and the loss of each sample."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.held_out import HeldOutSplit, TokenizedSample
from mlx_report.data.leaks import RowHashes, find_leaked_indices, hash_source
from mlx_report.data.splits import sample_training_rows
from mlx_report.evaluation.datasets import Dataset
from mlx_report.evaluation.models import compute_sample_losses
from mlx_report.integrations.mlx_lm.losses import BatchStats, EncodedRow, LossCalculator, RowStats
from mlx_report.integrations.mlx_lm.settings import LoraTrainingConfig
from mlx_report.integrations.mlx_lm.training import TrainCall
from mlx_report.runs.migrations import merge_validation_settings
from mlx_report.runs.results import ExampleLoss
from mlx_report.training.eval_callback import compute_metric_means, describe_failure
from mlx_report.training.lora.reports import compute_perplexity
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.metrics import (
    VAL_ANSWER_ACCURACY,
    VAL_ANSWER_LOSS,
    VAL_NLL,
    VAL_TOKEN_ACCURACY,
    Metric,
)
from mlx_report.utils.random_state import preserve_random_state
from mlx_report.utils.ranks import all_gather_bytes, get_rank, get_world_size

_SHORT_ANSWER_TOKENS = 32


class ValidationResult(NamedTuple):
    """The outcome of one validation.

    Attributes:
        report: The metrics to log.
        sample_losses: The losses from all ranks. It is empty if the validation loss is not finite.
    """

    report: dict[str, Any]
    sample_losses: list[ExampleLoss]


class Validator:
    """Validates on a fixed set of samples or, with `--stock-validation`, on those mlx-lm draws.

    Attributes:
        batch_size: The batch size on this rank.
        settings: What decides the choice of samples. It is stored in checkpoints.
    """

    def __init__(self, call: TrainCall, config: LoraTrainingConfig) -> None:
        self._call = call
        self._config = config
        self._has_warned = False
        template = ChatTemplate(call.tokenizer) if call.tokenizer else None
        self._split = HeldOutSplit(call.sources["valid"], call.args.max_seq_length, template)
        self.batch_size = call.args.batch_size // get_world_size()
        self.settings = {
            "val_batches": call.args.val_batches,
            "fixed_validation": bool(config.early_stop),  # Early stopping needs the same samples.
            "stock_validation": config.stock_validation,
        }

    def build_dataset(
        self, run_hashes: RowHashes | None, trained_hashes: list[RowHashes]
    ) -> Dataset:
        """Return the fixed samples as a dataset for the evaluation pipeline.

        Args:
            run_hashes: The hashes of this run's own training rows.
            trained_hashes: The hashes of all rows that the weights were trained on.
        """
        return Dataset(
            source=self._split.source,
            samples=self._fixed_samples,
            template=ChatTemplate(self._call.tokenizer),
            training_config=self._config,
            training=sample_training_rows(self._call.sources["train"], run_hashes),
            trained=trained_hashes,
        )

    def mark_leaked_rows(self, trained_hashes: list[RowHashes]) -> None:
        """Mark the validation rows that were also trained on. Call it before any validation."""
        self._split.leaked = find_leaked_indices(hash_source(self._split.source), trained_hashes)

    def resume(self, saved_settings: dict[str, Any]) -> None:
        """Merge a checkpoint's validation settings into the current ones."""
        self.settings = merge_validation_settings(saved_settings, self.settings)

    def uses_same_samples_as(self, saved_settings: dict[str, Any]) -> bool:
        """Return whether a checkpoint's settings select the samples in the same way as now."""
        return self._describe_selection(saved_settings) == self._describe_selection(self.settings)

    def _count_samples(self, settings: dict[str, Any]) -> int:
        """Return how many samples a validation with these settings uses."""
        available = self._count_available_samples(settings)
        if settings["val_batches"] == -1:
            return available
        requested: int = settings["val_batches"] * self._call.args.batch_size
        return max(min(requested, available), 0)

    def _count_available_samples(self, settings: dict[str, Any]) -> int:
        rows = len(self._split)
        if settings["stock_validation"]:
            rows -= rows % self._call.args.batch_size  # mlx-lm drops an incomplete batch.
        return rows

    def _describe_selection(self, settings: dict[str, Any]) -> tuple[int, str]:
        """Return how many samples these settings select, and by which method."""
        count = self._count_samples(settings)
        if count == len(self._split) or not settings["stock_validation"]:
            return count, "by content"
        if settings["fixed_validation"] or count == self._count_available_samples(settings):
            return count, "one draw"
        return count, "fresh draws"

    @functools.cached_property
    def _fixed_samples(self) -> list[TokenizedSample]:
        """The samples chosen by their content. Unreadable rows are skipped with a warning."""
        samples = self._split.choose_samples(self._count_samples(self.settings))
        errors = self._split.unreadable
        if errors and get_rank() == 0:
            more = f", and {len(errors) - 1:,} more" if len(errors) > 1 else ""
            warn(f"{errors[0]}. Validation skips this row{more}")
        return samples

    def measure(self, after_batch: Callable[[], None]) -> ValidationResult | None:
        """Run one validation, on every rank.

        It draws from NumPy's generator exactly as mlx-lm's does, so training is unaffected.

        Returns:
            None if there are no samples, or if a bad row made the validation fail.
        """
        if not self._count_samples(self.settings):
            return None
        start_time = time.perf_counter()
        batch_end_times = []

        def on_batch_end() -> None:
            batch_end_times.append(time.perf_counter())
            after_batch()

        try:
            local_losses, loss = self._compute_losses(self._select_local_samples(), on_batch_end)
        except (MemoryError, RuntimeError):
            raise
        except Exception as error:  # Plain mlx-lm might never have drawn the bad row.
            if get_world_size() > 1:
                raise
            if not self._has_warned:
                warn(f"{describe_failure(error)}. Training continues without this validation")
            self._has_warned = True
            return None

        report = {"val_loss": loss, "val_perplexity": compute_perplexity(loss)}
        losses = _gather_sample_losses(local_losses) if math.isfinite(loss) else []
        monitored_key = self._config.monitor or VAL_ANSWER_LOSS.key
        report |= compute_metric_means(self._metrics, losses, monitored_key)
        report["val_time"] = time.perf_counter() - start_time
        if get_world_size() > 1 and batch_end_times:
            # Ranks wait for each other in every training step, so a slow one shows only here.
            local_seconds = batch_end_times[-1] - start_time
            report["local_batches_per_second"] = len(batch_end_times) / local_seconds
        return ValidationResult(report, losses)

    def _compute_losses(
        self, samples: list[TokenizedSample], after_batch: Callable[[], None]
    ) -> tuple[list[ExampleLoss], float]:
        """Return each sample's loss and, from the same pass, mlx-lm's loss over all ranks."""
        rows = [sample.encoded for sample in samples]
        calculator = LossCalculator(
            self._call.model,
            self._call.profile,
            rows,
            max_length=self._call.args.max_seq_length,
            single_pass=bool(self.settings["stock_validation"]),
        )
        row_stats: list[RowStats] = []

        def run_batch(batch: list[EncodedRow]) -> BatchStats:
            stats = calculator.run_batch(batch)
            row_stats.extend(stats.row_stats)
            after_batch()
            return stats

        starts = range(0, len(rows), self.batch_size)
        batches = [rows[start : start + self.batch_size] for start in starts]
        loss = self._call.validate(batches, run_batch)
        return compute_sample_losses(samples, lambda _: row_stats), loss

    @functools.cached_property
    def _metrics(self) -> list[Metric]:
        """The per-sample metrics to report.

        Exact-match accuracy says little about long answers, so it is reported only if the answers
        are short or it is monitored.
        """
        answer_lengths = [
            len(sample.answer_tokens)
            for sample in self._fixed_samples
            if sample.has_prompt_and_answer
        ]
        has_short_answers = bool(
            answer_lengths and np.percentile(answer_lengths, 90) <= _SHORT_ANSWER_TOKENS
        )
        metrics = [VAL_ANSWER_LOSS]
        if has_short_answers or self._config.monitor == VAL_ANSWER_ACCURACY.key:
            metrics.append(VAL_ANSWER_ACCURACY)
        return [*metrics, VAL_NLL, VAL_TOKEN_ACCURACY]

    def _select_local_samples(self) -> list[TokenizedSample]:
        """Return this rank's samples for one validation, in batch order."""
        if self.settings["stock_validation"] and not self.settings["fixed_validation"]:
            return self._draw_samples_like_mlx_lm()
        # mlx-lm shuffles before its first validation batch. Draw one and discard it, so that the
        # random state stays the same as in plain mlx-lm.
        with contextlib.suppress(UsageError):
            next(self._call.batches("valid", loop=False))
        if not self.settings["stock_validation"]:
            return self._fixed_samples[get_rank() :: get_world_size()]
        with preserve_random_state():
            np.random.seed(self._config.seed)
            return self._draw_samples_like_mlx_lm()

    def _draw_samples_like_mlx_lm(self) -> list[TokenizedSample]:
        """Draw validation batches with mlx-lm's iterator, and return this rank's samples."""
        split = self._split
        batch_count = self._count_samples(self.settings) // self._call.args.batch_size
        samples = []
        lines: list[int] = []  # The iterator appends each batch's line numbers to this.
        batches = self._call.batches("valid", loop=False, drawn=lines)
        for _ in itertools.islice(batches, batch_count):
            batch = [split.get_sample(split.source.row_index(line)) for line in lines]
            samples += sorted(batch, key=lambda sample: len(sample.tokens))
            lines.clear()
        return samples


def _gather_sample_losses(local_losses: list[ExampleLoss]) -> list[ExampleLoss]:
    """Collect all ranks' losses in file order, without the samples that have no target tokens."""
    losses = local_losses
    if get_world_size() > 1:
        losses = []
        for encoded in all_gather_bytes(msgspec.json.encode(local_losses)):
            losses += msgspec.json.decode(encoded, type=list[ExampleLoss])
    return sorted((loss for loss in losses if loss.tokens), key=lambda loss: loss.line)
