"""Seeing from a training's first steps that a later batch will not fit the memory."""

import mlx.core as mx

from mlx_report.integrations.mlx_lm.training import TrainCall
from mlx_report.loop.model_summary import iter_parameters
from mlx_report.runs.events import MEMORY_AHEAD, Note
from mlx_report.training.lora.batches import Batches
from mlx_report.utils.formatting import format_bytes
from mlx_report.utils.system.memory import get_memory_limit

_STEPS_TO_SETTLE = 1


class MemoryWatch:
    """It draws a line through two peaks. Memory grows faster, so it errs on the low side."""

    def __init__(self, call: TrainCall, batches: Batches) -> None:
        self._call, self._batches = call, batches
        self._steps = self._widest = self._looked_at = self._earlier_peak = 0
        self._points: list[tuple[int, float]] = []
        self._peak_before, self._is_of_a_step, self._has_told = 0, False, False

    def before_step(self) -> None:
        if not self._steps:  # The first validation's peak would hide that of the steps.
            self._earlier_peak = mx.get_peak_memory()
            mx.reset_peak_memory()
        self._peak_before = mx.get_peak_memory()

    @property
    def peak(self) -> int:
        return max(self._earlier_peak, mx.get_peak_memory())

    def after_step(self, step: int, width: int) -> Note | None:
        """Once at most, a warning of a batch that is still to come."""
        peak = mx.get_peak_memory()
        self._steps, self._widest = self._steps + 1, max(self._widest, width)
        self._is_of_a_step |= peak > self._peak_before  # and not of a validation
        has_settled = self._steps > self._call.args.grad_accumulation_steps + _STEPS_TO_SETTLE
        if (
            self._has_told
            or not (has_settled and self._is_of_a_step)
            or self._widest == self._looked_at
        ):
            return None
        self._looked_at = self._widest
        self._points = [*(self._points or [(0, self._without_a_batch())]), (self._widest, peak)]
        (narrow, low), (wide, high) = self._points[-2:]
        slope, limit = (high - low) / (wide - narrow), get_memory_limit()
        if (
            slope <= 0
            or (most := wide + (limit.size - high) / slope) >= self._call.args.max_seq_length
        ):
            return None
        found = self._batches.first_wider_than(max(most, wide), self._call.args.iters - step)
        if found is None:
            return None
        self._has_told, (later, width) = True, found
        message = (
            f"The batch of step {step + later:,} has {width:,} tokens, and will need at least "
            f"{format_bytes(high + slope * (width - wide))}, where {limit.source} is "
            f"{format_bytes(limit.size)}."
        )
        return Note(
            MEMORY_AHEAD, message, "`mlx_report check --fit` finds settings that fit.", True
        )

    def _without_a_batch(self) -> float:
        """At most: what stays between steps, with the gradients and their updates."""
        trained = sum(each.nbytes for each in iter_parameters(self._call.model) if each.trainable)
        return float(mx.get_active_memory() + 4 * trained)
