"""Greedy answers, through mlx-lm, with what the prompts share run once."""

import functools
import itertools
import types
from collections.abc import Collection, Sequence
from typing import Any

import mlx.core as mx

from mlx_report.integrations.mlx_lm.prompt_cache import (
    LEAST_TOKENS,
    Cache,
    for_rows,
    new_cache,
    take_in,
)
from mlx_report.integrations.patching import import_trainer
from mlx_report.utils.sequences import common_prefix_length

generation = import_trainer("mlx_lm.generate", "mlx-lm")


class GreedyGenerator:
    """Answers batches of these prompts, while the network's weights stay as they are."""

    def __init__(
        self, network: Any, prompts: Sequence[list[int]], stops: Collection[int], max_tokens: int
    ) -> None:
        self._network, self._prompts = network, prompts
        self._stops, self._max_tokens = stops, max_tokens

    @functools.cached_property
    def _start(self) -> tuple[Cache | None, int]:
        """The cache after the first so many tokens of every prompt, if it can be copied."""
        cache, length = new_cache(self._network), common_prefix_length(*self._prompts) - 1
        if cache is None or length < LEAST_TOKENS:
            return cache, 0
        take_in(self._network, mx.array([self._prompts[0][:length]]), cache)
        return cache, length

    def run_batch(self, prompts: Sequence[list[int]]) -> list[list[int]]:
        """Without their end token. One that did not stop has `max_tokens`."""
        cache, length = self._start
        if cache is None:
            return list(map(self._alone, prompts))
        answers: list[list[int]] = generation.batch_generate(
            self._network,
            types.SimpleNamespace(eos_token_ids=self._stops, decode=lambda _: ""),
            [prompt[length:] for prompt in prompts],
            prompt_caches=[for_rows(cache, 1) for _ in prompts] if length else None,
            max_tokens=self._max_tokens,
            return_token_ids=True,
        ).token_ids
        return answers

    def _alone(self, prompt: list[int]) -> list[int]:
        steps = generation.generate_step(
            mx.array(prompt), self._network, max_tokens=self._max_tokens
        )
        tokens = (int(token) for token, _ in steps)
        return list(itertools.takewhile(lambda token: token not in self._stops, tokens))
