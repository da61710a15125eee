"""What images, videos and sounds have in common.

Plain text.

What images, videos and sounds have in common.

What all values that are not numbers have in common.
"""

import html
from typing import Any, ClassVar, Protocol, Self

from mlx_report.utils.formatting import escape_surrogates
from mlx_report.utils.limits import MAX_TEXT_LENGTH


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


def add_caption(markup: str, caption: str | None) -> str:
    return markup if caption is None else f"{markup}<div>{html.escape(caption)}</div>"


class Text(Media):
    """Plain text, such as a generated sample."""

    kind = "text"

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"Text takes a str, not {type(text).__name__}")
        if len(text) > MAX_TEXT_LENGTH:
            raise ValueError(
                f"{len(text):,} characters are more than the limit of {MAX_TEXT_LENGTH:,}"
            )
        self.text = escape_surrogates(text)

    def to_journal(self, files: MediaFiles) -> dict[str, Any]:
        return {"text": self.text}

    @classmethod
    def from_journal(cls, fields: dict[str, Any], files: MediaFiles) -> Self:
        return cls(fields["text"])

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(self.text)}</pre>'


class EncodedMedia(Media):
    """A file with a caption. The journal names the file, and `data` holds its bytes."""

    suffix: ClassVar[str]
    data: bytes
    caption: str | None

    def _keep(self, data: bytes, caption: str | None) -> None:
        self.data = data
        self.caption = None if caption is None else Text(caption).text

    def to_journal(self, files: MediaFiles) -> dict[str, Any]:
        return {"file": files.add(self.data, self.suffix), "caption": self.caption}

    @classmethod
    def from_journal(cls, fields: dict[str, Any], files: MediaFiles) -> Self:
        media = cls.__new__(cls)
        media._keep(files.read(fields["file"]), fields["caption"])
        return media
