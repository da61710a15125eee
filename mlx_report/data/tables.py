"""CSV and TSV, as spreadsheets save them."""

import contextlib
import csv
import re
from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ..core.messages import UsageError
from ..core.text_files import PADDING, TextLines
from .columns import Named, columns_in

_DELIMITERS = "\t;,|"  # Where two fit, the comma is the likelier to be part of a cell.
_FIRST_ROWS = 20
_EXCELS_HINT = re.compile(r'"?sep=(.)"?\s*')
_NEEDED_QUOTES = re.compile(r'"(?=.*(?:[,;]|""))(?:[^"]|"")*"')
_LONGEST_CELL = 2**31 - 1


class Table:
    """Iterating gives each row's first line and its cells by name, or an error.

    Attributes:
        above: The lines with words that stand above the header, such as a title.
    """

    def __init__(self, lines: TextLines, named: Named) -> None:
        csv.field_size_limit(_LONGEST_CELL)
        self._lines, self._has_quotes = lines, True
        self._delimiter = self._find_delimiter()
        if self._delimiter == "\t":
            self._has_quotes = self._is_quoted()
        with self._naming_the_line():
            first = list(islice(self._rows(self._delimiter), _FIRST_ROWS))
        self._header_line, self._header = _header_of(first, named)
        self._names = _unique(self._header)
        self.above = [line for line, _ in first if line < self._header_line]

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        width = len(self._names)
        with self._naming_the_line():
            for line, cells in self._rows(self._delimiter):
                if line <= self._header_line or cells == self._header:  # Files get joined.
                    continue
                if any(cells[width:]):
                    yield line, ValueError(f"it has more cells than the header's {width}")
                else:
                    values = [cell or None for cell in cells] + [None] * width
                    yield line, dict(zip(self._names, values, strict=False))

    def _rows(self, delimiter: str, *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        """Those that are not empty."""
        with self._lines.opened() as text:
            reader = csv.reader(
                text,
                delimiter=delimiter,
                quoting=csv.QUOTE_MINIMAL if self._has_quotes else csv.QUOTE_NONE,
                skipinitialspace=True,
                strict=strict,
            )
            self._line = 1
            for row in reader:
                cells = list(map(_trimmed, row))
                if any(cells) and not (self._line == 1 and cells[0].startswith("sep=")):
                    yield self._line, cells
                self._line = reader.line_num + 1

    def _is_quoted(self) -> bool:
        """Spreadsheets quote the cells of a TSV that need it, and scripts often write them bare."""
        widths, has_a_bare_quote, doubles_quotes, quotes_all = set(), False, False, None
        with self._lines.opened() as text:
            for cells in (line.rstrip("\n").split("\t") for line in text if line.strip()):
                quotes_all = cells[0].startswith('"') if quotes_all is None else quotes_all
                widths.add(len(cells))
                has_a_bare_quote |= any('"' in c and not _NEEDED_QUOTES.fullmatch(c) for c in cells)
                doubles_quotes |= any(cell.startswith('"') and '""' in cell for cell in cells)
        if len(widths) == 1 and has_a_bare_quote and not (quotes_all or doubles_quotes):
            return False
        try:
            deque(self._rows("\t"), maxlen=0)
        except csv.Error:
            return False
        return True

    def _find_delimiter(self) -> str:
        """The one that gives most of the first rows the same number of cells."""
        with self._lines.opened() as text:
            if hint := _EXCELS_HINT.fullmatch(text.readline()):
                return hint[1]

        def evenness(delimiter: str) -> int:
            rows = islice(self._rows(delimiter, strict=False), _FIRST_ROWS)
            widths = Counter(len(cells) for _, cells in rows if cells[1:])
            return max(widths.values(), default=0)

        return max(_DELIMITERS, key=evenness)

    @contextlib.contextmanager
    def _naming_the_line(self) -> Iterator[None]:
        try:
            yield
        except csv.Error as error:
            raise UsageError(
                f"{self._lines.path}, line {self._line}: a quote does not close its cell, so the "
                "rows cannot be told apart. Within a quoted cell, write a quote twice"
            ) from error


def _trimmed(cell: str) -> str:
    """The reader has dropped blanks before a cell that is not quoted. Code keeps its own."""
    cell = cell.strip(PADDING)
    return cell if "\n" in cell.strip() else cell.rstrip()


def _header_of(first: list[tuple[int, list[str]]], named: Named) -> tuple[int, list[str]]:
    """Columns that are named by number have no header, unless it has those very numbers."""
    for line, cells in first:
        if columns_in(cells, named):
            return line, cells
    if named.flags and all(name.isdecimal() for name in named.flags):
        width = max((len(cells) for _, cells in first), default=0)
        return 0, [str(number) for number in range(1, width + 1)]
    wide = (row for row in first if sum(map(bool, row[1])) > 1)
    return next(wide, first[0] if first else (0, []))


def _unique(header: list[str]) -> list[str]:
    return [
        name if name and name not in header[:at] else f"{name} (column {at + 1})".lstrip()
        for at, name in enumerate(header)
    ]
