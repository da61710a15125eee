"""Generate greedy answers in large batches, running the prompts' shared prefix only once.

mlx-lm's `batch_generate` handles each sequence in Python at each step, which takes longer than a
small model does on a GPU. This loop uses its batch caches, and handles the batch as one array.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import mlx.core as mx

from mlx_report.integrations.mlx_lm.network_profile import NetworkProfile, limit_pass_memory
from mlx_report.integrations.mlx_lm.prompt_cache import (
    BATCH_CACHE_STEP,
    MIN_PREFILL_TOKENS,
    PREFILL_STEP_SIZE,
    Cache,
    make_batch_cache,
    make_copyable_cache,
    materialize_cache,
    prefill,
)
from mlx_report.integrations.patching import import_trainer
from mlx_report.utils.sequences import common_prefix_length

generation = import_trainer("mlx_lm.generate", "mlx-lm")

# Dropping rows copies the cache, so it waits until this share of the batch has finished.
_FINISHED_SHARE_TO_DROP = 1 / 8


class GreedyGenerator:
    """Generates greedy answers to batches of prompts. The weights must not change meanwhile.

    Args:
        prompts: All the prompts that will be answered, from which the shared prefix is found.
        stops: The tokens that end an answer.
        memory: The bytes that a batch may take.
        on_progress: Called after each pass, with how many of the batch's answers are done. An
            unfinished one counts for its share of `max_tokens`.
    """

    def __init__(
        self,
        network: Any,
        profile: NetworkProfile,
        prompts: Sequence[list[int]],
        *,
        stops: Collection[int],
        max_tokens: int,
        memory: float,
        on_progress: Callable[[float], None] = lambda done: None,
    ) -> None:
        self._network = network
        self._profile = profile
        self._stops = set(stops)
        self._max_tokens = max_tokens
        self._memory = memory
        self._on_progress = on_progress
        # The last token of each prompt begins its answer, and the one before it fills the cache.
        shared_length = common_prefix_length(*prompts) - 2 if prompts else 0
        self._prefix = prompts[0][:shared_length] if shared_length >= MIN_PREFILL_TOKENS else []

    @functools.cached_property
    def _prefix_cache(self) -> Cache | None:
        """The cache of the shared prefix, or None if the network's cache cannot be batched."""
        cache = make_copyable_cache(self._network)
        if cache is not None and self._prefix:
            prefill(self._network, mx.array([self._prefix]), cache)
        return cache

    def count_batch(self, prompts: Sequence[list[int]]) -> int:
        """Return how many of the first prompts can be answered together."""
        if self._prefix_cache is None:
            return 1
        longest = 0
        for count, prompt in enumerate(prompts, 1):
            longest = max(longest, len(prompt))
            if count * self._estimate_row(longest) > self._memory:
                return max(count - 1, 1)
        return len(prompts)

    def _estimate_row(self, prompt_length: int) -> int:
        """Return the memory of one row at the end of its answer."""
        length = prompt_length + self._max_tokens
        cache = self._profile.estimate_cache(length + BATCH_CACHE_STEP)
        return cache + 2 * self._profile.estimate_pass(1, context=length, logits=1)

    def run_batch(self, prompts: Sequence[list[int]]) -> list[list[int]]:
        """Return each answer's tokens, without the stop token. One cut off has `max_tokens`."""
        if self._prefix_cache is None:
            return [self._generate_unbatched(prompt) for prompt in prompts]
        cache = self._prefill([prompt[len(self._prefix) : -1] for prompt in prompts])
        return self._decode(mx.array([prompt[-1] for prompt in prompts]), cache)

    def _prefill(self, rows: list[list[int]]) -> Cache:
        """Return one cache for all the rows. Those of similar length are run together."""
        lengths = [len(row) for row in rows]
        context = len(self._prefix) + max(lengths)
        # The caches are not yet being copied, which leaves half of their memory free.
        spare = self._memory - len(rows) * self._profile.estimate_cache(context) / 2
        cache: Cache = []
        start = 0
        while start < len(rows):
            count = self._count_prefill_rows(lengths[start:], context, limit_pass_memory(spare))
            group_cache = self._prefill_group(rows[start : start + count])
            for layer, group_layer in zip(cache, group_cache, strict=False):
                layer.extend(group_layer)
            cache = cache or group_cache
            materialize_cache(cache)
            self._on_progress(0)
            start += count
        return cache

    def _count_prefill_rows(self, lengths: list[int], context: int, memory: float) -> int:
        def fits(count: int) -> bool:
            tokens = min(lengths[count - 1], PREFILL_STEP_SIZE)
            return count * self._profile.estimate_pass(tokens, context=context, logits=0) <= memory

        return self._profile.count_rows(lengths, fits)

    def _prefill_group(self, rows: list[list[int]]) -> Cache:
        """Run rows, padded on the right, after the shared prefix."""
        assert self._prefix_cache is not None
        cache = make_batch_cache(self._prefix_cache, len(rows))
        lengths = [len(row) for row in rows]
        padding = [max(lengths) - length for length in lengths]
        if any(padding):
            for layer in cache:
                layer.prepare(lengths=lengths, right_padding=padding)
        tokens = mx.array([row + [0] * pad for row, pad in zip(rows, padding, strict=True)])
        prefill(self._network, tokens, cache)
        for layer in cache:
            layer.finalize()
        return cache

    def _decode(self, last_tokens: mx.array, cache: Cache) -> list[list[int]]:
        """Continue every row of the cache until it stops or reaches the limit."""

        def start_step(tokens: mx.array) -> mx.array:
            next_tokens = self._network(tokens[:, None], cache=cache)[:, -1].argmax(axis=-1)
            mx.async_eval(next_tokens)
            return next_tokens

        answers: list[list[int]] = [[] for _ in range(len(last_tokens))]
        rows = list(range(len(answers)))  # the answer that each row of the cache belongs to
        unfinished = set(rows)
        upcoming = start_step(last_tokens)
        for length in range(1, self._max_tokens + 1):
            tokens = upcoming
            if length < self._max_tokens:  # The device runs the next step while we read this one.
                upcoming = start_step(tokens)
            for row, token in zip(rows, tokens.tolist(), strict=True):
                if token in self._stops:
                    unfinished.discard(row)
                elif row in unfinished:
                    answers[row].append(token)
            self._on_progress(len(answers) - len(unfinished) * (1 - length / self._max_tokens))
            if not unfinished:
                break
            if len(unfinished) <= (1 - _FINISHED_SHARE_TO_DROP) * len(rows):
                kept = [index for index, row in enumerate(rows) if row in unfinished]
                rows = [rows[index] for index in kept]
                upcoming = upcoming[mx.array(kept)]
                for layer in cache:
                    layer.filter(kept)
        return answers

    def _generate_unbatched(self, prompt: list[int]) -> list[int]:
        steps = generation.generate_step(
            mx.array(prompt), self._network, max_tokens=self._max_tokens
        )
        tokens = (int(token) for token, _ in steps)
        return list(itertools.takewhile(lambda token: token not in self._stops, tokens))
