"""How large a batch may be, and how batches are run."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from mlx_report.integrations.mlx_lm.prompt_cache import PREFILL_STEP_SIZE
from mlx_report.loop.progress.progress_meter import ProgressMeter
from mlx_report.utils.formatting import format_count
from mlx_report.utils.messages import UsageError, describe_error, warn
from mlx_report.utils.system.memory import is_out_of_memory

_MAX_PROMPTS = 32
_MIN_WIDTH = 32  # tokens, to which mlx-lm pads a batch
_MIN_CACHE = 256  # tokens, which mlx-lm sets aside for even the shortest prompt
_CACHED_PER_TRAINED_TOKEN = 8  # A token in a cache takes far less memory than one in a step.
_SECONDS_BETWEEN_LINES = 30

BatchSize = Callable[[Any], int]  # how many inputs as large as a given one a batch may have
Work = Callable[[list[Any]], list[Any]]  # a result for each input of a batch


class Batching(NamedTuple):
    """Batch sizes that follow the training's, so that whoever trained a model can evaluate it.

    Attributes:
        size: The rows in a training batch.
        longest: The tokens of the longest held-out row.
    """

    size: int
    max_length: int
    longest: int

    @property
    def tokens(self) -> int:
        """The tokens in a batch of the longest rows, which is known to fit in memory."""
        return self.size * max(self.longest, _MIN_WIDTH)

    @property
    def prefill_step(self) -> int:
        """How many tokens of a long prompt go through the model in one pass."""
        return min(self.tokens, PREFILL_STEP_SIZE)

    def rows_at_once(self, length: int) -> int:
        """Return how many rows of a length can be scored together."""
        return max(min(self.tokens // length, self.size), 1)

    def prompts_at_once(self, length: int) -> int:
        """Return how many prompts can be answered together. `length` includes the answer."""
        by_cache = _CACHED_PER_TRAINED_TOKEN * self.tokens // max(length, _MIN_CACHE)
        return max(min(self.size * self.max_length // length, by_cache, _MAX_PROMPTS), 1)


def run_batches(inputs: Sequence[Any], batch_size: BatchSize, work: Work) -> Iterator[list[Any]]:
    """Yield the results of each batch. If memory runs out, halve the batches from there on.

    Raises:
        UsageError: There is not enough memory for even one input.
    """
    start = 0
    max_size = len(inputs)
    while start < len(inputs):
        size = 1
        while size < min(max_size, len(inputs) - start) and size < batch_size(inputs[start + size]):
            size += 1
        try:
            results = work(list(inputs[start : start + size]))
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(describe_error(error)):
                raise
            if size == 1:
                advice = "Close other programs; the same command goes on from here"
                raise UsageError(f"there is not the memory for even one row. {advice}") from error
            max_size = size // 2
            warn(f"memory ran out, so batches now have {format_count(max_size, 'row')} at most")
            continue
        start += size
        yield results


def with_progress(
    batches: Iterator[list[Any]], label: str, total: int, done: int = 0
) -> Iterator[list[Any]]:
    """Yield the batches, with a progress bar on standard error."""
    shown_at = time.monotonic()
    with ProgressMeter(total, prefix=f"{label} ", first_step=done, file=sys.stderr) as bar:
        bar.display(done)
        for batch in batches:
            yield batch
            done += len(batch)
            bar.advance(done)
            if time.monotonic() > shown_at + _SECONDS_BETWEEN_LINES:
                bar.display(done)
                shown_at = time.monotonic()
