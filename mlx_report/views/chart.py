"""Curves, drawn in the terminal."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from rich.console import Console, Group, RenderableType
from rich.text import Text
from uniplot import plot_to_string

from mlx_report.utils.curves import Curve, downsample
from mlx_report.utils.formatting import format_number
from mlx_report.views.terminal import text

COLOURS = ("blue", "yellow", "green", "magenta", "cyan", "red")
_MARKS = "·x+o*#"  # for curves without colour
_CHART_ROWS, _ROWS_PER_LABEL = 13, 4


def draw_chart(
    out: Console, curves: Mapping[str, Curve], top: float | None = None
) -> RenderableType | None:
    """The curves in one frame, cut off at `top`. None if there is nothing finite to draw."""
    drawn = {
        name: downsample(curve, 600)
        for name, curve in curves.items()
        if np.isfinite(curve.values).any()
    }
    if not drawn:
        return None
    coloured = out.color_system is not None and not out.no_color
    # A lone point makes no line, so each is drawn as a line to itself.
    steps = [np.repeat(curve.steps, 2).astype(float) for curve in drawn.values()]
    values = [np.repeat(curve.values, 2) for curve in drawn.values()]
    values = [np.where(np.isfinite(each), each.clip(-1e300, 1e300), math.nan) for each in values]
    colours = [COLOURS[index % len(COLOURS)] for index in range(len(drawn))]
    marks = [_MARKS[index % len(_MARKS)] for index in range(len(drawn))]
    # Sparse curves lie on top of dense ones, and among equals the first does.
    layers = sorted(range(len(drawn)), key=lambda index: (-len(steps[index]), -index))
    levels = _levels(np.concatenate(values), top)
    half_a_row, labels = (levels[0] - levels[1]) / 2, _labels(levels[::_ROWS_PER_LABEL])
    # uniplot works out every point of a line, even of one that ends far outside the frame.
    ceiling = levels[0] + 10 * (levels[0] - levels[-1])
    picture = plot_to_string(
        [values[index].clip(max=ceiling) for index in layers],
        [steps[index] for index in layers],
        lines=True,
        width=max(10, min(out.width, 100) - 3 - max(11, *map(len, labels))),
        height=_CHART_ROWS,
        color=[colours[index] for index in layers] if coloured else False,
        character_set="braille" if coloured else "ascii",
        force_ascii_characters=[marks[index] for index in layers],
        x_gridlines=[],
        y_gridlines=[],
        y_min=levels[-1] - half_a_row,
        y_max=levels[0] + half_a_row,
        y_labels=False,  # uniplot rounds its own until they just differ, so that 0.5 reads as 0.
    ).splitlines()
    for index, label in enumerate(labels):
        picture[1 + index * _ROWS_PER_LABEL] += f" {label}"
    legend = Text("  ").join(
        Text.assemble(("━━" if coloured else mark * 2, colour), " ", text(name))
        for name, colour, mark in zip(drawn, colours, marks, strict=True)
    )
    return Group(Text.from_ansi("\n".join(picture), no_wrap=True, overflow="crop"), legend)


def _levels(values: NDArray[np.float64], top: float | None) -> list[float]:
    """The value at the middle of each row, from the top. A flat curve lies in the lowest."""
    low, high = float(np.nanmin(values)), float(np.nanmax(values)) if top is None else top
    if high <= low or math.isclose(high, low, abs_tol=1e-300):
        high = low + max(abs(low), 1.0)
    return [float(level) for level in np.linspace(high, low, _CHART_ROWS)]


def _labels(levels: list[float]) -> list[str]:
    """With more digits where the levels lie close together."""
    gap = levels[0] - levels[1]
    levels = [0.0 if abs(level) < gap * 1e-9 else level for level in levels]  # rounding's noise
    digits = 2 + math.ceil(math.log10(max(map(abs, levels)) / gap))
    return [format_number(level) if digits <= 4 else f"{level:.{digits}g}" for level in levels]
