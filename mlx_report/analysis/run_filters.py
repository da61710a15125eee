"""Looking up a setting by the name that a user typed, and filtering runs by its value."""

import contextlib
import difflib
from collections.abc import Sequence
from fnmatch import fnmatch
from typing import Any

from mlx_report.runs.run import StoredRun
from mlx_report.utils.config import flatten_config
from mlx_report.utils.messages import UsageError


def resolve_setting_name(name: str, runs: Sequence[StoredRun]) -> str:
    """Return a setting's full dotted name, given that name, its flag or its last part.

    Raises:
        UsageError: None of the runs has such a setting.
    """
    known_keys = list(dict.fromkeys(key for run in runs for key in flatten_config(run.config)))
    normalized = name.lstrip("-").replace("-", "_")
    matches = [key for key in known_keys if key in (name, normalized)]
    if not matches:
        matches = [key for key in known_keys if key.endswith(f".{normalized}")]
    if matches:
        return matches[0]
    suggestions = difflib.get_close_matches(normalized, known_keys, cutoff=0.4) or known_keys[:30]
    hint = f"; choose from {', '.join(suggestions)}" if suggestions else ""
    raise UsageError(f"no run has a setting named {name!r}{hint}")


def get_setting(run: StoredRun, key: str) -> Any:
    """Return the value of a run's setting by its dotted name, or None if it has none."""
    return flatten_config(run.config).get(key)


def matches_filter(value: Any, pattern: str) -> bool:
    """Return whether a setting's value matches a filter.

    A number must be equal to it. Text must contain it or match it as a glob, ignoring case.
    """
    if isinstance(value, int | float) and not isinstance(value, bool):
        with contextlib.suppress(ValueError):
            return float(pattern) == value
    text = str(value).casefold()
    pattern = pattern.casefold()
    return pattern in text or fnmatch(text, pattern)
