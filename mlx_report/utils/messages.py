"""Errors for the user, and warnings and output that never raise into a training loop."""

import contextlib
import inspect
import logging
import threading
import warnings
from collections.abc import Iterator

from mlx_report.utils.formatting import escape_unprintable

_logger = logging.getLogger("mlx_report")


class UsageError(ValueError):
    """An error that the user can fix. Commands show it as one line, with no traceback."""


class MissingPackageError(ImportError):
    """An optional package is missing or too old. Commands show it like a `UsageError`."""


def warn(message: str) -> None:
    """Log a one-line warning for the person who runs the job, such as about a disk or a tracker."""
    # Scripts often filter out everything from the `warnings` module, so use logging.
    _logger.warning("mlx-report: %s", escape_unprintable(message))


@contextlib.contextmanager
def warn_if_slow(message: str, seconds: float = 20) -> Iterator[None]:
    """Log a warning if the block is still running after `seconds`."""
    timer = threading.Timer(seconds, warn, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def warn_caller(message: str) -> None:
    """Issue a `RuntimeWarning` about a bad value, pointing at the user's line that passed it."""
    stack_level = 1
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("mlx_report."):
        stack_level += 1
        frame = frame.f_back
    try:
        warnings.warn(f"mlx-report: {message}", RuntimeWarning, stacklevel=stack_level)
    except RuntimeWarning:  # Training must continue even under `-W error`.
        warn(message)


def print_line(line: str) -> None:
    """Print and flush a line. Ignore a closed terminal or pipe, so that training continues."""
    with contextlib.suppress(OSError, ValueError):
        print(line, flush=True)


def describe_error(error: BaseException) -> str:
    """Return an exception's type and message as one short line."""
    message = " ".join(str(error).split())[:300]
    return f"{type(error).__name__}: {message}".removesuffix(": ")
