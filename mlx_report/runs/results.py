"""What a model scored on each held-out example. A `Scored` line in the journal names the file."""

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
from mlx_report.runs.media.per_example import PerExample, is_majority
from mlx_report.utils.formatting import escape_surrogates
from mlx_report.utils.messages import warn
from mlx_report.utils.metrics import ResultKind, TrainingMode

_FILE_NAME = re.compile(rf"{SCORES_DIR}/[0-9a-f]+\.json")


class ResultFingerprint(msgspec.Struct, frozen=True):
    """What results are of: checksums of the weights, their base, and the held-out file's rows."""

    weights: str
    base: str
    rows: str | None = None


class AnswerLoss(msgspec.Struct, array_like=True, frozen=True):
    """Sums over the tokens of an example's answer, with its end token."""

    tokenization: int  # a checksum of those tokens alone
    nll: float
    tokens: int
    correct: int
    size: int
    is_whole: bool  # The length limit has cut nothing off.
    kind: int = 0  # of its row

    @property
    def per_token(self) -> float:
        return self.nll / self.tokens


class ExampleLoss(msgspec.Struct, array_like=True, frozen=True):
    """Sums over the tokens that an example teaches. Padding is none of them."""

    id: str  # a hash of the row's content
    tokenization: int  # a checksum of its tokens and mask; only equal ones compare
    line: int
    nll: float
    tokens: int
    correct: int
    size: int  # the bytes of the text behind those tokens
    leaked: bool = False
    answer: AnswerLoss | None = None
    rejected: AnswerLoss | None = None  # of a pair
    chat: str | None = None  # the id of a longer row that begins with this one


