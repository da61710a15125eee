"""Fill and copy mlx-lm's prompt caches, so that a prefix that many rows share is run only once."""

import copy
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from mlx_report.integrations.patching import import_trainer

caches = import_trainer("mlx_lm.models.cache", "mlx-lm")

Cache = list[Any]  # one of mlx-lm's cache objects for each layer
MIN_PREFILL_TOKENS = 8  # A shorter prefix is not worth a forward pass of its own.
PREFILL_STEP_SIZE = 256  # the most tokens of a row in one forward pass
BATCH_CACHE_STEP = 64  # tokens by which a batch's cache grows. mlx-lm's 256 is mostly left empty.


def make_copyable_cache(network: Any) -> Cache | None:
    """Return an empty cache, or None if a layer's cache is not of a type that we can copy."""
    cache: Cache = caches.make_prompt_cache(network)
    return cache if all(map(_can_be_copied, cache)) else None


def prefill(
    network: Any, tokens: mx.array, cache: Cache, step_size: int = PREFILL_STEP_SIZE
) -> None:
    """Add tokens to the cache. MLX is lazy, so their unused logits are never computed."""
    for start in range(0, tokens.shape[1], step_size):
        network(tokens[:, start : start + step_size], cache=cache)
        materialize_cache(cache)


def materialize_cache(cache: Cache) -> None:
    """Make MLX compute the cache's lazy arrays now."""
    states = tree_flatten([layer.state for layer in cache])
    mx.eval([value for _, value in states if isinstance(value, mx.array)])


def repeat_cache(cache: Cache, batch_size: int) -> Cache:
    """Return a copy of a one-row cache, repeated for each row of a batch."""
    return [_repeat_layer_cache(layer, batch_size) for layer in cache]


def make_batch_cache(cache: Cache, batch_size: int) -> Cache:
    """Like `repeat_cache`, but the rows may then differ in length, and be added or dropped."""
    batch_cache = [layer.merge([layer]) for layer in cache]
    for layer in batch_cache:
        layer.filter([0] * batch_size)
        if type(layer) is caches.BatchKVCache:
            layer.step = BATCH_CACHE_STEP
    return batch_cache


def _can_be_copied(layer: Any) -> bool:
    if type(layer) is caches.CacheList:
        return all(map(_can_be_copied, layer.caches))
    return type(layer) in (caches.KVCache, caches.RotatingKVCache, caches.ArraysCache)


def _repeat_layer_cache(layer: Any, batch_size: int) -> Any:
    if type(layer) is caches.CacheList:
        return caches.CacheList(*repeat_cache(layer.caches, batch_size))

    def repeat(value: Any) -> Any:
        return mx.repeat(value, batch_size, axis=0) if isinstance(value, mx.array) else value

    repeated = copy.copy(layer)
    repeated.state = tree_map(repeat, layer.state)
    return repeated
