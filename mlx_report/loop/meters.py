"""Meters that accumulate values in a training loop.

- They take Python numbers and MLX, NumPy or torch scalars.
- `update` does not wait for the device to compute a value. Reading a meter does.
- Sums are in double precision, and an empty meter reads NaN.
- `reduce` is a collective: every rank must call it. It does not change the meter.
"""

import contextlib
import copy
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self

from mlx_report.utils.arrays import count_elements, is_mlx, is_torch, to_number
from mlx_report.utils.formatting import format_number, human_readable_time
from mlx_report.utils.ranks import Group, all_gather

_MAX_PENDING = 64
Clock = Callable[[], float]


class _PendingValues:
    """A queue of `(value, weight)` pairs that the device may still be computing.

    Reading them is put off, so that adding one does not wait for the device.

    Args:
        consume: Called with each pair, as Python numbers and in order, once it is read.

    Attributes:
        total_added: The number of pairs that were ever added.
    """

    def __init__(self, consume: Callable[[float, float], None]) -> None:
        self._consume = consume
        self._queue: deque[tuple[Any, Any]] = deque()
        self.total_added = 0

    def add(self, value: Any, weight: Any = 1) -> None:
        """Queue a pair. If the queue is full, read the oldest, which has long been computed."""
        weight = _snapshot(weight)
        if type(weight) in (int, float):
            _check_weight(weight)
        self._queue.append((_snapshot(value), weight))
        self.total_added += 1
        if len(self._queue) > _MAX_PENDING:
            self._read_oldest()

    def drain(self) -> None:
        """Read all the queued pairs, waiting for the device if necessary."""
        while self._queue:
            self._read_oldest()

    def clear(self) -> None:
        """Discard the queued pairs without reading them."""
        self._queue.clear()

    @contextlib.contextmanager
    def excluding_latest_array(self) -> Iterator[None]:
        """Keep the latest pair from being read in the block, if it holds an array."""
        latest = []
        if self._queue and any(type(part) not in (int, float) for part in self._queue[-1]):
            latest.append(self._queue.pop())
        try:
            yield
        finally:
            self._queue.extend(latest)

    def _read_oldest(self) -> None:
        value, weight = self._queue.popleft()
        self._consume(to_number(value), _check_weight(to_number(weight)))


def _check_weight(weight: float) -> float:
    """Return the weight, or raise ValueError if it is negative or NaN."""
    if not weight >= 0:
        raise ValueError(f"n must be 0 or more, not {weight}")
    return weight


def _snapshot(value: Any) -> Any:
    """Copy a scalar without waiting for the device, and without keeping its graph alive."""
    if type(value) in (float, int):
        return value
    if is_mlx(value) and value.size == 1:
        try:
            sys.modules["mlx.core"].async_eval(value)  # Scheduling detaches it from its inputs.
        except (ValueError, RuntimeError):  # Under mx.grad it can still be read.
            return to_number(value)
        return copy.copy(value)  # `value += 1` would change what a plain reference sees.
    if is_torch(value) and count_elements(value) == 1 and value.device.type != "cpu":
        return value.detach().clone()
    return to_number(value)


class Meter(Protocol):
    """What `ProgressMeter` needs of a meter. A mapping from `compute` is shown as `name/key`."""

    def update(self, value: Any, /) -> None: ...
    def compute(self) -> Any: ...
    def reset(self) -> None: ...


class NamedMeter:
    """The base class of the built-in meters, which print as `name: value`."""

    name: str

    def _format_value(self) -> str:
        raise NotImplementedError

    def __str__(self) -> str:
        if not self.name:
            return self._format_value()
        return f"{self.name}: {self._format_value()}"


def count_updates(meter: Meter) -> int | None:
    """Return how often an `AverageMeter` or `RunningMeter` was ever updated, or else None."""
    if isinstance(meter, AverageMeter | RunningMeter):
        return meter._pending.total_added
    return None


def excluding_latest_array(meter: Meter) -> contextlib.AbstractContextManager[None]:
    """Return a context in which reading a meter does not wait for the step in progress."""
    if isinstance(meter, ThroughputMeter):
        meter = meter._items
    if isinstance(meter, AverageMeter | RunningMeter):
        return meter._pending.excluding_latest_array()
    return contextlib.nullcontext()


