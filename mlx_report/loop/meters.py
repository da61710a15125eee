"""Meters for a training loop.

- They take Python numbers and MLX, NumPy or torch scalars.
- `update` does not wait for the device. Reading does.
- Sums are in double precision, and an empty meter reads NaN.
- `reduce` is a collective: every rank must call it. It leaves the meter as it is.


Numbers that a device may still be computing.
"""

import copy
import math
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol, Self

from mlx_report.utils.arrays import count_elements, is_mlx, is_torch, to_number
from mlx_report.utils.formatting import format_number, human_readable_time
from mlx_report.utils.ranks import Group, all_gather

_MOST_PENDING = 64
Clock = Callable[[], float]


class Pending:
    """Hands `(value, weight)` pairs to `settle` in order, each once it is free to read."""

    def __init__(self, settle: Callable[[float, float], None]) -> None:
        self._settle = settle
        self._queue: deque[tuple[Any, Any]] = deque()
        self.added = 0

    def add(self, value: Any, weight: Any = 1) -> None:
        weight = _hold(weight)
        if type(weight) in (int, float):
            _checked(weight)
        self._queue.append((_hold(value), weight))
        self.added += 1
        if len(self._queue) > _MOST_PENDING:  # The device has long been done with the oldest.
            self._settle_oldest()

    def drain(self) -> None:
        while self._queue:
            self._settle_oldest()

    def clear(self) -> None:
        self._queue.clear()

    def _settle_oldest(self) -> None:
        value, weight = self._queue.popleft()
        self._settle(to_number(value), _checked(to_number(weight)))


def _checked(weight: float) -> float:
    if not weight >= 0:
        raise ValueError(f"n must be 0 or more, not {weight}")
    return weight


def _hold(value: Any) -> Any:
    """A snapshot that holds no graph, made without waiting."""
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
    """All that `ProgressMeter` needs. A mapping from `compute` shows as `name/key`."""

    def update(self, value: Any, /) -> None: ...
    def compute(self) -> Any: ...
    def reset(self) -> None: ...


class NamedMeter:
    """Prints as `name: reading`."""

    name: str

    def _reading(self) -> str:
        raise NotImplementedError

    def __str__(self) -> str:
        return f"{self.name}: {self._reading()}" if self.name else self._reading()


def updates_of(meter: Meter) -> int | None:
    """How many values a meter of means has been given since it was made. None for other kinds."""
    return meter._pending.added if isinstance(meter, AverageMeter | RunningMeter) else None


def latest_of(meter: Meter) -> float:
    """Return the latest value that a meter of means was given, and NaN for other kinds."""
    if isinstance(meter, AverageMeter):
        return meter.value
    if isinstance(meter, RunningMeter) and not meter.empty:
        return meter._values[-1]
    return math.nan


def formatted(value: float, fmt: str) -> str:
    """Apply a format that is spelled `.3f`, `:.3f` or `{:.3f} GB`."""
    try:
        return fmt.format(value) if "{" in fmt else format(value, fmt.removeprefix(":"))
    except ValueError:
        if isinstance(value, int):
            raise
        return format_number(value)  # A whole-number format has met a mean, or NaN.


def _ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator > 0 else math.nan


class AverageMeter(NamedMeter):
    """The latest value and the weighted mean. Prints as `loss: 0.52 (0.61)`."""

    def __init__(self, name: str = "", fmt: str = ":f") -> None:
        formatted(0, fmt)  # A bad format fails here, and not at the first display.
        self.name, self.fmt = name, fmt
        self._pending = Pending(self._settle)
        self.reset()

    def reset(self) -> None:
        """Forget all updates."""
        self._pending.clear()
        self._value, self._sum = math.nan, 0.0
        self._count: float = 0

    def update(self, value: Any, n: Any = 1) -> None:
        """Add a mean of `n` items. An `n` that is a lazy array is checked when it is read."""
        self._pending.add(value, n)

    def _settle(self, value: float, n: float) -> None:
        if n:  # The mean of an empty batch is NaN, and must not spoil the rest.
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
        """Of the values, each times its weight."""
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
        return _ratio(self.sum, self.count)

    val, avg = value, average

    @property
    def empty(self) -> bool:
        """Whether there has been no update since the last reset."""
        return not self.count

    def compute(self) -> float:
        """The same as `average`."""
        return self.average

    def reduce(self, group: Group | None = None) -> float:
        """The mean over all ranks, each weighted by its count."""
        return _ratio(*all_gather([self.sum, self.count], group).sum(axis=0))

    def _reading(self) -> str:
        return f"{formatted(self.value, self.fmt)} ({formatted(self.average, self.fmt)})"


