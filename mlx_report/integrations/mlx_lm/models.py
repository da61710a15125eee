"""A language model that a trainer is about to train.

Loading and running models, all through mlx-lm.
"""

import contextlib
import datetime
import functools
import gc
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_report.integrations.patching import import_trainer, patched
from mlx_report.runs.layout import WEIGHTS_FILE
from mlx_report.runs.weights import Weights
from mlx_report.utils.messages import UsageError, describe_error

utils = import_trainer("mlx_lm.utils", "mlx-lm")
tuner = import_trainer("mlx_lm.tuner.utils", "mlx-lm")

_TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
_ONE_DAY = datetime.datetime(2026, 1, 1)


@dataclass
class ModelBundle:
    """A model in memory. `source` is its folder, or its name on the Hub."""

    source: str

    network: Any
    tokenizer: Any
    config: dict[str, Any]

    def add_adapter(self, weights: Weights) -> None:
        """Raises UsageError."""
        with weights.as_adapter_folder() as folder:
            try:
                tuner.load_adapters(self.network, str(folder)).eval()
            except (AttributeError, KeyError, OSError, RuntimeError, ValueError) as error:
                cause = describe_error(error).replace(str(folder), str(weights.file.parent))
                raise UsageError(f"mlx-lm cannot load {weights.file}: {cause}") from error
            # Loading is lazy. Starting weights may have layers that this adapter does not.
            adapted = dict(tree_flatten(self.network.parameters()))
            mx.eval([adapted.get(name) for name in mx.load(str(folder / WEIGHTS_FILE))])

    def log_probabilities(self, prompt: list[int], answer: list[int]) -> mx.array:
        """Of every token, at each place in the answer and at its end."""
        logits = self.network(mx.array([prompt + answer]))[0, len(prompt) - 1 :].astype(mx.float32)
        return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


@contextlib.contextmanager
def open_model(name: str, *, trusted: bool, lazy: bool = False) -> Iterator[ModelBundle]:
    """A folder or a Hugging Face name. Its memory is freed afterwards. Raises UsageError."""
    try:
        model = ModelBundle(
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
        raise UsageError(f"mlx-lm cannot load {name}: {describe_error(error)}") from error
    _stop_the_calendar(model.tokenizer)
    wired = utils.maybe_set_recommended_wired_limit()  # or macOS would page the weights out
    try:
        yield model
    finally:
        if wired is not None:
            mx.set_wired_limit(wired)
        model.network = None
        gc.collect()
        mx.clear_cache()


def _stop_the_calendar(tokenizer: Any) -> None:
    """Some templates print the date, and scores of different days are to be of the same tokens."""
    template = tokenizer.chat_template
    if isinstance(template, str) and _TODAY.search(template):
        dated = _TODAY.sub(lambda call: json.dumps(_ONE_DAY.strftime(call[2])), template)
        render = tokenizer.apply_chat_template
        tokenizer.apply_chat_template = functools.partial(render, chat_template=dated)


class TrainableNetwork:
    """Make it before gradient checkpointing is turned on, which changes the layers' class."""

    def __init__(self, model: Any) -> None:
        self.model, self._layer = model, type(model.layers[0])
        self._plain_call = self._layer.__call__

    def without_checkpointing(self) -> contextlib.AbstractContextManager[None]:
        return patched(self._layer, __call__=self._plain_call)

    @contextlib.contextmanager
    def eval_mode(self) -> Iterator[None]:
        """Without dropout, and without gradient checkpointing, which no cache gets through."""
        was_training = self.model.training
        self.model.eval()
        try:
            with self.without_checkpointing():
                yield
        finally:
            self.model.train(was_training)
