"""Read CSV and TSV files as spreadsheets save them, and find the header of a table."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from mlx_report.data.columns import ColumnOptions, detect_columns
from mlx_report.data.conversion.notes import ConversionNotes
from mlx_report.utils.formatting import format_ranges
from mlx_report.utils.messages import UsageError
from mlx_report.utils.text_files import PADDING, TextLines

NumberedRow = tuple[int, list[str]]  # a row's first line, and its cells

_DELIMITERS = "\t;,|"  # Where two fit, the comma is more likely to be part of a cell.
_NUM_SAMPLED_ROWS = 20
_EXCEL_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?\s*')
_NEEDED_QUOTES = re.compile(r'"(?=.*(?:[,;]|""))(?:[^"]|"")*"')
_MAX_CELL_SIZE = 2**31 - 1


class TableReader:
    """Turns the rows below a table's header into records.

    Iterating yields each row's first line number with its cells by name, or with an error.

    Args:
        rows: The rows that are not empty. They are iterated more than once.
        notes: Receives the lines that are skipped or changed.
    """

    def __init__(
        self, rows: Iterable[NumberedRow], column_options: ColumnOptions, notes: ConversionNotes
    ) -> None:
        self._rows = rows
        self._notes = notes
        first_rows = list(islice(rows, _NUM_SAMPLED_ROWS))
        self._header_line, self._header = _find_header(first_rows, column_options)
        self._names = _make_unique_names(self._header)
        columns = detect_columns(self._names, column_options)
        self._used_names = columns.used_keys if columns else set(self._names)
        lines_above = [line for line, _ in first_rows if line < self._header_line]
        if lines_above:
            skipped = format_ranges("line", lines_above)
            notes.add("title", description=f"the copy skips {skipped}, above the header")

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        width = len(self._names)
        for line, cells in self._rows:
            if line <= self._header_line:
                continue
            if self._header_line and _strip_cells(cells) == self._header:
                self._notes.add("repeated_header", line)
            elif any(_strip_cells(cells[width:])):
                yield line, ValueError(f"it has more cells than the header's {width}")
            else:
                yield line, self._make_record(line, cells)

    def _make_record(self, line: int, cells: list[str]) -> dict[str, str | None]:
        """Map column names to cells. An empty cell is None, or is omitted if it has no header."""
        record = {}
        for index, name in enumerate(self._names):
            cell = cells[index] if index < len(cells) else ""
            if "\r" in cell:
                cell = cell.replace("\r\n", "\n").replace("\r", "\n")
                self._notes.add("line_endings", line)
            if name in self._used_names and cell != cell.strip() and "\n" not in cell:
                self._notes.add("outer_spaces", line)
            if cell or self._header[index]:
                record[name] = cell or None
        return record


class DelimitedRows:
    """The rows of a CSV or TSV file that are not empty, with delimiter and quoting detected.

    Iterating yields each row's first line number and its cells.

    Raises:
        UsageError: A quote is not closed.
    """

    def __init__(
        self, lines: TextLines, column_options: ColumnOptions, notes: ConversionNotes
    ) -> None:
        csv.field_size_limit(_MAX_CELL_SIZE)
        self._lines = lines
        self._column_options = column_options
        self._notes = notes
        self._has_quotes = True
        self._skips_spaces = True  # until the header is known
        self._delimiter = self._find_delimiter()
        if self._delimiter == "\t":
            self._has_quotes = self._uses_quoting()
        self._first_rows = self._read_first_rows(self._delimiter)
        self._header_line, self._header = _find_header(self._first_rows, column_options)
        self._skips_spaces = self._has_spaced_header()

    def looks_like_table(self) -> bool:
        """Return whether the file is a table and not prose, for when its name does not say."""
        if self._column_options.flag_columns:
            return True
        width = len(self._header)
        widths = [len(cells) for line, cells in self._first_rows if line > self._header_line]
        if width < 2 or not widths:
            return False
        if detect_columns(self._header, self._column_options):
            return 2 * widths.count(width) > len(widths)
        # In prose, a space follows each comma, and a tab only indents.
        is_prose = self._skips_spaces or not self._header[0]
        return not is_prose and set(widths) == {width}

    def __iter__(self) -> Iterator[NumberedRow]:
        if self._skips_spaces:
            description = (
                f"the header has spaces after each {self._delimiter!r}, so the copy removes "
                "the spaces before every cell"
            )
            self._notes.add("spaced_delimiter", description=description)
        try:
            for line, cells, raw_lines in self._read(self._delimiter):
                if self._looks_like_several_rows(raw_lines):
                    self._notes.add("merged_lines", *range(line, line + len(raw_lines)))
                if line > self._header_line and any(self._header[len(cells) :]):
                    self._notes.add("short_row", line)
                yield line, cells
        except csv.Error as error:
            raise UsageError(
                f"{self._lines.path}, line {self._line}: a quoted cell is not closed, so the rows "
                "cannot be separated. Inside a quoted cell, write each quote twice"
            ) from error

    def _read(
        self, delimiter: str, *, strict: bool = True
    ) -> Iterator[tuple[int, list[str], list[str]]]:
        """Yield each row's first line, its cells, and the lines that it was read from."""
        raw_lines: list[str] = []

        def record_lines(lines: Iterable[str]) -> Iterator[str]:
            for line in lines:
                if not raw_lines:  # Later lines of a row are within a cell.
                    line = line.lstrip(PADDING)
                raw_lines.append(line)
                yield line.rstrip(PADDING)

        with self._lines.open(newline="") as text:
            reader = csv.reader(
                record_lines(text),
                delimiter=delimiter,
                quoting=csv.QUOTE_MINIMAL if self._has_quotes else csv.QUOTE_NONE,
                skipinitialspace=self._skips_spaces,
                strict=strict,
            )
            self._line = 1
            for cells in reader:
                is_hint = self._line == 1 and _EXCEL_SEPARATOR_HINT.match(raw_lines[0])
                if any(_strip_cells(cells)) and not is_hint:
                    yield self._line, cells, raw_lines.copy()
                raw_lines.clear()
                self._line = reader.line_num + 1

    def _read_first_rows(self, delimiter: str) -> list[NumberedRow]:
        rows = islice(self._read(delimiter, strict=False), _NUM_SAMPLED_ROWS)
        return [(line, cells) for line, cells, _ in rows]

    def _has_spaced_header(self) -> bool:
        """Return whether a space follows every delimiter in the header."""
        if not self._header_line or self._delimiter == "\t":
            return False
        with self._lines.open() as text:
            header = next(islice(text, self._header_line - 1, None))
        names = header.split(self._delimiter)[1:]
        return bool(names) and all(name.startswith(" ") for name in names)

    def _looks_like_several_rows(self, raw_lines: list[str]) -> bool:
        """Detect a stray quote that a later one closed, which is valid CSV by accident."""
        width = len(self._header)
        # A program that doubles quotes leaves none open.
        if len(raw_lines) < 2 or width < 2 or any('""' in line for line in raw_lines):
            return False
        widths = [line.count(self._delimiter) + 1 for line in raw_lines if line.strip()]
        return min(widths[0], widths[-1]) >= width and 2 * widths.count(width) >= len(widths)

    def _uses_quoting(self) -> bool:
        """Return whether the quotes in a TSV file enclose cells, and are not part of their text.

        Spreadsheets quote the cells that need it, while scripts often write cells as they are.
        """
        widths = set()
        has_bare_quote = False
        has_doubled_quote = False
        starts_with_quote = None
        with self._lines.open() as text:
            for line in text:
                if not line.strip():
                    continue
                cells = line.rstrip("\n").split("\t")
                if starts_with_quote is None:
                    starts_with_quote = cells[0].startswith('"')
                widths.add(len(cells))
                has_bare_quote |= any(
                    '"' in cell and not _NEEDED_QUOTES.fullmatch(cell) for cell in cells
                )
                has_doubled_quote |= any(cell.startswith('"') and '""' in cell for cell in cells)
        if len(widths) == 1 and has_bare_quote and not (starts_with_quote or has_doubled_quote):
            return False
        try:
            deque(self._read("\t"), maxlen=0)  # Parse the whole file, and keep nothing.
        except csv.Error:
            return False
        return True

    def _find_delimiter(self) -> str:
        """Choose the delimiter that gives a known header, or else the most rows of one width."""
        with self._lines.open() as text:
            hint = _EXCEL_SEPARATOR_HINT.fullmatch(text.readline())
        if hint:
            return hint[1]

        def score_delimiter(delimiter: str) -> tuple[bool, int]:
            rows = self._read_first_rows(delimiter)
            widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
            return has_known_header(rows[:1], self._column_options), max(widths.values(), default=0)

        delimiter = max(_DELIMITERS, key=score_delimiter)
        is_one_column = all(len(cells) == 1 for _, cells in self._read_first_rows(delimiter)[:1])
        if is_one_column and score_delimiter(delimiter)[0]:
            return "\t" if self._lines.path.suffix.lower() == ".tsv" else ","
        return delimiter


