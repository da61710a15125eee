"""Find the checkpoints in `<run>/checkpoints/<step>/`, and verify their files."""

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
        learning_rates: The learning rate of each optimizer at the checkpoint.
    """

    name: str | None
    config: dict[str, Any]
    total: int | None = None
    learning_rates: list[float] | None = None


def read_trial(folder: Path) -> Trial | None:
    """Read a checkpoint's trial. Launchers, and versions up to 0.3, store none."""
    try:
        return msgspec.json.decode((folder / TRIAL_FILE).read_bytes(), type=Trial)
    except (OSError, msgspec.DecodeError):
        return None


def get_resume_checkpoint(directory: str | os.PathLike[str]) -> Path | None:
    """Return the newest intact checkpoint under an adapter path or a run's folder, if any."""
    root = Path(directory).expanduser()
    if (root / HEADER_FILE).exists():
        return find_latest_intact_checkpoint(root)
    for run in sorted((root / RUNS_DIR).glob("*"), reverse=True):
        checkpoint = find_latest_intact_checkpoint(run)
        if checkpoint is not None:
            return checkpoint
    return None


def get_checkpoint_folder(run: Path, step: int) -> Path:
    """Return the path of a run's checkpoint at a step, whether or not it exists."""
    return run / CHECKPOINTS_DIR / f"{step:07}"


def list_checkpoints(run: Path) -> list[Path]:
    """List a run's checkpoint folders, oldest first, including damaged ones."""
    folders = (path for path in (run / CHECKPOINTS_DIR).glob("*") if path.name.isdecimal())
    return sorted(folders, key=lambda path: int(path.name))


def find_latest_intact_checkpoint(run: Path) -> Path | None:
    """Return a run's newest checkpoint that training can resume from, if any."""
    return next(filter(_is_resumable, reversed(list_checkpoints(run))), None)


def read_manifest(folder: Path) -> dict[str, Any]:
    """Read a checkpoint's step, and the sizes and checksums of its files."""
    return msgspec.json.decode((folder / MANIFEST_FILE).read_bytes(), type=dict[str, Any])


def write_manifest(folder: Path, step: int) -> None:
    """Record the step, and the size and checksum of each file in a checkpoint's folder."""
    paths = filter(_is_visible_file, folder.rglob("*"))
    files = {str(path.relative_to(folder)): path for path in paths}
    sizes = {name: path.stat().st_size for name, path in files.items()}
    checksums = {name: compute_checksum(path) for name, path in files.items()}
    write_json(folder / MANIFEST_FILE, {"step": step, "files": sizes, "checksums": checksums})


def is_file_intact(folder: Path, name: str) -> bool:
    """Return whether a checkpoint's file has the size and checksum in the manifest."""
    try:
        manifest = read_manifest(folder)
        checksum = manifest.get("checksums", {}).get(name)  # Version 0.1 stored only sizes.
        if (folder / name).stat().st_size != manifest["files"][name]:
            return False
        return checksum is None or checksum == compute_checksum(folder / name)
    except (AttributeError, KeyError, OSError, TypeError, ValueError):
        return False


def _is_resumable(folder: Path) -> bool:
    """Return whether all files are intact, except the best weights, which a resume can lack."""
    try:
        names = {WEIGHTS_FILE, *read_manifest(folder)["files"]} - {BEST_WEIGHTS_FILE}
    except (KeyError, OSError, TypeError, ValueError):
        return False
    visible_names = (name for name in names if not Path(name).name.startswith("."))
    return all(is_file_intact(folder, name) for name in visible_names)


def _is_visible_file(path: Path) -> bool:
    # Finder adds `.DS_Store`, and exFAT and network shares add `._*`. Both come and go.
    return path.is_file() and not path.name.startswith(".")
