"""The memory that is available to a job, and recognizing out-of-memory errors."""

import math
import re
from typing import NamedTuple

import psutil

# Metal's limit on the number of buffers. The error comes from the same allocator as an
# out-of-memory error, but it does not mean that memory ran out.
TOO_MANY_BUFFERS = re.compile(r"Resource limit \(\d+\) exceeded")
_OUT_OF_MEMORY = re.compile(r"Insufficient Memory|OutOfMemory|malloc\]|bad_alloc|MemoryError")


class MemoryLimit(NamedTuple):
    """A limit in bytes, with a phrase that says what imposes it."""

    size: float
    source: str


def get_memory_limit() -> MemoryLimit:
    """Return the limit on MLX's memory: Metal's working set or, without Metal, the free memory.

    A Mac's free memory is no limit, since macOS compresses and swaps other programs to make room.
    """
    import mlx.core as mx

    working_set = mx.device_info().get("max_recommended_working_set_size")
    if working_set:
        return MemoryLimit(float(working_set), "Metal's working set")
    return MemoryLimit(_get_free_memory(), "the free memory")


def _get_free_memory() -> float:
    """Return the memory that is unused, or that MLX already holds."""
    import mlx.core as mx

    held = mx.get_active_memory() + mx.get_cache_memory()
    return float(psutil.virtual_memory().available + held)


def get_batch_memory() -> float:
    """Return the memory that an evaluation's batch may take: up to half of what is left.

    It is a power of two. Small changes in free memory then do not change the batches, and with
    them the rounding of the results.
    """
    import mlx.core as mx

    free_on_gpu = mx.device_info().get("free_memory")  # CUDA's memory is not the machine's.
    if free_on_gpu is None:
        spare = min(get_memory_limit().size, _get_free_memory()) - mx.get_active_memory()
    else:
        spare = free_on_gpu + mx.get_cache_memory()
    return float(2 ** math.floor(math.log2(max(spare / 2, 1))))


def is_out_of_memory(error: str) -> bool:
    """Return whether an error, given as its type and message, means that memory ran out."""
    return bool(_OUT_OF_MEMORY.search(error)) and not TOO_MANY_BUFFERS.search(error)
