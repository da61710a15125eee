"""The messages between `check --fit` and its probe process, and the extrapolation of costs.

A batch's width is its padded sequence length, in tokens.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np


@dataclass
class CostCurve:
    """A cost, such as memory or time, as a function of batch width.

    Attributes:
        floor: A lower bound on the cost of a batch of width 0.
        points: The measured pairs of width and cost, in order of width.
    """

    floor: float = 0.0
    points: list[tuple[int, float]] = field(default_factory=list)

    @property
    def max_width(self) -> int:
        """The greatest width measured so far, or 0."""
        return self.points[-1][0] if self.points else 0

    def estimate(self, width: int) -> float:
        """Interpolate the cost at a width, or extrapolate it with a parabola, as attention grows.

        A memory peak varies by a percent or two between trials, which a far extrapolation would
        mistake for a steep curve. So this uses the flattest parabola through the last point and
        any two of the three before it.
        """
        points = self.points
        if len(points) <= 1:
            points = [(0, self.floor), *points]
        *earlier, last = points[-4:]
        last_width, last_cost = last
        if width <= last_width:
            widths, costs = zip(*points, strict=True)
            return float(np.interp(width, widths, costs))
        linear = _extrapolate([earlier[-1], last], width) if earlier else 0
        quadratics = [
            _extrapolate([*pair, last], width) for pair in itertools.combinations(earlier, 2)
        ]
        return max(last_cost, linear, min(quadratics, default=0))

    def upper_bound(self, width: int) -> float:
        """Return the cost at a width if all the latest growth were quadratic in the width."""
        previous, last = [(0, self.floor), *self.points][-2:]
        previous_width, previous_cost = previous
        last_width, last_cost = last
        growth = max(last_cost - previous_cost, 0)
        return last_cost + growth * (width**2 - last_width**2) / (last_width**2 - previous_width**2)


def _extrapolate(points: list[tuple[int, float]], width: int) -> float:
    """Evaluate the polynomial through all the points at `width`."""
    widths, costs = zip(*points, strict=True)
    return float(np.polyval(np.polyfit(widths, costs, len(points) - 1), width))


class ProbeRequest(msgspec.Struct):
    """The training settings for the probe process to measure, and its memory limit in bytes."""

    settings: dict[str, Any]
    limit: float


class CostEstimate(msgspec.Struct, kw_only=True):
    """The memory, in bytes, and the time that a fine-tune needs with one set of settings.

    Attributes:
        peak: MLX's peak memory.
        with_cache: The peak, including the freed buffers that MLX caches within a step.
        resident: The memory of the weights, their gradients and the optimizer state.
        is_lower_bound: `resident` alone exceeds the limit, so no step was taken.
        widest: The width of the run's widest batch.
        measured_to: The widest batch that was tried. Beyond it, the figures are extrapolated.
        seconds: The duration of the whole run, including its validations.
        longest_rows: The line numbers and token counts of the longest rows, longest first.
        rows: How many training rows will be drawn. `longest_rows` are among those.
        error: The message for the user, if mlx-lm cannot train.
    """

    peak: float = 0
    with_cache: float = 0
    resident: float = 0
    is_lower_bound: bool = False
    widest: int = 0
    measured_to: int = 0
    seconds_per_step: float | None = None
    seconds: float | None = None
    longest_rows: list[tuple[int, int]] = []
    rows: int = 0
    error: str | None = None

    @property
    def required_memory(self) -> float:
        """The memory that has to be available, including MLX's cache."""
        return max(self.peak, self.with_cache)
