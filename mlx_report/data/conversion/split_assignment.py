"""Assign rows to the train, valid and test splits, with no prompt in two of them.

Rows that belong together form a group. A hash of its prompt gives each group a position from 0
to 1, and the tenths at the two ends are held out. So a prompt's split depends neither on
its answer nor on the other rows.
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
    find_leaks,
    find_validation_overlap,
)
from mlx_report.data.rows import TOO_SHORT

IntArray = NDArray[np.int64]
TRAIN, VALID, TEST, DROPPED = range(4)
_HELD_OUT_SHARE = 0.1
_MAX_SHARE = 0.2  # of the rows in a held-out split, and of those that one prompt may link
_LAST_RESORT_SHARE = 0.4  # of the rows in a held-out split, if no smaller one can be made
_MAX_REPEATS = 20  # A last exchange that comes more often is a common phrase.
_MAX_ATTEMPTS = 8
# The hashes that link rows. A later set is used only if the earlier leave nothing to hold out.
_LINK_COLUMNS = ((PROMPT, TURNS, LAST_EXCHANGE), (PROMPT, TURNS), (PROMPT, EXCHANGE), (EXCHANGE,))


@dataclass(frozen=True, kw_only=True)
class SplitAssignment:
    """The split of each row, and how many rows are not where their position would put them."""

    by_row: IntArray
    displaced: int


@dataclass(frozen=True, kw_only=True)
class _RowGroups:
    """The group of each row, and each group's position from 0 to 1."""

    by_row: IntArray
    positions: NDArray[np.float64]


def assign_splits(
    table: RowHashes,
    earlier: RowHashes,
    original_splits: IntArray,
    record_ids: IntArray,
    batch_size: int,
) -> SplitAssignment:
    """Choose each row's split. A held-out split with less than a batch is filled from training.

    Args:
        table: The hashes of the rows, whose `INDEX` counts from 0.
        earlier: The hashes of each chat up to its earlier answers, in order.
        original_splits: The splits that the rows are in now.
        record_ids: Rows that came from the same record stay together.
    """
    original_splits = _drop_leaking_rows(table, earlier, original_splits)
    is_held_out = (original_splits == VALID) | (original_splits == TEST)
    training_prompts = table[original_splits == TRAIN, PROMPT]
    has_trained_prompt = is_held_out & np.isin(table[:, PROMPT], training_prompts)
    # These have generic prompts, so they are not leaks. Drop them too if they can be spared.
    if 2 * has_trained_prompt.sum() < is_held_out.sum():
        original_splits[has_trained_prompt] = DROPPED
    short_splits = [
        split_id for split_id in (VALID, TEST) if (original_splits == split_id).sum() < batch_size
    ]
    assignment = SplitAssignment(by_row=original_splits, displaced=0)
    num_unfilled = len(short_splits)
    for max_share, columns in product((_MAX_SHARE, _LAST_RESORT_SHARE), _LINK_COLUMNS):
        if not num_unfilled:
            break
        groups = _group_rows(table, earlier, record_ids, columns)
        attempt = _hold_out(
            table,
            earlier,
            original_splits,
            groups,
            short_splits=short_splits,
            batch_size=batch_size,
            max_share=max_share,
        )
        still_short = sum(
            (attempt.by_row == split_id).sum() < batch_size for split_id in short_splits
        )
        if still_short < num_unfilled:
            assignment = attempt
            num_unfilled = still_short
    assigned = assignment.by_row
    if (assigned == TEST).sum() < batch_size:
        assigned[assigned == TEST] = VALID
    return assignment


def assign_all_to_training(table: RowHashes, original_splits: IntArray) -> SplitAssignment:
    """Put every usable row into training, except held-out rows that an earlier split has too."""
    assigned = np.where(original_splits == TRAIN, TRAIN, DROPPED)
    for split_id in (VALID, TEST):
        is_new = ~np.isin(table[:, WHOLE], table[assigned == TRAIN, WHOLE])
        assigned[(original_splits == split_id) & is_new] = TRAIN
    return SplitAssignment(by_row=assigned, displaced=0)


