"""Metric definitions, the monitored metric of a run, and the meaning of common metric names."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import attrgetter
from typing import Any, Literal, NamedTuple, Self, get_args

from mlx_report.utils.formatting import split_words
from mlx_report.utils.messages import UsageError

# Whether a lower or a higher value is better.
Mode = Literal["min", "max"]
MODES: tuple[Mode, ...] = get_args(Mode)
# The kind of stored result that a metric is computed from. The result of a validation includes
# that of its task, if it had one.
ResultKind = Literal[
    "validation", "loss", "task", "task:general", "task:regression", "drift", "logged"
]
# What a model is trained and evaluated on: reference answers, preference pairs, a reward function,
# or answers about images.
TrainingMode = Literal["answers", "pairs", "reward", "pictures"]
Split = Literal["train", "validation", "test"]

LEAKED_TEST_KEY = "leaked_test_examples"  # how many test rows were trained on
MIN_EXAMPLES = 25  # With fewer, confidence intervals cover the true value less often than stated.


@dataclass(frozen=True, kw_only=True)
class Metric:
    """A metric that is stored per example. Its value is the sum of totals over the sum of weights.

    Attributes:
        key: The name under which it is logged.
        heading: Its name in tables.
        mode: Whether a lower or a higher value is better.
        kind: The kind of stored result that it is computed from.
        total: Returns an example's contribution to the numerator.
        weight: Returns an example's contribution to the denominator.
        depends_on_tokenizer: It is comparable only between models with the same architecture and
            the same tokens.
        is_percentage: It is shown as a percentage.
        part: The part of an example that it measures: all the tokens that are trained on
            (`learned`), those of the answer or of the rejected answer, or the model's generated
            output (`reply`).
    """

    key: str
    heading: str
    mode: Mode
    kind: ResultKind
    total: Callable[[Any], float]
    weight: Callable[[Any], float] = attrgetter("tokens")
    depends_on_tokenizer: bool = True
    is_percentage: bool = False
    part: Literal["learned", "answer", "rejected", "reply"] = "learned"

    def cost(self, value: float) -> float:
        """Return the value with its sign chosen so that lower is better."""
        return value if self.mode == "min" else -value


def _unit_weight(example: Any) -> float:
    return 1


NLL = Metric(key="eval/nll", heading="loss", mode="min", kind="loss", total=attrgetter("nll"))
TOKEN_ACCURACY = Metric(
    key="eval/token_accuracy",
    heading="token accuracy",
    mode="max",
    kind="loss",
    total=attrgetter("correct"),
    is_percentage=True,
)
BITS_PER_BYTE = Metric(
    key="eval/bits_per_byte",
    heading="bits per byte",
    mode="min",
    kind="loss",
    total=lambda example: example.nll / math.log(2),
    weight=attrgetter("size"),
    depends_on_tokenizer=False,
)
SCORE = Metric(
    key="eval/score",
    heading="score",
    mode="max",
    kind="task",
    total=attrgetter("score"),
    weight=_unit_weight,
    depends_on_tokenizer=False,
    part="reply",
)
# These two are not logged. Their values are in the fields of `ScoredSample` with their names.
DETAILS = replace(SCORE, key="eval/details", heading="details", is_percentage=True)
GROUNDING = replace(DETAILS, key="eval/grounding", heading="grounding")
UNFINISHED = Metric(
    key="eval/unfinished",
    heading="unfinished",
    mode="min",
    kind="task",
    total=lambda answer: not answer.stopped,
    weight=_unit_weight,
    depends_on_tokenizer=False,
    is_percentage=True,
    part="reply",
)
ANSWER_LOSS = replace(NLL, key="eval/answer_loss", heading="answer loss", part="answer")
ANSWER_BITS = replace(BITS_PER_BYTE, key="eval/answer_bits_per_byte", part="answer")
# Greedy decoding reproduces an answer exactly when each token is the argmax after those before it.
ANSWER_ACCURACY = Metric(
    key="eval/answer_accuracy",
    heading="answer accuracy",
    mode="max",
    kind="loss",
    total=lambda answer: answer.correct == answer.tokens,
    weight=attrgetter("is_whole"),
    is_percentage=True,
    part="answer",
)
# It compares losses per token, or the shorter answer would nearly always be the more likely.
PREFERRED = Metric(
    key="eval/preferred",
    heading="chosen preferred",
    mode="max",
    kind="loss",
    total=lambda pair: pair.answer.per_token < pair.rejected.per_token,
    weight=lambda pair: bool(pair.answer and pair.rejected),
    depends_on_tokenizer=False,
    is_percentage=True,
)
REJECTED_LOSS = replace(NLL, key="eval/rejected_loss", heading="rejected loss", part="rejected")
DRIFT = Metric(
    key="eval/drift", heading="drift", mode="min", kind="drift", total=attrgetter("divergence")
)

VAL_NLL = replace(NLL, key="val_nll", heading="loss without padding", kind="validation")
VAL_TOKEN_ACCURACY = replace(TOKEN_ACCURACY, key="val_token_accuracy", kind="validation")
VAL_ANSWER_LOSS = replace(ANSWER_LOSS, key="val_answer_loss", kind="validation")
VAL_ANSWER_ACCURACY = replace(ANSWER_ACCURACY, key="val_answer_accuracy", kind="validation")
VAL_SCORE = replace(SCORE, key="val_score", kind="validation")
VAL_PREFERRED = replace(PREFERRED, key="val_preferred", kind="validation")
VAL_REWARD = replace(SCORE, key="val_reward", heading="reward", kind="validation")

# The metric that selects the best weights in each training mode, unless the user names another.
DEFAULT_MONITORS: dict[TrainingMode, Metric] = {
    "answers": VAL_ANSWER_LOSS,
    "pairs": VAL_PREFERRED,
    "reward": VAL_REWARD,
}


def _index_by_key(*metrics: Metric) -> dict[str, Metric]:
    return {metric.key: metric for metric in metrics}


EVAL_METRICS = _index_by_key(
    SCORE, PREFERRED, ANSWER_LOSS, NLL, TOKEN_ACCURACY, BITS_PER_BYTE, UNFINISHED, DRIFT
)
ANSWER_VALIDATION_METRICS = (VAL_ANSWER_LOSS, VAL_ANSWER_ACCURACY, VAL_NLL, VAL_TOKEN_ACCURACY)
VALIDATION_METRICS = _index_by_key(*ANSWER_VALIDATION_METRICS, VAL_SCORE, VAL_PREFERRED, VAL_REWARD)

_DISPLAY_NAMES = {
    "train_loss": "training loss",
    "val_loss": "validation loss",
    VAL_ANSWER_LOSS.key: "answer loss",
    VAL_REWARD.key: "held-out reward",
    VAL_PREFERRED.key: "share of chosen answers preferred",
}


def find_metric(key: str) -> Metric | None:
    """Return the per-example metric that is used to test differences in a key, if there is one.

    mlx-lm's `val_loss` counts padding, which belongs to no example, so it maps to `val_nll`.
    """
    if key in ("val_loss", "val_perplexity"):
        return VAL_NLL
    return EVAL_METRICS.get(key) or VALIDATION_METRICS.get(key)


def make_logged_metric(key: str, mode: Mode) -> Metric:
    """Create the metric for a key that a custom training loop logs per example.

    A loss (mode `min`) is assumed to depend on the tokenizer, and a score (mode `max`) is not.
    """
    return Metric(
        key=key,
        heading=key,
        mode=mode,
        kind="logged",
        total=attrgetter("total"),
        depends_on_tokenizer=mode == "min",
    )


def get_display_name(key: str) -> str:
    """Return a metric's name for use in a sentence, or the key if it has no such name."""
    return _DISPLAY_NAMES.get(key, key)


