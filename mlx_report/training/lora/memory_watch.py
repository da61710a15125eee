"""Predict from a training's first steps that a later, wider batch will not fit in memory."""

import mlx.core as mx

from mlx_report.integrations.mlx_lm.training import TrainCall
from mlx_report.runs.events import MEMORY_AHEAD, Note
from mlx_report.training.lora.batches import BatchLoader
from mlx_report.utils.formatting import format_bytes
from mlx_report.utils.system.memory import get_memory_limit

_WARMUP_STEPS = 1  # After the first optimizer update, until the peak is representative.


class MemoryForecaster:
    """Extrapolates peak memory from batch width, and warns once about a batch that will not fit.

    It fits a line through the last two peaks. Memory grows faster than linearly with the width,
    so the forecast errs on the low side.
    """

    def __init__(self, call: TrainCall, loader: BatchLoader) -> None:
        self._call = call
        self._loader = loader
        self._steps_seen = 0
        self._max_width = 0
        self._last_checked_width = 0
        self._last_point: tuple[int, float] | None = None  # A width, and the peak at that width.
        self._peak_before_training = 0
        self._peak_before_step = 0
        self._has_step_raised_peak = False
        self._has_warned = False

    @property
    def peak(self) -> int:
        """The peak memory in bytes, including the time before the first step."""
        return max(self._peak_before_training, mx.get_peak_memory())

    def before_step(self) -> None:
        """Record the peak so far, in order to tell a step's peak from a validation's."""
        if not self._steps_seen:  # The first validation's peak would hide that of the steps.
            self._peak_before_training = mx.get_peak_memory()
            mx.reset_peak_memory()
        self._peak_before_step = mx.get_peak_memory()

    def after_step(self, step: int, width: int) -> Note | None:
        """Record a step's batch width, and return a warning if a later batch will not fit."""
        peak = mx.get_peak_memory()
        self._steps_seen += 1
        self._max_width = max(self._max_width, width)
        if peak > self._peak_before_step:
            self._has_step_raised_peak = True
        is_warmed_up = self._steps_seen > self._call.args.grad_accumulation_steps + _WARMUP_STEPS
        if self._has_warned or not is_warmed_up or not self._has_step_raised_peak:
            return None
        if self._max_width == self._last_checked_width:
            return None
        self._last_checked_width = self._max_width
        return self._forecast(step, self._max_width, peak)

    def _forecast(self, step: int, width: int, peak: int) -> Note | None:
        """Extrapolate from a new widest batch, and look ahead for one that exceeds the limit."""
        previous_width, previous_peak = self._last_point or (0, self._estimate_fixed_memory())
        self._last_point = (width, peak)
        bytes_per_token = (peak - previous_peak) / (width - previous_width)
        limit = get_memory_limit()
        if bytes_per_token <= 0:
            return None
        width_at_limit = width + (limit.size - peak) / bytes_per_token
        if width_at_limit >= self._call.args.max_seq_length:
            return None
        remaining_steps = self._call.args.iters - step
        wider_batch = self._loader.find_wider_batch(max(width_at_limit, width), remaining_steps)
        if wider_batch is None:
            return None

        self._has_warned = True
        steps_ahead, later_width = wider_batch
        needed_bytes = peak + bytes_per_token * (later_width - width)
        message = (
            f"The batch for step {step + steps_ahead:,} has {later_width:,} tokens and will need "
            f"at least {format_bytes(needed_bytes)}, but {limit.source} is "
            f"{format_bytes(limit.size)}."
        )
        advice = "Run `mlx_report check --fit` to find settings that fit."
        return Note(kind=MEMORY_AHEAD, message=message, advice=advice, alarm=True)

    def _estimate_fixed_memory(self) -> float:
        """Return an upper bound on a step's memory without its batch.

        That is what stays allocated between steps, plus the gradients and their updates.
        """
        return float(mx.get_active_memory() + 4 * self._call.trainable_bytes)
