"""Keeping a Mac from sleeping, which would pause a training or an evaluation."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from mlx_report.system.subprocesses import start


@contextlib.contextmanager
def staying_awake() -> Iterator[None]:
    """The display may still sleep: lit, it would compete for the GPU."""
    helper: subprocess.Popen[bytes] | None = None
    if sys.platform == "darwin":
        with contextlib.suppress(OSError):  # With `-w` it also ends if this process is killed.
            helper = start("caffeinate", "-i", "-w", str(os.getpid()), stdout=subprocess.DEVNULL)
    try:
        yield
    finally:
        if helper is not None:
            helper.kill()
            helper.wait()
