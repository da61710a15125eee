"""What passes between `check --fit` and the process that measures for it.

How a cost grows with the width of a batch, from the widths that were measured.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np


@dataclass
class Growth:
    """`points` are in order of width. `floor` is the cost of a batch of no width, or less."""

    floor: float = 0.0
    points: list[tuple[int, float]] = field(default_factory=list)

    @property
    def widest(self) -> int:
        return self.points[-1][0] if self.points else 0

    def at(self, width: int) -> float:
        """Past the last point, by a parabola, since attention is one.

        A peak varies by a percent or two between trials, which a far extrapolation would take for a
        steep curve. So it is the flattest through the last point and two of the three before it.
        """
        points = self.points if len(self.points) > 1 else [(0, self.floor), *self.points]
        *earlier, last = points[-4:]
        if width <= last[0]:
            widths, costs = zip(*points, strict=True)
            return float(np.interp(width, widths, costs))
        line = _through([earlier[-1], last], width) if earlier else 0
        parabolas = (_through([*pair, last], width) for pair in itertools.combinations(earlier, 2))
        return max(last[1], line, min(parabolas, default=0))

    def at_most(self, width: int) -> float:
        """As if all that has grown so far grew with the square of the width."""
        (narrow, low), (wide, high) = [(0, self.floor), *self.points][-2:]
        return high + max(high - low, 0) * (width**2 - wide**2) / (wide**2 - narrow**2)


def _through(points: list[tuple[int, float]], width: int) -> float:
    widths, costs = zip(*points, strict=True)
    return float(np.polyval(np.polyfit(widths, costs, len(points) - 1), width))


class Request(msgspec.Struct):
    """`limit` is in bytes."""

    settings: dict[str, Any]
    limit: float


class CostEstimate(msgspec.Struct, kw_only=True):
    """Memory is in bytes, and widths are in tokens.

    Attributes:
        with_cache: The peak, with the freed buffers that MLX keeps within a step.
        resident: What the weights, their gradients and the optimizer take.
        is_a_lower_bound: That alone is past the limit, so no step was taken.
        measured_to: The widest batch that was tried. Past it, the figures are extrapolated.
        longest_rows: Their numbers and tokens, the longest first, among the `rows` to be drawn.
    """

    peak: float = 0
    with_cache: float = 0
    resident: float = 0
    is_a_lower_bound: bool = False
    widest: int = 0
    measured_to: int = 0
    seconds_per_step: float | None = None
    seconds: float | None = None
    longest_rows: list[tuple[int, int]] = []
    rows: int = 0
    error: str | None = None

    @property
    def required_memory(self) -> float:
        return max(self.peak, self.with_cache)
