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
from .rows import content_id, has_answer, messages, text_of


@dataclass(frozen=True)
class Example:
    """One row as the model sees it.

    Attributes:
        place: Its file and line, in words.
        row: As the file has it.
        fields: The same under mlx-lm's default keys.
        tokens: Up to the length limit. The first `masked` are the prompt's.
    """

    id: str
    line: int
    place: str
    row: Any
    fields: dict[str, Any]
    tokens: list[int]
    masked: int
    size: int  # the bytes of the text that it teaches
    leaked: bool  # It was trained on.

    @property
    def is_question(self) -> bool:
        """Whether it has a prompt and an answer to expect."""
        return "text" not in self.fields and has_answer(self.fields) and bool(self._asked)

    @property
    def _asked(self) -> list[Any]:
        return messages(self.fields)[:-1]

    @property
    def prompt(self) -> str:
        """The turn that is to be answered."""
        return text_of(self._asked[-1])

    @property
    def expected(self) -> str:
        return text_of(messages(self.fields)[-1])

    def prompt_tokens(self, tokenizer: Any) -> list[int]:
        return prompt_tokens(tokenizer, self._asked, self.fields.get("tools"))

    def scored(self, tally: Tally) -> ExampleLoss:
        tokenization = crc32c.crc32c(array("q", [self.masked, *self.tokens]))
        return ExampleLoss(self.id, tokenization, self.line, *tally, self.size, self.leaked)


class HeldOut:
    """A split that is held out.

    Attributes:
        leaked: The numbers of the rows that were trained on.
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
                ids[index] = content_id(self._format.standard(self._rows[index]))
            except (KeyError, TypeError) as error:
                self.unreadable.append(row_error(self.source, index, error))
        return ids

    def choose(self, count: int, *, with_leaked: bool = True) -> list[Example]:
        """So many examples, shortest first. A count of -1 takes all."""
        chosen: list[Example] = []
        for index in sorted(self.ids, key=self.ids.__getitem__):
            if len(chosen) == count:
                break
            if with_leaked or self.source.number(index) not in self.leaked:
                try:
                    chosen.append(self.example(index))
                except UsageError as error:
                    self.unreadable.append(error)
        return sorted(chosen, key=lambda example: len(example.tokens))

    def example(self, index: int) -> Example:
        """Raises UsageError if the row cannot be tokenized."""
        try:
            fields = self._format.standard(row := self._rows[index])
            tokens, masked = self._format.tokens(row)
            kept = tokens[: self._limit]
            # What is cut off is taken to have as many bytes per token as the rest.
            share = max(len(kept) - masked, 0) / max(len(tokens) - masked, 1)
            size = math.ceil(share * _size(fields, is_masked=masked > 0))
            line = self.source.number(index)
            place, is_leaked = self.source.place(index), line in self.leaked
            return Example(
                content_id(fields), line, place, row, fields, kept, masked, size, is_leaked
            )
        except Exception as error:  # A chat template can raise anything.
            raise row_error(self.source, index, error) from error


def _size(fields: dict[str, Any], *, is_masked: bool) -> int:
    """Without the chat template's own text, which differs between models."""
    if "text" in fields:
        return len(fields["text"].encode(errors="replace"))
    taught = messages(fields)[-1:] if is_masked else messages(fields)
    return sum(len(text_of(each).encode(errors="replace")) for each in taught)
