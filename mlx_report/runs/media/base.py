"""What images, videos and sounds have in common.

What all values that are not numbers have in common.
"""

import html
from typing import Any, ClassVar, Protocol, Self


class MediaFiles(Protocol):
    """Where a value puts what is too large for a journal line."""

    def add(self, data: bytes, suffix: str) -> str:
        """Keep a file, and return its name."""

    def read(self, name: str) -> bytes:
        """The contents of a file that `add` has named."""


class Media:
    """A value that is not a number. Each kind says how a journal holds it."""

    kind: ClassVar[str]

    def to_journal(self, files: MediaFiles) -> dict[str, Any]:
        """The value's fields, as plain JSON values."""
        raise NotImplementedError

    @classmethod
    def from_journal(cls, fields: dict[str, Any], files: MediaFiles) -> Self:
        """The inverse of `to_journal`. Bad fields raise KeyError, TypeError or ValueError."""
        raise NotImplementedError

    def _repr_html_(self) -> str:
        """For a notebook. It has no script, and any text in it is escaped."""
        raise NotImplementedError


def captioned(markup: str, caption: str | None) -> str:
    return markup if caption is None else f"{markup}<div>{html.escape(caption)}</div>"
