"""Load one journal into memory, and query its curves, media and evaluations."""

import copy
from array import array
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, count, groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from mlx_report.runs import liveness
from mlx_report.runs.best import MonitoredScore
from mlx_report.runs.events import (
    Batch,
    Checkpoint,
    End,
    Event,
    Examples,
    Note,
    Pause,
    PreflightNotes,
    Report,
    Rescore,
    Resume,
    Saved,
    Scored,
    Start,
    System,
    Values,
)
from mlx_report.runs.follower import JournalFollower
from mlx_report.runs.media import Media
from mlx_report.runs.media.folder import MediaDescription, MediaFolder
from mlx_report.runs.migrations import count_scored_examples, upgrade_finding_kind
from mlx_report.utils.arrays import Floats
from mlx_report.utils.curves import Curve
from mlx_report.utils.messages import warn
from mlx_report.utils.metrics import (
    EVAL_METRICS,
    MIN_EXAMPLES,
    MonitoredMetric,
    Split,
    find_loss_key,
    find_monitor_candidates,
    infer_split,
)

Indices = NDArray[np.intp]
_CACHED_CURVES = 4  # The findings ask for the same few losses many times.


class _ColumnIndex(NamedTuple):
    """Where to find each key's numbers in the flat array."""

    row_starts: Indices  # where each row's numbers begin
    locations: dict[str, list[tuple[Indices, int]]]  # a key's rows, and its position in them


class MetricColumns:
    """Rows of named numbers, stored in one flat array and read back one key at a time.

    Rows with the same keys in the same order share a layout. Adding rows needs no Python loop
    over them, which keeps long journals fast to load.
    """

    def __init__(self) -> None:
        self._layout_ids: dict[tuple[str, ...], int] = defaultdict(count().__next__)
        self._row_layouts = array("q")
        self._numbers = array("d")
        self._index: _ColumnIndex | None = None

    def __len__(self) -> int:
        return len(self._row_layouts)

    def extend(self, rows: list[Values]) -> None:
        """Append rows."""
        self._row_layouts.fromlist(list(map(self._layout_ids.__getitem__, map(tuple, rows))))
        self._numbers.fromlist(list(chain.from_iterable(map(dict.values, rows))))
        self._index = None

    def keys(self) -> list[str]:
        """Return the keys in order of first use."""
        return list(self._get_index().locations)

    def column(self, key: str) -> tuple[Indices, Floats]:
        """Return the indices of the rows that have a key, unsorted, and the key's values."""
        row_starts, locations_by_key = self._get_index()
        locations = locations_by_key.get(key, [(np.empty(0, np.intp), 0)])
        row_indices = np.concatenate([rows for rows, _ in locations])
        offsets = np.concatenate([row_starts[rows] + position for rows, position in locations])
        return row_indices, np.frombuffer(self._numbers)[offsets]

    def _get_index(self) -> _ColumnIndex:
        if self._index is None:
            layouts = np.array(self._row_layouts, np.intp)
            widths = np.array([len(keys) for keys in self._layout_ids], np.intp)[layouts]
            rows_by_layout = np.split(layouts.argsort(kind="stable"), np.bincount(layouts).cumsum())
            locations = defaultdict(list)
            for keys, rows in zip(self._layout_ids, rows_by_layout, strict=False):
                for position, key in enumerate(keys):
                    locations[key].append((rows, position))
            self._index = _ColumnIndex(widths.cumsum() - widths, dict(locations))
        return self._index


class Rollbacks:
    """A journal's resumes. Each one discards the earlier reports that have a higher step."""

    def __init__(self) -> None:
        self._resumes: list[tuple[int, int]] = []

    def __bool__(self) -> bool:
        return bool(self._resumes)

    def add(self, position: int, last_step_kept: int) -> None:
        """Record a resume. Entries from `position` on are not affected by it."""
        self._resumes.append((position, last_step_kept))

    def is_kept(self, position: Any, step: Any) -> Any:
        """Return whether a report survives every resume. Takes numbers, or arrays of them."""
        kept = True
        for resumed_at, last_step_kept in self._resumes:
            kept &= (position >= resumed_at) | (step <= last_step_kept)
        return kept


