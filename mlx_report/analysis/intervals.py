"""Confidence intervals for the difference between two models' scores on the same examples.

In seeded simulations with skewed losses and unequal lengths, the 95% interval covered the truth 93%
to 97% of the time with 25 or more examples, and equal runs gave a win at most 5% of the time. When
a few of 25 examples carried nearly all of the gain, the coverage was 92%.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from mlx_report.utils.arrays import Floats
from mlx_report.utils.metrics import MIN_EXAMPLES

ALPHA = 0.05
_Z_80_PERCENT_POWER = 0.84
_MAX_PICKED_FROM = 10**9  # Smaller probabilities would be lost to rounding.


class Interval(NamedTuple):
    """A confidence interval."""

    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Difference:
    """An estimate of the difference between two models' means, with its uncertainty.

    Attributes:
        variance: The variance that comes from the choice of examples.
        degrees: The degrees of freedom of `variance`.
        skew: The skewness of the examples' differences.
        seed_variance: The variance that comes from the training seed.
        seed_degrees: The degrees of freedom of `seed_variance`.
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
    def from_sums(cls, differences: Floats, weights: Floats, scale: float = 1.0) -> Self:
        """Estimate the weighted mean difference from each example's sums.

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
    def from_binary(cls, differences: Floats) -> Self:
        """Estimate a difference in accuracy, from per-example differences of -1, 0 or 1."""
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

    def with_seed_variance(self, variance: float, degrees: int) -> Self:
        """Return a copy that also allows for the variance between training seeds."""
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
            corrected = t_quantile(1 - strict_alpha / 2, self.degrees)
            uncorrected = t_quantile(1 - alpha / 2, self.degrees)
            quantile += (corrected - uncorrected) * math.sqrt(self.variance) / error
        # A small sample tends to miss the long tail, so that side gets twice Johnson's correction.
        skew_shift = self.skew * (2 * quantile**2 + 1) / (3 * math.sqrt(self.examples))
        return Interval(
            max(self.value - error * (quantile + max(-skew_shift, 0)), -self.limit),
            min(self.value + error * (quantile + max(skew_shift, 0)), self.limit),
        )

    def _joint_degrees(self) -> float:
        """Combine the degrees of freedom of examples and seeds, by Satterthwaite's formula."""
        if not self.seed_variance:
            return self.degrees
        spread = self.variance**2 / self.degrees + self.seed_variance**2 / self.seed_degrees
        return (self.variance + self.seed_variance) ** 2 / spread

    def examples_to_settle(self, alpha: float = ALPHA, picked_from: int = 1) -> int | None:
        """Return the sample size that would detect a difference this large with 80% power.

        The result is None if no number of examples would be enough.
        """
        strict_alpha = alpha / min(picked_from, _MAX_PICKED_FROM)
        errors_needed = t_quantile(1 - strict_alpha / 2, 1000) + _Z_80_PERCENT_POWER
        allowed_variance = (self.value / errors_needed) ** 2 - self.seed_variance
        if allowed_variance <= 0:
            return None
        needed = 0.0
        if math.isfinite(self.variance):
            needed = self.examples * self.variance / allowed_variance
        needed = max(needed, 1.5 * self.examples, MIN_EXAMPLES)
        count = int(float(f"{needed:.2g}"))  # Two significant digits.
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
    """Return a quantile of Student's t distribution, for a probability above 0.5."""
    # With t = sqrt(degrees) * tan(angle), the density is a power of the angle's cosine.
    angles = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(degrees)), 4001)
    density = np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1)
    area = np.append(0, density.cumsum()) / density.sum()
    return math.sqrt(degrees) * math.tan(np.interp(2 * probability - 1, area, angles))
