"""How much memory a job may take, and what it looks like to run out."""

import re
from typing import NamedTuple

import psutil

# Metal's limit on the number of buffers comes from the same allocator, and is no lack of bytes.
TOO_MANY_BUFFERS = re.compile(r"Resource limit \(\d+\) exceeded")
_LACK = re.compile(r"Insufficient Memory|OutOfMemory|malloc\]|bad_alloc|MemoryError")


class MemoryLimit(NamedTuple):
    """In bytes, with words for what sets it."""

    size: float
    source: str


def get_memory_limit() -> MemoryLimit:
    """For all that MLX holds in this process: the lesser of Metal's and of what is free."""
    import mlx.core as mx

    free = psutil.virtual_memory().available + mx.get_active_memory() + mx.get_cache_memory()
    working_set = float(mx.device_info().get("max_recommended_working_set_size") or "inf")
    return min(
        MemoryLimit(working_set, "Metal's working set"), MemoryLimit(free, "the free memory")
    )


def is_out_of_memory(error: str) -> bool:
    """By an error's type and message."""
    return bool(_LACK.search(error)) and not TOO_MANY_BUFFERS.search(error)
