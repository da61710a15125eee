"""Tokens that many rows begin with, run through a model once."""

import copy
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from mlx_report.integrations.patching import import_trainer

caches = import_trainer("mlx_lm.models.cache", "mlx-lm")

Cache = list[Any]  # one of mlx-lm's for each layer
LEAST_TOKENS = 8  # that are worth a pass of their own
PREFILL_STEP_SIZE = 256  # tokens of a row in one pass


def new_cache(network: Any) -> Cache | None:
    """None unless all its layers keep caches of which we know that they can be copied."""
    cache: Cache = caches.make_prompt_cache(network)
    return cache if all(map(_can_be_copied, cache)) else None


def take_in(network: Any, tokens: mx.array, cache: Cache, at_once: int = PREFILL_STEP_SIZE) -> None:
    """Add them to the cache. MLX is lazy, so the logits that nobody asks for are never computed."""
    for start in range(0, tokens.shape[1], at_once):
        network(tokens[:, start : start + at_once], cache=cache)
        settle(cache)


def settle(cache: Cache) -> None:
    states = tree_flatten([layer.state for layer in cache])
    mx.eval([value for _, value in states if isinstance(value, mx.array)])


def for_rows(cache: Cache, rows: int) -> Cache:
    """A copy of one row's cache, for a batch."""
    return [_repeated(layer, rows) for layer in cache]


def _can_be_copied(layer: Any) -> bool:
    if type(layer) is caches.CacheList:
        return all(map(_can_be_copied, layer.caches))
    return type(layer) in (caches.KVCache, caches.RotatingKVCache, caches.ArraysCache)


def _repeated(layer: Any, rows: int) -> Any:
    if type(layer) is caches.CacheList:
        return caches.CacheList(*for_rows(layer.caches, rows))

    def repeated(value: Any) -> Any:
        return mx.repeat(value, rows, axis=0) if isinstance(value, mx.array) else value

    twin = copy.copy(layer)
    twin.state = tree_map(repeated, layer.state)
    return twin
