"""`ProgressMeter`, which displays named meters and logs their values to a reporter."""

import math
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, Self, TextIO, TypeVar

from mlx_report.loop.meters import (
    Clock,
    Meter,
    NamedMeter,
    apply_format,
    count_updates,
    get_latest_value,
)
from mlx_report.loop.progress.screens import Bar, NotebookScreen, Screen, is_in_notebook
from mlx_report.utils.arrays import to_number, to_step
from mlx_report.utils.config import flatten_config
from mlx_report.utils.formatting import escape_unprintable, format_number, human_readable_time
from mlx_report.utils.messages import warn
from mlx_report.utils.ranks import get_rank

if TYPE_CHECKING:
    from mlx_report.loop.progress.tracking import TrackedLoop

Item = TypeVar("Item")

REDRAW_SECONDS = 0.2


class _MetricLogger(Protocol):
    """The part of `Reporter` that is used here. This layer may not import that class."""

    def log(self, values: Mapping[str, Any], step: int) -> None: ...


@dataclass
class _MeterEntry:
    """A registered meter, with its display options and what was last logged from it."""

    meter: Meter
    fmt: str | None
    reset_after_display: bool
    last_state: tuple[int | None, str] | None = None  # the number of updates, and the values
    is_finite: bool = True
    has_warned: bool = False

    def update(self, value: Any) -> None:
        """Update the meter. A tuple holds its arguments."""
        if type(value) is tuple:
            self.meter.update(*value)
        else:
            self.meter.update(value)
        self.last_state = None

    def should_log(self, values: dict[str, Any]) -> bool:
        """Return whether the meter's values are new since the last display, and remember them.

        Logging an old validation result again would count as one more without improvement.
        """
        previous_state = self.last_state
        self.last_state = (count_updates(self.meter), repr(values))
        if self.reset_after_display:
            return True
        return previous_state != self.last_state and not self._repeats_old_nan(values)

    def format_fields(self, values: dict[str, Any]) -> list[str]:
        """Format each of the meter's values as `name: value`."""
        fields = [f"{key}: {self._format_value(value)}" for key, value in values.items()]
        return list(map(escape_unprintable, fields))

    def _format_value(self, value: Any) -> str:
        if self.fmt is None and isinstance(self.meter, NamedMeter):
            return str(self.meter).removeprefix(f"{self.meter.name}: ")
        try:
            number = to_number(value)
        except (TypeError, ValueError):
            return str(value)
        if self.fmt is None:
            return format_number(number)
        return apply_format(number, self.fmt)

    def _repeats_old_nan(self, values: dict[str, Any]) -> bool:
        """Return whether a mean is non-finite only because of an earlier value, and warn once.

        A mean stays NaN after one bad value. Logging it again would look like divergence.
        """
        was_finite = self.is_finite
        floats = [value for value in values.values() if isinstance(value, float)]
        self.is_finite = all(map(math.isfinite, floats))
        if was_finite or self.is_finite or not math.isfinite(get_latest_value(self.meter)):
            return False
        if not self.has_warned:
            self.has_warned = True
            warn(
                f"the mean of {next(iter(values))!r} includes an earlier NaN or infinite value, "
                "so it is not logged until that value is cleared. Use reset_after_display to "
                "clear it"
            )
        return True


