"""Where a journal has `eval`'s results. All are kept, and a curve has those of one basis."""

import copy
from collections.abc import Iterable
from typing import Self

from mlx_report.core.metrics import ENOUGH_EXAMPLES
from mlx_report.store.events import Scored


class Evaluations:
    """Each kind of result has a leading basis: of its first source, the one with most examples."""

    def __init__(self) -> None:
        self._pairs: list[tuple[int, Scored]] = []  # each with the row of the report that follows
        self._preferred: frozenset[str | None] = frozenset()

    def add(self, row: int, scored: Scored) -> None:
        self._pairs.append((row, scored))

    def roll_back(self, step: int) -> None:
        self._pairs = [pair for pair in self._pairs if pair[1].step <= step]

    def preferring(self, sources: Iterable[str | None]) -> Self:
        """The same, with these sources ahead of later ones."""
        view = copy.copy(self)
        view._preferred = frozenset(sources)
        return view

    def sources(self, kind: str | None = None) -> list[str | None]:
        """The latest first, among those with enough examples to judge by."""
        sizes: dict[str | None, int] = {}
        for _, scored in reversed(self._pairs):
            if kind in (None, scored.kind):
                size = min(_examples(scored), ENOUGH_EXAMPLES)
                sizes[_source(scored)] = max(sizes.get(_source(scored), 0), size)
        return sorted(sizes, key=lambda source: (source not in self._preferred, -sizes[source]))

    def by_step(self, kind: str) -> dict[int, Scored]:
        """Those of the leading basis."""
        return {scored.step: scored for _, scored in self._leading(kind)}

    def rows(self, kind: str) -> list[int]:
        """The reports of the leading basis."""
        return [row for row, _ in self._leading(kind)]

    def _leading(self, kind: str) -> list[tuple[int, Scored]]:
        source = self.sources(kind)[:1]
        own = [pair for pair in self._pairs if pair[1].kind == kind and _source(pair[1]) in source]
        fullest = max((scored for _, scored in reversed(own)), key=_examples, default=None)
        return [pair for pair in own if fullest and pair[1].basis == fullest.basis]


def _source(scored: Scored) -> str | None:
    return scored.source or scored.basis


def _examples(scored: Scored) -> int:
    return scored.examples or ENOUGH_EXAMPLES  # Version 0.2 did not count them.
