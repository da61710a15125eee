"""Taking turns at a folder. The kernel frees a `flock` however its holder dies."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold a folder. Without `wait`, raises BlockingIOError if another process does."""
    descriptor, holder = os.open(folder, os.O_RDONLY), os.getpid()
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # The file system has no locks.
            pass
        yield
    finally:
        if os.getpid() == holder:  # A child that was forked meanwhile would keep it held.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
