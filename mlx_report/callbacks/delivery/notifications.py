"""Telling someone who is not at the terminal."""

import logging
import subprocess
import sys
from collections.abc import Iterable
from typing import Any, Literal

from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.system import subprocesses
from mlx_report.utils.system.environment import require_package
from mlx_report.utils.system.secrets import DESKTOP, MASK

TARGETS_VARIABLE = "MLX_REPORT_NOTIFY"

# apprise's names. Services such as Slack and Discord colour a message by them.
Severity = Literal["info", "warning", "failure"]

_SECONDS = 10
# The words are arguments, and so never part of the script.
_APPLESCRIPT = "on run {heading, body}\ndisplay notification body with title heading\nend run"


def checked_targets(targets: str | Iterable[str] | None) -> list[str]:
    """Each once. Errors never repeat a target, which is a secret.

    Raises:
        UsageError: One is neither `desktop` nor a URL.
        ImportError: A URL needs apprise.
    """
    given = targets.split() if isinstance(targets, str) else map(str, targets or ())
    if MASK in (checked := list(dict.fromkeys(given))):
        checked.remove(MASK)
        warn(
            f"a notice's URL is never stored or shown. Give it again, or keep it in {TARGETS_VARIABLE}"
        )
    if urls := [target for target in checked if target != DESKTOP]:
        if not all("://" in url for url in urls):
            raise UsageError("a notice goes to desktop, or to an apprise URL such as ntfy://TOPIC")
        require_package("apprise", "1.9", "a notice to a URL")
    return checked


def usable_targets(targets: list[str]) -> list[str]:
    """Name those that apprise does not understand, while someone may still be watching."""
    usable = [target for target in targets if target == DESKTOP or _service(target)]
    for target in targets:
        if target not in usable:
            warn(f"apprise does not understand the {_scheme(target)} URL, which gets no notices")
    return usable


def send(target: str, title: str, body: str, severity: Severity) -> None:
    """A failure is named, and costs nothing."""
    try:
        is_sent = _show(title, body) if target == DESKTOP else _post(target, title, body, severity)
    except Exception:  # Its text could hold the URL.
        is_sent = False
    if not is_sent:
        warn(f"the notice to {_scheme(target)} could not be sent")


def _show(title: str, body: str) -> bool:
    """macOS may still hide it, if notifications from Script Editor are not allowed."""
    command = ["osascript", "-e", _APPLESCRIPT] if sys.platform == "darwin" else ["notify-send"]
    with subprocesses.start_process(
        *command, "--", title, body, stdout=subprocess.DEVNULL
    ) as process:
        try:
            return process.wait(_SECONDS) == 0
        finally:
            process.kill()


def _post(url: str, title: str, body: str, severity: Severity) -> bool:
    import apprise

    service, text = _service(url), apprise.NotifyFormat.TEXT
    return bool(service and service.notify(body, title, notify_type=severity, body_format=text))


def _service(url: str) -> Any:
    import apprise

    logging.getLogger("apprise").disabled = True  # Its messages can hold the URL.
    service = apprise.Apprise()
    return service if service.add(url) else None


def _scheme(target: str) -> str:
    return target.partition("://")[0][:20]
