"""The writer of one rank's journal.

- An entry is with the operating system when `append` returns, so killing the process loses none.
- Once open, it never raises for the disk's sake. What cannot be written waits in memory, in order.
- A folder that is deleted under it is made again, with the whole journal.
- A folder that is moved is followed, through a link at its old path.
"""

import contextlib
import os
import tempfile
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from mlx_report.runs.events import End, Entry, Pause, Report, decode, encode, encode_finite_lines
from mlx_report.runs.history import read_history
from mlx_report.runs.layout import HEADER_FILE, Header, journal_path, read_header
from mlx_report.runs.liveness import WriterLock
from mlx_report.runs.moved_runs import copy_back, find_moved_run, link_to_moved_run
from mlx_report.runs.summary import figures_to_store
from mlx_report.utils.files import atomic_file, lock_folder, sync_to_drive, write_bytes, write_json
from mlx_report.utils.limits import MAX_LINE_BYTES
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.training_callback import Status

MAX_BACKLOG_BYTES = 2**28
_SUMMARY_READS = 3  # In all, summaries may cost about this many reads of the whole journal.
_APPEND = os.O_RDWR | os.O_APPEND | os.O_CREAT


class Journal:
    """Appends to one rank's journal, and holds its lock until `end`."""

    def __init__(self, folder: Path, header: Header, rank: int = 0) -> None:
        self.folder, self.path = folder, journal_path(folder, rank)
        self.header = header
        self._lock = threading.RLock()  # Re-entrant, for a report from a signal handler.
        self._backlog: deque[tuple[Path | None, bytes]] = deque()  # media files, and lines
        self._backlog_bytes = self._dropped = 0
        self._complained = False
        self._bytes_summarized = 0
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as undo:
            self._writer_lock = WriterLock(self.path)
            undo.callback(self._writer_lock.release)
            self._descriptor: int | None = os.open(self.path, _APPEND, 0o666)
            undo.callback(os.close, self._descriptor)
            _mend_last_line(self._descriptor)
            os.write(self._descriptor, encode(self._writer_lock.writer()))
            write_json(
                folder / HEADER_FILE, header
            )  # Last, since it is what makes the folder a run.
            undo.pop_all()

    def append(self, entry: Entry, files: Sequence[tuple[Path, bytes]] = ()) -> None:
        """Write an entry, after the media files that it names. One too long is a ValueError."""
        line = encode(entry)
        with self._lock:
            self._queue([*files, (None, line)])
            self._drain()

    def append_finite(self, report: Report) -> None:
        """The short way, for a report of finite numbers."""
        line = encode_finite_lines((report,))
        with self._lock:
            if self._descriptor is not None and not self._backlog:
                try:  # noqa: SIM105 - `suppress` would cost three calls.
                    line = line[os.write(self._descriptor, line) :]
                except OSError:
                    pass
            if line:
                self._queue([(None, line)])
                self._drain()

    def amend_header(self, **fields: Any) -> None:
        """Change fields of `run.json`."""
        amended = msgspec.structs.replace(self.header, **fields)
        if amended != self.header:
            self.header = amended
            with contextlib.suppress(OSError):  # A full disk is named at the next report.
                write_json(self.folder / HEADER_FILE, amended)

    def repair(self) -> None:
        """Follow a moved folder or bring back a deleted one, and write what has been waiting."""
        with self._lock, contextlib.suppress(OSError):
            if self._descriptor is not None and not _is_at(self._descriptor, self.path):
                self._recover(self._descriptor)
            self._drain()

    def sync(self) -> None:
        """Make what has been written survive a power cut too."""
        with self._lock, contextlib.suppress(OSError):
            self.repair()
            if self._descriptor is not None:
                sync_to_drive(self._descriptor)

    def end(self, status: Status, reason: str | None) -> None:
        """Record the outcome and free the lock. Later entries each open the file anew."""
        with self._lock:
            self.repair()
            end = End(status, reason)
            with contextlib.suppress(OSError):
                size = self.path.stat().st_size
                # The summary is optional, and a loop may end its run after every epoch.
                if not self._backlog and self._bytes_summarized < _SUMMARY_READS * size:
                    self._bytes_summarized += size
                    end.summary = figures_to_store(read_history(self.path), self.header)
            self.append(end)
            self.sync()
            if self._backlog or self._dropped:
                self._rescue_backlog()
            self._close()

    def leave_to_parent(self) -> None:
        """In a forked child: let go of the lock, or a dead parent would read as running."""
        self._lock = threading.RLock()
        self._backlog.clear()
        self._backlog_bytes = self._dropped = 0
        self._close()

    def _close(self) -> None:
        self._writer_lock.release()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _queue(self, items: list[tuple[Path | None, bytes]]) -> None:
        size = sum(len(data) for _, data in items)
        if self._backlog and self._backlog_bytes + size > MAX_BACKLOG_BYTES:
            self._dropped += 1
        else:
            self._backlog.extend(items)
            self._backlog_bytes += size

    def _drain(self) -> None:
        try:
            while self._backlog:
                file, data = self._backlog[0]
                if file is None:
                    written = self._write(data)
                else:
                    write_bytes(file, data, durable=False)
                    written = len(data)
                self._backlog_bytes -= written
                if written < len(data):
                    self._backlog[0] = (file, data[written:])
                else:
                    self._backlog.popleft()
        except OSError as error:
            if not self._complained:
                self._complained = True
                warn(
                    f"cannot write to {self.folder}: {error.strerror}. Training goes on, and "
                    "reports wait in memory until they can be written"
                )

    def _write(self, data: bytes) -> int:
        if self._descriptor is not None:
            return os.write(self._descriptor, data)
        with self.path.open("ab", buffering=0) as file:
            return file.write(data)

    def _recover(self, descriptor: int) -> None:
        moved = find_moved_run(descriptor)
        if moved is not None and moved == self.folder.resolve():  # Only the journal was renamed.
            moved = None
        if moved is not None and link_to_moved_run(self.folder, moved):
            warn(f"{self.folder} was moved during the run, which continues in {moved}")
            return
        if self.folder.is_symlink() and not self.folder.exists():
            self.folder.unlink()
        self._restore(descriptor)
        if moved is not None:
            copy_back(self.folder, moved)

    def _restore(self, old: int) -> None:
        with atomic_file(self.path) as file:
            while chunk := os.pread(old, 2**20, file.tell()):
                file.write(chunk)
        self._descriptor = os.open(self.path, _APPEND)
        os.close(old)
        with contextlib.suppress(UsageError):
            self._writer_lock.release()
            self._writer_lock = WriterLock(self.path)
        write_json(self.folder / HEADER_FILE, self.header)
        warn(f"{self.folder} was removed during the run; its journal has been written again")

    def _rescue_backlog(self) -> None:
        lines = b"".join(data for file, data in self._backlog if file is None)
        unwritten, fate = lines.count(b"\n"), "are lost"
        with contextlib.suppress(OSError):
            if lines:
                with tempfile.NamedTemporaryFile(suffix=".jsonl", delete=False) as spare:
                    spare.write(lines)
                fate = f"are in {spare.name}; append that file to {self.path}"
        if lines:
            warn(f"the last {unwritten:,} journal lines could not be written, and {fate}")
        if self._dropped:
            warn(f"{self._dropped:,} reports found no room on disk or in memory, and are lost")
        self._backlog.clear()
        self._backlog_bytes = self._dropped = 0


