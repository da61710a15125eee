"""Holding the same bytes once.

A clone shares its bytes until either file is written to, so it is safe even for a file that mlx-lm
may overwrite in place. APFS has clones. A hard link is one file with two names.
"""

import contextlib
import ctypes
import fcntl
import filecmp
import os
import sys
from pathlib import Path

from mlx_report.store.files import scratch, sync_to_drive

_FICLONE = 0x40049409


def share_bytes(source: Path, twin: Path, *, may_link: bool = False) -> None:
    """If two files hold the same, try to make `twin` a clone of `source`, or else a link."""
    with contextlib.suppress(OSError):
        if source.samefile(twin) or source.stat().st_size != twin.stat().st_size:
            return
        with scratch(twin.parent) as draft:
            try:
                _clone(source, draft)
            except OSError:
                if not may_link:
                    raise
                draft.unlink(missing_ok=True)
                draft.hardlink_to(source)
            if filecmp.cmp(draft, twin, shallow=False):
                with draft.open("rb") as file:
                    sync_to_drive(file.fileno())
                draft.replace(twin)


def _clone(source: Path, target: Path) -> None:
    """Raises OSError where the file system has no clones."""
    if sys.platform == "darwin":
        system = ctypes.CDLL(None, use_errno=True)
        if system.clonefile(os.fsencode(source), os.fsencode(target), 0):
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
    else:
        with source.open("rb") as original, target.open("wb") as copy:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
