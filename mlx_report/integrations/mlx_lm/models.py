"""Load models with mlx-lm, and switch a model that is in training to evaluation."""

import contextlib
import datetime
import functools
import gc
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from mlx_report.integrations.mlx_lm.network_profile import NetworkProfile
from mlx_report.integrations.mlx_lm.peft import add_peft_adapter
from mlx_report.integrations.patching import import_trainer, patched
from mlx_report.runs.layout import WEIGHTS_FILE
from mlx_report.runs.weights import Weights
from mlx_report.utils.messages import UsageError, describe_error
from mlx_report.utils.text_files import decode_text
from mlx_report.utils.training_config import TrainingConfig
from mlx_report.utils.weights import load_arrays

utils = import_trainer("mlx_lm.utils", "mlx-lm")
tuner = import_trainer("mlx_lm.tuner.utils", "mlx-lm")

_STRFTIME_NOW_CALL = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
_FIXED_DATE = datetime.datetime(2026, 1, 1)


@dataclass
class ModelBundle:
    """A loaded model with its tokenizer and config. `source` is its folder or its Hub name."""

    source: str
    network: Any
    tokenizer: Any
    config: dict[str, Any]

    def add_adapter(self, weights: Weights) -> None:
        """Load an adapter into the network, or raise UsageError if mlx-lm cannot."""
        if weights.is_peft:
            self._add_peft_adapter(weights)
            return
        with weights.as_adapter_folder() as folder:
            try:
                if weights.trained_weights is None:
                    tuner.load_adapters(self.network, str(folder))
                else:
                    self._load_starting_weights(folder / WEIGHTS_FILE, weights.training_config)
            except (AttributeError, KeyError, OSError, RuntimeError, ValueError) as error:
                cause = describe_error(error).replace(str(folder), str(weights.file.parent))
                raise UsageError(f"mlx-lm cannot load {weights.file}: {cause}") from error
            self.network.eval()
            # Loading is lazy. Starting weights may have layers that this adapter does not.
            adapted = dict(tree_flatten(self.network.parameters()))
            mx.eval([adapted.get(name) for name in mx.load(str(folder / WEIGHTS_FILE))])

    def _add_peft_adapter(self, weights: Weights) -> None:
        training_config = weights.training_config
        template = weights.file.with_name("chat_template.jinja")
        if template.exists() and decode_text(template.read_bytes()) != self.tokenizer.chat_template:
            raise UsageError(
                f"{template} is not the chat template of {self.source}. Put it into a copy of that "
                "model, and pass the copy with --model"
            )
        with weights.checked_file() as file:
            try:
                add_peft_adapter(self.network, self.config, load_arrays(str(file)), training_config)
            except (RuntimeError, ValueError) as error:
                raise UsageError(f"cannot load {weights.file}: {error}") from error
        self.network.eval()

    def _load_starting_weights(self, file: Path, config: TrainingConfig) -> None:
        """Load a `--resume-adapter-file` as training did, which skips layers that it lacks."""
        if config.fine_tune_type != "full":
            use_dora = config.fine_tune_type == "dora"
            tuner.linear_to_lora_layers(
                self.network, config.num_layers, config.lora_parameters, use_dora=use_dora
            )
        self.network.load_weights(str(file), strict=False)

    def log_probabilities(self, prompt: list[int], answer: list[int]) -> mx.array:
        """Return log-probabilities over the vocabulary, at each answer token and after the last."""
        logits = self.network(mx.array([prompt + answer]))[0, len(prompt) - 1 :].astype(mx.float32)
        return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


@contextlib.contextmanager
def open_model(name: str, *, trusted: bool, lazy: bool = False) -> Iterator[ModelBundle]:
    """Load a model from a folder or the Hub for a `with` block, and free its memory on exit.

    Args:
        trusted: Allow the model's own code to run.
        lazy: Read the weights only when they are used.

    Raises:
        UsageError: mlx-lm cannot load the model.
    """
    try:
        network, tokenizer, config = utils.load(
            name,
            tokenizer_config={"trust_remote_code": trusted},
            lazy=lazy,
            return_config=True,
            trust_remote_code=trusted,
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise UsageError(f"mlx-lm cannot load {name}: {describe_error(error)}") from error
    model = ModelBundle(source=name, network=network, tokenizer=tokenizer, config=config)
    del network  # A second reference would keep the weights in memory.
    _freeze_template_date(tokenizer)
    # Without a wired limit, macOS would page the weights out.
    previous_wired_limit = utils.maybe_set_recommended_wired_limit()
    try:
        yield model
    finally:
        if previous_wired_limit is not None:
            mx.set_wired_limit(previous_wired_limit)
        model.network = None
        gc.collect()
        mx.clear_cache()


def _freeze_template_date(tokenizer: Any) -> None:
    """Make a chat template that prints the date use a fixed one, so scores compare across days."""
    template = tokenizer.chat_template
    if isinstance(template, str) and _STRFTIME_NOW_CALL.search(template):
        dated = _STRFTIME_NOW_CALL.sub(
            lambda call: json.dumps(_FIXED_DATE.strftime(call[2])), template
        )
        render = tokenizer.apply_chat_template
        tokenizer.apply_chat_template = functools.partial(render, chat_template=dated)


class TrainableNetwork:
    """A language model in training, which can be switched to evaluation temporarily.

    Create it before gradient checkpointing is turned on, since that patches the layers' class.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self._layer_class = type(model.layers[0])
        self._original_call = self._layer_class.__call__

    @functools.cached_property
    def profile(self) -> NetworkProfile:
        """The estimates of the model's memory for a batch."""
        with self.eval_mode():
            return NetworkProfile.measure(self.model)

    @property
    def trainable_bytes(self) -> int:
        """The size of the trainable weights, and so of their gradients."""
        return sum(weight.nbytes for _, weight in tree_flatten(self.model.trainable_parameters()))

    @property
    def trains_only_adapters(self) -> bool:
        """Whether removing the LoRA or DoRA layers would undo all training."""
        adapters = self._find_adapters()
        trainable = tree_flatten(self.model.trainable_parameters())
        return all(name.rpartition(".")[0] in adapters for name, _ in trainable)

    @contextlib.contextmanager
    def without_adapters(self) -> Iterator[None]:
        """Replace each LoRA or DoRA layer with the layer that it wraps, for a `with` block."""
        adapters = self._find_adapters()
        originals = [
            (name, adapter["linear"] if "linear" in adapter else adapter["embedding"])
            for name, adapter in adapters.items()
        ]
        self.model.update_modules(tree_unflatten(originals))
        try:
            yield
        finally:
            self.model.update_modules(tree_unflatten(list(adapters.items())))

    def _find_adapters(self) -> dict[str, Any]:
        return {name: module for name, module in self.model.named_modules() if "lora_a" in module}

    def without_checkpointing(self) -> contextlib.AbstractContextManager[None]:
        """Remove mlx-lm's gradient checkpointing from the layers, for a `with` block."""
        return patched(self._layer_class, __call__=self._original_call)

    @contextlib.contextmanager
    def eval_mode(self) -> Iterator[None]:
        """Turn off dropout and gradient checkpointing, which breaks caches, for a `with` block."""
        was_training = self.model.training
        self.model.eval()
        try:
            with self.without_checkpointing():
                yield
        finally:
            self.model.train(was_training)
