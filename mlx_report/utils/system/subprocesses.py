"""Run other programs without forking.

With Apple's frameworks loaded, a forked child can crash or hang before it reaches `exec`.
"""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator

TIMEOUT_SECONDS = 2.0


def start_process(
    program: str,
    *arguments: str,
    stdout: int,
    stderr: int = subprocess.DEVNULL,
    stdin: int = subprocess.DEVNULL,
    env: dict[str, str] | None = None,
) -> "subprocess.Popen[bytes]":
    """Start a program with `posix_spawn`.

    Raises:
        OSError: The program is missing or cannot be run.
    """
    # A job that launchd or cron started has no /usr/sbin in its path.
    path = shutil.which(program) or shutil.which(program, path="/usr/bin:/usr/sbin")
    if path is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), program)
    # A directory in the path and `close_fds=False` are what make `subprocess` use `posix_spawn`.
    return subprocess.Popen(
        [os.path.abspath(path), *arguments],  # noqa: PTH100 - A symlink must keep its name.
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        env=env,
        close_fds=False,
    )


@contextlib.contextmanager
def end_with_this_process(
    process: "subprocess.Popen[bytes]", stop_signal: signal.Signals = signal.SIGKILL
) -> Iterator[None]:
    """Have a process sent a signal if this one dies within the block, even by `kill -9`.

    A shell waits on a pipe from this process, which the system closes when this process ends.
    """
    script = f"trap '' HUP INT; read line; kill -{stop_signal.value} {process.pid}"
    with start_process(
        "sh", "-c", script, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
    ) as watcher:
        try:
            yield
        finally:
            watcher.kill()


def read_output(*command: str) -> str:
    """Run a command and return its output, or "" if it is missing, fails or takes too long."""
    try:
        with start_process(*command, stdout=subprocess.PIPE) as process:
            try:
                output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
            finally:
                process.kill()
    except (OSError, subprocess.SubprocessError):
        return ""
    if process.returncode != 0:
        return ""
    return output.decode(errors="replace").strip()
