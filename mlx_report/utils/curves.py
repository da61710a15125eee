"""A metric's values over the training steps, and downsampling them for a chart."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlx_report.utils.arrays import Floats


class Curve(NamedTuple):
    """The logged points of one metric, in order of step."""

    steps: NDArray[np.int64]
    values: Floats
    seconds: Floats  # training time since the run began

    def where(self, keep: NDArray[np.bool_] | NDArray[np.intp] | slice) -> "Curve":
        """Return the points that a mask, an array of indices or a slice selects."""
        return Curve(self.steps[keep], self.values[keep], self.seconds[keep])

    def finite(self) -> "Curve":
        """Return the points whose values are finite."""
        is_finite = np.isfinite(self.values)
        return self if is_finite.all() else self.where(is_finite)


def downsample(curve: Curve, max_points: int) -> Curve:
    """Reduce a curve to about `max_points` points.

    It keeps both ends and, from each block of points, the lowest, the highest and one non-finite
    point. So spikes and gaps survive, and every point that is drawn was really logged.
    """
    count = len(curve.values)
    if count <= max_points:
        return curve
    block_size = math.ceil(count / max(max_points // 3, 1))
    blocks = np.pad(curve.values, (0, -count % block_size), "edge").reshape(-1, block_size)
    is_finite = np.isfinite(blocks)
    starts = np.arange(len(blocks)) * block_size
    lowest = starts + np.where(is_finite, blocks, np.inf).argmin(axis=1)
    highest = starts + np.where(is_finite, blocks, -np.inf).argmax(axis=1)
    non_finite = (starts + is_finite.argmin(axis=1))[~is_finite.all(axis=1)]
    ends = np.array([0, count - 1])
    indices = np.concatenate([lowest, highest, non_finite, ends]).clip(max=count - 1)
    return curve.where(np.unique(indices))
