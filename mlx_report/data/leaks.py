"""Which held-out rows were trained on, by tables of the rows' hashes."""

import contextlib
from array import array
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ..trainers.mlx_lm.data import Source
from .rows import Row

RowHashes = NDArray[np.int64]  # for each row that has an answer: its index, then its `Identity`
INDEX, WHOLE, PROMPT, _TURNS, EXCHANGE, ANSWER = range(6)
_TEMPLATE_ROWS = (3, 20)  # a fifth of the rows, within these bounds


def as_table(numbers: "array[int]") -> RowHashes:
    return np.array(numbers, np.int64).reshape(-1, ANSWER + 1)


def table_of(source: Source, *, with_earlier_turns: bool = False) -> RowHashes:
    numbers = array("q")
    for index in range(len(source.rows)):
        with contextlib.suppress(KeyError, TypeError):  # Nothing is learned from such a row.
            if (row := Row.at(source, index)).has_answer:
                for each in row.up_to_each_answer() if with_earlier_turns else [row]:
                    numbers.extend((index, *each.identity()))
    return as_table(numbers)


def hashes_of(rows: Iterable[Row]) -> RowHashes:
    return as_table(array("q", (n for at, row in enumerate(rows) for n in (at, *row.identity()))))


def leaked_among(table: RowHashes, trainings: list[RowHashes]) -> set[int]:
    """The indices of those that are in any of the training sets."""
    return {index for each in trainings for index in table[leaks(table, each), INDEX].tolist()}


def seen_in_validation(test: RowHashes, valid: RowHashes, training: RowHashes) -> NDArray[np.bool_]:
    """Which test rows are validation rows. A prompt that training has too is a leak, or common."""
    in_training = np.isin(test[:, PROMPT], training[:, PROMPT])
    is_asked = np.isin(test[:, PROMPT], valid[:, PROMPT]) & ~in_training
    return is_asked | np.isin(test[:, WHOLE], valid[:, WHOLE])


def leaks(held_out: RowHashes, training: RowHashes) -> NDArray[np.bool_]:
    """Which held-out rows are in training."""
    distinct = training[np.unique(training[:, WHOLE], return_index=True)[1]]
    # What opens this many different rows is a template, such as "Write a poem", and no question.
    template = np.clip(len(distinct) / 5, *_TEMPLATE_ROWS)

    def shared(column: int) -> NDArray[np.bool_]:
        return np.isin(held_out[:, column], training[:, column])

    def asked(column: int) -> NDArray[np.bool_]:
        hashes, counts = np.unique(distinct[:, column], return_counts=True)
        return np.isin(held_out[:, column], hashes[counts < template])

    return shared(WHOLE) | asked(PROMPT) | (asked(_TURNS) & shared(EXCHANGE))
