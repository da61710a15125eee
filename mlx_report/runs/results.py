"""The per-example results of validations and evaluations, and the files that store them.

A `Scored` or `Examples` event in the journal names each file. The field names are stored keys, so
some keep older terms: a "control" is a baseline, "prompted" is the few-shot baseline, and "blind"
is the majority-class or shuffled-prompt baseline.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from mlx_report.runs.events import Examples, Scored
from mlx_report.runs.layout import SCORES_DIR
from mlx_report.runs.media.per_example import PerExample, mark_majority_targets
from mlx_report.utils.formatting import escape_surrogates
from mlx_report.utils.messages import warn
from mlx_report.utils.metrics import ResultKind, TrainingMode

_FILE_NAME = re.compile(rf"{SCORES_DIR}/[0-9a-f]+\.json")


class ResultFingerprint(msgspec.Struct, frozen=True):
    """Checksums of what was evaluated: the weights, their base model and the held-out rows."""

    weights: str
    base: str
    rows: str | None = None


class AnswerLoss(msgspec.Struct, array_like=True, frozen=True):
    """Sums over the tokens of an example's answer, including its end token.

    Attributes:
        tokenization: A checksum of those tokens alone.
        correct: How many of them the model ranks first.
        size: The length of their text in bytes.
        is_whole: The length limit has cut nothing off.
        kind: A hash of the row's system prompt and its number of turns.
    """

    tokenization: int
    nll: float
    tokens: int
    correct: int
    size: int
    is_whole: bool
    kind: int = 0

    @property
    def per_token(self) -> float:
        """The mean negative log-likelihood of a token."""
        return self.nll / self.tokens


class ExampleLoss(msgspec.Struct, array_like=True, frozen=True):
    """Sums over the tokens of an example that count towards the loss, which excludes padding.

    Attributes:
        id: A hash of the row's content.
        tokenization: A checksum of its tokens and mask. Losses compare only if this is equal.
        correct: How many of the tokens the model ranks first.
        size: The length of the tokens' text in bytes.
        leaked: The row is also in the training data.
        rejected: The loss of the rejected answer, if the row is a preference pair.
        chat: The id of a longer row that begins with this one.
    """

    id: str
    tokenization: int
    line: int
    nll: float
    tokens: int
    correct: int
    size: int
    leaked: bool = False
    answer: AnswerLoss | None = None
    rejected: AnswerLoss | None = None
    chat: str | None = None


class ScoredOutput(msgspec.Struct, frozen=True, omit_defaults=True):
    """A model's output for one prompt, and its score.

    Attributes:
        stopped: The model ended the output itself, before the token limit.
        extracted: The part of the text that the scorer took as the answer.
        why: The scorer's explanation of why the output is wrong.
    """

    text: str
    stopped: bool
    score: float
    extracted: str | None = None
    why: str = ""


class ScoredSample(msgspec.Struct, frozen=True, omit_defaults=True):
    """One turn of a held-out row, with the outputs of the fine-tuned model and of the baselines.

    Attributes:
        id: The row's id, which all of its turns share.
        prompted: The output of the few-shot baseline.
        blind: The output of the majority-class or shuffled-prompt baseline.
        chat: The id of a longer row that begins with this one.
        group: The row's value in the column that the task is grouped by.
        details: For free text, the share of the expected answer's details that are in the
            fine-tuned model's answer, and the mean share in its answers to other rows.
        grounding: For free text, the share of that answer which is taken from the prompt, and the
            same share of the expected answer.
    """

    id: str
    line: int
    prompt: str
    expected: str
    base: ScoredOutput
    tuned: ScoredOutput
    leaked: bool = False
    prompted: ScoredOutput | None = None
    blind: ScoredOutput | None = None
    chat: str | None = None
    group: str | None = None
    details: tuple[float, float] | None = None
    grounding: tuple[float, float] | None = None


class BaselineSetup(msgspec.Struct, frozen=True, omit_defaults=True):
    """How the baselines were set up.

    Attributes:
        shots: The number of examples in the few-shot prompt.
        has_labels: The answers are class labels, drawn from a small set.
        left_out: Why a baseline was skipped for these rows, by the baseline's name.
        goal: The training mode.
        starts_from_adapter: The base model includes the adapter that training began from.
    """

    shots: int = 0
    has_instruction: bool = False
    has_labels: bool = False
    left_out: dict[str, str] = {}
    goal: TrainingMode = "answers"
    starts_from_adapter: bool = False

    @property
    def needs_shuffled_prompts(self) -> bool:
        """Whether to run the shuffled-prompt baseline. Class labels use the majority class."""
        return self.goal in ("answers", "pictures") and not self.has_labels


class PromptUsage(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a model expects to be prompted. It holds no content from any single row.

    Attributes:
        is_text: The model continues plain text, with no chat template.
        answer_after: The text that its prompts end with, if they are plain text.
        template_options: The options that make the chat template prompt as in training.
        extra_stops: The tokens that end its answers, and that its configuration does not name.
    """

    is_text: bool = False
    answer_after: str | None = None
    has_system_prompt: bool = False
    has_tools: bool = False
    template_options: dict[str, bool] | None = None
    extra_stops: tuple[str, ...] = ()

    def flags(self, prompt: str | None = None, system: str | None = None) -> list[str]:
        """Return the `mlx_lm.generate` flags that prompt the model as it was trained."""
        flags = []
        if self.is_text:
            flags.append("--ignore-chat-template")
        if system:
            flags += ["--system-prompt", system]
        if self.template_options:
            flags += ["--chat-template-config", json.dumps(self.template_options)]
        if self.extra_stops:
            flags += ["--extra-eos-token", *self.extra_stops]
        prompt = prompt or f"Hello{self.answer_after or ''}".rstrip(" ")
        return [*flags, "--prompt", prompt.replace("\n", "\\n")]  # mlx-lm undoes this escape.


