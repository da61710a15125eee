"""A stored run, for reading."""

import copy
import functools
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mlx_report.runs import migrations
from mlx_report.runs.best import Best, Score, read_best_score
from mlx_report.runs.events import Scored
from mlx_report.runs.history import History
from mlx_report.runs.labels import read_labels
from mlx_report.runs.layout import (
    BEST_DIR,
    RUNS_DIR,
    Header,
    journal_path,
    journal_ranks,
    read_header,
)
from mlx_report.runs.media import Media
from mlx_report.runs.records import Record, RecordReader
from mlx_report.runs.results import ResultsT, read_results
from mlx_report.runs.summary import RankState, Summary, current_state, job_state, stored_state
from mlx_report.utils.arrays import Floats
from mlx_report.utils.curves import Curve
from mlx_report.utils.messages import UsageError
from mlx_report.utils.metrics import VALIDATION_METRICS, MonitoredMetric
from mlx_report.utils.training_callback import Status
from mlx_report.utils.training_config import TrainingConfig, make_training_config


class Journals:
    """The journals of a run's ranks, each read when it is first needed."""

    def __init__(self, run: Path, header: Header) -> None:
        self._run, self._header, self.ranks = run, header, journal_ranks(run)
        if not self.ranks:
            raise UsageError(f"{run} is damaged: it has no journal")
        self._histories: dict[int, History] = {}
        self._states: dict[int, RankState] = {}

    def refresh(self) -> None:
        self._states = {}
        for history in self._histories.values():
            history.refresh()

    def preferring(self, sources: Collection[str | None]) -> Self:
        view = copy.copy(self)
        view._histories = self._histories | {self.ranks[0]: self.history().preferring(sources)}
        return view

    def history(self, rank: int | None = None) -> History:
        """Raises UsageError if that rank's journal is not here."""
        rank = self.checked(rank)
        if rank not in self._histories:
            history = self._histories[rank] = History(journal_path(self._run, rank))
            history.refresh()
            history.follower.warn_about_damage()
        return self._histories[rank]

    def results(self, scored: Scored | None, shape: type[ResultsT]) -> ResultsT | None:
        """The file that a line names. One that is missing or damaged is named, and is None."""
        return read_results(self._run, scored, shape)

    def states(self) -> dict[int, RankState]:
        self._states = self._states or {
            rank: stored_state(journal_path(self._run, rank))
            or current_state(self.history(rank), self._header)
            for rank in self.ranks
        }
        return self._states

    def checked(self, rank: int | None) -> int:
        """The rank, or the first if it is None. Raises UsageError if its journal is not here."""
        if rank is not None and rank not in self.ranks:
            raise UsageError(f"{self._run} has no journal of rank {rank}, only of {self.ranks}")
        return self.ranks[0] if rank is None else rank


