"""Which held-out rows were trained on, by tables of the rows' hashes."""

import contextlib
from array import array
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from mlx_report.data.rows import TOO_SHORT, Identity, Row
from mlx_report.integrations.mlx_lm.data import SplitSource
from mlx_report.runs.migrations import has_only_exact_hashes

RowHashes = NDArray[np.int64]  # for each row that has an answer: its index, then its `Identity`
Mask = NDArray[np.bool_]
INDEX, WHOLE, EXACT_PROMPT, _EXACT_TURNS, _EXACT_EXCHANGE, ANSWER = range(6)
PROMPT, TURNS, EXCHANGE, _CONTENT, _CONTEXT, _LAST_PROMPT, LAST_EXCHANGE = range(6, 13)
_TEMPLATE_ROWS = (3, 20)  # a fifth of the rows, within these bounds
_SEVERAL = 3


def as_table(numbers: "array[int]") -> RowHashes:
    return np.array(numbers, np.int64).reshape(-1, 1 + len(Identity._fields))


def hash_source(source: SplitSource, *, with_earlier_turns: bool = False) -> RowHashes:
    numbers = array("q")
    for index in range(len(source.rows)):
        with contextlib.suppress(KeyError, TypeError):  # Nothing is learned from such a row.
            if (row := Row.from_source(source, index)).has_answer:
                earlier = row.earlier_identities() if with_earlier_turns else []
                for identity in [*earlier, row.identity()]:
                    numbers.extend((index, *identity))
    return as_table(numbers)


def hash_rows(rows: Iterable[Row]) -> RowHashes:
    return as_table(array("q", (n for at, row in enumerate(rows) for n in (at, *row.identity()))))


def find_leaked_indices(table: RowHashes, trainings: list[RowHashes]) -> set[int]:
    """The indices of those that are in any of the training sets."""
    return {index for each in trainings for index in table[leaks(table, each), INDEX].tolist()}


def seen_in_validation(test: RowHashes, valid: RowHashes, training: RowHashes) -> Mask:
    """Which test rows are validation rows. A prompt that training has too is a leak, or common."""
    same_prompt = _shared(test, valid, PROMPT) & ~_shared(test, training, PROMPT)
    return same_prompt | _shared(test, valid, WHOLE) | _shared(test, valid, _CONTENT)


def leaks(held_out: RowHashes, training: RowHashes) -> Mask:
    """Return which held-out rows were trained on, by their prompt or their last exchange."""
    leaked = _same_prompt(held_out, training, WHOLE, EXACT_PROMPT, _EXACT_TURNS, _EXACT_EXCHANGE)
    if has_only_exact_hashes(training):
        return leaked
    leaked |= _same_prompt(held_out, training, _CONTENT, PROMPT, TURNS, EXCHANGE)
    return leaked | _same_last_exchange(held_out, training)


def _same_prompt(
    held_out: RowHashes, training: RowHashes, whole: int, prompt: int, turns: int, exchange: int
) -> Mask:
    """Match by the given columns. Under another system prompt, the answer has to match too."""
    distinct = training[np.unique(training[:, whole], return_index=True)[1]]
    # What opens this many different rows is a template, such as "Write a poem", and no question.
    template_rows = np.clip(len(distinct) / 5, *_TEMPLATE_ROWS)

    def asked(column: int) -> Mask:
        hashes, counts = np.unique(distinct[:, column], return_counts=True)
        return np.isin(held_out[:, column], hashes[counts < template_rows])

    same_exchange = asked(turns) & _shared(held_out, training, exchange)
    return _shared(held_out, training, whole) | asked(prompt) | same_exchange


def _same_last_exchange(held_out: RowHashes, training: RowHashes) -> Mask:
    """Match the last prompt and its answer, unless that prompt is a stock phrase or a follow-up."""
    # A greeting or a shared system prompt leads to many prompts, and tells no two chats apart.
    is_opening = _count_distinct(training, _LAST_PROMPT, per=_CONTEXT) >= _SEVERAL
    chats = training[~is_opening]
    stock_phrases = chats[_count_distinct(chats, _CONTEXT, per=_LAST_PROMPT) >= _SEVERAL]
    # A question that is asked of several documents has answers that depend on them.
    is_repeated = _count_distinct(training, _CONTEXT, per=_LAST_PROMPT) >= _SEVERAL
    answer_varies = _count_distinct(training, LAST_EXCHANGE, per=_LAST_PROMPT) > 1
    follow_ups = training[is_repeated & answer_varies]
    is_long_enough: Mask = held_out[:, LAST_EXCHANGE] != TOO_SHORT
    is_generic = _shared(held_out, np.concatenate([stock_phrases, follow_ups]), _LAST_PROMPT)
    return _shared(held_out, training, LAST_EXCHANGE) & is_long_enough & ~is_generic


def _shared(table: RowHashes, other: RowHashes, column: int) -> Mask:
    return np.isin(table[:, column], other[:, column])


def _count_distinct(table: RowHashes, column: int, *, per: int) -> NDArray[np.int64]:
    """For each row, count the values of `column` among the rows that share its value of `per`."""
    groups = np.unique(table[:, per], return_inverse=True)[1]
    values = np.unique(table[:, column], return_inverse=True)[1]
    pairs = np.unique(groups * len(table) + values)
    return np.bincount(pairs // len(table))[groups]
