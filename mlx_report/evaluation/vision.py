"""Samples with images, and the models that mlx-vlm runs on them."""

import contextlib
import functools
import hashlib
import json
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.held_out import Sample
from mlx_report.data.leaks import RowHashes
from mlx_report.data.rows import Row
from mlx_report.evaluation.baselines import find_shuffle_partners
from mlx_report.evaluation.batching import Progress, Work, one_at_a_time, run_batches
from mlx_report.evaluation.datasets import Dataset, Selection, make_all_leaked_error
from mlx_report.evaluation.models import compute_fingerprint
from mlx_report.evaluation.outputs import ModelOutput, parse_output
from mlx_report.evaluation.tasks import Task
from mlx_report.integrations.base_model import identify_base
from mlx_report.integrations.mlx_lm.data import SplitSource
from mlx_report.integrations.mlx_vlm.model import VlmModel, describe_split, load_vlm, read_splits
from mlx_report.runs.base_model import find_base_differences
from mlx_report.runs.results import BaselineSetup, ExampleLoss, PromptUsage, ResultFingerprint
from mlx_report.runs.weights import Weights
from mlx_report.utils.config import hash_json
from mlx_report.utils.messages import UsageError
from mlx_report.utils.metrics import TrainingMode
from mlx_report.utils.training_config import TrainingConfig

_SAMPLED_ROWS = 500


@dataclass(frozen=True, kw_only=True)
class ImageSample(Sample):
    """A sample whose `record` has images. `images` are those of the record's fields."""

    images: dict[str, Any]
    answer_tokens: list[int]

    @functools.cached_property
    def prompt_hash(self) -> str:
        return _hash_row(self.images)


@dataclass(frozen=True, kw_only=True)
class ImageDataset(Dataset):
    """Held-out samples with images. Its shuffled baseline gives each another sample's image."""

    @property
    def training_mode(self) -> TrainingMode:
        return "pictures"

    @property
    def max_length(self) -> int:
        return self.training_config.max_seq_length

    @property
    def is_masked(self) -> bool:
        return self.training_config.train_on_completions

    @functools.cached_property
    def usage(self) -> PromptUsage:
        return PromptUsage()

    @functools.cached_property
    def questions(self) -> list[ImageSample]:
        return [sample for sample in self.samples if sample.has_prompt_and_answer]

    @functools.cached_property
    def few_shot(self) -> list[Any]:
        return []

    @functools.cached_property
    def shuffled(self) -> list[ImageSample]:
        pairs = zip(self.samples, find_shuffle_partners(self.samples), strict=True)
        return [replace(sample, images=self.samples[other].images) for sample, other in pairs]

    @functools.cached_property
    def setup(self) -> BaselineSetup:
        return BaselineSetup(
            left_out={"prompted": "few-shot examples with images are not supported"},
            goal=self.training_mode,
            starts_from_adapter=bool(self.training_config.resume_adapter_file),
        )


