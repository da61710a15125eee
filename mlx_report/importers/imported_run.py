"""What every importer yields."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlx_report.core.objective import Objective
from mlx_report.core.status import Status

EARLIEST_DATE = 1e9  # A lower time counts from the run's start.


class Point(NamedTuple):
    """The numbers of one report."""

    step: int
    values: dict[str, float]
    time: float | None = None  # Unix time or, where the source has no date, seconds from 0


@dataclass
class ImportedRun:
    """`saved` has the paths of the weights that the trainer wrote, by step, as it printed them."""

    trainer: str  # whose flags any advice is in: mlx-lm, or "" if that is unknown
    points: list[Point]
    status: Status
    reason: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    saved: dict[int, str] = field(default_factory=dict)
    name: str | None = None  # among several of one source
    objective: Objective | None = None  # where the source says what it went by
    has_died: bool = False  # The source shows the error, so it has no more to come.
    set_losses: frozenset[str] = frozenset()  # validation losses known to be of separate sets