def _hold_out(
    table: RowHashes,
    earlier: RowHashes,
    original_splits: IntArray,
    groups: _RowGroups,
    *,
    short_splits: list[int],
    batch_size: int,
    max_share: float,
) -> SplitAssignment:
    """Move groups of rows from training to the held-out splits that have less than a batch.

    A group that would leak stays in training, and another is tried.
    """
    is_training = original_splits == TRAIN
    sizes = np.bincount(groups.by_row[is_training], minlength=len(groups.positions))
    distances = {VALID: groups.positions, TEST: 1 - groups.positions}
    max_rows = max(int(max_share * sizes.sum()), 2 * batch_size)
    stays_in_training = np.zeros(len(sizes), bool)
    for _ in range(_MAX_ATTEMPTS):
        group_splits = np.full(len(sizes), TRAIN)
        for split_id in short_splits:
            chosen = _choose_groups(
                np.flatnonzero((group_splits == TRAIN) & ~stays_in_training & (sizes > 0)),
                sizes,
                distances[split_id],
                needed=batch_size - int((original_splits == split_id).sum()),
                max_rows=min(max_rows, int(sizes[group_splits == TRAIN].sum()) - batch_size),
            )
            group_splits[chosen] = split_id
        assigned = np.where(is_training, group_splits[groups.by_row], original_splits)
        leaking = _find_leaking_rows(table, earlier, assigned) & is_training
        if not leaking.any():
            break
        stays_in_training[groups.by_row[leaking]] = True
    assigned[is_training & stays_in_training[groups.by_row]] = TRAIN
    while (leaking := _find_leaking_rows(table, earlier, assigned) & is_training).any():
        assigned[is_training & np.isin(groups.by_row, groups.by_row[leaking])] = TRAIN
    by_position = np.full(len(sizes), TRAIN)
    for split_id in short_splits:
        by_position[distances[split_id] < _HELD_OUT_SHARE] = split_id
    displaced = is_training & (assigned != by_position[groups.by_row])
    return SplitAssignment(
        by_row=_drop_leaking_rows(table, earlier, assigned), displaced=int(displaced.sum())
    )


def _choose_groups(
    candidates: IntArray,
    sizes: IntArray,
    distances: NDArray[np.float64],
    *,
    needed: int,
    max_rows: int,
) -> list[int]:
    """Choose the groups whose position is in a split's 10%, then the nearest until it has enough.

    Args:
        needed: How many rows the split lacks. If it cannot get them, it gets none.
        max_rows: How many rows it may get.
    """
    chosen = []
    taken = 0
    for group in candidates[distances[candidates].argsort()].tolist():
        if taken >= needed and distances[group] >= _HELD_OUT_SHARE:
            break
        if taken + sizes[group] <= max_rows:
            chosen.append(group)
            taken += sizes[group]
    return chosen if taken >= needed else []


def _find_leaking_rows(table: RowHashes, earlier: RowHashes, assigned: IntArray) -> Mask:
    """Return a mask of the held-out rows that leak from training or, for test, validation."""
    is_training = assigned == TRAIN
    training = np.concatenate([table[is_training], earlier[is_training[earlier[:, INDEX]]]])
    is_test = assigned == TEST
    leaking: Mask = find_leaks(table, training) & ((assigned == VALID) | is_test)
    validation = table[(assigned == VALID) & ~leaking]
    leaking |= find_validation_overlap(table, validation, training) & is_test
    return leaking


def _drop_leaking_rows(table: RowHashes, earlier: RowHashes, assigned: IntArray) -> IntArray:
    return np.where(_find_leaking_rows(table, earlier, assigned), DROPPED, assigned)


def _group_rows(
    table: RowHashes, earlier: RowHashes, record_ids: IntArray, columns: tuple[int, ...]
) -> _RowGroups:
    """Group the rows that share a record, or a hash in one of the columns.

    What very many rows share, such as a greeting or "Write a poem", links nothing.
    """
    exchanges = np.concatenate([earlier, table])
    row_indices = exchanges[:, INDEX]
    max_rows = max(_MAX_SHARE * len(table), 3)
    is_small_record = _count_equal(record_ids) <= max_rows
    links = [(np.flatnonzero(is_small_record), record_ids[is_small_record])]
    keys = table[:, WHOLE].copy()
    for column in columns:
        hashes = exchanges[:, column]
        counts = _count_equal(hashes)
        is_rare = counts <= max_rows
        if column == LAST_EXCHANGE:
            is_rare &= (hashes != TOO_SHORT) & (counts <= _MAX_REPEATS)
        links.append((row_indices[is_rare], hashes[is_rare]))
        if column in (PROMPT, TURNS):
            rows, first = np.unique(row_indices[is_rare], return_index=True)
            keys[rows] = hashes[is_rare][first]  # A longer chat keeps its first prompt's split.
    groups = _find_connected_components(len(table), links)
    min_keys = np.full(len(table), np.iinfo(np.int64).max)
    np.minimum.at(min_keys, groups, keys)
    # The least of several hashes is small, but its low bits are still uniform.
    return _RowGroups(by_row=groups, positions=(min_keys % 2**32) / 2**32)


def _count_equal(values: IntArray) -> IntArray:
    """Return how often each item's value occurs in the array."""
    _, classes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[classes]


def _find_connected_components(count: int, links: list[tuple[IntArray, IntArray]]) -> IntArray:
    """Give one number to all the rows that a chain of equal keys links.

    Args:
        links: Pairs of arrays: rows, and a key for each.
    """
    parents = list(range(count))

    def find_root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for rows, keys in links:
        _, first, classes = np.unique(keys, return_index=True, return_inverse=True)
        partners = rows[first][classes]
        differs = rows != partners
        for row, partner in zip(rows[differs].tolist(), partners[differs].tolist(), strict=True):
            parents[find_root(row)] = find_root(partner)
    return np.array([find_root(row) for row in range(count)], np.int64)
