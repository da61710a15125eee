"""How sure a difference between two models is, given their scores on the same examples."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ..core.arrays import Floats
from ..core.metrics import ENOUGH_EXAMPLES

ALPHA = 0.05


class Interval(NamedTuple):
    """The range that a true difference is likely to be in."""

    low: float
    high: float


@dataclass(frozen=True)
class Difference:
    """A difference of means, with the variance that the choice of examples gives it."""

    value: float
    examples: int
    variance: float
    degrees: float  # of freedom
    skew: float = 0.0
    seed_variance: float = 0.0
    seed_degrees: int = 0
    limit: float = math.inf  # of its size

    @classmethod
    def of(cls, differences: Floats, weights: Floats) -> Self:
        """Each example's summed difference, and what it sums over, such as its tokens."""
        count, total = len(weights), weights.sum()
        value, shares = float(differences.sum() / total), weights / total
        if count < 3:
            return cls(value, count, math.inf, 1)
        residuals = differences - value * weights
        # The jackknife, and Kish's effective count, since a few long examples weigh most.
        variance = (count - 1) / count * np.square(residuals / (1 - shares)).sum() / total**2
        degrees = max(1 / np.square(shares).sum() - 1, 1)
        spread = residuals.std()
        skew = np.mean((residuals / spread) ** 3) if spread else 0
        return cls(value, count, float(variance), float(degrees), float(skew))

    @classmethod
    def of_right_or_wrong(cls, differences: Floats) -> Self:
        """Agresti and Min's variance, which is not 0 where all examples agree."""
        count = len(differences)
        gained, lost = (differences > 0).sum() + 0.5, (differences < 0).sum() + 0.5
        variance = (gained + lost - (gained - lost) ** 2 / (count + 2)) / (count + 2) ** 2
        return cls(float(differences.mean()), count, float(variance), max(count - 1, 1), limit=1)

    def with_seeds(self, variance: float, degrees: int) -> Self:
        """Also uncertain by the luck of training. Satterthwaite gives the degrees of freedom."""
        if not variance or math.isinf(self.variance):
            return self
        spread = self.variance**2 / self.degrees + variance**2 / degrees
        joint = (self.variance + variance) ** 2 / spread
        return replace(self, seed_variance=variance, seed_degrees=degrees, degrees=joint)

    def interval(self, alpha: float = ALPHA) -> Interval:
        error = math.sqrt(self.variance + self.seed_variance)
        quantile = t_quantile(1 - alpha / 2, self.degrees)
        # A small sample tends to miss the long tail, so that side gets twice Johnson's correction.
        lean = self.skew * (2 * quantile**2 + 1) / (3 * math.sqrt(self.examples))
        return Interval(
            max(self.value - error * (quantile + max(-lean, 0)), -self.limit),
            min(self.value + error * (quantile + max(lean, 0)), self.limit),
        )

    def examples_to_settle(self, alpha: float = ALPHA) -> int | None:
        """How many would show a difference this large four times in five. None if no number can."""
        allowed = (self.value / (t_quantile(1 - alpha / 2, 1000) + 0.84)) ** 2 - self.seed_variance
        if allowed <= 0:
            return None
        needed = self.examples * self.variance / allowed if math.isfinite(self.variance) else 0
        needed = max(needed, 1.5 * self.examples, ENOUGH_EXAMPLES)
        count = int(float(f"{needed:.2g}"))
        return None if self.seed_variance and self._stays_tied_with(count, alpha) else count

    def _stays_tied_with(self, examples: int, alpha: float) -> bool:
        """A few seeds keep the interval wide, however many examples there are."""
        variance = self.variance * self.examples / examples
        larger = Difference(self.value, examples, variance, examples - 1)
        low, high = larger.with_seeds(self.seed_variance, self.seed_degrees).interval(alpha)
        return low <= 0 <= high


def t_quantile(probability: float, degrees: float) -> float:
    """Of Student's distribution, above the median."""
    # With t = sqrt(degrees) * tan(angle), the density is a power of the angle's cosine.
    angles = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(degrees)), 4001)
    density = np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1)
    area = np.append(0, density.cumsum()) / density.sum()
    return math.sqrt(degrees) * math.tan(np.interp(2 * probability - 1, area, angles))
