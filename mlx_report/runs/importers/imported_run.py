"""The form in which every importer returns a run, and the mean loss over its evaluation sets."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from mlx_report.utils.messages import warn
from mlx_report.utils.metrics import MonitoredMetric, find_loss_key, infer_split
from mlx_report.utils.training_callback import Status

MIN_UNIX_TIME = 1e9  # A lower time counts from the run's start.
MEAN_LOSS_KEY = "val_mean_loss"


class ImportedReport(NamedTuple):
    """The numbers of one report."""

    step: int
    values: dict[str, float]
    time: float | None = None  # Unix time or, where the source has no date, seconds from 0


@dataclass(kw_only=True)
class ImportedRun:
    """A run that was read from another program's output, and is not stored yet.

    Attributes:
        trainer: The trainer whose flags any advice should use: "mlx-lm", or "" if unknown.
        saved: The paths of the weights that the trainer wrote, by step, as it printed them.
        name: Tells the run apart from others of the same source.
        objective: The metric that the trainer monitored, if the source says.
        has_died: The source shows the error that ended the run, so no more reports can follow.
        set_losses: The validation losses that are known to be of separate evaluation sets.
    """

    trainer: str
    reports: list[ImportedReport]
    status: Status
    reason: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    saved: dict[int, str] = field(default_factory=dict)
    name: str | None = None
    objective: MonitoredMetric | None = None
    has_died: bool = False
    set_losses: frozenset[str] = frozenset()


def collect_keys(reports: list[ImportedReport]) -> set[str]:
    """Return every key that has a value in any of the reports."""
    return {key for report in reports for key in report.values}


def find_validation_losses(reports: list[ImportedReport]) -> frozenset[str]:
    """Return the keys of every loss that was measured on validation data."""
    losses = (key for key in collect_keys(reports) if key.endswith("loss"))
    return frozenset(key for key in losses if infer_split(key) == "validation")


def with_mean_validation_loss(run: ImportedRun) -> ImportedRun:
    """Give a run with several evaluation sets and no total loss their mean, and rank it by that.

    The mean is added at each step that has the losses of all sets. Other validation losses are
    not averaged: they may be the terms of one loss, whose weights are unknown.
    """
    losses = find_validation_losses(run.reports)
    if len(losses) < 2 or find_loss_key(collect_keys(run.reports), "validation"):
        return run
    if len(run.set_losses) < 2:
        if run.objective is None:
            warn(
                f"there is no total validation loss, only {', '.join(sorted(losses))}. They are "
                "not averaged, so one metric selects the best step; choose it with compare "
                "--monitor"
            )
        return run
    by_step: dict[int, dict[str, float]] = defaultdict(dict)
    reports = []
    for report in run.reports:
        new_losses = {key: value for key, value in report.values.items() if key in run.set_losses}
        by_step[report.step] |= new_losses
        mean = {}
        if new_losses and len(by_step[report.step]) == len(run.set_losses):
            mean[MEAN_LOSS_KEY] = statistics.fmean(by_step[report.step].values())
        reports.append(report._replace(values=report.values | mean))
    if all(len(step_losses) < len(run.set_losses) for step_losses in by_step.values()):
        return run
    objective = run.objective or MonitoredMetric(MEAN_LOSS_KEY, "min")
    return replace(run, reports=reports, objective=objective)
