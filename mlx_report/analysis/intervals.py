"""How sure a difference between two models is, given their scores on the same examples."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from mlx_report.utils.arrays import Floats
from mlx_report.utils.metrics import MIN_EXAMPLES

ALPHA = 0.05
_MAX_PICKED_FROM = 10**9  # Smaller probabilities would be lost to rounding.


class Interval(NamedTuple):
    """The range that a true difference is likely to be in."""

    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Difference:
    """A difference of means, with the variance that the choice of examples gives it.

    Attributes:
        degrees: The degrees of freedom of `variance`.
        seed_variance: The variance that the luck of training adds.
        limit: The largest difference that is possible, in either direction.
    """

    value: float
    examples: int
    variance: float
    degrees: float
    skew: float = 0.0
    seed_variance: float = 0.0
    seed_degrees: int = 0
    limit: float = math.inf

    @classmethod
    def of(cls, differences: Floats, weights: Floats, scale: float = 1.0) -> Self:
        """Estimate the weighted mean difference.

        Args:
            differences: Each example's summed difference.
            weights: What each example sums over, such as its tokens.
            scale: The size of a typical value. It is used only if no example differs.
        """
        count = len(weights)
        total = weights.sum()
        value = float(differences.sum() / total)
        if count < 3:
            return cls(value=value, examples=count, variance=math.inf, degrees=1)
        # The jackknife, and Kish's effective count, since a few long examples weigh most.
        shares = weights / total
        degrees = float(max(1 / np.square(shares).sum() - 1, 1))
        if np.allclose(differences / weights, value, rtol=1e-6, atol=1e-9 * scale):
            # Examples that all agree have no spread, but the next one could still disagree.
            gained = count if abs(value) > 1e-9 * scale else 0
            size = value if gained else scale
            variance = size**2 * _agresti_min_variance(gained, 0, count)
            return cls(value=value, examples=count, variance=variance, degrees=degrees)
        residuals = differences - value * weights
        variance = (count - 1) / count * np.square(residuals / (1 - shares)).sum() / total**2
        skew = float(np.mean((residuals / residuals.std()) ** 3))
        return cls(
            value=value, examples=count, variance=float(variance), degrees=degrees, skew=skew
        )

    @classmethod
    def of_right_or_wrong(cls, differences: Floats) -> Self:
        """Estimate the mean of differences that are each -1, 0 or 1."""
        count = len(differences)
        gained = int((differences > 0).sum())
        lost = int((differences < 0).sum())
        return cls(
            value=float(differences.mean()),
            examples=count,
            variance=_agresti_min_variance(gained, lost, count),
            degrees=max(count - 1, 1),
            limit=1,
        )

    def with_seeds(self, variance: float, degrees: int) -> Self:
        """Add the variance between seeds."""
        if not variance or math.isinf(self.variance):
            return self
        return replace(self, seed_variance=variance, seed_degrees=degrees)

    def interval(self, alpha: float = ALPHA, picked_from: int = 1) -> Interval:
        """Return the confidence interval.

        Args:
            alpha: The accepted chance that it misses the true difference.
            picked_from: The number of checkpoints that the model was the best of, on these
                examples. Bonferroni's rule widens the examples' part of the interval for that.
        """
        if math.isinf(self.variance):
            return Interval(-math.inf, math.inf)
        error = math.sqrt(self.variance + self.seed_variance)
        quantile = t_quantile(1 - alpha / 2, self._joint_degrees())
        if picked_from > 1:
            strict_alpha = alpha / min(picked_from, _MAX_PICKED_FROM)
            strict = t_quantile(1 - strict_alpha / 2, self.degrees)
            plain = t_quantile(1 - alpha / 2, self.degrees)
            quantile += (strict - plain) * math.sqrt(self.variance) / error
        # A small sample tends to miss the long tail, so that side gets twice Johnson's correction.
        lean = self.skew * (2 * quantile**2 + 1) / (3 * math.sqrt(self.examples))
        return Interval(
            max(self.value - error * (quantile + max(-lean, 0)), -self.limit),
            min(self.value + error * (quantile + max(lean, 0)), self.limit),
        )

    def _joint_degrees(self) -> float:
        """Combine the degrees of freedom of examples and seeds, by Satterthwaite's formula."""
        if not self.seed_variance:
            return self.degrees
        spread = self.variance**2 / self.degrees + self.seed_variance**2 / self.seed_degrees
        return (self.variance + self.seed_variance) ** 2 / spread

    def examples_to_settle(self, alpha: float = ALPHA, picked_from: int = 1) -> int | None:
        """Count the examples that would show a difference this large four times in five.

        Returns None if no number can.
        """
        strict_alpha = alpha / min(picked_from, _MAX_PICKED_FROM)
        errors_needed = t_quantile(1 - strict_alpha / 2, 1000) + 0.84
        allowed = (self.value / errors_needed) ** 2 - self.seed_variance
        if allowed <= 0:
            return None
        needed = self.examples * self.variance / allowed if math.isfinite(self.variance) else 0
        needed = max(needed, 1.5 * self.examples, MIN_EXAMPLES)
        count = int(float(f"{needed:.2g}"))
        if not self.seed_variance:
            return count
        # A few seeds keep the interval wide, however many examples there are.
        variance = self.variance * self.examples / count
        larger = replace(self, examples=count, variance=variance, degrees=count - 1, skew=0.0)
        low, high = larger.interval(alpha, picked_from)
        return None if low <= 0 <= high else count


def _agresti_min_variance(gained: int, lost: int, count: int) -> float:
    """Return the variance of a paired difference of shares. It is above 0 even if all agree."""
    return (gained + lost + 1 - (gained - lost) ** 2 / (count + 2)) / (count + 2) ** 2


def t_quantile(probability: float, degrees: float) -> float:
    """Of Student's distribution, above the median."""
    # With t = sqrt(degrees) * tan(angle), the density is a power of the angle's cosine.
    angles = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(degrees)), 4001)
    density = np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1)
    area = np.append(0, density.cumsum()) / density.sum()
    return math.sqrt(degrees) * math.tan(np.interp(2 * probability - 1, area, angles))
