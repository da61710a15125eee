"""Store the hashes of the rows that a run trained on, since the data files may change later."""

import contextlib
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from mlx_report.runs.layout import TRAINED_ROWS_FILE
from mlx_report.utils.files import atomic_file
from mlx_report.utils.messages import warn


class TrainedRows(NamedTuple):
    """The hashes of the rows that a set of weights was trained on.

    Attributes:
        tables: One table for the run's training set, and one for each set that its starting
            weights were trained on.
        is_on_record: All were recorded at training time. If not, today's files stand in for some.
    """

    tables: list[NDArray[np.int64]]
    is_on_record: bool


def write_trained_rows(run: Path, trained: TrainedRows) -> None:
    """Save the hashes in a run's folder, or warn if that fails."""
    try:
        with atomic_file(run / TRAINED_ROWS_FILE) as file:
            np.savez(file, *trained.tables, is_on_record=trained.is_on_record)
    except OSError as error:
        warn(f"cannot record the training rows in {run}: {error.strerror}")


def read_trained_rows(run: Path) -> TrainedRows:
    """Read a run's hashes. The result has no tables if the file is missing or damaged."""
    with (
        contextlib.suppress(BadZipFile, EOFError, OSError, ValueError),
        np.load(run / TRAINED_ROWS_FILE) as tables,
    ):
        arrays = dict(tables)
        is_on_record = bool(arrays.pop("is_on_record", False))
        return TrainedRows(list(arrays.values()), is_on_record)
    return TrainedRows([], is_on_record=False)
