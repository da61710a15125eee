"""A trainer's reports, corrected to mean what ours mean."""

from typing import Any

from ..core.callback import TrainingCallback


class Relabelled(TrainingCallback):
    """Passes corrected copies of the reports on.

    Args:
        assumed_window: The number of steps that the trainer divides by for its speed, even on a
            short last window. None if it counts them.
        validation_lead: 1 for a trainer that validates before step N and calls it N.
    """

    def __init__(
        self, callback: TrainingCallback, assumed_window: int | None, validation_lead: int = 0
    ) -> None:
        self._callback, self._window, self._lead = callback, assumed_window, validation_lead
        self._last_step = 0
        self.offset = 0  # The steps done before, for a trainer that counts anew when it resumes.

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        info = dict(train_info)
        steps, self._last_step = info["iteration"] - self._last_step, info["iteration"]
        if self._window and steps < self._window and "iterations_per_second" in info:
            info["iterations_per_second"] *= steps / self._window
        self._callback.on_train_loss_report(info | {"iteration": self._last_step + self.offset})

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        step = val_info["iteration"] + self.offset - self._lead
        self._callback.on_val_loss_report(val_info | {"iteration": step})
