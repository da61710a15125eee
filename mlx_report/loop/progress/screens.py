"""Show progress as a live bar in a terminal or a notebook, and as plain lines elsewhere."""

import atexit
import contextlib
import html
import os
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TextIO

import numpy as np

from mlx_report.utils.metrics import infer_mode

_CHART_INTERVAL_SECONDS = 2.0
_MAX_CHART_POINTS = 20_000


if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live


@dataclass(frozen=True, kw_only=True)
class Bar:
    """A bar between `head` and `tail`, with the fields below it."""

    head: str
    step: int
    total: int | None
    tail: str
    fields: list[str]


class Screen:
    """Writes progress to a file or standard output, with a live bar if that is a terminal."""

    # A terminal can show only one live display at a time.
    _terminal_owner: ClassVar["Screen | None"] = None

    def __init__(self, file: TextIO | None) -> None:
        self._file = file
        self._live: Live | None = None

    @property
    def _stream(self) -> TextIO:
        # While a bar is live, rich replaces standard output with a proxy.
        return self._file or getattr(sys.stdout, "rich_proxied_file", sys.stdout)

    @property
    def is_live(self) -> bool:
        """Whether the output can show a bar that is updated in place."""
        if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
            return False
        try:
            return "ipykernel" not in sys.modules and self._stream.isatty()
        except (AttributeError, ValueError):
            return False

    @property
    def has_bar(self) -> bool:
        """Whether a bar is being shown."""
        return self._live is not None

    def record(self, step: int, readings: Mapping[str, Any]) -> None:
        """Keep a step's readings for a chart. Only a notebook has one, so this does nothing."""

    def print_line(self, text: str) -> None:
        """Print a permanent line: above the live bar, or else with a timestamp."""
        if not self.is_live:
            text = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}"
        # Training must continue if the terminal or pipe is closed.
        with contextlib.suppress(OSError, ValueError):
            if self._live is not None:
                self._live.console.out(text, highlight=False)
            else:
                print(text, file=self._file, flush=True)

    def draw_bars(self, bars: list[Bar]) -> None:
        """Draw the bars one below another, in place of the last ones."""
        from rich.console import Group

        with contextlib.suppress(OSError, ValueError):
            live = self._live or self._start_live_display()
            rendered = [_render_bar(bar, live.console.width) for bar in bars]
            live.update(Group(*rendered), refresh=True)

    def close(self) -> None:
        """Stop updating the bar, and release the terminal."""
        live = self._live
        self._live = None
        if live is not None:
            atexit.unregister(self.close)
            Screen._terminal_owner = None
            with contextlib.suppress(OSError, ValueError):
                live.stop()

    def _start_live_display(self) -> "Live":
        """Take over the terminal, closing any other screen's bar first."""
        from rich.console import Console
        from rich.live import Live

        if Screen._terminal_owner is not None:
            Screen._terminal_owner.close()
        Screen._terminal_owner = self
        # No refresh thread: it would compete with the training thread for the GIL.
        self._live = Live(
            console=Console(file=self._stream),
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),
            redirect_stderr=sys.stderr.isatty(),
        )
        self._live.start()
        self._live.console.show_cursor()  # A killed process could not restore a hidden cursor.
        atexit.register(self.close)
        return self._live


def _render_bar(bar: Bar, width: int) -> "RenderableType":
    """Lay out the bar, and below it the fields, wrapped to `width` columns."""
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    header = Table.grid(padding=(0, 1))
    room = width - len(bar.head) - max(18, len(bar.tail) + 2)
    line = ProgressBar(bar.total, bar.step, width=max(5, min(50, room)))
    header.add_row(Text(bar.head, "bold"), line, Text(bar.tail))
    lines: list[str] = []
    for field in bar.fields:  # Break between fields, never inside one.
        if lines and len(lines[-1]) + len(field) + 3 <= width:
            lines[-1] += f" | {field}"
        else:
            lines.append(field)
    return Group(header, *map(Text, lines))


def _render_html_bar(bar: Bar) -> str:
    attributes = f' value="{bar.step}" max="{bar.total}"' if bar.total else ""
    header = f"{html.escape(bar.head)} <progress{attributes}></progress> {html.escape(bar.tail)}"
    return f"{header}<br>{html.escape(' | '.join(bar.fields))}"


def is_in_notebook() -> bool:
    """Return whether the program runs in a Jupyter kernel."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython is not None and hasattr(get_ipython(), "kernel")


class NotebookScreen(Screen):
    """Shows a bar and a chart of the losses in a notebook cell, and updates them in place."""

    def __init__(self) -> None:
        super().__init__(None)
        self._outputs: dict[str, Any] = {}
        self._points: dict[str, dict[int, float]] = defaultdict(dict)
        self._last_chart_time = 0.0

    @property
    def is_live(self) -> bool:
        return True

    @property
    def has_bar(self) -> bool:
        return bool(self._outputs)

    def record(self, step: int, readings: Mapping[str, Any]) -> None:
        """Keep the values of the first two losses for the chart."""
        for name, value in readings.items():
            # The launcher's bar calls the validation loss `val`.
            is_loss = infer_mode(name) == "min" or name == "val"
            has_room = name in self._points or len(self._points) < 2
            if not (is_loss and has_room and isinstance(value, float)):
                continue
            points = self._points[name]
            points[step] = value
            if len(points) > _MAX_CHART_POINTS:
                self._points[name] = dict(list(points.items())[::2])

    def draw_bars(self, bars: list[Bar]) -> None:
        """Draw the bars as HTML, and redraw the chart if that is due."""
        self._show_html("bar", "<br>".join(map(_render_html_bar, bars)))
        if time.monotonic() > self._last_chart_time + _CHART_INTERVAL_SECONDS:
            self._draw_chart()

    def close(self) -> None:
        """Draw the final chart, and stop updating the cell's outputs."""
        self._draw_chart()
        self._outputs = {}

    def _draw_chart(self) -> None:
        from mlx_report.loop.progress.loss_chart import render_loss_chart
        from mlx_report.utils.curves import Curve
        from mlx_report.utils.formatting import to_data_url

        if not self._outputs:
            return
        curves = {}
        for name, points in self._points.items():
            values = np.array(list(points.values()))
            # The chart does not use `seconds`, so any array of the right length will do.
            curves[name] = Curve(steps=np.array(list(points)), values=values, seconds=values)
        image = render_loss_chart(curves)
        if image:
            self._last_chart_time = time.monotonic()
            source = to_data_url(image, "image/png")
            self._show_html("chart", f'<img src="{source}" alt="The losses" width="640">')

    def _show_html(self, part: str, markup: str) -> None:
        """Create or update the cell output that is named `part`."""
        from IPython.display import display

        with contextlib.suppress(Exception):  # Training must continue if the notebook is gone.
            if part in self._outputs:
                self._outputs[part].update({"text/html": markup}, raw=True)
            else:
                self._outputs[part] = display({"text/html": markup}, raw=True, display_id=True)
