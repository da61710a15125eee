"""Whether a journal still has a writer. The kernel frees a `flock` however a process dies.

The lock is on a file beside the journal: on an SMB share, a locked file cannot be read from another
machine. Version 0.1 locked the journal itself.
"""

import contextlib
import fcntl
import os
import platform
import time
from pathlib import Path

import psutil

from mlx_report.runs.events import Start
from mlx_report.utils.messages import UsageError, warn_if_slow
from mlx_report.utils.system.environment import get_machine_id, is_this_machine

_COMPANION_LOCK = "companion.lock"
_SILENCE = 600.0  # Without locks, how long another machine's writer may be quiet.


class WriterLock:
    """Makes this process a journal's one writer, until `release`.

    Raises:
        OSError: The folder cannot be written.
        UsageError: Another process is writing the journal.
    """

    def __init__(self, journal: Path) -> None:
        self._descriptor: int | None = os.open(_lock_file(journal), os.O_RDWR | os.O_CREAT, 0o666)
        self._is_held = False
        for _ in range(50):  # A reader holds the lock for an instant when it looks for a writer.
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                pass
            except OSError:  # The file system has no locks.
                return
            else:
                if not _is_locked(journal):
                    self._is_held = True
                    return
            time.sleep(0.01)
        self.release()
        raise UsageError(f"another process is still writing the run in {journal.parent}")

    def writer(self) -> Start:
        """This process, for the readers."""
        start = Start(platform.node(), os.getpid(), locked=False, lock_file=self._is_held)
        start.machine = get_machine_id()
        with contextlib.suppress(Exception):  # No probe may end a run.
            start.born = psutil.Process().create_time()
        return start

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def lock_for_companion(run: Path) -> int:
    """A descriptor for the companion to hold as long as it lives. Raises OSError."""
    descriptor = os.open(run / _COMPANION_LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    with contextlib.suppress(OSError):  # The file system may have no locks.
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return descriptor


def wait_for_companion(run: Path, seconds: float = 60) -> None:
    """That of a trainer which has died is still closing the run's trackers."""
    if not _is_locked(run / _COMPANION_LOCK):
        return
    deadline = time.monotonic() + seconds
    with warn_if_slow("waiting for the trackers of this run's last start to be closed", 3):
        while _is_locked(run / _COMPANION_LOCK) and time.monotonic() < deadline:
            time.sleep(0.05)


def _lock_file(journal: Path) -> Path:
    return journal.with_suffix(".lock")


def _is_locked(path: Path) -> bool | None:
    """None where the file is missing, or the file system cannot say."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def has_writer(path: Path, writer: Start) -> bool:
    """`writer` is the journal's last `start` line."""
    locked = _is_locked(_lock_file(path)) or _is_locked(path)
    if locked or (locked is False and (writer.locked or writer.lock_file)):
        return locked
    try:
        if not is_this_machine(writer.machine, writer.host):
            return time.time() - path.stat().st_mtime < _SILENCE
        process = psutil.Process(writer.pid)
        same = writer.born is None or abs(process.create_time() - writer.born) < 2  # Ids recur.
        return bool(same and process.status() != psutil.STATUS_ZOMBIE)
    except (OSError, OverflowError, RuntimeError, ValueError, psutil.Error):
        return False
