"""All that one journal says, in memory, as columns.

Where a journal has `eval`'s results. All are kept, and a curve has those of one basis.

Which reports a resume has taken back.

Rows of named numbers, stored flat, and read back one key at a time.
"""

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
from mlx_report.runs.best import Score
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
from mlx_report.runs.migrations import kind_of_finding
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
_CURVES_KEPT = 4  # The findings ask for the losses again and again.


class _Index(NamedTuple):
    """Where to find each key's numbers."""

    starts: Indices  # where each row's numbers begin
    places: dict[str, list[tuple[Indices, int]]]  # a key's rows, and its position in them


class MetricColumns:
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


class Rollbacks:
    """A journal's resumes. Each takes back the reports above its step that came before it."""

    def __init__(self) -> None:
        self._resumes: list[tuple[int, int]] = []

    def __bool__(self) -> bool:
        return bool(self._resumes)

    def add(self, position: int, last_step_kept: int) -> None:
        """`position` is that of the first entry that the resume does not reach."""
        self._resumes.append((position, last_step_kept))

    def spare(self, position: Any, step: Any) -> Any:
        """Whether a report still counts. It takes numbers, or arrays of them."""
        spared = True
        for resumed_at, last_step_kept in self._resumes:
            spared &= (position >= resumed_at) | (step <= last_step_kept)
        return spared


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
                size = min(_examples(scored), MIN_EXAMPLES)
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
    return scored.examples or MIN_EXAMPLES  # Version 0.2 did not count them.


