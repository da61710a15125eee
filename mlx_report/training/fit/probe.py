"""The child process that measures the memory and time of one set of training settings.

It is a separate process so that all of its memory is released afterwards. It tries wider and
wider batches, up to the run's widest, and stops before one could exceed the memory limit. A
batch's width is its padded sequence length.
"""

import itertools
import os
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import mlx.core as mx
import msgspec

from mlx_report.data.answer_separators import set_answer_separators
from mlx_report.data.held_out import TokenizedSample
from mlx_report.evaluation.datasets import Dataset
from mlx_report.integrations.mlx_lm import hooks
from mlx_report.integrations.mlx_lm.compatibility import TrainerMismatchError
from mlx_report.integrations.mlx_lm.fusing import count_bytes
from mlx_report.integrations.mlx_lm.losses import EncodedRow, LossCalculator
from mlx_report.integrations.mlx_lm.models import open_model
from mlx_report.integrations.mlx_lm.settings import LoraTrainingConfig
from mlx_report.integrations.mlx_lm.training import TrainCall
from mlx_report.training.eval_callback import describe_failure
from mlx_report.training.fit.estimates import CostCurve, CostEstimate, ProbeRequest
from mlx_report.training.lora.grad_norm import GradientRecorder
from mlx_report.training.lora.preflight import count_optimizer_arrays
from mlx_report.training.lora.validation import Validator

_MIN_WIDTH = 9
_MAX_REPORTED_ROWS = 100
_PROBE_ITERS = 1000  # More steps than the probe ever takes.
_BASELINE_VALIDATIONS = 3  # Evaluating the baselines takes about as long as this many validations.


def main() -> None:
    """Read a request from the first path on the command line, and write its cost to the second."""
    request_file, result_file = map(Path, sys.argv[1:])
    request = msgspec.json.decode(request_file.read_bytes(), type=ProbeRequest)
    try:
        cost = measure_cost(LoraTrainingConfig.from_values(request.settings), request.limit)
    except TrainerMismatchError as error:
        cost = CostEstimate(error=str(error))
    except (OSError, ValueError) as error:
        cause = describe_failure(error)
        cost = CostEstimate(error=f"mlx-lm cannot train with these settings: {cause}")
    result_file.write_bytes(msgspec.json.encode(cost))
    os._exit(0)  # Nothing is left to save, and freeing a model takes seconds.


def measure_cost(config: LoraTrainingConfig, limit: float) -> CostEstimate:
    """Load the model with mlx-lm and measure real steps, staying within `limit` bytes."""
    with open_model(config.model, trusted=config.trust_remote_code, lazy=True) as model:
        model_bytes = count_bytes(model)
    if model_bytes > limit:
        return CostEstimate(peak=model_bytes, resident=model_bytes, is_lower_bound=True)

    costs: list[CostEstimate] = []

    def probe(call: TrainCall) -> None:
        costs.append(_Probe(call, config, limit).run())

    overrides = {
        # Accumulating two steps needs as much memory as any number, since only the sum is kept.
        "grad_accumulation_steps": min(config.steps_per_update, 2),
        "iters": _PROBE_ITERS,
    }
    hooks.run(config.to_mlx_lm_args() | overrides, probe, print)
    return costs[0]


class _MemorySampler:
    """Samples MLX's memory during a block, including the cached buffers that its peak omits.

    Attributes:
        peak_with_cache: The most memory that MLX held, in bytes.
    """

    def __enter__(self) -> Self:
        mx.clear_cache()
        mx.reset_peak_memory()
        self.peak_with_cache = 0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self._thread.start()
        return self

    def _sample(self) -> None:
        while not self._done.wait(0.002):
            memory = mx.get_active_memory() + mx.get_cache_memory()
            self.peak_with_cache = max(self.peak_with_cache, memory)

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self.peak_with_cache = max(self.peak_with_cache, mx.get_peak_memory())


