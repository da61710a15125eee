"""Follow a run whose folder is moved or renamed while it is being written."""

import contextlib
import os
from pathlib import Path

import psutil

from mlx_report.runs.layout import HEADER_FILE
from mlx_report.utils.files import link_or_copy, remove_path

_TRASH_FOLDERS = {".Trash", ".Trashes", "Trash"}


def find_moved_run(descriptor: int) -> Path | None:
    """Return the run folder that now holds an open journal, or None if it was deleted."""
    with contextlib.suppress(OSError, psutil.Error):
        for file in psutil.Process().open_files():
            folder = Path(file.path).parent
            if file.fd == descriptor and (folder / HEADER_FILE).exists():
                return folder
    return None


def link_to_moved_run(old: Path, new: Path) -> bool:
    """Make a run's old path a link to its new one, so that every writer follows the move.

    Returns False if there is no link: the run is in the trash, or the drive has no links.
    """
    if _TRASH_FOLDERS.intersection(new.parts):
        return False
    link = old.with_name(f".{old.name}.{os.getpid()}.link")
    try:
        old.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(new, target_is_directory=True)
        if old.is_dir() and not old.is_symlink():  # Something has been saved since the move.
            _copy_files(old, new, replace=True)
            remove_path(old)
        link.replace(old)
    except OSError:
        remove_path(link)
        return False
    return True


def copy_back(old: Path, new: Path) -> None:
    """Copy the weights and media of a moved run back into its old folder."""
    _copy_files(new, old, replace=False)


def _copy_files(source: Path, target: Path, *, replace: bool) -> None:
    """Copy all but the journals and locks, which belong to the processes that have them open."""
    for path in list(source.rglob("*")):
        if path.is_file() and not path.match("journal-*") and path.suffix != ".lock":
            copy = target / path.relative_to(source)
            if replace or not copy.exists():
                link_or_copy(path, copy)
