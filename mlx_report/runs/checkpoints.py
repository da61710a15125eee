"""The folders `<run>/checkpoints/<step>/`: finding them, and telling whether they are whole."""

import os
from pathlib import Path
from typing import Any

import msgspec

from mlx_report.runs.layout import BEST_DIR, CHECKPOINTS_DIR, HEADER_FILE, RUNS_DIR, WEIGHTS_FILE
from mlx_report.utils.files import compute_checksum, write_json

MANIFEST_FILE = "state.json"
BEST_WEIGHTS_FILE = f"{BEST_DIR}/{WEIGHTS_FILE}"
TRIAL_FILE = "trial.json"


class Trial(msgspec.Struct, kw_only=True):
    """What the program that saved a checkpoint was asked to train. A `Protector` stores it.

    Attributes:
        name: The name that the reporter was given, if any.
        config: The reporter's config, with secrets masked. The run's own also has the settings
            of earlier starts, and of reporters that joined later.
        total: The argument of `Protector.steps`.
    """

    name: str | None
    config: dict[str, Any]
    total: int | None = None


def read_trial(folder: Path) -> Trial | None:
    """Read a checkpoint's trial. Launchers, and versions up to 0.3, store none."""
    try:
        return msgspec.json.decode((folder / TRIAL_FILE).read_bytes(), type=Trial)
    except (OSError, msgspec.DecodeError):
        return None


def get_resume_checkpoint(directory: str | os.PathLike[str]) -> Path | None:
    """The folder of the newest whole checkpoint under an adapter path or a run's folder."""
    root = Path(directory).expanduser()
    runs = (
        [root]
        if (root / HEADER_FILE).exists()
        else sorted((root / RUNS_DIR).glob("*"), reverse=True)
    )
    return next(filter(None, map(find_latest_intact_checkpoint, runs)), None)


def get_checkpoint_folder(run: Path, step: int) -> Path:
    return run / CHECKPOINTS_DIR / f"{step:07}"


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first, damaged ones included."""
    numbered = (path for path in (run / CHECKPOINTS_DIR).glob("*") if path.name.isdecimal())
    return sorted(numbered, key=lambda path: int(path.name))


def find_latest_intact_checkpoint(run: Path) -> Path | None:
    return next(filter(_is_whole, reversed(list_checkpoints(run))), None)


def read_manifest(folder: Path) -> dict[str, Any]:
    return msgspec.json.decode((folder / MANIFEST_FILE).read_bytes(), type=dict[str, Any])


def write_manifest(folder: Path, step: int) -> None:
    """List the files that are in a checkpoint's folder."""
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if _is_ours(path)}
    sizes = {name: path.stat().st_size for name, path in files.items()}
    checksums = {name: compute_checksum(path) for name, path in files.items()}
    write_json(folder / MANIFEST_FILE, {"step": step, "files": sizes, "checksums": checksums})


def is_file_intact(folder: Path, name: str) -> bool:
    """Whether one of a checkpoint's files is as it was saved. Version 0.1 stored only sizes."""
    try:
        manifest = read_manifest(folder)
        expected = manifest.get("checksums", {}).get(name)
        has_its_size = (folder / name).stat().st_size == manifest["files"][name]
        return has_its_size and (expected is None or expected == compute_checksum(folder / name))
    except (AttributeError, KeyError, OSError, TypeError, ValueError):
        return False


def _is_whole(folder: Path) -> bool:
    """Training can go on without the best weights, so their copy does not count."""
    try:
        names = {WEIGHTS_FILE, *read_manifest(folder)["files"]} - {BEST_WEIGHTS_FILE}
    except (KeyError, OSError, TypeError, ValueError):
        return False
    return all(
        is_file_intact(folder, name) for name in names if not Path(name).name.startswith(".")
    )


def _is_ours(path: Path) -> bool:
    """Finder adds `.DS_Store`, and exFAT and network shares add `._*`. Both come and go."""
    return path.is_file() and not path.name.startswith(".")
