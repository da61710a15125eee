"""The child process that measures one set of settings, so that its memory is given back whole.

It climbs from narrow batches to the run's widest, and stops before one could pass the limit.
"""

import itertools
import os
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import msgspec

from mlx_report.data.answer_separators import set_answer_separators
from mlx_report.data.held_out import TokenizedSample
from mlx_report.evaluation.datasets import Dataset
from mlx_report.evaluation.models import TrainingModel
from mlx_report.integrations.mlx_lm import hooks
from mlx_report.integrations.mlx_lm.fusing import count_bytes
from mlx_report.integrations.mlx_lm.losses import EncodedRow
from mlx_report.integrations.mlx_lm.models import open_model
from mlx_report.integrations.mlx_lm.settings import LoraTrainingConfig
from mlx_report.integrations.mlx_lm.training import TrainCall
from mlx_report.loop.model_summary import iter_parameters
from mlx_report.training.fit.estimates import CostEstimate, Growth, Request
from mlx_report.training.lora.preflight import MOMENTS
from mlx_report.training.lora.reports import measuring_grad_norm
from mlx_report.training.lora.validation import Validator
from mlx_report.utils.messages import UsageError, describe_error

_NARROWEST = 9
_LONGEST_ROWS, _ENOUGH_STEPS = 100, 1000
_CONTROLS = 3  # validations' worth


def main() -> None:
    request_file, result_file = map(Path, sys.argv[1:])
    request = msgspec.json.decode(request_file.read_bytes(), type=Request)
    try:
        result = measure(LoraTrainingConfig.from_values(request.settings), request.limit)
    except (OSError, ValueError) as error:
        result = CostEstimate(
            error=str(error) if isinstance(error, UsageError) else describe_error(error)
        )
    result_file.write_bytes(msgspec.json.encode(result))
    os._exit(0)  # Nothing is left to save, and freeing a model takes seconds.


def measure(training_config: LoraTrainingConfig, limit: float) -> CostEstimate:
    with open_model(
        training_config.model, trusted=training_config.trust_remote_code, lazy=True
    ) as model:
        weights = count_bytes(model)
    if weights > limit:
        return CostEstimate(peak=weights, resident=weights, is_a_lower_bound=True)
    results: list[CostEstimate] = []
    # Two steps to an update need the memory of any number, since only their sum is kept.
    own = {
        "grad_accumulation_steps": min(training_config.steps_per_update, 2),
        "iters": _ENOUGH_STEPS,
    }
    settings = training_config.to_mlx_lm_args() | own
    hooks.run(
        settings, lambda call: results.append(_Probe(call, training_config, limit).run()), print
    )
    return results[0]


