"""Tables: finding the header, and reading CSV and TSV as spreadsheets save them."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from mlx_report.data.columns import Named, columns_in
from mlx_report.data.conversion.notes import Notes
from mlx_report.utils.formatting import format_ranges
from mlx_report.utils.messages import UsageError
from mlx_report.utils.text_files import PADDING, TextLines

Cells = tuple[int, list[str]]  # a row's first line, and its cells

_DELIMITERS = "\t;,|"  # Where two fit, the comma is the likelier to be part of a cell.
_FIRST_ROWS = 20
_EXCELS_HINT = re.compile(r'"?sep=(.)"?\s*')
_NEEDED_QUOTES = re.compile(r'"(?=.*(?:[,;]|""))(?:[^"]|"")*"')
_LONGEST_CELL = 2**31 - 1


class TableReader:
    """Iterating gives each row's first line and its cells by name, or an error.

    Args:
        rows: The rows that are not empty. They are iterated more than once.
        notes: Receives the lines that are skipped or changed.
    """

    def __init__(self, rows: Iterable[Cells], named: Named, notes: Notes) -> None:
        self._rows = rows
        self._notes = notes
        first_rows = list(islice(rows, _FIRST_ROWS))
        self._header_line, self._header = _find_header(first_rows, named)
        self._names = _unique(self._header)
        above = [line for line, _ in first_rows if line < self._header_line]
        if above:
            notes.add(
                "title", what=f"the copy skips {format_ranges('line', above)}, above the header"
            )

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        width = len(self._names)
        for line, cells in self._rows:
            if line <= self._header_line:
                continue
            if self._header_line and _stripped(cells) == self._header:
                self._notes.add("repeated_header", line)
            elif any(_stripped(cells[width:])):
                yield line, ValueError(f"it has more cells than the header's {width}")
            else:
                yield line, self._record(line, cells)

    def _record(self, line: int, cells: list[str]) -> dict[str, str | None]:
        record = {}
        for index, name in enumerate(self._names):
            cell = cells[index] if index < len(cells) else ""
            if "\r" in cell:
                cell = cell.replace("\r\n", "\n").replace("\r", "\n")
                self._notes.add("line_endings", line)
            if cell != cell.strip() and "\n" not in cell:
                self._notes.add("outer_spaces", line)
            if cell or self._header[index]:
                record[name] = cell or None
        return record


class DelimitedRows:
    """Iterating gives the rows of a CSV or TSV file that are not empty.

    Raises:
        UsageError: A quote is not closed.
    """

    def __init__(self, lines: TextLines, named: Named, notes: Notes) -> None:
        csv.field_size_limit(_LONGEST_CELL)
        self._lines = lines
        self._named = named
        self._notes = notes
        self._has_quotes = True
        self._skips_spaces = True  # until the header is known
        self._delimiter = self._find_delimiter()
        if self._delimiter == "\t":
            self._has_quotes = self._is_quoted()
        self._first_rows = self._sample(self._delimiter)
        self._header_line, self._header = _find_header(self._first_rows, named)
        self._skips_spaces = self._has_spaced_header()

    def looks_like_a_table(self) -> bool:
        """Tell a table from prose, for a file whose name does not say which it is."""
        if self._named.flags:
            return True
        width = len(self._header)
        widths = [len(cells) for line, cells in self._first_rows if line > self._header_line]
        if width < 2 or not widths:
            return False
        if columns_in(self._header, self._named):
            return 2 * widths.count(width) > len(widths)
        # In prose, a space follows each comma, and a tab only indents.
        is_prose = self._skips_spaces or not self._header[0]
        return not is_prose and set(widths) == {width}

    def __iter__(self) -> Iterator[Cells]:
        if self._skips_spaces:
            what = (
                f"the header has spaces after each {self._delimiter!r}, so the copy removes "
                "the spaces before every cell"
            )
            self._notes.add("spaced_delimiter", what=what)
        try:
            for line, cells, source in self._read(self._delimiter):
                if self._looks_like_several_rows(source):
                    self._notes.add("merged_lines", *range(line, line + len(source)))
                if line > self._header_line and any(self._header[len(cells) :]):
                    self._notes.add("short_row", line)
                yield line, cells
        except csv.Error as error:
            raise UsageError(
                f"{self._lines.path}, line {self._line}: a quote does not close its cell, so the "
                "rows cannot be told apart. Within a quoted cell, write a quote twice"
            ) from error

    def _read(
        self, delimiter: str, *, strict: bool = True
    ) -> Iterator[tuple[int, list[str], list[str]]]:
        """Yield each row's first line, its cells, and the lines that it was read from."""
        source: list[str] = []

        def recording(lines: Iterable[str]) -> Iterator[str]:
            for line in lines:
                if not source:  # Later lines of a row are within a cell.
                    line = line.lstrip(PADDING)
                source.append(line)
                yield line.rstrip(PADDING)

        with self._lines.open(newline="") as text:
            reader = csv.reader(
                recording(text),
                delimiter=delimiter,
                quoting=csv.QUOTE_MINIMAL if self._has_quotes else csv.QUOTE_NONE,
                skipinitialspace=self._skips_spaces,
                strict=strict,
            )
            self._line = 1
            for cells in reader:
                is_hint = self._line == 1 and _EXCELS_HINT.match(source[0])
                if any(_stripped(cells)) and not is_hint:
                    yield self._line, cells, source.copy()
                source.clear()
                self._line = reader.line_num + 1

    def _sample(self, delimiter: str) -> list[Cells]:
        rows = islice(self._read(delimiter, strict=False), _FIRST_ROWS)
        return [(line, cells) for line, cells, _ in rows]

    def _has_spaced_header(self) -> bool:
        if not self._header_line or self._delimiter == "\t":
            return False
        with self._lines.open() as text:
            header = next(islice(text, self._header_line - 1, None))
        names = header.split(self._delimiter)[1:]
        return bool(names) and all(name.startswith(" ") for name in names)

    def _looks_like_several_rows(self, source: list[str]) -> bool:
        """Detect a stray quote that a later one closed, which is valid CSV by accident."""
        width = len(self._header)
        # A program that doubles quotes leaves none open.
        if len(source) < 2 or width < 2 or any('""' in line for line in source):
            return False
        widths = [line.count(self._delimiter) + 1 for line in source if line.strip()]
        return min(widths[0], widths[-1]) >= width and 2 * widths.count(width) >= len(widths)

    def _is_quoted(self) -> bool:
        """Spreadsheets quote the cells of a TSV that need it, and scripts often write them bare."""
        widths, has_a_bare_quote, doubles_quotes, quotes_all = set(), False, False, None
        with self._lines.open() as text:
            for cells in (line.rstrip("\n").split("\t") for line in text if line.strip()):
                quotes_all = cells[0].startswith('"') if quotes_all is None else quotes_all
                widths.add(len(cells))
                has_a_bare_quote |= any('"' in c and not _NEEDED_QUOTES.fullmatch(c) for c in cells)
                doubles_quotes |= any(cell.startswith('"') and '""' in cell for cell in cells)
        if len(widths) == 1 and has_a_bare_quote and not (quotes_all or doubles_quotes):
            return False
        try:
            deque(self._read("\t"), maxlen=0)
        except csv.Error:
            return False
        return True

    def _find_delimiter(self) -> str:
        """Choose the delimiter that gives a known header, or else the most rows of one width."""
        with self._lines.open() as text:
            hint = _EXCELS_HINT.fullmatch(text.readline())
        if hint:
            return hint[1]

        def fit(delimiter: str) -> tuple[bool, int]:
            rows = self._sample(delimiter)
            widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
            return has_known_header(rows[:1], self._named), max(widths.values(), default=0)

        delimiter = max(_DELIMITERS, key=fit)
        is_one_column = all(len(cells) == 1 for _, cells in self._sample(delimiter)[:1])
        if is_one_column and fit(delimiter)[0]:
            return "\t" if self._lines.path.suffix.lower() == ".tsv" else ","
        return delimiter


