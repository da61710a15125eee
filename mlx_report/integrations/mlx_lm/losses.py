"""Compute mlx-lm's loss for each row separately, with logits only for the tokens that count."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_report.integrations.mlx_lm.network_profile import NetworkProfile, limit_pass_memory
from mlx_report.integrations.mlx_lm.prompt_cache import (
    MIN_PREFILL_TOKENS,
    PREFILL_STEP_SIZE,
    Cache,
    make_copyable_cache,
    materialize_cache,
    prefill,
    repeat_cache,
)
from mlx_report.integrations.patching import import_trainer
from mlx_report.utils.sequences import common_prefix_length

trainer = import_trainer("mlx_lm.tuner.trainer", "mlx-lm")


class EncodedRow(NamedTuple):
    """A tokenized row.

    Attributes:
        masked: The number of leading tokens that the training loss excludes.
        answer_start: The index of the answer's first token.
        answer_end: The index after the answer's last token.
    """

    tokens: list[int]
    masked: int
    answer_start: int
    answer_end: int

    @property
    def first_scored(self) -> int:
        """The index of the first token whose loss is needed."""
        return max(min(self.masked, self.answer_start), 1)  # Nothing predicts token 0.


class TokenStats(NamedTuple):
    """The summed loss of some tokens, their count, and how many of them were the argmax."""

    nll: float
    tokens: int
    correct: int


class RowStats(NamedTuple):
    """A row's statistics over the tokens that training learns, and over its answer alone."""

    learned: TokenStats
    answer: TokenStats


class BatchStats(NamedTuple):
    """The statistics of each row in a batch, with the batch's mean loss and token count.

    `loss` and `tokens` are as mlx-lm computes them, with one padding token after each row.
    """

    row_stats: list[RowStats]
    loss: float
    tokens: int


class _SharedPrefix(NamedTuple):
    """The cache and the `_score_tokens` result for the first `length` tokens of every row."""

    cache: Cache
    length: int
    scores: Any