class VisionModel:
    """One of mlx-vlm's models. It takes one sample at a time.

    Args:
        name: What to call it in a progress bar. With None, there is no bar.
    """

    def __init__(self, vlm: VlmModel, name: str | None = None) -> None:
        self._vlm = vlm
        self._name = name
        self.fingerprint = ResultFingerprint("", "")
        self.mismatches: list[str] = []

    def dataset(
        self, training_config: TrainingConfig, selection: Selection, trained: list[RowHashes]
    ) -> Dataset:
        training = read_splits(training_config).get("train", [])
        if selection.data:
            training_config = training_config.with_changes(data=selection.data, dataset=None)
        splits = read_splits(training_config)
        name = selection.read(training_config, lambda split: split if split in splits else None)
        source = SplitSource(describe_split(training_config, name), unit="row", rows=splits[name])
        return self.choose(training_config, source, training, selection.examples)

    def choose(
        self, training_config: TrainingConfig, source: SplitSource, training: Any, count: int
    ) -> ImageDataset:
        """Choose `count` samples by their content, without those in `training`. -1 takes all."""
        vlm = self._vlm
        vlm.select_split(source.rows)
        indices = {}
        text_hashes = set()
        for index in range(len(source.rows)):
            row = source.rows[index]
            if vlm.get_images(row):
                indices[_hash_row(row)] = index
                text_hashes.add(_hash_text(row, vlm.image_keys))
        leaked = indices.keys() & _hash_rows_with_text(training, text_hashes, vlm.image_keys)
        if leaked and len(leaked) == len(indices):
            raise make_all_leaked_error(source.name, len(leaked))
        chosen = sorted(indices.keys() - leaked)
        if count >= 0:
            chosen = chosen[:count]
        samples = [self._make_sample(source, indices[name], name) for name in chosen]
        if not find_shuffle_partners(samples):
            raise UsageError(f"{source.name} needs at least two rows with different images")
        spaced = range(0, len(training), max(len(training) // _SAMPLED_ROWS, 1))
        chats = (Row(vlm.get_messages(training[index])) for index in spaced)
        return ImageDataset(
            source=source,
            samples=samples,
            template=ChatTemplate(vlm.tokenizer),
            training_config=training_config,
            training=[chat for chat in chats if chat.has_prompt_and_answer],
            trained=[],
            left_out=len(leaked),
            checksum=hash_json(sorted(indices)),
        )

    def _make_sample(self, source: SplitSource, index: int, content_id: str) -> ImageSample:
        record = source.rows[index]
        row = Row(self._vlm.get_messages(record))
        return ImageSample(
            id=content_id,
            line=source.row_number(index),
            place=source.describe_row(index),
            record=record,
            row=row,
            images=self._vlm.get_images(record),
            answer_tokens=self._vlm.tokenizer.encode(row.answer),
        )

    def loss(self, samples: Sequence[ImageSample], task: Task, label: str) -> list[ExampleLoss]:
        self._vlm.select_split(task.dataset.source.rows)

        def work(batch: list[ImageSample]) -> list[ExampleLoss]:
            (sample,) = batch
            nll, tokens, correct = self._vlm.compute_loss({**sample.record, **sample.images})
            loss = ExampleLoss(
                id=sample.id,
                tokenization=tokens,  # mlx-vlm gives only the number of tokens.
                line=sample.line,
                nll=math.inf if math.isnan(nll) else nll,
                tokens=tokens,
                correct=correct,
                size=0,
            )
            return [loss]

        return sorted(self._map(samples, work, label), key=lambda loss: loss.line)

    def generate(
        self,
        samples: Sequence[ImageSample],
        task: Task,
        label: str,
        losses: Sequence[ExampleLoss] = (),
    ) -> list[ModelOutput]:
        self._vlm.select_split(task.dataset.source.rows)
        template = task.dataset.template

        def work(batch: list[ImageSample]) -> list[ModelOutput]:
            tokens = self._vlm.generate(batch[0].record, template.stop_tokens, task.max_tokens)
            text = template.tokenizer.decode(tokens)
            return [parse_output(text, template, stopped=len(tokens) < task.max_tokens)]

        return self._map(samples, work, label)

    def _map(self, samples: Sequence[ImageSample], work: Work, label: str) -> list[Any]:
        progress = Progress(f"{self._name}: {label}" if self._name else None)
        batches = progress.track(run_batches(samples, one_at_a_time, work), len(samples))
        return [result for batch in batches for result in batch]


@contextlib.contextmanager
def load_vision_model(
    name: str, training_config: TrainingConfig, adapter: Weights | None, *, trusted: bool
) -> Iterator[VisionModel]:
    """Load a model for the length of the block. Raises UsageError if mlx-vlm cannot."""
    with load_vlm(training_config, adapter, trusted=trusted) as vlm:
        model = VisionModel(vlm, name)
        base = identify_base(training_config.model)
        model.fingerprint = compute_fingerprint(base, adapter, vlm.tokenizer.eos_token_ids)
        if adapter is not None and adapter.run is not None:
            model.mismatches = find_base_differences(adapter.run.base, base)
        yield model


def _hash_rows_with_text(rows: Any, text_hashes: set[str], image_keys: Collection[str]) -> set[str]:
    """Hash the rows that have one of these texts. The others' images are never decoded."""
    text_rows = rows
    if hasattr(rows, "remove_columns"):  # A Hugging Face dataset decodes images as it is read.
        text_rows = rows.remove_columns([key for key in rows.column_names if key in image_keys])
    return {
        _hash_row(rows[index])
        for index, row in enumerate(text_rows)
        if _hash_text(row, image_keys) in text_hashes
    }


def _hash_text(row: Any, image_keys: Collection[str]) -> str:
    return _hash_row({key: value for key, value in row.items() if key not in image_keys})


def _hash_row(row: Any) -> str:
    """Hash a row's content, with its images' pixels."""

    def hash_image(image: Any) -> str:
        return hashlib.blake2b(image if isinstance(image, bytes) else image.tobytes()).hexdigest()

    text = json.dumps(row, sort_keys=True, default=hash_image)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