class Evaluations:
    """The results that `eval` has added to a journal.

    All results are kept, but a curve may only join results on the same examples. So each kind of
    result has a primary set: the largest set of examples from the top-ranked data source.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[int, Scored]] = []  # each with the row of its report
        self._preferred: frozenset[str | None] = frozenset()

    def add(self, row: int, scored: Scored) -> None:
        """Record a result, whose metrics are in the report at `row`."""
        self._entries.append((row, scored))

    def roll_back(self, step: int) -> None:
        """Discard the results from after a step."""
        self._entries = [(row, scored) for row, scored in self._entries if scored.step <= step]

    def preferring(self, sources: Iterable[str | None]) -> Self:
        """Return a copy that ranks these data sources ahead of all others."""
        view = copy.copy(self)
        view._preferred = frozenset(sources)
        return view

    def sources(self, kind: str | None = None) -> list[str | None]:
        """Rank the data sources: preferred first, then those with enough examples, then newest."""
        sizes: dict[str | None, int] = {}
        for _, scored in reversed(self._entries):
            if kind in (None, scored.kind):
                source = _get_source(scored)
                size = min(count_scored_examples(scored), MIN_EXAMPLES)
                sizes[source] = max(sizes.get(source, 0), size)
        return sorted(sizes, key=lambda source: (source not in self._preferred, -sizes[source]))

    def by_step(self, kind: str) -> dict[int, Scored]:
        """Return the results on the primary set of examples, by step."""
        return {scored.step: scored for _, scored in self._select_primary(kind)}

    def find_latest(self, kind: str, step: int | None) -> Scored | None:
        """Return the latest result of a kind for a step, whatever its data source."""
        results = (scored for _, scored in reversed(self._entries))
        return next(
            (scored for scored in results if (scored.kind, scored.step) == (kind, step)), None
        )

    def rows(self, kind: str) -> list[int]:
        """Return the rows of the reports on the primary set of examples."""
        return [row for row, _ in self._select_primary(kind)]

    def _select_primary(self, kind: str) -> list[tuple[int, Scored]]:
        sources = self.sources(kind)
        if not sources:
            return []
        entries = [
            (row, scored)
            for row, scored in self._entries
            if scored.kind == kind and _get_source(scored) == sources[0]
        ]
        largest = max((scored for _, scored in reversed(entries)), key=count_scored_examples)
        return [(row, scored) for row, scored in entries if scored.basis == largest.basis]


def _get_source(scored: Scored) -> str | None:
    return scored.source or scored.basis


class History:
    """One rank's curves, media and outcome. `refresh` reads what is new in its journal.

    Attributes:
        step: The highest step that training has reached.
        worst_batches: The batch with the highest loss in each report, by the report's step.
        saved: The checksums of the intermediate checkpoints, by step.
        report_step_by_checkpoint: The step of the last report before each checkpoint. A loop may
            count its checkpoints in epochs, and its reports in batches.
        validations: The events that name each validation's results, by step.
        examples: The events that name logged per-example values, by key and step.
    """

    def __init__(self, path: Path) -> None:
        self.follower = JournalFollower(path)
        self.rollbacks = Rollbacks()
        self.step: int | None = None
        self.notes: list[Note] = []
        self.worst_batches: dict[int, Batch] = {}
        self.saved: dict[int, int] = {}
        self.report_step_by_checkpoint: dict[int, int] = {}
        self.validations: dict[int, Scored] = {}
        self.examples: dict[tuple[str, int], Examples] = {}
        self.evaluations = Evaluations()
        self.end: End | None = None
        self.last_time = 0.0
        self._rows = MetricColumns()
        self._steps = array("q")
        self._seconds = array("d")
        self._media: dict[str, list[tuple[int, int, MediaDescription]]] = defaultdict(list)
        self._system_keys: set[str] = set()
        self._curves: dict[str, Curve] = {}  # a cache, least recently used first
        self._comparable_from = 0  # the first row since validation last changed
        self._start: Start | None = None
        self._last_report_step = 0
        self._origin = 0.0  # when the run would have begun, had it never paused

    def refresh(self) -> None:
        """Read the entries that were added to the journal since the last call."""
        self._curves = {}
        for batch in self.follower.batches():
            entries: Any
            for kind, entries in groupby(batch, type):
                if kind is Report:
                    self._add_reports(list(entries))
                else:
                    for event in entries:
                        self._add_event(event)

    def _add_reports(self, reports: list[Report]) -> None:
        steps = [report.step for report in reports]
        if any([report.media for report in reports]):  # noqa: C419 - A list is quicker here.
            for row, report in enumerate(reports, len(self._rows)):
                for key, description in (report.media or {}).items():
                    self._media[key].append((row, report.step, description))
        self._rows.extend([report.values for report in reports])
        self._steps.fromlist(steps)
        origin = self._origin
        self._seconds.fromlist([report.time - origin for report in reports])
        self.step = max(self.step or 0, max(steps))
        self.last_time = reports[-1].time
        self._last_report_step = steps[-1]

    def _add_event(self, event: Event) -> None:
        """Apply an event to the run's state and its clock."""
        match event:
            case System(seconds=seconds, values=values):
                self._system_keys.update(values)
                self._rows.extend([values])
                self._steps.append(seconds)
                self._seconds.append(event.time - self._origin)
            case Start():
                self._origin = event.time - (self.seconds or 0.0)
                self._start = event
                self.end = None
            case Pause(seconds=paused):
                self._origin += paused
            case End():
                self.end = event
            case Checkpoint(step=step):
                self.step = max(self.step or 0, step)
                self.report_step_by_checkpoint[step] = self._last_report_step
            case Resume(step=step):
                self._roll_back(step)
            case _:
                self._add_result_event(event)
        self.last_time = event.time

    def _add_result_event(self, event: Event) -> None:
        """Record an event about findings, saved weights or scores. Ignore unknown events."""
        match event:
            case PreflightNotes(notes=notes):
                self.notes = [replace(note, kind=upgrade_finding_kind(note.kind)) for note in notes]
            case Batch(step=step):
                self.worst_batches[step] = event
            case Saved(step=step):
                self.saved[step] = event.checksum
            case Scored(kind="validation", step=step):
                self.validations[step] = event
            case Scored():
                self.evaluations.add(len(self._rows), event)
            case Examples(key=key, step=step):
                self.examples[key, step] = event
            case Rescore():
                self._comparable_from = len(self._rows)

    def _roll_back(self, last_step: int) -> None:
        """Discard everything from after the step that training resumed from."""
        self.rollbacks.add(len(self._rows), last_step)
        self.step = last_step
        self.validations = {
            step: scored for step, scored in self.validations.items() if step <= last_step
        }
        self.examples = {
            (key, step): event for (key, step), event in self.examples.items() if step <= last_step
        }
        self.evaluations.roll_back(last_step)

    def preferring(self, sources: Iterable[str | None]) -> Self:
        """Return a copy whose `eval` curves come from these data sources, where it has them."""
        view = copy.copy(self)
        view.evaluations = self.evaluations.preferring(sources)
        view._curves = {}
        return view

    @property
    def seconds(self) -> float | None:
        """How long the run has trained, without pauses."""
        if self._start is None:
            return None
        return max(self.last_time - self._origin, 0.0)

    def outcome(self) -> End:
        """Return the journal's end event, or a made-up one that says `running` or `crashed`."""
        if self.end is None:
            if liveness.has_writer(self.follower.path, self._start or Start()):
                return End("running", None)
            self.refresh()  # The writer may have ended since the last read.
        return self.end or End("crashed", None)

    def keys(self) -> list[str]:
        """Return the keys that have numbers, in order of first use."""
        return self._rows.keys()

    def is_system_metric(self, key: str) -> bool:
        """Return whether a key is a system metric, whose steps are seconds."""
        return key in self._system_keys

    def curve(self, key: str) -> Curve:
        """Return a key's curve. Where a step was reported twice, the later value counts."""
        curve = self._curves.pop(key, None) or self._build_curve(key)
        self._curves = dict([*self._curves.items(), (key, curve)][-_CACHED_CURVES:])
        return curve

    def _build_curve(self, key: str, first_row: int = 0) -> Curve:
        """Build a read-only curve, sorted by step, from the rows that still count."""
        rows, values = self._rows.column(key)
        if key in EVAL_METRICS:
            primary_rows = self.evaluations.rows(EVAL_METRICS[key].kind)
            if primary_rows:
                is_primary = np.isin(rows, primary_rows)
                rows = rows[is_primary]
                values = values[is_primary]
        steps = np.frombuffer(self._steps, np.int64)[rows]
        if (self.rollbacks or first_row) and key not in self._system_keys:
            is_kept = self.rollbacks.is_kept(rows, steps) & (rows >= first_row)
            rows = rows[is_kept]
            steps = steps[is_kept]
            values = values[is_kept]
        curve = Curve(steps, values, np.frombuffer(self._seconds)[rows])
        if np.any(steps[1:] <= steps[:-1]):
            curve = curve.where(np.lexsort((rows, steps)))
            is_last_of_step = np.append(curve.steps[1:] != curve.steps[:-1], values=True)
            curve = curve.where(is_last_of_step)
        for column in curve:
            column.flags.writeable = False
        return curve

    def comparable_curve(self, key: str) -> Curve:
        """Return a key's curve, without validations from before their settings last changed."""
        if self._comparable_from and infer_split(key) == "validation":
            return self._build_curve(key, self._comparable_from)
        return self.curve(key)

    def best(self, objective: MonitoredMetric) -> MonitoredScore | None:
        """Return a metric's best finite value, at the first step that has it."""
        curve = self.comparable_curve(objective.key).finite()
        if not len(curve.values):
            return None
        index = curve.values.argmin() if objective.mode == "min" else curve.values.argmax()
        return MonitoredScore(objective, int(curve.steps[index]), float(curve.values[index]))

    def count_candidates(self, key: str, after_step: int = 0) -> int:
        """Count the trained checkpoints that a metric has chosen the best from. At least 1."""
        return max(int((self.curve(key).steps > after_step).sum()), 1)

    def find_default_objective(self) -> MonitoredMetric | None:
        """Choose the metric to monitor for a run that names none.

        A test metric with a single value is skipped, since it is a final result.
        """
        for objective in find_monitor_candidates(self.keys()):
            if infer_split(objective.key) != "test" or len(self.curve(objective.key).steps) > 1:
                return objective
        return None

    def loss(self, split: Split) -> Curve:
        """Return a split's loss curve, under whichever common name the run logs it."""
        return self.comparable_curve(self.loss_key(split) or f"{split}_loss")

    def loss_key(self, split: Split) -> str | None:
        """Return the key of a split's loss curve, preferring a curve to a mean of the whole run."""
        keys = self.keys()
        key = find_loss_key(keys, split)
        if key is None or split != "train":
            return key
        alternative = find_loss_key([other for other in keys if other != key], split)
        if alternative is None:
            return key
        steps = self.curve(key).steps
        is_single_value = len(steps) == 1 and len(self.curve(alternative).steps) > 1
        # Transformers logs this mean with the runtime, at the end of each training.
        is_with_runtime = np.array_equal(steps, self.curve("train_runtime").steps)
        return alternative if is_single_value or is_with_runtime else key

    def media(self) -> dict[str, dict[int, MediaDescription]]:
        """Return the descriptions of the logged media, by key and step."""
        is_kept = self.rollbacks.is_kept
        by_key = {
            key: {step: description for row, step, description in items if is_kept(row, step)}
            for key, items in self._media.items()
        }
        return {key: by_step for key, by_step in by_key.items() if by_step}

    def load(self, key: str, step: int, description: MediaDescription) -> Media | None:
        """Load one of the values that `media` describes. If that fails, warn and return None."""
        try:
            return MediaFolder(self.follower.path.parent).load(description)
        except ValueError as error:
            warn(f"skipped {key!r} at step {step}: {error}")
            return None


def read_history(path: Path) -> History:
    """Read a whole journal into memory."""
    history = History(path)
    history.refresh()
    return history
