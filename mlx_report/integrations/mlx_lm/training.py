"""mlx-lm's `train`, made to take its steps one at a time.

It does the steps and nothing else: it is told to report each one, and never to validate or save.
Its iteration counter cannot start anywhere but 1, so whatever depends on the count happens between
steps, in the iterator that feeds it batches.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mlx_report.integrations.mlx_lm import data as mlx_lm_data
from mlx_report.integrations.mlx_lm.losses import BatchStats, EncodedRow, padded
from mlx_report.integrations.mlx_lm.models import TrainableNetwork
from mlx_report.integrations.patching import LoopEnded, TrainerMismatchError, import_trainer
from mlx_report.runs.base_model import BaseFingerprint
from mlx_report.utils.signatures import get_signature
from mlx_report.utils.training_callback import TrainingCallback

trainer = import_trainer("mlx_lm.tuner.trainer", "mlx-lm")

PARAMETERS = {
    "train": "model optimizer train_dataset val_dataset args iterate_batches training_callback",
    "evaluate": "model dataset batch_size num_batches max_seq_length loss iterate_batches",
    "iterate_batches": "dataset batch_size max_seq_length loop comm_group",
    "TrainingArgs": "iters steps_per_report steps_per_save grad_accumulation_steps",
    "TrainUI": "",
    "rprint": "",
}
_STEP_KEYS = {"train_loss", "trained_tokens", "iterations_per_second"}


def has_targets(batch: Any) -> bool:
    """Whether its loss counts any token of a batch. Each row has the range that counts."""
    tokens, ranges = batch
    return any(max(first, 1) <= min(last, tokens.shape[1] - 1) for first, last in ranges.tolist())


def sparing_empty_batches(evaluate: Callable[..., Any], named: dict[str, Any]) -> dict[str, Any]:
    """Keywords for `evaluate`, with a loss under which a batch with no targets adds nothing."""
    import mlx.core as mx

    if (parameter := get_signature(evaluate).parameters.get("loss")) is None:
        return named
    stock_loss = named.get("loss", parameter.default)

    def loss(*batch: Any) -> tuple[Any, Any]:
        mean, count = stock_loss(*batch)
        return mx.where(count > 0, mean, 0), count

    return named | {"loss": loss}


class Loaded(NamedTuple):
    """What mlx-lm loaded beside the model. It is empty if our hook was passed by."""

    tokenizer: Any = None
    base: BaseFingerprint | None = None


class TrainCall(TrainableNetwork):
    """The call to `train` that mlx-lm was about to make.

    Arguments that we do not know, such as `loss`, go on to `train`, and to `evaluate` if it has
    them too.
    """

    def __init__(
        self,
        train: Callable[..., None],
        arguments: dict[str, Any],
        loaded: Loaded,
        adapter_config: dict[str, Any],
        sources: dict[str, mlx_lm_data.SplitSource],
    ) -> None:
        self.sources = sources
        self.tokenizer, self.base = loaded
        self.adapter_config = adapter_config
        super().__init__(arguments["model"])
        self.optimizer = arguments["optimizer"]
        self.train_set, self.val_set = arguments["train_dataset"], arguments.get("val_dataset", ())
        self.args = arguments["args"]
        self._train, self._arguments = train, arguments
        sources["train"].rows = mlx_lm_data.unwrap_dataset(self.train_set)
        sources["valid"].rows = mlx_lm_data.unwrap_dataset(self.val_set)

    def batches(self, split: str, *, loop: bool, drawn: list[int] | None = None) -> Iterator[Any]:
        """Each pass draws one permutation from NumPy's global generator, at its first batch.

        The numbers of the rows in each batch are added to `drawn`.
        """
        import mlx.core as mx

        batches: Iterator[Any] = trainer.iterate_batches(
            dataset=self._watched(split, [] if drawn is None else drawn),
            batch_size=self.args.batch_size,
            max_seq_length=self.args.max_seq_length,
            loop=loop,
            comm_group=mx.distributed.init(),
        )
        return batches

    def _watched(self, split: str, drawn: list[int]) -> Any:
        dataset = self.train_set if split == "train" else self.val_set
        return mlx_lm_data.watched(dataset, self.sources[split], drawn)

    def adaptable_layers(self) -> list[str]:
        """The names, within a block, that LoRA's `keys` can have."""
        import mlx.nn as nn

        kinds = (nn.Linear, nn.QuantizedLinear)
        modules = self.model.layers[-1].named_modules()
        return sorted({n.removesuffix(".linear") for n, each in modules if isinstance(each, kinds)})

    def validate(
        self, batches: list[list[EncodedRow]], score: Callable[[list[EncodedRow]], BatchStats]
    ) -> float:
        """mlx-lm's validation loss over all ranks, from what `score` makes of each batch."""
        import mlx.core as mx

        taken = get_signature(trainer.evaluate).parameters.keys() - PARAMETERS["train"].split()
        passed_on = {name: value for name, value in self._arguments.items() if name in taken}
        other_loss = "loss" in passed_on and sparing_empty_batches(trainer.evaluate, passed_on)

        def loss(model: Any, rows: list[EncodedRow]) -> Any:
            scores = score(rows)
            if other_loss:
                return other_loss["loss"](model, *padded(rows, self.args.max_seq_length))
            return mx.array(scores.loss), mx.array(scores.tokens)

        with self.eval_mode():
            mean: float = trainer.evaluate(
                **passed_on | {"loss": loss, "iterate_batches": lambda **_: zip(batches)},
                model=self.model,
                dataset=self.val_set,
                batch_size=self.args.batch_size,
                num_batches=-1,
                max_seq_length=self.args.max_seq_length,
            )
        return mean

    def train_on_batches(
        self, batches: Iterator[Any], after_step: Callable[[dict[str, Any]], None]
    ) -> None:
        """Train on each of the batches, with a report after each.

        Raises:
            Mismatch: `train` did not take a batch and report on it, in turns.
        """
        turns = _Turns(batches, after_step, self.args)
        args = dataclasses.replace(
            self.args, iters=self.args.iters + 1, steps_per_report=1, steps_per_save=sys.maxsize
        )
        ours = {"args": args, "iterate_batches": turns.feed, "training_callback": turns}
        # Gradient checkpointing changes the layers' class, which a later run would inherit.
        with self.without_checkpointing(), contextlib.suppress(LoopEnded):
            self._train(**self._arguments | ours | {"val_dataset": None})
            raise TrainerMismatchError("its train ended before its batches did")


class _Turns(TrainingCallback):
    """Feeds `train` and takes its reports, and sees that the two alternate."""

    def __init__(
        self, batches: Iterator[Any], after_step: Callable[[dict[str, Any]], None], args: Any
    ) -> None:
        self._batches, self._after_step, self._args = batches, after_step, args
        self._report_is_due = False

    def feed(self, *positional: Any, **asked: Any) -> Iterator[Any]:
        sizes = {name: getattr(self._args, name) for name in ("batch_size", "max_seq_length")}
        known = asked.keys() == set(PARAMETERS["iterate_batches"].split())
        if positional or not known or not sizes.items() <= asked.items():
            raise TrainerMismatchError("its train asks for batches in another way")
        for batch in self._batches:
            self._report_is_due = True
            yield batch
            if self._report_is_due:
                raise TrainerMismatchError("its train does not report each step")
        raise LoopEnded

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        if not (self._report_is_due and train_info.keys() >= _STEP_KEYS):
            raise TrainerMismatchError("its train reports steps in another way")
        self._report_is_due = False
        self._after_step(train_info)
