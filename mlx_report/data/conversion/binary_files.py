"""Read Parquet and xlsx files, which need the `data` extra."""

import contextlib
import datetime
import importlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlx_report.data.columns import ColumnOptions
from mlx_report.data.conversion.notes import ConversionNotes
from mlx_report.data.conversion.tables import NumberedRow, has_known_header
from mlx_report.data.rows import is_null
from mlx_report.utils.formatting import format_names
from mlx_report.utils.messages import UsageError, describe_error

_ROWS_PER_BATCH = 1024


def read_parquet(path: Path, notes: ConversionNotes) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row's number and its values as JSON types."""
    parquet = _import_optional("pyarrow.parquet", path)
    number = 0
    with _wrap_read_errors(path), parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(batch_size=_ROWS_PER_BATCH):
            for row in batch.to_pylist():
                number += 1
                record = {}
                for name, value in row.items():
                    try:
                        record[name] = _to_json_value(value)
                    except UnicodeDecodeError:
                        record[name] = None
                        description = (
                            f"{name!r} contains binary data, which is replaced with null in the "
                            "copy"
                        )
                        notes.add("binary_cell", number, description=description)
                yield number, record


def _to_json_value(value: Any) -> Any:
    """Convert dates, decimals and the like to text. Raises UnicodeDecodeError for binary data."""
    if is_null(value):
        return None
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, bytes):
        return value.decode()
    return str(value)


def read_xlsx(
    path: Path, column_options: ColumnOptions, notes: ConversionNotes
) -> list[NumberedRow]:
    """Read the first visible sheet that has a known header, or else the first with any cells."""
    openpyxl = _import_optional("openpyxl", path)
    with _wrap_read_errors(path), warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore")  # They are about styles and other things that go unread.
        # A workbook gives either the results of its formulas or the formulas, and not both.
        values = openpyxl.load_workbook(path, read_only=True, data_only=True)
        stack.callback(values.close)
        formulas = openpyxl.load_workbook(path, read_only=True)
        stack.callback(formulas.close)

        def read_rows(title: str, sheet_notes: ConversionNotes) -> Iterator[NumberedRow]:
            return _read_sheet(values[title], formulas[title], sheet_notes)

        def rank_sheet(title: str) -> tuple[bool, bool]:
            is_visible = values[title].sheet_state == "visible"
            return is_visible, has_known_header(read_rows(title, ConversionNotes()), column_options)

        titles = [
            sheet.title
            for sheet in values.worksheets
            if any(read_rows(sheet.title, ConversionNotes()))
        ]
        if not titles:
            return []
        chosen = max(titles, key=rank_sheet)
        titles.remove(chosen)
        if titles:
            description = f"only the sheet {chosen!r} is copied, not {format_names(titles)}"
            notes.add("unread_part", description=description)
        return list(read_rows(chosen, notes))


def _read_sheet(values: Any, formulas: Any, notes: ConversionNotes) -> Iterator[NumberedRow]:
    """Yield the rows of a sheet that are not empty, and note formulas that have no result."""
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
            cells.append(_format_cell(cell.value))
        if any(cell.strip() for cell in cells):
            yield number, cells


def _is_formatted(cell: Any) -> bool:
    """Return whether a spreadsheet may show the cell differently from its stored value."""
    return not isinstance(cell.value, str) and cell.number_format not in ("General", "@")


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel shows 15 digits, so its 0.1 + 0.2 is 0.3.
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value).replace("_x000D_", "\r")  # openpyxl does not decode this escape.


def _import_optional(module: str, path: Path) -> Any:
    """Import a module of the `data` extra, or raise UsageError with how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise UsageError(
            f"reading {path} needs the `data` extra of mlx-report: pip install {package}"
        ) from error


@contextlib.contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    """Turn any error into a UsageError that names the file."""
    try:
        yield
    except Exception as error:  # A damaged file raises zip, XML, Arrow and key errors alike.
        raise UsageError(f"cannot read {path}: {describe_error(error)}") from error
