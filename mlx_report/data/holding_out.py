"""Sharing rows out to training, validation and test, with no prompt on two sides."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from .leaks import ANSWER, EXCHANGE, INDEX, PROMPT, WHOLE, RowHashes, leaks, seen_in_validation

Mask = NDArray[np.bool_]
Numbers = NDArray[np.int64]
TRAIN, VALID, TEST, LEFT_OUT = range(4)
_SHARE, _MOST_ROWS = 0.1, 1000
_STAYS = -1  # the group that is never held out


def share_out(
    table: RowHashes, sides: Numbers, records: Numbers, batch_size: int, *, by_label: bool
) -> Numbers:
    """Each row's side. A held-out side with less than a batch is filled from training.

    Args:
        sides: Where the rows are now.
        records: Rows that came from the same record stay together.
        by_label: The answers are labels, and each is wanted on every side.
    """
    sides = _without_leaks(table, sides, sides, LEFT_OUT)
    is_held_out = (sides == VALID) | (sides == TEST)
    is_asked = is_held_out & np.isin(table[:, PROMPT], table[sides == TRAIN, PROMPT])
    if 2 * is_asked.sum() < is_held_out.sum():  # Their prompts are common, and they can be spared.
        sides[is_asked] = LEFT_OUT
    before = sides.copy()
    wanted = max(min(int(_SHARE * (sides == TRAIN).sum()), _MOST_ROWS), batch_size)
    labels = table[:, ANSWER] if by_label else np.zeros(len(table), np.int64)
    short = [side for side in (VALID, TEST) if (sides == side).sum() < batch_size]
    for groups, largest in _ways_to_group(table, sides == LEFT_OUT, records):
        for side in short:
            present = int((sides == side).sum())
            if present < batch_size <= (sides == TRAIN).sum() - (wanted - present):
                own = np.flatnonzero(sides == TRAIN)
                sizes = wanted - present, max(wanted, int(largest * len(own)))
                chosen = _choose(groups[own], labels[own], table[own, WHOLE], *sizes)
                sides[own[chosen]] = side
        sides = _without_leaks(table, sides, before, TRAIN)
    if (sides == TEST).sum() < batch_size:
        sides[sides == TEST] = VALID
    return sides


def _ways_to_group(
    table: RowHashes, dropped: Mask, records: Numbers
) -> Iterator[tuple[Numbers, float]]:
    """The safest first, each with the largest share of the rows that a group may be."""
    yield _groups([records, table[:, PROMPT], table[:, EXCHANGE]]), 0.2
    # A prompt that opens very many rows is a template, and those can go one by one.
    yield _groups([records, table[:, WHOLE], table[:, EXCHANGE]]), 0.2
    yield _groups([records, table[:, PROMPT]]), 0.34
    # All chats may open with the same greeting. The one that has its row stays in training.
    apart = np.where(dropped, table[:, INDEX], table[:, PROMPT])
    groups = _groups([records, apart])
    has_the_greeting = np.isin(
        groups, groups[np.isin(table[:, WHOLE], table[dropped, WHOLE]) & ~dropped]
    )
    yield np.where(has_the_greeting, _STAYS, groups), 0.2


def _without_leaks(table: RowHashes, sides: Numbers, before: Numbers, moved_to: int) -> Numbers:
    """A held-out row that leaks is left out or, if it was taken from training, `moved_to` there."""
    sides = sides.copy()
    while True:
        training, is_test = table[sides == TRAIN], sides == TEST
        leaking = leaks(table, training) & ((sides == VALID) | is_test)
        leaking |= seen_in_validation(table, table[(sides == VALID) & ~leaking], training) & is_test
        if not leaking.any():
            return sides
        sides[leaking] = np.where(before[leaking] == TRAIN, moved_to, LEFT_OUT)


def _groups(keys: list[Numbers]) -> Numbers:
    """One number for all the rows that any chain of equal keys links."""
    classes = [np.unique(key, return_inverse=True)[1] for key in keys]
    groups, before = np.arange(len(keys[0])), None
    while before is None or (groups != before).any():
        before = groups
        for of_row in classes:
            least = np.full(len(groups), len(groups))
            np.minimum.at(least, of_row, groups)
            groups = least[of_row]
        groups = groups[groups]
    return groups


def _choose(groups: Numbers, labels: Numbers, hashes: Numbers, wanted: int, largest: int) -> Mask:
    """Whole groups of about so many rows, by content. Each label keeps a row in training."""
    order = hashes.argsort()
    _, firsts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    candidates = [
        (int(groups[order[first]]), int(labels[order[first]]), int(size))
        for first, size in sorted(zip(firsts, sizes, strict=True))
        if size <= largest and groups[order[first]] != _STAYS
    ]
    rows = Counter(labels.tolist())
    taken, chosen = Counter[int](), set[int]()

    def take(group: int, label: int, size: int) -> None:
        if group not in chosen and rows[label] > taken[label] + size:
            chosen.add(group)
            taken[label] += size

    for group, label, size in candidates:  # each label's share
        if taken[label] + size <= wanted * rows[label] / len(groups):
            take(group, label, size)
    smallest_first = sorted(candidates, key=lambda each: each[2])
    for group, label, size in smallest_first:
        if not taken[label]:
            take(group, label, size)
    for group, label, size in smallest_first:
        if taken.total() >= wanted:
            break
        take(group, label, size)
    return np.isin(groups, list(chosen))
