"""Progress in a notebook: a bar and a chart of the losses, which are updated in place."""

import contextlib
import html
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from mlx_report.core.objective import usual_mode
from mlx_report.loop.screen import Screen

_CHART_SECONDS = 2.0
_MOST_POINTS = 20_000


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
            is_loss = usual_mode(name) == "min" or name == "val"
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
        from mlx_report.loop.loss_picture import loss_picture
        from mlx_report.media.base import data_url
        from mlx_report.store.history import Curve

        curves = {
            name: Curve(np.array(list(points)), *[np.array(list(points.values()))] * 2)
            for name, points in self._points.items()
        }
        if self._outputs and (picture := loss_picture(curves)):
            self._charted_at = time.monotonic()
            source = data_url(picture, "image/png")
            self._show("chart", f'<img src="{source}" alt="The losses" width="640">')

    def _show(self, part: str, markup: str) -> None:
        from IPython.display import display

        with contextlib.suppress(Exception):  # Training outlives its audience.
            if part in self._outputs:
                self._outputs[part].update({"text/html": markup}, raw=True)
            else:
                self._outputs[part] = display({"text/html": markup}, raw=True, display_id=True)
