"""Choosing runs by their settings."""

import contextlib
import difflib
from collections.abc import Sequence
from fnmatch import fnmatch
from typing import Any

from mlx_report.runs.run import StoredRun
from mlx_report.utils.config import flatten_config
from mlx_report.utils.messages import UsageError


def resolve_setting_name(name: str, runs: Sequence[StoredRun]) -> str:
    """A setting's dotted name, from its flag or its last part. Raises UsageError."""
    known = list(dict.fromkeys(key for run in runs for key in flatten_config(run.config)))
    spelled = name.lstrip("-").replace("-", "_")
    exact = [key for key in known if key in (name, spelled)]
    if found := exact or [key for key in known if key.endswith(f".{spelled}")]:
        return found[0]
    near = difflib.get_close_matches(spelled, known, cutoff=0.4) or known[:30]
    raise UsageError(f"no run has a setting named {name!r}. There is: {', '.join(near) or 'none'}")


def get_setting(run: StoredRun, key: str) -> Any:
    return flatten_config(run.config).get(key)


def matches_filter(value: Any, wanted: str) -> bool:
    """A number must be equal. Text may hold what is wanted, or match it as a pattern."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        with contextlib.suppress(ValueError):
            return float(wanted) == value
    text, wanted = str(value).casefold(), wanted.casefold()
    return wanted in text or fnmatch(text, wanted)
