"""Choose and tokenize held-out samples.

Samples are chosen by their content. The choice does not depend on seeds, batches, ranks or the
order of rows, and a smaller choice is a subset of a larger one. So two models can be compared
sample by sample.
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
from mlx_report.integrations.mlx_lm.losses import EncodedRow, RowStats, TokenStats
from mlx_report.runs.results import AnswerLoss, ExampleLoss
from mlx_report.utils.messages import UsageError


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One held-out row.

    Attributes:
        id: A hash of its content.
        line: Its line or row number in the file.
        place: Its file and line, formatted for messages.
        record: The raw record from the file.
        leaked: Whether it was trained on.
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
        """An id that all the samples of one conversation share."""
        return self.chat or self.id

    @functools.cached_property
    def prompt_hash(self) -> int | str:
        """A hash of what the model is given."""
        return self.row.identity().prompt

    @property
    def has_prompt_and_answer(self) -> bool:
        """Whether the row has a prompt to generate from and an answer to compare with."""
        return self.row.has_prompt_and_answer

    @property
    def prompt(self) -> str:
        """The text of the last turn before the answer."""
        return get_message_text(self.row.prompt_turns[-1])

    @property
    def expected(self) -> str:
        """The reference answer."""
        return self.row.answer


@dataclass(frozen=True, kw_only=True)
class TokenizedSample(Sample):
    """A sample with its tokens. A row with no prompt counts as all answer.

    Attributes:
        all_tokens: The tokens before truncation.
        num_masked: How many tokens at the start are not learned.
        answer_range: The start and end of the answer in `all_tokens`.
        limit: The maximum sequence length.
        rejected: The same prompt with the rejected answer, for a preference pair.
    """

    all_tokens: list[int]
    num_masked: int
    answer_range: tuple[int, int]
    limit: int
    rejected: "TokenizedSample | None" = None

    @property
    def tokens(self) -> list[int]:
        """The tokens after truncation to the limit."""
        return self.all_tokens[: self.limit]

    @property
    def encoded(self) -> EncodedRow:
        """The truncated tokens, the mask and the answer's range, for computing the loss."""
        tokens = self.tokens
        start, end = self.answer_range
        return EncodedRow(
            tokens=tokens,
            masked=self.num_masked,
            answer_start=min(start, len(tokens)),
            answer_end=min(end, len(tokens)),
        )

    @property
    def tokenization(self) -> int:
        """A checksum of its tokens and its mask."""
        return _checksum([self.num_masked, *self.tokens])

    @property
    def has_full_answer(self) -> bool:
        """Whether all of its answer is within the limit."""
        return self.answer_range[1] <= self.limit

    @property
    def prompt_tokens(self) -> list[int]:
        """The tokens before the answer, exactly as in training."""
        return self.all_tokens[: self.answer_range[0]]

    @property
    def answer_tokens(self) -> list[int]:
        """The tokens of the answer, before truncation."""
        return self.all_tokens[slice(*self.answer_range)]

    def with_row(self, row: Row, template: ChatTemplate) -> "TokenizedSample | None":
        """Return a copy that holds another row, with its prompt masked.

        Returns None if the chat template rejects the row.
        """
        try:
            tokens = template.tokenize(row)
            start, end = template.answer_range(row, tokens)
        except Exception:  # A chat template can raise anything.
            return None
        sample = replace(
            self, row=row, all_tokens=tokens[:end], num_masked=start, answer_range=(start, end)
        )
        return sample.with_rejected(template)

    def with_rejected(self, template: ChatTemplate | None) -> "TokenizedSample":
        """Return a copy whose `rejected` is tokenized from the row, if it is a preference pair."""
        rejected_row = self.row.rejected_row
        if not (rejected_row and template):
            return replace(self, rejected=None)
        return replace(self, rejected=self.with_row(rejected_row, template))

    def to_loss(self, row_stats: RowStats) -> ExampleLoss:
        """Build the loss record that a run stores, from the sums over this sample's tokens."""
        learned = row_stats.learned
        num_learnable = max(len(self.all_tokens) - max(self.num_masked, 1), 1)
        size = _count_bytes(
            self.row, learned.tokens / num_learnable, answer_only=self.num_masked > 0
        )
        return ExampleLoss(
            id=self.id,
            tokenization=self.tokenization,
            line=self.line,
            nll=learned.nll,
            tokens=learned.tokens,
            correct=learned.correct,
            size=size,
            leaked=self.leaked,
            answer=self._to_answer_loss(row_stats.answer),
            chat=self.chat,
        )

    def _to_answer_loss(self, stats: TokenStats) -> AnswerLoss | None:
        if not stats.tokens:
            return None
        scored_tokens = self.answer_tokens[: stats.tokens]
        scored_share = len(scored_tokens) / len(self.answer_tokens)
        return AnswerLoss(
            tokenization=_checksum(scored_tokens),
            nll=stats.nll,
            tokens=stats.tokens,
            correct=stats.correct,
            size=_count_bytes(self.row, scored_share, answer_only=True),
            is_whole=self.has_full_answer,
            kind=self.row.kind(),
        )


