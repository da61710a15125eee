"""The base classes of all media, and `Text`, which also validates the others' captions."""

import html
from typing import Any, ClassVar, Protocol, Self

from mlx_report.utils.formatting import escape_surrogates
from mlx_report.utils.limits import MAX_TEXT_LENGTH


class MediaFiles(Protocol):
    """Storage for the parts of a value that are too large for a journal line."""

    def add(self, data: bytes, suffix: str) -> str:
        """Store a file, and return its name."""

    def read(self, name: str) -> bytes:
        """Return the contents of a file, by the name that `add` gave it."""


class Media:
    """A logged value that is not a number. Each subclass defines how a journal stores it."""

    kind: ClassVar[str]

    def to_journal(self, files: MediaFiles) -> dict[str, Any]:
        """Return the value's fields as plain JSON values, and add its large parts to `files`."""
        raise NotImplementedError

    @classmethod
    def from_journal(cls, fields: dict[str, Any], files: MediaFiles) -> Self:
        """Rebuild a value from the result of `to_journal`.

        Raises:
            KeyError, TypeError, ValueError: The fields are damaged.
        """
        raise NotImplementedError

    def _repr_html_(self) -> str:
        """Return HTML for a notebook. It has no script, and any text in it is escaped."""
        raise NotImplementedError


class Text(Media):
    """Plain text, such as a generated sample."""

    kind = "text"

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"Text takes a str, not {type(text).__name__}")
        if len(text) > MAX_TEXT_LENGTH:
            raise ValueError(f"{len(text):,} characters exceed the limit of {MAX_TEXT_LENGTH:,}")
        self.text = escape_surrogates(text)

    def to_journal(self, files: MediaFiles) -> dict[str, Any]:
        return {"text": self.text}

    @classmethod
    def from_journal(cls, fields: dict[str, Any], files: MediaFiles) -> Self:
        return cls(fields["text"])

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(self.text)}</pre>'


class EncodedMedia(Media):
    """An image, video or audio file with a caption. `data` holds the file's bytes."""

    suffix: ClassVar[str]
    data: bytes
    caption: str | None

    def _set_contents(self, data: bytes, caption: str | None) -> None:
        self.data = data
        self.caption = None if caption is None else Text(caption).text

    def to_journal(self, files: MediaFiles) -> dict[str, Any]:
        return {"file": files.add(self.data, self.suffix), "caption": self.caption}

    @classmethod
    def from_journal(cls, fields: dict[str, Any], files: MediaFiles) -> Self:
        media = cls.__new__(cls)
        media._set_contents(files.read(fields["file"]), fields["caption"])
        return media


def add_caption(markup: str, caption: str | None) -> str:
    """Append an escaped caption to HTML, unless the caption is None."""
    return markup if caption is None else f"{markup}<div>{html.escape(caption)}</div>"
