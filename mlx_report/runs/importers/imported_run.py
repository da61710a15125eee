"""The objective of an imported run that has several validation losses and no total.

Losses of separate evaluation sets are averaged. Others may be the terms of one loss, whose weights
are unknown, so their mean would mean nothing.


What every importer yields.
"""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from mlx_report.utils.messages import warn
from mlx_report.utils.metrics import MonitoredMetric, find_loss_key, infer_split
from mlx_report.utils.training_callback import Status

EARLIEST_DATE = 1e9  # A lower time counts from the run's start.
MEAN_OF_SETS = "val_mean_loss"


class ImportedReport(NamedTuple):
    """The numbers of one report."""

    step: int
    values: dict[str, float]
    time: float | None = None  # Unix time or, where the source has no date, seconds from 0


@dataclass
class ImportedRun:
    """`saved` has the paths of the weights that the trainer wrote, by step, as it printed them."""

    trainer: str  # whose flags any advice is in: mlx-lm, or "" if that is unknown
    points: list[ImportedReport]
    status: Status
    reason: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    saved: dict[int, str] = field(default_factory=dict)
    name: str | None = None  # among several of one source
    objective: MonitoredMetric | None = None  # where the source says what it went by
    has_died: bool = False  # The source shows the error, so it has no more to come.
    set_losses: frozenset[str] = frozenset()  # validation losses known to be of separate sets


def validation_losses(points: list[ImportedReport]) -> frozenset[str]:
    """Return the keys of every loss that was measured on validation data."""
    keys = {key for point in points for key in point.values}
    return frozenset(
        key for key in keys if key.endswith("loss") and infer_split(key) == "validation"
    )


def with_mean_of_sets(run: ImportedRun) -> ImportedRun:
    """Add the mean of the sets' losses at each step that has them all, and rank the run by it."""
    losses = validation_losses(run.points)
    keys = {key for point in run.points for key in point.values}
    if len(losses) < 2 or find_loss_key(keys, "validation"):
        return run
    if len(run.set_losses) < 2:
        if run.objective is None:
            warn(
                f"there is no total validation loss, only {', '.join(sorted(losses))}. They are "
                "not averaged, so the best step is by one metric; choose it with compare --monitor"
            )
        return run
    by_step: dict[int, dict[str, float]] = defaultdict(dict)
    points = []
    for point in run.points:
        new_losses = {key: value for key, value in point.values.items() if key in run.set_losses}
        by_step[point.step] |= new_losses
        mean = {}
        if new_losses and len(by_step[point.step]) == len(run.set_losses):
            mean[MEAN_OF_SETS] = statistics.fmean(by_step[point.step].values())
        points.append(point._replace(values=point.values | mean))
    if all(len(step_losses) < len(run.set_losses) for step_losses in by_step.values()):
        return run
    return replace(
        run, points=points, objective=run.objective or MonitoredMetric(MEAN_OF_SETS, "min")
    )
