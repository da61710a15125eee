"""Checking a finished W&B run by its local files.

`log` and `finish` succeed although the disk is full, or the server has refused the rows.
"""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_HEADER = struct.Struct("<IHB")  # a chunk's checksum, length and kind
_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32768
_WHOLE, _LAST = 1, 4  # the kinds of chunk that complete a record


def check_finished_run(settings: Any, rows_logged: int) -> None:
    """Raise OSError if W&B has lost rows of the run that has these settings."""
    internal_log = Path(settings.log_internal)
    if internal_log.exists():
        with internal_log.open("rb") as lines:
            if any(b'"filestream: fatal error' in line for line in lines):
                raise OSError(f"the upload was not accepted; see {internal_log}")
    if settings.x_skip_transaction_log:
        return

    from wandb.proto.wandb_internal_pb2 import Record

    rows_stored = 0
    has_exit = False
    for payload in _payloads(Path(settings.sync_file)):
        kind = Record.FromString(payload).WhichOneof("record_type")
        rows_stored += kind == "history"
        has_exit |= kind == "exit"
    if rows_stored < rows_logged or not has_exit:
        raise OSError(f"{settings.sync_file} was not written completely")


def _payloads(path: Path) -> Iterator[bytes]:
    """Yield the records of a LevelDB log, up to the first damaged one."""
    payload = b""
    with path.open("rb") as file:
        position = _FILE_HEADER_BYTES
        while block := file.read(_BLOCK_BYTES):
            while position + _HEADER.size <= len(block):
                checksum, length, kind = _HEADER.unpack_from(block, position)
                start = position + _HEADER.size
                position = start + length
                chunk = block[start:position]
                if zlib.crc32(bytes([kind]) + chunk) != checksum:
                    return
                payload += chunk
                if kind in (_WHOLE, _LAST):
                    yield payload
                    payload = b""
            position = 0
