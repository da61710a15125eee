"""Held-out examples, chosen by their content.

The choice does not depend on seeds, batches, ranks or the order of rows, and a smaller one lies
within a larger. That is what lets two models be compared example by example.
"""

import functools
import math
from array import array
from dataclasses import dataclass
from typing import Any

import crc32c

from ..core.messages import UsageError
from ..store.results import ExampleLoss
from ..trainers.mlx_lm.data import RowFormat, Source, prompt_tokens, row_error
from ..trainers.mlx_lm.scoring import Tally
from .rows import Row, text_of


@dataclass(frozen=True)
class Example:
    """One row as the model sees it.

    Attributes:
        place: Its file and line, in words.
        record: As the file has it.
        tokens: Up to the length limit. The first `masked` are the prompt's.
    """

    id: str
    line: int
    place: str
    record: Any
    row: Row
    tokens: list[int]
    masked: int
    size: int  # the bytes of the text that it teaches
    leaked: bool  # It was trained on.

    @property
    def is_question(self) -> bool:
        return self.row.is_question

    @property
    def prompt(self) -> str:
        """The turn that is to be answered."""
        return text_of(self.row.asked[-1])

    @property
    def expected(self) -> str:
        return text_of(self.row.turns[-1])

    def prompt_tokens(self, tokenizer: Any) -> list[int]:
        if self.row.text is not None:
            return list(tokenizer.encode(self.prompt.rstrip(" ")))
        return prompt_tokens(tokenizer, self.row.asked, self.row.tools)

    def scored(self, tally: Tally) -> ExampleLoss:
        tokenization = crc32c.crc32c(array("q", [self.masked, *self.tokens]))
        return ExampleLoss(self.id, tokenization, self.line, *tally, self.size, self.leaked)


class HeldOut:
    """A split that is held out.

    Attributes:
        leaked: The indices of the rows that were trained on.
        unreadable: The errors of rows that were passed over.
    """

    def __init__(self, source: Source, limit: int) -> None:
        self.source, self.leaked, self.unreadable = source, set[int](), list[UsageError]()
        self._rows, self._format, self._limit = source.rows, RowFormat(source.rows), limit

    def __len__(self) -> int:
        return len(self._rows)

    @functools.cached_property
    def ids(self) -> dict[int, str]:
        """By index, of the rows that can be read."""
        ids = {}
        for index in range(len(self._rows)):
            try:
                ids[index] = Row.at(self.source, index).content_id()
            except (KeyError, TypeError) as error:
                self.unreadable.append(row_error(self.source, index, error))
        return ids

    def choose(self, count: int, *, with_leaked: bool = True) -> list[Example]:
        """So many examples, shortest first. A count of -1 takes all."""
        chosen: list[Example] = []
        for index in sorted(self.ids, key=self.ids.__getitem__):
            if len(chosen) == count:
                break
            if with_leaked or index not in self.leaked:
                try:
                    chosen.append(self.example(index))
                except UsageError as error:
                    self.unreadable.append(error)
        return sorted(chosen, key=lambda example: len(example.tokens))

    def example(self, index: int) -> Example:
        """Raises UsageError if the row cannot be tokenized."""
        try:
            row, record = Row.at(self.source, index), self._rows[index]
            tokens, masked = self._format.tokens(record)
            kept = tokens[: self._limit]
            # What is cut off is taken to have as many bytes per token as the rest.
            share = max(len(kept) - masked, 0) / max(len(tokens) - masked, 1)
            size = math.ceil(share * _size(row, is_masked=masked > 0))
            line = self.source.number(index)
            place, is_leaked = self.source.place(index), index in self.leaked
            return Example(
                row.content_id(), line, place, record, row, kept, masked, size, is_leaked
            )
        except Exception as error:  # A chat template can raise anything.
            raise row_error(self.source, index, error) from error


def _size(row: Row, *, is_masked: bool) -> int:
    """Without the chat template's own text, which differs between models."""
    if row.text is not None:
        return len(row.text.encode(errors="replace"))
    taught = row.turns[-1:] if is_masked else row.turns
    return sum(len(text_of(each).encode(errors="replace")) for each in taught)
