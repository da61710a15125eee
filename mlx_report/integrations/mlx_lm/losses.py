"""mlx-lm's loss, kept apart by example, with logits only where they are scored."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_report.integrations.mlx_lm.prompt_cache import (
    LEAST_TOKENS,
    PREFILL_STEP_SIZE,
    Cache,
    for_rows,
    new_cache,
    settle,
    take_in,
)
from mlx_report.integrations.patching import import_trainer
from mlx_report.utils.sequences import common_prefix_length

trainer = import_trainer("mlx_lm.tuner.trainer", "mlx-lm")


class EncodedRow(NamedTuple):
    """A row's tokens. Those after the first `masked` are learned, and a range is the answer."""

    tokens: list[int]
    masked: int
    answer_start: int
    answer_end: int

    @property
    def first_scored(self) -> int:
        return max(min(self.masked, self.answer_start), 1)  # Nothing predicts token 0.


class TokenStats(NamedTuple):
    """Sums over some of a row's tokens."""

    nll: float
    tokens: int
    correct: int


class RowStats(NamedTuple):
    """One row's."""

    learned: TokenStats
    answer: TokenStats


class BatchStats(NamedTuple):
    """`loss` and `tokens` are mlx-lm's, which take in a padding token after each example."""

    row_stats: list[RowStats]
    loss: float
    tokens: int


class _Start(NamedTuple):
    """What the first `length` tokens of every row come to. `scores` are as `_scores` gives them."""

    cache: Cache
    length: int
    scores: Any


class LossCalculator:
    """Scores batches of these rows, while the network's weights stay as they are.

    Args:
        limit: The length limit, past which mlx-lm adds no padding.
        at_once: How many tokens before the answer go through the network in one pass.
        single_pass: In one pass over mlx-lm's own batch, which gives its very roundings.
    """

    def __init__(
        self,
        network: Any,
        rows: Sequence[EncodedRow],
        limit: int,
        at_once: int = PREFILL_STEP_SIZE,
        *,
        single_pass: bool = False,
    ) -> None:
        self._network, self._rows, self._limit, self._single_pass = (
            network,
            rows,
            limit,
            single_pass,
        )
        self._at_once = at_once

    @functools.cached_property
    def _start(self) -> _Start | None:
        """None if the rows have to be scored the plain way."""
        rows = self._rows
        if self._single_pass or (cache := new_cache(self._network)) is None:
            return None
        length = min(
            common_prefix_length(*(row.tokens for row in rows)), *(r.answer_start for r in rows)
        )
        length = length - 1 if length > LEAST_TOKENS else 0  # Its last target is shared too.
        tokens, scores = mx.array([rows[0].tokens[: length + 1]]), np.zeros((2, 1, length))
        if min(row.first_scored for row in rows) > length:
            take_in(self._network, tokens[:, :-1], cache, self._at_once)
            return _Start(cache, length, scores)
        for at in range(0, length, self._at_once):
            part = tokens[:, at : at + self._at_once + 1]
            scores[..., at : at + self._at_once] = _scores(self._network, part, cache=cache)
            settle(cache)
        return _Start(cache, length, scores)

    def run_batch(self, rows: Sequence[EncodedRow]) -> BatchStats:
        tokens = self._tokens_of(rows)
        scores = np.zeros((2, len(rows), tokens.shape[1]))  # by the place of the token predicted
        start, skipped = self._start, min(row.first_scored for row in rows) - 1
        if start is None or max(start.length, skipped) < LEAST_TOKENS:
            scores[..., 1:] = _scores(self._network, tokens)
        else:
            cache, skipped = for_rows(start.cache, len(rows)), max(skipped, start.length)
            take_in(self._network, tokens[:, start.length : skipped], cache, self._at_once)
            scores[..., 1 : start.length + 1] = start.scores
            if skipped + 1 < tokens.shape[1]:
                scores[..., skipped + 1 :] = _scores(
                    self._network, tokens[:, skipped:], cache=cache
                )
        row_stats, with_padding = [], []
        for own, row in zip(scores.swapaxes(0, 1), rows, strict=True):
            first, length = max(row.masked, 1), len(row.tokens)
            answer = _tally(own[:, row.answer_start : row.answer_end])
            row_stats.append(RowStats(_tally(own[:, first:length]), answer))
            with_padding.append(_tally(own[:, first : length + 1]))
        count = sum(each.tokens for each in with_padding)
        return BatchStats(row_stats, sum(each.nll for each in with_padding) / max(count, 1), count)

    def _tokens_of(self, rows: Sequence[EncodedRow]) -> mx.array:
        if self._single_pass:
            return padded(rows, self._limit)[0]
        width = min(max(len(row.tokens) for row in rows) + 1, self._limit)
        return mx.array([row.tokens + [0] * (width - len(row.tokens)) for row in rows])


def _scores(network: Any, tokens: mx.array, **options: Any) -> Any:
    """For each token but the first: its loss, and whether it was the likeliest."""
    logits, targets = network(tokens[:, :-1], **options), tokens[:, 1:]
    is_correct = logits.argmax(axis=-1) == targets
    mx.eval(is_correct)  # First, so that the loss can have the logits' memory.
    losses = nn.losses.cross_entropy(logits, targets).astype(mx.float32)
    del logits
    return np.array([np.array(losses), np.array(is_correct)])


def _tally(scores: Any) -> TokenStats:
    losses, is_correct = scores
    return TokenStats(float(losses.sum()), len(losses), int(is_correct.sum()))


def padded(rows: Sequence[EncodedRow], limit: int) -> tuple[mx.array, mx.array]:
    """One batch, as mlx-lm pads it. The rows must come shortest first, and fit the limit."""
    # A single batch needs no shuffle, so this draws nothing from NumPy's generator.
    pairs = [(row.tokens, row.masked) for row in rows]
    batch: tuple[mx.array, mx.array] = next(trainer.iterate_batches(pairs, len(pairs), limit))
    return batch
