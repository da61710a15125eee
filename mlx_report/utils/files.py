"""Atomic writes, checksums, deduplication of files and folder locks.

A file that is written here is either complete or absent, whenever the process dies.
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

_FICLONE = 0x40049409  # Linux's ioctl that clones a file


@contextlib.contextmanager
def temporary_path(folder: Path) -> Iterator[Path]:
    """Create a folder, yield an unused hidden path in it, and afterwards remove that path."""
    folder.mkdir(parents=True, exist_ok=True)
    temporary = folder / f".{secrets.token_hex(6)}.partial"
    try:
        yield temporary
    finally:
        remove_path(temporary)


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and rename it to `path` if the block succeeds."""
    with temporary_path(path.parent) as temporary:
        yield temporary
        temporary.replace(path)


@contextlib.contextmanager
def atomic_file(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file for writing that appears at `path` only when it is complete.

    Args:
        path: The file to create or replace.
        durable: Whether to flush the file to the drive, so that it survives a power cut.
    """
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        yield file
        if durable:
            file.flush()
            sync_to_drive(file.fileno())
    if durable:
        sync_folder(path.parent)


def sync_to_drive(descriptor: int) -> None:
    """Flush a file to permanent storage. On macOS, `fsync` leaves it in the drive's cache."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # type: ignore[attr-defined, unused-ignore]
    except (AttributeError, OSError):  # This is not macOS, or the file system lacks the call.
        os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    """Flush a folder's entries, so that new names survive a power cut. Ignore any failure."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync_to_drive(descriptor)
        finally:
            os.close(descriptor)


def write_bytes(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Write a file atomically. `durable` is as for `atomic_file`."""
    with atomic_file(path, durable=durable) as file:
        file.write(data)


def write_json(path: Path, value: Any) -> None:
    """Write a value atomically as indented JSON."""
    write_bytes(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def link_or_copy(source: Path, target: Path) -> None:
    """Atomically replace `target` with a hard link to `source`, or else with a copy.

    A link is safe because this package replaces its files, and never changes them in place.
    """
    with atomic_path(target) as temporary:
        try:
            temporary.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, temporary)


def compute_checksum(path: Path) -> int:
    """Return a file's CRC-32C, which processors compute about as fast as a disk reads."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            checksum = crc32c.crc32c(chunk, checksum)
    return checksum


def has_checksum(path: Path, expected: int) -> bool:
    """Return whether a file can be read and has the expected CRC-32C."""
    try:
        return compute_checksum(path) == expected
    except OSError:
        return False


def get_file_stamp(path: Path) -> tuple[int, ...]:
    """Return a tuple that changes when a file is replaced or written to, or () if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def get_disk_usage(path: Path) -> int:
    """Return the size in bytes of a file, or of all files below a folder. Hard links count once."""
    files = path.rglob("*") if path.is_dir() else [path]
    sizes_by_inode = {}
    for file in files:
        with contextlib.suppress(OSError):
            status = file.lstat()
            if stat.S_ISREG(status.st_mode):
                sizes_by_inode[status.st_ino] = status.st_size
    return sum(sizes_by_inode.values())


def remove_path(path: Path) -> None:
    """Delete a file, a link or a whole folder, ignoring errors."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()


def deduplicate_file(source: Path, duplicate: Path, *, may_link: bool = False) -> None:
    """Try to save disk space by replacing `duplicate` with a clone of `source`, if they are equal.

    A clone shares its bytes until either file is written to, so it is safe even for a file that
    mlx-lm may overwrite in place. APFS has clones. Any failure leaves the files as they were.

    Args:
        source: The file to keep.
        duplicate: The file to replace.
        may_link: Whether to fall back to a hard link, which is one file with two names.
    """
    with contextlib.suppress(OSError):
        if source.samefile(duplicate) or source.stat().st_size != duplicate.stat().st_size:
            return
        with temporary_path(duplicate.parent) as temporary:
            try:
                _clone_file(source, temporary)
            except OSError:
                if not may_link:
                    raise
                temporary.unlink(missing_ok=True)
                temporary.hardlink_to(source)
            if filecmp.cmp(temporary, duplicate, shallow=False):
                with temporary.open("rb") as file:
                    sync_to_drive(file.fileno())
                temporary.replace(duplicate)


def _clone_file(source: Path, target: Path) -> None:
    """Make a copy-on-write clone, or raise OSError if the file system has no clones."""
    if sys.platform == "darwin":
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.clonefile(os.fsencode(source), os.fsencode(target), 0):
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
    else:
        with source.open("rb") as original, target.open("wb") as clone:
            fcntl.ioctl(clone, _FICLONE, original.fileno())


@contextlib.contextmanager
def lock_folder(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold an exclusive lock on a folder. The kernel releases it however the process dies.

    On a file system without locks, the block runs unlocked.

    Raises:
        BlockingIOError: Another process holds the lock, and `wait` is false.
    """
    operation = fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB
    descriptor = os.open(folder, os.O_RDONLY)
    owner_pid = os.getpid()
    try:
        try:
            fcntl.flock(descriptor, operation)
        except BlockingIOError:
            raise
        except OSError:  # The file system has no locks.
            pass
        yield
    finally:
        # Closing is not enough: a child that was forked meanwhile would keep the lock held.
        if os.getpid() == owner_pid:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