class ScoredOutput(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a model made of a prompt, what the scorer took from that, and `why` it is wrong."""

    text: str
    stopped: bool
    score: float
    extracted: str | None = None
    why: str = ""


class ScoredSample(msgspec.Struct, frozen=True, omit_defaults=True):
    """A turn of a held-out row, with the answers of the tuned model and of its controls."""

    id: str  # the row's
    line: int
    prompt: str
    expected: str
    base: ScoredOutput
    tuned: ScoredOutput
    leaked: bool = False
    prompted: ScoredOutput | None = None
    blind: ScoredOutput | None = None
    chat: str | None = None


class BaselineSetup(msgspec.Struct, frozen=True, omit_defaults=True):
    """How the controls were set up.

    Attributes:
        has_labels: The answers are drawn from a few.
        left_out: Why a control makes no sense for these rows, by its name.
        starts_from_adapter: The base has the adapter that the training began from.
    """

    shots: int = 0
    has_instruction: bool = False
    has_labels: bool = False
    left_out: dict[str, str] = {}
    goal: TrainingMode = "answers"
    starts_from_adapter: bool = False

    @property
    def needs_shuffled_prompts(self) -> bool:
        """Whether the blind control takes a pass of its own. For labels it is the commonest."""
        return self.goal in ("answers", "pictures") and not self.has_labels


class PromptUsage(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a model expects to be prompted. It holds nothing of any one row.

    Attributes:
        is_text: It continues text, and knows no chat template.
        answer_after: What its prompts end with, if they are text.
        template_options: Those that make the chat template prompt as in training.
        extra_stops: The tokens that end its answers, and that its configuration does not name.
    """

    is_text: bool = False
    answer_after: str | None = None
    has_system_prompt: bool = False
    has_tools: bool = False
    template_options: dict[str, bool] | None = None
    extra_stops: tuple[str, ...] = ()

    def flags(self, prompt: str | None = None, system: str | None = None) -> list[str]:
        """Those of `mlx_lm.generate`."""
        flags = ["--ignore-chat-template"] if self.is_text else []
        flags += ["--system-prompt", system] if system else []
        if self.template_options:
            flags += ["--chat-template-config", json.dumps(self.template_options)]
        flags += ["--extra-eos-token", *self.extra_stops] if self.extra_stops else []
        prompt = prompt or f"Hello{self.answer_after or ''}".rstrip(" ")
        return [*flags, "--prompt", prompt.replace("\n", "\\n")]  # It reads the escape.


class TaskScores(msgspec.Struct):
    """Generated answers, scored.

    Attributes:
        has_fitted_limit: `max_tokens` followed from the expected answers.
        is_blind_constant: The blind control gives the commonest answer, and not another row's.
        picked_from: The number of weights that were scored on these rows, to choose among.
        unscored: How many rows are left out because the scorer failed on them.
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

    def by_turn(self) -> dict[tuple[str, int], ScoredSample]:
        """Return the questions by their row and turn, which match across evaluations."""
        keys = number_turns(question.id for question in self.questions)
        return dict(zip(keys, self.questions, strict=True))

    @property
    def has_built_in_scorer(self) -> bool:
        """One of the user's is named for its file, whose checksum is its version."""
        return self.scorer_version <= 0


def number_turns(ids: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Number the repeats of each id, since the turns of one row all have its id."""
    seen = Counter[str]()
    for row_id in ids:
        seen[row_id] += 1
        yield row_id, seen[row_id]


class Losses(msgspec.Struct, omit_defaults=True):
    """A validation, or an evaluation with the base model's losses on the same examples.

    Attributes:
        left_out: How many rows were not scored, because they were trained on.
        prompted: The base's losses, after examples of the task.
        blind: The tuned model's, after another row's prompt. `base_blind` are the base's.
        picked_from: The number of weights that were scored on these rows, to choose among.
        task: A validation's, under `--scorer`.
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

    @property
    def has_same_tokenization(self) -> bool:
        """Whether the base and the tuned model were scored on the same tokens of each row."""
        of_the_base = {each.id: (each.answer or each).tokenization for each in self.base}
        shared = (each for each in self.tuned if each.id in of_the_base)
        has_answers = any(each.answer for each in self.base)
        return all(
            ((each.answer or each) if has_answers else each).tokenization == of_the_base[each.id]
            for each in shared
        )

    @property
    def goal(self) -> TrainingMode:
        return self.controls.goal if self.controls else "answers"


class PromptDrift(msgspec.Struct, frozen=True):
    """How differently a tuned model would give the base model's answer to a prompt."""

    prompt: str
    divergence: float  # in nats, summed over the answer's tokens
    tokens: int
    changed: int  # tokens where it prefers another


class Drift(msgspec.Struct):
    """`source` says where the prompts came from."""

    source: str
    prompts: list[PromptDrift]
    basis: ResultFingerprint | None = None


class LoggedExamples(msgspec.Struct, omit_defaults=True):
    """A loop's own `PerExample`. Without `ids`, the examples go by their places.

    Attributes:
        majority: Whether each example's target is the most common one, if targets were given.
    """

    values: list[float]
    weights: list[float] | None = None
    ids: list[str] | None = None
    majority: list[bool] | None = None


ResultsT = TypeVar("ResultsT", Losses, TaskScores, Drift, LoggedExamples)


def encode_results(
    run: Path, step: int, kind: ResultKind, results: ResultsT, **about: Any
) -> tuple[Scored, list[tuple[Path, bytes]]]:
    """The arguments of `Journal.append`. `about` are further fields of the event."""
    name, data = _as_a_file(results)
    return Scored(step, kind, name, **about), [(run / name, data)]


def encode_examples(
    run: Path, step: int, key: str, examples: PerExample
) -> tuple[Examples, list[tuple[Path, bytes]]]:
    """The arguments of `Journal.append`."""
    weights = None if (examples.weights == 1).all() else examples.weights.tolist()
    values = np.nan_to_num(examples.values).tolist()  # One with no weight may be NaN.
    ids = examples.ids and list(map(escape_surrogates, examples.ids))
    name, data = _as_a_file(LoggedExamples(values, weights, ids, is_majority(examples)))
    return Examples(step, key, name), [(run / name, data)]


def _as_a_file(results: msgspec.Struct) -> tuple[str, bytes]:
    data = msgspec.json.encode(results)
    return f"{SCORES_DIR}/{hashlib.sha256(data).hexdigest()[:32]}.json", data


def read_results(
    run: Path, scored: Scored | Examples | None, shape: type[ResultsT]
) -> ResultsT | None:
    """A file that is missing or damaged is named, and is None."""
    if scored is None or not _FILE_NAME.fullmatch(scored.file):
        return None
    try:
        return msgspec.json.decode((run / scored.file).read_bytes(), type=shape)
    except (OSError, msgspec.DecodeError):
        warn(f"the scores of step {scored.step:,} are missing or damaged: {run / scored.file}")
        return None
