"""The conditions under which one rank wants to stop training early."""

import math
from collections.abc import Callable
from typing import Any

from mlx_report.callbacks.protection.divergence import DivergenceDetector
from mlx_report.callbacks.protection.monitoring import Patience
from mlx_report.utils.metrics import find_loss_key
from mlx_report.utils.training_callback import StopTraining


class StopConditions:
    """Checks for divergence, a requested stop, exhausted patience and the time limit.

    If several apply, the first in that order is the reason for the stop.
    """

    def __init__(self, model: Any, patience: Patience, max_minutes: float | None) -> None:
        self._divergence = DivergenceDetector(model)
        self._patience = patience
        self._max_minutes = max_minutes or math.inf
        self._requested_stop: StopTraining | None = None
        self._timer_start: tuple[int, float] | None = None  # a step and its time

    def start_timer(self, step: int, clock: Callable[[], float]) -> None:
        """Start counting toward the time limit, unless that has already begun."""
        self._clock = clock
        if self._timer_start is None:
            self._timer_start = (step, clock())

    def request(self, stop: StopTraining) -> None:
        """Ask for training to stop. Only the first request counts."""
        if self._requested_stop is None:
            self._requested_stop = stop

    def record_report(self, step: int, values: dict[str, float]) -> None:
        """Give a report's training loss, if it has one, to the divergence detector."""
        key = find_loss_key(values, "train")
        if key is not None:
            self._divergence.record_loss(step, values[key])

    def check(self, step: int) -> StopTraining | None:
        """Return the exception to stop with after `step`, or None if training should continue."""
        try:
            self._divergence.stop_if_diverged(step)
            if self._requested_stop is not None:
                return self._requested_stop
            self._patience.stop_if_exhausted()
        except StopTraining as stop:
            return stop
        if self._timer_start is None:
            return None
        first_step, started_at = self._timer_start
        if step > first_step and self._clock() - started_at >= 60 * self._max_minutes:
            return StopTraining(f"the time limit of {self._max_minutes:g} minutes was reached")
        return None
