"""Draw loss curves as a PNG image, for places where JavaScript does not run."""

import io
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mlx_report.utils.curves import Curve, downsample
from mlx_report.utils.formatting import format_number
from mlx_report.utils.metrics import infer_mode

# The size of the image and the edges of the plot area, in pixels.
_WIDTH = 1280
_HEIGHT = 560
_LEFT = 110
_TOP = 70
_RIGHT = 1220
_BOTTOM = 490

_CURVE_COLORS = ("#2563eb", "#e0720b", "#15803d")
_TEXT_COLOR = "#5d6775"
_GRID_COLOR = "#e2e5ea"
_MAX_POINTS = 1500


def render_loss_chart(
    curves: Mapping[str, Curve], mark: tuple[str, int] | None = None
) -> bytes | None:
    """Draw a line chart, and return it as PNG bytes, or None if no point is finite.

    Args:
        curves: Up to three curves, by name.
        mark: The label and the step of a vertical line.
    """
    visible = {}
    for name, curve in curves.items():
        finite = curve.finite()
        if len(finite.steps):
            visible[name] = downsample(finite, _MAX_POINTS)
    if not visible:
        return None
    chart = _Chart(visible)
    chart.draw_axes()
    if mark is not None:
        chart.draw_marker(*mark)
    chart.draw_curves()
    return chart.to_png()


class _Chart:
    """An image with axes that fit some curves, which must be finite and not empty."""

    def __init__(self, curves: Mapping[str, Curve]) -> None:
        self._curves = curves
        self._last_step = max(1, *(int(curve.steps[-1]) for curve in curves.values()))
        self._low, self._high = _compute_value_range(curves)
        self._image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
        self._draw = ImageDraw.Draw(self._image)
        self._font = ImageFont.load_default(22)

    def draw_axes(self) -> None:
        """Draw the horizontal grid lines, and the labels of both axes."""
        for value in _compute_ticks(self._low, self._high):
            left, y = self._to_pixel(0, value)
            self._draw.line([(left, y), self._to_pixel(self._last_step, value)], _GRID_COLOR, 2)
            self._draw_label(_LEFT - 14, y, format_number(value), anchor="rm")
        for step in {round(tick) for tick in _compute_ticks(0, self._last_step)}:
            x, _ = self._to_pixel(step, self._low)
            self._draw_label(x, _BOTTOM + 14, f"{step:,}", anchor="mt")
        self._draw_label((_LEFT + _RIGHT) / 2, _HEIGHT - 6, "step", anchor="md")

    def draw_marker(self, label: str, step: int) -> None:
        """Draw a vertical line at a step, with a label above it."""
        x, bottom = self._to_pixel(step, self._low)
        self._draw.line([(x, bottom), self._to_pixel(step, self._high)], _TEXT_COLOR, 2)
        self._draw_label(x, _TOP - 6, label, anchor="md")

    def draw_curves(self) -> None:
        """Draw each curve, with a dot at its end and its name in the legend."""
        for index, (name, curve) in enumerate(self._curves.items()):
            color = _CURVE_COLORS[index]
            points = list(map(self._to_pixel, curve.steps.tolist(), curve.values.tolist()))
            self._draw.line(points, color, width=4, joint="curve")
            self._draw.circle(points[-1], radius=5, fill=color)
            self._draw.text((_LEFT + 260 * index, 8), name, fill=color, font=self._font)

    def to_png(self) -> bytes:
        """Encode the image as PNG."""
        buffer = io.BytesIO()
        self._image.save(buffer, "PNG")
        return buffer.getvalue()

    def _draw_label(self, x: float, y: float, text: str, *, anchor: str) -> None:
        self._draw.text((x, y), text, fill=_TEXT_COLOR, font=self._font, anchor=anchor)

    def _to_pixel(self, step: float, value: float) -> tuple[float, float]:
        """Return the position of a point. A value above the range is drawn just above the plot."""
        span = (self._high - self._low) or 1
        height = min(max((value - self._low) / span, 0), 1.05)
        x = _LEFT + step / self._last_step * (_RIGHT - _LEFT)
        y = _BOTTOM - height * (_BOTTOM - _TOP)
        return x, y


def _compute_value_range(curves: Mapping[str, Curve]) -> tuple[float, float]:
    """Return the lowest and the highest value of the vertical axis."""
    values = np.concatenate([curve.values for curve in curves.values()])
    low = max(min(float(values.min()), 0), -1e15)
    high = min(float(values.max()), 1e15)
    initial = max(float(curve.values[0]) for curve in curves.values())
    if high > 5 * initial > 0 and all(infer_mode(name) == "min" for name in curves):
        high = 2 * initial  # Let a diverging loss leave the chart, and not flatten the rest.
    return low, high


def _compute_ticks(low: float, high: float) -> list[float]:
    """Return about five round numbers in a range, for an axis."""
    min_spacing = (high - low) / 6 or 1
    power = 10 ** np.floor(np.log10(min_spacing))
    spacing = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_spacing)
    multiples = np.arange(np.ceil(low / spacing), high // spacing + 1)
    return [float(multiple * spacing) for multiple in multiples]