def get_latest_value(meter: Meter) -> float:
    """Return the latest value of an `AverageMeter` or `RunningMeter`, or NaN for other meters."""
    if isinstance(meter, AverageMeter):
        return meter.value
    if isinstance(meter, RunningMeter) and not meter.empty:
        return meter._values[-1]
    return math.nan


def apply_format(value: float, fmt: str) -> str:
    """Apply a format that is spelled `.3f`, `:.3f` or `{:.3f} GB`."""
    try:
        if "{" in fmt:
            return fmt.format(value)
        return format(value, fmt.removeprefix(":"))
    except ValueError:
        if isinstance(value, int):
            raise
        return format_number(value)  # An integer format cannot show a mean, or NaN.


def _divide_or_nan(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator > 0 else math.nan


def _gather_known(value: float, group: Group | None) -> list[float]:
    """Return the values of all ranks, except those that are NaN. It is a collective."""
    values = all_gather([value], group)[:, 0].tolist()
    return [rank_value for rank_value in values if not math.isnan(rank_value)]


class AverageMeter(NamedMeter):
    """Tracks the latest value and the weighted mean. Prints as `loss: 0.52 (0.61)`."""

    def __init__(self, name: str = "", fmt: str = ":f") -> None:
        apply_format(0, fmt)  # A bad format fails here, and not at the first display.
        self.name = name
        self.fmt = fmt
        self._pending = _PendingValues(self._accumulate)
        self.reset()

    def reset(self) -> None:
        """Forget all updates."""
        self._pending.clear()
        self._value = math.nan
        self._sum = 0.0
        self._count: float = 0

    def update(self, value: Any, n: Any = 1) -> None:
        """Add a mean of `n` items. An `n` that is a lazy array is checked when it is read."""
        self._pending.add(value, n)

    def _accumulate(self, value: float, n: float) -> None:
        if n:  # The mean of an empty batch is NaN, and must not affect the rest.
            self._value = value
            self._sum += value * n
            self._count += n

    @property
    def value(self) -> float:
        """The latest value."""
        self._pending.drain()
        return self._value

    @property
    def sum(self) -> float:
        """The sum of the values, each multiplied by its weight."""
        self._pending.drain()
        return self._sum

    @property
    def count(self) -> float:
        """The sum of the weights."""
        self._pending.drain()
        return self._count

    @property
    def average(self) -> float:
        """The weighted mean, or NaN if there is none."""
        return _divide_or_nan(self.sum, self.count)

    # The names that PyTorch training scripts use.
    val = value
    avg = average

    @property
    def empty(self) -> bool:
        """Whether there has been no update since the last reset."""
        return not self.count

    def compute(self) -> float:
        """Return the weighted mean, as `average` does."""
        return self.average

    def reduce(self, group: Group | None = None) -> float:
        """Return the mean over all ranks, each weighted by its count."""
        total, count = all_gather([self.sum, self.count], group).sum(axis=0)
        return _divide_or_nan(total, count)

    def _format_value(self) -> str:
        return f"{apply_format(self.value, self.fmt)} ({apply_format(self.average, self.fmt)})"


class RunningMeter(NamedMeter):
    """Tracks the mean of the last `window` values."""

    def __init__(self, name: str = "", window: int = 100, fmt: str = ":f") -> None:
        if window < 1:
            raise ValueError(f"window must be at least 1, not {window}")
        apply_format(0, fmt)
        self.name = name
        self.fmt = fmt
        self._values: deque[float] = deque(maxlen=window)
        self._pending = _PendingValues(self._accumulate)

    def reset(self) -> None:
        """Forget all updates."""
        self._pending.clear()
        self._values.clear()

    def update(self, value: Any) -> None:
        """Add a value, and drop the oldest beyond the window."""
        self._pending.add(value)

    def _accumulate(self, value: float, _: float) -> None:
        self._values.append(value)

    def _get_sum_and_count(self) -> tuple[float, int]:
        self._pending.drain()
        return sum(self._values), len(self._values)

    @property
    def empty(self) -> bool:
        """Whether there has been no update since the last reset."""
        _, count = self._get_sum_and_count()
        return count == 0

    def compute(self) -> float:
        """Return the mean of the window."""
        return _divide_or_nan(*self._get_sum_and_count())

    def reduce(self, group: Group | None = None) -> float:
        """Return the mean of the values in all ranks' windows."""
        total, count = all_gather(self._get_sum_and_count(), group).sum(axis=0)
        return _divide_or_nan(total, count)

    def _format_value(self) -> str:
        return apply_format(self.compute(), self.fmt)


class DurationMeter(NamedMeter):
    """Tracks a duration in seconds. `update` sets it; `add`, or a `with` block, adds to it.

    MLX is lazy, so a block measures an array's computation only if it evaluates the array.
    """

    def __init__(self, name: str = "", *, clock: Clock = time.perf_counter) -> None:
        self.name = name
        self._clock = clock
        self._seconds = AverageMeter()
        self._start_times: list[float] = []

    def reset(self) -> None:
        """Forget all updates."""
        self._seconds.reset()

    def update(self, seconds: Any) -> None:
        """Set the duration."""
        self.reset()
        self.add(seconds)

    def add(self, seconds: Any) -> None:
        """Add to the duration."""
        self._seconds.update(seconds)

    def __enter__(self) -> Self:
        self._start_times.append(self._clock())
        return self

    def __exit__(self, *exception: object) -> None:
        start_time = self._start_times.pop()
        if not self._start_times:  # An inner block's time is part of the outer one's.
            self.add(self._clock() - start_time)

    @property
    def empty(self) -> bool:
        """Whether there has been no update since the last reset."""
        return self._seconds.empty

    def compute(self) -> float:
        """Return the duration in seconds."""
        return math.nan if self.empty else self._seconds.sum

    def reduce(self, group: Group | None = None) -> float:
        """Return the longest of the ranks' durations, which is what the job waited for."""
        return float(max(_gather_known(self.compute(), group), default=math.nan))

    def _format_value(self) -> str:
        seconds = self.compute()
        if seconds < 60:
            return f"{seconds:.3g}s"
        return human_readable_time(seconds)


class IterationMeter(NamedMeter):
    """Tracks the current iteration, out of an optional total. Prints as `epoch: 3/10`."""

    def __init__(self, name: str = "", total: int | None = None) -> None:
        self.name = name
        self.total = total
        self._current = AverageMeter()

    def reset(self) -> None:
        """Forget all updates."""
        self._current.reset()

    def update(self, current: Any, total: int | None = None) -> None:
        """Set the current iteration and, if it is given, the total."""
        self._current.update(current)
        if total is not None:
            self.total = total

    @property
    def current(self) -> float:
        """The current iteration."""
        return self._current.value

    @property
    def empty(self) -> bool:
        """Whether there has been no update since the last reset."""
        return self._current.empty

    def compute(self) -> float:
        """Return the current iteration."""
        return self.current

    def _format_value(self) -> str:
        current = f"{self.current:.15g}"
        return current if self.total is None else f"{current}/{self.total}"


class ThroughputMeter(NamedMeter):
    """Tracks items per second since it was created or last reset. Reading does not reset it."""

    def __init__(self, name: str = "", fmt: str = ":.1f", *, clock: Clock = time.perf_counter):
        apply_format(0, fmt)
        self.name = name
        self.fmt = fmt
        self._clock = clock
        self._items = AverageMeter()
        self.reset()

    def reset(self, now: float | None = None) -> None:
        """Restart the count, from the time `now` or else from the clock's time."""
        self._items.reset()
        self._start_time = self._clock() if now is None else now

    def update(self, items: Any = 1) -> None:
        """Add to the number of items."""
        self._items.update(items)

    @property
    def empty(self) -> bool:
        """Whether there has been no update since the last reset."""
        return math.isnan(self.compute())

    def compute(self, now: float | None = None) -> float:
        """Return the items per second, or NaN if there are no items or no time has elapsed.

        Args:
            now: The time of the reading on this meter's clock. By default, the current time.
        """
        # Read the items before the clock: they count as done only once the device has finished.
        if self._items.empty:
            return math.nan
        items = self._items.sum
        if now is None:
            now = self._clock()
        return _divide_or_nan(items, now - self._start_time)

    def reduce(self, group: Group | None = None) -> float:
        """Return the whole job's rate, which is the sum of the ranks' rates."""
        rates = _gather_known(self.compute(), group)
        return float(sum(rates)) if rates else math.nan

    def _format_value(self) -> str:
        return apply_format(self.compute(), self.fmt)
