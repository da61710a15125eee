"""Text files in UTF-8, UTF-16 or UTF-32, with or without a byte order mark.

Any other encoding is refused unless the user names it, since a wrong guess reads as sound text.
"""

import contextlib
import json
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from mlx_report.utils.messages import UsageError

PADDING = "\ufeff\x1a\0"  # a byte order mark, and what old programs leave at the end of a file


class TextDecodeError(UsageError):
    """A file has bytes that are no text in its encoding."""


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Raises UnicodeDecodeError if the bytes are not Unicode text."""
    return data.decode(json.detect_encoding(data), errors)


def find_error_line(error: UnicodeDecodeError) -> int:
    """The line of the first bad byte, where a whole file was decoded at once."""
    before = error.object[: error.start].decode(error.encoding, "replace")
    return len(re.split(r"\r\n|\r|\n", before))


class TextLines:
    """The lines of a file that hold something, with their numbers from 1. Any line ends will do.

    Iterating raises `TextDecodeError`, with the line and the way on.

    Attributes:
        blank: The numbers of the other lines, once the file has been read.
    """

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, self._named_encoding = path, encoding
        self.blank_lines: list[int] = []

    @property
    def encoding(self) -> str:
        with self.path.open("rb") as file:
            return self._named_encoding or json.detect_encoding(file.read(4))

    def __iter__(self) -> Iterator[tuple[int, str]]:
        self.blank_lines = []
        with self.open() as text:
            for number, line in enumerate(text, 1):
                # Files that were joined have a byte order mark wherever one began.
                if line := line.strip().strip(PADDING).strip():
                    yield number, line
                else:
                    self.blank_lines.append(number)

    @contextlib.contextmanager
    def open(self, newline: str | None = None) -> Iterator[TextIO]:
        """Open the whole text as a stream. `newline` is as for `open`."""
        try:
            with self.path.open(encoding=self.encoding, newline=newline) as text:
                yield text
        except UnicodeError as error:
            raise TextDecodeError(f"{self._place_of_bad_bytes()}: {self._advice()}") from error

    def can_be_decoded(self) -> bool:
        try:
            deque(self, maxlen=0)
        except TextDecodeError:
            return False
        return True

    def _place_of_bad_bytes(self) -> str:
        """A stream decodes ahead of the line that it is at, so its error cannot tell."""
        try:
            self.path.read_bytes().decode(self.encoding)
        except UnicodeDecodeError as error:
            error.encoding = self.encoding.removesuffix("-sig")  # Code pages say "charmap".
            return f"{self.path}, line {find_error_line(error)}"
        return str(self.path)

    def _advice(self) -> str:
        if self._named_encoding:
            return f"this is not {self._named_encoding} text. Name another --encoding"
        return (
            "this is not Unicode text. Save the file as UTF-8. For data, "
            "`mlx_report check --encoding NAME --write DIR` does that, given a name such as "
            "cp1252, mac_roman, cp1251, shift_jis or gbk"
        )
