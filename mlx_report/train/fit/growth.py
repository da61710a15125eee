"""How a cost grows with the width of a batch, from the widths that were measured."""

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
        """Past the last point, by a parabola through the last three, since attention is one."""
        widths, costs = zip(
            *([(0, self.floor), *self.points][-max(len(self.points), 2) :]), strict=True
        )
        if width <= widths[-1]:
            return float(np.interp(width, widths, costs))
        degrees = range(1, min(len(widths), 3))
        fits = (np.polyfit(widths[-n - 1 :], costs[-n - 1 :], n) for n in degrees)
        return max(float(costs[-1]), *(float(np.polyval(fit, width)) for fit in fits))

    def at_most(self, width: int) -> float:
        """As if all that has grown so far grew with the square of the width."""
        (narrow, low), (wide, high) = [(0, self.floor), *self.points][-2:]
        return high + max(high - low, 0) * (width**2 - wide**2) / (wide**2 - narrow**2)
