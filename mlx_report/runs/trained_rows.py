"""The hashes of the rows that a run trained on. The data's files may change after it."""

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
    """The rows that weights were trained on. Without a whole record, today's files stand in."""

    tables: list[NDArray[np.int64]]
    is_on_record: bool


def write_trained_rows(run: Path, trained: TrainedRows) -> None:
    """A table for its own training set, and one for each that its starting weights had."""
    try:
        with atomic_file(run / TRAINED_ROWS_FILE) as file:
            np.savez(file, *trained.tables, is_on_record=trained.is_on_record)
    except OSError as error:
        warn(f"cannot record the training rows in {run}: {error.strerror}")


def read_trained_rows(run: Path) -> TrainedRows:
    """It has no tables if the run has no record of them."""
    with (
        contextlib.suppress(BadZipFile, EOFError, OSError, ValueError),
        np.load(run / TRAINED_ROWS_FILE) as tables,
    ):
        named = dict(tables)
        is_on_record = bool(named.pop("is_on_record", False))
        return TrainedRows(list(named.values()), is_on_record)
    return TrainedRows([], is_on_record=False)
