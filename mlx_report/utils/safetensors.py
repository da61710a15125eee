"""Read the metadata of safetensors files and hash their arrays, without MLX."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import crc32c
import msgspec

_MAX_HEADER_BYTES = 10**8  # the format's own limit
_METADATA_KEY = "__metadata__"
_CHUNK_BYTES = 2**22


class _ArrayEntry(msgspec.Struct):
    """The header's description of one array."""

    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def read_metadata(path: Path) -> dict[str, str]:
    """Return the metadata in the header of a safetensors file.

    Raises:
        ValueError: The file is damaged or truncated.
    """
    with path.open("rb") as file:
        metadata, _ = _read_header(file)
    return dict(metadata)


def read_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Return the shape of each array in a safetensors file.

    Raises:
        ValueError: The file is damaged or truncated.
    """
    with path.open("rb") as file:
        _, entries = _read_header(file)
    return {name: tuple(entry.shape) for name, entry in entries.items()}


def hash_arrays(paths: Iterable[Path]) -> str:
    """Hash the arrays in safetensors files, ignoring metadata, order and division into files.

    Raises:
        ValueError: A file is damaged or truncated.
    """
    arrays = []
    for path in paths:
        with path.open("rb") as file:
            _, entries = _read_header(file)
            data_start = file.tell()
            for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
                start, end = entry.data_offsets
                file.seek(data_start + start)
                checksum = _checksum_next_bytes(file, end - start)
                arrays.append((name, entry.dtype, entry.shape, checksum))
    return hashlib.sha256(repr(sorted(arrays)).encode()).hexdigest()[:16]


def _read_header(file: BinaryIO) -> tuple[dict[str, str], dict[str, _ArrayEntry]]:
    """Return the metadata and the entries by name, and leave the file at its first array."""
    file_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    header_size = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
    header = msgspec.json.decode(file.read(header_size), type=dict[str, Any])
    metadata = msgspec.convert(header.pop(_METADATA_KEY, None) or {}, dict[str, str])
    entries = msgspec.convert(header, dict[str, _ArrayEntry])
    data_size = max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if file_size < 8 + header_size + data_size:
        raise ValueError("the file is truncated")
    return metadata, entries


def _checksum_next_bytes(file: BinaryIO, count: int) -> int:
    """Return the CRC-32C of the next `count` bytes."""
    checksum = 0
    for start in range(0, count, _CHUNK_BYTES):
        checksum = crc32c.crc32c(file.read(min(_CHUNK_BYTES, count - start)), checksum)
    return checksum
