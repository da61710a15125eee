"""Estimate a network's memory for a batch, and test whether it may use a prompt cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_report.integrations.mlx_lm.prompt_cache import Cache, caches, make_copyable_cache

# The estimates below are in float32, and are meant to be too high.
_FLOAT_BYTES = 4
_LIVE_ACTIVATIONS = 8  # arrays as wide as the widest layer that exist at one time
_LIVE_LOGITS = 2
_WIDTH_PER_HEAD = 64
_MIN_HEADS = 4

# A CPU is fastest while a pass's arrays stay small. A GPU gains little from more tokens than this.
_MAX_CPU_PASS_BYTES = 2**28
_MAX_PASS_TOKENS = 2**14
# A batch may have this much padding: a share of its tokens, or as much as is cheaper than a pass.
_PADDING_SHARE = 1 / 8
_FREE_PADDING_BYTES = 2**24


@dataclass(frozen=True, kw_only=True)
class NetworkProfile:
    """Estimates of a network's memory in bytes, without its weights.

    Attributes:
        is_same_with_cache: A cache leaves the logits as they are. That is not so for Gemma 3n,
            whose layers share keys only when they are given a cache.
        state_bytes: A row's recurrent state, whatever its length.
        cache_bytes: The keys and values of one token.
        activation_bytes: The intermediate arrays of one token.
        attention_bytes: The attention scores of one pair of tokens.
        logit_bytes: The logits of one token.
    """

    is_same_with_cache: bool
    state_bytes: int
    cache_bytes: int
    activation_bytes: int
    attention_bytes: int
    logit_bytes: int

    @classmethod
    def measure(cls, network: Any) -> Self:
        """Run three tokens through a network in evaluation mode, with and without a cache."""
        tokens = mx.array([[1, 2, 3]])
        logits = network(tokens)
        cache = make_copyable_cache(network)
        is_same = False
        if cache is not None:
            difference = mx.abs(network(tokens, cache=cache) - logits).max()
            tolerance = 2 * mx.finfo(logits.dtype).eps + 1e-5
            is_same = bool(difference <= tolerance * mx.abs(logits).max())

        state_bytes = 0
        cache_bytes = 0
        for layer in _iter_layer_caches(cache or []):
            if isinstance(layer, caches.ArraysCache):
                state_bytes += layer.nbytes
            elif layer.keys is not None:
                cache_bytes += layer.nbytes // layer.keys.shape[2]
        # Only Metal has a kernel for recurrent layers. Elsewhere, each token keeps its own state.
        states_per_token = 0 if mx.metal.is_available() else 2 * state_bytes // len(network.layers)
        vocabulary = logits.shape[-1]
        weights = tree_flatten([layer.parameters() for layer in network.layers])
        width = max(weight.shape[-2] for _, weight in weights if weight.ndim > 1)
        return cls(
            is_same_with_cache=is_same,
            state_bytes=state_bytes,
            cache_bytes=cache_bytes,
            activation_bytes=_LIVE_ACTIVATIONS * _FLOAT_BYTES * width + states_per_token,
            attention_bytes=2 * _FLOAT_BYTES * max(width // _WIDTH_PER_HEAD, _MIN_HEADS),
            logit_bytes=_LIVE_LOGITS * _FLOAT_BYTES * vocabulary,
        )

    def estimate_cache(self, length: int) -> int:
        """Return twice the size of one row's cache, since a cache is copied as it grows."""
        return 2 * (self.state_bytes + self.cache_bytes * length)

    def estimate_pass(self, tokens: int, *, context: int, logits: int) -> int:
        """Return the memory of one row in a forward pass, without its cache.

        Args:
            tokens: The number of tokens in the pass.
            context: The number of tokens that they attend to.
            logits: The number of them whose logits are computed.
        """
        per_token = self.activation_bytes + self.attention_bytes * context
        return tokens * per_token + logits * self.logit_bytes

    def count_rows(self, lengths: Sequence[int], fits: Callable[[int], bool]) -> int:
        """Return how many of the first rows to pad into one batch. That is at least one.

        Args:
            lengths: The number of tokens that each row adds to a pass.
            fits: Returns whether so many rows fit in memory. It is called with 1, 2, 3 and so on.
        """
        free_padding = _FREE_PADDING_BYTES // self.activation_bytes
        total = 0
        longest = 0
        for count, length in enumerate(lengths, 1):
            total += length
            longest = max(longest, length)
            padded = count * longest
            is_wasteful = padded - total > max(_PADDING_SHARE * total, free_padding)
            if not fits(count) or is_wasteful or padded > _MAX_PASS_TOKENS:
                return max(count - 1, 1)
        return len(lengths)


def limit_pass_memory(memory: float) -> float:
    """Return how much of the available memory one forward pass should use on this device."""
    return min(memory, _MAX_CPU_PASS_BYTES) if mx.default_device() == mx.cpu else memory


def _iter_layer_caches(cache: Cache) -> Iterator[Any]:
    for layer in cache:
        if isinstance(layer, caches.CacheList):
            yield from _iter_layer_caches(layer.caches)
        else:
            yield layer