def has_known_header(rows: Iterable[Cells], named: Named) -> bool:
    return any(columns_in(_stripped(cells), named) for _, cells in islice(rows, _FIRST_ROWS))


def _find_header(rows: list[Cells], named: Named) -> tuple[int, list[str]]:
    """Return the header's line and names. Columns that are chosen by number have line 0."""
    by_number = bool(named.flags) and all(name.isdecimal() for name in named.flags)
    if by_number and not has_known_header(rows[:1], named):
        width = max((len(cells) for _, cells in rows), default=0)
        return 0, [str(number) for number in range(1, width + 1)]
    rows = [(line, _stripped(cells)) for line, cells in rows]
    widest_above = 0
    for line, cells in rows:
        columns = columns_in(cells, named)
        width = sum(map(bool, cells))
        # Below a row that is as wide, a single known name such as "chat" is only a value.
        if columns and (columns.answer or named.flags or widest_above < max(width, 2)):
            return line, cells
        widest_above = max(widest_above, width)
    for line, cells in rows:
        if sum(map(bool, cells)) > 1:
            return line, cells
    return rows[0] if rows else (0, [])


def _stripped(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells]


def _unique(header: list[str]) -> list[str]:
    return [
        name if name and name not in header[:at] else f"{name} (column {at + 1})".lstrip()
        for at, name in enumerate(header)
    ]
