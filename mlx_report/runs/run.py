"""Read a stored run: its header, status, best step, curves and media."""

import copy
import functools
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mlx_report.runs import migrations
from mlx_report.runs.best import Best, MonitoredScore, locate_best_folder, read_best_score
from mlx_report.runs.events import Scored
from mlx_report.runs.history import History
from mlx_report.runs.labels import read_labels
from mlx_report.runs.layout import (
    RUNS_DIR,
    Header,
    get_journal_path,
    list_journal_ranks,
    read_header,
)
from mlx_report.runs.media import Media
from mlx_report.runs.records import Record, RecordReader
from mlx_report.runs.results import ResultsT, read_results
from mlx_report.runs.summary import (
    RankState,
    Summary,
    combine_rank_states,
    compute_rank_state,
    read_final_state,
)
from mlx_report.runs.suspects import SuspectRows, read_suspects
from mlx_report.utils.arrays import Floats
from mlx_report.utils.curves import Curve
from mlx_report.utils.messages import UsageError
from mlx_report.utils.metrics import VALIDATION_METRICS, MonitoredMetric
from mlx_report.utils.training_callback import Status
from mlx_report.utils.training_config import TrainingConfig, make_training_config


class Journals:
    """The journals of a run's ranks, each read when it is first needed."""

    def __init__(self, run: Path, header: Header) -> None:
        self._run = run
        self._header = header
        self.ranks = list_journal_ranks(run)
        if not self.ranks:
            raise UsageError(f"{run} is damaged: it has no journal")
        self._histories: dict[int, History] = {}
        self._states: dict[int, RankState] = {}

    def refresh(self) -> None:
        """Read what is new in the journals that have been loaded."""
        self._states = {}
        for history in self._histories.values():
            history.refresh()

    def preferring(self, sources: Collection[str | None]) -> Self:
        """Return a copy whose `eval` curves come from these data sources, where it has them."""
        view = copy.copy(self)
        view._histories = self._histories | {self.ranks[0]: self.history().preferring(sources)}
        return view

    def history(self, rank: int | None = None) -> History:
        """Return the history of a rank, by default the first, and load it if needed.

        Raises:
            UsageError: The run has no journal of that rank.
        """
        rank = self.resolve_rank(rank)
        if rank not in self._histories:
            history = History(get_journal_path(self._run, rank))
            self._histories[rank] = history
            history.refresh()
            history.follower.warn_about_damage()
        return self._histories[rank]

    def results(self, scored: Scored | None, shape: type[ResultsT]) -> ResultsT | None:
        """Read the file that an event names as a `shape`. If that fails, warn and return None."""
        return read_results(self._run, scored, shape)

    def suspects(self) -> SuspectRows | None:
        """Read the training rows that the latest `eval --split train` found doubtful."""
        return read_suspects(self._run)

    def states(self) -> dict[int, RankState]:
        """Return each rank's status and summary. They are cached until `refresh`."""
        if not self._states:
            self._states = {rank: self._read_state(rank) for rank in self.ranks}
        return self._states

    def _read_state(self, rank: int) -> RankState:
        """Read a rank's state from its journal's last line, or else from the whole journal."""
        state = read_final_state(get_journal_path(self._run, rank))
        return state or compute_rank_state(self.history(rank), self._header)

    def resolve_rank(self, rank: int | None) -> int:
        """Return the rank, or the first rank if it is None.

        Raises:
            UsageError: The run has no journal of that rank.
        """
        if rank is not None and rank not in self.ranks:
            raise UsageError(f"{self._run} has no journal of rank {rank}, only of {self.ranks}")
        return self.ranks[0] if rank is None else rank


