"""Drive mlx-lm's `train` function one step at a time.

`train` only runs the steps: it is told to report each one, and never to validate or save. Its
iteration counter always starts at 1, so whatever depends on the count happens between steps, in the
iterator that feeds it batches.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import mlx.core as mx
from mlx import nn

from mlx_report.integrations.mlx_lm import data as mlx_lm_data
from mlx_report.integrations.mlx_lm.compatibility import TrainerMismatchError
from mlx_report.integrations.mlx_lm.losses import BatchStats, EncodedRow, pad_batch
from mlx_report.integrations.mlx_lm.models import TrainableNetwork
from mlx_report.integrations.patching import LoopEnded, import_trainer
from mlx_report.runs.base_model import BaseFingerprint
from mlx_report.utils.signatures import get_signature
from mlx_report.utils.training_callback import TrainingCallback

trainer = import_trainer("mlx_lm.tuner.trainer", "mlx-lm")

_KNOWN_TRAIN_PARAMETERS = set(
    "model optimizer train_dataset val_dataset args iterate_batches training_callback".split()
)
_ITERATE_BATCHES_KEYWORDS = {"dataset", "batch_size", "max_seq_length", "loop", "comm_group"}
_REQUIRED_REPORT_KEYS = {"train_loss", "trained_tokens", "iterations_per_second"}


def has_targets(batch: Any) -> bool:
    """Return whether any token counts for the loss, in a batch of tokens and per-row ranges."""
    tokens, ranges = batch
    return any(max(first, 1) <= min(last, tokens.shape[1] - 1) for first, last in ranges.tolist())


def with_empty_batch_guard(evaluate: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords for `evaluate`, with a loss that is 0 for a batch without targets."""
    parameter = get_signature(evaluate).parameters.get("loss")
    if parameter is None:
        return kwargs
    original_loss = kwargs.get("loss", parameter.default)

    def loss(*batch: Any) -> tuple[Any, Any]:
        mean, count = original_loss(*batch)
        return mx.where(count > 0, mean, 0), count

    return kwargs | {"loss": loss}


class LoadResult(NamedTuple):
    """The tokenizer and base fingerprint from mlx-lm's `load`. Both are None if our hook missed."""

    tokenizer: Any = None
    base: BaseFingerprint | None = None


class TrainCall(TrainableNetwork):
    """An intercepted call to mlx-lm's `train`, with its model, optimizer, data and arguments.

    Arguments that we do not know, such as `loss`, are passed on to `train`, and also to `evaluate`
    if it takes them.
    """

    def __init__(
        self,
        train: Callable[..., None],
        arguments: dict[str, Any],
        load_result: LoadResult,
        adapter_config: dict[str, Any],
        sources: dict[str, mlx_lm_data.SplitSource],
    ) -> None:
        super().__init__(arguments["model"])
        self.sources = sources
        self.tokenizer = load_result.tokenizer
        self.base = load_result.base
        self.adapter_config = adapter_config
        self.optimizer = arguments["optimizer"]
        self.train_set = arguments["train_dataset"]
        self.val_set = arguments.get("val_dataset", ())
        self.args = arguments["args"]
        self._train = train
        self._arguments = arguments
        sources["train"].rows = mlx_lm_data.unwrap_dataset(self.train_set)
        sources["valid"].rows = mlx_lm_data.unwrap_dataset(self.val_set)

    def batches(self, split: str, *, loop: bool, drawn: list[int] | None = None) -> Iterator[Any]:
        """Return mlx-lm's batch iterator for the "train" or the "valid" split.

        Each epoch draws one permutation from NumPy's global generator, at its first batch.

        Args:
            loop: Repeat the split forever.
            drawn: A list to which the numbers of each batch's rows are appended.
        """
        if drawn is None:
            drawn = []
        dataset = self.train_set if split == "train" else self.val_set
        batches: Iterator[Any] = trainer.iterate_batches(
            dataset=mlx_lm_data.track_row_access(dataset, self.sources[split], drawn),
            batch_size=self.args.batch_size,
            max_seq_length=self.args.max_seq_length,
            loop=loop,
            comm_group=mx.distributed.init(),
        )
        return batches

    def list_adaptable_layers(self) -> list[str]:
        """Return the layer names, within a block, that are valid as LoRA `keys`."""
        names = {
            name.removesuffix(".linear")
            for name, module in self.model.layers[-1].named_modules()
            if isinstance(module, nn.Linear | nn.QuantizedLinear)
        }
        return sorted(names)

    def validate(
        self, batches: list[list[EncodedRow]], score: Callable[[list[EncodedRow]], BatchStats]
    ) -> float:
        """Return the validation loss over all ranks, as mlx-lm's `evaluate` averages it.

        Args:
            score: Computes a batch's loss. If `train` was given a custom loss, `score` is still
                called, but the custom loss is the one that is averaged.
        """
        evaluate_parameters = get_signature(trainer.evaluate).parameters.keys()
        extra_names = evaluate_parameters - _KNOWN_TRAIN_PARAMETERS
        extra = {name: value for name, value in self._arguments.items() if name in extra_names}
        custom_loss = None
        if "loss" in extra:
            custom_loss = with_empty_batch_guard(trainer.evaluate, extra)["loss"]

        def loss(model: Any, rows: list[EncodedRow]) -> Any:
            stats = score(rows)
            if custom_loss is not None:
                return custom_loss(model, *pad_batch(rows, self.args.max_seq_length))
            return mx.array(stats.loss), mx.array(stats.tokens)

        overrides = {"loss": loss, "iterate_batches": lambda **_: zip(batches)}
        with self.eval_mode():
            mean: float = trainer.evaluate(
                **(extra | overrides),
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
        """Train one step on each batch, and call `after_step` with mlx-lm's report of it.

        Raises:
            TrainerMismatchError: `train` did not alternate between taking a batch and reporting.
        """
        feeder = _BatchFeeder(batches, after_step, self.args)
        args = dataclasses.replace(
            self.args, iters=self.args.iters + 1, steps_per_report=1, steps_per_save=sys.maxsize
        )
        overrides = {
            "args": args,
            "iterate_batches": feeder.iterate_batches,
            "training_callback": feeder,
            "val_dataset": None,
        }
        # Gradient checkpointing changes the layers' class, which a later run would inherit.
        with self.without_checkpointing(), contextlib.suppress(LoopEnded):
            self._train(**(self._arguments | overrides))
            raise TrainerMismatchError("its train() ended before all batches were used")


class _BatchFeeder(TrainingCallback):
    """Feeds batches to `train`, receives its reports, and checks that the two alternate."""

    def __init__(
        self, batches: Iterator[Any], after_step: Callable[[dict[str, Any]], None], args: Any
    ) -> None:
        self._batches = batches
        self._after_step = after_step
        self._args = args
        self._is_report_due = False

    def iterate_batches(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Yield our batches in place of mlx-lm's, and then raise LoopEnded."""
        sizes = {name: getattr(self._args, name) for name in ("batch_size", "max_seq_length")}
        has_expected_names = kwargs.keys() == _ITERATE_BATCHES_KEYWORDS
        if args or not has_expected_names or not sizes.items() <= kwargs.items():
            raise TrainerMismatchError("its train() requests batches in an unsupported way")
        for batch in self._batches:
            self._is_report_due = True
            yield batch
            if self._is_report_due:
                raise TrainerMismatchError("its train() does not report each step")
        raise LoopEnded

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        if not (self._is_report_due and train_info.keys() >= _REQUIRED_REPORT_KEYS):
            raise TrainerMismatchError("its train() reports steps in an unsupported way")
        self._is_report_due = False
        self._after_step(train_info)
