"""Find held-out rows that were trained on, by comparing tables of row hashes."""

import contextlib
from array import array
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from mlx_report.data.rows import TOO_SHORT, Row, RowIdentity
from mlx_report.integrations.mlx_lm.data import SplitSource
from mlx_report.runs.migrations import has_only_exact_hashes

RowHashes = NDArray[np.int64]  # for each row that has an answer: its index, then its `RowIdentity`
Mask = NDArray[np.bool_]
# The columns of such a table.
INDEX, WHOLE, EXACT_PROMPT, _EXACT_TURNS, _EXACT_EXCHANGE, ANSWER = range(6)
PROMPT, TURNS, EXCHANGE, _CONTENT, _CONTEXT, _LAST_PROMPT, LAST_EXCHANGE = range(6, 13)
_GENERIC_ROW_BOUNDS = (3, 20)  # a fifth of the rows, within these bounds
_MIN_GENERIC_COUNT = 3


def to_hash_table(numbers: "array[int]") -> RowHashes:
    """Reshape a flat array of row indices and their hashes into a table."""
    return np.array(numbers, np.int64).reshape(-1, 1 + len(RowIdentity._fields))


def hash_source(source: SplitSource, *, with_earlier_turns: bool = False) -> RowHashes:
    """Hash each readable row of a split that has an answer.

    Args:
        with_earlier_turns: Whether to also hash each chat up to its earlier answers.
    """
    numbers = array("q")
    for index in range(len(source.rows)):
        with contextlib.suppress(KeyError, TypeError):  # Nothing is learned from such a row.
            row = Row.from_source(source, index)
            if not row.has_answer:
                continue
            earlier = row.earlier_identities() if with_earlier_turns else []
            for identity in [*earlier, row.identity()]:
                numbers.extend((index, *identity))
    return to_hash_table(numbers)


def hash_rows(rows: Iterable[Row]) -> RowHashes:
    """Hash rows into a table, indexed from 0."""
    numbers = array("q")
    for index, row in enumerate(rows):
        numbers.extend((index, *row.identity()))
    return to_hash_table(numbers)


def find_leaked_indices(held_out: RowHashes, training_sets: list[RowHashes]) -> set[int]:
    """Return the indices of the held-out rows that leak from any of the training sets."""
    indices: set[int] = set()
    for training in training_sets:
        indices.update(held_out[find_leaks(held_out, training), INDEX].tolist())
    return indices


def find_validation_overlap(test: RowHashes, valid: RowHashes, training: RowHashes) -> Mask:
    """Return a mask of the test rows that are also validation rows.

    A prompt that training has too does not count: it is either a leak or a common prompt.
    """
    same_prompt = _is_in(test, valid, PROMPT) & ~_is_in(test, training, PROMPT)
    return same_prompt | _is_in(test, valid, WHOLE) | _is_in(test, valid, _CONTENT)


def find_leaks(held_out: RowHashes, training: RowHashes) -> Mask:
    """Return a mask of the held-out rows whose prompt or last exchange was trained on."""
    leaked = _match_prompts(held_out, training, WHOLE, EXACT_PROMPT, _EXACT_TURNS, _EXACT_EXCHANGE)
    if has_only_exact_hashes(training):
        return leaked
    leaked |= _match_prompts(held_out, training, _CONTENT, PROMPT, TURNS, EXCHANGE)
    return leaked | _match_last_exchanges(held_out, training)


def _match_prompts(
    held_out: RowHashes, training: RowHashes, whole: int, prompt: int, turns: int, exchange: int
) -> Mask:
    """Return a mask of the held-out rows that training has, whole or by their prompt.

    Under a different system prompt, the answer has to match too. The last four arguments are the
    columns to compare.
    """
    distinct = training[np.unique(training[:, whole], return_index=True)[1]]
    # A prompt that this many different rows share, such as "Write a poem", is generic.
    min_generic_rows = np.clip(len(distinct) / 5, *_GENERIC_ROW_BOUNDS)

    def has_rare_match(column: int) -> Mask:
        hashes, counts = np.unique(distinct[:, column], return_counts=True)
        return np.isin(held_out[:, column], hashes[counts < min_generic_rows])

    same_exchange = has_rare_match(turns) & _is_in(held_out, training, exchange)
    return _is_in(held_out, training, whole) | has_rare_match(prompt) | same_exchange


def _match_last_exchanges(held_out: RowHashes, training: RowHashes) -> Mask:
    """Match the last prompt and its answer, unless that prompt is a common phrase or follow-up."""
    # A greeting or a shared system prompt leads to many prompts, so it does not identify a chat.
    is_opening = _count_distinct(training, _LAST_PROMPT, per=_CONTEXT) >= _MIN_GENERIC_COUNT
    chats = training[~is_opening]
    common_phrases = chats[_count_distinct(chats, _CONTEXT, per=_LAST_PROMPT) >= _MIN_GENERIC_COUNT]
    # A question that is asked of several documents has answers that depend on them.
    is_repeated = _count_distinct(training, _CONTEXT, per=_LAST_PROMPT) >= _MIN_GENERIC_COUNT
    answer_varies = _count_distinct(training, LAST_EXCHANGE, per=_LAST_PROMPT) > 1
    follow_ups = training[is_repeated & answer_varies]
    is_long_enough: Mask = held_out[:, LAST_EXCHANGE] != TOO_SHORT
    is_generic = _is_in(held_out, np.concatenate([common_phrases, follow_ups]), _LAST_PROMPT)
    return _is_in(held_out, training, LAST_EXCHANGE) & is_long_enough & ~is_generic


def _is_in(table: RowHashes, other: RowHashes, column: int) -> Mask:
    """Return a mask of the rows whose hash in a column also occurs in the other table."""
    return np.isin(table[:, column], other[:, column])


def _count_distinct(table: RowHashes, column: int, *, per: int) -> NDArray[np.int64]:
    """For each row, count the values of `column` among the rows that share its value of `per`."""
    groups = np.unique(table[:, per], return_inverse=True)[1]
    values = np.unique(table[:, column], return_inverse=True)[1]
    pairs = np.unique(groups * len(table) + values)
    return np.bincount(pairs // len(table))[groups]
