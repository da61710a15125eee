"""`ProgressMeter`: named meters, shown to a person and passed to a reporter."""

import math
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self, TextIO

from mlx_report.loop.meters import Clock, Meter, NamedMeter, formatted, latest_of, updates_of
from mlx_report.loop.screens import NotebookScreen, Screen, is_in_notebook
from mlx_report.utils.arrays import to_number, to_step
from mlx_report.utils.config import flatten_config
from mlx_report.utils.formatting import escape_unprintable, format_number, human_readable_time
from mlx_report.utils.messages import warn
from mlx_report.utils.ranks import get_rank

_REDRAW_SECONDS = 0.2


class _Logs(Protocol):
    """All that is needed of a `Reporter`, which lies in a higher layer."""

    def log(self, values: Mapping[str, Any], step: int) -> None: ...


@dataclass
class _Shown:
    """A meter, and how it is displayed."""

    meter: Meter
    fmt: str | None
    reset_after_display: bool
    reported: tuple[int | None, str] | None = None
    is_finite: bool = True
    has_warned: bool = False

    def has_news(self, values: dict[str, Any]) -> bool:
        """A validation that merely stands would count as one more with no improvement."""
        before, self.reported = self.reported, (updates_of(self.meter), repr(values))
        if self.reset_after_display:
            return True
        return before != self.reported and not self._repeats_an_old_nan(values)

    def _repeats_an_old_nan(self, values: dict[str, Any]) -> bool:
        """A mean stays NaN after one bad value. Reporting it again would look like divergence."""
        was_finite = self.is_finite
        self.is_finite = all(math.isfinite(v) for v in values.values() if isinstance(v, float))
        if was_finite or self.is_finite or not math.isfinite(latest_of(self.meter)):
            return False
        if not self.has_warned:
            self.has_warned = True
            warn(
                f"the mean of {next(iter(values))!r} holds an earlier value that was not finite, "
                "so it is not reported until that is gone. reset_after_display clears it"
            )
        return True


class ProgressMeter:
    """Shows `prefix[ 12/500] loss: ... | tok/s: ... | eta ...`.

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
        reporter: _Logs | None = None,
        ranks: Collection[int] | None = (0,),
        first_step: int = 0,
        file: TextIO | None = None,
        clock: Clock = time.monotonic,
    ) -> None:
        more, self.prefix = (more, prefix) if isinstance(more, Mapping) else ({}, more or prefix)
        self.total = total
        self._reporter, self._ranks, self._clock = reporter, ranks, clock
        self._screen = NotebookScreen() if file is None and is_in_notebook() else Screen(file)
        self._shown: dict[str, _Shown] = {}
        self._fields: list[str] = []
        self._origin = (first_step, clock())
        self._step = self._first_step = first_step
        self._drawn_at = -math.inf
        formats = formats or {}
        given: Any = meters
        named = given.items() if isinstance(meters, Mapping) else [(m.name, m) for m in given]
        for name, meter in [*named, *more.items()]:
            self.register(name, meter, formats.get(name), name in reset_after_display)
        if unknown := {*formats, *reset_after_display} - self._shown.keys():
            raise KeyError(f"no meter is named {min(unknown)!r}; there are {list(self._shown)}")

    def register(
        self, name: str, meter: Meter, fmt: str | None = None, reset_after_display: bool = False
    ) -> None:
        """Add a meter, which `progress[name]` gives back."""
        if name in self._shown:
            raise ValueError(f"there already is a meter named {name!r}")
        if fmt is not None:
            formatted(0, fmt)
        self._shown[name] = _Shown(meter, fmt, reset_after_display)

    def __getitem__(self, name: str) -> Any:
        if name not in self._shown:
            raise KeyError(f"no meter is named {name!r}; there are {list(self._shown)}")
        return self._shown[name].meter

    def update(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Feed meters by name. A tuple is a meter's arguments, as in `loss=(loss, n)`."""
        for name, value in {**(values or {}), **named}.items():
            self[name].update(*(value if type(value) is tuple else (value,)))
            self._shown[name].reported = None

    def display(self, step: Any) -> str:
        """Read the meters; show, report and reset them; and return the line."""
        step = to_step(step)
        readings: dict[str, Any] = {}
        self._fields = []
        for name, shown in self._shown.items():
            if not getattr(shown.meter, "empty", False):  # What was not measured is absent.
                values = flatten_config({name: shown.meter.compute()}, separator="/")
                if shown.has_news(values):
                    readings.update(values)
                self._fields += [
                    escape_unprintable(f"{key}: {_text(shown, value)}")
                    for key, value in values.items()
                ]
            if shown.reset_after_display:
                shown.meter.reset()
        if self._reporter is not None and readings:
            self._reporter.log(readings, step)
        self._move_to(step)
        self._screen.note(step, readings)
        line = f"{self._head()} {' | '.join([*self._fields, *self._eta()])}".rstrip()
        if self._prints() and self._screen.is_live:
            self._draw()
        elif self._prints():
            self._screen.line(line)
        return line

    def advance(self, step: int) -> None:
        """Move a live bar without reading any meter. Cheap enough for every step."""
        if self._step == self._origin[0] == self._first_step == step - 1:
            self._origin = (step, self._clock())  # The first step compiles, and predicts nothing.
        self._move_to(step)
        due = self._clock() - self._drawn_at >= _REDRAW_SECONDS
        if due and self._screen.is_live and self._prints():
            self._draw()

    def print(self, text: str) -> None:
        """Write a line that stays: above the bar, or with a timestamp."""
        if self._prints():
            self._screen.line(escape_unprintable(text))

    def close(self) -> None:
        """Leave the bar as it stands, and give the terminal back."""
        if self._screen.has_bar:
            self._draw()
        self._screen.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prints(self) -> bool:
        return self._ranks is None or get_rank() in self._ranks

    def _move_to(self, step: int) -> None:
        if step < self._step:  # The next epoch has begun counting again.
            self._origin = (step, self._clock())
        self._step = step

    def _head(self) -> str:
        if self.total is None:
            return f"{escape_unprintable(self.prefix)}[{self._step}]"
        return (
            f"{escape_unprintable(self.prefix)}[{self._step:>{len(str(self.total))}}/{self.total}]"
        )

    def _eta(self) -> list[str]:
        if self.total is None:
            return []
        first, began = self._origin
        done, left = self._step - first, max(self.total - self._step, 0)
        seconds = (self._clock() - began) / done * left if done else None if left else 0
        return [f"eta {human_readable_time(seconds)}"]

    def _draw(self) -> None:
        self._drawn_at = self._clock()
        self._screen.bar(self._head(), self._step, self.total, "".join(self._eta()), self._fields)


def _text(shown: _Shown, value: Any) -> str:
    if shown.fmt is None and isinstance(shown.meter, NamedMeter):
        return str(shown.meter).removeprefix(f"{shown.meter.name}: ")
    try:
        plain = to_number(value)
    except (TypeError, ValueError):
        return str(value)
    return format_number(plain) if shown.fmt is None else formatted(plain, shown.fmt)
