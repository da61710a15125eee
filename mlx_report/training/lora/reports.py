"""The numbers that the launcher reports about training."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlx_report.integrations.mlx_lm.training import TrainCall
from mlx_report.integrations.patching import patched
from mlx_report.loop.model_summary import iter_parameters
from mlx_report.utils.metrics import ANSWER_VALIDATION_METRICS, VAL_SCORE
from mlx_report.utils.training_config import TrainingConfig

GRAD_NORM = "mlx_report_grad_norm"
_NORM_SHARE = 0.02  # of the model's bytes, that the trained weights may have
_NEGLIGIBLE_BYTES = 2**20


_OF_A_REPORT = """
    train_loss learning_rate epoch trained_tokens iterations_per_second tokens_per_second
    peak_memory active_memory cache_memory
    """.split()


def recurring_keys(
    training_config: TrainingConfig, *, validates: bool, has_grad_norm: bool
) -> list[str]:
    """The numbers that a fine-tune reports as it goes, and so can choose its best weights by."""
    keys = [*_OF_A_REPORT, "grad_norm"] if has_grad_norm else _OF_A_REPORT
    if not validates:
        return keys
    if training_config.sample_prompt or training_config.sample_rows:
        keys = ["unfinished_samples", *keys]
    by_example = [
        each.key
        for each in (*ANSWER_VALIDATION_METRICS, *[VAL_SCORE] * bool(training_config.scorer))
    ]
    return ["val_loss", "val_perplexity", *by_example, "val_time", *keys]


@dataclass
class Window:
    """The steps since the last report."""

    steps: int = 0
    loss: float = 0.0
    tokens: int = 0
    seconds: float = 0.0
    updates: int = 0
    grad_norm: float = 0.0
    highest_loss: float = -math.inf
    its_rows: tuple[int, ...] = ()

    def add(
        self, loss: float, tokens: int, seconds: float, grad_norm: float | None, rows: list[int]
    ) -> None:
        self.steps += 1
        if not loss <= self.highest_loss:  # A NaN is the highest.
            self.highest_loss, self.its_rows = loss, tuple(sorted(rows))
        with np.errstate(all="ignore"):  # In single precision, to give mlx-lm's very number.
            self.loss = float(np.float32(self.loss) + np.float32(loss))
        self.tokens += tokens
        self.seconds += seconds
        if grad_norm is not None:
            self.updates += 1
            self.grad_norm += grad_norm

    def report(self) -> dict[str, float]:
        return {
            "train_loss": self.loss / self.steps,
            "iterations_per_second": self.steps / self.seconds,
            "tokens_per_second": self.tokens / self.seconds,
            **({"grad_norm": self.grad_norm / self.updates} if self.updates else {}),
        }


def memory(peak: int) -> dict[str, float]:
    return {
        "peak_memory": peak / 1e9,
        "active_memory": mx.get_active_memory() / 1e9,
        "cache_memory": mx.get_cache_memory() / 1e9,
    }


def perplexity(loss: float) -> float:
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf


def test_report(loss: float) -> dict[str, float]:
    return {"test_loss": loss, "test_perplexity": perplexity(loss)}


def has_grad_norm(training: TrainCall) -> bool:
    """The norm keeps the gradients alive for longer, so it is left out where they are large."""
    weights = list(iter_parameters(training.model))
    trained = sum(each.nbytes for each in weights if each.trainable)
    return trained <= max(_NORM_SHARE * sum(each.nbytes for each in weights), _NEGLIGIBLE_BYTES)


def measuring_grad_norm(training: TrainCall) -> contextlib.AbstractContextManager[None]:
    """Leave each update's norm in the optimizer's state, the one way out of the compiled step."""
    optimizer, stock_update = training.optimizer, training.optimizer.update
    if not has_grad_norm(training):
        optimizer.state.pop(GRAD_NORM, None)  # A checkpoint may have brought one.
        return contextlib.nullcontext()

    def update(model: Any, gradients: Any) -> None:
        stock_update(model, gradients)
        squares = [g.astype(mx.float32).square().sum() for _, g in tree_flatten(gradients)]
        optimizer.state[GRAD_NORM] = mx.stack(squares).sum().sqrt()

    return patched(optimizer, update=update)
