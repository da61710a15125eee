"""Parquet and xlsx files, which need the `data` extra."""

import contextlib
import datetime
import importlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlx_report.data.columns import Named
from mlx_report.data.conversion.notes import Notes
from mlx_report.data.conversion.tables import Cells, has_known_header
from mlx_report.data.rows import is_null
from mlx_report.utils.formatting import format_names
from mlx_report.utils.messages import UsageError, describe_error

_ROWS_PER_BATCH = 1024


def read_parquet(path: Path, notes: Notes) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row's number and its values as JSON types."""
    parquet = _import("pyarrow.parquet", path)
    number = 0
    with _naming_the_file(path), parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(batch_size=_ROWS_PER_BATCH):
            for row in batch.to_pylist():
                number += 1
                record = {}
                for name, value in row.items():
                    try:
                        record[name] = _as_json(value)
                    except UnicodeDecodeError:
                        record[name] = None
                        what = f"{name!r} holds binary data, which the copy replaces with null"
                        notes.add("binary_cell", number, what=what)
                yield number, record


def _as_json(value: Any) -> Any:
    """Convert dates, decimals and the like to text. Raises UnicodeDecodeError for binary data."""
    if is_null(value):
        return None
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, bytes):
        return value.decode()
    return str(value)


def read_xlsx(path: Path, named: Named, notes: Notes) -> list[Cells]:
    """Read the first visible sheet that has a known header, or else the first with any cells."""
    openpyxl = _import("openpyxl", path)
    with _naming_the_file(path), warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore")  # They are about styles and other things that go unread.
        # A workbook gives either the results of its formulas or the formulas, and not both.
        values = openpyxl.load_workbook(path, read_only=True, data_only=True)
        stack.callback(values.close)
        formulas = openpyxl.load_workbook(path, read_only=True)
        stack.callback(formulas.close)

        def rows_of(title: str, sheet_notes: Notes) -> Iterator[Cells]:
            return _sheet_rows(values[title], formulas[title], sheet_notes)

        def preference(title: str) -> tuple[bool, bool]:
            is_visible = values[title].sheet_state == "visible"
            return is_visible, has_known_header(rows_of(title, Notes()), named)

        titles = [sheet.title for sheet in values.worksheets if any(rows_of(sheet.title, Notes()))]
        if not titles:
            return []
        chosen = max(titles, key=preference)
        titles.remove(chosen)
        if titles:
            what = f"the copy has only the sheet {chosen!r}, and not {format_names(titles)}"
            notes.add("unread_part", what=what)
        return list(rows_of(chosen, notes))


def _sheet_rows(values: Any, formulas: Any, notes: Notes) -> Iterator[Cells]:
    # Some programs store a wrong size, which would hide rows.
    values.reset_dimensions()
    formulas.reset_dimensions()
    for number, (row, formula_row) in enumerate(zip(values, formulas, strict=True), 1):
        cells = []
        for cell, formula in zip(row, formula_row, strict=True):
            # A formula whose result is the empty string has the type "str".
            has_no_result = formula.data_type == "f" and cell.value is None
            if cell.data_type == "e" or (has_no_result and cell.data_type != "str"):
                notes.add("formula_cell", number)
                cells.append("")
                continue
            if cell.value is not None and _is_formatted(cell):
                notes.add("formatted_cell", number)
            cells.append(_cell_text(cell.value))
        if any(cell.strip() for cell in cells):
            yield number, cells


def _is_formatted(cell: Any) -> bool:
    return not isinstance(cell.value, str) and cell.number_format not in ("General", "@")


def _cell_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel shows 15 digits, so its 0.1 + 0.2 is 0.3.
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value).replace("_x000D_", "\r")  # openpyxl does not decode this escape.


def _import(module: str, path: Path) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise UsageError(
            f"reading {path} needs the `data` extra of mlx-report: pip install {package}"
        ) from error


@contextlib.contextmanager
def _naming_the_file(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged file raises zip, XML, Arrow and key errors alike.
        raise UsageError(f"cannot read {path}: {describe_error(error)}") from error
