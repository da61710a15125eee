"""The `Model` protocol, and the models that run through mlx-lm: loaded, or in training."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib import metadata
from typing import Any, Protocol

import mlx.core as mx
from msgspec import structs

from mlx_report.data.held_out import TokenizedSample
from mlx_report.data.leaks import RowHashes
from mlx_report.evaluation.batching import Batching, BatchSize, Work, run_batches
from mlx_report.evaluation.cache import ResultCache
from mlx_report.evaluation.datasets import Dataset, Selection, load_dataset
from mlx_report.evaluation.outputs import ModelOutput, parse_output
from mlx_report.evaluation.tasks import Task
from mlx_report.integrations.base_model import identify_base
from mlx_report.integrations.mlx_lm import models as mlx_lm_models
from mlx_report.integrations.mlx_lm.generation import GreedyGenerator
from mlx_report.integrations.mlx_lm.losses import EncodedRow, LossCalculator, RowStats, TokenStats
from mlx_report.integrations.mlx_lm.models import TrainableNetwork
from mlx_report.runs.base_model import BaseFingerprint, find_base_differences
from mlx_report.runs.results import ExampleLoss, ResultFingerprint
from mlx_report.runs.weights import Weights
from mlx_report.utils.config import hash_json
from mlx_report.utils.training_config import TrainingConfig

_PROMPT_END = 12  # tokens, enough for a marker that opens a thinking block


class Model(Protocol):
    """Anything that can be evaluated. `label` names the work in a progress bar."""

    def loss(self, samples: Sequence[Any], task: Task, label: str) -> list[ExampleLoss]:
        """Compute the samples' losses, in the order of their file. A server may give none."""

    def generate(self, samples: Sequence[Any], task: Task, label: str) -> list[ModelOutput]:
        """Answer each sample's prompt, greedily."""


def compute_sample_losses(
    samples: Sequence[TokenizedSample], tally: Callable[[list[EncodedRow]], list[RowStats]]
) -> list[ExampleLoss]:
    """Compute each sample's loss with `tally`, and that of its rejected answer if it has one."""
    row_stats = tally([sample.encoded for sample in samples])
    losses = [sample.to_loss(sums) for sample, sums in zip(samples, row_stats, strict=True)]
    rejected = {index: sample.rejected for index, sample in enumerate(samples) if sample.rejected}
    if rejected:
        row_stats = tally([sample.encoded for sample in rejected.values()])
        for (index, sample), sums in zip(rejected.items(), row_stats, strict=True):
            losses[index] = structs.replace(losses[index], rejected=sample.to_loss(sums).answer)
    return sorted(losses, key=lambda loss: loss.line)


class MLXModel:
    """One of mlx-lm's networks. A subclass says how its batches are run."""

    @property
    def network(self) -> Any:
        """The `mlx.nn.Module` to run."""
        raise NotImplementedError

    def map(
        self, kind: Any, inputs: Sequence[Any], batch_size: BatchSize, work: Work, label: str
    ) -> list[Any]:
        """Run `work` on the inputs in batches, and return a result for each input.

        `kind` names the work in a cache key. It, the inputs and the results must fit in JSON.
        """
        raise NotImplementedError

    def loss(self, samples: Sequence[TokenizedSample], task: Task, label: str) -> list[ExampleLoss]:
        return compute_sample_losses(
            samples, lambda rows: self.tally(rows, task.dataset.batching, label)
        )

    def generate(
        self, samples: Sequence[TokenizedSample], task: Task, label: str
    ) -> list[ModelOutput]:
        template = task.dataset.template
        options = task.scoring.template_options
        prompts = [
            sample.prompt_tokens
            if options is None or sample.row.text is not None
            else template.encode_prompt(sample.row.prompt_turns, sample.row.tools, **options)
            for sample in samples
        ]
        batching = task.dataset.batching
        answers = self.complete(prompts, template.stop_tokens, task.max_tokens, batching, label)
        return [
            parse_output(
                template.tokenizer.decode(answer),
                template,
                stopped=len(answer) < task.max_tokens,
                prompt_end=template.tokenizer.decode(prompt[-_PROMPT_END:]),
                tools=sample.row.tools,
            )
            for sample, prompt, answer in zip(samples, prompts, answers, strict=True)
        ]

    def tally(self, rows: Sequence[EncodedRow], batching: Batching, label: str) -> list[RowStats]:
        """Sum each row's token losses, over its unmasked tokens and over its answer alone."""
        calculator = LossCalculator(self.network, rows, batching.max_length, batching.prefill_step)
        size = batching.rows_at_once(max((len(row.tokens) for row in rows), default=1))

        def work(batch: list[EncodedRow]) -> list[Any]:
            row_stats = calculator.run_batch(batch).row_stats
            return [[(str(nll), *counts) for nll, *counts in sums] for sums in row_stats]

        def parse(nll: str, tokens: int, correct: int) -> TokenStats:  # JSON has no infinity.
            return TokenStats(math.inf if nll == "nan" else float(nll), tokens, correct)

        results = self.map("tallies", rows, lambda _: size, work, label)
        return [RowStats(parse(*learned), parse(*answer)) for learned, answer in results]

    def complete(
        self,
        prompts: list[list[int]],
        stops: Collection[int],
        max_tokens: int,
        batching: Batching,
        label: str,
    ) -> list[list[int]]:
        """Continue each prompt greedily. An answer that did not stop has `max_tokens` tokens."""
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))  # less padding
        answers = self.map(
            ("answers", max_tokens, sorted(stops)),
            [prompts[index] for index in order],
            lambda prompt: batching.prompts_at_once(len(prompt) + max_tokens),
            GreedyGenerator(self.network, prompts, stops, max_tokens).run_batch,
            label,
        )
        return [answer for _, answer in sorted(zip(order, answers, strict=True))]


