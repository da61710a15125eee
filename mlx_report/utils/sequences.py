"""Compare and group sequences, such as texts, lists of tokens or rows."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

_MIN_GROUP_SIZE = 8


def common_prefix_length(*sequences: Sequence[object]) -> int:
    """Return the length of the longest prefix that all the sequences share."""
    for length, items in enumerate(zip(*sequences, strict=False)):
        if items.count(items[0]) < len(items):
            return length
    return min(map(len, sequences), default=0)


def group_indices(kinds: Sequence[Hashable]) -> list[list[int]]:
    """Group the indices of equal values. All rare values go into a single group."""
    counts = Counter(kinds)
    groups = defaultdict(list)
    for index, kind in enumerate(kinds):
        group_key = kind if counts[kind] >= _MIN_GROUP_SIZE else None
        groups[group_key].append(index)
    return list(groups.values())
