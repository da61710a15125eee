"""A metric's points over the steps, and thinning them for a chart."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlx_report.utils.arrays import Floats


class Curve(NamedTuple):
    """One key's points, in order of step."""

    steps: NDArray[np.int64]
    values: Floats
    seconds: Floats  # of training, since the run began

    def where(self, keep: NDArray[np.bool_] | NDArray[np.intp] | slice) -> "Curve":
        return Curve(self.steps[keep], self.values[keep], self.seconds[keep])

    def finite(self) -> "Curve":
        finite = np.isfinite(self.values)
        return self if finite.all() else self.where(finite)


def downsample(curve: Curve, most: int) -> Curve:
    """Keep both ends and, of each stretch, the lowest, the highest and one non-finite point.

    So spikes and gaps survive, and every point that is drawn was really reported.
    """
    count = len(curve.values)
    if count <= most:
        return curve
    width = -(-count // max(most // 3, 1))
    blocks = np.pad(curve.values, (0, -count % width), "edge").reshape(-1, width)
    finite = np.isfinite(blocks)
    starts = np.arange(len(blocks)) * width
    kept = [
        starts + np.where(finite, blocks, np.inf).argmin(axis=1),
        starts + np.where(finite, blocks, -np.inf).argmax(axis=1),
        (starts + finite.argmin(axis=1))[~finite.all(axis=1)],
        np.array([0, count - 1]),
    ]
    return curve.where(np.unique(np.concatenate(kept).clip(max=count - 1)))
