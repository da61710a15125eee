"""A journal in memory, as columns."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import Floats
from .entries import Entry


class Curve(NamedTuple):
    """One key's points, in order of step."""

    steps: NDArray[np.int64]
    values: Floats
    times: Floats

    def where(self, keep: NDArray[np.bool_] | NDArray[np.intp] | slice) -> "Curve":
        return Curve(self.steps[keep], self.values[keep], self.times[keep])

    def finite(self) -> "Curve":
        return self.where(np.isfinite(self.values))


_LINE, _STEP, _TIME, _FIRST_VALUE = range(4)


class History:
    """Reports with the same keys share a table, so that a line costs one append."""

    def __init__(self) -> None:
        self._tables: dict[tuple[str, ...], array[float]] = defaultdict(lambda: array("d"))
        self._columns: dict[str, list[tuple[tuple[str, ...], int]]] = defaultdict(list)
        self._indexed = 0
        self._samples: set[str] = set()
        self._resumes: list[tuple[int, int]] = []  # line, last step kept
        self._lines = 0
        self.media: dict[str, dict[int, Entry]] = defaultdict(dict)

    def add(self, entries: Iterable[Entry]) -> None:
        tables, line = self._tables, self._lines
        for entry in entries:
            line += 1
            if "event" not in entry:
                step = entry["step"]
                if "media" in entry:
                    for key, description in entry["media"].items():
                        self.media[key][step] = description
            elif entry["event"] == "system":
                step = entry["seconds"]
                self._samples.update(entry["values"])
            else:
                if entry["event"] == "resume":
                    self._roll_back(line, entry["step"])
                continue
            values = entry["values"]
            tables[tuple(values)].fromlist([line, step, entry["time"], *values.values()])
        self._lines = line
        for keys in list(tables)[self._indexed :]:
            for column, key in enumerate(keys, _FIRST_VALUE):
                self._columns[key].append((keys, column))
        self._indexed = len(tables)

    def _roll_back(self, line: int, kept: int) -> None:
        self._resumes.append((line, kept))
        for key, by_step in self.media.items():
            self.media[key] = {step: item for step, item in by_step.items() if step <= kept}

    def keys(self) -> list[str]:
        return list(self._columns)

    def is_sample(self, key: str) -> bool:
        """Whether the key's steps are seconds, as they are for the machine's samples."""
        return key in self._samples

    def curve(self, key: str) -> Curve:
        """Where a step was reported twice, the later value counts."""
        parts = [
            np.frombuffer(self._tables[keys])
            .reshape(-1, _FIRST_VALUE + len(keys))
            .T[[_LINE, _STEP, _TIME, column]]
            for keys, column in self._columns.get(key, [])
        ]
        points = parts[0] if len(parts) == 1 else np.hstack([np.empty((4, 0)), *parts])
        if not self.is_sample(key):
            for line, kept in self._resumes:
                points = points[:, (points[_LINE] > line) | (points[_STEP] <= kept)]
        if np.any(points[_STEP, 1:] <= points[_STEP, :-1]):
            points = points[:, np.lexsort((points[_LINE], points[_STEP]))]
            points = points[:, np.append(points[_STEP, 1:] != points[_STEP, :-1], True)]
        return Curve(points[_STEP].astype(np.int64), points[_FIRST_VALUE], points[_TIME])