class HeldOutSplit:
    """A validation or test split, from which samples are chosen.

    Args:
        limit: The maximum sequence length.

    Attributes:
        leaked: The indices of the rows that were trained on.
        unreadable: The errors of the rows that were skipped.
    """

    def __init__(self, source: SplitSource, limit: int, template: ChatTemplate | None) -> None:
        self.source = source
        self.leaked: set[int] = set()
        self.unreadable: list[UsageError] = []
        self._template = template
        self._rows = source.rows
        self._format = RowFormat(source.rows)
        self._limit = limit

    def __len__(self) -> int:
        return len(self._rows)

    @functools.cached_property
    def ids(self) -> dict[int, str]:
        """The content id of each readable row, by its index."""
        ids = {}
        for index in range(len(self._rows)):
            try:
                ids[index] = Row.from_source(self.source, index).content_id()
            except (KeyError, TypeError) as error:
                self.unreadable.append(make_row_error(self.source, index, error))
        return ids

    @functools.cached_property
    def _longest_chat_ids(self) -> dict[str, str]:
        """For each row that a longer one begins with, the id of the longest."""
        rows = ((Row.from_source(self.source, index), row_id) for index, row_id in self.ids.items())
        long_rows = [(row, row_id) for row, row_id in rows if len(row.turns) > 3]
        chats: dict[str, str] = {}
        for row, row_id in sorted(long_rows, key=lambda item: (-len(item[0].turns), item[1])):
            if row_id not in chats:
                for prefix in row.split_at_answers()[:-1]:
                    chats.setdefault(prefix.content_id(), row_id)
        return chats

    def choose_samples(self, count: int, *, include_leaked: bool = True) -> list[TokenizedSample]:
        """Return the `count` samples with the lowest ids, shortest first. -1 takes all."""
        chosen: list[TokenizedSample] = []
        for index in sorted(self.ids, key=self.ids.__getitem__):
            if len(chosen) == count:
                break
            if include_leaked or index not in self.leaked:
                try:
                    chosen.append(self.get_sample(index))
                except UsageError as error:
                    self.unreadable.append(error)
        return sorted(chosen, key=lambda sample: len(sample.tokens))

    def get_sample(self, index: int) -> TokenizedSample:
        """Tokenize the row at an index. Raises UsageError if that fails."""
        try:
            row = Row.from_source(self.source, index)
            record = self._rows[index]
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
                chat=self._longest_chat_ids.get(row_id),
                all_tokens=tokens,
                num_masked=masked,
                answer_range=answer_range,
                limit=self._limit,
            ).with_rejected(self._template)
        except Exception as error:  # A chat template can raise anything.
            raise make_row_error(self.source, index, error) from error


def _checksum(tokens: list[int]) -> int:
    return crc32c.crc32c(array("q", tokens))


def _count_bytes(row: Row, share: float, *, answer_only: bool) -> int:
    """Return a share of a row's size in bytes, without the template's text, which varies."""
    if answer_only:
        texts = [get_message_text(row.turns[-1])]
    elif row.text is not None:
        texts = [row.text]
    else:
        texts = [get_message_text(turn) for turn in row.turns]
    return math.ceil(share * sum(len(text.encode(errors="replace")) for text in texts))
