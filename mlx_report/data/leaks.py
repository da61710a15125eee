"""Which held-out rows were trained on, by tables of the rows' hashes."""

import contextlib
from array import array

import numpy as np
from numpy.typing import NDArray

from ..trainers.mlx_lm.data import RowFormat, Source
from .rows import has_answer, identity

RowHashes = NDArray[np.int64]  # for each row that has an answer: its number, then its `Identity`
WHOLE, _PROMPT, _TURNS, _EXCHANGE = range(1, 5)
_TEMPLATE_ROWS = (3, 20)  # a fifth of the rows, within these bounds


def table_of(source: Source) -> RowHashes:
    row_format, numbers = RowFormat(source.rows), array("q")
    for index in range(len(source.rows)):
        with contextlib.suppress(KeyError, TypeError):  # Nothing is learned from such a row.
            fields = row_format.standard(source.rows[index])
            if has_answer(fields):
                numbers.extend((source.number(index), *identity(fields)))
    return np.array(numbers, np.int64).reshape(-1, 5)


def leaked_rows(source: Source, trainings: list[RowHashes]) -> set[int]:
    """The numbers of those that are in any of the training sets."""
    table = table_of(source)
    return {number for each in trainings for number in table[leaks(table, each), 0].tolist()}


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

    return shared(WHOLE) | asked(_PROMPT) | (asked(_TURNS) & shared(_EXCHANGE))
