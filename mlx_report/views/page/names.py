"""Names that fit a table on a phone."""

import re
from itertools import takewhile

_FITS = 24


def short_names(names: list[str]) -> list[str]:
    """Long names without the words at either end that all of them have."""
    if len(set(names)) < 2 or max(map(len, names)) <= _FITS:
        return names
    words = [re.findall(r"[^-_/ ]+[-_/ ]*|[-_/ ]+", name) for name in names]
    fewest = min(map(len, words))
    start = min(_in_common(words), fewest - 1)
    end = min(_in_common([each[::-1] for each in words]), fewest - 1 - start)
    kept = ("".join(each[start : len(each) - end]).rstrip("-_/ ") for each in words)
    before, after = "…" if start else "", "…" if end else ""
    return [f"{before}{name}{after}" for name in kept]


def _in_common(words: list[list[str]]) -> int:
    """How many, from the start."""
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*words, strict=False))))
