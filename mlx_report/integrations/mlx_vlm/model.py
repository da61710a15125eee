"""All that we assume of how mlx-vlm reads rows, computes a loss and generates."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from mlx_report.integrations.patching import import_trainer, patched
from mlx_report.runs.weights import Weights
from mlx_report.utils.messages import UsageError, describe_error
from mlx_report.utils.training_config import TrainingConfig


def _vlm(module: str) -> Any:
    """Import part of mlx-vlm only when it is used, since it is optional."""
    return import_trainer(f"mlx_vlm.{module}", "mlx-vlm")


class VlmModel:
    """The model of one of mlx-vlm's `Trainer`s. Raises UsageError if it sees no images."""

    def __init__(self, trainer: Any) -> None:
        self._model = trainer.model
        self._task = trainer.task
        self.select_split([])

    def select_split(self, split: Any) -> None:
        """Take rows of this split from now on. Its folder is where their images are found."""
        self._rows = self._task.prepare_dataset(split)._data
        if not hasattr(self._rows, "image_feature"):
            raise UsageError("the model sees no pictures. `mlx_report.lora` judges language models")

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The processor's tokenizer, wrapped as mlx-lm does it."""
        wrapper = import_trainer("mlx_lm.tokenizer_utils", "mlx-lm").TokenizerWrapper
        ends = self._rows.config.get("eos_token_id")
        ends = [ends] if isinstance(ends, int) else ends
        processor = self._rows.processor
        return wrapper(getattr(processor, "tokenizer", processor), eos_token_ids=ends)

    def get_images(self, row: Any) -> dict[str, Any]:
        """Return the row's fields that hold images."""
        keys = (self._rows.image_feature, "images", "image")
        return {key: row[key] for key in keys if row.get(key) not in (None, [])}

    def get_messages(self, row: Any) -> list[Any]:
        """Return the row's turns. Text that is already rendered counts as one answer."""
        try:
            return list(self._rows._conversation(row))
        except ValueError:
            return [{"role": "assistant", "content": row.get(self._rows.text_feature)}]

    def compute_loss(self, row: Any) -> tuple[float, int, int]:
        """Return the row's summed loss, its tokens, and how many of those are the argmax."""
        self._rows.dataset = [row]
        was_training = self._model.training
        self._model.eval()
        try:
            batch = next(self._task.batches(self._rows, batch_size=1))
            mean, metrics = self._task.objective(self._model, batch)
            tokens = int(metrics["weight"])
            return float(mean) * tokens, tokens, round(float(metrics["token_accuracy"]) * tokens)
        finally:
            self._model.train(was_training)

    def generate(self, row: Any, stops: Collection[int], max_tokens: int) -> list[int]:
        """Generate the row's last turn greedily, from a prompt that is made as in training."""
        rows = self._rows

        def render_prompt(chat: list[Any], _: bool, *media: Any) -> Any:
            return type(rows)._render(rows, chat[:-1], True, *media)

        with patched(rows, _render=render_prompt, train_on_completions=False):
            inputs = rows.process(row)
        steps = _vlm("generate").generate_step(
            inputs.pop("input_ids")[None],
            self._model,
            inputs.pop("pixel_values", None),
            inputs.pop("attention_mask")[None],
            max_tokens=max_tokens,
            temperature=0.0,
            **inputs,
        )
        tokens = (int(token) for token, _ in steps)
        return list(itertools.takewhile(lambda token: token not in stops, tokens))


def _arguments(training_config: TrainingConfig, **changes: Any) -> SimpleNamespace:
    defaults = vars(_vlm("train").build_parser("vlm", "sft").parse_args([]))
    return SimpleNamespace(**(defaults | training_config.values | changes))


def read_splits(training_config: TrainingConfig) -> dict[str, Any]:
    """Read the splits that have rows, under mlx-lm's names. A single file is the test set."""
    arguments = _arguments(training_config)
    try:
        splits = _vlm("train")._load_dataset(arguments)
    except (OSError, ValueError) as error:
        raise UsageError(f"mlx-vlm cannot load the data: {describe_error(error)}") from error
    if not isinstance(splits, Mapping):
        return {"test": splits}
    renamed = {
        "train": splits.get(arguments.train_split),
        "valid": splits.get(arguments.validation_split, splits.get("valid")),
        "test": splits.get("test"),
    }
    return {name: rows for name, rows in renamed.items() if rows}


def describe_split(training_config: TrainingConfig, split: str) -> str:
    """Return what to call a split in a message."""
    file = Path(training_config.data, f"{split}.jsonl")
    return (
        str(file)
        if file.is_file()
        else f"{training_config.dataset or training_config.data} ({split})"
    )


@contextlib.contextmanager
def load_vlm(
    training_config: TrainingConfig, adapter: Weights | None, *, trusted: bool
) -> Iterator[VlmModel]:
    """Load a model as its training did. Raises UsageError."""
    train = _vlm("train")
    config = _vlm("trainer.vlm.config").SFTTrainConfig
    try:
        with contextlib.ExitStack() as stack, contextlib.redirect_stdout(sys.stderr):
            folder = adapter and stack.enter_context(adapter.as_adapter_folder())
            arguments = _arguments(training_config, resume_adapter_file=folder, mtp_loss_weight=0.0)
            network, processor = train._load_model("vlm", training_config.model, trusted)
            network = train._configure_model(network, arguments).eval()
            mx.eval(network.parameters())
        names = [field.name for field in dataclasses.fields(config)]
        settings = config(**{name: getattr(arguments, name) for name in names})
        options = {"processing_class": processor, "dataset_config": arguments.dataset_config}
        model = VlmModel(train.Trainer(network, settings, **options))
    except (OSError, RuntimeError, ValueError) as error:
        raise UsageError(
            f"mlx-vlm cannot load {training_config.model}: {describe_error(error)}"
        ) from error
    del network
    try:
        yield model
    finally:
        model._model = None
        gc.collect()
        mx.clear_cache()
