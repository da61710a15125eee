"""Distinct labels for runs that are shown together."""

from collections import Counter, defaultdict
from pathlib import PurePath
from typing import Any

from mlx_report.analysis import comparability
from mlx_report.runs.run import StoredRun

_MAX_SETTINGS_IN_LABEL = 2
_MAX_VALUE_LENGTH = 24


def make_run_labels(runs: list[StoredRun]) -> dict[StoredRun, str]:
    """Return a label for each run: its name, extended where several runs share that name."""
    runs_by_name: dict[str, list[StoredRun]] = defaultdict(list)
    for run in runs:
        runs_by_name[run.name].append(run)
    labels: dict[StoredRun, str] = {}
    for namesakes in runs_by_name.values():
        labels |= _disambiguate(namesakes)
    return {run: labels[run] for run in runs}


def _disambiguate(runs: list[StoredRun]) -> dict[StoredRun, str]:
    """Label runs of one name with the settings that differ, and then by their id or folder."""
    names = _append_differing_settings(runs)
    name_counts = Counter(names)
    id_counts = Counter(run.id for run in runs)
    labels = {}
    for run, name in zip(runs, names, strict=True):
        if name_counts[name] == 1:
            labels[run] = name
        elif id_counts[run.id] == 1:
            labels[run] = f"{name} {run.id[-6:]}"
        else:  # Copies of a run have the same id.
            labels[run] = f"{name} in {run.place}"
    return labels


def _append_differing_settings(runs: list[StoredRun]) -> list[str]:
    """Return the runs' names, followed by the few settings that best tell them apart."""
    names = [run.name for run in runs]
    if len(runs) < 2:
        return names
    differences = comparability.find_readable_differences(runs)
    for _ in range(_MAX_SETTINGS_IN_LABEL):
        options = [names]
        for key, values in differences.items():
            setting = key.rpartition(".")[2]
            pairs = zip(names, values, strict=True)
            options.append([f"{name} {setting}={_abbreviate(value)}" for name, value in pairs])
        names = max(options, key=lambda option: len(set(option)))
    return names


def _abbreviate(value: Any) -> str:
    """Format a setting's value briefly: a path by its last part, and long text by its end."""
    text = "-" if value is None else str(value)
    if text.startswith(("/", "~")):
        text = PurePath(text).name
    if len(text) <= _MAX_VALUE_LENGTH:
        return text
    return f"…{text[1 - _MAX_VALUE_LENGTH :]}"
