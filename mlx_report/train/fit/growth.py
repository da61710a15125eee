"""How a cost grows with the width of a batch, from the widths that were measured."""

import itertools
from dataclasses import dataclass, field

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
