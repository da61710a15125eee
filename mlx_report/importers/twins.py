"""Whether a run that is being imported is one that was imported before."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from mlx_report.core.objective import usual_mode
from mlx_report.core.status import Status
from mlx_report.importers.imported_run import EARLIEST_DATE, ImportedRun
from mlx_report.importers.sets import MEAN_OF_SETS
from mlx_report.store.run import Run
from mlx_report.system.secrets import Masker


@dataclass(frozen=True)
class Traits:
    """What tells runs apart. A rerun with the same seed begins with the same results.

    Attributes:
        path: Of the source, unless that was a stream.
        began: The time of the first report.
        settings: Those that cannot change as the source grows.
    """

    results: list[str]
    path: str | None
    began: float | None
    settings: dict[str, Any]
    status: Status
    has_died: bool

    @classmethod
    def of_stored(cls, run: Run) -> Self:
        results = _results((each.step, each.values) for each in run.records())
        began, facts = next((each.time for each in run.records()), None), run.environment
        has_died = bool(facts.get("has_died"))
        return cls(results, facts.get("source"), began, run.config, run.status, has_died)

    @classmethod
    def of_imported(cls, run: ImportedRun, path: str | None) -> Self:
        results = _results(point[:2] for point in run.points)
        began = run.points[0].time if run.points else None
        # A log states its settings at its start. A Trainer's state has those of its last resume.
        settings = Masker().settings(run.config) if run.trainer else {}
        return cls(results, path, began, settings, run.status, run.has_died)

    def twin_among(self, earlier: dict[Run, Self]) -> Run | None:
        def closeness(run: Run) -> tuple[bool, int]:
            return earlier[run].results == self.results, len(earlier[run].results)

        alike = (run for run, traits in earlier.items() if self._could_be(traits))
        return max(alike, key=closeness, default=None)

    def _could_be(self, known: Self) -> bool:
        if any(known.settings.get(name, value) != value for name, value in self.settings.items()):
            return False
        if known.path != self.path:  # Only a copy can be the same run.
            return (
                bool(self.results) and known.results == self.results and known.status == self.status
            )
        if (self.began or 0) > EARLIEST_DATE:  # A restart may have taken back later results.
            return known.began == self.began and known.results[:1] == self.results[:1]
        if self.path is None or known.has_died:
            return known.results == self.results
        return known.results == self.results[: len(known.results)]


def _results(points: Iterable[tuple[int, dict[str, float]]]) -> list[str]:
    """Without speeds and counts, which a longer log corrects, unless there is nothing else."""
    every = [(step, key, float(v)) for step, values in points for key, v in values.items()]
    every = [each for each in every if each[1] != MEAN_OF_SETS]  # Earlier versions did not add it.
    return list(map(str, [each for each in every if usual_mode(each[1])] or every))
