"""All that `mlx_report.lora` assumes of mlx-lm. Every patch is undone on the way out.

mlx-lm's `train` does the steps and nothing else: it is told to report each one, and never to
validate or save. Its iteration counter cannot start anywhere but 1, so whatever depends on the
count happens between steps, in the iterator that feeds it batches.
"""

import argparse
import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ...core.callback import TrainingCallback
from ..common import import_trainer
from ..patching import patched

SUPPORTED = "0.32"

lora = import_trainer("mlx_lm.lora", "mlx-lm")
trainer = import_trainer("mlx_lm.tuner.trainer", "mlx-lm")

_LORA_NAMES = ("save_config", "print_lora_run_header", "print_trainable_parameters", "rprint")
_PARAMETERS = {
    "train": "model optimizer train_dataset val_dataset args iterate_batches training_callback",
    "evaluate": "model dataset batch_size num_batches max_seq_length progress_callback",
    "iterate_batches": "dataset batch_size max_seq_length loop comm_group",
    "TrainingArgs": "iters steps_per_report steps_per_save grad_accumulation_steps",
    "TrainUI": "",
    "rprint": "",
}


def missing() -> list[str]:
    """What this mlx-lm lacks of the insides that the protections stand on."""
    absent = [f"lora.{name}" for name in _LORA_NAMES if not hasattr(lora, name)]
    for name, needed in _PARAMETERS.items():
        if not hasattr(trainer, name):
            absent.append(name)
        elif needed:
            offered = inspect.signature(getattr(trainer, name)).parameters
            absent += [f"{name}({each})" for each in needed.split() if each not in offered]
    return absent


def build_parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = lora.build_parser()
    return parser


def defaults() -> dict[str, Any]:
    return dict(lora.CONFIG_DEFAULTS)


def yaml_loader() -> Any:
    """mlx-lm's, which reads `1e-5` as a number."""
    return lora.yaml_loader


@dataclasses.dataclass(frozen=True)
class Training:
    """What mlx-lm has prepared by the time that it would start its loop."""

    model: Any
    tokenizer: Any
    optimizer: Any
    train_set: Any
    val_set: Any
    args: Any

    def batches(self, dataset: Any, *, loop: bool) -> Iterator[Any]:
        """Each pass draws one permutation from NumPy's global generator, at its first batch."""
        import mlx.core as mx

        batches: Iterator[Any] = trainer.iterate_batches(
            dataset=dataset,
            batch_size=self.args.batch_size,
            max_seq_length=self.args.max_seq_length,
            loop=loop,
            comm_group=mx.distributed.init(),
        )
        return batches

    def length(self, index: int) -> int:
        """A training example's length in tokens."""
        return len(self.train_set[index][0])

    def validate(self, after_batch: Callable[[], None]) -> float:
        loss: float = trainer.evaluate(
            model=self.model,
            dataset=self.val_set,
            batch_size=self.args.batch_size,
            num_batches=self.args.val_batches,
            max_seq_length=self.args.max_seq_length,
            progress_callback=after_batch,
        )
        self.model.train()
        return loss

    def generate(self, prompt: str, max_tokens: int) -> str:
        """Greedy decoding, which leaves MLX's random state alone."""
        from mlx_lm import generate

        tokens: Any = prompt
        if self.tokenizer.has_chat_template:
            tokens = self.tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, return_dict=False
            )
        self.model.eval()
        try:
            text: str = generate(self.model, self.tokenizer, tokens, max_tokens=max_tokens)
        finally:
            self.model.train()
        return text

    def step_through(self, batches: Iterator[Any], callback: TrainingCallback) -> None:
        """Train on each batch, with a report after each, until `batches` raises."""
        endless = dataclasses.replace(
            self.args, iters=sys.maxsize, steps_per_report=1, steps_per_save=sys.maxsize
        )
        trainer.train(
            model=self.model,
            optimizer=self.optimizer,
            train_dataset=self.train_set,
            val_dataset=None,
            args=endless,
            iterate_batches=lambda **_: batches,
            training_callback=callback,
        )


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


class _NoDisplay(contextlib.nullcontext):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def __getattr__(self, name: str) -> Callable[..., None]:
        return _nothing


def run(args: Any, on_train: Callable[[Training], None], on_test: Callable[[float], None]) -> None:
    """Let mlx-lm load and prepare, and hand its training over to `on_train`."""
    stock_load, loaded = lora.load, {}

    def load(*args: Any, **kwargs: Any) -> Any:
        model, loaded["tokenizer"] = stock_load(*args, **kwargs)
        return model, loaded["tokenizer"]

    def train(
        model: Any, optimizer: Any, train_dataset: Any, val_dataset: Any, args: Any, **_: Any
    ) -> None:
        # Its `rprint` warns at every truncated batch; we count them once.
        with patched(trainer, TrainUI=_NoDisplay, rprint=_nothing):
            tokenizer = loaded["tokenizer"]
            on_train(Training(model, tokenizer, optimizer, train_dataset, val_dataset, args))

    # `save_config` would replace an earlier adapter's config before there are weights to match.
    with patched(lora, load=load, train=train, **dict.fromkeys(_LORA_NAMES, _nothing)):
        run_plain(args, None, on_test)


def run_plain(
    args: Any, callback: TrainingCallback | None, on_test: Callable[[float], None]
) -> None:
    """mlx-lm's own run, which needs no more than its callbacks."""
    stock_evaluate = lora.evaluate

    def evaluate(*args: Any, **kwargs: Any) -> float:
        loss: float = stock_evaluate(*args, **kwargs)
        on_test(loss)
        return loss

    # `lora.run` discards a callback that it is given, and asks this function for one.
    with patched(lora, evaluate=evaluate, get_reporting_callbacks=lambda *_, **__: callback):
        lora.run(args, callback)