class StoredRun:
    """A run's folder, read as it is needed. The exported `StoredRun` adds its picture in a notebook."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._header = header = read_header(self.path)
        labels = read_labels(self.path)
        self.id, self.name, self.project = header.id, labels.name or header.name, header.project
        self.tags, self.note = labels.apply_to_tags(header.tags), labels.note
        self.started, self.last_started = header.started, header.resumed or header.started
        self.world_size, self.launcher = header.world_size, migrations.launcher_of(header)
        self.base = migrations.base_of(header)
        self.is_of_version_0_1 = migrations.is_of_version_0_1(header)
        self.has_times, self.place = header.has_times, str(self.path.parent.parent)
        self.config, self.environment = header.config, header.environment
        self.journals = Journals(self.path, header)  # For the package's own use; it may change.
        self.ranks = self.journals.ranks
        self._judge: MonitoredMetric | None = None

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @functools.cached_property
    def recipe(self) -> TrainingConfig:
        """Its `config`, typed. For the package's own use; it may change."""
        return make_training_config(self.launcher, self.config)

    def refresh(self) -> None:
        """Read what a live run has reported since the last look."""
        self.journals.refresh()

    @property
    def adapter_folder(self) -> Path:
        """The folder that holds its `runs`, and where a trainer saves."""
        return (
            self.path if self.path.parent.name == RUNS_DIR else self.path.resolve()
        ).parent.parent

    @property
    def _state(self) -> RankState:
        return job_state(list(self.journals.states().values()))

    @property
    def status(self) -> Status:
        """The worst status of any rank whose journal is here."""
        return self._state.status

    @property
    def reason(self) -> str | None:
        """Why the run ended as it did, where that is known."""
        return self._state.reason

    @property
    def summary(self) -> Summary:
        """The headline figures."""
        return self._state.summary

    @property
    def objective(self) -> MonitoredMetric | None:
        """The `key` and `mode` that rank the run: those it was given, or else a usual metric."""
        scored = self._state.best
        return self._judge or self._header.objective or (scored and scored.objective) or None

    def judged_by(self, monitor: str, mode: str | None = None) -> Self:
        """The same run, with `best` by another metric. Raises ValueError if `mode` is needed."""
        judged = copy.copy(self)
        judged._judge = MonitoredMetric.from_arguments(monitor, mode)
        return judged

    def preferring(self, sources: Collection[str | None]) -> Self:
        """The same run, with `eval`'s results from these sources. For the package's own use."""
        view = copy.copy(self)
        view.journals = self.journals.preferring(sources)
        return view

    @property
    def best(self) -> Best | None:
        """The objective's best finite value, its step, and where those weights are."""
        score = self._state.best
        if self._judge is not None and (score is None or score.objective != self._judge):
            score = self.journals.history().best(self._judge)
        folder = self.path / BEST_DIR
        if self._header.best_path is not None:
            folder = Path(os.path.normpath(self.path.resolve() / self._header.best_path))
        if (saved := read_best_score(folder, self.id)) is not None:
            if saved == score or self._is_ahead(saved, score):
                return self._as_best(saved, folder)
            if score and saved.step == score.step and saved.objective != score.objective:
                return self._as_best(score, folder)
        return None if score is None else self._as_best(score, None)

    def _as_best(self, score: Score, path: Path | None) -> Best:
        summary = self.summary
        has_val_loss = score.objective.key in VALIDATION_METRICS and summary.best_step == score.step
        return Best.of(score, path, summary.best_val_loss if has_val_loss else None)

    def _is_ahead(self, saved: Score, reported: Score | None) -> bool:
        """Weights are saved before their score is reported, so a crash can come in between."""
        if saved.objective != (self.objective or saved.objective) or not saved.beats(reported):
            return False
        crashed = self.status in ("crashed", "running")
        return crashed or bool(self.journals.history().rollbacks.spare(0, saved.step))

    def keys(self, rank: int | None = None) -> list[str]:
        """The keys that have numbers, in order of first use."""
        return self.journals.history(rank).keys()

    def series(self, key: str, rank: int | None = None) -> tuple[NDArray[np.int64], Floats]:
        """A key's steps and values, in order of step. Both are empty for a key never reported."""
        curve = self.curve(key, rank)
        return curve.steps.copy(), curve.values.copy()

    def curve(self, key: str, rank: int | None = None) -> Curve:
        """A key's `steps`, `values` and `seconds` of training, as read-only arrays."""
        return self.journals.history(rank).curve(key)

    def media_keys(self, rank: int | None = None) -> list[str]:
        """The keys that have texts, histograms, images or videos."""
        return list(self.journals.history(rank).media())

    def media(self, key: str, rank: int | None = None) -> Iterator[tuple[int, Media]]:
        """A key's texts, histograms, images or videos, in order of step."""
        history = self.journals.history(rank)
        for step, description in sorted(history.media().get(key, {}).items()):
            if (value := history.load(key, step, description)) is not None:
                yield step, value

    def records(self, rank: int | None = None) -> Iterator[Record]:
        """Every report in the order made, repeats included, without holding them in memory."""
        reader = RecordReader(self.path, self.journals.checked(rank))
        yield from reader.read()
        reader.follower.warn_about_damage()


def get_objective_override(run: StoredRun) -> MonitoredMetric | None:
    """Return the objective that the reader gave in place of the run's own, if any."""
    return run._judge
