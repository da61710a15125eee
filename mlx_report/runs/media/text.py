"""Plain text."""

import html
from typing import Any, Self

from mlx_report.runs.media.base import Media, MediaFiles
from mlx_report.utils.formatting import escape_surrogates
from mlx_report.utils.limits import MAX_TEXT_LENGTH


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
