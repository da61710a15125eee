"""What texts, lists of tokens or rows have in common."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

_FEWEST_OF_A_KIND = 8


def common_prefix_length(*sequences: Sequence[object]) -> int:
    """Of the start that all of them have."""
    for length, items in enumerate(zip(*sequences, strict=False)):
        if items.count(items[0]) < len(items):
            return length
    return min(map(len, sequences), default=0)


def group_indices(kinds: Sequence[Hashable]) -> list[list[int]]:
    """The places of each kind. Those of rare kinds go together."""
    counts, groups = Counter(kinds), defaultdict(list)
    for at, kind in enumerate(kinds):
        groups[kind if counts[kind] >= _FEWEST_OF_A_KIND else None].append(at)
    return list(groups.values())
