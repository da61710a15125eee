"""Level and noise of a curve, by medians, so that one outlier does not move them."""

import numpy as np

from mlx_report.core.arrays import Floats

_MAD_TO_SIGMA = 1.4826


def level(values: Floats) -> float:
    return float(np.median(values))


def rolling_level(values: Floats, width: int) -> Floats:
    """Of each stretch of so many points. Of a long curve, a few hundred stretches stand for all."""
    stretches = np.lib.stride_tricks.sliding_window_view(values, width)
    stride = len(stretches) // 200 + 1
    levels = np.median(
        stretches[(len(stretches) - 1) % stride :: stride, :: width // 500 + 1], axis=1
    )
    return np.repeat(levels, stride)[-len(stretches) :]


def noise(values: Floats) -> float:
    """The scatter of points around a smooth trend. With too few points to tell, 0."""
    if len(values) < 5:
        return 0.0
    # Second differences cancel a slope, and have six times the variance of the points.
    return _MAD_TO_SIGMA * level(np.abs(np.diff(values, 2))) / 6**0.5


def quarters(values: Floats) -> list[Floats]:
    return np.array_split(values, 4)
