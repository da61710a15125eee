"""Sharing rows out to training, validation and test, with no prompt on two sides.

Rows that belong together form a group. A hash of its prompt gives each group a position from 0
to 1, and the tenths at the two ends are held out. So a prompt's side depends neither on its
answer nor on the other rows.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from mlx_report.data.leaks import (
    EXCHANGE,
    INDEX,
    LAST_EXCHANGE,
    PROMPT,
    TURNS,
    WHOLE,
    Mask,
    RowHashes,
    leaks,
    seen_in_validation,
)
from mlx_report.data.rows import TOO_SHORT

Numbers = NDArray[np.int64]
TRAIN, VALID, TEST, LEFT_OUT = range(4)
_SHARE = 0.1
_MAX_SHARE = 0.2  # of the rows on a held-out side, and of those that one prompt may link
_LAST_RESORT_SHARE = 0.4  # of the rows on a held-out side, if no smaller one can be made
_MAX_REPEATS = 20  # A last exchange that comes more often is a stock phrase.
_MAX_ATTEMPTS = 8
# The hashes that link rows. A later set is used only if the earlier leave nothing to hold out.
_LINKS = ((PROMPT, TURNS, LAST_EXCHANGE), (PROMPT, TURNS), (PROMPT, EXCHANGE), (EXCHANGE,))


@dataclass(frozen=True, kw_only=True)
class Sides:
    """Each row's side, and how many rows are not where their position alone would put them."""

    of_rows: Numbers
    displaced: int


@dataclass(frozen=True, kw_only=True)
class _Groups:
    of_rows: Numbers
    positions: NDArray[np.float64]


def share_out(
    table: RowHashes, earlier: RowHashes, homes: Numbers, records: Numbers, batch_size: int
) -> Sides:
    """Choose each row's side. A held-out side with less than a batch is filled from training.

    Args:
        table: The hashes of the rows, whose `INDEX` counts from 0.
        earlier: The hashes of each chat up to its earlier answers, in order.
        homes: The sides that the rows are on now.
        records: Rows that came from the same record stay together.
    """
    homes = _without_leaks(table, earlier, homes)
    is_held_out = (homes == VALID) | (homes == TEST)
    is_asked = is_held_out & np.isin(table[:, PROMPT], table[homes == TRAIN, PROMPT])
    if 2 * is_asked.sum() < is_held_out.sum():  # Their prompts are common, and they can be spared.
        homes[is_asked] = LEFT_OUT
    short = [side for side in (VALID, TEST) if (homes == side).sum() < batch_size]
    shared = Sides(of_rows=homes, displaced=0)
    unfilled = len(short)
    for max_share, columns in product((_MAX_SHARE, _LAST_RESORT_SHARE), _LINKS):
        if not unfilled:
            break
        groups = _group(table, earlier, records, columns)
        attempt = _hold_out(table, earlier, homes, groups, short, batch_size, max_share)
        still_short = sum((attempt.of_rows == side).sum() < batch_size for side in short)
        if still_short < unfilled:
            shared = attempt
            unfilled = still_short
    sides = shared.of_rows
    if (sides == TEST).sum() < batch_size:
        sides[sides == TEST] = VALID
    return shared


def _hold_out(
    table: RowHashes,
    earlier: RowHashes,
    homes: Numbers,
    groups: _Groups,
    short: list[int],
    batch_size: int,
    max_share: float,
) -> Sides:
    """Fill the short sides. A group that would leak stays in training, and another is tried."""
    is_training = homes == TRAIN
    sizes = np.bincount(groups.of_rows[is_training], minlength=len(groups.positions))
    distances = {VALID: groups.positions, TEST: 1 - groups.positions}
    most = max(int(max_share * sizes.sum()), 2 * batch_size)
    stays = np.zeros(len(sizes), bool)
    for _ in range(_MAX_ATTEMPTS):
        group_sides = np.full(len(sizes), TRAIN)
        for side in short:
            chosen = _choose(
                np.flatnonzero((group_sides == TRAIN) & ~stays & (sizes > 0)),
                sizes,
                distances[side],
                needed=batch_size - int((homes == side).sum()),
                most=min(most, int(sizes[group_sides == TRAIN].sum()) - batch_size),
            )
            group_sides[chosen] = side
        sides = np.where(is_training, group_sides[groups.of_rows], homes)
        leaking = _leaking(table, earlier, sides) & is_training
        if not leaking.any():
            break
        stays[groups.of_rows[leaking]] = True
    sides[is_training & stays[groups.of_rows]] = TRAIN
    while (leaking := _leaking(table, earlier, sides) & is_training).any():
        sides[is_training & np.isin(groups.of_rows, groups.of_rows[leaking])] = TRAIN
    by_position = np.full(len(sizes), TRAIN)
    for side in short:
        by_position[distances[side] < _SHARE] = side
    displaced = is_training & (sides != by_position[groups.of_rows])
    return Sides(of_rows=_without_leaks(table, earlier, sides), displaced=int(displaced.sum()))


