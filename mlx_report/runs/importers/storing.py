"""Store imported runs in a log folder, and recognize those that were imported before."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec

from mlx_report.runs.events import End, Entry, Report, Start, encode
from mlx_report.runs.history import read_history
from mlx_report.runs.importers.imported_run import (
    MEAN_LOSS_KEY,
    MIN_UNIX_TIME,
    ImportedReport,
    ImportedRun,
)
from mlx_report.runs.layout import (
    HEADER_FILE,
    RUNS_DIR,
    Header,
    create_header,
    get_journal_path,
    read_header,
)
from mlx_report.runs.records import Record
from mlx_report.runs.run import StoredRun
from mlx_report.runs.search import open_runs
from mlx_report.runs.summary import compute_stored_summary
from mlx_report.utils.files import remove_path, write_bytes, write_json
from mlx_report.utils.formatting import escape_surrogates
from mlx_report.utils.limits import MAX_STEP
from mlx_report.utils.messages import UsageError
from mlx_report.utils.metrics import infer_mode
from mlx_report.utils.system.secrets import Masker
from mlx_report.utils.training_callback import Status

_MAX_UNIX_TIME = 1e11


@dataclass(frozen=True, kw_only=True)
class _RunSignature:
    """The facts that tell imported runs apart.

    Results alone are not enough, since a rerun with the same seed begins with the same ones.

    Attributes:
        results: The run's steps, keys and values, as text.
        path: The path of the source, unless that was a stream.
        first_time: The time of the first report.
        settings: The settings that cannot change as the source grows.
    """

    results: list[str]
    path: str | None
    first_time: float | None
    settings: dict[str, Any]
    status: Status
    has_died: bool

    @classmethod
    def from_stored(cls, run: StoredRun) -> Self:
        """Build the signature of a run that an earlier import stored."""
        return cls(
            results=_list_results(run.records()),
            path=run.environment.get("source"),
            first_time=next((record.time for record in run.records()), None),
            settings=run.config,
            status=run.status,
            has_died=bool(run.environment.get("has_died")),
        )

    @classmethod
    def from_imported(cls, run: ImportedRun, path: str | None) -> Self:
        """Build the signature of a run that has just been read from `path`."""
        # A log states its settings at its start. A Trainer's state has those of its last resume.
        settings = Masker().mask_settings(run.config) if run.trainer else {}
        return cls(
            results=_list_results(run.reports),
            path=path,
            first_time=run.reports[0].time if run.reports else None,
            settings=settings,
            status=run.status,
            has_died=run.has_died,
        )

    def find_match(self, signatures: dict[StoredRun, Self]) -> StoredRun | None:
        """Return the earlier import of this run: one with equal results, or else the longest."""

        def closeness(run: StoredRun) -> tuple[bool, int]:
            results = signatures[run].results
            return results == self.results, len(results)

        matches = (run for run, signature in signatures.items() if self._matches(signature))
        return max(matches, key=closeness, default=None)

    def _matches(self, stored: Self) -> bool:
        """Return whether this could be the stored run, unchanged or continued."""
        if any(stored.settings.get(name, value) != value for name, value in self.settings.items()):
            return False
        has_same_results = stored.results == self.results
        if stored.path != self.path:  # Only an exact copy can be the same run.
            return bool(self.results) and has_same_results and stored.status == self.status
        if (self.first_time or 0) > MIN_UNIX_TIME:  # A restart may have discarded later results.
            return stored.first_time == self.first_time and stored.results[:1] == self.results[:1]
        if self.path is None or stored.has_died:
            return has_same_results
        return stored.results == self.results[: len(stored.results)]


def _list_results(reports: Iterable[Record | ImportedReport]) -> list[str]:
    """List the steps, keys and values of a run's quality metrics, such as losses, as text.

    Speeds and counts are used only if there is nothing else, since a longer log corrects them.
    """
    results = [
        (report.step, key, float(value))
        for report in reports
        for key, value in report.values.items()
        if key != MEAN_LOSS_KEY  # Earlier versions did not add it.
    ]
    quality_results = [(step, key, value) for step, key, value in results if infer_mode(key)]
    return [str(result) for result in quality_results or results]


class ImportResult(NamedTuple):
    """The run that an import has stored or found."""

    run: StoredRun
    note: str  # "imported before", "updated" or "extended", and empty for a new run


def store_runs(
    runs: list[ImportedRun], source: str, name: str, log_dir: Path
) -> list[ImportResult]:
    """Store imported runs. One that was imported before is kept, or updated if it has changed.

    Args:
        source: The path or the label of what the runs were read from.
        name: The name for a new run. With several runs, each gets a suffix.

    Raises:
        UsageError: A step is out of range.
    """
    if not all(0 <= report.step <= MAX_STEP for run in runs for report in run.reports):
        raise UsageError(f"{source} has a step outside the range 0 to {MAX_STEP:,}")
    stored_runs, _ = open_runs(log_dir / RUNS_DIR, StoredRun)
    unmatched = {
        run: _RunSignature.from_stored(run)
        for run in stored_runs
        if "imported_from" in run.environment
    }
    path = escape_surrogates(str(Path(source).resolve())) if Path(source).exists() else None
    results = []
    for number, imported in enumerate(runs, 1):
        signature = _RunSignature.from_imported(imported, path)
        match = signature.find_match(unmatched)
        if match is None:
            run_name = f"{name}-{imported.name or number}" if len(runs) > 1 else name
            header = create_header(escape_surrogates(run_name), None, config={}, environment={})
            folder = log_dir / RUNS_DIR / header.id
            note = ""
        else:
            has_same_results = unmatched.pop(match).results == signature.results
            if has_same_results and _is_up_to_date(match, imported):
                results.append(ImportResult(match, "imported before"))
                continue
            header = read_header(match.path)
            folder = match.path
            note = "updated" if has_same_results else "extended"
        run = _write_run(imported, source=source, source_path=path, folder=folder, header=header)
        results.append(ImportResult(run, note))
    return results


def _is_up_to_date(run: StoredRun, imported: ImportedRun) -> bool:
    """Return whether a stored run has the source's status, saved weights and monitored metric."""
    has_all_saves = len(run.environment.get("saved", ())) >= len(imported.saved)
    if run.objective is not None and run.objective.key == MEAN_LOSS_KEY:
        has_objective = imported.objective == run.objective  # Version 0.3 averaged any losses.
    else:
        has_objective = imported.objective in (None, run.objective)
    return run.status == imported.status and has_all_saves and has_objective


