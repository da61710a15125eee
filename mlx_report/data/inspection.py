"""Inspect a split's rows one at a time, keeping only their faults, lengths and hashes."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from mlx_report.analysis.findings.data_problems import RowPreview, SplitStats
from mlx_report.analysis.json_answers import looks_like_json, parse_json_answer
from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.columns import find_unread_fields, get_desirability
from mlx_report.data.labels import LabelCounter
from mlx_report.data.leaks import INDEX, RowHashes, to_hash_table
from mlx_report.data.rows import Row, get_message_text, is_replayed
from mlx_report.data.template_faults import RowFault, TemplateChecker
from mlx_report.integrations.mlx_lm.data import RowFormat, SplitSource, describe_row_error
from mlx_report.utils.metrics import TrainingMode

_PERCENTILES = {"median": 50, "p90": 90, "p99": 99, "max": 100}
# A literal backslash and n, unless it starts a LaTeX command such as \neq.
_ESCAPED_NEWLINE = re.compile(r"\\n(?!(?:eq?|u|abla|ot|otin|i|leq|geq|mid|ewline)\b)")
_MAX_DESCRIPTIONS = 5  # different descriptions for each kind of fault

# Placeholders that a template or a form letter left unfilled.
_PLACEHOLDER_NAME = r"[A-Za-z][\w .-]{0,40}"
_DOUBLE_BRACES = re.compile(rf"\{{\{{ ?{_PLACEHOLDER_NAME}\}}\}}")
# These are ordinary syntax in code and LaTeX.
_PROSE_PLACEHOLDER = re.compile(
    rf"(?<![\w}}^/])\$?\{{[A-Za-z]\w{{2,40}}\}}|%\(\w+\)s|%[A-Z][A-Z_]{{2,40}}%"
    rf"|<<(?!SYS){_PLACEHOLDER_NAME}>>"
    r"|\b__[A-Z][A-Z_]{2,40}__|[\[<][A-Z]{2,20}(?:_[A-Z]{2,20})+[\]>]"
)
_CODE = re.compile(r"[`=\\]|</|\bf[\"']|\w\([\"']|\b(?:echo|import|return) ")
# Brackets have many other uses, so they count only around typical placeholder words.
_BRACKETED = re.compile(rf"[\[<]({_PLACEHOLDER_NAME})[\]>](?!\()")
_PLACEHOLDER_WORDS = re.compile(
    r"^(?:your|insert|enter) |(?:^|[ _])(?:name|company|date|address|email|phone|number|recipient"
    r"|customer|product|city|url|link|placeholder|here)$",
    re.IGNORECASE,
)
_PLACEHOLDER_OPENER = re.compile(r"[{\[<%]|__")


class SplitInspector:
    """Collects the faults, statistics and hashes of a split's rows, which may come in any order.

    Attributes:
        rows: How many rows have been added.
        replayed: The indices of the usable replayed rows. They count only in lengths and leaks.
        checked: How many of them were tokenized, or were unreadable.
        faults: The row indices for each fault. Some count only if few rows have them, or most.
        valid_json: How many answers are valid JSON.
        longer_chosen: How many preference pairs have a longer chosen than rejected answer.
        marked_desirable: How many rows have a label of true or 1 beside their answer.
        example: The first row that has tokens to learn, as the model sees it.
    """

    def __init__(self, source: SplitSource, tokenizer: Any, max_length: int) -> None:
        self.source = source
        self.limit = max_length
        self.rows = 0
        self.replayed: list[int] = []
        self.checked = 0
        self.valid_json = 0
        self.longer_chosen = 0
        self.marked_desirable = 0
        self.training_mode: TrainingMode = "answers"
        self.example: RowPreview | None = None
        self.lacks_template = False
        self.has_text_rows = False
        self.is_masked = False
        self.faults: dict[RowFault, array[int]] = defaultdict(lambda: array("q"))
        self.labels = LabelCounter()

        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer)
        self._template_checker = TemplateChecker(self._template)
        self._eos_ids = {*getattr(tokenizer, "eos_token_ids", ()), tokenizer.eos_token_id}
        self._bos_id = tokenizer.bos_token_id
        self._identities = array("q")
        self._earlier_hashes = array("q")
        self._replayed_hashes = array("q")
        self._content_ids = array("Q")  # each row's index, and then a hash of its exact content
        self._lengths = array("i")
        self._num_input_tokens = 0
        self._num_learned_tokens = 0
        self._learned_chars = 0
        self._prompt_chars = 0

    def add(self, index: int, record: Any, row_format: RowFormat, *, tokenize: bool = True) -> None:
        """Inspect one record. Without `tokenize`, only faults that show in its text are found."""
        try:
            self._inspect(index, record, row_format, tokenize=tokenize)
        except Exception as error:  # A chat template can raise anything.
            self.add_unreadable(index, error)
            return
        self.rows += 1
        if tokenize:
            self.checked += 1

    def _inspect(self, index: int, record: Any, row_format: RowFormat, *, tokenize: bool) -> None:
        fields = row_format.standardize(record)
        self.training_mode = row_format.training_mode
        row = Row.from_fields(fields, self.source.answer_after)
        if not row.has_answer:
            self._add_faults(index, [RowFault("empty_answer")])
            return
        if row.has_null_prompt:
            self._add_faults(index, [RowFault("null_prompt")])
            return
        if row.text is None and not self._tokenizer.has_chat_template:
            self.lacks_template = True
            return
        if tokenize:
            tokens, num_masked = row_format.tokenize(record)
            self._check_tokens(index, row, tokens, num_masked)
            if self.example is None and not is_replayed(record):
                self.example = self._make_preview(index, row, tokens, num_masked)
        self._content_ids.extend((index, int(row.content_id(), 16)))
        if is_replayed(record):
            self.replayed.append(index)
            self._replayed_hashes.extend((index, *row.identity()))
            return
        if row.rejected_row is not None:
            self._check_pair(index, row, row.rejected_row)
        self._check_text(index, row, is_masked=row_format.masks_prompt(record))
        if len(record) > len(fields) and self.source.answer_after != "":
            self._check_other_fields(index, record, row)
        self._add_hashes(index, row)

    def _add_hashes(self, index: int, row: Row) -> None:
        self._identities.extend((index, *row.identity()))
        for identity in row.earlier_identities():
            self._earlier_hashes.extend((index, *identity))

    def add_unreadable(self, index: int, error: Exception) -> None:
        """Record a row that could not be read or tokenized."""
        self._add_faults(index, [RowFault("unreadable", describe_row_error(error))])
        self.rows += 1
        self.checked += 1

    def _add_faults(self, index: int, faults: Iterable[RowFault]) -> None:
        for fault in faults:
            if fault not in self.faults and self._has_many_descriptions(fault.kind):
                fault = RowFault(fault.kind, "similar problems with other causes")
            self.faults[fault].append(index)

    def _has_many_descriptions(self, kind: str) -> bool:
        return sum(fault.kind == kind for fault in self.faults) >= _MAX_DESCRIPTIONS

    def _check_text(self, index: int, row: Row, *, is_masked: bool) -> None:
        """Check what shows without tokenizing, and count the characters that are learned."""
        self.has_text_rows |= row.text is not None
        texts = [get_message_text(turn) for turn in row.turns]
        if any(map(_has_escaped_newline, texts)) and not any("\n" in text for text in texts):
            self._add_faults(index, [RowFault("escaped_newlines")])
        if any(map(has_placeholder, texts)):
            self._add_faults(index, [RowFault("placeholder")])
        if not row.has_prompt_and_answer:
            separator = self.source.answer_after
            if separator:
                fault = RowFault("no_separator", f"no prompt ends with {separator!r}")
                self._add_faults(index, [fault])
            return
        if not "".join(texts[:-1]).strip():
            self._add_faults(index, [RowFault("empty_prompt")])
        learned_turns = row.turns[-1:] if is_masked else row.turns
        if any(turn["role"] == "assistant" and turn.get("weight") == 0 for turn in learned_turns):
            self._add_faults(index, [RowFault("zero_weight")])
        self._check_answer(index, row)
        self.is_masked |= is_masked
        if not is_masked:
            for turn, text in zip(row.turns, texts, strict=True):
                self._learned_chars += len(text)
                if turn["role"] != "assistant":
                    self._prompt_chars += len(text)

    def _check_answer(self, index: int, row: Row) -> None:
        """Count the answer as a possible label, and parse it if it looks like JSON."""
        answer = row.answer
        if row.rejected is None:
            self.labels.add(answer)
        if not looks_like_json(answer):
            return
        if parse_json_answer(answer) is None:
            self._add_faults(index, [RowFault("broken_json")])
        else:
            self.valid_json += 1

    def _check_pair(self, index: int, chosen: Row, rejected: Row) -> None:
        """Check that the answers of a preference pair differ, also after truncation."""
        chosen_tokens = self._template.tokenize(chosen)
        rejected_tokens = self._template.tokenize(rejected)
        if len(chosen_tokens) > len(rejected_tokens):
            self.longer_chosen += 1
        self._lengths[-1] = max(len(chosen_tokens), len(rejected_tokens))
        if chosen.turns == rejected.turns or chosen_tokens == rejected_tokens:
            self._add_faults(index, [RowFault("same_pair")])
        elif chosen_tokens[: self.limit] == rejected_tokens[: self.limit]:
            self._add_faults(index, [RowFault("cut_pair")])

    def _check_other_fields(self, index: int, record: Any, row: Row) -> None:
        """Check the fields that mlx-lm ignores, for parts of the task and for KTO labels."""
        unread = find_unread_fields(record, row)
        if unread:
            description = f"mlx-lm does not read {' and '.join(map(repr, unread))}"
            self._add_faults(index, [RowFault("unread_field", description)])
        if row.text is None and self.training_mode == "answers":
            desirability = get_desirability(record)
            if desirability is False:
                self._add_faults(index, [RowFault("undesirable")])
            elif desirability in (0, -1):
                self._add_faults(index, [RowFault("maybe_undesirable")])
            elif desirability == 1:
                self.marked_desirable += 1

    def _check_tokens(self, index: int, row: Row, tokens: list[int], num_masked: int) -> None:
        """Check a row's length, its special tokens and what the chat template made of it."""
        start = max(num_masked, 1)  # Nothing predicts token 0.
        end = min(len(tokens), self.limit)
        self._lengths.append(len(tokens))
        self._num_input_tokens += end
        self._num_learned_tokens += max(end - start, 0)
        if start >= end:
            self._add_faults(index, [RowFault("no_target")])
        elif end < len(tokens):
            self._add_faults(index, [RowFault("truncated")])
        elif self._eos_ids.isdisjoint(reversed(tokens[start:])):
            self._add_faults(index, [RowFault("no_eos")])
        if tokens[:2] == [self._bos_id, self._bos_id]:
            self._add_faults(index, [RowFault("double_bos")])
        if row.text is None:
            self._add_faults(index, self._template_checker.find_faults(row, tokens, num_masked))

    def _make_preview(
        self, index: int, row: Row, tokens: list[int], num_masked: int
    ) -> RowPreview | None:
        """Return a row as the model sees it, or None if it has no token to learn."""
        start = max(num_masked, 1)
        end = min(len(tokens), self.limit)
        if start >= end or self.training_mode == "reward":
            return None
        decode = self._tokenizer.decode
        return RowPreview(
            file=self.source.name,
            line=self.source.row_number(index),
            unit=self.source.unit,
            given=decode(tokens[:start]),
            learned=decode(tokens[start:end]),
            cut_off=decode(tokens[end:]),
            answer=row.answer if row.text is not None and row.has_prompt_and_answer else None,
        )

    @property
    def task_rows(self) -> int:
        """The number of rows that are not replayed."""
        return self.rows - len(self.replayed)

    def replayed_hashes(self) -> RowHashes:
        """Return the hashes of the usable replayed rows."""
        return to_hash_table(self._replayed_hashes)

    def identities(self) -> RowHashes:
        """Return the hashes of the usable rows that are not replayed, ordered by index."""
        table = to_hash_table(self._identities)
        return table[table[:, INDEX].argsort()]

    def find_duplicates(self) -> list[int]:
        """Return the indices of the rows that repeat an earlier one exactly.

        Case and spacing count, since they can be what a row teaches, as in code.
        """
        pairs = np.array(self._content_ids, np.uint64).reshape(-1, 2)
        indices, contents = pairs[pairs[:, 0].argsort()].T
        first_indices = np.unique(contents, return_index=True)[1]
        return list(np.delete(indices, first_indices).tolist())

    def earlier_turn_hashes(self) -> RowHashes:
        """Return the hashes of each chat up to each of its answers but the last."""
        return to_hash_table(self._earlier_hashes)

    def training_hashes(self) -> RowHashes:
        """Return all that a held-out row may leak from: the rows and their earlier turns."""
        return np.concatenate(
            [self.identities(), self.earlier_turn_hashes(), self.replayed_hashes()]
        )

    def compute_stats(self) -> SplitStats:
        """Compute the row counts, the length percentiles and the shares that are learned."""
        lengths = np.array(self._lengths)
        percentiles = {}
        if len(lengths):
            for name, percent in _PERCENTILES.items():
                percentiles[name] = int(np.percentile(lengths, percent, method="higher"))
        return SplitStats(
            file=self.source.name,
            rows=self.rows,
            checked=self.checked,
            truncated=int((lengths > self.limit).sum()),
            lengths=percentiles,
            learned_share=_divide(self._num_learned_tokens, self._num_input_tokens),
            prompt_share=_divide(self._prompt_chars, self._learned_chars),
        )


def has_placeholder(text: str) -> bool:
    """Return whether a text has `{{name}}`, `${name}`, `%NAME%`, `[Your Name]` or the like."""
    if not _PLACEHOLDER_OPENER.search(text):
        return False
    if "```" not in text and _DOUBLE_BRACES.search(text):
        return True
    if _CODE.search(text):
        return False
    if _PROSE_PLACEHOLDER.search(text):
        return True
    return any(_PLACEHOLDER_WORDS.search(name) for name in _BRACKETED.findall(text))


def _has_escaped_newline(text: str) -> bool:
    """Return whether a text has a newline written as an escape, other than in JSON."""
    return "\\n" in text and bool(_ESCAPED_NEWLINE.search(text)) and not looks_like_json(text)


def _divide(part: int, total: int) -> float | None:
    return part / total if total else None
