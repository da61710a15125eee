"""Histograms of arrays."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mlx_report.runs.media.base import Media, MediaFiles
from mlx_report.utils.arrays import to_numpy
from mlx_report.utils.formatting import format_number

MAX_BINS = 512  # W&B's and SwanLab's limit


class Histogram(Media):
    """The distribution of an array. NaN and infinities are counted in `non_finite`."""

    kind = "histogram"

    def __init__(self, values: Any, bins: int = 64) -> None:
        if not 1 <= bins <= MAX_BINS:
            raise ValueError(f"bins must be from 1 to {MAX_BINS}, not {bins}")
        array = to_numpy(values).ravel()
        if not array.size:
            raise ValueError("a histogram needs at least one value")
        finite = array[np.isfinite(array)]
        self.non_finite: int = array.size - finite.size
        self.counts: list[int] = []
        self.edges: list[float] = []
        if finite.size:
            self.counts, self.edges = _compute_bins(finite, bins)

    def to_journal(self, files: MediaFiles) -> dict[str, Any]:
        return {"non_finite": self.non_finite, "counts": self.counts, "edges": self.edges}

    @classmethod
    def from_journal(cls, fields: dict[str, Any], files: MediaFiles | None) -> Self:
        histogram = cls.__new__(cls)
        histogram.non_finite = int(fields["non_finite"])
        histogram.counts = [int(count) for count in fields["counts"]]
        histogram.edges = [float(edge) for edge in fields["edges"]]
        if not histogram.counts or len(histogram.edges) != len(histogram.counts) + 1:
            raise ValueError("its bins do not match its edges")
        return histogram

    def _repr_html_(self) -> str:
        return self.as_html(self.edges[0], self.edges[-1]) if self.counts else "No finite values."

    def as_html(self, low: float, high: float) -> str:
        """Draw it on an axis from `low` to `high`, which others may share. For internal use."""
        max_count = max(self.counts) or 1
        half_span = (high / 2 - low / 2) or 1  # Halves do not overflow.
        left, *rights = (1000 * ((edge / 2 - low / 2) / half_span) for edge in self.edges)
        bars = "".join(
            f"V{100 - 100 * count / max_count:.0f}H{right:.0f}"
            for count, right in zip(self.counts, rights, strict=True)
        )
        value_range = f"{format_number(self.edges[0])} to {format_number(self.edges[-1])}"
        return (
            '<div style="width: 320px; max-width: 100%"><svg viewBox="0 0 1000 100" width="100%" '
            'height="90" preserveAspectRatio="none" style="border-bottom: 1px solid">'
            f'<path d="M{left:.0f} 100{bars}V100" fill="#4c82f0" stroke="#4c82f0" '
            'vector-effect="non-scaling-stroke"/></svg><div>'
            f'<span style="float: right">{format_number(high)}</span>'
            f"{format_number(low)}</div></div>"
            f"<div>{sum(self.counts):,} values, {value_range}</div>"
        )


def _compute_bins(finite: NDArray[Any], bins: int) -> tuple[list[int], list[float]]:
    """Return the counts and the edges. A range that is empty or overflows gets a single bin."""
    low = float(finite.min())
    high = float(finite.max())
    if low == high:
        return [finite.size], [low, math.nextafter(high, math.inf)]
    if not math.isfinite(high - low):
        return [finite.size], [low, high]
    edges = np.unique(np.linspace(low, high, bins + 1))
    return np.histogram(finite, edges)[0].tolist(), edges.tolist()