class RunningMeter(NamedMeter):
    """The mean of the last `window` values."""

    def __init__(self, name: str = "", window: int = 100, fmt: str = ":f") -> None:
        if window < 1:
            raise ValueError(f"window must be at least 1, not {window}")
        formatted(0, fmt)
        self.name, self.fmt = name, fmt
        self._values: deque[float] = deque(maxlen=window)
        self._pending = Pending(self._settle)

    def reset(self) -> None:
        """Forget all updates."""
        self._pending.clear()
        self._values.clear()

    def update(self, value: Any) -> None:
        """Add a value, and drop the oldest beyond the window."""
        self._pending.add(value)

    def _settle(self, value: float, _: float) -> None:
        self._values.append(value)

    def _totals(self) -> tuple[float, int]:
        self._pending.drain()
        return sum(self._values), len(self._values)

    @property
    def empty(self) -> bool:
        """Whether there has been no update since the last reset."""
        return not self._totals()[1]

    def compute(self) -> float:
        """The mean of the window."""
        return _ratio(*self._totals())

    def reduce(self, group: Group | None = None) -> float:
        """The mean of the values in all ranks' windows."""
        return _ratio(*all_gather(self._totals(), group).sum(axis=0))

    def _reading(self) -> str:
        return formatted(self.compute(), self.fmt)


class DurationMeter(NamedMeter):
    """Seconds. `update` sets them; `add`, or a `with` block, adds to them.

    MLX is lazy, so a block measures an array's computation only if it evaluates the array.
    """

    def __init__(self, name: str = "", *, clock: Clock = time.perf_counter) -> None:
        self.name, self._clock = name, clock
        self._seconds = AverageMeter()
        self._entered: list[float] = []

    def reset(self) -> None:
        """Forget all updates."""
        self._seconds.reset()

    def update(self, seconds: Any) -> None:
        """Set the duration."""
        self.reset()
        self.add(seconds)

    def add(self, seconds: Any) -> None:
        """Lengthen the duration."""
        self._seconds.update(seconds)

    def __enter__(self) -> Self:
        self._entered.append(self._clock())
        return self

    def __exit__(self, *exception: object) -> None:
        began = self._entered.pop()
        if not self._entered:  # An inner block's time is part of the outer one's.
            self.add(self._clock() - began)

    @property
    def empty(self) -> bool:
        """Whether there has been no update since the last reset."""
        return self._seconds.empty

    def compute(self) -> float:
        """In seconds."""
        return math.nan if self.empty else self._seconds.sum

    def reduce(self, group: Group | None = None) -> float:
        """The longest of the ranks' durations, which is what the job waited for."""
        durations = all_gather([self.compute()], group)[:, 0].tolist()
        return float(max((d for d in durations if not math.isnan(d)), default=math.nan))

    def _reading(self) -> str:
        seconds = self.compute()
        return f"{seconds:.3g}s" if seconds < 60 else human_readable_time(seconds)


class IterationMeter(NamedMeter):
    """The current iteration, out of an optional total. Prints as `epoch: 3/10`."""

    def __init__(self, name: str = "", total: int | None = None) -> None:
        self.name, self.total = name, total
        self._current = AverageMeter()

    def reset(self) -> None:
        """Forget all updates."""
        self._current.reset()

    def update(self, current: Any, total: int | None = None) -> None:
        """Set the count and, if it is given, the total."""
        self._current.update(current)
        self.total = self.total if total is None else total

    @property
    def current(self) -> float:
        """The count."""
        return self._current.value

    @property
    def empty(self) -> bool:
        """Whether there has been no update since the last reset."""
        return self._current.empty

    def compute(self) -> float:
        """The same as `current`."""
        return self.current

    def _reading(self) -> str:
        current = f"{self.current:.15g}"
        return current if self.total is None else f"{current}/{self.total}"


class ThroughputMeter(NamedMeter):
    """Items per second since it was made or last reset. Reading does not move the window."""

    def __init__(self, name: str = "", fmt: str = ":.1f", *, clock: Clock = time.perf_counter):
        formatted(0, fmt)
        self.name, self.fmt, self._clock = name, fmt, clock
        self._items = AverageMeter()
        self.reset()

    def reset(self, now: float | None = None) -> None:
        """Start counting anew, from `now` or from the clock's time."""
        self._items.reset()
        self._since = self._clock() if now is None else now

    def update(self, items: Any = 1) -> None:
        """Count so many more items."""
        self._items.update(items)

    @property
    def empty(self) -> bool:
        """Whether there has been no update since the last reset."""
        return math.isnan(self.compute())

    def compute(self, now: float | None = None) -> float:
        """`now` is the time of the reading, on this meter's clock. No time elapsed reads NaN."""
        if self._items.empty:  # Read first: the items count as done only once they can be read.
            return math.nan
        return _ratio(self._items.sum, (self._clock() if now is None else now) - self._since)

    def reduce(self, group: Group | None = None) -> float:
        """The whole job's rate: the sum of the ranks' rates."""
        rates = all_gather([self.compute()], group)[:, 0].tolist()
        known = [rate for rate in rates if not math.isnan(rate)]
        return float(sum(known)) if known else math.nan

    def _reading(self) -> str:
        return formatted(self.compute(), self.fmt)