class TrainingModel(MLXModel):
    """The model in training. Evaluating it leaves the training as it was, and needs no other rank.

    Args:
        batch_size: The most inputs in a batch, which keeps memory to that of a training step.
    """

    def __init__(
        self,
        network: TrainableNetwork,
        batch_size: int,
        after_batch: Callable[[], None] = lambda: None,
    ) -> None:
        self._network = network
        self._batch_size = batch_size
        self._after_batch = after_batch

    @property
    def network(self) -> Any:
        return self._network.model

    def map(
        self, kind: Any, inputs: Sequence[Any], batch_size: BatchSize, work: Work, label: str
    ) -> list[Any]:
        results = []
        with self._network.eval_mode():
            for batch in run_batches(inputs, lambda x: min(batch_size(x), self._batch_size), work):
                results += batch
                self._after_batch()
        return results


class LoadedModel(Model, Protocol):
    """A model that was loaded from disk.

    Attributes:
        mismatches: The parts of its base that differ from those that its adapter was trained on.
    """

    basis: ResultFingerprint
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
        self.name = name
        self.loaded = loaded
        self.mismatches: list[str] = []
        base = identify_base(loaded.source, loaded.network)
        if adapter is not None:
            loaded.add_adapter(adapter)
            if adapter.run is not None:
                self.mismatches = find_base_differences(adapter.run.base, base)
            if adapter.training_config.quantizes_base_model and "quantization" not in loaded.config:
                self.mismatches.append("quantization")
        self.basis = compute_fingerprint(base, adapter, loaded.tokenizer.eos_token_ids)
        versions = [metadata.version(package) for package in ("mlx", "mlx-lm")]
        self._cache = ResultCache([base.weights, self.basis.weights, loaded.config, versions])
        if not use_cache:
            self._cache.results.clear()

    @property
    def network(self) -> Any:
        return self.loaded.network

    def dataset(
        self, training_config: TrainingConfig, selection: Selection, trained: list[RowHashes]
    ) -> Dataset:
        return load_dataset(training_config, self.loaded.tokenizer, selection, trained)

    def map(
        self, kind: Any, inputs: Sequence[Any], batch_size: BatchSize, work: Work, label: str
    ) -> list[Any]:
        def work_and_free(batch: list[Any]) -> list[Any]:
            results = work(batch)
            mx.clear_cache()
            return results

        keys = [hash_json((kind, item)) for item in inputs]
        return self._cache.map(keys, inputs, batch_size, work_and_free, f"{self.name}: {label}")


@contextlib.contextmanager
def load_mlx_model(
    name: str, source: str, adapter: Weights | None, *, trusted: bool, use_cache: bool = True
) -> Iterator[LoadedMLXModel]:
    """Load a model for the length of the block. Raises UsageError if mlx-lm cannot."""
    with mlx_lm_models.open_model(source, trusted=trusted) as loaded:
        yield LoadedMLXModel(name, loaded, adapter, use_cache=use_cache)
