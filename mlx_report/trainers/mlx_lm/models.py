"""Loading and running models, all through mlx-lm."""

import contextlib
import gc
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from ...core.messages import UsageError, describe
from ...core.settings import Role
from ...store.layout import ADAPTER_CONFIG, WEIGHTS
from ...store.weights import Weights
from ..patching import import_trainer

utils = import_trainer("mlx_lm.utils", "mlx-lm")
tuner = import_trainer("mlx_lm.tuner.utils", "mlx-lm")
generation = import_trainer("mlx_lm.generate", "mlx-lm")


@dataclass
class Model:
    """A model in memory. `source` is its folder, or its name on the Hub."""

    source: str

    network: Any
    tokenizer: Any
    config: dict[str, Any]

    def add_adapter(self, weights: Weights) -> None:
        """Raises UsageError."""
        with tempfile.TemporaryDirectory() as folder, weights.reading() as file:
            Path(folder, WEIGHTS).symlink_to(file.resolve())  # mlx-lm knows only the one name.
            Path(folder, ADAPTER_CONFIG).write_text(json.dumps(weights.recipe.given(Role.LOADS)))
            try:
                tuner.load_adapters(self.network, folder).eval()
            except (AttributeError, KeyError, OSError, RuntimeError, ValueError) as error:
                cause = describe(error).replace(folder, str(weights.file.parent))
                raise UsageError(f"mlx-lm cannot load {weights.file}: {cause}") from error
            adapted = dict(tree_flatten(self.network.parameters()))
            mx.eval([adapted[name] for name in mx.load(str(file))])  # Loading is lazy.

    def answer(self, prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        """Greedy answers, without their end token. One that did not stop has `max_tokens`."""
        answers: list[list[int]] = generation.batch_generate(
            self.network, self.tokenizer, prompts, max_tokens=max_tokens, return_token_ids=True
        ).token_ids
        return answers

    def log_probabilities(self, prompt: list[int], answer: list[int]) -> mx.array:
        """Of every token, at each place in the answer and at its end."""
        logits = self.network(mx.array([prompt + answer]))[0, len(prompt) - 1 :].astype(mx.float32)
        return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


@contextlib.contextmanager
def loaded(name: str, *, trusted: bool, lazy: bool = False) -> Iterator[Model]:
    """A folder or a Hugging Face name. Its memory is freed afterwards. Raises UsageError."""
    try:
        model = Model(
            name,
            *utils.load(
                name,
                tokenizer_config={"trust_remote_code": trusted},
                lazy=lazy,
                return_config=True,
                trust_remote_code=trusted,
            ),
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise UsageError(f"mlx-lm cannot load {name}: {describe(error)}") from error
    try:
        yield model
    finally:
        model.network = None
        gc.collect()
        mx.clear_cache()
