"""Find the runs below a folder, or by the end of their id."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from mlx_report.runs.layout import HEADER_FILE, RUNS_DIR
from mlx_report.runs.run import StoredRun
from mlx_report.utils.messages import UsageError, warn

SKIPPED_FOLDERS = {"__pycache__", "node_modules", "site-packages"}

AnyRun = TypeVar("AnyRun", bound=StoredRun)


def search_runs(path: Path, run_class: type[AnyRun]) -> list[AnyRun]:
    """Open the runs below a folder, oldest first. Warn of any that cannot be opened."""
    runs, problems = open_runs(path, run_class)
    for problem in problems:
        warn(problem)
    return runs


def list_runs_in_log_dir(log_dir: Path) -> list[StoredRun]:
    """Open the runs in a folder's `runs`, the one last started or resumed first.

    An original comes before its copies, which have its id and another folder name.
    """
    runs, _ = open_runs(log_dir / RUNS_DIR, StoredRun)
    return sorted(runs, key=lambda run: (run.last_started, run.path.name == run.id), reverse=True)


def collect_runs(paths: Sequence[str], run_class: type[AnyRun]) -> list[AnyRun]:
    """Open the runs that paths or ids refer to, each once, oldest first.

    Raises:
        UsageError: One of the paths is not a folder, or has no run that can be opened.
    """
    runs_by_path: dict[Path, AnyRun] = {}
    for path in map(resolve_run_path, paths):
        if not path.is_dir():
            raise UsageError(f"{path} is not a folder")
        runs, problems = open_runs(path, run_class)
        error_message = f"no runs in {path}"
        if problems and not runs:
            error_message = problems.pop()
        for problem in problems:
            warn(problem)
        if not runs:
            raise UsageError(error_message)
        runs_by_path.update({run.path.resolve(): run for run in runs})
    return sorted(runs_by_path.values(), key=lambda run: run.started)


def resolve_run_path(name: str) -> Path:
    """Return `name` as a path if it exists, or else the run whose id ends with it.

    Ids are searched for below the working directory.

    Raises:
        UsageError: No run matches, or more than one does.
    """
    path = Path(name).expanduser()
    if path.exists():
        return path
    if not re.fullmatch(r"[0-9a-f-]{4,}", name):
        raise UsageError(f"{name} does not exist")
    all_runs, _ = open_runs(Path(), StoredRun)
    runs = [run for run in all_runs if run.id.endswith(name)]
    if not runs:
        raise UsageError(f"{name} does not exist, and no run id under this folder ends with it")
    if len(runs) > 1:
        examples = ", ".join(str(run.path) for run in runs[:5])
        raise UsageError(
            f"the ids of {len(runs)} runs end with {name}; name one, such as: {examples}"
        )
    return runs[0].path


def open_runs(path: Path, run_class: type[AnyRun]) -> tuple[list[AnyRun], list[str]]:
    """Return the runs below a folder, oldest first, and the errors of those that do not open."""
    runs = []
    problems = []
    for folder in _iter_run_folders(path):
        try:
            runs.append(run_class(folder))
        except (OSError, UsageError) as error:
            problems.append(str(error))
    return sorted(runs, key=lambda run: (run.started, run.id)), problems


def _iter_run_folders(path: Path) -> Iterator[Path]:
    """Yield the run folders below a path, skipping hidden folders and Python environments."""
    visited: set[str] = set()
    # Links are followed, since sweeps often sit on another disk.
    for parent, subfolders, files in os.walk(path.expanduser(), followlinks=True):
        folder = Path(parent)
        real_path = os.path.realpath(parent)
        is_root = not visited
        is_environment = "pyvenv.cfg" in files or "conda-meta" in subfolders
        if real_path in visited or (is_environment and not is_root):
            subfolders.clear()
        elif _is_run_folder(folder, files):
            subfolders.clear()
            yield folder
        visited.add(real_path)
        subfolders[:] = sorted(
            name for name in subfolders if not name.startswith(".") and name not in SKIPPED_FOLDERS
        )


def _is_run_folder(folder: Path, files: list[str]) -> bool:
    if HEADER_FILE not in files:
        return False
    # Other tools write a run.json too.
    return folder.parent.name == RUNS_DIR or any(name.startswith("journal-") for name in files)