def has_known_header(rows: Iterable[NumberedRow], column_options: ColumnOptions) -> bool:
    """Return whether one of the first rows has column names that can be recognized."""
    return any(
        detect_columns(_strip_cells(cells), column_options)
        for _, cells in islice(rows, _NUM_SAMPLED_ROWS)
    )


def _find_header(rows: list[NumberedRow], column_options: ColumnOptions) -> tuple[int, list[str]]:
    """Return the header's line and names. Columns that are chosen by number have line 0."""
    by_number = bool(column_options.flag_columns) and all(
        name.isdecimal() for name in column_options.flag_columns
    )
    if by_number and not has_known_header(rows[:1], column_options):
        width = max((len(cells) for _, cells in rows), default=0)
        return 0, [str(number) for number in range(1, width + 1)]
    rows = [(line, _strip_cells(cells)) for line, cells in rows]
    widest_above = 0
    for line, cells in rows:
        columns = detect_columns(cells, column_options)
        width = sum(map(bool, cells))
        # Below a row that is as wide, a single known name such as "chat" is only a value.
        if columns and (
            columns.answer or column_options.flag_columns or widest_above < max(width, 2)
        ):
            return line, cells
        widest_above = max(widest_above, width)
    for line, cells in rows:
        if sum(map(bool, cells)) > 1:
            return line, cells
    return rows[0] if rows else (0, [])


def _strip_cells(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells]


def _make_unique_names(header: list[str]) -> list[str]:
    """Add the column's number to each name that is empty or repeated."""
    return [
        name if name and name not in header[:index] else f"{name} (column {index + 1})".lstrip()
        for index, name in enumerate(header)
    ]
