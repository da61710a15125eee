"""Rows of named numbers, stored flat, and read back one key at a time."""

from array import array
from collections import defaultdict
from itertools import chain, count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlx_report.core.arrays import Floats
from mlx_report.store.events import Values

Indices = NDArray[np.intp]


class _Index(NamedTuple):
    """Where to find each key's numbers."""

    starts: Indices  # where each row's numbers begin
    places: dict[str, list[tuple[Indices, int]]]  # a key's rows, and its position in them


class Columns:
    """Adding rows takes no Python loop over them, which is what makes long journals quick."""

    def __init__(self) -> None:
        self._layouts: dict[tuple[str, ...], int] = defaultdict(count().__next__)
        self._layout_of_row, self._numbers = array("q"), array("d")
        self._index: _Index | None = None

    def __len__(self) -> int:
        return len(self._layout_of_row)

    def extend(self, rows: list[Values]) -> None:
        self._layout_of_row.fromlist(list(map(self._layouts.__getitem__, map(tuple, rows))))
        self._numbers.fromlist(list(chain.from_iterable(map(dict.values, rows))))
        self._index = None

    def keys(self) -> list[str]:
        """In order of first use."""
        return list(self._indexed().places)

    def column(self, key: str) -> tuple[Indices, Floats]:
        """The rows that have a key, counted from 0 but not in order, and their values."""
        starts, places = self._indexed()
        found = places.get(key, [(np.empty(0, np.intp), 0)])
        at = np.concatenate([starts[rows] + position for rows, position in found])
        return np.concatenate([rows for rows, _ in found]), np.frombuffer(self._numbers)[at]

    def _indexed(self) -> _Index:
        if self._index is None:
            layouts = np.array(self._layout_of_row, np.intp)
            widths = np.array([len(keys) for keys in self._layouts], np.intp)[layouts]
            groups = np.split(layouts.argsort(kind="stable"), np.bincount(layouts).cumsum())
            places = defaultdict(list)
            for keys, rows in zip(self._layouts, groups, strict=False):
                for position, key in enumerate(keys):
                    places[key].append((rows, position))
            self._index = _Index(widths.cumsum() - widths, dict(places))
        return self._index
