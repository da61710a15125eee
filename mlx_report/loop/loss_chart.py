"""The losses as a PNG, for places that run no script."""

import io
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mlx_report.utils.curves import Curve, downsample
from mlx_report.utils.formatting import format_number
from mlx_report.utils.metrics import infer_mode

_SIZE = (1280, 560)
_LEFT, _TOP, _RIGHT, _BOTTOM = 110, 70, 1220, 490
_COLOURS = ("#2563eb", "#e0720b", "#15803d")
_INK, _RULE = "#5d6775", "#e2e5ea"


def render_loss_chart(
    curves: Mapping[str, Curve], mark: tuple[str, int] | None = None
) -> bytes | None:
    """Of up to three curves, and a `mark`'s word at its step. None if no point is finite."""
    drawn = {
        name: downsample(c.finite(), 1500) for name, c in curves.items() if len(c.finite().steps)
    }
    if not drawn:
        return None
    last = max(max(int(curve.steps[-1]) for curve in drawn.values()), 1)
    values = np.concatenate([curve.values for curve in drawn.values()])
    low, high = max(min(float(values.min()), 0), -1e15), min(float(values.max()), 1e15)
    start = max(float(curve.values[0]) for curve in drawn.values())
    if high > 5 * start > 0 and all(infer_mode(name) == "min" for name in drawn):
        high = 2 * start  # A blow-up runs off the top, and does not flatten the rest.
    picture = Image.new("RGB", _SIZE, "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(22)

    def place(step: float, value: float) -> tuple[float, float]:
        height = min(max((value - low) / ((high - low) or 1), 0), 1.05)
        return _LEFT + step / last * (_RIGHT - _LEFT), _BOTTOM - height * (_BOTTOM - _TOP)

    for value in _round_numbers(low, high):
        pen.line([place(0, value), place(last, value)], _RULE, 2)
        pen.text((_LEFT - 14, place(0, value)[1]), format_number(value), _INK, font, "rm")
    for step in {round(each) for each in _round_numbers(0, last)}:
        pen.text((place(step, low)[0], _BOTTOM + 14), f"{step:,}", _INK, font, "mt")
    pen.text(((_LEFT + _RIGHT) / 2, _SIZE[1] - 6), "step", _INK, font, "md")
    if mark is not None:
        word, step = mark
        pen.line([place(step, low), place(step, high)], _INK, 2)
        pen.text((place(step, low)[0], _TOP - 6), word, _INK, font, "md")
    for index, (name, curve) in enumerate(drawn.items()):
        points = list(map(place, curve.steps.tolist(), curve.values.tolist()))
        pen.line(points, _COLOURS[index], 4, "curve")
        pen.circle(points[-1], 5, _COLOURS[index])
        pen.text((_LEFT + 260 * index, 8), name, _COLOURS[index], font)
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _round_numbers(low: float, high: float) -> list[float]:
    """About five, for an axis."""
    rough = (high - low) / 6 or 1
    power = 10 ** np.floor(np.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [float(each * gap) for each in np.arange(np.ceil(low / gap), high // gap + 1)]
