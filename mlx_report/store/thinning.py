"""Fewer points that draw the same picture."""

import numpy as np

from mlx_report.store.history import Curve


def thin(curve: Curve, most: int) -> Curve:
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
