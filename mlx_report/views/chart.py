"""Line charts for the terminal."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from rich.console import Console, Group, RenderableType
from rich.text import Text
from uniplot import plot_to_string

from mlx_report.utils.curves import Curve, downsample
from mlx_report.utils.formatting import format_number
from mlx_report.views.terminal import escape_text

COLORS = ("blue", "yellow", "green", "magenta", "cyan", "red")
_MARKERS = "·x+o*#"  # These tell curves apart on a terminal without color.
_CHART_ROWS = 13
_ROWS_PER_LABEL = 4
_MAX_POINTS = 600


def draw_chart(
    console: Console, curves: Mapping[str, Curve], y_max: float | None = None
) -> RenderableType | None:
    """Draw the curves in one frame, with a legend below it.

    Args:
        console: The console that will print the chart. It sets the width and the use of color.
        curves: The curves, by their names in the legend.
        y_max: The value at the top of the chart. By default, the highest value.

    Returns:
        The chart, or None if no curve has a finite value.
    """
    curves = {
        name: downsample(curve, _MAX_POINTS)
        for name, curve in curves.items()
        if np.isfinite(curve.values).any()
    }
    if not curves:
        return None
    has_color = console.color_system is not None and not console.no_color
    # A single point makes no line, so every point is repeated.
    steps = [np.repeat(curve.steps, 2).astype(float) for curve in curves.values()]
    values = [_make_plottable(np.repeat(curve.values, 2)) for curve in curves.values()]
    colors = [COLORS[index % len(COLORS)] for index in range(len(curves))]
    markers = [_MARKERS[index % len(_MARKERS)] for index in range(len(curves))]
    # Sparse curves are drawn on top of dense ones. Among equals, the first is on top.
    draw_order = sorted(range(len(curves)), key=lambda index: (-len(steps[index]), -index))
    row_values = _compute_row_values(np.concatenate(values), y_max)
    half_row = (row_values[0] - row_values[1]) / 2
    labels = _format_axis_labels(row_values[::_ROWS_PER_LABEL])
    # uniplot computes every point of a line, even if it ends far outside the frame.
    ceiling = row_values[0] + 10 * (row_values[0] - row_values[-1])
    lines = plot_to_string(
        [values[index].clip(max=ceiling) for index in draw_order],
        [steps[index] for index in draw_order],
        lines=True,
        width=max(10, min(console.width, 100) - 3 - max(11, *map(len, labels))),
        height=_CHART_ROWS,
        color=[colors[index] for index in draw_order] if has_color else False,
        character_set="braille" if has_color else "ascii",
        force_ascii_characters=[markers[index] for index in draw_order],
        x_gridlines=[],
        y_gridlines=[],
        y_min=row_values[-1] - half_row,
        y_max=row_values[0] + half_row,
        y_labels=False,  # uniplot rounds its labels until they barely differ, so 0.5 reads as 0.
    ).splitlines()
    for index, label in enumerate(labels):
        lines[1 + index * _ROWS_PER_LABEL] += f" {label}"
    legend = Text("  ").join(
        Text.assemble(("━━" if has_color else marker * 2, color), " ", escape_text(name))
        for name, color, marker in zip(curves, colors, markers, strict=True)
    )
    return Group(Text.from_ansi("\n".join(lines), no_wrap=True, overflow="crop"), legend)


def _make_plottable(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Replace infinities with NaN, and clip huge values so that their range cannot overflow."""
    return np.where(np.isfinite(values), values.clip(-1e300, 1e300), math.nan)


def _compute_row_values(values: NDArray[np.float64], y_max: float | None) -> list[float]:
    """Return the value at the middle of each row, top first. A flat curve gets the lowest row."""
    low = float(np.nanmin(values))
    high = float(np.nanmax(values)) if y_max is None else y_max
    if high <= low or math.isclose(high, low, abs_tol=1e-300):
        high = low + max(abs(low), 1.0)
    return [float(value) for value in np.linspace(high, low, _CHART_ROWS)]


def _format_axis_labels(ticks: list[float]) -> list[str]:
    """Format the y-axis ticks, with more digits if they are close together."""
    gap = ticks[0] - ticks[1]
    ticks = [0.0 if abs(tick) < gap * 1e-9 else tick for tick in ticks]  # Drop rounding error.
    digits = 2 + math.ceil(math.log10(max(map(abs, ticks)) / gap))
    if digits <= 4:
        return [format_number(tick) for tick in ticks]
    return [f"{tick:.{digits}g}" for tick in ticks]
