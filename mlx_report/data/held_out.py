"""Held-out examples, chosen by their content.

The choice does not depend on seeds, batches, ranks or the order of rows, and a smaller one lies
within a larger. That is what lets two models be compared example by example.
"""

import functools
import math
from array import array
from dataclasses import dataclass, replace
from typing import Any

import crc32c

from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.rows import Row, get_message_text
from mlx_report.integrations.mlx_lm.data import RowFormat, SplitSource, make_row_error
from mlx_report.integrations.mlx_lm.losses import EncodedRow, RowStats
from mlx_report.runs.results import AnswerLoss, ExampleLoss
from mlx_report.utils.messages import UsageError


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One held-out row.

    Attributes:
        id: A hash of its content.
        place: Its file and line, in words.
        record: As the file has it.
        leaked: It was trained on.
        chat: The id of a longer row that begins with this one. The two are not independent.
    """

    id: str
    line: int
    place: str
    record: Any
    row: Row
    leaked: bool = False
    chat: str | None = None

    @property
    def chat_id(self) -> str:
        return self.chat or self.id

    @functools.cached_property
    def prompt_hash(self) -> int | str:
        """A hash of what the model is given."""
        return self.row.identity().prompt

    @property
    def has_prompt_and_answer(self) -> bool:
        return self.row.has_prompt_and_answer

    @property
    def prompt(self) -> str:
        """The turn that is to be answered."""
        return get_message_text(self.row.prompt_turns[-1])

    @property
    def expected(self) -> str:
        return self.row.answer


@dataclass(frozen=True, kw_only=True)
class TokenizedSample(Sample):
    """A sample as a language model sees it. A row with no prompt is all answer.

    Attributes:
        whole: Its tokens, of which the first `masked` are not learned, and `limit` are kept.
        answer_range: Where among them the answer is.
    """

    all_tokens: list[int]
    num_masked: int
    answer_range: tuple[int, int]
    limit: int
    rejected: "TokenizedSample | None" = None  # with the rejected answer of a pair

    @property
    def tokens(self) -> list[int]:
        return self.all_tokens[: self.limit]

    @property
    def encoded(self) -> EncodedRow:
        tokens = self.tokens
        return EncodedRow(
            tokens, self.num_masked, *(min(at, len(tokens)) for at in self.answer_range)
        )

    @property
    def has_full_answer(self) -> bool:
        """Whether all of its answer is within the limit."""
        return self.answer_range[1] <= self.limit

    @property
    def prompt_tokens(self) -> list[int]:
        """As in training."""
        return self.all_tokens[: self.answer_range[0]]

    @property
    def answer_tokens(self) -> list[int]:
        return self.all_tokens[slice(*self.answer_range)]

    def with_row(self, row: Row, template: ChatTemplate) -> "TokenizedSample | None":
        """Another row in its place, with only the answer learned. None if the template refuses."""
        try:
            tokens = template.tokens(row)
            start, end = template.answer_range(row, tokens)
        except Exception:  # A chat template can raise anything.
            return None
        asked = replace(
            self, row=row, all_tokens=tokens[:end], num_masked=start, answer_range=(start, end)
        )
        return asked.with_its_rival(template)

    def with_its_rival(self, template: ChatTemplate | None) -> "TokenizedSample":
        rival = self.row.rival
        return replace(
            self, rejected=self.with_row(rival, template) if rival and template else None
        )

    def to_loss(self, row_stats: RowStats) -> ExampleLoss:
        learned, of_the_answer = row_stats
        is_masked = self.num_masked > 0
        size = _size(
            self.row,
            is_masked,
            learned.tokens / max(len(self.all_tokens) - max(self.num_masked, 1), 1),
        )
        answer = None
        if of_the_answer.tokens:
            scored = self.answer_tokens[: of_the_answer.tokens]
            own_size = _size(self.row, True, len(scored) / len(self.answer_tokens))
            answer = AnswerLoss(
                _checksum(scored), *of_the_answer, own_size, self.has_full_answer, self.row.kind()
            )
        tokenization = _checksum([self.num_masked, *self.tokens])
        return ExampleLoss(
            self.id, tokenization, self.line, *learned, size, self.leaked, answer, chat=self.chat
        )


class HeldOutSplit:
    """A split that is held out.

    Attributes:
        leaked: The indices of the rows that were trained on.
        unreadable: The errors of rows that were passed over.
    """

    def __init__(self, source: SplitSource, limit: int, template: ChatTemplate | None) -> None:
        self._template = template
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
                ids[index] = Row.from_source(self.source, index).content_id()
            except (KeyError, TypeError) as error:
                self.unreadable.append(make_row_error(self.source, index, error))
        return ids

    @functools.cached_property
    def _chats(self) -> dict[str, str]:
        """For each row that a longer one begins with, the id of the longest."""
        rows = ((Row.from_source(self.source, index), row_id) for index, row_id in self.ids.items())
        long_rows = [(row, row_id) for row, row_id in rows if len(row.turns) > 3]
        chats: dict[str, str] = {}
        for row, row_id in sorted(long_rows, key=lambda item: (-len(item[0].turns), item[1])):
            if row_id not in chats:
                for beginning in row.split_at_answers()[:-1]:
                    chats.setdefault(beginning.content_id(), row_id)
        return chats

    def choose_samples(self, count: int, *, include_leaked: bool = True) -> list[TokenizedSample]:
        """So many examples, shortest first. A count of -1 takes all."""
        chosen: list[TokenizedSample] = []
        for index in sorted(self.ids, key=self.ids.__getitem__):
            if len(chosen) == count:
                break
            if include_leaked or index not in self.leaked:
                try:
                    chosen.append(self.get_sample(index))
                except UsageError as error:
                    self.unreadable.append(error)
        return sorted(chosen, key=lambda example: len(example.tokens))

    def get_sample(self, index: int) -> TokenizedSample:
        """Raises UsageError if the row cannot be tokenized."""
        try:
            row, record = Row.from_source(self.source, index), self._rows[index]
            tokens, masked = self._format.tokenize(record)
            answer_range = max(masked, 1), len(tokens)
            if row.has_prompt_and_answer and self._template is not None:
                answer_range = self._template.answer_range(row, tokens)
            row_id = row.content_id()
            return TokenizedSample(
                id=row_id,
                line=self.source.row_number(index),
                place=self.source.describe_row(index),
                record=record,
                row=row,
                leaked=index in self.leaked,
                chat=self._chats.get(row_id),
                all_tokens=tokens,
                num_masked=masked,
                answer_range=answer_range,
                limit=self._limit,
            ).with_its_rival(self._template)
        except Exception as error:  # A chat template can raise anything.
            raise make_row_error(self.source, index, error) from error


def _checksum(tokens: list[int]) -> int:
    return crc32c.crc32c(array("q", tokens))


def _size(row: Row, of_the_answer: bool, share: float) -> int:
    """The bytes of a share of its text, without the template's, which differs between models."""
    texts = [get_message_text(each) for each in (row.turns[-1:] if of_the_answer else row.turns)]
    if row.text is not None and not of_the_answer:
        texts = [row.text]
    return math.ceil(share * sum(len(text.encode(errors="replace")) for text in texts))
