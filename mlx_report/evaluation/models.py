"""The `Model` protocol, and the models that run through mlx-lm: loaded, or in training."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib import metadata
from typing import Any, Protocol

import mlx.core as mx
from msgspec import structs

from mlx_report.data.held_out import TokenizedSample
from mlx_report.data.leaks import RowHashes
from mlx_report.evaluation.batching import BatchSize, Progress, Work, run_batches
from mlx_report.evaluation.cache import ResultCache
from mlx_report.evaluation.datasets import Dataset, Selection, load_dataset
from mlx_report.evaluation.outputs import ModelOutput, parse_output
from mlx_report.evaluation.tasks import Task
from mlx_report.integrations.base_model import identify_base
from mlx_report.integrations.mlx_lm import models as mlx_lm_models
from mlx_report.integrations.mlx_lm.generation import GreedyGenerator
from mlx_report.integrations.mlx_lm.losses import EncodedRow, LossCalculator, RowStats, TokenStats
from mlx_report.integrations.mlx_lm.models import TrainableNetwork
from mlx_report.integrations.mlx_lm.network_profile import NetworkProfile
from mlx_report.runs.base_model import BaseFingerprint, find_base_differences
from mlx_report.runs.results import ExampleLoss, ResultFingerprint
from mlx_report.runs.weights import Weights
from mlx_report.utils.config import hash_json
from mlx_report.utils.system.memory import get_batch_memory
from mlx_report.utils.training_config import TrainingConfig

_PROMPT_END = 12  # tokens, enough for a marker that opens a thinking block
_MIN_BATCH_MEMORY = 2**23  # bytes, which are negligible beside those of Python itself


class Model(Protocol):
    """Anything that can be evaluated. `label` names the work in a progress bar."""

    def loss(self, samples: Sequence[Any], task: Task, label: str) -> list[ExampleLoss]:
        """Compute the samples' losses, in the order of their file. A server returns none."""

    def generate(
        self, samples: Sequence[Any], task: Task, label: str, losses: Sequence[ExampleLoss] = ()
    ) -> list[ModelOutput]:
        """Answer each sample's prompt, greedily. The samples' `losses` may save some work."""


def compute_sample_losses(
    samples: Sequence[TokenizedSample], compute_stats: Callable[[list[EncodedRow]], list[RowStats]]
) -> list[ExampleLoss]:
    """Compute each sample's loss, and that of its rejected answer if it has one."""
    row_stats = compute_stats([sample.encoded for sample in samples])
    losses = [sample.to_loss(sums) for sample, sums in zip(samples, row_stats, strict=True)]
    rejected = {index: sample.rejected for index, sample in enumerate(samples) if sample.rejected}
    if rejected:
        row_stats = compute_stats([sample.encoded for sample in rejected.values()])
        for (index, sample), sums in zip(rejected.items(), row_stats, strict=True):
            losses[index] = structs.replace(losses[index], rejected=sample.to_loss(sums).answer)
    return sorted(losses, key=lambda loss: loss.line)


