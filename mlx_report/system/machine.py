"""Knowing this machine again. A Mac's host name changes with the network, so it gets an id."""

import contextlib
import os
import platform
import secrets
from pathlib import Path


def machine_id() -> str | None:
    """Drawn once and kept in the user's state folder. None if that cannot be written."""
    with contextlib.suppress(OSError, RuntimeError):
        state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
        link = Path(state, "mlx-report", "machine")
        link.parent.mkdir(parents=True, exist_ok=True)
        # A link appears whole or not at all, so processes that start together agree.
        with contextlib.suppress(FileExistsError):
            link.symlink_to(secrets.token_hex(8))
        return link.readlink().name
    return None


def is_this_machine(machine: object, host: object) -> bool:
    """By its id, or by its host name where either side has none."""
    own = machine_id()
    return machine == own if machine and own else host == platform.node()
