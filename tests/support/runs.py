"""Stored runs and trackers for tests that need no trainer."""

import time
from pathlib import Path

from mlx_report import Run, Tracker
from mlx_report.runs.events import Report, System
from mlx_report.runs.journal import Journal
from mlx_report.runs.layout import create_header
from mlx_report.runs.results import ExampleLoss, Losses, encode_results


def store(
    log_dir="adapters",
    status="finished",
    config=None,
    samples=None,
    examples=None,
    reason=None,
    **series,
):
    """Write a run. A series maps steps to values; a list stands for steps 10, 20, and so on.

    `examples` has each validation's losses, by step.
    """
    header = create_header(Path(log_dir).name, None, config or {}, {})
    journal = Journal(Path(log_dir, "runs", header.id), header)
    rows = {}
    for key, values in series.items():
        if not isinstance(values, dict):
            values = {10 * index: value for index, value in enumerate(values, 1)}
        for step, value in values.items():
            rows.setdefault(step, {})[key] = float(value)
    for step, losses in (examples or {}).items():
        journal.append(*encode_results(journal.folder, step, "validation", Losses("valid", losses)))
        mean = sum(loss.nll for loss in losses) / sum(loss.tokens for loss in losses)
        rows.setdefault(step, {}).setdefault("val_loss", mean)
    began = time.time()
    for step in sorted(rows):
        journal.append(Report(step, began + step, rows[step]))
    for second, readings in (samples or {}).items():
        values = {f"system/{name}": value for name, value in readings.items()}
        journal.append(System(second, values, time=began + second))
    journal.end(status, reason)
    return Run(journal.folder)


def example_losses(per_token, first=0, form=0, leaked=0):
    """Make losses for examples of ten tokens, numbered from `first`."""
    return [
        ExampleLoss(str(number), form, number + 1, 10 * float(loss), 10, 5, 30, number < leaked)
        for number, loss in enumerate(per_token, first)
    ]


def best_of(run):
    return run.best.step, run.best.val_loss, run.best.path


class Recording(Tracker):
    """A tracker that keeps all that it is given."""

    def __init__(self):
        self.infos = []
        self.records = []
        self.statuses = []

    def start(self, info):
        self.infos.append(info)

    def write(self, record):
        self.records.append(record)

    def finish(self, status):
        self.statuses.append(status)

    @property
    def points(self):
        return [(record.step, record.values) for record in self.records]