def add_to_ended_run(
    run: Path, entries: Sequence[Entry], files: Sequence[tuple[Path, bytes]] = ()
) -> None:
    """Give a run later results. Its outcome and its training time stay as they were.

    Raises:
        OSError: The journal cannot be written.
        UsageError: The run is still being written.
    """
    path = journal_path(run, 0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(lock_folder(run))
        stack.callback(os.close, descriptor := os.open(path, _APPEND))
        stack.callback(WriterLock(path).release)
        _mend_last_line(descriptor)
        history = read_history(path)
        for file, data in files:
            write_bytes(file, data)
        pause = Pause(entries[0].time - history.last_time, time=entries[0].time)
        os.write(descriptor, b"".join(map(encode, [pause, *entries])))
        if (end := history.end) is not None:
            history.refresh()
            summary = figures_to_store(history, read_header(run))
            os.write(descriptor, encode(End(end.status, end.reason, summary)))


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _mend_last_line(descriptor: int) -> None:
    """Cut off a line that a crash tore, so that the file stays strict JSON Lines."""
    size = os.fstat(descriptor).st_size
    if not size or os.pread(descriptor, 1, size - 1) == b"\n":
        return
    start = max(0, size - MAX_LINE_BYTES)
    tail = os.pread(descriptor, size - start, start).rpartition(b"\n")[2]
    try:
        decode(tail)
    except ValueError:
        os.ftruncate(descriptor, size - len(tail))
    else:
        os.write(descriptor, b"\n")
