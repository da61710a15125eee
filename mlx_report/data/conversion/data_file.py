"""The records of a data file: JSON Lines, a JSON array, a table, Parquet or a document."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from mlx_report.data.chats import is_a_chat
from mlx_report.data.columns import Named
from mlx_report.data.conversion.binary_files import read_parquet, read_xlsx
from mlx_report.data.conversion.notes import Notes
from mlx_report.data.conversion.tables import DelimitedRows, TableReader
from mlx_report.utils.formatting import format_names
from mlx_report.utils.messages import UsageError
from mlx_report.utils.text_files import PADDING, TextLines

BINARY_SUFFIXES = (".parquet", ".xlsx")
_MARKDOWN_SUFFIXES = (".md", ".markdown")
DOCUMENT_SUFFIXES = (".txt", *_MARKDOWN_SUFFIXES)
_UNSUPPORTED = (".xls", ".ods", ".numbers", ".arrow", ".zip", ".gz", ".pdf", ".docx")
_OBJECT = re.compile(r"\{\s*[\"'}]")
_ARRAY = re.compile(r"\[\s*\{|\{.*\},\s*\n")  # with its brackets, or without
_MESSAGES = re.compile(r'\[\s*\{[^\n]*"(?:role|from)"[^\n]*\]\s*\n\[')  # a chat on each line
_BETWEEN_VALUES = re.compile(rf"[\s,{PADDING}]*")
_CHUNK = 2**20


class DataFile:
    """Iterating gives each record's number and value, or the error that reading it raised.

    Args:
        split_document: Makes rows of a document's text.

    Attributes:
        form: `lines`, `array`, `table`, `parquet` or `document`.
        notes: What reading has skipped or changed.

    Raises:
        UsageError: Its type is not supported, or damage hides where its records end.
    """

    def __init__(
        self, lines: TextLines, named: Named, split_document: Callable[[str], list[str]]
    ) -> None:
        self.lines = lines
        self.name = str(lines.path)
        self.notes = Notes()
        self.form = _form_of(lines)
        self.unit = "line" if self.form in ("lines", "table", "document") else "row"
        suffix = lines.path.suffix.lower()
        if suffix == ".xlsx":
            self.unit = "row"
            self._table = TableReader(read_xlsx(lines.path, named, self.notes), named, self.notes)
        elif self.form == "table":
            rows = DelimitedRows(lines, named, self.notes)
            if suffix in (".csv", ".tsv") or rows.looks_like_a_table():
                self._table = TableReader(rows, named, self.notes)
            else:
                self.form = "document"
        if self.form == "document":
            with lines.open() as text:
                self._pieces = split_document(text.read().strip(PADDING))
            self._text_key = named.feature("text")

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        if self.form == "table":
            yield from self._table
        elif self.form == "parquet":
            yield from read_parquet(self.lines.path, self.notes)
        elif self.form == "document":
            line = 1
            for piece in self._pieces:
                yield line, {self._text_key: piece}
                line += piece.count("\n")
        elif self.form == "array":
            with self.lines.open() as text:
                yield from enumerate(map(_as_a_record, _Values(text, self.name, self.notes)), 1)
        else:
            for number, line_text in self.lines:
                try:
                    yield number, _as_a_record(json.loads(line_text))
                except (ValueError, RecursionError) as error:
                    yield number, error


def _form_of(lines: TextLines) -> str:
    suffix = lines.path.suffix.lower()
    if suffix in _UNSUPPORTED:
        raise UsageError(
            f"{lines.path} is not a type of file that can be read. "
            "Save it as CSV, xlsx, Parquet, JSON Lines or plain text"
        )
    if suffix == ".parquet":
        return "parquet"
    if suffix in (".csv", ".tsv", ".xlsx"):
        return "table"
    if suffix in _MARKDOWN_SUFFIXES:
        return "document"
    with lines.open() as text:
        start = text.read(4096).lstrip(f"{PADDING} \t\n")
    if _MESSAGES.match(start):
        return "lines"
    if suffix == ".json" or _ARRAY.match(start):
        return "array"
    if suffix in (".jsonl", ".ndjson") or _OBJECT.match(start):
        return "lines"
    return "table"


def _as_a_record(value: Any) -> Any:
    return {"conversation": value} if is_a_chat(value) else value


class _Values:
    """The items of JSON arrays, or values that follow one another, a piece of text at a time."""

    def __init__(self, stream: TextIO, name: str, notes: Notes) -> None:
        self._notes = notes
        self._stream, self._name, self._decoder = stream, name, json.JSONDecoder()
        self._text, self._at, self._lines_before = "", 0, 0

    def __iter__(self) -> Iterator[Any]:
        is_in_array = False
        while character := self._next_character():
            if character == ("]" if is_in_array else "["):
                is_in_array, self._at = not is_in_array, self._at + 1
            elif is_in_array:
                yield self._next_value()
            else:
                yield from _unwrapped(self._next_value(), self._notes)
        if is_in_array:
            raise UsageError(f"{self._name} is cut short: its array does not end")

    def _next_character(self) -> str:
        while True:
            between = _BETWEEN_VALUES.match(self._text, self._at)
            self._at = between.end() if between else self._at
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _next_value(self) -> Any:
        while True:
            try:
                value, self._at = self._decoder.raw_decode(self._text, self._at)
                return value
            except RecursionError as error:
                raise UsageError(f"{self._name} is nested too deeply") from error
            except json.JSONDecodeError as error:
                line = self._lines_before + error.lineno
                if not self._read_more():
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise UsageError(
                        f"{self._name}, line {line}: it is not valid JSON ({cause})"
                    ) from error

    def _read_more(self) -> bool:
        """As much again as is waiting, so that a long value is not parsed many times."""
        more = self._stream.read(max(_CHUNK, len(self._text) - self._at))
        self._lines_before += self._text.count("\n", 0, self._at)
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _unwrapped(value: Any, notes: Notes) -> list[Any]:
    """An array is often the one list in an object, under a name such as `data`."""
    if not isinstance(value, dict):
        return [value]
    lists = [each for each in value.values() if isinstance(each, list)]
    names = ("data", "rows", "examples", "items", "records", "train")
    if len(lists) == 1 and any(value.get(name) is lists[0] for name in names):
        others = [key for key in value if value[key] is not lists[0]]
        if others:
            what = f"the copy has the list of rows, and not {format_names(others)} beside it"
            notes.add("unread_part", what=what)
        return lists[0]
    columns = list(value.values())
    if columns[1:] and all(isinstance(each, dict) and "0" in each for each in columns):  # pandas'
        rows = dict.fromkeys(row for column in columns for row in column)
        return [{name: value[name].get(row) for name in value} for row in rows]
    return [value]
