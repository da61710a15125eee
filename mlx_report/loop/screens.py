"""Progress in a notebook: a bar and a chart of the losses, which are updated in place.

Where progress goes: a live bar on a terminal, and plain lines everywhere else.
"""

import atexit
import contextlib
import html
import os
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TextIO

import numpy as np

from mlx_report.utils.metrics import infer_mode

_CHART_SECONDS = 2.0
_MOST_POINTS = 20_000


if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live


class Screen:
    """A file or standard output, with a live bar if that is a terminal."""

    _owner: ClassVar["Screen | None"] = None  # A terminal has room for one live display.

    def __init__(self, file: TextIO | None) -> None:
        self._file = file
        self._live: Live | None = None

    @property
    def _stream(self) -> TextIO:
        # While a bar is live, rich stands in for standard output.
        return self._file or getattr(sys.stdout, "rich_proxied_file", sys.stdout)

    @property
    def is_live(self) -> bool:
        plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        try:
            return not plain and "ipykernel" not in sys.modules and self._stream.isatty()
        except (AttributeError, ValueError):
            return False

    @property
    def has_bar(self) -> bool:
        return self._live is not None

    def note(self, step: int, readings: Mapping[str, Any]) -> None:
        """For a screen that can chart them."""

    def line(self, text: str) -> None:
        """A line that stays."""
        if not self.is_live:
            text = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}"
        # Training outlives a closed terminal or pipe.
        with contextlib.suppress(OSError, ValueError):
            if self._live is not None:
                self._live.console.out(text, highlight=False)
            else:
                print(text, file=self._file, flush=True)

    def bar(self, head: str, step: int, total: int | None, tail: str, fields: list[str]) -> None:
        """Draw the bar between `head` and `tail`, with the fields below it."""
        with contextlib.suppress(OSError, ValueError):
            live = self._live or self._take_terminal()
            live.update(_frame(head, step, total, tail, fields, live.console.width), refresh=True)

    def close(self) -> None:
        live, self._live = self._live, None
        if live is not None:
            atexit.unregister(self.close)
            Screen._owner = None
            with contextlib.suppress(OSError, ValueError):
                live.stop()

    def _take_terminal(self) -> "Live":
        from rich.console import Console
        from rich.live import Live

        if Screen._owner is not None:
            Screen._owner.close()
        Screen._owner = self
        # No refresh thread: it would take turns with the training thread for the GIL.
        self._live = Live(
            console=Console(file=self._stream),
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),
            redirect_stderr=sys.stderr.isatty(),
        )
        self._live.start()
        self._live.console.show_cursor()  # A killed process could not bring it back.
        atexit.register(self.close)
        return self._live


def _frame(
    head: str, step: int, total: int | None, tail: str, fields: list[str], width: int
) -> "RenderableType":
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    top = Table.grid(padding=(0, 1))
    bar = ProgressBar(total, step, width=max(5, min(50, width - len(head) - 18)))
    top.add_row(Text(head, "bold"), bar, Text(tail))
    lines: list[str] = []
    for field in fields:  # Break between fields, never inside one.
        if lines and len(lines[-1]) + len(field) + 3 <= width:
            lines[-1] += f" | {field}"
        else:
            lines.append(field)
    return Group(top, *map(Text, lines))


def is_in_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


class NotebookScreen(Screen):
    """Draws into a cell's output, in place of a terminal."""

    def __init__(self) -> None:
        super().__init__(None)
        self._outputs: dict[str, Any] = {}
        self._points: dict[str, dict[int, float]] = defaultdict(dict)
        self._charted_at = 0.0

    @property
    def is_live(self) -> bool:
        return True

    @property
    def has_bar(self) -> bool:
        return bool(self._outputs)

    def note(self, step: int, readings: Mapping[str, Any]) -> None:
        """The first two losses are charted. The launcher's bar calls one of them `val`."""
        for name, value in readings.items():
            is_loss = infer_mode(name) == "min" or name == "val"
            if (
                is_loss
                and isinstance(value, float)
                and (name in self._points or len(self._points) < 2)
            ):
                points = self._points[name]
                points[step] = value
                if len(points) > _MOST_POINTS:
                    self._points[name] = dict(list(points.items())[::2])

    def bar(self, head: str, step: int, total: int | None, tail: str, fields: list[str]) -> None:
        extent = f' value="{step}" max="{total}"' if total else ""
        words = map(html.escape, (head, tail, " | ".join(fields)))
        self._show("bar", "{} <progress{extent}></progress> {}<br>{}".format(*words, extent=extent))
        if time.monotonic() > self._charted_at + _CHART_SECONDS:
            self._chart()

    def close(self) -> None:
        self._chart()
        self._outputs = {}

    def _chart(self) -> None:
        from mlx_report.loop.loss_chart import render_loss_chart
        from mlx_report.utils.curves import Curve
        from mlx_report.utils.formatting import to_data_url

        curves = {
            name: Curve(np.array(list(points)), *[np.array(list(points.values()))] * 2)
            for name, points in self._points.items()
        }
        if self._outputs and (picture := render_loss_chart(curves)):
            self._charted_at = time.monotonic()
            source = to_data_url(picture, "image/png")
            self._show("chart", f'<img src="{source}" alt="The losses" width="640">')

    def _show(self, part: str, markup: str) -> None:
        from IPython.display import display

        with contextlib.suppress(Exception):  # Training outlives its audience.
            if part in self._outputs:
                self._outputs[part].update({"text/html": markup}, raw=True)
            else:
                self._outputs[part] = display({"text/html": markup}, raw=True, display_id=True)
