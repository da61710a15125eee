"""Finding and deleting the files that runs no longer need. Only known file names are touched."""

import contextlib
import os
import re
from pathlib import Path

from mlx_report.analysis.deletable_files import DeletableFiles, DeletableKind, find_weights_to_keep
from mlx_report.runs.best import list_rolled_back_folders
from mlx_report.runs.layout import CHECKPOINTS_DIR, HEADER_FILE
from mlx_report.runs.run import StoredRun
from mlx_report.runs.search import list_runs_in_log_dir
from mlx_report.runs.weights import iter_weights
from mlx_report.training.adapter_folder import lock_adapter_folder
from mlx_report.utils.messages import UsageError, warn

_ADAPTER_FILE = r"(adapters\.safetensors|adapter_config\.json)"
_RUN_FILE = re.compile(
    rf"""
      run\.json | labels\.json | trained-rows\.npz | start\.safetensors
    | report\.(html|js) | suspects\.json | companion\.\w+ | journal-\d+\.(jsonl|lock)
    | (media|scores)/[0-9a-f]+\.\w+ | delivered/[^/]+-\d+\.json
    | tensorboard/events\.out\.tfevents\.[\d.]+\.mlx-report
    | best(-rolled-back-\d+)?/{_ADAPTER_FILE}
    | checkpoints/\d+/((best/)?{_ADAPTER_FILE} | (state|trial)\.json)
    | checkpoints/\d+/(optimizer|parts-\d+)\.safetensors
    | (.*/)?(\.DS_Store | \._[^/]+ | \.[0-9a-f]+\.partial(/.*)?)
    """,
    re.VERBOSE,
)


def find_deletable_files(
    runs: list[StoredRun], runs_to_delete: list[StoredRun], *, numbered: bool
) -> list[DeletableFiles]:
    """List all the files of `runs_to_delete`, and those that the other `runs` no longer need.

    Args:
        numbered: Also list intermediate checkpoints.

    Raises:
        UsageError: One of `runs_to_delete` is still running.
    """
    for run in runs_to_delete:
        if run.status == "running":
            raise UsageError(f"{run.path} is still running")
    deleted_runs = {run.path.resolve(): run for run in runs_to_delete}
    groups = [
        DeletableFiles.from_paths("whole run", run, _list_known_files(run, run.path))
        for run in deleted_runs.values()
    ]
    if numbered:
        for run in deleted_runs.values():
            checkpoints = iter_weights(run, lambda weights: weights.kind == "numbered")
            files = [weights.file for weights in checkpoints]
            groups.append(DeletableFiles.from_paths("numbered files", run, files))
    for run in runs:
        if run.path.resolve() not in deleted_runs and run.status != "running":
            groups += _find_unneeded_files(run, numbered=numbered)
    groups = _exclude_shared_checkpoints(groups, set(deleted_runs))
    return [group for group in groups if group.files]


def _exclude_shared_checkpoints(
    groups: list[DeletableFiles], deleted_runs: set[Path]
) -> list[DeletableFiles]:
    """Exclude checkpoints that another run needs. Runs with one seed write identical ones."""
    excluded: dict[Path, set[Path]] = {}
    remaining = []
    for group in groups:
        if group.kind != "numbered files" or not group.files:
            remaining.append(group)
            continue
        folder = group.run.adapter_folder.resolve()
        if folder not in excluded:
            excluded[folder] = _find_needed_weights(folder, deleted_runs)
        files = [path for path in group.files if path.resolve() not in excluded[folder]]
        excluded[folder] |= {path.resolve() for path in files}  # Each is listed once.
        remaining.append(DeletableFiles.from_paths(group.kind, group.run, files))
    return remaining


def _find_needed_weights(folder: Path, deleted_runs: set[Path]) -> set[Path]:
    """Return the weights files that the remaining runs of a shared adapter folder need."""
    runs = list_runs_in_log_dir(folder)
    if len(runs) < 2:
        return set()
    return {
        weights.file.resolve()
        for run in runs
        if run.path.resolve() not in deleted_runs
        for weights in find_weights_to_keep(run, list(iter_weights(run)))
    }


def _list_known_files(run: StoredRun, folder: Path) -> list[Path]:
    """List the files that mlx-report wrote in one of a run's folders, without following links."""
    if folder != run.path and folder.resolve() != run.path.resolve() / folder.relative_to(run.path):
        return []
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in sorted(names))
    return [path for path in paths if _RUN_FILE.fullmatch(path.relative_to(run.path).as_posix())]


def _find_unneeded_files(run: StoredRun, *, numbered: bool) -> list[DeletableFiles]:
    """List the files that a run no longer needs. An unfinished run keeps its resume checkpoints."""
    checkpoints = []
    if run.status == "finished":
        checkpoints = _list_known_files(run, run.path / CHECKPOINTS_DIR)
    rolled_back = []
    for folder in list_rolled_back_folders(run.path):
        rolled_back += _list_known_files(run, folder)
    if not (checkpoints or rolled_back or numbered):
        return []

    all_weights = list(iter_weights(run, lambda weights: numbered or weights.kind != "numbered"))
    needed = [weights.path for weights in find_weights_to_keep(run, all_weights)]
    candidates: dict[DeletableKind, list[Path]] = {
        "checkpoints": checkpoints,
        "rolled-back bests": rolled_back,
        "numbered files": [weights.file for weights in all_weights if weights.kind == "numbered"],
    }
    groups = []
    for kind, paths in candidates.items():
        unneeded = [path for path in paths if not any(map(path.is_relative_to, needed))]
        groups.append(DeletableFiles.from_paths(kind, run, unneeded))
    return groups


def delete_files(groups: list[DeletableFiles]) -> list[DeletableFiles]:
    """Delete the files, except in a folder that is now in use, and return the deleted groups."""
    deleted = []
    for group in groups:
        run = group.run
        try:
            # A resume holds the folder from before it reads a checkpoint.
            with lock_adapter_folder(run.adapter_folder):
                run.refresh()
                if (run.path / HEADER_FILE).exists() and run.status == "running":
                    raise UsageError("it is running")
                _delete_group(group)
        except UsageError:
            warn(f"{run.adapter_folder} is in use, so nothing was deleted from {run.path}")
        else:
            deleted.append(group)
    return deleted


def _delete_group(group: DeletableFiles) -> None:
    # `run.json` goes last, so that the run is found again if deleting is interrupted.
    for path in sorted(group.files, key=lambda path: path.name == HEADER_FILE):
        path.unlink(missing_ok=True)
    folders = {folder for path in group.files for folder in path.parents}
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):  # It has other files.
            if folder.is_relative_to(group.run.path):
                folder.rmdir()
    if group.kind == "whole run" and group.run.path.exists():
        warn(
            f"{group.run.path} was not removed, because it contains files that mlx-report did not "
            "write"
        )
