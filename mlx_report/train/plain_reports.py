"""Reporting for a trainer that has to run on its own."""

from typing import Any

from mlx_report.core.callback import TrainingCallback
from mlx_report.protection.divergence import LossWatch


class PlainReports(TrainingCallback):
    """Passes reports on, and ends a loss that stays NaN."""

    def __init__(self, reporter: TrainingCallback) -> None:
        self._reporter, self._losses = reporter, LossWatch(None)
        self.count = 0

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        self.count += 1
        self._reporter.on_train_loss_report(train_info)
        self._losses.note(train_info["iteration"], float(train_info.get("train_loss", 0)))
        self._losses.stop_if_diverged(train_info["iteration"])

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        self._reporter.on_val_loss_report(val_info)
