"""Where this process stands in an `mx.distributed` job, and the few collectives that we need."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlx_report.utils.arrays import Floats

Group = Any  # mx.distributed.Group; MLX is imported only inside a job.

# `mlx.launch` sets the first, and MPI launchers one of the others.
JOB_VARIABLES = ("MLX_RANK", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK")
_CHUNK_BYTES = 2**26


def find_group(group: Group | None = None) -> Group | None:
    """The given group, or else the job's. Outside a job there is none."""
    if group is not None or not any(name in os.environ for name in JOB_VARIABLES):
        return group
    import mlx.core as mx

    return mx.distributed.init()


def get_rank(group: Group | None = None) -> int:
    """This process's rank; 0 outside a job."""
    group = find_group(group)
    return 0 if group is None else int(group.rank())


def get_world_size(group: Group | None = None) -> int:
    """The number of ranks; 1 outside a job."""
    group = find_group(group)
    return 1 if group is None else int(group.size())


def all_gather(values: Sequence[float], group: Group | None = None) -> Floats:
    """Every rank's values, a row for each rank, in double precision. A collective."""
    table = np.zeros((get_world_size(group), len(values)))
    table[get_rank(group)] = values
    if len(table) == 1:
        return table
    return np.frombuffer(_overlay(table.tobytes(), group)).reshape(table.shape)


def broadcast(data: bytes, group: Group | None = None, source: int = 0) -> bytes:
    """One rank's bytes, on every rank. A collective."""
    if get_world_size(group) == 1:
        return data
    size = int(all_gather([len(data)], group)[source, 0])
    data = data if get_rank(group) == source else bytes(size)
    starts = range(0, size, _CHUNK_BYTES)
    return b"".join(_overlay(data[start : start + _CHUNK_BYTES], group) for start in starts)


def all_gather_bytes(data: bytes, group: Group | None = None) -> list[bytes]:
    """Every rank's bytes, on every rank. A collective."""
    return [broadcast(data, group, source) for source in range(get_world_size(group))]


def _overlay(data: bytes, group: Group | None) -> bytes:
    """Merge buffers in which each byte is set by one rank at most.

    A sum of bytes is exact, and it is the one operation that every back end has.
    """
    import mlx.core as mx

    mine = mx.array(np.frombuffer(data, np.uint8))
    merged = mx.distributed.all_sum(mine, group=find_group(group), stream=mx.cpu)
    mx.eval(merged)
    return np.asarray(merged).tobytes()
