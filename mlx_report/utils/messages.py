"""How the package speaks up without ever raising into a training loop."""

import contextlib
import inspect
import logging
import threading
import warnings
from collections.abc import Iterator

from mlx_report.utils.formatting import escape_unprintable

_logger = logging.getLogger("mlx_report")


class UsageError(ValueError):
    """The user can put this right, so a command shows it as one line with no traceback."""


class MissingPackageError(ImportError):
    """An optional package is missing or too old. A command shows it as it does a `UsageError`."""


def warn(message: str) -> None:
    """Tell the person running the job about a disk, a tracker or a file, in one line."""
    # Logging, because scripts often filter all warnings, and these must not vanish.
    _logger.warning("mlx-report: %s", escape_unprintable(message))


@contextlib.contextmanager
def warn_if_slow(message: str, seconds: float = 20) -> Iterator[None]:
    timer = threading.Timer(seconds, warn, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def warn_caller(message: str) -> None:
    """Tell the programmer about a value, pointing at the line that passed it."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("mlx_report."):
        level, frame = level + 1, frame.f_back
    try:
        warnings.warn(f"mlx-report: {message}", RuntimeWarning, stacklevel=level)
    except RuntimeWarning:  # Not even `-W error` may end the training.
        warn(message)


def print_line(line: str) -> None:
    """Print a line, unless the terminal or pipe is gone: training outlives its audience."""
    with contextlib.suppress(OSError, ValueError):
        print(line, flush=True)


def describe_error(error: BaseException) -> str:
    """An exception as one short line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".removesuffix(": ")
