"""Read text files in UTF-8, UTF-16 or UTF-32, with or without a byte order mark.

Any other encoding is rejected unless the user names it, because a wrong guess would go unnoticed.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from mlx_report.utils.messages import UsageError

PADDING = "\ufeff\x1a\0"  # a byte order mark, and what old programs leave at the end of a file


class TextDecodeError(UsageError):
    """A file has bytes that are not valid in its encoding."""


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decode bytes as UTF-8, UTF-16 or UTF-32, according to how they start.

    Raises:
        UnicodeDecodeError: The bytes are not Unicode text.
    """
    return data.decode(json.detect_encoding(data), errors)


def find_error_line(error: UnicodeDecodeError) -> int:
    """Return the line number of the first bad byte, for an error from decoding a whole file."""
    valid_text = error.object[: error.start].decode(error.encoding, "replace")
    return len(re.split(r"\r\n|\r|\n", valid_text))


class TextLines:
    """An iterable over a file's non-blank lines, as pairs of line number (from 1) and text.

    It accepts any line endings. For bad bytes, iterating raises a `TextDecodeError` that names the
    line and the remedy.

    Attributes:
        blank_lines: The numbers of the blank lines, once the file has been read.
    """

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        self._explicit_encoding = encoding
        self.blank_lines: list[int] = []

    @property
    def encoding(self) -> str:
        """The encoding that the user named, or else the one that the first bytes indicate."""
        with self.path.open("rb") as file:
            return self._explicit_encoding or json.detect_encoding(file.read(4))

    def __iter__(self) -> Iterator[tuple[int, str]]:
        self.blank_lines = []
        with self.open() as stream:
            for number, raw_line in enumerate(stream, 1):
                # Concatenated files have a byte order mark wherever one of them began.
                line = raw_line.strip().strip(PADDING).strip()
                if line:
                    yield number, line
                else:
                    self.blank_lines.append(number)

    @contextlib.contextmanager
    def open(self, newline: str | None = None) -> Iterator[TextIO]:
        """Open the whole text as a stream. `newline` is as for the built-in `open`."""
        try:
            with self.path.open(encoding=self.encoding, newline=newline) as stream:
                yield stream
        except UnicodeError as error:
            message = f"{self._locate_bad_bytes()}: {self._describe_remedy()}"
            raise TextDecodeError(message) from error

    def can_be_decoded(self) -> bool:
        """Read the whole file, and return whether it is valid in its encoding."""
        try:
            for _ in self:
                pass
        except TextDecodeError:
            return False
        return True

    def _locate_bad_bytes(self) -> str:
        """Return the path and the line of the first bad byte.

        It decodes the file again. A stream decodes ahead, so its error does not show the line.
        """
        try:
            self.path.read_bytes().decode(self.encoding)
        except UnicodeDecodeError as error:
            error.encoding = self.encoding.removesuffix("-sig")  # Code pages report "charmap".
            return f"{self.path}, line {find_error_line(error)}"
        return str(self.path)

    def _describe_remedy(self) -> str:
        if self._explicit_encoding:
            return f"this is not {self._explicit_encoding} text. Try another --encoding"
        return (
            "this is not Unicode text. Save the file as UTF-8. To convert data, run `mlx_report "
            "check --encoding NAME --write DIR` with a name such as cp1252, mac_roman, cp1251, "
            "shift_jis or gbk"
        )
