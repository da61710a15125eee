"""Finding runs below a folder."""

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


def search_runs(path: Path, kind: type[AnyRun]) -> list[AnyRun]:
    """Oldest first. A run that cannot be opened is named, and left out."""
    runs, problems = open_runs(path, kind)
    for problem in problems:
        warn(problem)
    return runs


def list_runs_in_log_dir(log_dir: Path) -> list[StoredRun]:
    """The runs that were made in a folder, the one last started or resumed first.

    An original comes before its copies, which have its id and another name.
    """
    runs = open_runs(log_dir / RUNS_DIR, StoredRun)[0]
    return sorted(runs, key=lambda run: (run.last_started, run.path.name == run.id), reverse=True)


def resolve_run_path(name: str) -> Path:
    """A path that exists, or the run below the working directory whose id ends with the name.

    Raises:
        UsageError: There is none, or more than one.
    """
    if (path := Path(name).expanduser()).exists():
        return path
    could_be_id = re.fullmatch(r"[0-9a-f-]{4,}", name)
    runs = (
        [run for run in open_runs(Path(), StoredRun)[0] if run.id.endswith(name)]
        if could_be_id
        else []
    )
    if len(runs) > 1:
        listed = ", ".join(str(run.path) for run in runs[:5])
        raise UsageError(
            f"the ids of {len(runs)} runs end with {name}; name one, such as: {listed}"
        )
    if not runs:
        no_id = ", and no run below this folder has an id that ends so" if could_be_id else ""
        raise UsageError(f"{name} does not exist{no_id}")
    return runs[0].path


def open_runs(path: Path, kind: type[AnyRun]) -> tuple[list[AnyRun], list[str]]:
    """The runs that open, and what is wrong with each of the others."""
    runs, problems = [], []
    for folder in run_folders(path):
        try:
            runs.append(kind(folder))
        except (OSError, UsageError) as error:
            problems.append(str(error))
    return sorted(runs, key=lambda run: (run.started, run.id)), problems


def run_folders(path: Path) -> Iterator[Path]:
    seen: set[str] = set()  # Links are followed, since sweeps often sit on another disk.
    for parent, folders, files in os.walk(path.expanduser(), followlinks=True):
        folder, real = Path(parent), os.path.realpath(parent)
        # Other tools write a run.json too.
        is_run = HEADER_FILE in files and (
            folder.parent.name == RUNS_DIR or any(name.startswith("journal-") for name in files)
        )
        if real in seen or (("pyvenv.cfg" in files or "conda-meta" in folders) and seen):
            folders.clear()
        elif is_run:
            folders.clear()
            yield folder
        seen.add(real)
        folders[:] = sorted(
            n for n in folders if not n.startswith(".") and n not in SKIPPED_FOLDERS
        )


def collect_runs(paths: Sequence[str], kind: type[AnyRun]) -> list[AnyRun]:
    """The runs under the paths, each once, oldest first. Raises UsageError if one has none."""
    found: dict[Path, AnyRun] = {}
    for path in map(resolve_run_path, paths):
        if not path.is_dir():
            raise UsageError(f"{path} is not a folder")
        runs, problems = open_runs(path, kind)
        last = problems.pop() if problems and not runs else f"no runs in {path}"
        for problem in problems:
            warn(problem)
        if not runs:
            raise UsageError(last)
        found.update({run.path.resolve(): run for run in runs})
    return sorted(found.values(), key=lambda run: run.started)
