"""What a safetensors file says of itself. None of it needs MLX."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import crc32c
import msgspec

_MAX_HEADER_BYTES = 10**8  # the format's own limit
_METADATA = "__metadata__"
_CHUNK_BYTES = 2**22


def read_metadata(path: Path) -> dict[str, str]:
    """Raises ValueError if the file is damaged or cut short."""
    with path.open("rb") as file:
        return dict(_read_header(file)[0])


def hash_arrays(paths: Iterable[Path]) -> str:
    """The same for the same arrays, whatever their metadata, order or division into files.

    Raises:
        ValueError: A file is damaged or cut short.
    """
    arrays = []
    for path in paths:
        with path.open("rb") as file:
            entries, origin = _read_header(file)[1], file.tell()
            for name, entry in sorted(entries.items(), key=lambda each: each[1].data_offsets):
                start, end = entry.data_offsets
                file.seek(origin + start)
                arrays.append((name, entry.dtype, entry.shape, _crc(file, end - start)))
    return hashlib.sha256(repr(sorted(arrays)).encode()).hexdigest()[:16]


class _Entry(msgspec.Struct):
    """Where one array is."""

    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def _read_header(file: BinaryIO) -> tuple[dict[str, str], dict[str, _Entry]]:
    """Leaves the file at its first array."""
    size = file.seek(0, 2)
    file.seek(0)
    length = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
    header = msgspec.json.decode(file.read(length), type=dict[str, Any])
    metadata = msgspec.convert(header.pop(_METADATA, None) or {}, dict[str, str])
    entries = msgspec.convert(header, dict[str, _Entry])
    if size < 8 + length + max((entry.data_offsets[1] for entry in entries.values()), default=0):
        raise ValueError("the file is cut short")
    return metadata, entries


def _crc(file: BinaryIO, count: int) -> int:
    total = 0
    for start in range(0, count, _CHUNK_BYTES):
        total = crc32c.crc32c(file.read(min(_CHUNK_BYTES, count - start)), total)
    return total