class _Probe:
    """Real steps and validations, the steps on batches of random tokens."""

    def __init__(self, call: TrainCall, training_config: LoraTrainingConfig, limit: float) -> None:
        self._call, self._training_config, self._limit = call, training_config, limit
        self._widths, self._rows = _batches_to_come(call, training_config.iters)
        self._dataset = _dataset_of(call, training_config)
        trained = sum(each.nbytes for each in iter_parameters(call.model) if each.trainable)
        copies = (
            1
            + MOMENTS.get(training_config.optimizer.lower(), 2)
            + (training_config.steps_per_update > 1)
        )
        self._least = mx.get_active_memory() + copies * trained
        self._training, self._validating, self._prompting = (_Costs(self._least) for _ in range(3))
        self._step_seconds = list[float]()

    def run(self) -> CostEstimate:
        if self._least > self._limit:
            return CostEstimate(peak=self._least, resident=self._least, is_a_lower_bound=True)
        widest = max(self._widths)
        samples = self._dataset.samples
        with measuring_grad_norm(self._call):
            self._call.train_on_batches(self._batches(widest), self._after_step)
        ends = [(self._training, widest)]
        for costs, examples in (
            (self._validating, samples),
            (self._prompting, self._dataset.few_shot),
        ):
            if examples:
                ends.append((costs, self._climb_through(examples, costs)))
        size, lengths = self._dataset.batch_size, [len(each.tokens) + 1 for each in samples]
        batches = (max(lengths[at : at + size]) for at in range(0, len(lengths), size))
        validations = (
            2
            + _CONTROLS
            + self._training_config.iters // max(self._training_config.steps_per_eval, 1)
        )
        step = statistics.fmean(map(self._training.seconds.at, self._widths))
        return CostEstimate(
            peak=max(costs.peak.at(width) for costs, width in ends),
            with_cache=max(costs.held.at(width) for costs, width in ends),
            resident=self._least,
            widest=widest,
            measured_to=self._training.peak.widest,
            seconds_per_step=step,
            seconds=step * self._training_config.iters
            + validations * sum(map(self._validating.seconds.at, batches)),
            longest_rows=sorted(self._rows.items(), key=lambda each: -each[1])[:_LONGEST_ROWS],
            rows=len(self._rows),
        )

    def _rungs(self, widest: int, held: Growth) -> Iterator[int]:
        """Each twice the last at most, or less where only that is sure to fit."""
        width = min(_NARROWEST, widest)
        while width > held.widest:
            yield width
            width = min(2 * width - 1, widest)
            while width > held.widest and held.at_most(width) > self._limit:
                width -= max((width - held.widest) // 4, 1)
            if width < min(1.2 * held.widest, widest):  # So small a rung would tell nothing.
                return

    def _batches(self, widest: int) -> Iterator[Any]:
        size, accumulation = self._call.args.batch_size, self._call.args.grad_accumulation_steps
        for width in self._rungs(widest, self._training.held):
            tokens = mx.random.randint(1, 100, (size, width))
            batch = tokens, mx.array([[0, width - 1]] * size)
            with _Watch() as watch:
                # The first round at a width compiles, and the very first has no optimizer state.
                for _ in range(2):
                    self._step_seconds.clear()
                    yield from [batch] * accumulation
            self._training.add(width, watch, statistics.fmean(self._step_seconds))

    def _after_step(self, train_info: dict[str, Any]) -> None:
        self._step_seconds.append(1 / train_info["iterations_per_second"])

    def _climb_through(self, examples: list[TokenizedSample], costs: "_Costs") -> int:
        """On the ends of the longest of them, ever longer. Returns their whole width."""
        batching = self._dataset.batching
        widest = len(examples[-1].tokens) + 1
        size = batching.rows_at_once(widest - 1)
        for width in self._rungs(widest, costs.held):
            cut = widest - width
            rows = [_without_its_start(each.encoded, cut) for each in examples[-max(size, 2) :]]
            with _Watch() as watch:
                began = time.perf_counter()
                TrainingModel(self._call, size).tally(
                    [each for each in rows if each.tokens[1:]], batching, ""
                )
                seconds = (time.perf_counter() - began) * min(size / len(rows), 1)
            costs.add(width, watch, seconds)
        return widest


class _Costs:
    """Of one kind of batch, by its width."""

    def __init__(self, least: float) -> None:
        self.peak, self.held, self.seconds = Growth(least), Growth(least), Growth()

    def add(self, width: int, watch: "_Watch", seconds: float) -> None:
        self.peak.points.append((width, mx.get_peak_memory()))
        self.held.points.append((width, watch.highest))
        self.seconds.points.append((width, seconds))


def _without_its_start(row: EncodedRow, cut: int) -> EncodedRow:
    return EncodedRow(row.tokens[cut:], *(max(place - cut, 1) for place in row[1:]))


class _Watch:
    """The most that MLX holds, with the freed buffers that its own peak leaves out."""

    def __enter__(self) -> "_Watch":
        mx.clear_cache()
        mx.reset_peak_memory()
        self.highest, self._done = 0, threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self._thread.start()
        return self

    def _sample(self) -> None:
        while not self._done.wait(0.002):
            self.highest = max(self.highest, mx.get_active_memory() + mx.get_cache_memory())

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self.highest = max(self.highest, mx.get_peak_memory())


def _batches_to_come(call: TrainCall, iters: int) -> tuple[list[int], dict[int, int]]:
    """The width of each in the first epoch, and the tokens of each of their rows, by number."""
    numbers, widths, rows = list[int](), [], dict[int, int]()
    for tokens, ranges in itertools.islice(
        call.batches("train", loop=False, drawn=numbers), max(iters, 1)
    ):
        widths.append(tokens.shape[1])
        rows |= {
            number: length for number, (_, length) in zip(numbers, ranges.tolist(), strict=True)
        }
        numbers.clear()
    return widths, rows


def _dataset_of(call: TrainCall, training_config: LoraTrainingConfig) -> Dataset:
    """Return the rows that the run will validate on."""
    set_answer_separators(call.sources.values(), training_config.answer_after, call.tokenizer)
    return Validator(call, training_config).dataset(None, [])


if __name__ == "__main__":
    main()
