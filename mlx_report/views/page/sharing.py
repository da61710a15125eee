"""Runs as a shared page sees them: numbers, and the few texts that are listed here.

Any other text is replaced by a stand-in such as `#2`, which is equal where the texts were. So the
runs compare as they really do, and no view can show what they do not have.
"""

import re
from collections import defaultdict
from pathlib import Path, PurePath
from typing import Any

from mlx_report.analysis.comparability import resolve_model_path
from mlx_report.analysis.findings.data_problems import PROBLEM_KINDS
from mlx_report.runs.events import Note, Scored
from mlx_report.runs.history import History
from mlx_report.runs.media.folder import MediaDescription
from mlx_report.runs.results import (
    Drift,
    Losses,
    PromptDrift,
    ResultsT,
    ScoredOutput,
    ScoredSample,
    TaskScores,
)
from mlx_report.runs.run import Journals, StoredRun
from mlx_report.utils.messages import UsageError
from mlx_report.utils.training_config import is_plain_word, is_public

_OF_THE_MACHINE = ("os", "chip", "versions")
_OUR_WORDS = ("test.jsonl", "valid.jsonl", "everyday prompts", "line", "row")
_SHARED_OF_LOSSES = (
    "tuned base prompted blind base_blind is_plain_text left_out basis controls picked_from"
)
_SHARED_OF_SCORES = (
    "scorer_version max_tokens left_out controls has_fitted_limit is_blind_constant picked_from "
    "unscored"
)
_NAME = re.compile(r"\w[\w .,=+()-]{0,99}")
_METRIC = re.compile(r"[\w .,@:%=+()-]+(/(?!Users/|home/|Volumes/)[\w .,@%=+()-]+)*")


class StandIn(str):
    """In place of a text that is not known to be harmless."""


def for_sharing(runs: list[StoredRun]) -> list[StoredRun]:
    """Raises UsageError if the name of a run's objective cannot be shown."""
    stand_ins = _StandIns()
    return [_SharedRun(run, stand_ins) for run in runs]


def without_stand_ins(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if not isinstance(value, StandIn)}


class _StandIns:
    """They are numbered within each topic."""

    def __init__(self) -> None:
        self._numbers: dict[object, dict[str, int]] = defaultdict(dict)

    def of(self, topic: object, value: Any) -> StandIn:
        numbers = self._numbers[topic]
        return StandIn(f"#{numbers.setdefault(repr(value), len(numbers) + 1)}")

    def settings(self, settings: dict[str, Any], section: tuple[str, ...] = ()) -> dict[str, Any]:
        shared: dict[str, Any] = {}
        for name, value in settings.items():
            names = (*section, name)
            if not is_plain_word(name):
                shared[str(self.of(section, name))] = self.of(names, value)
            elif isinstance(value, dict):
                shared[name] = self.settings(value, names)
            else:
                shared[name] = value if is_public(names, value) else self.of(names, value)
        return shared

    def label(self, noun: str, text: str) -> str:
        """Ours stand for themselves."""
        name = PurePath(text).name
        return name if name in _OUR_WORDS else f"{noun} {self.of(noun, text)}"


class _SharedRun(StoredRun):
    """It takes over no attribute that is not listed here. Its `path` is only to be read from."""

    def __init__(self, run: StoredRun, stand_ins: _StandIns) -> None:
        if run.objective and not _METRIC.fullmatch(run.objective.key):
            raise UsageError(f"{run.objective.key!r} may hold a path. --monitor names another")
        self.path, self._header, self._judge = run.path, run._header, run._judge
        self.id, self.started, self.last_started = run.id, run.started, run.last_started
        self.world_size, self.ranks, self.has_times = run.world_size, run.ranks, run.has_times
        self.launcher, self.base = run.launcher, run.base
        self.project = self.note = None
        self.place = f"folder {stand_ins.of('place', run.place)}"
        is_of_the_home_folder = run.name == Path.home().name
        self.name = run.name if _NAME.fullmatch(run.name) and not is_of_the_home_folder else "run"
        self.tags = list(filter(_NAME.fullmatch, run.tags))
        self.config = stand_ins.settings(run.config)
        if run.recipe.model:
            self.config["model"] = run.base.hub_name or stand_ins.of(
                "model", resolve_model_path(run)
            )
        self.environment = stand_ins.settings(run.environment, ("environment",))
        self.environment |= {k: v for k, v in run.environment.items() if k in _OF_THE_MACHINE}
        self.journals = _SharedJournals(run.journals, stand_ins)

    @property
    def reason(self) -> str | None:
        return super().reason and "the error is not shown here"


class _SharedJournals(Journals):
    """With the scores of each example, and none of its text."""

    def __init__(self, journals: Journals, stand_ins: _StandIns) -> None:
        vars(self).update(vars(journals))
        self._histories = {rank: _SharedHistory(journals.history(rank)) for rank in self.ranks}
        self._stand_ins = stand_ins

    def results(self, scored: Scored | None, shape: type[ResultsT]) -> ResultsT | None:
        found = super().results(scored, shape)
        if isinstance(found, Losses):
            file = self._stand_ins.label("file", found.file)
            task = found.task and self._task(found.task)
            return Losses(file=file, task=task, **_only(found, _SHARED_OF_LOSSES))
        if isinstance(found, TaskScores):
            return self._task(found)
        if isinstance(found, Drift):
            return self._drift(found)
        return None

    def _task(self, task: TaskScores) -> TaskScores:
        def without_text(question: ScoredSample) -> ScoredSample:
            answers = _only(question, "base tuned prompted blind")
            scores: Any = {
                side: a and ScoredOutput("", a.stopped, a.score) for side, a in answers.items()
            }
            return ScoredSample(
                prompt="", expected="", **scores, **_only(question, "id line leaked chat")
            )

        label = self._stand_ins.label
        return TaskScores(
            file=label("file", task.file),
            unit=label("unit", task.unit),
            scorer=task.scorer if task.has_built_in_scorer else label("scorer", task.scorer),
            questions=[without_text(question) for question in task.questions],
            **_only(task, _SHARED_OF_SCORES),
        )

    def _drift(self, drift: Drift) -> Drift:
        prompts = [
            PromptDrift(self._stand_ins.of("prompt", m.prompt), m.divergence, m.tokens, m.changed)
            for m in drift.prompts
        ]
        return Drift(self._stand_ins.label("prompts of file", drift.source), prompts)


class _SharedHistory(History):
    """With the numbers and the histograms, and the kinds of what the launch found."""

    def __init__(self, history: History) -> None:
        vars(self).update(vars(history))
        self.notes = list({note.kind: _kind_of(note) for note in history.notes}.values())
        self.worst_batches = {}
        self.examples = {
            at: each for at, each in history.examples.items() if _METRIC.fullmatch(at[0])
        }

    def keys(self) -> list[str]:
        return list(filter(_METRIC.fullmatch, super().keys()))

    def media(self) -> dict[str, dict[int, MediaDescription]]:
        return {
            key: by_step
            for key, by_step in super().media().items()
            if _METRIC.fullmatch(key)
            and all(m.get("kind") == "histogram" for m in by_step.values())
        }


def _only(struct: Any, fields: str) -> dict[str, Any]:
    """Return the listed fields. A field that is added later stays private until it is listed."""
    return {name: getattr(struct, name) for name in fields.split()}


def _kind_of(note: Note) -> Note:
    advice = PROBLEM_KINDS[note.kind].advice if note.kind in PROBLEM_KINDS else ""
    return Note(
        note.kind, f"The launch found a problem of the kind {note.kind}.", advice, note.alarm
    )
