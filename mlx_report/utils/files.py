"""Taking turns at a folder. The kernel frees a `flock` however its holder dies.

Holding the same bytes once.

A clone shares its bytes until either file is written to, so it is safe even for a file that mlx-lm
may overwrite in place. APFS has clones. A hard link is one file with two names.

Files that are whole or absent, whenever the process dies.
"""

import contextlib
import ctypes
import fcntl
import filecmp
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import crc32c
import msgspec

_FICLONE = 0x40049409


@contextlib.contextmanager
def temporary_path(folder: Path) -> Iterator[Path]:
    """Yield a hidden name in a folder. Whatever is left under it afterwards is removed."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{secrets.token_hex(6)}.partial"
    try:
        yield draft
    finally:
        remove_path(draft)


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a hidden name beside `path`; what is made there replaces `path` if all goes well."""
    with temporary_path(path.parent) as draft:
        yield draft
        draft.replace(path)


@contextlib.contextmanager
def atomic_file(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that appears when it is complete. A `durable` one also survives a power cut."""
    with atomic_path(path) as draft, draft.open("wb") as file:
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
    with atomic_path(target) as draft:
        try:
            draft.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, draft)


def compute_checksum(path: Path) -> int:
    """A file's CRC-32C, which processors compute about as fast as a disk reads."""
    total = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            total = crc32c.crc32c(chunk, total)
    return total


def has_checksum(path: Path, expected: int) -> bool:
    try:
        return compute_checksum(path) == expected
    except OSError:
        return False


def get_file_stamp(path: Path) -> tuple[int, ...]:
    """It changes when a file is replaced or written to. A missing file has an empty one."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def get_disk_usage(path: Path) -> int:
    """Of a file, or of all the files below a folder. Hard links count once."""
    sizes = {}
    for file in path.rglob("*") if path.is_dir() else [path]:
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := file.lstat()).st_mode):
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()


def deduplicate_file(source: Path, twin: Path, *, may_link: bool = False) -> None:
    """If two files hold the same, try to make `twin` a clone of `source`, or else a link."""
    with contextlib.suppress(OSError):
        if source.samefile(twin) or source.stat().st_size != twin.stat().st_size:
            return
        with temporary_path(twin.parent) as draft:
            try:
                _clone(source, draft)
            except OSError:
                if not may_link:
                    raise
                draft.unlink(missing_ok=True)
                draft.hardlink_to(source)
            if filecmp.cmp(draft, twin, shallow=False):
                with draft.open("rb") as file:
                    sync_to_drive(file.fileno())
                draft.replace(twin)


def _clone(source: Path, target: Path) -> None:
    """Raises OSError where the file system has no clones."""
    if sys.platform == "darwin":
        system = ctypes.CDLL(None, use_errno=True)
        if system.clonefile(os.fsencode(source), os.fsencode(target), 0):
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
    else:
        with source.open("rb") as original, target.open("wb") as copy:
            fcntl.ioctl(copy, _FICLONE, original.fileno())


@contextlib.contextmanager
def lock_folder(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold a folder. Without `wait`, raises BlockingIOError if another process does."""
    descriptor, holder = os.open(folder, os.O_RDONLY), os.getpid()
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # The file system has no locks.
            pass
        yield
    finally:
        if os.getpid() == holder:  # A child that was forked meanwhile would keep it held.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