class MLXModel:
    """One of mlx-lm's networks. A subclass says how much memory its batches may take.

    Args:
        name: What to call it in a progress bar. With None, no bar is shown.
        cache: Where its results are kept, if its weights do not change.
        on_progress: Called after each forward pass or batch.
    """

    def __init__(
        self,
        name: str | None,
        cache: ResultCache | None,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self.name = name
        self._cache = cache
        self._on_progress = on_progress
        self._progress: Progress | None = None

    @property
    def network(self) -> Any:
        """The `mlx.nn.Module` to run."""
        raise NotImplementedError

    @property
    def profile(self) -> NetworkProfile:
        """What the network needs for a batch."""
        raise NotImplementedError

    def _get_batch_memory(self) -> float:
        return get_batch_memory()

    def _eval_mode(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def track(self, label: str) -> Progress:
        """Return the progress of one piece of this model's work."""
        name = self.name and f"{self.name}: {label}"
        self._progress = Progress(name, self._on_progress, previous=self._progress)
        return self._progress

    def map(
        self,
        kind: Any,
        inputs: Sequence[Any],
        batch_size: BatchSize,
        work: Work,
        progress: Progress,
    ) -> list[Any]:
        """Run `work` on the inputs in batches, and return a result for each input.

        `kind` names the work in a cache key. It, the inputs and the results must fit in JSON.
        """

        def work_and_free(batch: list[Any]) -> list[Any]:
            results = work(batch)
            mx.clear_cache()  # The next batch has other shapes, and could reuse few buffers.
            return results

        with self._eval_mode():
            if self._cache is not None:
                keys = [hash_json((kind, item)) for item in inputs]
                return self._cache.map(keys, inputs, batch_size, work_and_free, progress)
            batches = progress.track(run_batches(inputs, batch_size, work_and_free), len(inputs))
            return [result for batch in batches for result in batch]

    def loss(self, samples: Sequence[TokenizedSample], task: Task, label: str) -> list[ExampleLoss]:
        return compute_sample_losses(
            samples, lambda rows: self._compute_row_stats(rows, task.dataset.max_length, label)
        )

    def generate(
        self,
        samples: Sequence[TokenizedSample],
        task: Task,
        label: str,
        losses: Sequence[ExampleLoss] = (),
    ) -> list[ModelOutput]:
        template = task.dataset.template
        options = task.scoring.template_options
        prompts = [
            sample.prompt_tokens
            if options is None or sample.row.text is not None
            else template.encode_prompt(sample.row.prompt_turns, sample.row.tools, **options)
            for sample in samples
        ]
        answers = self._find_exact_answers(samples, prompts, task, losses)
        missing = [index for index in range(len(samples)) if index not in answers]
        generated = self.complete(
            [prompts[index] for index in missing], template.stop_tokens, task.max_tokens, label
        )
        answers.update(zip(missing, generated, strict=True))
        return [
            parse_output(
                template.tokenizer.decode(answers[index]),
                template,
                stopped=len(answers[index]) < task.max_tokens,
                prompt_end=template.tokenizer.decode(prompts[index][-_PROMPT_END:]),
                tools=sample.row.tools,
            )
            for index, sample in enumerate(samples)
        ]

    def _find_exact_answers(
        self,
        samples: Sequence[TokenizedSample],
        prompts: list[list[int]],
        task: Task,
        losses: Sequence[ExampleLoss],
    ) -> dict[int, list[int]]:
        """Return, by index, the answers that the losses already prove.

        If each token of the expected answer was the argmax, greedy decoding gives that answer.
        """
        exact = {
            (loss.id, loss.tokenization)
            for loss in losses
            if loss.answer and loss.answer.is_whole and loss.answer.correct == loss.answer.tokens
        }
        if not exact or not self.profile.is_same_with_cache:
            return {}
        stops = task.dataset.template.stop_tokens
        answers = {}
        for index, sample in enumerate(samples):
            if (sample.id, sample.tokenization) in exact and prompts[index] == sample.prompt_tokens:
                expected = sample.answer_tokens
                answer = list(itertools.takewhile(lambda token: token not in stops, expected))
                if len(answer) < len(expected):  # Otherwise nothing shows that it would stop.
                    answers[index] = answer[: task.max_tokens]
        return answers

    def _compute_row_stats(
        self, rows: Sequence[EncodedRow], max_length: int, label: str
    ) -> list[RowStats]:
        """Sum each row's token losses, over its unmasked tokens and over its answer alone."""
        calculator = LossCalculator(
            self.network, self.profile, rows, max_length=max_length, memory=self._get_batch_memory()
        )

        def work(batch: list[EncodedRow]) -> list[Any]:
            row_stats = calculator.run_batch(batch).row_stats
            return [[(str(nll), *counts) for nll, *counts in sums] for sums in row_stats]

        def parse(nll: str, tokens: int, correct: int) -> TokenStats:  # JSON has no infinity.
            return TokenStats(math.inf if nll == "nan" else float(nll), tokens, correct)

        results = _map_shortest_first(
            rows,
            lambda row: len(row.tokens),
            lambda rows: self.map("losses", rows, calculator.count_batch, work, self.track(label)),
        )
        return [RowStats(parse(*learned), parse(*answer)) for learned, answer in results]

    def complete(
        self, prompts: list[list[int]], stops: Collection[int], max_tokens: int, label: str
    ) -> list[list[int]]:
        """Continue each prompt greedily. An answer that did not stop has `max_tokens` tokens."""
        progress = self.track(label)
        generator = GreedyGenerator(
            self.network,
            self.profile,
            prompts,
            stops=stops,
            max_tokens=max_tokens,
            memory=self._get_batch_memory(),
            on_progress=progress.update,
        )
        kind = ("answers", max_tokens, sorted(stops))
        return _map_shortest_first(
            prompts,
            len,
            lambda rows: self.map(kind, rows, generator.count_batch, generator.run_batch, progress),
        )


def _map_shortest_first(
    inputs: Sequence[Any], length: Callable[[Any], int], work: Work
) -> list[Any]:
    """Run `work` on the inputs sorted by length, and return its results in their own order."""
    order = sorted(range(len(inputs)), key=lambda index: length(inputs[index]))
    results = dict(zip(order, work([inputs[index] for index in order]), strict=True))
    return [results[index] for index in range(len(inputs))]


class TrainingModel(MLXModel):
    """The model in training. Evaluating it leaves the training as it was, and needs no other rank.

    Its batches stay within the peak memory of the training.
    """

    def __init__(
        self,
        network: TrainableNetwork,
        name: str | None = None,
        cache: ResultCache | None = None,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(name, cache, on_progress)
        self._network = network

    @property
    def network(self) -> Any:
        return self._network.model

    @property
    def profile(self) -> NetworkProfile:
        return self._network.profile

    def _get_batch_memory(self) -> float:
        spare = mx.get_peak_memory() - mx.get_active_memory()
        # Before the first step, the peak does not yet include the gradients.
        return float(max(spare, self._network.trainable_bytes, _MIN_BATCH_MEMORY))

    def _eval_mode(self) -> contextlib.AbstractContextManager[None]:
        return self._network.eval_mode()


def open_result_cache(base: BaseFingerprint, adapter_checksum: str = "") -> ResultCache | None:
    """Return the cached results of a base model or of an adapter on it, if it can be identified."""
    if base.weights is None or base.config is None:
        return None
    versions = [metadata.version(package) for package in ("mlx", "mlx-lm")]
    return ResultCache([base.weights, base.config, adapter_checksum, versions])


class LoadedModel(Model, Protocol):
    """A model that was loaded from disk.

    Attributes:
        mismatches: The parts of its base that differ from those that its adapter was trained on.
    """

    fingerprint: ResultFingerprint
    mismatches: list[str]

    def dataset(
        self, training_config: TrainingConfig, selection: Selection, trained: list[RowHashes]
    ) -> Dataset:
        """Read held-out samples in the form that this model takes."""


def compute_fingerprint(
    base: BaseFingerprint, adapter: Weights | None, stops: Collection[int]
) -> ResultFingerprint:
    """Return the checksums of a model's weights, and of all else that decides its outputs."""
    weights = ""
    if adapter is not None:
        training_config = adapter.training_config
        layers = [
            training_config.fine_tune_type,
            training_config.num_layers,
            training_config.lora_parameters,
        ]
        weights = hash_json([adapter.checksum, layers])
    parts = [base.weights, base.config, base.template, base.tokenizer, sorted(stops)]
    return ResultFingerprint(weights, hash_json(parts))


class LoadedMLXModel(MLXModel):
    """A model that mlx-lm has loaded. Its results are cached on disk."""

    def __init__(
        self,
        name: str,
        loaded: mlx_lm_models.ModelBundle,
        adapter: Weights | None,
        *,
        use_cache: bool,
    ) -> None:
        self.loaded = loaded
        self.mismatches: list[str] = []
        base = identify_base(loaded.source, loaded.network)
        if adapter is not None:
            loaded.add_adapter(adapter)
            if adapter.run is not None:
                self.mismatches = find_base_differences(adapter.run.base, base)
            if adapter.training_config.quantizes_base_model and "quantization" not in loaded.config:
                self.mismatches.append("quantization")
        self.fingerprint = compute_fingerprint(base, adapter, loaded.tokenizer.eos_token_ids)
        cache = open_result_cache(base, self.fingerprint.weights) if use_cache else None
        super().__init__(name, cache)

    @property
    def network(self) -> Any:
        return self.loaded.network

    @functools.cached_property
    def profile(self) -> NetworkProfile:
        return NetworkProfile.measure(self.network)

    def dataset(
        self, training_config: TrainingConfig, selection: Selection, trained: list[RowHashes]
    ) -> Dataset:
        return load_dataset(training_config, self.loaded.tokenizer, selection, trained)


@contextlib.contextmanager
def load_mlx_model(
    name: str, source: str, adapter: Weights | None, *, trusted: bool, use_cache: bool = True
) -> Iterator[LoadedMLXModel]:
    """Load a model for the length of the block. Raises UsageError if mlx-lm cannot."""
    with mlx_lm_models.open_model(source, trusted=trusted) as loaded:
        yield LoadedMLXModel(name, loaded, adapter, use_cache=use_cache)
