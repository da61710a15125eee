"""The folder that is shipped. It appears whole, and replaces only a shipment that is no better."""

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

_SPARE_BYTES = 2**26  # for the tokenizer's files
_SEAL = re.compile(rb"(.*)<!-- mlx-report ship ([0-9a-f]{8})(?: (\w+))? -->\n", re.DOTALL)
_WEIGHTS = (".safetensors", ".gguf")
_STANDING = {"verified": 2, "unverified": 1}  # One that has failed has 0.


class OutputFolder:
    """Where a shipment goes. Raises UsageError if it holds anything but an unedited one."""

    def __init__(self, name: str) -> None:
        self.name, self.path = name, Path(name).expanduser().resolve()
        if Path.cwd().is_relative_to(self.path):
            raise UsageError(f"-o {name} would replace the working directory. Name a new folder")
        if os.path.ismount(self.path):  # It cannot be renamed, and so not replaced whole.
            raise UsageError(
                f"-o {name} is a whole drive. Name a folder on it, such as {Path(name, 'model')}"
            )
        parent = next(each for each in self.path.parents if each.exists())
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise UsageError(f"cannot write {name}: {parent} is not a folder that you may write to")
        if self._earlier_outcome():
            warn(f"this replaces the earlier shipment in {name}, if it comes out no worse")

    def _earlier_outcome(self) -> str | None:
        """None if the folder is free. A seal of version 0.2 has none, and counts as verified."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"-o {self.name} is not a folder")
        if not _files_in(self.path):
            return None
        sealed = is_export_folder(self.path) and _SEAL.fullmatch(
            (self.path / MODEL_CARD_FILE).read_bytes()
        )
        if not sealed or sealed[2] != _seal(self.path, sealed[1]):
            raise UsageError(
                f"{self.name} holds other files, or a shipment that has been edited. Name a new "
                "folder"
            )
        return sealed[3].decode() if sealed[3] else "verified"

    def takes(self, outcome: str) -> bool:
        """Whether a shipment may go here. None replaces one that came out better."""
        return _STANDING.get(outcome, 0) >= _STANDING.get(self._earlier_outcome() or "", 0)

    def has_the_weights_of(self, draft: Path) -> bool:
        """Then only the card would change, to say what is now known of them."""
        own, new = (
            [compute_checksum(path) for path in _files_in(each) if path.suffix in _WEIGHTS]
            for each in (self.path, draft)
        )
        return own == new

    def check_holds_none_of(self, *sources: object) -> None:
        """Raises UsageError if shipping would replace what it is made from."""
        for source in filter(None, sources):
            if Path(str(source)).resolve().is_relative_to(self.path):
                raise UsageError(
                    f"-o {self.name} holds {source}, which is needed. Name a new folder"
                )

    def check_room(self, size: int) -> None:
        """Raises UsageError if weights of this size would not fit."""
        free = shutil.disk_usage(next(p for p in self.path.parents if p.exists())).free
        if free < (needed := size + min(size, _SPARE_BYTES)):
            raise UsageError(
                f"{self.name} needs about {format_bytes(needed)}, and its disk has "
                f"{format_bytes(free)} free. `mlx_report clean` lists what can go"
            )

    @contextlib.contextmanager
    def draft(self, purpose: str = "") -> Iterator[Path]:
        """An empty hidden folder, which is removed unless it is published."""
        for path in self.path.parent.glob(".ship-*.partial"):  # left by a process that was killed
            writer = path.stem.removeprefix(".ship-").partition("-")[0]
            if writer.isdecimal() and not psutil.pid_exists(int(writer)):
                remove_path(path)
        folder = self.path.with_name(f".ship-{os.getpid()}{purpose and f'-{purpose}'}.partial")
        remove_path(folder)
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            remove_path(folder)

    def publish(self, draft: Path, card: str, outcome: str) -> None:
        """For one that it `takes`, or has the weights of."""
        text = card.encode("utf-8", "backslashreplace")
        seal = b"<!-- mlx-report ship %s %s -->\n" % (_seal(draft, text), outcome.encode())
        (draft / MODEL_CARD_FILE).write_bytes(text + seal)
        for path in _files_in(draft):
            with path.open("rb") as file:
                sync_to_drive(file.fileno())
        earlier = draft.with_suffix(".earlier")
        try:
            if self.path.exists():
                self.path.rename(earlier)
            draft.rename(self.path)
        finally:
            if earlier.exists() and not self.path.exists():
                earlier.rename(self.path)
        sync_folder(self.path.parent)
        remove_path(earlier)


def _files_in(folder: Path) -> list[Path]:
    """All files below it, but for `.DS_Store` and `._*`."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(p for p in paths if p.name != ".DS_Store" and not p.name.startswith("._"))


def _seal(folder: Path, card: bytes) -> bytes:
    """A checksum of the card and the other files."""
    others = [path for path in _files_in(folder) if path != folder / MODEL_CARD_FILE]
    listing = [(str(path.relative_to(folder)), compute_checksum(path)) for path in others]
    return b"%08x" % crc32c.crc32c(card + ascii(listing).encode())
