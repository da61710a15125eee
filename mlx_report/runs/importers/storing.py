"""Imported runs into a folder, each once.

Whether a run that is being imported is one that was imported before.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec

from mlx_report.runs.events import End, Entry, Report, Start, encode
from mlx_report.runs.history import read_history
from mlx_report.runs.importers.imported_run import EARLIEST_DATE, MEAN_OF_SETS, ImportedRun
from mlx_report.runs.layout import (
    HEADER_FILE,
    RUNS_DIR,
    Header,
    create_header,
    journal_path,
    read_header,
)
from mlx_report.runs.run import StoredRun
from mlx_report.runs.search import open_runs
from mlx_report.runs.summary import figures_to_store
from mlx_report.utils.files import remove_path, write_bytes, write_json
from mlx_report.utils.formatting import escape_surrogates
from mlx_report.utils.limits import MAX_STEP
from mlx_report.utils.messages import UsageError
from mlx_report.utils.metrics import infer_mode
from mlx_report.utils.system.secrets import Masker
from mlx_report.utils.training_callback import Status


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
    def of_stored(cls, run: StoredRun) -> Self:
        results = _results((each.step, each.values) for each in run.records())
        began, facts = next((each.time for each in run.records()), None), run.environment
        has_died = bool(facts.get("has_died"))
        return cls(results, facts.get("source"), began, run.config, run.status, has_died)

    @classmethod
    def of_imported(cls, run: ImportedRun, path: str | None) -> Self:
        results = _results(point[:2] for point in run.points)
        began = run.points[0].time if run.points else None
        # A log states its settings at its start. A Trainer's state has those of its last resume.
        settings = Masker().mask_settings(run.config) if run.trainer else {}
        return cls(results, path, began, settings, run.status, run.has_died)

    def twin_among(self, earlier: dict[StoredRun, Self]) -> StoredRun | None:
        def closeness(run: StoredRun) -> tuple[bool, int]:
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
    return list(map(str, [each for each in every if infer_mode(each[1])] or every))


class Stored(NamedTuple):
    """The run that an import has made or found."""

    run: StoredRun
    note: str  # if an earlier import had made it


def store_runs(runs: list[ImportedRun], source: str, name: str, log_dir: Path) -> list[Stored]:
    """A run that is there already is left alone or, if its source has grown, brought up to date."""
    if not all(0 <= point.step <= MAX_STEP for run in runs for point in run.points):
        raise UsageError(f"{source} has a step that is not from 0 to {MAX_STEP:,}")
    found = (
        run
        for run in open_runs(log_dir / RUNS_DIR, StoredRun)[0]
        if "imported_from" in run.environment
    )
    earlier = {run: Traits.of_stored(run) for run in found}
    path = escape_surrogates(str(Path(source).resolve())) if Path(source).exists() else None
    stored = []
    for number, imported in enumerate(runs, 1):
        own = Traits.of_imported(imported, path)
        twin = own.twin_among(earlier)
        if twin is None:
            own_name = f"{name}-{imported.name or number}" if runs[1:] else name
            header = create_header(escape_surrogates(own_name), None, {}, {})
            folder, note = log_dir / RUNS_DIR / header.id, ""
        else:
            is_same = earlier.pop(twin).results == own.results
            if is_same and _says_all(twin, imported):
                stored.append(Stored(twin, "imported before"))
                continue
            header = read_header(twin.path)
            folder, note = twin.path, "updated" if is_same else "extended"
        stored.append(Stored(_write(imported, source, path, folder, header), note))
    return stored


def _says_all(run: StoredRun, imported: ImportedRun) -> bool:
    has_the_saves = len(run.environment.get("saved", ())) >= len(imported.saved)
    has_the_objective = imported.objective in (None, run.objective)
    if run.objective is not None and run.objective.key == MEAN_OF_SETS:
        has_the_objective = imported.objective == run.objective  # 0.3 averaged any losses.
    return run.status == imported.status and has_the_saves and has_the_objective


def _write(
    imported: ImportedRun, source: str, path: str | None, folder: Path, header: Header
) -> StoredRun:
    masker, now = Masker(), time.time()
    times = [
        point.time for point in imported.points if point.time is not None and 0 <= point.time < 1e11
    ]
    has_times = bool(times) and len(times) == len(imported.points)
    has_dates = has_times and min(times) > EARLIEST_DATE
    length = max(times) if has_times else 0
    began, origin = (min(times), 0) if has_dates else (now - length, now - length)
    saved = {str(step): escape_surrogates(path) for step, path in sorted(imported.saved.items())}
    environment = {"imported_from": escape_surrogates(source), "has_times": has_times}
    environment |= {"trainer": imported.trainer, "saved": saved, "source": path}
    environment |= {"has_died": imported.has_died}
    header = msgspec.structs.replace(
        header,
        config=masker.mask_settings(imported.config),
        environment=masker.mask_settings(environment),
        objective=imported.objective,
    )
    entries: list[Entry] = [Start(time=began, locked=False)]
    entries += [
        Report(step, origin + (at or 0) if has_times else now, values)
        for step, values, at in imported.points
    ]
    reason = imported.reason and escape_surrogates(masker.mask_text(imported.reason))
    end = End(imported.status, reason, time=entries[-1].time)
    lines, journal = b"".join(map(encode, entries)), journal_path(folder, 0)
    remove_path(folder / "delivered")  # Receipts count the bytes of the journal that is replaced.
    write_bytes(journal, lines + encode(end))
    end.summary = figures_to_store(read_history(journal), header)
    write_bytes(journal, lines + encode(end))
    write_json(folder / HEADER_FILE, header)
    return StoredRun(folder)
