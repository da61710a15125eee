"""Read a journal incrementally while it is being written, like `tail -f`."""

import codecs
import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlx_report.runs.events import Entry, decode, decode_finite_lines
from mlx_report.utils.formatting import format_count
from mlx_report.utils.limits import MAX_LINE_BYTES
from mlx_report.utils.messages import warn

_CHUNK_BYTES = 2**16
_TAIL_BYTES = 2**16


class JournalFollower:
    """Reads the entries that were added to a journal since the last read.

    It keeps no file open between reads, so the journal may be replaced by a longer copy.

    Attributes:
        offset: The byte at which the next read starts.
        damaged: The number of damaged lines skipped since the last warning.
    """

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.offset = offset
        self.damaged = 0
        self._in_overlong_line = False

    def read(self) -> Iterator[Entry]:
        """Yield the new entries. A partly written last line is left for the next read."""
        return itertools.chain.from_iterable(self.batches())

    def batches(self) -> Iterator[list[Entry]]:
        """Yield the new entries in lists of a few hundred."""
        for chunk in self._read_chunks():
            try:
                batch: list[Any] = decode_finite_lines(chunk)
            except (ValueError, RecursionError):
                batch = self._decode_line_by_line(chunk)
            yield batch

    def warn_about_damage(self) -> None:
        """Warn if damaged lines were skipped, and reset their count."""
        if self.damaged:
            warn(f"skipped {format_count(self.damaged, 'damaged line')} in {self.path}")
            self.damaged = 0

    def _decode_line_by_line(self, chunk: bytes) -> list[Entry]:
        """Decode entries of any kind, and count the lines that are damaged."""
        entries = []
        for raw_line in chunk.split(b"\n"):
            # An editor may add a byte order mark, and a power cut a run of zeros.
            line = raw_line.removeprefix(codecs.BOM_UTF8).strip(b"\0 \t\r")
            if not line:
                continue
            try:
                entries.append(decode(line))
            except ValueError:
                self.damaged += 1
        return entries

    def _read_chunks(self) -> Iterator[bytes]:
        """Yield chunks of complete lines, and advance the offset past each."""
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            # The end is fixed now, or we would never catch up with a fast writer.
            end = os.fstat(file.fileno()).st_size
            file.seek(self.offset)
            while self.offset < end:
                chunk = file.read(min(_CHUNK_BYTES, end - self.offset))
                if not chunk.endswith(b"\n"):
                    chunk += file.readline(MAX_LINE_BYTES)
                lines, tail = self._split_chunk(chunk)
                self.offset += len(chunk) - len(tail)
                yield lines
                if tail or not chunk:
                    return

    def _split_chunk(self, chunk: bytes) -> tuple[bytes, bytes]:
        """Split a chunk into its complete lines and its unfinished tail. Drop overlong lines."""
        lines, _, tail = chunk.rpartition(b"\n")
        if self._in_overlong_line and len(tail) < len(chunk):
            lines = lines.partition(b"\n")[2]
            self._in_overlong_line = False
        if len(tail) >= MAX_LINE_BYTES:
            if not self._in_overlong_line:
                self.damaged += 1
            self._in_overlong_line = True
            return lines, b""
        if tail and _try_decode(tail):  # It lacks only its newline.
            return lines + b"\n" + tail, b""
        return lines, tail


def read_last_entry(path: Path) -> Entry | None:
    """Read only a journal's last line. Return None if it is missing or damaged."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
        return _try_decode(file.read().rstrip().rpartition(b"\n")[2])
    return None


def _try_decode(line: bytes) -> Entry | None:
    try:
        return decode(line)
    except ValueError:
        return None
