"""Sending notifications about a run.

A target is `desktop`, or an apprise URL for a service such as Slack. The URLs are secrets, so no
message ever repeats one.
"""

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

_DESKTOP_TIMEOUT_SECONDS = 10
# The title and the body are passed as arguments, so they can never run as part of the script.
_APPLESCRIPT = "on run {heading, body}\ndisplay notification body with title heading\nend run"


def parse_targets(targets: str | Iterable[str] | None) -> list[str]:
    """Return the distinct targets in an iterable or a space-separated string.

    Raises:
        UsageError: A target is neither `desktop` nor a URL.
        ImportError: There is a URL, and apprise is not installed.
    """
    if isinstance(targets, str):
        targets = targets.split()
    distinct = list(dict.fromkeys(str(target) for target in targets or ()))
    if MASK in distinct:  # It came from a stored config.
        distinct.remove(MASK)
        warn(
            "notification URLs are never stored or shown. Pass the URL again, or set "
            f"{TARGETS_VARIABLE}"
        )
    urls = [target for target in distinct if target != DESKTOP]
    if urls:
        if not all("://" in url for url in urls):
            raise UsageError(
                "a notification target must be 'desktop' or an apprise URL, such as ntfy://TOPIC"
            )
        require_package("apprise", "1.9", "sending a notification to a URL")
    return distinct


def filter_usable_targets(targets: list[str]) -> list[str]:
    """Return the targets that can be notified, and warn about URLs that apprise rejects.

    Call this when the run starts, while someone may still be watching the terminal.
    """
    usable = [target for target in targets if target == DESKTOP or _create_service(target)]
    for target in targets:
        if target not in usable:
            warn(
                f"apprise cannot parse the {_get_scheme(target)} URL, so no notifications will be "
                "sent to it"
            )
    return usable


def send_notification(target: str, title: str, body: str, severity: Severity) -> None:
    """Send a notification to one target. A failure only gives a warning."""
    try:
        if target == DESKTOP:
            is_sent = _show_on_desktop(title, body)
        else:
            is_sent = _post_to_url(target, title, body, severity)
    except Exception:  # Its text could hold the URL.
        is_sent = False
    if not is_sent:
        warn(f"could not send the notification to {_get_scheme(target)}")


def _show_on_desktop(title: str, body: str) -> bool:
    """Show a desktop notification, and return whether the command succeeded.

    macOS may still hide it, if notifications from Script Editor are not allowed.
    """
    command = ["osascript", "-e", _APPLESCRIPT] if sys.platform == "darwin" else ["notify-send"]
    with subprocesses.start_process(
        *command, "--", title, body, stdout=subprocess.DEVNULL
    ) as process:
        try:
            return process.wait(_DESKTOP_TIMEOUT_SECONDS) == 0
        finally:
            process.kill()


def _post_to_url(url: str, title: str, body: str, severity: Severity) -> bool:
    """Send a notification through apprise, and return whether that succeeded."""
    import apprise

    service = _create_service(url)
    if not service:
        return False
    text_format = apprise.NotifyFormat.TEXT
    return bool(service.notify(body, title, notify_type=severity, body_format=text_format))


def _create_service(url: str) -> Any:
    """Return an apprise client for a URL, or None if apprise does not understand it."""
    import apprise

    logging.getLogger("apprise").disabled = True  # Its messages can hold the URL.
    service = apprise.Apprise()
    return service if service.add(url) else None


def _get_scheme(target: str) -> str:
    """Return the part of a target that is safe to print, such as `slack`."""
    return target.partition("://")[0][:20]