class TaskScores(msgspec.Struct):
    """The scored outputs of one evaluation.

    Attributes:
        questions: The samples, each with its outputs.
        basis: The fingerprint of what was evaluated.
        controls: How the baselines were set up.
        has_fitted_limit: `max_tokens` was derived from the expected answers.
        is_blind_constant: The `blind` outputs are the majority class, not another row's output.
        picked_from: The number of checkpoints that were scored on these rows, to choose among.
        unscored: How many rows were excluded because the scorer failed on them.
        group_by: The column that the samples' `group` is from.
    """

    file: str
    unit: str
    scorer: str
    scorer_version: int
    max_tokens: int
    questions: list[ScoredSample]
    left_out: int = 0
    basis: ResultFingerprint | None = None
    controls: BaselineSetup | None = None
    has_fitted_limit: bool = False
    is_blind_constant: bool = False
    picked_from: int = 1
    unscored: int = 0
    group_by: str | None = None

    def by_turn(self) -> dict[tuple[str, int], ScoredSample]:
        """Return the samples by their row and turn, which match across evaluations."""
        keys = number_turns(sample.id for sample in self.questions)
        return dict(zip(keys, self.questions, strict=True))

    @property
    def has_built_in_scorer(self) -> bool:
        """Whether the scorer is built in. A user's has its file's checksum, above 0, as version."""
        return self.scorer_version <= 0


