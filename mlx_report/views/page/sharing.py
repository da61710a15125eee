"""Redacted views of runs for `html --share`: numbers, and only the texts that are allowed here.

Any other text is replaced by a placeholder such as `#2`, and equal texts get equal placeholders.
So the runs compare as they really do, and no template can show private text by accident.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

from mlx_report.analysis.answers import LABEL_SCORER, NO_LABEL_REASON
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
from mlx_report.runs.suspects import SuspectRows
from mlx_report.utils.messages import UsageError
from mlx_report.utils.training_config import is_plain_word, is_public

_PUBLIC_ENVIRONMENT_KEYS = ("os", "chip", "versions")
_BUILT_IN_LABELS = ("test.jsonl", "valid.jsonl", "everyday prompts", "line", "row")
# Only the fields in these lists are copied, so a new field stays private until it is listed.
_PUBLIC_LOSS_FIELDS = (
    "tuned base prompted blind base_blind is_plain_text left_out basis controls picked_from "
    "training_fit last_training_fit"
).split()
_PUBLIC_TASK_FIELDS = (
    "scorer_version max_tokens left_out controls has_fitted_limit is_blind_constant picked_from "
    "unscored"
).split()
_PUBLIC_SAMPLE_FIELDS = "id line leaked chat details grounding".split()
_SAMPLE_OUTPUT_FIELDS = "base tuned prompted blind".split()
_SAFE_NAME = re.compile(r"\w[\w .,=+()-]{0,99}")
_SAFE_METRIC_KEY = re.compile(r"[\w .,@:%=+()-]+(/(?!Users/|home/|Volumes/)[\w .,@%=+()-]+)*")


class Placeholder(str):
    """A string such as `#2` that replaces a text which may be private."""


def redact_runs(runs: list[StoredRun]) -> list[StoredRun]:
    """Return views of the runs without paths, hosts, prompts or rows of data.

    Run names, tags and metric keys stay if they are plain words.

    Raises:
        UsageError: The key of a run's monitored metric may contain a path.
    """
    redactor = _Redactor()
    return [_RedactedRun(run, redactor) for run in runs]


def drop_placeholders(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings whose values were not redacted."""
    return {name: value for name, value in settings.items() if not isinstance(value, Placeholder)}


class _Redactor:
    """Replaces private values with placeholders, which are numbered separately in each topic."""

    def __init__(self) -> None:
        self._numbers: dict[object, dict[str, int]] = defaultdict(dict)

    def redact(self, topic: object, value: Any) -> Placeholder:
        """Return the value's placeholder, which is the same every time within a topic."""
        numbers = self._numbers[topic]
        number = numbers.setdefault(repr(value), len(numbers) + 1)
        return Placeholder(f"#{number}")

    def redact_settings(
        self, settings: dict[str, Any], section: tuple[str, ...] = ()
    ) -> dict[str, Any]:
        """Copy nested settings, replacing each name and value that is not known to be public."""
        redacted: dict[str, Any] = {}
        for name, value in settings.items():
            path = (*section, name)
            if not is_plain_word(name):
                redacted[str(self.redact(section, name))] = self.redact(path, value)
            elif isinstance(value, dict):
                redacted[name] = self.redact_settings(value, path)
            elif is_public(path, value):
                redacted[name] = value
            else:
                redacted[name] = self.redact(path, value)
        return redacted

    def redact_label(self, noun: str, text: str) -> str:
        """Return a label such as "file #1", unless the text is one of the built-in names."""
        name = PurePath(text).name
        if name in _BUILT_IN_LABELS:
            return name
        return f"{noun} {self.redact(noun, text)}"


class _RedactedRun(StoredRun):
    """A run without private text. It has only the attributes that are copied here.

    Its `path` is the real one. That is for reading files, and must not be shown.
    """

    def __init__(self, run: StoredRun, redactor: _Redactor) -> None:
        if run.objective and not _SAFE_METRIC_KEY.fullmatch(run.objective.key):
            raise UsageError(
                f"cannot share the monitored metric {run.objective.key!r}, because its name may "
                "contain a path. Choose another with --monitor"
            )
        self.path = run.path
        self._header = run._header
        self._objective_override = run._objective_override
        self.id = run.id
        self.started = run.started
        self.last_started = run.last_started
        self.world_size = run.world_size
        self.ranks = run.ranks
        self.has_times = run.has_times
        self.launcher = run.launcher
        self.base = run.base
        self.project = None
        self.note = None
        self.place = f"folder {redactor.redact('place', run.place)}"
        # A run that is named after the home folder would reveal the user name.
        has_safe_name = _SAFE_NAME.fullmatch(run.name) and run.name != Path.home().name
        self.name = run.name if has_safe_name else "run"
        self.tags = [tag for tag in run.tags if _SAFE_NAME.fullmatch(tag)]
        self.config = redactor.redact_settings(run.config)
        if run.training_config.model:
            model = run.base.hub_name or redactor.redact("model", resolve_model_path(run))
            self.config["model"] = model
        self.environment = redactor.redact_settings(run.environment, ("environment",))
        for key, value in run.environment.items():
            if key in _PUBLIC_ENVIRONMENT_KEYS:
                self.environment[key] = value
        self.journals = _RedactedJournals(run.journals, redactor)

    @property
    def reason(self) -> str | None:
        """A fixed sentence in place of the reason why the run ended, if there is one."""
        reason = super().reason
        return "the error is not shown here" if reason else reason