def _write_run(
    imported: ImportedRun, *, source: str, source_path: str | None, folder: Path, header: Header
) -> StoredRun:
    """Write an imported run's journal and header, replacing any that are in the folder."""
    masker = Masker()
    times = _get_report_times(imported.reports)
    saved = {str(step): escape_surrogates(path) for step, path in sorted(imported.saved.items())}
    environment = {
        "imported_from": escape_surrogates(source),
        "has_times": bool(times),
        "trainer": imported.trainer,
        "saved": saved,
        "source": source_path,
        "has_died": imported.has_died,
    }
    header = msgspec.structs.replace(
        header,
        config=masker.mask_settings(imported.config),
        environment=masker.mask_settings(environment),
        objective=imported.objective,
    )
    entries = _make_entries(imported.reports, times)
    reason = imported.reason
    if reason:
        reason = escape_surrogates(masker.mask_text(reason))
    end = End(imported.status, reason, time=entries[-1].time)
    lines = b"".join(map(encode, entries))
    journal = get_journal_path(folder, 0)
    remove_path(folder / "delivered")  # Its sync offsets point into the journal that is replaced.
    write_bytes(journal, lines + encode(end))
    # The summary is computed from the journal, which is then written again with it.
    end.summary = compute_stored_summary(read_history(journal), header)
    write_bytes(journal, lines + encode(end))
    write_json(folder / HEADER_FILE, header)
    return StoredRun(folder)


def _get_report_times(reports: list[ImportedReport]) -> list[float]:
    """Return the time of each report, or an empty list unless all have a plausible one."""
    times = []
    for report in reports:
        if report.time is None or not 0 <= report.time < _MAX_UNIX_TIME:
            return []
        times.append(report.time)
    return times


def _make_entries(reports: list[ImportedReport], times: list[float]) -> list[Entry]:
    """Build a journal's start event and its reports, with Unix times.

    Times that count from the run's start are shifted to end now. With no times, all are now.
    """
    now = time.time()
    if not times:
        start_time = now
        times = [now] * len(reports)
    elif min(times) > MIN_UNIX_TIME:
        start_time = min(times)
    else:
        start_time = now - max(times)
        times = [start_time + seconds for seconds in times]
    entries: list[Entry] = [Start(time=start_time, locked=False)]
    for report, report_time in zip(reports, times, strict=True):
        entries.append(Report(report.step, report_time, report.values))
    return entries