def number_turns(ids: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Yield each id with its turn number, from 1. The turns of one row all have its id."""
    seen = Counter[str]()
    for row_id in ids:
        seen[row_id] += 1
        yield row_id, seen[row_id]


class TrainingFit(msgspec.Struct, frozen=True):
    """Of a sample of training rows, how many answers greedy decoding would reproduce exactly."""

    rows: int
    reproduced: int


class LastTrainingFit(msgspec.Struct, frozen=True):
    """The `TrainingFit` of a run's last weights, and their step."""

    step: int
    fit: TrainingFit


class Losses(msgspec.Struct, omit_defaults=True):
    """The losses of a validation, or of an evaluation with the base model's on the same examples.

    Attributes:
        left_out: How many rows were not scored, because they were trained on.
        basis: The fingerprint of what was evaluated.
        controls: How the baselines were set up.
        prompted: The base model's losses with a few-shot prompt.
        blind: The fine-tuned model's losses with shuffled prompts.
        base_blind: The base model's losses with shuffled prompts.
        picked_from: The number of checkpoints that were scored on these rows, to choose among.
        task: The scored outputs: of each validation with `--scorer`, or else of the final one.
        training_fit: How well the weights fit their training rows. It is measured at the end.
        last_training_fit: The same for the run's last weights, if these do not generalize.
    """

    file: str
    tuned: list[ExampleLoss]
    base: list[ExampleLoss] = []
    is_plain_text: bool = False
    left_out: int = 0
    basis: ResultFingerprint | None = None
    controls: BaselineSetup | None = None
    prompted: list[ExampleLoss] = []
    blind: list[ExampleLoss] = []
    base_blind: list[ExampleLoss] = []
    picked_from: int = 1
    task: TaskScores | None = None
    usage: PromptUsage | None = None
    training_fit: TrainingFit | None = None
    last_training_fit: LastTrainingFit | None = None

    @property
    def has_same_tokenization(self) -> bool:
        """Whether the base and the fine-tuned model were scored on the same tokens of each row."""
        base_checksums = {loss.id: (loss.answer or loss).tokenization for loss in self.base}
        base_has_answers = any(loss.answer for loss in self.base)
        for loss in self.tuned:
            compared = loss.answer if base_has_answers and loss.answer else loss
            if loss.id in base_checksums and compared.tokenization != base_checksums[loss.id]:
                return False
        return True

    @property
    def goal(self) -> TrainingMode:
        """The training mode."""
        return self.controls.goal if self.controls else "answers"


class PromptDrift(msgspec.Struct, frozen=True):
    """How far a fine-tuned model's predictions have moved on the base model's answer."""

    prompt: str
    divergence: float  # in nats, summed over the answer's tokens
    tokens: int
    changed: int  # the number of positions where its top token is a different one


class Drift(msgspec.Struct):
    """The drift on a set of prompts. `source` says where the prompts came from."""

    source: str
    prompts: list[PromptDrift]
    basis: ResultFingerprint | None = None


class LoggedExamples(msgspec.Struct, omit_defaults=True):
    """A `PerExample` that a training loop logged. Without `ids`, examples match by position.

    Attributes:
        majority: Whether each example's target is the most common one, if targets were given.
    """

    values: list[float]
    weights: list[float] | None = None
    ids: list[str] | None = None
    majority: list[bool] | None = None


ResultsT = TypeVar("ResultsT", Losses, TaskScores, Drift, LoggedExamples)


def encode_results(
    run: Path, step: int, kind: ResultKind, results: ResultsT, **event_fields: Any
) -> tuple[Scored, list[tuple[Path, bytes]]]:
    """Encode results as an event and the file that it names, to pass to `Journal.append`."""
    name, data = _encode_file(results)
    return Scored(step, kind, name, **event_fields), [(run / name, data)]


def encode_examples(
    run: Path, step: int, key: str, examples: PerExample
) -> tuple[Examples, list[tuple[Path, bytes]]]:
    """Encode a `PerExample` as an event and the file that it names, for `Journal.append`."""
    logged = LoggedExamples(
        values=np.nan_to_num(examples.values).tolist(),  # An example with no weight may be NaN.
        majority=mark_majority_targets(examples),
    )
    if (examples.weights != 1).any():
        logged.weights = examples.weights.tolist()
    if examples.ids is not None:
        logged.ids = list(map(escape_surrogates, examples.ids))
    name, data = _encode_file(logged)
    return Examples(step, key, name), [(run / name, data)]


def _encode_file(results: msgspec.Struct) -> tuple[str, bytes]:
    """Return a file name derived from the content, and the content as JSON."""
    data = msgspec.json.encode(results)
    return f"{SCORES_DIR}/{hashlib.sha256(data).hexdigest()[:32]}.json", data


def read_results(
    run: Path, scored: Scored | Examples | None, result_type: type[ResultsT]
) -> ResultsT | None:
    """Read the file that an event names. If it is missing or damaged, warn and return None."""
    if scored is None or not _FILE_NAME.fullmatch(scored.file):
        return None
    try:
        return msgspec.json.decode((run / scored.file).read_bytes(), type=result_type)
    except (OSError, msgspec.DecodeError):
        warn(f"the scores of step {scored.step:,} are missing or damaged: {run / scored.file}")
        return None
