"""What texts, or lists of tokens, have in common."""

from collections.abc import Sequence


def shared_length(*sequences: Sequence[object]) -> int:
    """Of the start that all of them have."""
    for length, items in enumerate(zip(*sequences, strict=False)):
        if items.count(items[0]) < len(items):
            return length
    return min(map(len, sequences), default=0)
