"""What to call runs that stand side by side."""

from collections import Counter, defaultdict
from pathlib import PurePath
from typing import Any

from mlx_report.analysis import comparability
from mlx_report.runs.run import StoredRun

_MOST_SETTINGS_IN_A_NAME = 2


def make_run_labels(runs: list[StoredRun]) -> dict[StoredRun, str]:
    """Names. Runs that share one get the settings that tell them apart, or the end of their id."""
    by_name: dict[str, list[StoredRun]] = defaultdict(list)
    for run in runs:
        by_name[run.name].append(run)
    told = {run: name for same in by_name.values() for run, name in _told_apart(same).items()}
    return {run: told[run] for run in runs}


def _told_apart(runs: list[StoredRun]) -> dict[StoredRun, str]:
    names = [run.name for run in runs]
    differing = comparability.find_config_differences(runs) if runs[1:] else {}
    for _ in range(_MOST_SETTINGS_IN_A_NAME):
        longer = (
            [
                f"{name} {key.rpartition('.')[2]}={_brief(v)}"
                for name, v in zip(names, row, strict=True)
            ]
            for key, row in differing.items()
        )
        names = max([names, *longer], key=lambda each: len(set(each)))
    uses, ids = Counter(names), Counter(run.id for run in runs)
    told = {}
    for run, name in zip(runs, names, strict=True):
        mark = run.id[-6:] if ids[run.id] == 1 else f"in {run.place}"  # a copy
        told[run] = name if uses[name] == 1 else f"{name} {mark}"
    return told


def _brief(value: Any) -> str:
    text = "-" if value is None else str(value)
    text = PurePath(text).name if text.startswith(("/", "~")) else text
    return text if len(text) <= 24 else f"…{text[-23:]}"
