"""The hashes of the rows that a run trained on. The data's files may change after it."""

import contextlib
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from ..core.messages import tell
from .files import atomic_file
from .layout import TRAINED_ROWS


def write_trained_rows(run: Path, tables: list[NDArray[np.int64]]) -> None:
    """A table for its own training set, and one for each that its starting weights had."""
    try:
        with atomic_file(run / TRAINED_ROWS) as file:
            np.savez(file, *tables)
    except OSError as error:
        tell(f"cannot record the training rows in {run}: {error.strerror}")


def read_trained_rows(run: Path) -> list[NDArray[np.int64]]:
    """Empty if the run has no whole record of them."""
    with (
        contextlib.suppress(BadZipFile, EOFError, OSError, ValueError),
        np.load(run / TRAINED_ROWS) as tables,
    ):
        return list(tables.values())
    return []
