"""The rank of this process in an `mx.distributed` job, and a few collective operations.

Every rank must call a collective operation, or the others wait forever.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlx_report.utils.arrays import Floats

Group = Any  # mx.distributed.Group; MLX is imported only inside a distributed job.

# `mlx.launch` sets the first, and MPI launchers one of the others.
JOB_VARIABLES = ("MLX_RANK", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK")
_CHUNK_BYTES = 2**26


def find_group(group: Group | None = None) -> Group | None:
    """Return `group` if it is given, else the distributed job's group, or None outside a job."""
    if group is not None or not any(name in os.environ for name in JOB_VARIABLES):
        return group
    import mlx.core as mx

    return mx.distributed.init()


def get_rank(group: Group | None = None) -> int:
    """Return the rank of this process, or 0 outside a distributed job."""
    group = find_group(group)
    return 0 if group is None else int(group.rank())


def get_world_size(group: Group | None = None) -> int:
    """Return the number of ranks, or 1 outside a distributed job."""
    group = find_group(group)
    return 1 if group is None else int(group.size())


def all_gather(values: Sequence[float], group: Group | None = None) -> Floats:
    """Return the values of all ranks in double precision, one row per rank. It is a collective."""
    table = np.zeros((get_world_size(group), len(values)))
    table[get_rank(group)] = values
    if len(table) == 1:
        return table
    return np.frombuffer(_merge_buffers(table.tobytes(), group)).reshape(table.shape)


def broadcast(data: bytes, group: Group | None = None, source: int = 0) -> bytes:
    """Return the bytes of rank `source` on every rank. It is a collective."""
    if get_world_size(group) == 1:
        return data
    size = int(all_gather([len(data)], group)[source, 0])
    if get_rank(group) != source:
        data = bytes(size)
    starts = range(0, size, _CHUNK_BYTES)
    return b"".join(_merge_buffers(data[start : start + _CHUNK_BYTES], group) for start in starts)


def all_gather_bytes(data: bytes, group: Group | None = None) -> list[bytes]:
    """Return the bytes of all ranks on every rank. It is a collective."""
    return [broadcast(data, group, source) for source in range(get_world_size(group))]


def _merge_buffers(data: bytes, group: Group | None) -> bytes:
    """Merge the buffers of all ranks, where each byte is nonzero on at most one rank.

    It uses a sum, which is exact for bytes and is the only operation that every backend has.
    """
    import mlx.core as mx

    local = mx.array(np.frombuffer(data, np.uint8))
    merged = mx.distributed.all_sum(local, group=find_group(group), stream=mx.cpu)
    mx.eval(merged)
    return np.asarray(merged).tobytes()
