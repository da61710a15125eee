"""A trainer's reports, corrected to mean what ours mean."""

import re
from collections.abc import Callable
from typing import Any

from mlx_report.utils.training_callback import TrainingCallback

# What mlx-vlm and mlx-lm-lora add up from the start of their process.
_RUNNING_TOTAL = re.compile(
    r"trained_\w+|total_\w+s|processed_tokens|optimizer_step|(train|data|elapsed)_time"
)


class ReportCorrector(TrainingCallback):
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
        self._last_step, self._resumed = 0, False
        self.offset = 0  # The steps done before, for a trainer that counts anew when it resumes.
        self.before_first_report: Callable[[], object] | None = None
        self.measure: Callable[[int], dict[str, float]] = lambda _: {}
        self._totals: dict[str, float] = {}  # as last reported
        self._earlier_totals: dict[str, float] | None = {}  # None if they cannot be known

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._last_step, "totals": self._totals}

    def resume(self, step: int, state: dict[str, Any]) -> None:
        """Running totals go on. If the checkpoint fell between two reports, they are left out."""
        self._last_step, self._resumed = step, True
        self._totals = state["totals"] if state["step"] == step else {}
        self._earlier_totals = self._totals or None

    def _continue_totals(self, info: dict[str, Any]) -> None:
        totals = {key: info.pop(key) for key in list(info) if _RUNNING_TOTAL.fullmatch(key)}
        if (earlier := self._earlier_totals) is not None:
            self._totals = {key: value + earlier.get(key, 0) for key, value in totals.items()}
            info.update(self._totals)
        if self._resumed:
            info.pop("remaining_time", None)  # It divides this process's time by all the steps.

    def _note_report(self) -> None:
        first, self.before_first_report = self.before_first_report, None
        if first is not None:
            first()

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        self._note_report()
        info = dict(train_info)
        self._continue_totals(info)
        steps, self._last_step = info["iteration"] - self._last_step, info["iteration"]
        if self._mistimed:
            info.pop("iterations_per_second", None)
            info.pop("tokens_per_second", None)
            self._mistimed = False
        if self._window and steps < self._window and "iterations_per_second" in info:
            info["iterations_per_second"] *= steps / self._window
        self._callback.on_train_loss_report(info | {"iteration": self._last_step + self.offset})

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        self._note_report()
        if self._resets_timer and val_info["iteration"] - self._lead > self._last_step:
            self._mistimed = True
        step = val_info["iteration"] + self.offset - self._lead
        self._callback.on_val_loss_report(val_info | self.measure(step) | {"iteration": step})
