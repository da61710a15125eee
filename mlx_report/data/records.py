"""The records of a data file, as people have it: JSON Lines, a JSON array, or a table."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ..core.messages import UsageError
from ..core.text_files import PADDING, TextLines
from .chats import is_a_chat
from .columns import Named
from .tables import Table

_NOT_TEXT = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".arrow", ".zip", ".gz")
_ARRAY = re.compile(r"\[\s*\{|\{.*\},\s*\n")  # with its brackets, or without
_MESSAGES = re.compile(r'\[\s*\{[^\n]*"(?:role|from)"[^\n]*\]\s*\n\[')  # a chat on each line
_BETWEEN_VALUES = re.compile(rf"[\s,{PADDING}]*")
_CHUNK = 2**20


class DataFile:
    """Iterating gives each record's number and value, or the error that reading it raised.

    Attributes:
        form: `lines`, `array` or `table`.
        table: For that form.

    Raises:
        UsageError: It is not text, or is damaged in a way that hides where its records end.
    """

    def __init__(self, lines: TextLines, named: Named) -> None:
        self.lines, self.name = lines, str(lines.path)
        if lines.path.suffix.lower() in _NOT_TEXT:
            raise UsageError(f"{self.name} is not a text file. Save it as CSV or JSON Lines")
        with lines.opened() as text:
            self.form = _form_of(lines.path, text.read(4096).lstrip(f"{PADDING} \t\n"))
        self.table = Table(lines, named) if self.form == "table" else None

    @property
    def unit(self) -> str:
        return "row" if self.form == "array" else "line"

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        if self.table is not None:
            yield from self.table
        elif self.form == "array":
            with self.lines.opened() as text:
                yield from enumerate(map(_as_a_record, _Values(text, self.name)), 1)
        else:
            for number, line in self.lines:
                try:
                    yield number, _as_a_record(json.loads(line))
                except (ValueError, RecursionError) as error:
                    yield number, error


def _form_of(path: Path, start: str) -> str:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return "table"
    if _MESSAGES.match(start):
        return "lines"
    if suffix == ".json" or _ARRAY.match(start):
        return "array"
    return "lines" if suffix in (".jsonl", ".ndjson") or start.startswith("{") else "table"


def _as_a_record(value: Any) -> Any:
    return {"conversation": value} if is_a_chat(value) else value


class _Values:
    """The items of JSON arrays, or values that follow one another, a piece of text at a time."""

    def __init__(self, stream: TextIO, name: str) -> None:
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
                yield from _unwrapped(self._next_value())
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


def _unwrapped(value: Any) -> list[Any]:
    """An array is often the one list in an object, under a name such as `data`."""
    if not isinstance(value, dict):
        return [value]
    lists = [each for each in value.values() if isinstance(each, list)]
    names = ("data", "rows", "examples", "items", "records", "train")
    if len(lists) == 1 and any(value.get(name) is lists[0] for name in names):
        return lists[0]
    columns = list(value.values())
    if columns[1:] and all(isinstance(each, dict) and "0" in each for each in columns):  # pandas'
        return [{name: value[name].get(row) for name in value} for row in columns[0]]
    return [value]