class ProgressMeter:
    """Displays meters as `prefix[ 12/500] loss: ... | tok/s: ... | eta ...`.

    Args:
        total: The last step, if it is known.
        meters: A mapping of names to meters, or meters that have a `name`.
        more: A mapping of further meters, as PyTorch training scripts pass them, or the prefix.
        prefix: Text before the step.
        formats: Formats by name, such as `.3f`, for the value that a meter computes.
        reset_after_display: The names of the meters that each display resets.
        reporter: Gets the new readings of each display, in one `log` call.
        ranks: The ranks that print; None for all. Meters are read and reset on every rank.
        first_step: The step that a resumed run starts from, for the ETA.
        file: By default, standard output.
    """

    def __init__(
        self,
        total: int | None = None,
        meters: Mapping[str, Meter] | Iterable[Any] = (),
        more: Mapping[str, Meter] | str = "",
        prefix: str = "",
        *,
        formats: Mapping[str, str] | None = None,
        reset_after_display: Collection[str] = (),
        reporter: _MetricLogger | None = None,
        ranks: Collection[int] | None = (0,),
        first_step: int = 0,
        file: TextIO | None = None,
        clock: Clock = time.monotonic,
    ) -> None:
        if not isinstance(more, Mapping):
            prefix = more or prefix
            more = {}
        self.prefix = prefix
        self.total = total
        self._reporter = reporter
        self._ranks = ranks
        self._clock = clock
        self._screen = NotebookScreen() if file is None and is_in_notebook() else Screen(file)
        self._entries: dict[str, _MeterEntry] = {}
        self._fields: list[str] = []
        self._first_step = first_step
        self._step = first_step
        self._step_time = clock()  # when the step last changed
        self._eta_origin = (first_step, self._step_time)  # where the speed is measured from
        self._last_draw_time = -math.inf

        formats = formats or {}
        for name, meter in [*_pair_with_names(meters), *more.items()]:
            self.register(name, meter, formats.get(name), name in reset_after_display)
        unknown = {*formats, *reset_after_display} - self._entries.keys()
        if unknown:
            raise KeyError(
                f"no meter is named {min(unknown)!r}; the meters are {list(self._entries)}"
            )

    @staticmethod
    def track(
        items: Iterable[Item],
        prefix: str = "",
        *,
        total: int | None = None,
        leave: bool = True,
        **options: Any,
    ) -> "TrackedLoop[Item]":
        """Wrap a loop in a progress bar, as tqdm does.

        The result is a `ProgressMeter` that yields the items. It shows the count, the rate and
        whatever is passed to `update`, which creates a meter for each new name. `loss=(loss, n)`
        weights the mean, and text is shown as it is. Nested loops get one bar each.

        In a pipe or a file, or with `NO_COLOR`, it prints a line every 10 seconds and at the end.
        A redraw shows arrays one step late, so that it does not wait for the device, unless the
        step took two seconds or more. Only `display` logs to a `reporter`.

        Example:
            progress = ProgressMeter.track(loader, "Training")
            for batch in progress:
                progress.update(loss=train_step(batch))

        Args:
            items: Any iterable.
            prefix: Text before the count.
            total: The number of items. By default, their `len` if they have one.
            leave: False removes the bar when the loop ends.
            options: Any other arguments of `ProgressMeter`, such as `formats` or `file`.
        """
        from mlx_report.loop.progress.tracking import TrackedLoop

        return TrackedLoop(items, prefix, total, leave=leave, **options)

    def register(
        self,
        name: str,
        meter: Meter,
        fmt: str | None = None,
        reset_after_display: bool = False,  # noqa: FBT001, FBT002 - The signature is public.
    ) -> None:
        """Add a meter, which is then available as `progress[name]`."""
        if name in self._entries:
            raise ValueError(f"a meter named {name!r} already exists")
        if fmt is not None:
            apply_format(0, fmt)  # A bad format fails here, and not at the first display.
        self._entries[name] = _MeterEntry(meter, fmt, reset_after_display)

    def __getitem__(self, name: str) -> Any:
        return self._get_entry(name).meter

    def _get_entry(self, name: str) -> _MeterEntry:
        if name not in self._entries:
            raise KeyError(f"no meter is named {name!r}; the meters are {list(self._entries)}")
        return self._entries[name]

    def update(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Update meters by name. A tuple holds a meter's arguments, as in `loss=(loss, n)`."""
        for name, value in {**(values or {}), **named}.items():
            self._get_entry(name).update(value)

    def display(self, step: Any) -> str:
        """Show the meters, log those that were updated, and return the line.

        An empty meter is neither shown nor logged. Those in `reset_after_display` are then reset.
        """
        step = to_step(step)
        readings = self._read_meters()
        if self._reporter is not None and readings:
            self._reporter.log(readings, step)
        self._move_to(step)
        self._screen.record(step, readings)
        line = self._format_line()
        if self._is_printing_rank():
            if self._screen.is_live:
                self._draw()
            else:
                self._screen.print_line(line)
        return line

    def advance(self, step: int) -> None:
        """Move a live bar without reading any meter. It is cheap enough to call at every step."""
        origin_step, _ = self._eta_origin
        if self._step == origin_step == self._first_step == step - 1:
            # The first step includes compilation, so exclude it from the ETA.
            self._eta_origin = (step, self._clock())
        self._move_to(step)
        is_due = self._clock() - self._last_draw_time >= REDRAW_SECONDS
        if is_due and self._screen.is_live and self._is_printing_rank():
            self._draw()

    def print(self, text: str) -> None:
        """Print a permanent line: above the live bar, or else with a timestamp."""
        if self._is_printing_rank():
            self._screen.print_line(escape_unprintable(text))

    def close(self) -> None:
        """Draw the bar one last time, and release the terminal."""
        if self._screen.has_bar:
            self._draw()
        self._screen.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _is_printing_rank(self) -> bool:
        return self._ranks is None or get_rank() in self._ranks

    def _read_meters(self) -> dict[str, Any]:
        """Format each meter for display, reset those that ask for it, and return the new values."""
        readings: dict[str, Any] = {}
        self._fields = []
        for name, entry in self._entries.items():
            if not getattr(entry.meter, "empty", False):
                values = flatten_config({name: entry.meter.compute()}, separator="/")
                if entry.should_log(values):
                    readings.update(values)
                self._fields += entry.format_fields(values)
            if entry.reset_after_display:
                entry.meter.reset()
        return readings

    def _move_to(self, step: int) -> None:
        if step != self._step:
            self._step_time = self._clock()
        if step < self._step:  # A new epoch has restarted the count.
            self._eta_origin = (step, self._step_time)
        self._step = step

    def _format_line(self) -> str:
        parts = filter(None, [*self._fields, self._format_timing()])
        return f"{self._format_head()} {' | '.join(parts)}".rstrip()

    def _format_head(self) -> str:
        """Return the prefix and the step counter, such as `Train[ 12/500]`."""
        prefix = escape_unprintable(self.prefix)
        if self.total is None:
            return f"{prefix}[{self._step}]"
        width = len(str(self.total))
        return f"{prefix}[{self._step:>{width}}/{self.total}]"

    def _format_timing(self) -> str:
        """Return the estimated time left, such as `eta 3m 05s`, or "" if the total is unknown."""
        if self.total is None:
            return ""
        origin_step, origin_time = self._eta_origin
        steps_done = self._step - origin_step
        steps_left = max(self.total - self._step, 0)
        if steps_done:
            # The time since the last step was seen belongs to steps that are not counted yet.
            seconds = (self._step_time - origin_time) / steps_done * steps_left
        elif steps_left:
            seconds = None
        else:
            seconds = 0
        return f"eta {human_readable_time(seconds)}"

    def _draw(self) -> None:
        self._last_draw_time = self._clock()
        self._screen.draw_bars([self._build_bar()])

    def _build_bar(self) -> Bar:
        return Bar(
            head=self._format_head(),
            step=self._step,
            total=self.total,
            tail=self._format_timing(),
            fields=self._fields,
        )


def _pair_with_names(meters: Iterable[Any]) -> list[tuple[str, Meter]]:
    """Return `(name, meter)` pairs from a mapping, or from meters that have a `name`."""
    if isinstance(meters, Mapping):
        return list(meters.items())
    return [(meter.name, meter) for meter in meters]
