"""Generate greedy answers in batches with mlx-lm, running the prompts' shared prefix only once."""

import functools
import itertools
import types
from collections.abc import Collection, Sequence
from typing import Any

import mlx.core as mx

from mlx_report.integrations.mlx_lm.prompt_cache import (
    MIN_PREFILL_TOKENS,
    Cache,
    make_copyable_cache,
    prefill,
    repeat_cache,
)
from mlx_report.integrations.patching import import_trainer
from mlx_report.utils.sequences import common_prefix_length

generation = import_trainer("mlx_lm.generate", "mlx-lm")


class GreedyGenerator:
    """Generates greedy answers to batches of prompts. The weights must not change meanwhile.

    Args:
        prompts: All the prompts that will be answered, from which the shared prefix is found.
        stops: The tokens that end an answer.
    """

    def __init__(
        self, network: Any, prompts: Sequence[list[int]], stops: Collection[int], max_tokens: int
    ) -> None:
        self._network = network
        self._prompts = prompts
        self._stops = stops
        self._max_tokens = max_tokens

    @functools.cached_property
    def _shared_prefix(self) -> tuple[Cache | None, int]:
        """The cache of the shared prefix (None if it cannot be copied), and the prefix's length."""
        cache = make_copyable_cache(self._network)
        length = common_prefix_length(*self._prompts) - 1
        if cache is None or length < MIN_PREFILL_TOKENS:
            return cache, 0
        prefill(self._network, mx.array([self._prompts[0][:length]]), cache)
        return cache, length

    def run_batch(self, prompts: Sequence[list[int]]) -> list[list[int]]:
        """Return each answer's tokens, without the stop token. One cut off has `max_tokens`."""
        cache, prefix_length = self._shared_prefix
        if cache is None:
            return [self._generate_unbatched(prompt) for prompt in prompts]
        answers: list[list[int]] = generation.batch_generate(
            self._network,
            # In place of a tokenizer: only the stop tokens are needed, and no text.
            types.SimpleNamespace(eos_token_ids=self._stops, decode=lambda _: ""),
            [prompt[prefix_length:] for prompt in prompts],
            prompt_caches=[repeat_cache(cache, 1) for _ in prompts] if prefix_length else None,
            max_tokens=self._max_tokens,
            return_token_ids=True,
        ).token_ids
        return answers

    def _generate_unbatched(self, prompt: list[int]) -> list[int]:
        steps = generation.generate_step(
            mx.array(prompt), self._network, max_tokens=self._max_tokens
        )
        tokens = (int(token) for token, _ in steps)
        return list(itertools.takewhile(lambda token: token not in self._stops, tokens))