def _choose(
    candidates: Numbers, sizes: Numbers, distances: NDArray[np.float64], *, needed: int, most: int
) -> list[int]:
    """Take the groups in a side's tenth, and then the nearest others until it has a batch.

    Args:
        needed: How many rows the side lacks. If it cannot get them, it gets none.
        most: How many rows it may get.
    """
    chosen = []
    taken = 0
    for group in candidates[distances[candidates].argsort()].tolist():
        if taken >= needed and distances[group] >= _SHARE:
            break
        if taken + sizes[group] <= most:
            chosen.append(group)
            taken += sizes[group]
    return chosen if taken >= needed else []


def _leaking(table: RowHashes, earlier: RowHashes, sides: Numbers) -> Mask:
    is_training = sides == TRAIN
    training = np.concatenate([table[is_training], earlier[is_training[earlier[:, INDEX]]]])
    is_test = sides == TEST
    leaking: Mask = leaks(table, training) & ((sides == VALID) | is_test)
    validation = table[(sides == VALID) & ~leaking]
    leaking |= seen_in_validation(table, validation, training) & is_test
    return leaking


def _without_leaks(table: RowHashes, earlier: RowHashes, sides: Numbers) -> Numbers:
    return np.where(_leaking(table, earlier, sides), LEFT_OUT, sides)


def _group(
    table: RowHashes, earlier: RowHashes, records: Numbers, columns: tuple[int, ...]
) -> _Groups:
    """Link the rows that share a record, or a hash in one of the columns.

    What very many rows share, such as a greeting or "Write a poem", links nothing.
    """
    exchanges = np.concatenate([earlier, table])
    owners = exchanges[:, INDEX]
    most = max(_MAX_SHARE * len(table), 3)
    is_own_record = _count_equal(records) <= most
    links = [(np.flatnonzero(is_own_record), records[is_own_record])]
    keys = table[:, WHOLE].copy()
    for column in columns:
        hashes = exchanges[:, column]
        counts = _count_equal(hashes)
        is_rare = counts <= most
        if column == LAST_EXCHANGE:
            is_rare &= (hashes != TOO_SHORT) & (counts <= _MAX_REPEATS)
        links.append((owners[is_rare], hashes[is_rare]))
        if column in (PROMPT, TURNS):
            rows, first = np.unique(owners[is_rare], return_index=True)
            keys[rows] = hashes[is_rare][first]  # A chat goes by its opening, so that it may grow.
    groups = _connected(len(table), links)
    least = np.full(len(table), np.iinfo(np.int64).max)
    np.minimum.at(least, groups, keys)
    # The least of several hashes is small, but its low bits are still uniform.
    return _Groups(of_rows=groups, positions=(least % 2**32) / 2**32)


def _count_equal(values: Numbers) -> Numbers:
    _, classes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[classes]


def _connected(count: int, links: list[tuple[Numbers, Numbers]]) -> Numbers:
    """Give one number to all the rows that a chain of equal keys links.

    Args:
        links: Pairs of arrays: rows, and a key for each.
    """
    parents = list(range(count))

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for rows, keys in links:
        _, first, classes = np.unique(keys, return_index=True, return_inverse=True)
        partners = rows[first][classes]
        differs = rows != partners
        for row, partner in zip(rows[differs].tolist(), partners[differs].tolist(), strict=True):
            parents[root(row)] = root(partner)
    return np.array([root(row) for row in range(count)], np.int64)
