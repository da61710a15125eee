"""Write one rank's journal: the append-only JSON Lines file of a run.

- An entry has reached the operating system when `append` returns, so a killed process loses none.
- Once open, a journal never raises for a disk error. Unwritten entries wait in memory, in order.
- If the run's folder is deleted, it is created again with the whole journal.
- If the folder is moved, writing continues there, through a link at the old path.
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
from mlx_report.runs.layout import HEADER_FILE, Header, get_journal_path, read_header
from mlx_report.runs.liveness import WriterLock
from mlx_report.runs.moved_runs import copy_back, find_moved_run, link_to_moved_run
from mlx_report.runs.summary import compute_stored_summary
from mlx_report.utils.files import atomic_file, lock_folder, sync_to_drive, write_bytes, write_json
from mlx_report.utils.limits import MAX_LINE_BYTES
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.training_callback import Status

MAX_BACKLOG_BYTES = 2**28
_SUMMARY_READS = 3  # In all, summaries may cost about this many reads of the whole journal.
_APPEND_FLAGS = os.O_RDWR | os.O_APPEND | os.O_CREAT


class Journal:
    """Appends to one rank's journal, and holds its lock until `end`."""

    def __init__(self, folder: Path, header: Header, rank: int = 0) -> None:
        self.folder = folder
        self.path = get_journal_path(folder, rank)
        self.header = header
        self._lock = threading.RLock()  # Re-entrant, for a report from a signal handler.
        self._backlog: deque[tuple[Path | None, bytes]] = deque()  # media files, and lines
        self._backlog_bytes = 0
        self._dropped = 0
        self._has_warned = False
        self._bytes_summarized = 0
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as undo:
            self._writer_lock = WriterLock(self.path)
            undo.callback(self._writer_lock.release)
            self._descriptor: int | None = os.open(self.path, _APPEND_FLAGS, 0o666)
            undo.callback(os.close, self._descriptor)
            _repair_last_line(self._descriptor)
            os.write(self._descriptor, encode(self._writer_lock.make_start_event()))
            # The header comes last, since it is what makes the folder a run.
            write_json(folder / HEADER_FILE, header)
            undo.pop_all()

    def append(self, entry: Entry, files: Sequence[tuple[Path, bytes]] = ()) -> None:
        """Write an entry, after the files that it refers to.

        Raises:
            ValueError: The entry is too long for a line.
        """
        line = encode(entry)
        with self._lock:
            self._enqueue([*files, (None, line)])
            self._write_backlog()

    def append_finite(self, report: Report) -> None:
        """Write a report that has only finite numbers. This is faster than `append`."""
        line = encode_finite_lines((report,))
        with self._lock:
            if self._descriptor is not None and not self._backlog:
                try:  # noqa: SIM105 - `suppress` would cost three calls.
                    line = line[os.write(self._descriptor, line) :]
                except OSError:
                    pass
            if line:
                self._enqueue([(None, line)])
                self._write_backlog()

    def amend_header(self, **fields: Any) -> None:
        """Change fields of `run.json`."""
        amended = msgspec.structs.replace(self.header, **fields)
        if amended != self.header:
            self.header = amended
            with contextlib.suppress(OSError):  # The next report warns of a full disk.
                write_json(self.folder / HEADER_FILE, amended)

    def repair(self) -> None:
        """Follow a moved folder or recreate a deleted one, and write any waiting entries."""
        with self._lock, contextlib.suppress(OSError):
            if self._descriptor is not None and not _is_open_file_at(self._descriptor, self.path):
                self._recover(self._descriptor)
            self._write_backlog()

    def sync(self) -> None:
        """Flush the journal to the drive, so that it also survives a power cut."""
        with self._lock, contextlib.suppress(OSError):
            self.repair()
            if self._descriptor is not None:
                sync_to_drive(self._descriptor)

    def end(self, status: Status, reason: str | None) -> None:
        """Record the outcome and release the lock. Each later entry reopens the file."""
        with self._lock:
            self.repair()
            end = End(status, reason)
            with contextlib.suppress(OSError):
                size = self.path.stat().st_size
                # The summary is optional, and a loop may end its run after every epoch.
                if not self._backlog and self._bytes_summarized < _SUMMARY_READS * size:
                    self._bytes_summarized += size
                    end.summary = compute_stored_summary(read_history(self.path), self.header)
            self.append(end)
            self.sync()
            if self._backlog or self._dropped:
                self._rescue_backlog()
            self._close()

    def detach_after_fork(self) -> None:
        """Close the journal in a forked child, or a dead parent would seem to be running."""
        self._lock = threading.RLock()
        self._backlog.clear()
        self._backlog_bytes = 0
        self._dropped = 0
        self._close()

    def _close(self) -> None:
        self._writer_lock.release()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _enqueue(self, items: list[tuple[Path | None, bytes]]) -> None:
        """Add one entry and its files to the backlog, or drop them if the backlog is full."""
        size = sum(len(data) for _, data in items)
        if self._backlog and self._backlog_bytes + size > MAX_BACKLOG_BYTES:
            self._dropped += 1
        else:
            self._backlog.extend(items)
            self._backlog_bytes += size

    def _write_backlog(self) -> None:
        """Write the backlog in order, and stop at the first disk error, warning only once."""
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
            if not self._has_warned:
                self._has_warned = True
                warn(
                    f"cannot write to {self.folder}: {error.strerror}. Training continues, and "
                    "metrics are kept in memory until they can be written"
                )

    def _write(self, data: bytes) -> int:
        if self._descriptor is not None:
            return os.write(self._descriptor, data)
        with self.path.open("ab", buffering=0) as file:
            return file.write(data)

    def _recover(self, descriptor: int) -> None:
        """Continue the run after its open journal has disappeared from its path."""
        moved = find_moved_run(descriptor)
        if moved is not None and moved == self.folder.resolve():  # Only the journal was renamed.
            moved = None
        if moved is not None and link_to_moved_run(self.folder, moved):
            warn(f"{self.folder} was moved during the run, which continues in {moved}")
            return
        if self.folder.is_symlink() and not self.folder.exists():
            self.folder.unlink()
        self._recreate_journal(descriptor)
        if moved is not None:
            copy_back(self.folder, moved)

    def _recreate_journal(self, old: int) -> None:
        """Copy the journal back to its path from the descriptor `old`, which is still open."""
        with atomic_file(self.path) as file:
            while chunk := os.pread(old, 2**20, file.tell()):
                file.write(chunk)
        self._descriptor = os.open(self.path, _APPEND_FLAGS)
        os.close(old)
        with contextlib.suppress(UsageError):
            self._writer_lock.release()
            self._writer_lock = WriterLock(self.path)
        write_json(self.folder / HEADER_FILE, self.header)
        warn(f"{self.folder} was removed during the run; its journal has been written again")

    def _rescue_backlog(self) -> None:
        """Save the unwritten lines to a temporary file if possible, and warn of what is lost."""
        lines = b"".join(data for file, data in self._backlog if file is None)
        if lines:
            line_count = lines.count(b"\n")
            fate = "are lost"
            with contextlib.suppress(OSError):
                with tempfile.NamedTemporaryFile(suffix=".jsonl", delete=False) as rescue_file:
                    rescue_file.write(lines)
                fate = f"are in {rescue_file.name}; append that file to {self.path}"
            warn(f"the last {line_count:,} journal lines could not be written, and {fate}")
        if self._dropped:
            warn(
                f"{self._dropped:,} reports were lost, because there was no room on disk or in "
                "memory"
            )
        self._backlog.clear()
        self._backlog_bytes = 0
        self._dropped = 0


def add_to_ended_run(
    run: Path, entries: Sequence[Entry], files: Sequence[tuple[Path, bytes]] = ()
) -> None:
    """Append entries to a run that has ended, without changing its status or training time.

    Raises:
        OSError: The journal cannot be written.
        UsageError: The run is still being written.
    """
    path = get_journal_path(run, 0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(lock_folder(run))
        descriptor = os.open(path, _APPEND_FLAGS)
        stack.callback(os.close, descriptor)
        stack.callback(WriterLock(path).release)
        _repair_last_line(descriptor)
        history = read_history(path)
        for file, data in files:
            write_bytes(file, data)
        pause = Pause(entries[0].time - history.last_time, time=entries[0].time)
        os.write(descriptor, b"".join(map(encode, [pause, *entries])))
        end = history.end
        if end is not None:
            history.refresh()
            summary = compute_stored_summary(history, read_header(run))
            os.write(descriptor, encode(End(end.status, end.reason, summary)))


def _is_open_file_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _repair_last_line(descriptor: int) -> None:
    """Remove a partly written last line, or add its missing newline, to keep the JSON valid."""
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
