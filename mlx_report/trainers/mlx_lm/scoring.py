"""mlx-lm's loss, kept apart by example."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..patching import import_trainer

trainer = import_trainer("mlx_lm.tuner.trainer", "mlx-lm")

Encoded = tuple[list[int], int]  # a row's tokens, and how many of them are masked


class Tally(NamedTuple):
    """Sums over the tokens that one example teaches."""

    nll: float
    tokens: int
    correct: int


class BatchScores(NamedTuple):
    """`loss` and `count` are mlx-lm's, which take in a padding token after each example."""

    tallies: list[Tally]
    loss: mx.array
    count: mx.array


def score_batch(model: Any, tokens: mx.array, ranges: mx.array) -> BatchScores:
    """One forward pass. Each row of `ranges` has an example's masked and whole length."""
    logits, targets = model(tokens[:, :-1]), tokens[:, 1:]
    is_correct = logits.argmax(axis=-1) == targets
    mx.eval(is_correct)  # First, so that the loss can have the logits' memory.
    losses = nn.losses.cross_entropy(logits, targets).astype(mx.float32)
    del logits
    places, masked, length = mx.arange(1, tokens.shape[1]), ranges[:, :1], ranges[:, 1:]
    taught = (places >= masked) & (places < length)
    padded = (places >= masked) & (places <= length)
    sums = [mx.where(taught, each, 0).sum(axis=1) for each in (losses, taught, is_correct)]
    count = padded.sum()
    loss = mx.where(padded, losses, 0).sum() / mx.maximum(count, 1)
    mx.eval(sums, loss)
    columns: list[Any] = [each.tolist() for each in sums]
    return BatchScores(list(map(Tally, *columns)), loss, count)


def padded(examples: Sequence[Encoded], limit: int) -> tuple[mx.array, mx.array]:
    """One batch, as mlx-lm pads it. The examples must come shortest first, and fit the limit."""
    # A single batch needs no shuffle, so this draws nothing from NumPy's generator.
    batch: tuple[mx.array, mx.array] = next(trainer.iterate_batches(examples, len(examples), limit))
    return batch
