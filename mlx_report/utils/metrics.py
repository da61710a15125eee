"""What "better" means in a run, and what the usual names of metrics stand for.

The metrics that are kept by example: how each adds up, and across what it compares.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import attrgetter
from typing import Any, Literal, NamedTuple, Self, get_args

from mlx_report.utils.formatting import split_words
from mlx_report.utils.messages import UsageError

Mode = Literal["min", "max"]
# Of the stored results that a metric comes from. A validation's hold its task's, if it had one.
ResultKind = Literal["validation", "loss", "task", "drift", "logged"]
# What held-out rows hold a model to.
TrainingMode = Literal["answers", "pairs", "reward", "pictures"]

MIN_EXAMPLES = 25  # With fewer, the intervals cover less often than they say.
Split = Literal["train", "validation", "test"]


@dataclass(frozen=True)
class Metric:
    """The sum of the examples' `total`, over the sum of their `weight`.

    Attributes:
        is_by_token: It compares only between models with the same network and tokens.
        is_percentage: It is shown as a percentage.
        part: Of an example: all that it teaches, its answer's tokens, or the model's reply.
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
        """Lower is better."""
        return value if self.mode == "min" else -value


def _one(_: Any) -> float:
    return 1


NLL = Metric("eval/nll", "loss", "min", "loss", attrgetter("nll"))
TOKEN_ACCURACY = Metric(
    "eval/token_accuracy",
    "token accuracy",
    "max",
    "loss",
    attrgetter("correct"),
    is_percentage=True,
)
BITS_PER_BYTE = Metric(
    "eval/bits_per_byte",
    "bits per byte",
    "min",
    "loss",
    lambda example: example.nll / math.log(2),
    attrgetter("size"),
    depends_on_tokenizer=False,
)
SCORE = Metric(
    "eval/score",
    "score",
    "max",
    "task",
    attrgetter("score"),
    _one,
    depends_on_tokenizer=False,
    part="reply",
)
UNFINISHED = Metric(
    "eval/unfinished",
    "never stop",
    "min",
    "task",
    lambda answer: not answer.stopped,
    _one,
    depends_on_tokenizer=False,
    is_percentage=True,
    part="reply",
)
ANSWER_LOSS = replace(NLL, key="eval/answer_loss", heading="answer loss", part="answer")
ANSWER_BITS = replace(BITS_PER_BYTE, key="eval/answer_bits_per_byte", part="answer")
# A greedy answer is right exactly when each of its tokens is the likeliest after those before it.
ANSWER_ACCURACY = Metric(
    "eval/answer_accuracy",
    "answers right",
    "max",
    "loss",
    lambda answer: answer.correct == answer.tokens,
    attrgetter("is_whole"),
    is_percentage=True,
    part="answer",
)
# By token, or the shorter answer would nearly always be the likelier.
PREFERRED = Metric(
    "eval/preferred",
    "chosen preferred",
    "max",
    "loss",
    lambda pair: pair.answer.per_token < pair.rejected.per_token,
    lambda pair: bool(pair.answer and pair.rejected),
    depends_on_tokenizer=False,
    is_percentage=True,
)
REJECTED_LOSS = replace(NLL, key="eval/rejected_loss", heading="rejected loss", part="rejected")
DRIFT = Metric("eval/drift", "drift", "min", "drift", attrgetter("divergence"))
VAL_NLL = replace(NLL, key="val_nll", heading="loss without padding", kind="validation")
VAL_TOKEN_ACCURACY = replace(TOKEN_ACCURACY, key="val_token_accuracy", kind="validation")

VAL_ANSWER_LOSS = replace(ANSWER_LOSS, key="val_answer_loss", kind="validation")
VAL_ANSWER_ACCURACY = replace(ANSWER_ACCURACY, key="val_answer_accuracy", kind="validation")
VAL_SCORE = replace(SCORE, key="val_score", kind="validation")
VAL_PREFERRED = replace(PREFERRED, key="val_preferred", kind="validation")
VAL_REWARD = replace(SCORE, key="val_reward", heading="reward", kind="validation")
DEFAULT_MONITORS: dict[TrainingMode, Metric] = {
    "answers": VAL_ANSWER_LOSS,
    "pairs": VAL_PREFERRED,
    "reward": VAL_REWARD,
}


def _by_key(*metrics: Metric) -> dict[str, Metric]:
    return {metric.key: metric for metric in metrics}


EVAL_METRICS = _by_key(
    SCORE, PREFERRED, ANSWER_LOSS, NLL, TOKEN_ACCURACY, BITS_PER_BYTE, UNFINISHED, DRIFT
)
ANSWER_VALIDATION_METRICS = (VAL_ANSWER_LOSS, VAL_ANSWER_ACCURACY, VAL_NLL, VAL_TOKEN_ACCURACY)
VALIDATION_METRICS = _by_key(*ANSWER_VALIDATION_METRICS, VAL_SCORE, VAL_PREFERRED, VAL_REWARD)


def find_metric(key: str) -> Metric | None:
    """The one that tests a key. mlx-lm's loss counts padding, which no example has."""
    if key in ("val_loss", "val_perplexity"):
        return VAL_NLL
    return EVAL_METRICS.get(key) or VALIDATION_METRICS.get(key)