class _RedactedJournals(Journals):
    """A run's journals, with the scores of each sample but none of its text."""

    def __init__(self, journals: Journals, redactor: _Redactor) -> None:
        vars(self).update(vars(journals))
        self._histories = {rank: _RedactedHistory(journals.history(rank)) for rank in self.ranks}
        self._redactor = redactor

    def results(self, scored: Scored | None, shape: type[ResultsT]) -> ResultsT | None:
        """Read stored results and redact them. Results of any other type are withheld."""
        results = super().results(scored, shape)
        if isinstance(results, Losses):
            return Losses(
                file=self._redactor.redact_label("file", results.file),
                task=self._redact_task(results.task) if results.task else None,
                **_get_fields(results, _PUBLIC_LOSS_FIELDS),
            )
        if isinstance(results, TaskScores):
            return self._redact_task(results)
        if isinstance(results, Drift):
            return self._redact_drift(results)
        return None

    def suspects(self) -> SuspectRows | None:
        """Withhold the suspect training rows, which are nothing but private text."""
        return None

    def _redact_task(self, task: TaskScores) -> TaskScores:
        redact_label = self._redactor.redact_label

        def redact_answer(text: str) -> str:
            # Labels stay distinct, so that one which the model never gets right is still reported.
            if task.scorer == LABEL_SCORER and text:
                return self._redactor.redact("answer", text)
            return ""

        return TaskScores(
            file=redact_label("file", task.file),
            unit=redact_label("unit", task.unit),
            scorer=task.scorer if task.has_built_in_scorer else redact_label("scorer", task.scorer),
            questions=[_redact_sample(sample, redact_answer) for sample in task.questions],
            **_get_fields(task, _PUBLIC_TASK_FIELDS),
        )

    def _redact_drift(self, drift: Drift) -> Drift:
        prompts = [
            PromptDrift(
                prompt=self._redactor.redact("prompt", result.prompt),
                divergence=result.divergence,
                tokens=result.tokens,
                changed=result.changed,
            )
            for result in drift.prompts
        ]
        return Drift(self._redactor.redact_label("prompts of file", drift.source), prompts)


class _RedactedHistory(History):
    """A history with only numbers, histograms and the kinds of the preflight findings."""

    def __init__(self, history: History) -> None:
        vars(self).update(vars(history))
        notes_by_kind = {note.kind: _redact_note(note) for note in history.notes}
        self.notes = list(notes_by_kind.values())
        self.worst_batches = {}
        self.examples = {
            (key, step): examples
            for (key, step), examples in history.examples.items()
            if _SAFE_METRIC_KEY.fullmatch(key)
        }

    def keys(self) -> list[str]:
        """Return the metric keys that do not look like private paths."""
        return [key for key in super().keys() if _SAFE_METRIC_KEY.fullmatch(key)]

    def media(self) -> dict[str, dict[int, MediaDescription]]:
        """Return the media that have a safe key and are histograms at every step."""
        return {
            key: descriptions
            for key, descriptions in super().media().items()
            if _SAFE_METRIC_KEY.fullmatch(key)
            and all(description.get("kind") == "histogram" for description in descriptions.values())
        }


def _get_fields(struct: Any, names: list[str]) -> dict[str, Any]:
    return {name: getattr(struct, name) for name in names}


def _redact_sample(sample: ScoredSample, redact_answer: Callable[[str], str]) -> ScoredSample:
    """Copy a sample with its scores, without its prompt, and with its answers redacted."""
    outputs: dict[str, Any] = {
        name: _redact_output(output, redact_answer) if output else None
        for name, output in _get_fields(sample, _SAMPLE_OUTPUT_FIELDS).items()
    }
    return ScoredSample(
        prompt="",
        expected=redact_answer(sample.expected),
        **outputs,
        **_get_fields(sample, _PUBLIC_SAMPLE_FIELDS),
    )


def _redact_output(output: ScoredOutput, redact_answer: Callable[[str], str]) -> ScoredOutput:
    return ScoredOutput(
        text=redact_answer(output.text),
        stopped=output.stopped,
        score=output.score,
        extracted=output.extracted and redact_answer(output.extracted),
        why=output.why if output.why == NO_LABEL_REASON else "",
    )


def _redact_note(note: Note) -> Note:
    """Replace a preflight finding's message and advice with the generic ones for its kind."""
    return Note(
        kind=note.kind,
        message=f"The checks before training found a problem: {note.kind}.",
        advice=PROBLEM_KINDS[note.kind].advice if note.kind in PROBLEM_KINDS else "",
        alarm=note.alarm,
    )
