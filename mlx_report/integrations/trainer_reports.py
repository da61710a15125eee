"""Correct a trainer's reports, so that their steps, speeds and totals mean the same as ours."""

import re
from collections.abc import Callable
from typing import Any

from mlx_report.utils.training_callback import TrainingCallback

# The keys that mlx-vlm and mlx-lm-lora accumulate from the start of their process.
_RUNNING_TOTAL = re.compile(
    r"trained_\w+|total_\w+s|processed_tokens|optimizer_step|(train|data|elapsed)_time"
)


class ReportCorrector(TrainingCallback):
    """A callback that forwards corrected copies of a trainer's reports to another callback.

    Args:
        assumed_window: The number of steps that the trainer assumes when it computes its speed,
            even if the last report covers fewer. None if it counts the steps.
        validation_lead: 1 for a trainer that validates before step N and labels the result N.
        validation_resets_timer: Validating restarts the trainer's timer, so it then divides a whole
            window of steps by the time since the validation. That speed is dropped.

    Attributes:
        offset: The steps done earlier, for a trainer that restarts its count when it resumes.
        before_first_report: Called once, before the next report is forwarded.
        measure: Returns extra metrics for the validation at a step.
    """

    def __init__(
        self,
        callback: TrainingCallback,
        assumed_window: int | None,
        validation_lead: int = 0,
        *,
        validation_resets_timer: bool = False,
    ) -> None:
        self.offset = 0
        self.before_first_report: Callable[[], object] | None = None
        self.measure: Callable[[int], dict[str, float]] = lambda _: {}
        self._callback = callback
        self._assumed_window = assumed_window
        self._validation_lead = validation_lead
        self._validation_resets_timer = validation_resets_timer
        self._is_next_speed_wrong = False
        self._last_step = 0
        self._is_resumed = False
        self._totals: dict[str, float] = {}  # as last reported
        self._totals_before_resume: dict[str, float] | None = {}  # None if unknown

    def state_dict(self) -> dict[str, Any]:
        """Return the last reported step and its running totals, for a checkpoint."""
        return {"step": self._last_step, "totals": self._totals}

    def resume(self, step: int, state: dict[str, Any]) -> None:
        """Continue the running totals from a checkpoint.

        If the checkpoint fell between two reports, the totals are unknown and no longer reported.
        """
        self._last_step = step
        self._is_resumed = True
        self._totals = state["totals"] if state["step"] == step else {}
        self._totals_before_resume = self._totals or None

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        self._run_first_report_hook()
        info = dict(train_info)
        self._correct_totals(info)
        self._correct_speed(info, steps=info["iteration"] - self._last_step)
        self._last_step = info["iteration"]
        self._callback.on_train_loss_report(info | {"iteration": self._last_step + self.offset})

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        self._run_first_report_hook()
        steps_done = val_info["iteration"] - self._validation_lead
        if self._validation_resets_timer and steps_done > self._last_step:
            self._is_next_speed_wrong = True
        step = steps_done + self.offset
        self._callback.on_val_loss_report(val_info | self.measure(step) | {"iteration": step})

    def _run_first_report_hook(self) -> None:
        hook = self.before_first_report
        self.before_first_report = None
        if hook is not None:
            hook()

    def _correct_totals(self, info: dict[str, Any]) -> None:
        """Add the totals from before a resume to those in `info`, or drop them if unknown."""
        totals = {key: info.pop(key) for key in list(info) if _RUNNING_TOTAL.fullmatch(key)}
        earlier = self._totals_before_resume
        if earlier is not None:
            self._totals = {key: value + earlier.get(key, 0) for key, value in totals.items()}
            info.update(self._totals)
        if self._is_resumed:
            # The trainer estimates this by dividing this process's time by all the steps.
            info.pop("remaining_time", None)

    def _correct_speed(self, info: dict[str, Any], steps: int) -> None:
        """Rescale the speed in `info` to the `steps` that it covers, or drop it if mistimed."""
        if self._is_next_speed_wrong:
            info.pop("iterations_per_second", None)
            info.pop("tokens_per_second", None)
            self._is_next_speed_wrong = False
        window = self._assumed_window
        if window and steps < window and "iterations_per_second" in info:
            info["iterations_per_second"] *= steps / window
