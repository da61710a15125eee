"""Going through a split's rows, keeping only a few numbers of each."""

from array import array
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.formatting import counted
from ..findings.data_report import KINDS, DataReport, Preview, Problem, SplitFigures
from ..trainers.mlx_lm.data import RowFormat, Source, why_unreadable
from .leaks import WHOLE, leaks
from .rows import has_answer, identity, tool_called

_PERCENTILES = {"median": 50, "p90": 90, "p99": 99, "max": 100}
_MOST_CAUSES = 5

_WHAT = {
    "empty_answer": "no answer, or an empty or null one",
    "dropped_tool_call": "the chat template leaves out the answer's tool call",
    "no_target": "no token is left to learn after masking and the cut to {limit:,} tokens",
    "truncated": "longer than {limit:,} tokens, so the model never sees how the answer ends",
    "no_eos": "no end-of-sequence token among those learned, so the model is not taught to stop",
    "double_bos": "the start token comes twice",
    "duplicate": "the same as an earlier row, but for case and spacing at most",
    "leak": "also in the training set, so the scores on it will flatter the model",
    "blank_line": "blank, which stock mlx-lm cannot read",
    "encoding": "not plain UTF-8, which stock mlx-lm cannot read",
}


class Inspection:
    """One split. Give it rows in any order."""

    def __init__(self, source: Source, tokenizer: Any, max_length: int) -> None:
        self.source, self._tokenizer, self._limit = source, tokenizer, max_length
        self.rows = self.checked = 0
        self.example: Preview | None = None
        self.lacks_template = False
        self._ends = {*getattr(tokenizer, "eos_token_ids", ()), tokenizer.eos_token_id}
        self._start = tokenizer.bos_token_id
        self._faults: dict[str, array[int]] = defaultdict(lambda: array("q"))
        self._causes: dict[str, array[int]] = defaultdict(lambda: array("q"))
        self._identities, self._lengths = array("q"), array("i")
        self._given_tokens = self._learned_tokens = 0

    def add(self, number: int, row: Any, row_format: RowFormat, *, tokenize: bool = True) -> None:
        """Without `tokenize`, only what the text itself shows is found."""
        try:
            fields = row_format.standard(row)
            if not has_answer(fields):
                self._faults["empty_answer"].append(number)
            elif "text" not in fields and not self._tokenizer.has_chat_template:
                self.lacks_template = True
            else:
                if tokenize:
                    tokens, masked = row_format.tokens(row)
                    self._add_tokens(number, tokens, masked)
                    if (tool := tool_called(fields)) and tool not in self._tokenizer.decode(
                        tokens[masked:]
                    ):
                        self._faults["dropped_tool_call"].append(number)
                self._identities.extend((number, *identity(fields)))
        except Exception as error:  # A chat template can raise anything.
            self.add_unreadable(number, error)
        else:
            self.rows, self.checked = self.rows + 1, self.checked + tokenize

    def add_unreadable(self, number: int, error: Exception) -> None:
        cause = why_unreadable(error)
        if cause not in self._causes and len(self._causes) >= _MOST_CAUSES:
            cause = "they cannot be read, for other reasons"
        self._causes[cause].append(number)
        self.rows, self.checked = self.rows + 1, self.checked + 1

    def _add_tokens(self, number: int, tokens: list[int], masked: int) -> None:
        first, kept = max(masked, 1), min(len(tokens), self._limit)  # Nothing predicts token 0.
        self._lengths.append(len(tokens))
        self._given_tokens += kept
        self._learned_tokens += max(kept - first, 0)
        if first >= kept:
            self._faults["no_target"].append(number)
        elif kept < len(tokens):
            self._faults["truncated"].append(number)
        elif self._ends.isdisjoint(reversed(tokens[first:])):
            self._faults["no_eos"].append(number)
        if tokens[:2] == [self._start] * 2:
            self._faults["double_bos"].append(number)
        if self.example is None and first < kept:
            parts = map(self._tokenizer.decode, (tokens[:first], tokens[first:kept], tokens[kept:]))
            self.example = Preview(self.source.name, number, self.source.unit, *parts)

    def identities(self) -> NDArray[np.int64]:
        """For each row that has an answer, in order: its number, then the fields of `Identity`."""
        table = np.array(self._identities, np.int64).reshape(-1, 5)
        return table[table[:, 0].argsort()]

    def figures(self) -> SplitFigures:
        lengths = np.array(self._lengths)
        percentiles = {
            name: int(np.percentile(lengths, share, method="higher"))
            for name, share in (_PERCENTILES.items() if len(lengths) else ())
        }
        share = self._learned_tokens / self._given_tokens if self._given_tokens else None
        truncated = int((lengths > self._limit).sum())
        return SplitFigures(
            self.source.name, self.rows, self.checked, truncated, percentiles, share
        )

    def problems(self, training: "Inspection | None") -> list[Problem]:
        """`training` is the split that this one is held out from, if it is."""
        source, table = self.source, self.identities()
        faults: dict[str, Any] = dict(self._faults)
        faults["duplicate"] = np.delete(
            table[:, 0], np.unique(table[:, WHOLE], return_index=True)[1]
        )
        if training is not None:
            faults["leak"] = table[leaks(table, training.identities()), 0]
        if source.file is not None:
            faults["blank_line"] = source.file.blank
            faults["encoding"] = [] if source.file.encoding == "utf-8" else [1]
        found = [
            (kind, _WHAT[kind].format(limit=self._limit), lines) for kind, lines in faults.items()
        ]
        found += [("unreadable", cause, lines) for cause, lines in self._causes.items()]
        return [
            Problem(kind, source.name, sorted({*map(int, lines)}), what, source.unit)
            for kind, what, lines in found
            if len(lines)
        ]


def report(splits: dict[str, Inspection], batch_size: int, others: list[Problem]) -> DataReport:
    training, problems = splits.get("train"), list(others)
    figures = {name: split.figures() for name, split in splits.items()}
    for name, split in splits.items():
        problems += split.problems(None if split is training else training)
        if (rows := figures[name].rows) < batch_size and (rows or split is training):
            what = f"{counted(rows, 'row')}, fewer than the batch size of {batch_size}"
            problems.append(Problem("too_few_rows", split.source.name, [], what))
    if lacking := next((split for split in splits.values() if split.lacks_template), None):
        what = "chats and completions need a chat template, and the model's tokenizer has none"
        problems.append(Problem("no_chat_template", lacking.source.name, [], what))
    problems.sort(key=lambda problem: list(KINDS).index(problem.kind))
    return DataReport(figures, problems, training.example if training else None)
