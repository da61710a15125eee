"""`TrackedLoop`, the progress bar that `ProgressMeter.track` wraps around a loop."""

import contextlib
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from mlx_report.loop.meters import AverageMeter, NamedMeter, excluding_latest_array
from mlx_report.loop.progress.progress_meter import REDRAW_SECONDS, ProgressMeter
from mlx_report.utils.config import flatten_config
from mlx_report.utils.formatting import format_number, human_readable_time

Item = TypeVar("Item")

# The time between lines in a pipe or a file.
_LINE_SECONDS = 10.0
# Reading the clock is most of the cost of a very fast item, so it is done once for several.
_FAST_ITEM_SECONDS = 1e-4
_FAST_ITEMS_PER_CHECK = 64
# After an item this slow, such as an epoch, its values matter more than one wait for the device.
_SLOW_ITEM_SECONDS = 2.0

_running_loops: list["TrackedLoop[Any]"] = []  # outermost first


class ResumedIterator(Iterator[Item]):
    """An iterator that may begin partway, and tells a progress bar where.

    Args:
        items: The items that are left.
        total: The number of items, including those that were done before. None if unknown.
        count_done: Returns the number of items that are done.
    """

    def __init__(
        self, items: Generator[Item, None, None], total: int | None, count_done: Callable[[], int]
    ) -> None:
        self._items = items
        self.total = total
        self.count_done = count_done

    def __next__(self) -> Item:
        return next(self._items)

    def close(self) -> None:
        """End the iteration, as a generator's `close` does."""
        self._items.close()


class _LabelledMeter(AverageMeter):
    """Prints as `loss: 0.52 (mean 0.61)`."""

    def _format_value(self) -> str:
        latest = format_number(self.value)
        mean = format_number(self.average)
        return latest if latest == mean else f"{latest} (mean {mean})"