class _BatchCosts:
    """The memory and time of one kind of batch, such as a training batch, by its width."""

    def __init__(self, resident_bytes: float) -> None:
        self.peak = CostCurve(resident_bytes)
        self.with_cache = CostCurve(resident_bytes)
        self.seconds = CostCurve()

    def record(self, width: int, sampler: _MemorySampler, seconds: float) -> None:
        """Add the costs of the batch that has just been run."""
        self.peak.points.append((width, mx.get_peak_memory()))
        self.with_cache.points.append((width, sampler.peak_with_cache))
        self.seconds.points.append((width, seconds))


class _Probe:
    """Measures real training steps on random tokens, and real validations on held-out rows."""

    def __init__(self, call: TrainCall, config: LoraTrainingConfig, limit: float) -> None:
        self._call = call
        self._config = config
        self._limit = limit
        self._batch_widths, self._row_lengths = _preview_first_epoch(call, config.iters)
        self._dataset = _build_validation_dataset(call, config)

        copies = 1 + count_optimizer_arrays(config.optimizer)  # The 1 is the gradient.
        if config.steps_per_update > 1:
            copies += 1  # The accumulated gradient.
        self._resident_bytes = mx.get_active_memory() + copies * call.trainable_bytes
        self._train_costs = _BatchCosts(self._resident_bytes)
        self._validation_costs = _BatchCosts(self._resident_bytes)
        self._few_shot_costs = _BatchCosts(self._resident_bytes)
        self._step_seconds: list[float] = []
        self._gradients = GradientRecorder(call)

    def run(self) -> CostEstimate:
        """Measure training, validation and few-shot batches, and estimate the whole run's cost."""
        resident = self._resident_bytes
        if resident > self._limit:
            return CostEstimate(peak=resident, resident=resident, is_lower_bound=True)

        max_width = max(self._batch_widths)
        with self._gradients.recording():
            self._call.train_on_batches(self._iter_train_batches(max_width), self._record_step_time)
        widest_batches = [(self._train_costs, max_width)]
        # A batch of few-shot rows has more than one only if that fits under the peak.
        for costs, samples, batch_size in (
            (self._validation_costs, self._dataset.samples, self._call.args.batch_size),
            (self._few_shot_costs, self._dataset.few_shot, 1),
        ):
            if samples:
                full_width = self._measure_forward_passes(samples, batch_size, costs)
                widest_batches.append((costs, full_width))

        step_seconds = statistics.fmean(map(self._train_costs.seconds.estimate, self._batch_widths))
        longest_first = sorted(self._row_lengths.items(), key=lambda row: -row[1])
        return CostEstimate(
            peak=max(costs.peak.estimate(width) for costs, width in widest_batches),
            with_cache=max(costs.with_cache.estimate(width) for costs, width in widest_batches),
            resident=resident,
            widest=max_width,
            measured_to=self._train_costs.peak.max_width,
            seconds_per_step=step_seconds,
            seconds=step_seconds * self._config.iters + self._estimate_validation_seconds(),
            longest_rows=longest_first[:_MAX_REPORTED_ROWS],
            rows=len(self._row_lengths),
        )

    def _estimate_validation_seconds(self) -> float:
        """Estimate the total time of the run's validations and baselines."""
        batch_size = self._call.args.batch_size
        lengths = [len(sample.tokens) + 1 for sample in self._dataset.samples]
        starts = range(0, len(lengths), batch_size)
        widths = [max(lengths[start : start + batch_size]) for start in starts]
        periodic = self._config.iters // max(self._config.steps_per_eval, 1)
        validations = 2 + periodic + _BASELINE_VALIDATIONS  # The 2 are the first and the last.
        return validations * sum(map(self._validation_costs.seconds.estimate, widths))

    def _iter_trial_widths(self, max_width: int, memory: CostCurve) -> Iterator[int]:
        """Yield growing widths to try: at most double the last, and less if that might not fit.

        The caller must add each width's measurement to `memory` before it asks for the next.
        """
        width = min(_MIN_WIDTH, max_width)
        while width > memory.max_width:
            yield width
            width = min(2 * width - 1, max_width)
            while width > memory.max_width and memory.upper_bound(width) > self._limit:
                width -= max((width - memory.max_width) // 4, 1)
            if width < min(1.2 * memory.max_width, max_width):
                return  # So small an increase would show nothing new.

    def _iter_train_batches(self, max_width: int) -> Iterator[Any]:
        """Yield wider and wider random batches for mlx-lm to train on, and record their costs."""
        batch_size = self._call.args.batch_size
        steps_per_update = self._call.args.grad_accumulation_steps
        for width in self._iter_trial_widths(max_width, self._train_costs.with_cache):
            tokens = mx.random.randint(1, 100, (batch_size, width))
            batch = (tokens, mx.array([[0, width - 1]] * batch_size))
            with _MemorySampler() as sampler:
                # The first update at a width compiles, and the very first has no optimizer state.
                for _ in range(2):
                    self._step_seconds.clear()
                    for _ in range(steps_per_update):
                        self._gradients.before_step()
                        yield batch
                        self._gradients.after_step(wants_norm=False)
            self._train_costs.record(width, sampler, statistics.fmean(self._step_seconds))

    def _record_step_time(self, train_info: dict[str, Any]) -> None:
        self._step_seconds.append(1 / train_info["iterations_per_second"])

    def _measure_forward_passes(
        self, samples: list[TokenizedSample], batch_size: int, costs: _BatchCosts
    ) -> int:
        """Record the cost of the loss on longer and longer suffixes of the longest samples.

        Args:
            samples: Sorted by length.

        Returns:
            The width of the longest sample as a whole.
        """
        full_width = len(samples[-1].tokens) + 1
        longest_samples = samples[-max(batch_size, 2) :]
        for width in self._iter_trial_widths(full_width, costs.with_cache):
            rows = [_drop_prefix(sample.encoded, full_width - width) for sample in longest_samples]
            with _MemorySampler() as sampler:
                start_time = time.perf_counter()
                self._compute_losses([row for row in rows if len(row.tokens) > 1], batch_size)
                seconds = time.perf_counter() - start_time
            costs.record(width, sampler, seconds)
        return full_width

    def _compute_losses(self, rows: list[EncodedRow], batch_size: int) -> None:
        """Score the last `batch_size` rows, after the prefix that all the rows share."""
        call = self._call
        if rows:
            calculator = LossCalculator(
                call.model, call.profile, rows, max_length=self._dataset.max_length
            )
            with call.eval_mode():
                calculator.run_batch(rows[-batch_size:])


def _drop_prefix(row: EncodedRow, count: int) -> EncodedRow:
    """Remove a row's first `count` tokens, and shift its positions to match."""
    return EncodedRow(
        tokens=row.tokens[count:],
        masked=max(row.masked - count, 1),
        answer_start=max(row.answer_start - count, 1),
        answer_end=max(row.answer_end - count, 1),
    )


def _preview_first_epoch(call: TrainCall, iters: int) -> tuple[list[int], dict[int, int]]:
    """Return the widths of the first epoch's batches, and their rows' lengths by line number."""
    widths = []
    row_lengths = {}
    lines: list[int] = []  # The iterator appends each batch's line numbers to this.
    batches = call.batches("train", loop=False, drawn=lines)
    for tokens, ranges in itertools.islice(batches, max(iters, 1)):
        widths.append(tokens.shape[1])
        for line, (_, length) in zip(lines, ranges.tolist(), strict=True):
            row_lengths[line] = length
        lines.clear()
    return widths, row_lengths


def _build_validation_dataset(call: TrainCall, config: LoraTrainingConfig) -> Dataset:
    """Return the samples that the run will validate on."""
    set_answer_separators(call.sources.values(), config.answer_after, call.tokenizer)
    return Validator(call, config).build_dataset(None, [])


if __name__ == "__main__":
    main()
