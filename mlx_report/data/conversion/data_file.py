"""Read the records of a data file: JSON Lines, JSON, a table, Parquet or a document."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from mlx_report.data.chats import is_chat
from mlx_report.data.columns import ColumnOptions
from mlx_report.data.conversion.binary_files import read_parquet, read_xlsx
from mlx_report.data.conversion.notes import ConversionNotes
from mlx_report.data.conversion.tables import DelimitedRows, TableReader
from mlx_report.utils.formatting import format_names
from mlx_report.utils.messages import UsageError
from mlx_report.utils.text_files import PADDING, TextLines

BINARY_SUFFIXES = (".parquet", ".xlsx")
_MARKDOWN_SUFFIXES = (".md", ".markdown")
DOCUMENT_SUFFIXES = (".txt", *_MARKDOWN_SUFFIXES)
_UNSUPPORTED_SUFFIXES = (".xls", ".ods", ".numbers", ".arrow", ".zip", ".gz", ".pdf", ".docx")
_OBJECT = re.compile(r"\{\s*[\"'}]")
_ARRAY = re.compile(r"\[\s*\{|\{.*\},\s*\n")  # with its brackets, or without
_MESSAGES = re.compile(r'\[\s*\{[^\n]*"(?:role|from)"[^\n]*\]\s*\n\[')  # a chat on each line
_BETWEEN_VALUES = re.compile(rf"[\s,{PADDING}]*")
_WRAPPER_KEYS = ("data", "rows", "examples", "items", "records", "train")
_CHUNK_SIZE = 2**20


class DataFile:
    """A data file in any supported format.

    Iterating yields each record's number with its value, or with the error that reading it raised.

    Args:
        split_document: Makes rows of a document's text.

    Attributes:
        format: `lines`, `array`, `table`, `parquet` or `document`.
        notes: What reading has skipped or changed.

    Raises:
        UsageError: Its type is not supported, or damage hides where its records end.
    """

    def __init__(
        self,
        lines: TextLines,
        column_options: ColumnOptions,
        split_document: Callable[[str], list[str]],
    ) -> None:
        self.lines = lines
        self.name = str(lines.path)
        self.notes = ConversionNotes()
        self.format = _detect_format(lines)
        self.unit = "line" if self.format in ("lines", "table", "document") else "row"
        suffix = lines.path.suffix.lower()
        if suffix == ".xlsx":
            self.unit = "row"
            self._table = TableReader(
                read_xlsx(lines.path, column_options, self.notes), column_options, self.notes
            )
        elif self.format == "table":
            rows = DelimitedRows(lines, column_options, self.notes)
            if suffix in (".csv", ".tsv") or rows.looks_like_table():
                self._table = TableReader(rows, column_options, self.notes)
            else:
                self.format = "document"
        if self.format == "document":
            with lines.open() as text:
                self._pieces = split_document(text.read().strip(PADDING))
            self._text_key = column_options.get_key("text")

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        if self.format == "table":
            yield from self._table
        elif self.format == "parquet":
            yield from read_parquet(self.lines.path, self.notes)
        elif self.format == "document":
            line = 1
            for piece in self._pieces:
                yield line, {self._text_key: piece}
                line += piece.count("\n")
        elif self.format == "array":
            with self.lines.open() as text:
                values = _JsonValueReader(text, self.name, self.notes)
                yield from enumerate(map(_wrap_bare_chat, values), 1)
        else:
            for number, line_text in self.lines:
                try:
                    yield number, _wrap_bare_chat(json.loads(line_text))
                except (ValueError, RecursionError) as error:
                    yield number, error


def _detect_format(lines: TextLines) -> str:
    """Choose a file's format by its suffix and first characters. A "table" may yet be prose."""
    suffix = lines.path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise UsageError(
            f"{lines.path} has an unsupported file type. Save it as CSV, xlsx, Parquet, JSON "
            "Lines or plain text"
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


def _wrap_bare_chat(value: Any) -> Any:
    """Turn a bare list of messages into a record. Return any other value unchanged."""
    return {"conversation": value} if is_chat(value) else value


class _JsonValueReader:
    """Streams the items of JSON arrays, or consecutive JSON values, one chunk at a time."""

    def __init__(self, stream: TextIO, name: str, notes: ConversionNotes) -> None:
        self._notes = notes
        self._stream = stream
        self._name = name
        self._decoder = json.JSONDecoder()
        self._text = ""
        self._position = 0
        self._lines_before = 0

    def __iter__(self) -> Iterator[Any]:
        is_in_array = False
        while character := self._peek_character():
            bracket = "]" if is_in_array else "["
            if character == bracket:
                is_in_array = not is_in_array
                self._position += 1
            elif is_in_array:
                yield self._read_value()
            else:
                yield from _extract_records(self._read_value(), self._notes)
        if is_in_array:
            raise UsageError(f"{self._name} is truncated: its JSON array is not closed")

    def _peek_character(self) -> str:
        """Skip whitespace and commas, and return the next character, or "" at the end."""
        while True:
            between = _BETWEEN_VALUES.match(self._text, self._position)
            if between:
                self._position = between.end()
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _read_value(self) -> Any:
        while True:
            try:
                value, self._position = self._decoder.raw_decode(self._text, self._position)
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
        """Extend the buffer, and return whether the stream had more text.

        The unparsed part at least doubles, so that a long value is not parsed many times.
        """
        more = self._stream.read(max(_CHUNK_SIZE, len(self._text) - self._position))
        self._lines_before += self._text.count("\n", 0, self._position)
        self._text = self._text[self._position :] + more
        self._position = 0
        return bool(more)


def _extract_records(value: Any, notes: ConversionNotes) -> list[Any]:
    """Return the records in a top-level JSON value.

    It may wrap a list under a key such as `data`, be a table that pandas saved by column, or be
    one record.
    """
    if not isinstance(value, dict):
        return [value]
    lists = [item for item in value.values() if isinstance(item, list)]
    if len(lists) == 1 and any(value.get(key) is lists[0] for key in _WRAPPER_KEYS):
        other_keys = [key for key in value if value[key] is not lists[0]]
        if other_keys:
            description = f"only the list of rows is copied, not {format_names(other_keys)}"
            notes.add("unread_part", description=description)
        return lists[0]
    columns = list(value.values())
    if len(columns) > 1 and all(isinstance(column, dict) and "0" in column for column in columns):
        row_ids = dict.fromkeys(row_id for column in columns for row_id in column)
        return [{name: value[name].get(row_id) for name in value} for row_id in row_ids]
    return [value]
