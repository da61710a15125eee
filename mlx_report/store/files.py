"""Files that are whole or absent, whenever the process dies."""

import contextlib
import fcntl
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import crc32c
import msgspec


@contextlib.contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """Yield a hidden name in a folder. Whatever is left under it afterwards is removed."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{secrets.token_hex(6)}.partial"
    try:
        yield draft
    finally:
        remove(draft)


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a hidden name beside `path`; what is made there replaces `path` if all goes well."""
    with scratch(path.parent) as draft:
        yield draft
        draft.replace(path)


@contextlib.contextmanager
def atomic_file(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that appears when it is complete. A `durable` one also survives a power cut."""
    with staged(path) as draft, draft.open("wb") as file:
        yield file
        if durable:
            file.flush()
            sync_to_drive(file.fileno())
    if durable:
        sync_folder(path.parent)


def sync_to_drive(descriptor: int) -> None:
    """On macOS, `fsync` leaves the data in the drive's cache."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # type: ignore[attr-defined, unused-ignore]
    except (AttributeError, OSError):  # Another system, or a file system without it.
        os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    """Make a new name in a folder survive a power cut, where the file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync_to_drive(descriptor)
        finally:
            os.close(descriptor)


def write_bytes(path: Path, data: bytes, *, durable: bool = True) -> None:
    with atomic_file(path, durable=durable) as file:
        file.write(data)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def link_or_copy(source: Path, target: Path) -> None:
    """Give a file a second name. Safe because our files are replaced, never changed in place."""
    with staged(target) as draft:
        try:
            draft.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, draft)


def checksum(path: Path) -> int:
    """A file's CRC-32C, which processors compute about as fast as a disk reads."""
    total = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            total = crc32c.crc32c(chunk, total)
    return total


def has_checksum(path: Path, expected: int) -> bool:
    try:
        return checksum(path) == expected
    except OSError:
        return False


def stamp(path: Path) -> tuple[int, ...]:
    """It changes when a file is replaced or written to. A missing file has an empty one."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def size_on_disk(path: Path) -> int:
    """Of a file, or of all the files below a folder. Hard links count once."""
    sizes = {}
    for file in path.rglob("*") if path.is_dir() else [path]:
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := file.lstat()).st_mode):
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()
