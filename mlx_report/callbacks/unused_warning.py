"""The warning for a reporter that is never given a report."""

import atexit
import os
import sys

from mlx_report.utils.messages import warn
from mlx_report.utils.ranks import JOB_VARIABLES
from mlx_report.utils.system.exit import get_uncaught_exit
from mlx_report.utils.training_callback import get_exit_status

_has_reporter = False
_is_exit_warning_disabled = False  # A run has started, or the user has been warned.
_pid = os.getpid()


def warn_nothing_logged() -> None:
    """Warn now, and not again at exit, that a reporter was never called."""
    disable_exit_warning()
    warn(
        "nothing was logged: the reporter was never called. Some trainers ignore their callbacks, "
        "as mlx_lm.lora.run() and mlx-tune do. Train inside `with mlx_report.patch_mlx_lm("
        "reporter):`"
    )


def warn_never_started() -> None:
    """Warn that a reporter never started a run.

    There is no warning in a distributed job, where most ranks may log nothing.
    """
    if not any(name in os.environ for name in JOB_VARIABLES):
        warn_nothing_logged()


def record_reporter_created() -> None:
    """Record that a reporter exists, so that there is a warning at exit if no run ever starts."""
    global _has_reporter
    _has_reporter = True


def disable_exit_warning() -> None:
    """Turn off the warning at exit."""
    global _is_exit_warning_disabled
    _is_exit_warning_disabled = True


@atexit.register
def _warn_at_exit() -> None:
    """Warn if the program created a reporter, never started it, and ended normally."""
    if not _has_reporter or _is_exit_warning_disabled or os.getpid() != _pid:
        return
    status, _ = get_exit_status(getattr(sys, "last_value", None) or get_uncaught_exit())
    if status == "finished":  # Otherwise the error already says why nothing was logged.
        warn_never_started()
