"""One validation: mlx-lm's loss, and each example's part in it."""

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
from mlx_report.evaluation.models import sample_losses
from mlx_report.integrations.mlx_lm.losses import BatchStats, EncodedRow, LossCalculator, RowStats
from mlx_report.integrations.mlx_lm.settings import LoraTrainingConfig
from mlx_report.integrations.mlx_lm.training import TrainCall
from mlx_report.runs.migrations import merge_validation_settings
from mlx_report.runs.results import ExampleLoss
from mlx_report.training.eval_callback import means_of
from mlx_report.training.lora.reports import perplexity
from mlx_report.utils.messages import UsageError, describe_error, warn
from mlx_report.utils.metrics import (
    VAL_ANSWER_ACCURACY,
    VAL_ANSWER_LOSS,
    VAL_NLL,
    VAL_TOKEN_ACCURACY,
    Metric,
)
from mlx_report.utils.random_state import preserve_random_state
from mlx_report.utils.ranks import all_gather_bytes, get_rank, get_world_size

_SHORT_ANSWER = 32  # tokens


class Validated(NamedTuple):
    """`examples` is empty if a loss is not finite."""

    report: dict[str, Any]
    examples: list[ExampleLoss]


class Validator:
    """Scores the model on the same examples each time, or on those that mlx-lm would draw."""

    def __init__(self, training: TrainCall, settings: LoraTrainingConfig) -> None:
        self._training, self._seed, self._failed = training, settings.seed, False
        template = ChatTemplate(training.tokenizer) if training.tokenizer else None
        self._rows = HeldOutSplit(training.sources["valid"], training.args.max_seq_length, template)
        self._monitor = settings.monitor
        self._training_config = settings
        self.batch_size = training.args.batch_size // get_world_size()
        self.settings = {
            "val_batches": training.args.val_batches,
            "fixed_validation": bool(settings.early_stop),  # Patience needs one draw.
            "stock_validation": settings.stock_validation,
        }

    def dataset(self, training_rows: RowHashes | None, trained: list[RowHashes]) -> Dataset:
        """Return the chosen examples. `training_rows` are the hashes of this run's own rows."""
        return Dataset(
            source=self._rows.source,
            samples=self.chosen,
            template=ChatTemplate(self._training.tokenizer),
            training_config=self._training_config,
            batch_size=self.batch_size,
            training=sample_training_rows(self._training.sources["train"], training_rows),
            trained=trained,
        )

    def note_trained_rows(self, tables: list[RowHashes]) -> None:
        """Call it before the first validation."""
        self._rows.leaked = find_leaked_indices(hash_source(self._rows.source), tables)

    def resume(self, earlier: dict[str, Any]) -> None:
        self.settings = merge_validation_settings(earlier, self.settings)

    def measures_the_same_as(self, earlier: dict[str, Any]) -> bool:
        return self._examples_seen(**earlier) == self._examples_seen(**self.settings)

    def _examples_seen(
        self, val_batches: int, fixed_validation: bool, stock_validation: bool, **_: Any
    ) -> tuple[int, str]:
        """How many examples, and how they are chosen."""
        rows, size = len(self._rows), self._training.args.batch_size
        most = rows - rows % size if stock_validation else rows
        count = most if val_batches == -1 else max(min(val_batches * size, most), 0)
        if count == rows or not stock_validation:
            return count, "by content"
        return count, "one draw" if fixed_validation or count == most else "fresh draws"

    @functools.cached_property
    def chosen(self) -> list[TokenizedSample]:
        examples = self._rows.choose_samples(self._examples_seen(**self.settings)[0])
        if (errors := self._rows.unreadable) and get_rank() == 0:
            more = f", and {len(errors) - 1:,} more" if errors[1:] else ""
            warn(f"{errors[0]}. Validation leaves out this row{more}")
        return examples

    def measure(self, after_batch: Callable[[], None]) -> Validated | None:
        """Draws from NumPy exactly as mlx-lm's validation does, so training stays the same."""
        if not self._examples_seen(**self.settings)[0]:
            return None
        began, done_at = time.perf_counter(), []

        def note_batch() -> None:
            done_at.append(time.perf_counter())
            after_batch()

        try:
            examples, loss = self._losses(self._own_examples(), note_batch)
        except (MemoryError, RuntimeError):
            raise
        except Exception as error:  # mlx-lm alone might never have drawn the row at fault.
            if get_world_size() > 1:
                raise
            if not self._failed:
                cause = error if isinstance(error, UsageError) else describe_error(error)
                warn(f"{cause}. Training goes on without this validation")
            self._failed = True
            return None
        report = {"val_loss": loss, "val_perplexity": perplexity(loss)}
        examples = _of_all_ranks(examples) if math.isfinite(loss) else []
        report |= means_of(self.metrics, examples, self._monitor or VAL_ANSWER_LOSS.key)
        report["val_time"] = time.perf_counter() - began
        if get_world_size() > 1 and done_at:
            # Ranks wait for each other in every training step, so only here does a slow one show.
            report["local_batches_per_second"] = len(done_at) / (done_at[-1] - began)
        return Validated(report, examples)

    def _losses(
        self, examples: list[TokenizedSample], after_batch: Callable[[], None]
    ) -> tuple[list[ExampleLoss], float]:
        """Return each example's loss, and from the same pass mlx-lm's own, over all ranks."""
        rows = [example.encoded for example in examples]
        limit = self._training.args.max_seq_length
        plainly = bool(self.settings["stock_validation"])
        scoring = LossCalculator(self._training.model, rows, limit, single_pass=plainly)
        row_stats: list[RowStats] = []

        def score(batch: list[EncodedRow]) -> BatchStats:
            scores = scoring.run_batch(batch)
            row_stats.extend(scores.row_stats)
            after_batch()
            return scores

        starts = range(0, len(rows), self.batch_size)
        loss = self._training.validate([rows[i : i + self.batch_size] for i in starts], score)
        return sample_losses(examples, lambda _: row_stats), loss

    @functools.cached_property
    def metrics(self) -> list[Metric]:
        """Whether a long answer is right to the letter says little."""
        lengths = [len(each.answer_tokens) for each in self.chosen if each.has_prompt_and_answer]
        are_short = bool(lengths and np.percentile(lengths, 90) <= _SHORT_ANSWER)
        is_wanted = are_short or self._monitor == VAL_ANSWER_ACCURACY.key
        return [VAL_ANSWER_LOSS, *[VAL_ANSWER_ACCURACY] * is_wanted, VAL_NLL, VAL_TOKEN_ACCURACY]

    def _own_examples(self) -> list[TokenizedSample]:
        """This rank's, in the order of their batches."""
        if self.settings["stock_validation"] and not self.settings["fixed_validation"]:
            return self._drawn_examples()
        # mlx-lm shuffles before its first batch. Drawing one keeps training's random state stock's.
        with contextlib.suppress(UsageError):
            next(self._training.batches("valid", loop=False))
        if not self.settings["stock_validation"]:
            return self.chosen[get_rank() :: get_world_size()]
        with preserve_random_state():
            np.random.seed(self._seed)
            return self._drawn_examples()

    def _drawn_examples(self) -> list[TokenizedSample]:
        numbers, examples = list[int](), list[TokenizedSample]()
        count = self._examples_seen(**self.settings)[0] // self._training.args.batch_size
        for _ in itertools.islice(
            self._training.batches("valid", loop=False, drawn=numbers), count
        ):
            batch = (self._rows.get_sample(self._rows.source.row_index(each)) for each in numbers)
            examples += sorted(batch, key=lambda each: len(each.tokens))
            numbers.clear()
        return examples


def _of_all_ranks(own: list[ExampleLoss]) -> list[ExampleLoss]:
    """Those that teach a token, in the order of the file."""
    if get_world_size() > 1:
        parts = all_gather_bytes(msgspec.json.encode(own))
        own = [each for part in parts for each in msgspec.json.decode(part, type=list[ExampleLoss])]
    return sorted((each for each in own if each.tokens), key=lambda each: each.line)
