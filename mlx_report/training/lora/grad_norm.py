"""Measure the gradient norm of the steps that are reported, at almost no cost to the others."""

import contextlib
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_report.integrations.mlx_lm.training import TrainCall
from mlx_report.integrations.patching import patched
from mlx_report.loop.model_summary import iter_parameters

# In the optimizer's state, during a step. Older checkpoints have the last norm under this key.
_STATE_KEY = "mlx_report_grad_norm"

# The norm is measured if the trainable weights are within either of these limits.
_MAX_FRACTION = 0.02  # of the model's bytes
_MAX_BYTES = 2**20


def can_measure_grad_norm(call: TrainCall) -> bool:
    """Return whether the gradients are small enough to keep in memory until a step has ended."""
    model_bytes = sum(parameter.nbytes for parameter in iter_parameters(call.model))
    return call.trainable_bytes <= max(_MAX_FRACTION * model_bytes, _MAX_BYTES)


class GradientRecorder:
    """Gets the gradients out of mlx-lm's compiled step, through the optimizer's state.

    A norm inside the compiled step would add three kernels for each tensor to every step. The
    gradients exist anyway, so returning them adds none.
    """

    def __init__(self, call: TrainCall) -> None:
        self._optimizer = call.optimizer
        self._optimizer.state.pop(_STATE_KEY, None)
        # A compiled function can only replace arrays that are already in the state.
        self._placeholders = []
        if can_measure_grad_norm(call):
            self._placeholders = [
                mx.array(0) for _ in tree_flatten(call.model.trainable_parameters())
            ]

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Make each update in the block leave its gradients in the optimizer's state."""
        original_update = self._optimizer.update

        def update(model: Any, gradients: Any) -> None:
            original_update(model, gradients)
            if self._placeholders:
                self._optimizer.state[_STATE_KEY] = [array for _, array in tree_flatten(gradients)]

        with patched(self._optimizer, update=update):
            yield

    def before_step(self) -> None:
        """Make room for the next step's gradients. Call this after any checkpoint."""
        if self._placeholders:
            self._optimizer.state[_STATE_KEY] = list(self._placeholders)

    def after_step(self, *, wants_norm: bool) -> float | None:
        """Release the step's gradients. Return their norm if it is wanted and can be measured."""
        gradients = self._optimizer.state.pop(_STATE_KEY, None)
        if gradients is None or not wants_norm:
            return None
        joined = mx.concatenate([gradient.reshape(-1) for gradient in gradients])
        norm: float = mx.linalg.norm(joined.astype(mx.float32)).item()
        return norm