def make_logged_metric(key: str, mode: Mode) -> Metric:
    """For a loop's own key. A loss goes by a model's tokens, and a score does not."""
    return Metric(key, key, mode, "logged", attrgetter("total"), depends_on_tokenizer=mode == "min")


def get_display_name(key: str) -> str:
    """For a sentence."""
    names = {"train_loss": "training loss", "val_loss": "validation loss"}
    names |= {VAL_ANSWER_LOSS.key: "answer loss", VAL_REWARD.key: "held-out reward"}
    return (names | {VAL_PREFERRED.key: "share of chosen answers preferred"}).get(key, key)


MODES: tuple[Mode, ...] = get_args(Mode)

_SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "evaluation", "dev"), "validation"),
    "test": "test",
}
_DIRECTIONS: dict[str, Mode] = {
    **dict.fromkeys("loss nll ce perplexity ppl bpb bpc error err wer cer".split(), "min"),
    **dict.fromkeys("mse mae rmse fid".split(), "min"),
    **dict.fromkeys("acc accuracy accuracies top f precision recall auc auroc map".split(), "max"),
    **dict.fromkeys("iou miou dice bleu rouge psnr ssim reward rewards".split(), "max"),
}
_QUALIFIERS = {"mean", "avg", "average", "total", "epoch", "step", "rate", "macro", "micro"}


@dataclass(frozen=True)
class MonitoredMetric:
    """The metric that ranks a run's weights, and whether its lowest or highest value is best."""

    key: str
    mode: Mode

    @classmethod
    def from_arguments(cls, monitor: str | None, mode: str | None = None) -> Self | None:
        """From a user's `monitor` and `mode`. None if neither was given.

        Raises:
            UsageError: The mode is not valid, or is needed and missing.
        """
        if monitor is None and mode is None:
            return None
        if not isinstance(monitor, str) or not monitor:
            raise UsageError(f"monitor must be the name of a metric, not {monitor!r}")
        if mode is None and (mode := infer_mode(monitor)) is None:
            raise UsageError(f'is a low or a high {monitor!r} better? Give mode="min" or "max"')
        if mode not in MODES:
            raise UsageError(f'mode must be "min" or "max", not {mode!r}')
        return cls(monitor, mode)

    @property
    def is_validation_loss(self) -> bool:
        return self.mode == "min" and _meaning(self.key) == ("validation", ("loss",))

    def cost(self, value: float | None) -> float:
        """Lower is better. A value that is missing or not finite is the worst."""
        if value is None or not math.isfinite(value):
            return math.inf
        return value if self.mode == "min" else -value

    def improves(self, value: float, best: float | None, min_delta: float = 0.0) -> bool:
        return self.cost(value) < self.cost(best) - min_delta


VALIDATION_LOSS = MonitoredMetric("val_loss", "min")


def infer_mode(key: str) -> Mode | None:
    """The better direction of a metric with a usual name, such as `eval/loss` or `valAcc`."""
    if metric := find_metric(key):
        return metric.mode
    words = _meaning(key).words
    # The last word names the quantity: `top1_error` is an error, and `loss_scale` no loss.
    return _DIRECTIONS.get(words[-1]) if words and "rejected" not in words else None


def infer_split(key: str) -> Split | None:
    """The data that a key says it was measured on."""
    return _meaning(key).split


def is_training_key(key: str) -> bool:
    return infer_split(key) == "train" or find_loss_key([key], "train") == key


def find_loss_key(keys: Iterable[str], split: Split) -> str | None:
    """The key that holds a split's loss. A bare `loss` is the training loss."""
    losses = [key for key in keys if _meaning(key).words == ("loss",)]
    named = [key for key in losses if infer_split(key) == split]
    bare = [key for key in losses if infer_split(key) is None and split == "train"]
    return min(named or bare, key=_unusualness, default=None)


def find_monitor_candidates(keys: Iterable[str]) -> list[MonitoredMetric]:
    """The held-out metrics among the keys, the likeliest objective first."""

    def unlikeliness(each: MonitoredMetric) -> tuple[bool, bool, bool]:
        split, words = _meaning(each.key)
        return split == "test", words != ("loss",), _unusualness(each.key)

    held_out = (key for key in keys if infer_split(key) in ("validation", "test"))
    found = (MonitoredMetric(key, mode) for key in held_out if (mode := infer_mode(key)))
    return sorted(found, key=unlikeliness)


def _unusualness(key: str) -> bool:
    """mlx-lm's own names come before other spellings of the same."""
    return key not in ("train_loss", "val_loss", "test_loss")


class _Meaning(NamedTuple):
    """A key's data, and its other words: `val/top1_error` has `top` and `error`."""

    split: Split | None
    words: tuple[str, ...]


@lru_cache(maxsize=2**14)
def _meaning(key: str) -> _Meaning:
    words = split_words(key)
    split = next((_SPLITS[word] for word in words if word in _SPLITS), None)
    return _Meaning(split, tuple(w for w in words if w not in _SPLITS and w not in _QUALIFIERS))
