"""Load an mlx-vlm model and its data, compute losses and generate, all as its trainer would."""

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


def _import_vlm(module: str) -> Any:
    """Import part of mlx-vlm only when it is used, since it is optional."""
    return import_trainer(f"mlx_vlm.{module}", "mlx-vlm")


class VlmModel:
    """Computes losses and answers with the model of an mlx-vlm `Trainer`.

    Raises:
        UsageError: The model takes no images.
    """

    def __init__(self, trainer: Any) -> None:
        self._model = trainer.model
        self._task = trainer.task
        self.select_split([])

    def select_split(self, split: Any) -> None:
        """Prepare to read rows of this split, whose folder is where their images are found."""
        self._dataset = self._task.prepare_dataset(split)._data
        if not hasattr(self._dataset, "image_feature"):
            raise UsageError(
                "the model takes no images. Use `mlx_report.lora` to evaluate language models"
            )

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The processor's tokenizer, in mlx-lm's wrapper."""
        wrapper = import_trainer("mlx_lm.tokenizer_utils", "mlx-lm").TokenizerWrapper
        eos_token_ids = self._dataset.config.get("eos_token_id")
        if isinstance(eos_token_ids, int):
            eos_token_ids = [eos_token_ids]
        processor = self._dataset.processor
        return wrapper(getattr(processor, "tokenizer", processor), eos_token_ids=eos_token_ids)

    @property
    def image_keys(self) -> tuple[str, ...]:
        """The names of the fields that can hold images."""
        return (self._dataset.image_feature, "images", "image")

    def get_images(self, row: Any) -> dict[str, Any]:
        """Return the row's fields that hold images."""
        return {key: row[key] for key in self.image_keys if row.get(key) not in (None, [])}

    def get_messages(self, row: Any) -> list[Any]:
        """Return the row's chat messages. Text that is already rendered counts as one answer."""
        try:
            return list(self._dataset._conversation(row))
        except ValueError:
            return [{"role": "assistant", "content": row.get(self._dataset.text_feature)}]

    def compute_loss(self, row: Any) -> tuple[float, int, int]:
        """Return the row's summed loss, its token count, and how many tokens are the argmax."""
        self._dataset.dataset = [row]
        was_training = self._model.training
        self._model.eval()
        try:
            batch = next(self._task.batches(self._dataset, batch_size=1))
            mean, metrics = self._task.objective(self._model, batch)
            tokens = int(metrics["weight"])
            correct = round(float(metrics["token_accuracy"]) * tokens)
            return float(mean) * tokens, tokens, correct
        finally:
            self._model.train(was_training)

    def generate(self, row: Any, stops: Collection[int], max_tokens: int) -> list[int]:
        """Generate the row's last turn greedily, from a prompt that is made as in training."""
        dataset = self._dataset

        def render_prompt(chat: list[Any], _add_generation_prompt: object, *media: Any) -> Any:
            add_generation_prompt = True
            return type(dataset)._render(dataset, chat[:-1], add_generation_prompt, *media)

        with patched(dataset, _render=render_prompt, train_on_completions=False):
            inputs = dataset.process(row)
        steps = _import_vlm("generate").generate_step(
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


def _build_arguments(training_config: TrainingConfig, **changes: Any) -> SimpleNamespace:
    """Return mlx-vlm's default arguments, overridden by the config and then by `changes`."""
    defaults = vars(_import_vlm("train").build_parser("vlm", "sft").parse_args([]))
    return SimpleNamespace(**(defaults | training_config.values | changes))


def read_splits(training_config: TrainingConfig) -> dict[str, Any]:
    """Read the splits that have rows, under mlx-lm's names. A single file is the test set."""
    arguments = _build_arguments(training_config)
    try:
        splits = _import_vlm("train")._load_dataset(arguments)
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
    """Return the split's file, or its dataset and name, for use in a message."""
    file = Path(training_config.data, f"{split}.jsonl")
    if file.is_file():
        return str(file)
    return f"{training_config.dataset or training_config.data} ({split})"


@contextlib.contextmanager
def load_vlm(
    training_config: TrainingConfig, adapter: Weights | None, *, trusted: bool
) -> Iterator[VlmModel]:
    """Load a model and its adapter as the training did, and free the memory on exit.

    Raises:
        UsageError: mlx-vlm cannot load them.
    """
    train = _import_vlm("train")
    config_class = _import_vlm("trainer.vlm.config").SFTTrainConfig
    try:
        with contextlib.ExitStack() as stack, contextlib.redirect_stdout(sys.stderr):
            folder = None
            if adapter is not None:
                folder = stack.enter_context(adapter.as_adapter_folder())
            arguments = _build_arguments(
                training_config, resume_adapter_file=folder, mtp_loss_weight=0.0
            )
            network, processor = train._load_model("vlm", training_config.model, trusted)
            network = train._configure_model(network, arguments).eval()
            mx.eval(network.parameters())
        names = [field.name for field in dataclasses.fields(config_class)]
        settings = config_class(**{name: getattr(arguments, name) for name in names})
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