class LossCalculator:
    """Computes per-row losses in batches. The network's weights must not change meanwhile.

    Args:
        rows: All the rows that will be scored, from which the shared prefix is found.
        max_length: The length limit, past which mlx-lm adds no padding.
        memory: The bytes that a batch may take.
        single_pass: Run one pass over a batch padded by mlx-lm, which gives exactly its rounding.
    """

    def __init__(
        self,
        network: Any,
        profile: NetworkProfile,
        rows: Sequence[EncodedRow],
        *,
        max_length: int,
        memory: float = math.inf,
        single_pass: bool = False,
    ) -> None:
        self._network = network
        self._rows = rows
        self._max_length = max_length
        self._profile = profile
        self._memory = memory
        self._single_pass = single_pass

    @functools.cached_property
    def _shared_prefix(self) -> _SharedPrefix | None:
        """The prefix that all rows share, run once. None if no cache can be used."""
        if self._single_pass or not self._profile.is_same_with_cache:
            return None
        cache = make_copyable_cache(self._network)
        if cache is None:
            return None
        rows = self._rows
        step = PREFILL_STEP_SIZE
        shared_length = common_prefix_length(*(row.tokens for row in rows))
        shared_length = min(shared_length, *(row.answer_start for row in rows))
        # One token less, so that the prefix's last target is shared too.
        length = shared_length - 1 if shared_length > MIN_PREFILL_TOKENS else 0
        tokens = mx.array([rows[0].tokens[: length + 1]])
        scores = np.zeros((2, 1, length))
        if min(row.first_scored for row in rows) > length:  # No row needs the prefix's losses.
            prefill(self._network, tokens[:, :-1], cache)
        else:
            for start in range(0, length, step):
                chunk = tokens[:, start : start + step + 1]
                scores[..., start : start + step] = _score_tokens(self._network, chunk, cache=cache)
                materialize_cache(cache)
        return _SharedPrefix(cache=cache, length=length, scores=scores)

    def count_batch(self, rows: Sequence[EncodedRow]) -> int:
        """Return how many of the first rows can be scored together. They come shortest first."""
        profile = self._profile
        prefix = self._shared_prefix
        shared = prefix.length if prefix else 0
        earliest = list(itertools.accumulate((row.first_scored for row in rows), min))

        def fits(count: int) -> bool:
            length = len(rows[count - 1].tokens)
            skipped = self._count_skipped_tokens(earliest[count - 1])
            scored = length - skipped
            widest_pass = max(scored, min(skipped - shared, PREFILL_STEP_SIZE))
            pass_bytes = profile.estimate_pass(widest_pass, context=length, logits=scored)
            # mlx-lm's cache sets aside room for another `PREFILL_STEP_SIZE` tokens.
            cache_bytes = profile.estimate_cache(length + PREFILL_STEP_SIZE) if skipped else 0
            if count * pass_bytes > limit_pass_memory(self._memory):
                return False
            return count * (pass_bytes + cache_bytes) <= self._memory

        return profile.count_rows([len(row.tokens) - shared for row in rows], fits)

    def _count_skipped_tokens(self, first_scored: int) -> int:
        """Return how many tokens of each row only go into the cache, and need no logits."""
        prefix = self._shared_prefix
        if prefix is None:
            return 0
        skipped = max(prefix.length, first_scored - 1)
        return skipped if skipped >= MIN_PREFILL_TOKENS else 0

    def run_batch(self, rows: Sequence[EncodedRow]) -> BatchStats:
        """Compute the loss and token accuracy of each row, and the batch's mean loss."""
        row_stats = []
        padded_stats = []
        for scores, row in zip(self._score_batch(rows).swapaxes(0, 1), rows, strict=True):
            first = max(row.masked, 1)
            length = len(row.tokens)
            learned = _sum_scores(scores[:, first:length])
            answer = _sum_scores(scores[:, row.answer_start : row.answer_end])
            row_stats.append(RowStats(learned=learned, answer=answer))
            padded_stats.append(_sum_scores(scores[:, first : length + 1]))
        token_count = sum(stats.tokens for stats in padded_stats)
        mean_loss = sum(stats.nll for stats in padded_stats) / max(token_count, 1)
        return BatchStats(row_stats=row_stats, loss=mean_loss, tokens=token_count)

    def _score_batch(self, rows: Sequence[EncodedRow]) -> Any:
        """Return scores as `_score_tokens` does, but indexed by the predicted token's position.

        Positions that no row needs may be left at 0.
        """
        tokens = self._pad_tokens(rows)
        scores = np.zeros((2, len(rows), tokens.shape[1]))
        prefix = self._shared_prefix
        skipped = self._count_skipped_tokens(min(row.first_scored for row in rows))
        if prefix is None or not skipped:
            scores[..., 1:] = _score_tokens(self._network, tokens)
            return scores
        cache = repeat_cache(prefix.cache, len(rows))
        prefill(self._network, tokens[:, prefix.length : skipped], cache)
        scores[..., 1 : prefix.length + 1] = prefix.scores
        if skipped + 1 < tokens.shape[1]:
            remaining = tokens[:, skipped:]
            scores[..., skipped + 1 :] = _score_tokens(self._network, remaining, cache=cache)
        return scores

    def _pad_tokens(self, rows: Sequence[EncodedRow]) -> mx.array:
        if self._single_pass:
            return pad_batch(rows, self._max_length)[0]
        width = min(max(len(row.tokens) for row in rows) + 1, self._max_length)
        return mx.array([row.tokens + [0] * (width - len(row.tokens)) for row in rows])


def _score_tokens(network: Any, tokens: mx.array, **options: Any) -> Any:
    """Return the loss of each token after the first, and whether it was the argmax.

    Returns:
        A NumPy array of shape (2, rows, length - 1): first the losses, then the argmax flags.
    """
    logits = network(tokens[:, :-1], **options)
    targets = tokens[:, 1:]
    is_correct = logits.argmax(axis=-1) == targets
    mx.async_eval(is_correct)  # This comes first, so that the loss can reuse the logits' memory.
    losses = nn.losses.cross_entropy(logits, targets).astype(mx.float32)
    del logits
    mx.eval(losses)
    return np.array([np.array(losses), np.array(is_correct)])


def _sum_scores(scores: Any) -> TokenStats:
    """Add up a slice of one row's losses and argmax flags."""
    losses, is_correct = scores
    return TokenStats(nll=float(losses.sum()), tokens=len(losses), correct=int(is_correct.sum()))


def pad_batch(rows: Sequence[EncodedRow], max_length: int) -> tuple[mx.array, mx.array]:
    """Pad rows into one batch as mlx-lm does. They must come shortest first, and fit the limit."""
    # A single batch needs no shuffle, so this draws nothing from NumPy's generator.
    pairs = [(row.tokens, row.masked) for row in rows]
    batch: tuple[mx.array, mx.array] = next(trainer.iterate_batches(pairs, len(pairs), max_length))
    return batch
