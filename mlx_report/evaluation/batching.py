"""Running work in batches: halving them when memory runs out, and showing progress."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mlx_report.loop.progress.progress_meter import ProgressMeter
from mlx_report.utils.formatting import format_count
from mlx_report.utils.messages import UsageError, describe_error, warn
from mlx_report.utils.system.memory import is_out_of_memory

_MAX_BATCH_SIZE = 1024
_SECONDS_BETWEEN_LINES = 30
_MAX_PAUSE_SECONDS = 2  # After a longer pause, a piece of work does not continue the last one.

BatchSize = Callable[[Sequence[Any]], int]  # how many of these inputs go into the next batch
Work = Callable[[list[Any]], list[Any]]  # a result for each input of a batch


def one_at_a_time(inputs: Sequence[Any]) -> int:
    """Return a batch size of 1."""
    return 1


def run_batches(inputs: Sequence[Any], batch_size: BatchSize, work: Work) -> Iterator[list[Any]]:
    """Yield the results of each batch. If memory runs out, halve the batches from there on.

    Raises:
        UsageError: There is not enough memory for even one input.
    """
    start = 0
    max_size = _MAX_BATCH_SIZE
    while start < len(inputs):
        size = batch_size(inputs[start : start + max_size])
        try:
            results = work(list(inputs[start : start + size]))
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(describe_error(error)):
                raise
            if size == 1:
                raise UsageError(
                    "out of memory, even with one row per batch. Close other programs, then run "
                    "the same command to continue"
                ) from error
            max_size = size // 2
            warn(f"out of memory; continuing with batches of {format_count(max_size, 'row')}")
            continue
        start += size
        yield results


class Progress:
    """The progress of one piece of work, as a bar on a terminal or an occasional line in a log.

    Args:
        label: The name of the work. With None, nothing is shown.
        on_update: Called whenever the work advances.
        previous: The piece before this one. If this one follows at once, the time without a line
            carries over, so that a series of short pieces is not silent.
    """

    def __init__(
        self,
        label: str | None,
        on_update: Callable[[], None] = lambda: None,
        previous: "Progress | None" = None,
    ) -> None:
        self._label = label
        self._on_update = on_update
        self._bar: ProgressMeter | None = None
        self._done = 0
        self._last_line_time: float = previous._last_line_time if previous else 0.0
        self._end_time: float = previous._end_time if previous else -math.inf

    def track(self, batches: Iterator[list[Any]], total: int, done: int = 0) -> Iterator[list[Any]]:
        """Yield the batches, and count their items towards `total`."""
        self._done = done
        if time.monotonic() > self._end_time + _MAX_PAUSE_SECONDS:
            self._last_line_time = time.monotonic()
        if self._label is not None:
            prefix = f"{self._label} "
            self._bar = ProgressMeter(total, prefix=prefix, first_step=done, file=sys.stderr)
        try:
            if self._bar is not None and sys.stderr.isatty():
                self._bar.display(done)
            for batch in batches:
                yield batch
                self._done += len(batch)
                self.update()
        finally:
            self._end_time = time.monotonic()
            if self._bar is not None:
                self._bar.close()

    def update(self, done_in_batch: float = 0) -> None:
        """Show the finished batches, and this many items of the current one."""
        self._on_update()
        if self._bar is None:
            return
        done = self._done + int(done_in_batch)
        self._bar.advance(done)
        if time.monotonic() > self._last_line_time + _SECONDS_BETWEEN_LINES:
            self._bar.display(done)
            self._last_line_time = time.monotonic()