class StoredRun:
    """A run's folder, read lazily. The public `Run` extends it, such as with a notebook view.

    Attributes:
        last_started: When the run was last started or resumed.
        base: The fingerprint of its base model.
        place: The folder that holds its `runs` folder.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        header = read_header(self.path)
        labels = read_labels(self.path)
        self.id = header.id
        self.name = labels.name or header.name
        self.project = header.project
        self.tags = labels.apply_to_tags(header.tags)
        self.note = labels.apply_to_note(header.note)
        self.group = header.group
        self.job_type = header.job_type
        self.entity = header.entity
        self.started = header.started
        self.last_started = header.resumed or header.started
        self.world_size = header.world_size
        self.launcher = migrations.get_launcher(header)
        self.base = migrations.get_base_fingerprint(header)
        self.is_of_version_0_1 = migrations.is_of_version_0_1(header)
        self.has_times = header.has_times
        self.place = str(self.path.parent.parent)
        self.config = header.config
        self.environment = header.environment
        self.journals = Journals(self.path, header)  # For the package's own use; it may change.
        self.ranks = self.journals.ranks
        self._header = header
        self._objective_override: MonitoredMetric | None = None  # set by `judged_by`

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @functools.cached_property
    def training_config(self) -> TrainingConfig:
        """The run's `config` as a `TrainingConfig`. For the package's own use; it may change."""
        return make_training_config(self.launcher, self.config)

    def refresh(self) -> None:
        """Read what a live run has reported since it was last read."""
        self.journals.refresh()

    @property
    def adapter_folder(self) -> Path:
        """The folder that holds the run's `runs` folder, and where a trainer saves weights."""
        path = self.path if self.path.parent.name == RUNS_DIR else self.path.resolve()
        return path.parent.parent

    @property
    def _state(self) -> RankState:
        return combine_rank_states(list(self.journals.states().values()))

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
        """The run's main numbers, such as its last step, losses and speed."""
        return self._state.summary

    @property
    def objective(self) -> MonitoredMetric | None:
        """The `key` and `mode` that rank the run: those it was given, or else a default metric."""
        best = self._state.best
        default = None if best is None else best.objective
        return self._objective_override or self._header.objective or default

    def judged_by(self, monitor: str, mode: str | None = None) -> Self:
        """Return a copy of the run whose `best` is chosen by another metric.

        Raises:
            ValueError: `mode` is missing, and cannot be inferred from the metric's name.
        """
        judged = copy.copy(self)
        judged._objective_override = MonitoredMetric.from_arguments(monitor, mode)
        return judged

    def preferring(self, sources: Collection[str | None]) -> Self:
        """Return a copy with `eval`'s results from these sources. For the package's own use."""
        view = copy.copy(self)
        view.journals = self.journals.preferring(sources)
        return view

    @property
    def best(self) -> Best | None:
        """The monitored metric's best finite value, its step, and where those weights are."""
        score = self._state.best
        if self._objective_override is not None and (
            score is None or score.objective != self._objective_override
        ):
            score = self.journals.history().best(self._objective_override)
        folder = locate_best_folder(self.path, self._header)
        saved = read_best_score(folder, self.id)
        if saved is not None:
            if saved == score or self._is_newer_than_journal(saved, score):
                return self._make_best(saved, folder)
            if score and saved.step == score.step and saved.objective != score.objective:
                return self._make_best(score, folder)
        return None if score is None else self._make_best(score, None)

    def _make_best(self, score: MonitoredScore, path: Path | None) -> Best:
        summary = self.summary
        has_val_loss = score.objective.key in VALIDATION_METRICS and summary.best_step == score.step
        return Best.from_score(score, path, summary.best_val_loss if has_val_loss else None)

    def _is_newer_than_journal(
        self, saved: MonitoredScore, reported: MonitoredScore | None
    ) -> bool:
        """Return whether the saved weights hold a better score that never reached the journal.

        Weights are saved before their score is reported, so a crash can come in between.
        """
        objective = self.objective
        if objective is not None and saved.objective != objective:
            return False
        if not saved.beats(reported):
            return False
        if self.status in ("crashed", "running"):
            return True
        return bool(self.journals.history().rollbacks.is_kept(0, saved.step))

    def keys(self, rank: int | None = None) -> list[str]:
        """Return the keys that have numbers, in order of first use."""
        return self.journals.history(rank).keys()

    def series(self, key: str, rank: int | None = None) -> tuple[NDArray[np.int64], Floats]:
        """Return a key's steps and values, in order of step. Both are empty for an unknown key."""
        curve = self.curve(key, rank)
        return curve.steps.copy(), curve.values.copy()

    def curve(self, key: str, rank: int | None = None) -> Curve:
        """Return a key's `steps`, `values` and `seconds` of training, as read-only arrays."""
        return self.journals.history(rank).curve(key)

    def media_keys(self, rank: int | None = None) -> list[str]:
        """Return the keys that have media, such as texts, histograms, images or videos."""
        return list(self.journals.history(rank).media())

    def media(self, key: str, rank: int | None = None) -> Iterator[tuple[int, Media]]:
        """Yield each step at which a key has media, with its value, in order of step."""
        history = self.journals.history(rank)
        for step, description in sorted(history.media().get(key, {}).items()):
            value = history.load(key, step, description)
            if value is not None:
                yield step, value

    def records(self, rank: int | None = None) -> Iterator[Record]:
        """Yield every report in the order made, repeats included, without keeping them."""
        reader = RecordReader(self.path, self.journals.resolve_rank(rank))
        yield from reader.read()
        reader.follower.warn_about_damage()


def get_objective_override(run: StoredRun) -> MonitoredMetric | None:
    """Return the metric that `judged_by` has set in place of the run's own, if any."""
    return run._objective_override
