"""A trainer's reports, corrected to mean what ours mean."""

from typing import Any

from ..core.callback import TrainingCallback


class Relabelled(TrainingCallback):
    """Passes corrected copies of the reports on.

    Args:
        assumed_window: The number of steps that the trainer divides by for its speed, even on a
            short last window. None if it counts them.
        validation_lead: 1 for a trainer that validates before step N and calls it N.
        validation_resets_timer: The trainer then divides a whole window by the time since.
    """

    def __init__(
        self,
        callback: TrainingCallback,
        assumed_window: int | None,
        validation_lead: int = 0,
        *,
        validation_resets_timer: bool = False,
    ) -> None:
        self._callback, self._window, self._lead = callback, assumed_window, validation_lead
        self._resets_timer, self._mistimed = validation_resets_timer, False
        self._last_step = 0
        self.offset = 0  # The steps done before, for a trainer that counts anew when it resumes.

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        info = dict(train_info)
        steps, self._last_step = info["iteration"] - self._last_step, info["iteration"]
        if self._mistimed:
            info.pop("iterations_per_second", None)
            info.pop("tokens_per_second", None)
            self._mistimed = False
        if self._window and steps < self._window and "iterations_per_second" in info:
            info["iterations_per_second"] *= steps / self._window
        self._callback.on_train_loss_report(info | {"iteration": self._last_step + self.offset})

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        if self._resets_timer and val_info["iteration"] - self._lead > self._last_step:
            self._mistimed = True
        step = val_info["iteration"] + self.offset - self._lead
        self._callback.on_val_loss_report(val_info | {"iteration": step})
