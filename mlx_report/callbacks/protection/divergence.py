"""Detecting that training has diverged, from non-finite losses and weights."""

import math
from typing import Any

from mlx_report.utils.messages import warn
from mlx_report.utils.training_callback import StopTraining
from mlx_report.utils.weights import compute_checksums, find_non_finite, get_trainable_weights

MAX_NON_FINITE_LOSSES = 10  # in a row


class DivergenceDetector:
    """Distinguishes divergence from a harmless non-finite loss.

    A skipped batch or a masked infinity can make a loss NaN, and a running mean then stays NaN. So
    a run has diverged only if its weights are not finite, or if they have stopped changing.

    Args:
        model: The model in training. With None, a long series of non-finite losses counts as
            divergence.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._non_finite_count = 0  # in a row
        self._unchecked_loss: tuple[int, float] | None = None  # a step and its non-finite loss
        self._checksums: dict[str, int] | None = None  # of the weights, early in the series
        self._has_warned = False

    def record_loss(self, step: int, loss: float) -> None:
        """Record a training loss, for the next call of `stop_if_diverged` to check."""
        if math.isfinite(loss):
            self._non_finite_count = 0
            self._checksums = None
        else:
            self._non_finite_count += 1
            self._unchecked_loss = (step, loss)

    def stop_if_diverged(self, step: int) -> None:
        """Raise `StopTraining` if a non-finite loss has damaged the weights, or halted training."""
        if self._unchecked_loss is None:
            return
        loss_step, loss = self._unchecked_loss
        self._unchecked_loss = None
        problem = f"the training loss is {loss} at step {loss_step}"
        if self._model is not None:
            stop_if_weights_not_finite(self._model, step)
            if self._non_finite_count < 2:
                return
            if self._checksums is None:
                self._checksums = self._compute_checksums()
                return
        if self._non_finite_count < MAX_NON_FINITE_LOSSES:
            return
        problem += f", as in the {MAX_NON_FINITE_LOSSES - 1} reports before"
        if self._model is None or self._checksums == self._compute_checksums():
            raise StopTraining(problem, "diverged")
        self._non_finite_count = 0
        self._checksums = None
        if not self._has_warned:
            self._has_warned = True
            warn(f"{problem}. The weights are finite and still changing, so training continues")

    def _compute_checksums(self) -> dict[str, int]:
        return compute_checksums(get_trainable_weights(self._model))


def stop_if_weights_not_finite(model: Any, step: float | None) -> None:
    """Raise `StopTraining` if a trainable weight is not finite. This reads all of them."""
    name = find_non_finite(get_trainable_weights(model))
    if name:
        raise StopTraining(f"the weights {name} are not finite{_format_at_step(step)}", "diverged")


def stop_if_loss_not_finite(loss: float, step: float | None) -> None:
    """Raise `StopTraining` if the training loss is NaN or infinite."""
    if not math.isfinite(loss):
        raise StopTraining(f"the training loss is {loss}{_format_at_step(step)}", "diverged")


def _format_at_step(step: float | None) -> str:
    return "" if step is None else f" at step {step}"
