"""Going through a split's rows, keeping only a few numbers of each."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from mlx_report.analysis.findings.data_problems import RowPreview, SplitStats
from mlx_report.analysis.json_answers import looks_like_json, parse_json_answer
from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.columns import desirability, unread_fields
from mlx_report.data.labels import LabelCounter
from mlx_report.data.leaks import INDEX, RowHashes, as_table
from mlx_report.data.placeholders import has_placeholder
from mlx_report.data.rows import Row, get_message_text
from mlx_report.data.template_faults import Fault, TemplateFaults
from mlx_report.integrations.mlx_lm.data import RowFormat, SplitSource, describe_row_error
from mlx_report.utils.metrics import TrainingMode

_PERCENTILES = {"median": 50, "p90": 90, "p99": 99, "max": 100}
_ESCAPE = re.compile(r"\\n(?!(?:eq?|u|abla|ot|otin|i|leq|geq|mid|ewline)\b)")  # and no LaTeX
_MOST_WORDINGS = 5  # of one kind of fault


class SplitInspector:
    """One split. Give it rows in any order.

    Attributes:
        faults: The indices of the rows that have each. Some count only if few rows, or most, do.
        valid_json: How many answers are.
        marked_desirable: How many rows have a label of true or 1 beside their answer.
    """

    def __init__(self, source: SplitSource, tokenizer: Any, max_length: int) -> None:
        self.source, self._tokenizer, self.limit = source, tokenizer, max_length
        self.rows = self.checked = self.valid_json = self.longer_chosen = 0
        self.marked_desirable = 0
        self.training_mode: TrainingMode = "answers"
        self.example: RowPreview | None = None
        self.lacks_template = self.holds_text = self.is_masked = False
        self.faults: dict[Fault, array[int]] = defaultdict(lambda: array("q"))
        self.labels, self._earlier = LabelCounter(), array("q")
        self._template = ChatTemplate(tokenizer)
        self._template_faults = TemplateFaults(self._template)
        self._ends = {*getattr(tokenizer, "eos_token_ids", ()), tokenizer.eos_token_id}
        self._start = tokenizer.bos_token_id
        self._identities, self._lengths = array("q"), array("i")
        self._contents = array("Q")  # each row's index, and then a hash of its exact content
        self._given_tokens = self._learned_tokens = self._learned_text = self._prompts_text = 0

    def add(self, index: int, record: Any, row_format: RowFormat, *, tokenize: bool = True) -> None:
        """Without `tokenize`, only what the text itself shows is found."""
        try:
            fields, self.training_mode = row_format.standardize(record), row_format.training_mode
            row = Row.from_fields(fields, self.source.answer_after)
            if not row.has_answer:
                self._note(index, [Fault("empty_answer")])
            elif row.has_null_prompt:
                self._note(index, [Fault("null_prompt")])
            elif row.text is None and not self._tokenizer.has_chat_template:
                self.lacks_template = True
            else:
                if tokenize:
                    self._add_tokens(index, row, *row_format.tokenize(record))
                if row.rival is not None:
                    self._add_pair(index, row, row.rival)
                self._add_text(index, row, is_masked=row_format.masks_prompt(record))
                if len(record) > len(fields) and self.source.answer_after != "":
                    self._add_other_fields(index, record, row)
                self._identities.extend((index, *row.identity()))
                self._contents.extend((index, int(row.content_id(), 16)))
                for earlier in row.earlier_identities():
                    self._earlier.extend((index, *earlier))
        except Exception as error:  # A chat template can raise anything.
            self.add_unreadable(index, error)
        else:
            self.rows, self.checked = self.rows + 1, self.checked + tokenize

    def add_unreadable(self, index: int, error: Exception) -> None:
        self._note(index, [Fault("unreadable", describe_row_error(error))])
        self.rows, self.checked = self.rows + 1, self.checked + 1

    def _note(self, index: int, faults: Iterable[Fault]) -> None:
        for fault in faults:
            if fault not in self.faults and self._has_many_wordings(fault.kind):
                fault = Fault(fault.kind, "the like, for other causes")
            self.faults[fault].append(index)

    def _has_many_wordings(self, kind: str) -> bool:
        return sum(each.kind == kind for each in self.faults) >= _MOST_WORDINGS

    def _add_text(self, index: int, row: Row, *, is_masked: bool) -> None:
        self.holds_text |= row.text is not None
        texts = [get_message_text(turn) for turn in row.turns]
        if any(map(_has_an_escape, texts)) and not any("\n" in text for text in texts):
            self._note(index, [Fault("escaped_newlines")])
        if any(map(has_placeholder, texts)):
            self._note(index, [Fault("placeholder")])
        if not row.has_prompt_and_answer:
            if separator := self.source.answer_after:
                self._note(index, [Fault("no_separator", f"no prompt ends with {separator!r}")])
            return
        learned = row.turns[-1:] if is_masked else row.turns
        if any(turn["role"] == "assistant" and turn.get("weight") == 0 for turn in learned):
            self._note(index, [Fault("zero_weight")])
        answer = row.answer
        if row.rejected is None:
            self.labels.add(answer)
        if looks_like_json(answer):
            if parse_json_answer(answer) is None:
                self._note(index, [Fault("broken_json")])
            else:
                self.valid_json += 1
        self.is_masked |= is_masked
        if not is_masked:
            for turn, text in zip(row.turns, texts, strict=True):
                self._learned_text += len(text)
                self._prompts_text += len(text) if turn["role"] != "assistant" else 0

    def _add_pair(self, index: int, chosen: Row, rejected: Row) -> None:
        own, other = self._template.tokens(chosen), self._template.tokens(rejected)
        self.longer_chosen += len(own) > len(other)
        self._lengths[-1] = max(len(own), len(other))
        if chosen.turns == rejected.turns or own == other:
            self._note(index, [Fault("same_pair")])
        elif own[: self.limit] == other[: self.limit]:
            self._note(index, [Fault("cut_pair")])

    def _add_other_fields(self, index: int, record: Any, row: Row) -> None:
        if unread := unread_fields(record, row):
            what = f"mlx-lm does not read {' and '.join(map(repr, unread))}"
            self._note(index, [Fault("unread_field", what)])
        if row.text is None and self.training_mode == "answers":
            mark = desirability(record)
            if mark is False:
                self._note(index, [Fault("undesirable")])
            elif mark in (0, -1):
                self._note(index, [Fault("maybe_undesirable")])
            elif mark == 1:
                self.marked_desirable += 1

    def _add_tokens(self, index: int, row: Row, tokens: list[int], masked: int) -> None:
        first, kept = max(masked, 1), min(len(tokens), self.limit)  # Nothing predicts token 0.
        self._lengths.append(len(tokens))
        self._given_tokens += kept
        self._learned_tokens += max(kept - first, 0)
        if first >= kept:
            self._note(index, [Fault("no_target")])
        elif kept < len(tokens):
            self._note(index, [Fault("truncated")])
        elif self._ends.isdisjoint(reversed(tokens[first:])):
            self._note(index, [Fault("no_eos")])
        if tokens[:2] == [self._start] * 2:
            self._note(index, [Fault("double_bos")])
        if row.text is None:
            self._note(index, self._template_faults.of(row, tokens, masked))
        if self.example is None and first < kept and self.training_mode != "reward":
            source, decode = self.source, self._tokenizer.decode
            self.example = RowPreview(
                source.name,
                source.row_number(index),
                source.unit,
                decode(tokens[:first]),
                decode(tokens[first:kept]),
                decode(tokens[kept:]),
                row.answer if row.text is not None and row.has_prompt_and_answer else None,
            )

    def identities(self) -> RowHashes:
        table = as_table(self._identities)
        return table[table[:, INDEX].argsort()]

    def duplicates(self) -> list[int]:
        """Return the indices of the rows that repeat an earlier one exactly.

        Case and spacing count, since they can be what a row teaches, as in code.
        """
        pairs = np.array(self._contents, np.uint64).reshape(-1, 2)
        indices, contents = pairs[pairs[:, 0].argsort()].T
        firsts = np.unique(contents, return_index=True)[1]
        return list(np.delete(indices, firsts).tolist())

    def earlier_turns(self) -> RowHashes:
        """Of each chat up to each answer but its last."""
        return as_table(self._earlier)

    def training_hashes(self) -> RowHashes:
        """What a held-out row may leak from: the rows, and their earlier turns."""
        return np.concatenate([self.identities(), self.earlier_turns()])

    def figures(self) -> SplitStats:
        lengths = np.array(self._lengths)
        percentiles = {
            name: int(np.percentile(lengths, share, method="higher"))
            for name, share in (_PERCENTILES.items() if len(lengths) else ())
        }
        share = self._learned_tokens / self._given_tokens if self._given_tokens else None
        truncated = int((lengths > self.limit).sum())
        prompts = self._prompts_text / self._learned_text if self._learned_text else None
        return SplitStats(
            self.source.name, self.rows, self.checked, truncated, percentiles, share, prompts
        )


def _has_an_escape(text: str) -> bool:
    """In JSON it belongs."""
    return "\\n" in text and bool(_ESCAPE.search(text)) and not looks_like_json(text)
