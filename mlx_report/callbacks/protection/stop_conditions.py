"""One rank's reasons to stop training early."""

import math
from collections.abc import Callable
from typing import Any

from mlx_report.callbacks.protection.divergence import DivergenceDetector
from mlx_report.callbacks.protection.monitoring import Patience
from mlx_report.utils.metrics import find_loss_key
from mlx_report.utils.training_callback import StopTraining


class Stops:
    """Divergence, a request, patience and the time limit, in that order."""

    def __init__(self, model: Any, patience: Patience, max_minutes: float | None) -> None:
        self._losses, self._patience = DivergenceDetector(model), patience
        self._max_minutes = max_minutes or math.inf
        self._requested: StopTraining | None = None
        self._first: tuple[int, float] | None = None  # the step and the time at which it began

    def begin(self, step: int, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._first = self._first or (step, clock())

    def request(self, stop: StopTraining) -> None:
        self._requested = self._requested or stop

    def note_losses(self, step: int, values: dict[str, float]) -> None:
        if (key := find_loss_key(values, "train")) is not None:
            self._losses.record_loss(step, values[key])

    def reason(self, step: int) -> StopTraining | None:
        try:
            self._losses.stop_if_diverged(step)
            if self._requested is not None:
                return self._requested
            self._patience.stop_if_exhausted()
        except StopTraining as stop:
            return stop
        first_step, began = self._first or (step, math.inf)
        if step > first_step and self._clock() - began >= 60 * self._max_minutes:
            return StopTraining(f"the time limit of {self._max_minutes:g} minutes was reached")
        return None
