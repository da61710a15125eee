"""What passes between `check --fit` and the process that measures for it."""

from typing import Any

import msgspec


class Request(msgspec.Struct):
    """`limit` is in bytes."""

    settings: dict[str, Any]
    limit: float


class Measured(msgspec.Struct, kw_only=True):
    """Memory is in bytes, and widths are in tokens.

    Attributes:
        with_cache: The peak, with the freed buffers that MLX keeps within a step.
        resident: What the weights, their gradients and the optimizer take.
        is_a_lower_bound: That alone is past the limit, so no step was taken.
        measured_to: The widest batch that was tried. Past it, the figures are extrapolated.
        longest_rows: Their numbers and tokens, the longest first, among the `rows` to be drawn.
    """

    peak: float = 0
    with_cache: float = 0
    resident: float = 0
    is_a_lower_bound: bool = False
    widest: int = 0
    measured_to: int = 0
    seconds_per_step: float | None = None
    seconds: float | None = None
    longest_rows: list[tuple[int, int]] = []
    rows: int = 0
    error: str | None = None

    @property
    def needed(self) -> float:
        return max(self.peak, self.with_cache)
