"""The memory that is available to a job, and recognizing out-of-memory errors."""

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
    """Return the limit on MLX's memory: Metal's working set or the free memory, if that is less."""
    import mlx.core as mx

    free = psutil.virtual_memory().available + mx.get_active_memory() + mx.get_cache_memory()
    working_set = float(mx.device_info().get("max_recommended_working_set_size") or "inf")
    return min(
        MemoryLimit(working_set, "Metal's working set"), MemoryLimit(free, "the free memory")
    )


def is_out_of_memory(error: str) -> bool:
    """Return whether an error, given as its type and message, means that memory ran out."""
    return bool(_OUT_OF_MEMORY.search(error)) and not TOO_MANY_BUFFERS.search(error)