@dataclass(frozen=True)
class MonitoredMetric:
    """The metric that ranks a run's weights, and whether its lowest or highest value is best."""

    key: str
    mode: Mode

    @classmethod
    def from_arguments(cls, monitor: str | None, mode: str | None = None) -> Self | None:
        """Create one from a user's `monitor` and `mode`, or return None if neither was given.

        Raises:
            UsageError: Either is invalid, or the mode is missing and cannot be inferred.
        """
        if monitor is None and mode is None:
            return None
        if not isinstance(monitor, str) or not monitor:
            raise UsageError(f"monitor must be the name of a metric, not {monitor!r}")
        if mode is None:
            mode = infer_mode(monitor)
        if mode is None:
            raise UsageError(
                f"cannot tell whether a lower or a higher {monitor!r} is better. Pass "
                'mode="min" or "max"'
            )
        if mode not in MODES:
            raise UsageError(f'mode must be "min" or "max", not {mode!r}')
        return cls(monitor, mode)

    @property
    def is_validation_loss(self) -> bool:
        """Whether it is the validation loss, under any common spelling."""
        return self.mode == "min" and _parse_key(self.key) == ("validation", ("loss",))

    def cost(self, value: float | None) -> float:
        """Return the value signed so that lower is better, or inf if missing or non-finite."""
        if value is None or not math.isfinite(value):
            return math.inf
        return value if self.mode == "min" else -value

    def improves(self, value: float, best: float | None, min_delta: float = 0.0) -> bool:
        """Return whether `value` is better than `best` by more than `min_delta`."""
        return self.cost(value) < self.cost(best) - min_delta


