"""A cursor on a journal, which yields what is new each time that it is asked."""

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
    """Holds no descriptor between reads, so the file may be replaced by a longer copy."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path, self.offset = path, offset
        self.damaged = 0
        self._in_overlong_line = False

    def read(self) -> Iterator[Entry]:
        """The entries from the cursor to the present end. A torn last line is left for later."""
        return itertools.chain.from_iterable(self.batches())

    def batches(self) -> Iterator[list[Entry]]:
        """The same, a few hundred at a time."""
        for chunk in self._chunks():
            try:
                batch: list[Any] = decode_finite_lines(chunk)
            except (ValueError, RecursionError):
                batch = [entry for line in chunk.split(b"\n") for entry in self._decode_any(line)]
            yield batch

    def warn_about_damage(self) -> None:
        if self.damaged:
            warn(f"skipped {format_count(self.damaged, 'damaged line')} in {self.path}")
            self.damaged = 0

    def _decode_any(self, line: bytes) -> Iterator[Entry]:
        # An editor may add a byte order mark, and a power cut a run of zeros.
        if line := line.removeprefix(codecs.BOM_UTF8).strip(b"\0 \t\r"):
            try:
                yield decode(line)
            except ValueError:
                self.damaged += 1

    def _chunks(self) -> Iterator[bytes]:
        """Runs of whole lines."""
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            end = os.fstat(file.fileno()).st_size  # Fixed now, or a quick writer is never caught.
            file.seek(self.offset)
            while self.offset < end:
                chunk = file.read(min(_CHUNK_BYTES, end - self.offset))
                if not chunk.endswith(b"\n"):
                    chunk += file.readline(MAX_LINE_BYTES)
                lines, _, tail = chunk.rpartition(b"\n")
                if self._in_overlong_line and len(tail) < len(chunk):
                    lines = lines.partition(b"\n")[2]
                    self._in_overlong_line = False
                if len(tail) >= MAX_LINE_BYTES:
                    self.damaged += not self._in_overlong_line
                    self._in_overlong_line, tail = True, b""
                elif tail and _decoded(tail):  # It lacks only its newline.
                    lines, tail = lines + b"\n" + tail, b""
                self.offset += len(chunk) - len(tail)
                yield lines
                if tail or not chunk:
                    return


def last_entry(path: Path) -> Entry | None:
    """The last line, at a cost that does not depend on the journal's length."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
        return _decoded(file.read().rstrip().rpartition(b"\n")[2])
    return None


def _decoded(line: bytes) -> Entry | None:
    try:
        return decode(line)
    except ValueError:
        return None
