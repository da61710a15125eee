"""Lock a journal for its writer, and detect whether that writer is still alive.

The kernel releases a `flock` however a process dies. The lock is on a file beside the journal,
because on an SMB share a locked file cannot be read from another machine. Version 0.1 locked the
journal itself.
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
# Without locks, a writer on another machine counts as dead after this long with no new line.
_MAX_SILENT_SECONDS = 600.0


class WriterLock:
    """Makes this process a journal's one writer, until `release`.

    Raises:
        OSError: The folder cannot be written.
        UsageError: Another process is writing the journal.
    """

    def __init__(self, journal: Path) -> None:
        self._descriptor: int | None = os.open(
            _get_lock_path(journal), os.O_RDWR | os.O_CREAT, 0o666
        )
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

    def make_start_event(self) -> Start:
        """Describe this process, so that readers can check whether it is still alive."""
        start = Start(
            host=platform.node(),
            pid=os.getpid(),
            locked=False,
            lock_file=self._is_held,
            machine=get_machine_id(),
        )
        with contextlib.suppress(Exception):  # A failed probe must not end the run.
            start.born = psutil.Process().create_time()
        return start

    def release(self) -> None:
        """Release the lock. A second call does nothing."""
        descriptor = self._descriptor
        self._descriptor = None
        if descriptor is not None:
            os.close(descriptor)


def lock_for_companion(run: Path) -> int:
    """Take the lock that the companion process holds while it lives, and return its descriptor.

    Raises:
        OSError: The run's folder cannot be written.
    """
    descriptor = os.open(run / _COMPANION_LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    with contextlib.suppress(OSError):  # The file system may have no locks.
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return descriptor


def wait_for_companion(run: Path, seconds: float = 60) -> None:
    """Wait until the companion process of a dead trainer has closed the run's trackers."""
    if not _is_locked(run / _COMPANION_LOCK):
        return
    deadline = time.monotonic() + seconds
    with warn_if_slow("waiting for the trackers from this run's previous session to close", 3):
        while _is_locked(run / _COMPANION_LOCK) and time.monotonic() < deadline:
            time.sleep(0.05)


def _get_lock_path(journal: Path) -> Path:
    return journal.with_suffix(".lock")


def _is_locked(path: Path) -> bool | None:
    """Return whether a file is locked, or None if it is missing or the drive has no locks."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def has_writer(path: Path, writer: Start) -> bool:
    """Return whether a journal's writer is alive, by its lock or else by its process.

    Args:
        writer: The journal's last `start` event.
    """
    locked = _is_locked(_get_lock_path(path)) or _is_locked(path)
    if locked:
        return True
    if locked is False and (writer.locked or writer.lock_file):
        return False
    try:
        if not is_this_machine(writer.machine, writer.host):
            return time.time() - path.stat().st_mtime < _MAX_SILENT_SECONDS
        process = psutil.Process(writer.pid)
        # Process ids are reused.
        is_same_process = writer.born is None or abs(process.create_time() - writer.born) < 2
        return bool(is_same_process and process.status() != psutil.STATUS_ZOMBIE)
    except (OSError, OverflowError, RuntimeError, ValueError, psutil.Error):
        return False