VALIDATION_LOSS = MonitoredMetric("val_loss", "min")

_SPLIT_BY_WORD: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "evaluation", "dev"), "validation"),
    "test": "test",
}
_MODE_BY_WORD: dict[str, Mode] = {
    **dict.fromkeys("loss nll ce perplexity ppl bpb bpc error err wer cer".split(), "min"),
    **dict.fromkeys("mse mae rmse fid".split(), "min"),
    **dict.fromkeys("acc accuracy accuracies top f precision recall auc auroc map".split(), "max"),
    **dict.fromkeys("iou miou dice bleu rouge psnr ssim reward rewards".split(), "max"),
}
_IGNORED_WORDS = {"mean", "avg", "average", "total", "epoch", "step", "rate", "macro", "micro"}


def infer_mode(key: str) -> Mode | None:
    """Infer from a common name, such as `eval/loss` or `valAcc`, which direction is better."""
    metric = find_metric(key)
    if metric is not None:
        return metric.mode
    words = _parse_key(key).words
    if not words or "rejected" in words:
        return None
    # The last word names the quantity: `top1_error` is an error, and `loss_scale` is not a loss.
    return _MODE_BY_WORD.get(words[-1])


def infer_split(key: str) -> Split | None:
    """Return the data split that a key names, or None if it names none."""
    return _parse_key(key).split


def is_training_key(key: str) -> bool:
    """Return whether a key names the training split, or is a bare `loss`."""
    return infer_split(key) == "train" or find_loss_key([key], "train") == key


def find_loss_key(keys: Iterable[str], split: Split) -> str | None:
    """Return the key that holds a split's loss. A bare `loss` counts as the training loss."""
    loss_keys = [key for key in keys if _parse_key(key).words == ("loss",)]
    candidates = [key for key in loss_keys if infer_split(key) == split]
    if not candidates and split == "train":
        candidates = [key for key in loss_keys if infer_split(key) is None]
    return min(candidates, key=_is_nonstandard_name, default=None)


def find_monitor_candidates(keys: Iterable[str]) -> list[MonitoredMetric]:
    """Return the held-out metrics among the keys, with the best one to monitor first.

    Validation metrics come before test metrics, and losses before other metrics.
    """

    def sort_key(candidate: MonitoredMetric) -> tuple[bool, bool, bool]:
        split, words = _parse_key(candidate.key)
        return split == "test", words != ("loss",), _is_nonstandard_name(candidate.key)

    candidates = []
    for key in keys:
        if infer_split(key) not in ("validation", "test"):
            continue
        mode = infer_mode(key)
        if mode is not None:
            candidates.append(MonitoredMetric(key, mode))
    return sorted(candidates, key=sort_key)


def _is_nonstandard_name(key: str) -> bool:
    """Return False for mlx-lm's own loss names, so that they sort before other spellings."""
    return key not in ("train_loss", "val_loss", "test_loss")


class _ParsedKey(NamedTuple):
    """A key's split and its other words: `val/top1_error` has the words `top` and `error`."""

    split: Split | None
    words: tuple[str, ...]


@lru_cache(maxsize=2**14)
def _parse_key(key: str) -> _ParsedKey:
    words = split_words(key)
    split = next((_SPLIT_BY_WORD[word] for word in words if word in _SPLIT_BY_WORD), None)
    others = [word for word in words if word not in _SPLIT_BY_WORD and word not in _IGNORED_WORDS]
    return _ParsedKey(split, tuple(others))
