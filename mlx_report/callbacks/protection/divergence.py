"""Telling when training has gone wrong for good."""

import math
from typing import Any

from mlx_report.utils.messages import warn
from mlx_report.utils.training_callback import StopTraining
from mlx_report.utils.weights import compute_checksums, find_non_finite, get_trainable_weights

MOST_IN_A_ROW = 10


class DivergenceDetector:
    """Tells divergence from a non-finite loss that does no harm.

    A skipped batch or a masked infinity can make a loss NaN, and a running mean then stays NaN. So
    a run has diverged only if its weights are not finite, or if they have stopped changing.

    Args:
        model: Without one, a long series of non-finite losses counts as divergence.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._in_a_row = 0
        self._unchecked: tuple[int, float] | None = None
        self._checksums: dict[str, int] | None = None  # of the weights, early in the series
        self._has_warned = False

    def record_loss(self, step: int, loss: float) -> None:
        if math.isfinite(loss):
            self._in_a_row = 0
            self._checksums = None
        else:
            self._in_a_row += 1
            self._unchecked = (step, loss)

    def stop_if_diverged(self, step: int) -> None:
        """Raise `StopTraining` if a non-finite loss has damaged the weights, or halted training."""
        if self._unchecked is None:
            return
        loss_step, loss = self._unchecked
        self._unchecked = None
        problem = f"the training loss is {loss} at step {loss_step}"
        if self._model is not None:
            stop_if_spoiled(self._model, step)
            if self._in_a_row < 2:
                return
            if self._checksums is None:
                self._checksums = compute_checksums(get_trainable_weights(self._model))
                return
        if self._in_a_row < MOST_IN_A_ROW:
            return
        problem += f", as in the {MOST_IN_A_ROW - 1} reports before"
        if self._model is None or self._checksums == compute_checksums(
            get_trainable_weights(self._model)
        ):
            raise StopTraining(problem, "diverged")
        self._in_a_row = 0
        self._checksums = None
        if not self._has_warned:
            self._has_warned = True
            warn(f"{problem}. The weights are finite and still changing, so training continues")


def stop_if_spoiled(model: Any, step: float | None) -> None:
    """Raise `StopTraining` if a trainable weight is not finite. It reads every one."""
    if name := find_non_finite(get_trainable_weights(model)):
        raise StopTraining(f"the weights {name} are not finite{_at(step)}", "diverged")


def stop_if_not_finite(loss: float, step: float | None) -> None:
    if not math.isfinite(loss):
        raise StopTraining(f"the training loss is {loss}{_at(step)}", "diverged")


def _at(step: float | None) -> str:
    return "" if step is None else f" at step {step}"