class History:
    """One rank's curves, media and outcome. `refresh` reads what is new in its journal."""

    def __init__(self, path: Path) -> None:
        self.follower = JournalFollower(path)
        self.rollbacks = Rollbacks()
        self.step: int | None = None  # the highest that training has reached
        self.notes: list[Note] = []
        self.worst_batches: dict[int, Batch] = {}  # by the step of their report
        self.saved: dict[int, int] = {}  # the checksums of the numbered files, by step
        # A loop may count its checkpoints in epochs, and its reports in batches.
        self.report_step_by_checkpoint: dict[
            int, int
        ] = {}  # the last report's step, by a checkpoint's
        self.validations: dict[int, Scored] = {}  # by step
        self.examples: dict[tuple[str, int], Examples] = {}  # by key and step
        self.evaluations = Evaluations()
        self._rows, self._steps, self._seconds = MetricColumns(), array("q"), array("d")
        self._media: dict[str, list[tuple[int, int, MediaDescription]]] = defaultdict(list)
        self._sampled_keys: set[str] = set()
        self._curves: dict[str, Curve] = {}
        self._comparable_from = 0  # the first row since validation last changed
        self._start: Start | None = None
        self.end: End | None = None
        self.last_time = 0.0
        self._last_reported = 0
        self._origin = 0.0  # when the run would have begun, had it never paused

    def refresh(self) -> None:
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
        self.step, self.last_time = max(self.step or 0, max(steps)), reports[-1].time
        self._last_reported = steps[-1]

    def _add_event(self, event: Event) -> None:
        match event:
            case System(seconds=seconds, values=values):
                self._sampled_keys.update(values)
                self._rows.extend([values])
                self._steps.append(seconds)
                self._seconds.append(event.time - self._origin)
            case Start():
                self._origin = event.time - (self.seconds or 0.0)
                self._start, self.end = event, None
            case Pause(seconds=paused):
                self._origin += paused
            case PreflightNotes(notes=notes):
                self.notes = [replace(note, kind=kind_of_finding(note.kind)) for note in notes]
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
            case End():
                self.end = event
            case Checkpoint(step=step):
                self.step = max(self.step or 0, step)
                self.report_step_by_checkpoint[step] = self._last_reported
            case Resume(step=step):
                self.rollbacks.add(len(self._rows), step)
                self.step = step
                self.validations = {at: each for at, each in self.validations.items() if at <= step}
                self.examples = {at: each for at, each in self.examples.items() if at[1] <= step}
                self.evaluations.roll_back(step)
        self.last_time = event.time

    def preferring(self, sources: Iterable[str | None]) -> Self:
        """The journal as it is now, with `eval`'s curves from these sources where it has them."""
        view = copy.copy(self)
        view.evaluations, view._curves = self.evaluations.preferring(sources), {}
        return view

    @property
    def seconds(self) -> float | None:
        """How long the run has trained, without pauses."""
        if self._start is None:
            return None
        return max(self.last_time - self._origin, 0.0)

    def outcome(self) -> End:
        """How the run ended, or else that it is `running` or has `crashed`."""
        if self.end is None:
            if liveness.has_writer(self.follower.path, self._start or Start()):
                return End("running", None)
            self.refresh()  # The writer may have ended since the last look.
        return self.end or End("crashed", None)

    def keys(self) -> list[str]:
        """The keys that have numbers, in order of first use."""
        return self._rows.keys()

    def is_system_metric(self, key: str) -> bool:
        """Whether the key's steps are seconds, as they are for the machine's samples."""
        return key in self._sampled_keys

    def curve(self, key: str) -> Curve:
        """Where a step was reported twice, the later value counts."""
        curve = self._curves.pop(key, None) or self._gather(key)
        self._curves = dict([*self._curves.items(), (key, curve)][-_CURVES_KEPT:])
        return curve

    def _gather(self, key: str, first_row: int = 0) -> Curve:
        rows, values = self._rows.column(key)
        if key in EVAL_METRICS and (leading := self.evaluations.rows(EVAL_METRICS[key].kind)):
            is_leading = np.isin(rows, leading)
            rows, values = rows[is_leading], values[is_leading]
        steps = np.frombuffer(self._steps, np.int64)[rows]
        if (self.rollbacks or first_row) and key not in self._sampled_keys:
            spared = self.rollbacks.spare(rows, steps) & (rows >= first_row)
            rows, steps, values = rows[spared], steps[spared], values[spared]
        curve = Curve(steps, values, np.frombuffer(self._seconds)[rows])
        if np.any(steps[1:] <= steps[:-1]):
            curve = curve.where(np.lexsort((rows, steps)))
            curve = curve.where(np.append(curve.steps[1:] != curve.steps[:-1], True))
        for column in curve:
            column.flags.writeable = False
        return curve

    def comparable_curve(self, key: str) -> Curve:
        """The points of a curve that were all measured in the same way, as the latest were."""
        if self._comparable_from and infer_split(key) == "validation":
            return self._gather(key, self._comparable_from)
        return self.curve(key)

    def best(self, objective: MonitoredMetric) -> Score | None:
        """The objective's best finite value, at the first step that has it."""
        curve = self.comparable_curve(objective.key).finite()
        if not len(curve.values):
            return None
        at = curve.values.argmin() if objective.mode == "min" else curve.values.argmax()
        return Score(objective, int(curve.steps[at]), float(curve.values[at]))

    def count_candidates(self, key: str, after_step: int = 0) -> int:
        """Count the trained checkpoints that a metric has chosen the best from. At least 1."""
        return max(int((self.curve(key).steps > after_step).sum()), 1)

    def find_default_objective(self) -> MonitoredMetric | None:
        """The objective of a run that names none. A test made only once is a result, not one."""
        for objective in find_monitor_candidates(self.keys()):
            if infer_split(objective.key) != "test" or len(self.curve(objective.key).steps) > 1:
                return objective
        return None

    def loss(self, split: Split) -> Curve:
        """A split's loss, under whichever usual name the run gives it."""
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
        is_single_value = len(steps) == 1 < len(self.curve(alternative).steps)
        # Transformers logs this mean with the runtime, at the end of each training.
        is_with_runtime = np.array_equal(steps, self.curve("train_runtime").steps)
        return alternative if is_single_value or is_with_runtime else key

    def media(self) -> dict[str, dict[int, MediaDescription]]:
        """The values that are not numbers, by key and step."""
        spare = self.rollbacks.spare
        by_key = {
            key: {step: description for row, step, description in items if spare(row, step)}
            for key, items in self._media.items()
        }
        return {key: by_step for key, by_step in by_key.items() if by_step}

    def load(self, key: str, step: int, description: MediaDescription) -> Media | None:
        """One of the values in `media`. One that cannot be loaded is named, and is None."""
        try:
            return MediaFolder(self.follower.path.parent).load(description)
        except ValueError as error:
            warn(f"skipped {key!r} at step {step}: {error}")
            return None


def read_history(path: Path) -> History:
    history = History(path)
    history.refresh()
    return history
