"""The folder of `check --write`, in which nothing is ever overwritten."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from mlx_report.core.messages import UsageError
from mlx_report.store.files import remove, scratch


def resolve_destination(folder: Path) -> Path:
    """Resolve any `..`, which means another folder once the missing ones before it are made."""
    return folder.resolve() if ".." in folder.parts else folder


def check_destination(folder: Path) -> None:
    """Raise UsageError unless the folder is new or empty."""
    folder = resolve_destination(folder)
    if folder.exists() and not (folder.is_dir() and not any(folder.glob("[!.]*"))):
        raise _not_empty(folder)


@contextlib.contextmanager
def all_or_nothing(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder for the copy's files, and move them into place once all are written.

    Raises:
        UsageError: The files cannot be written, or another process has filled the folder.
    """
    folder = resolve_destination(folder)
    existed = folder.exists()
    try:
        with scratch(folder) as draft:
            draft.mkdir(parents=True)
            yield draft
            _publish(draft, folder)
    except BaseException as error:
        if not existed:
            with contextlib.suppress(OSError):  # It is not empty if another process writes there.
                folder.rmdir()
        if isinstance(error, OSError):
            raise UsageError(f"cannot write {folder}: {error.strerror}") from error
        raise


def _publish(draft: Path, folder: Path) -> None:
    check_destination(folder)
    training = folder / "train.jsonl"
    try:
        training.touch(exist_ok=False)  # Of two writers, only one can create it.
    except FileExistsError:
        raise _not_empty(folder) from None
    published = [training]
    try:
        # The training file is last, so that a copy which is cut short does not train.
        for name in ("test.jsonl", "valid.jsonl", "train.jsonl"):
            if (draft / name).exists():
                published.append((draft / name).replace(folder / name))
    except BaseException:
        for path in published:
            remove(path)
        raise


def _not_empty(folder: Path) -> UsageError:
    return UsageError(f"--write {folder} is not an empty folder; give a new name")
