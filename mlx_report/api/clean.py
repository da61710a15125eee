"""Finding what can go, and deleting it. Only files whose names we know are ever touched.

Files that `mlx_report clean` can delete.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from mlx_report.analysis.deletable_files import DeletableFiles, DeletableKind, find_weights_to_keep
from mlx_report.runs.best import list_rolled_back_folders
from mlx_report.runs.layout import CHECKPOINTS_DIR, HEADER_FILE
from mlx_report.runs.run import StoredRun
from mlx_report.runs.search import list_runs_in_log_dir
from mlx_report.runs.weights import iter_weights
from mlx_report.training.adapter_folder import lock_adapter_folder
from mlx_report.utils.messages import UsageError, warn

_ADAPTER = r"(adapters\.safetensors|adapter_config\.json)"
_OF_A_RUN = re.compile(
    rf"""
      run\.json | labels\.json | trained-rows\.npz | start\.safetensors
    | report\.html | companion\.\w+ | journal-\d+\.(jsonl|lock)
    | (media|scores)/[0-9a-f]+\.\w+ | delivered/[^/]+-\d+\.json
    | tensorboard/events\.out\.tfevents\.[\d.]+\.mlx-report
    | best(-rolled-back-\d+)?/{_ADAPTER}
    | checkpoints/\d+/((best/)?{_ADAPTER} | (state|trial)\.json)
    | checkpoints/\d+/(optimizer|parts-\d+)\.safetensors
    | (.*/)?(\.DS_Store | \._[^/]+ | \.[0-9a-f]+\.partial(/.*)?)
    """,
    re.VERBOSE,
)


def what_can_go(
    runs: list[StoredRun], doomed: list[StoredRun], *, numbered: bool
) -> list[DeletableFiles]:
    """All of the `doomed` runs, and what the others can do without.

    Raises:
        UsageError: A doomed run is still running.
    """
    if running := [run for run in doomed if run.status == "running"]:
        raise UsageError(f"{running[0].path} is still running")
    whole = {run.path.resolve(): run for run in doomed}
    items = [
        DeletableFiles.from_paths("whole run", run, _known_files(run, run.path))
        for run in whole.values()
    ]
    for run in [*whole.values(), *(run for run in runs if run.path.resolve() not in whole)]:
        if run.status == "running":
            continue
        if run.path.resolve() not in whole:
            items += _clutter_of(run, numbered=numbered)
        elif numbered:
            saves = iter_weights(run, lambda each: each.kind == "numbered")
            items.append(
                DeletableFiles.from_paths("numbered files", run, (each.file for each in saves))
            )
    return [item for item in _without_shared_saves(items, set(whole)) if item.files]


def _without_shared_saves(
    items: list[DeletableFiles], doomed: set[Path]
) -> Iterator[DeletableFiles]:
    """Runs with one seed write the same numbered files, so one's clutter can be another's need."""
    spared: dict[Path, set[Path]] = {}
    for item in items:
        if item.kind != "numbered files" or not item.files:
            yield item
            continue
        folder = item.run.adapter_folder.resolve()
        if folder not in spared:
            spared[folder] = _needed_in(folder, doomed)
        files = [path for path in item.files if path.resolve() not in spared[folder]]
        spared[folder] |= {path.resolve() for path in files}  # Each is listed once.
        yield DeletableFiles.from_paths(item.kind, item.run, files)


def _needed_in(folder: Path, doomed: set[Path]) -> set[Path]:
    """By the runs of an adapter folder that stay, where it has several."""
    runs = list_runs_in_log_dir(folder)
    staying = [run for run in runs if run.path.resolve() not in doomed] if runs[1:] else []
    needed = (
        each for run in staying for each in find_weights_to_keep(run, list(iter_weights(run)))
    )
    return {each.file.resolve() for each in needed}


def _known_files(run: StoredRun, folder: Path) -> Iterator[Path]:
    """Links are not followed."""
    if folder == run.path or folder.resolve() == run.path.resolve() / folder.relative_to(run.path):
        for parent, _, names in os.walk(folder):
            paths = (Path(parent, name) for name in sorted(names))
            yield from (p for p in paths if _OF_A_RUN.fullmatch(p.relative_to(run.path).as_posix()))


def _clutter_of(run: StoredRun, *, numbered: bool) -> list[DeletableFiles]:
    """Only a finished run's checkpoints, since others may be resumed."""
    checkpoints = (
        list(_known_files(run, run.path / CHECKPOINTS_DIR)) if run.status == "finished" else []
    )
    folders = list_rolled_back_folders(run.path)
    rolled_back = [path for folder in folders for path in _known_files(run, folder)]
    if not (checkpoints or rolled_back or numbered):
        return []
    weights = list(iter_weights(run, lambda each: numbered or each.kind != "numbered"))
    needed = [each.path for each in find_weights_to_keep(run, weights)]
    saves = [each.file for each in weights if each.kind == "numbered"]
    kinds: dict[DeletableKind, list[Path]] = {
        "checkpoints": checkpoints,
        "rolled-back bests": rolled_back,
        "numbered files": saves,
    }
    return [
        DeletableFiles.from_paths(
            kind, run, (p for p in paths if not any(map(p.is_relative_to, needed)))
        )
        for kind, paths in kinds.items()
    ]


def delete(items: list[DeletableFiles]) -> list[DeletableFiles]:
    """Returns those that went. A folder in which a launcher has started meanwhile is left alone."""
    deleted = []
    for item in items:
        run = item.run
        try:
            # A resume holds the folder from before it reads a checkpoint.
            with lock_adapter_folder(run.adapter_folder):
                run.refresh()
                if (run.path / HEADER_FILE).exists() and run.status == "running":
                    raise UsageError("it is running")
                _delete_files(item)
        except UsageError:
            warn(f"{run.adapter_folder} is in use, so nothing of {run.path} is deleted")
        else:
            deleted.append(item)
    return deleted


def _delete_files(item: DeletableFiles) -> None:
    # `run.json` goes last, so that a run that was cut short is found again.
    for path in sorted(item.files, key=lambda path: path.name == HEADER_FILE):
        path.unlink(missing_ok=True)
    folders = {folder for path in item.files for folder in path.parents}
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):  # It has other files.
            if folder.is_relative_to(item.run.path):
                folder.rmdir()
    if item.kind == "whole run" and item.run.path.exists():
        warn(f"{item.run.path} stays, with the files in it that are not ours")
