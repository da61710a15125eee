"""Split plain text and Markdown into rows that fit the length limit.

The pieces of a text, joined, are always the whole text.
"""

import math
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

_FENCE = re.compile(r" {0,3}(`{3,}(?!.*`)|~{3,})")
_HEADING = re.compile(r"#{1,6} ")
_LINE_END = re.compile(r"\n\s*\n|\n")
_SENTENCE_END = re.compile(r"[.!?][\"')\u201d]?\s+|[\u3002\uff01\uff1f]")
_MAX_SPECIAL_TOKENS = 8


class TextSplitter:
    """Splits at the largest boundary that fits: paragraph, line, sentence, word or character."""

    def __init__(self, tokenizer: Any, limit: int) -> None:
        self._tokenizer = tokenizer
        self._limit = limit

    def split(self, text: str) -> list[str]:
        """Split a text only if it is too long, into rows that are as long as possible."""
        if self._fits(text):
            return [text]
        return self._pack(_split_paragraphs(text), math.inf)

    def split_document(self, text: str, target_rows: int) -> list[str]:
        """Split a file's text into rows. A short one gets shorter rows, aiming at `target_rows`."""
        blocks = _split_paragraphs(text)
        if len(blocks) < target_rows / 3:
            blocks = _split_after(_LINE_END, text)
        return self._pack(blocks, len(text) / target_rows)

    def _pack(self, blocks: list[str], max_characters: float) -> list[str]:
        """Pack consecutive blocks into rows within the token limit and `max_characters`."""
        overhead = self._count_tokens("")
        rows: list[str] = []
        pieces: list[str] = []
        tokens = overhead
        characters = 0
        for block in blocks:
            for piece, length in self._split_to_fit(block):
                tokens += length - overhead
                characters += len(piece)
                if pieces and (tokens > self._limit or characters > max_characters):
                    rows += self._join(pieces)
                    pieces = []
                    tokens = length
                    characters = len(piece)
                pieces.append(piece)
        if pieces:
            rows += self._join(pieces)
        return rows

    def _join(self, pieces: list[str]) -> list[str]:
        """Join pieces into one row, or more if they take more tokens together than apart."""
        text = "".join(pieces)
        if len(pieces) == 1 or self._fits(text):
            return [text]
        middle = len(pieces) // 2
        return self._join(pieces[:middle]) + self._join(pieces[middle:])

    def _split_to_fit(self, text: str) -> Iterator[tuple[str, int]]:
        """Yield pieces of a text that each fit the limit, with their lengths in tokens."""
        length = self._count_tokens(text)
        if length <= self._limit or len(text) == 1:
            yield text, length
            return
        parts = _split_after(_LINE_END, text)
        if len(parts) == 1:
            parts = _split_after(_SENTENCE_END, text)
        if len(parts) == 1:
            parts = _split_evenly(text, math.ceil(1.1 * length / self._limit))
        for part in parts:
            yield from self._split_to_fit(part)

    def _fits(self, text: str) -> bool:
        # A token has at least one byte, so short texts need no tokenizing.
        size = len(text.encode(errors="replace"))
        return size + _MAX_SPECIAL_TOKENS <= self._limit or self._count_tokens(text) <= self._limit

    def _count_tokens(self, text: str) -> int:
        """Count the tokens of a row, with the end token that mlx-lm appends."""
        return len(self._tokenizer.encode(text)) + 1


def _split_paragraphs(text: str) -> list[str]:
    """Split at blank lines. Fenced code stays whole, and a heading stays with what follows."""
    paragraphs = []
    lines: list[str] = []
    fence = ""
    has_body = False
    for line in text.splitlines(keepends=True):
        if has_body and not fence and line.strip() and not lines[-1].strip():
            paragraphs.append("".join(lines))
            lines = []
            has_body = False
        lines.append(line)
        if line.strip() and not _HEADING.match(line):
            has_body = True
        marker = _FENCE.match(line)
        if marker and not fence:
            fence = marker[1]
        elif marker and marker[1].startswith(fence):
            fence = ""
    if lines:
        paragraphs.append("".join(lines))
    return paragraphs


def _split_after(boundary: re.Pattern[str], text: str) -> list[str]:
    """Split after each match that has more than whitespace on both sides."""
    first = len(text) - len(text.lstrip())
    last = len(text.rstrip())
    ends = [match.end() for match in boundary.finditer(text, first) if match.end() < last]
    return [text[start:end] for start, end in pairwise([0, *ends, len(text)])]


def _split_evenly(text: str, count: int) -> list[str]:
    """Split into about `count` parts, after a space where there is one nearby."""
    size = max(len(text) // count, 1)
    parts = []
    start = 0
    while len(text) - start > size:
        space = text.rfind(" ", start + size // 2, start + size)
        end = space + 1 if space >= 0 else start + size
        parts.append(text[start:end])
        start = end
    return [*parts, text[start:]]