class _TextMeter(NamedMeter):
    """Holds the latest text."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._text = ""

    def update(self, text: Any) -> None:
        self._text = str(text)

    def compute(self) -> str:
        return self._text

    def reset(self) -> None:
        self._text = ""

    def _format_value(self) -> str:
        return self._text


class TrackedLoop(ProgressMeter, Generic[Item]):
    """A `ProgressMeter` that yields the items of an iterable, and redraws itself between them."""

    def __init__(
        self, items: Iterable[Item], prefix: str, total: int | None, *, leave: bool, **options: Any
    ) -> None:
        self._formats = dict(options.pop("formats", None) or {})
        self._names_to_reset = set(options.pop("reset_after_display", ()))
        if total is None:
            total = items.total if isinstance(items, ResumedIterator) else get_length(items)
        super().__init__(total, prefix=f"{prefix} " if prefix else "", **options)
        self._items = items
        self._leave = leave
        self._output = (options.get("file"), threading.get_ident())
        self._own_screen = self._screen
        self._start_time = self._clock()
        self._last_check = (self._step, self._start_time)

    def register(
        self,
        name: str,
        meter: Any,
        fmt: str | None = None,
        reset_after_display: bool = False,  # noqa: FBT001, FBT002 - The signature is public.
    ) -> None:
        """Add a meter, with the options that `track` was given for its name."""
        resets = reset_after_display or name in self._names_to_reset
        super().register(name, meter, fmt or self._formats.get(name), resets)

    def update(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Update meters by name, and create those that do not exist yet."""
        if values:
            named = {**values, **named}
        for name, value in named.items():
            if name not in self._entries:
                meter = _TextMeter(name) if isinstance(value, str) else _LabelledMeter(name)
                self.register(name, meter)
            self._entries[name].update(value)

    def __len__(self) -> int:
        if self.total is None:
            raise TypeError("the tracked iterable has no length")
        return self.total - self._first_step

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Item]:
        self._begin()
        done = self._first_step
        next_check = done + 1
        try:
            for item in self._items:
                yield item
                done += 1
                if done >= next_check:
                    next_check = done + self._check_clock(done)
        finally:
            if self in _running_loops:
                self._step = done
                self.close()

    def close(self) -> None:
        """Show the final values, and release the terminal unless an outer loop has a bar."""
        if self not in _running_loops:
            return
        try:
            self._refresh_fields(waits=True)
        finally:
            _running_loops.remove(self)
            if self._is_printing_rank():
                self._show_ending()

    def _begin(self) -> None:
        """Start the count and the clock, and join the display of any outer loop."""
        self.close()
        if isinstance(self._items, ResumedIterator):
            self._first_step = self._items.count_done()
        self._step = self._first_step
        self._start_time = self._clock()
        self._last_draw_time = self._start_time
        self._eta_origin = (self._step, self._start_time)
        self._last_check = self._eta_origin
        outer_loops = self._list_loops_on_screen()
        self._screen = outer_loops[0]._screen if outer_loops else self._own_screen
        _running_loops.append(self)
        if self._screen.is_live and self._is_printing_rank():
            self._draw()

    def _check_clock(self, done: int) -> int:
        """Show the progress if that is due, and return the number of items until the next check."""
        now = self._clock()
        last_done, last_time = self._last_check
        item_seconds = (now - last_time) / (done - last_done)
        self._last_check = (done, now)
        self._step = done
        if now - self._last_draw_time >= REDRAW_SECONDS:
            self._show_progress(now, waits=item_seconds >= _SLOW_ITEM_SECONDS)
        if last_done == self._first_step:
            # The first item includes compilation, so exclude it from the rate.
            self._eta_origin = (done, now)
            return 1
        return _FAST_ITEMS_PER_CHECK if item_seconds < _FAST_ITEM_SECONDS else 1

    def _show_progress(self, now: float, *, waits: bool) -> None:
        """Redraw a live bar, or print a line if the last one is old enough."""
        is_live = self._screen.is_live
        if not (is_live or now - self._last_draw_time >= _LINE_SECONDS):
            return
        self._last_draw_time = now
        if not (self._is_printing_rank() and self in _running_loops):
            return
        self._refresh_fields(waits=waits)
        if is_live:
            self._draw()
        else:
            self._screen.print_line(self._format_line())

    def _show_ending(self) -> None:
        """Leave the last bar or line, and go back to the bars of the outer loops."""
        outer_loops = self._list_loops_on_screen()
        if self._screen.is_live and not outer_loops:
            self._screen.draw_bars([self._build_bar()] if self._leave else [])
            self._screen.close()
            return
        if self._screen.is_live:
            self._draw()
        if self._leave:
            self._screen.print_line(self._format_line())

    def _refresh_fields(self, *, waits: bool) -> None:
        """Format the meters for display, without resetting them or logging them.

        Args:
            waits: Also read each meter's latest array, which the device may still be computing.
        """
        self._fields = []
        readings: dict[str, Any] = {}
        for name, entry in self._entries.items():
            with contextlib.nullcontext() if waits else excluding_latest_array(entry.meter):
                if getattr(entry.meter, "empty", False):
                    continue
                values = flatten_config({name: entry.meter.compute()}, separator="/")
                self._fields += entry.format_fields(values)
                is_labelled = isinstance(entry.meter, _LabelledMeter)
                readings |= {name: self[name].value} if is_labelled else values
        if self._screen is self._own_screen:  # An inner loop's count restarts, so it has no chart.
            self._screen.record(self._step, readings)

    def _list_loops_on_screen(self) -> list["TrackedLoop[Any]"]:
        return [loop for loop in _running_loops if loop._output == self._output]

    def _move_to(self, step: int) -> None:
        """Do nothing, since the loop counts its own items, whatever step is logged."""

    def _draw(self) -> None:
        bars = [loop._build_bar() for loop in self._list_loops_on_screen()]
        if bars:
            self._screen.draw_bars(bars)

    def _format_timing(self) -> str:
        """Return the rate, with the time left or, at the end, the time taken."""
        now = self._clock()
        origin_step, origin_time = self._eta_origin
        if self._step == origin_step:
            origin_step = self._first_step
            origin_time = self._start_time
        parts = []
        if self._step > origin_step and now > origin_time:
            rate = (self._step - origin_step) / (now - origin_time)
            parts.append(_format_rate(rate))
            if self.total is not None and self in _running_loops:
                seconds_left = max(self.total - self._step, 0) / rate
                parts.append(f"eta {human_readable_time(seconds_left)}")
        if self.total is None or self not in _running_loops:
            parts.append(f"elapsed {human_readable_time(now - self._start_time)}")
        return " | ".join(parts)


def get_length(items: Any) -> int | None:
    """Return the length of an iterable, or None if it has none."""
    try:
        return len(items)
    except TypeError:  # A DataLoader has `__len__` even if its dataset does not.
        return None


def _format_rate(items_per_second: float) -> str:
    if items_per_second < 1:
        return f"{1 / items_per_second:,.1f} s/it"
    return f"{items_per_second:,.1f} it/s"
