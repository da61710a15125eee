"""The output folder of an export. It is replaced atomically, and never by a worse export."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import crc32c
import psutil

from mlx_report.runs.layout import MODEL_CARD_FILE, is_export_folder
from mlx_report.utils.files import compute_checksum, remove_path, sync_folder, sync_to_drive
from mlx_report.utils.formatting import format_bytes
from mlx_report.utils.messages import UsageError, warn

_TOKENIZER_BYTES = 2**26  # Disk space to allow for the tokenizer's files.
_WEIGHTS_SUFFIXES = (".safetensors", ".gguf")

# A model card ends with a comment that has the folder's checksum and the export's outcome.
_SIGNED_CARD = re.compile(rb"(.*)<!-- mlx-report ship ([0-9a-f]{8})(?: (\w+))? -->\n", re.DOTALL)

# An export replaces only one of the same or a lower rank. Any other outcome has rank 0.
_OUTCOME_RANKS = {"verified": 3, "unverified": 2, "memorized": 1}


class OutputFolder:
    """The folder that an export is written to.

    Attributes:
        name: The path as the user gave it.
        path: The resolved path.

    Raises:
        UsageError: The folder cannot be replaced, or holds anything but an unedited export.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.path = Path(name).expanduser().resolve()
        if Path.cwd().is_relative_to(self.path):
            raise UsageError(f"-o {name} would replace the working directory. Choose a new folder")
        if os.path.ismount(self.path):  # It cannot be renamed, so it cannot be replaced atomically.
            raise UsageError(
                f"-o {name} is the root of a drive. Choose a folder on it, such as "
                f"{Path(name, 'model')}"
            )
        parent = self._find_existing_parent()
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise UsageError(f"cannot write {name}: {parent} is not a writable folder")
        if self._read_previous_outcome():
            warn(
                f"the previous export in {name} will be replaced, unless the new one does worse "
                "in verification"
            )

    def _find_existing_parent(self) -> Path:
        return next(parent for parent in self.path.parents if parent.exists())

    def _read_previous_outcome(self) -> str | None:
        """Return the outcome of the export in the folder, or None if the folder is empty.

        Raises:
            UsageError: The path is not a folder, or holds anything but an unedited export.
        """
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"-o {self.name} is not a folder")
        if not _list_files(self.path):
            return None
        match = None
        if is_export_folder(self.path):
            match = _SIGNED_CARD.fullmatch((self.path / MODEL_CARD_FILE).read_bytes())
        if match:
            card, checksum, outcome = match.groups()
            if checksum == _compute_folder_checksum(self.path, card):
                # Version 0.2 recorded no outcome, and its exports count as verified.
                return outcome.decode() if outcome else "verified"
        raise UsageError(
            f"{self.name} contains other files, or an export that has been edited. Choose a new "
            "folder"
        )

    def accepts(self, outcome: str) -> bool:
        """Return whether an export with this outcome is no worse than any that it would replace."""
        previous_outcome = self._read_previous_outcome() or ""
        return _OUTCOME_RANKS.get(outcome, 0) >= _OUTCOME_RANKS.get(previous_outcome, 0)

    def has_same_weights(self, staging: Path) -> bool:
        """Return whether the staged weights equal those here, so only the card would change."""
        return _list_weights_checksums(self.path) == _list_weights_checksums(staging)

    def check_contains_none_of(self, *inputs: object) -> None:
        """Raise UsageError if replacing the folder would delete one of the export's input paths."""
        for path in inputs:
            if path and Path(str(path)).resolve().is_relative_to(self.path):
                raise UsageError(
                    f"-o {self.name} contains {path}, which this export needs. Choose a new folder"
                )

    def check_disk_space(self, weights_bytes: int) -> None:
        """Raise UsageError if weights of this size would not fit on the folder's disk."""
        free_bytes = shutil.disk_usage(self._find_existing_parent()).free
        needed_bytes = weights_bytes + min(weights_bytes, _TOKENIZER_BYTES)
        if free_bytes < needed_bytes:
            raise UsageError(
                f"not enough disk space: {self.name} needs about {format_bytes(needed_bytes)}, "
                f"but only {format_bytes(free_bytes)} is free. `mlx_report clean` lists files "
                "that can be deleted"
            )

    @contextlib.contextmanager
    def staging_folder(self, purpose: str = "") -> Iterator[Path]:
        """Create an empty hidden folder beside the output, and remove it unless it is published.

        Args:
            purpose: Goes into the folder's name, so that two can exist at once.
        """
        self._remove_abandoned_staging_folders()
        suffix = f"-{purpose}" if purpose else ""
        folder = self.path.with_name(f".ship-{os.getpid()}{suffix}.partial")
        remove_path(folder)
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            remove_path(folder)

    def _remove_abandoned_staging_folders(self) -> None:
        """Remove the staging folders of processes that were killed."""
        for path in self.path.parent.glob(".ship-*.partial"):
            pid = path.stem.removeprefix(".ship-").partition("-")[0]
            if pid.isdecimal() and not psutil.pid_exists(int(pid)):
                remove_path(path)

    def publish(self, staging: Path, card: str, outcome: str) -> None:
        """Add the model card to a staging folder, and move that in place of the output folder.

        Call it only if `accepts` or `has_same_weights` is true.
        """
        card_bytes = card.encode("utf-8", "backslashreplace")
        checksum = _compute_folder_checksum(staging, card_bytes)
        signature = b"<!-- mlx-report ship %s %s -->\n" % (checksum, outcome.encode())
        (staging / MODEL_CARD_FILE).write_bytes(card_bytes + signature)
        for path in _list_files(staging):
            with path.open("rb") as file:
                sync_to_drive(file.fileno())
        backup = staging.with_suffix(".earlier")
        try:
            if self.path.exists():
                self.path.rename(backup)
            staging.rename(self.path)
        finally:
            if backup.exists() and not self.path.exists():
                backup.rename(self.path)
        sync_folder(self.path.parent)
        remove_path(backup)


def _list_files(folder: Path) -> list[Path]:
    """List all files and symlinks below a folder, except macOS's `.DS_Store` and `._*`."""
    files = []
    for path in folder.rglob("*"):
        is_macos_metadata = path.name == ".DS_Store" or path.name.startswith("._")
        if (path.is_symlink() or not path.is_dir()) and not is_macos_metadata:
            files.append(path)
    return sorted(files)


def _list_weights_checksums(folder: Path) -> list[int]:
    files = _list_files(folder)
    return [compute_checksum(path) for path in files if path.suffix in _WEIGHTS_SUFFIXES]


def _compute_folder_checksum(folder: Path, card: bytes) -> bytes:
    """Return a hexadecimal checksum of the card's text and of the folder's other files."""
    other_files = [path for path in _list_files(folder) if path != folder / MODEL_CARD_FILE]
    listing = [(str(path.relative_to(folder)), compute_checksum(path)) for path in other_files]
    return b"%08x" % crc32c.crc32c(card + ascii(listing).encode())
