"""The metrics that are kept by example: how each adds up, and across what it compares."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Literal

Mode = Literal["min", "max"]
# Of the stored results that a metric comes from. A validation's hold its task's, if it had one.
ResultKind = Literal["validation", "loss", "task", "drift", "logged"]
# What held-out rows hold a model to.
Goal = Literal["answers", "pairs", "reward", "pictures"]

ENOUGH_EXAMPLES = 25  # With fewer, the intervals cover less often than they say.


@dataclass(frozen=True)
class Metric:
    """The sum of the examples' `total`, over the sum of their `weight`.

    Attributes:
        is_by_token: It compares only between models with the same network and tokens.
        is_a_share: It is shown as a percentage.
        part: Of an example: all that it teaches, its answer's tokens, or the model's reply.
    """

    key: str
    heading: str
    mode: Mode
    kind: ResultKind
    total: Callable[[Any], float]
    weight: Callable[[Any], float] = attrgetter("tokens")
    is_by_token: bool = True
    is_a_share: bool = False
    part: Literal["learned", "answer", "rejected", "reply"] = "learned"

    def cost(self, value: float) -> float:
        """Lower is better."""
        return value if self.mode == "min" else -value


def _one(_: Any) -> float:
    return 1


NLL = Metric("eval/nll", "loss", "min", "loss", attrgetter("nll"))
TOKEN_ACCURACY = Metric(
    "eval/token_accuracy", "token accuracy", "max", "loss", attrgetter("correct"), is_a_share=True
)
BITS_PER_BYTE = Metric(
    "eval/bits_per_byte",
    "bits per byte",
    "min",
    "loss",
    lambda example: example.nll / math.log(2),
    attrgetter("size"),
    is_by_token=False,
)
SCORE = Metric(
    "eval/score", "score", "max", "task", attrgetter("score"), _one, is_by_token=False, part="reply"
)
UNFINISHED = Metric(
    "eval/unfinished",
    "never stop",
    "min",
    "task",
    lambda answer: not answer.stopped,
    _one,
    is_by_token=False,
    is_a_share=True,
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
    is_a_share=True,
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
    is_by_token=False,
    is_a_share=True,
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
DECIDING: dict[Goal, Metric] = {
    "answers": VAL_ANSWER_LOSS,
    "pairs": VAL_PREFERRED,
    "reward": VAL_REWARD,
}


def _by_key(*metrics: Metric) -> dict[str, Metric]:
    return {metric.key: metric for metric in metrics}


OF_EVAL = _by_key(
    SCORE, PREFERRED, ANSWER_LOSS, NLL, TOKEN_ACCURACY, BITS_PER_BYTE, UNFINISHED, DRIFT
)
OF_THE_ANSWERS = (VAL_ANSWER_LOSS, VAL_ANSWER_ACCURACY, VAL_NLL, VAL_TOKEN_ACCURACY)
OF_A_VALIDATION = _by_key(*OF_THE_ANSWERS, VAL_SCORE, VAL_PREFERRED, VAL_REWARD)


def metric_for(key: str) -> Metric | None:
    """The one that tests a key. mlx-lm's loss counts padding, which no example has."""
    if key in ("val_loss", "val_perplexity"):
        return VAL_NLL
    return OF_EVAL.get(key) or OF_A_VALIDATION.get(key)


def logged_metric(key: str, mode: Mode) -> Metric:
    """For a loop's own key. A loss goes by a model's tokens, and a score does not."""
    return Metric(key, key, mode, "logged", attrgetter("total"), is_by_token=mode == "min")


def name_of_metric(key: str) -> str:
    """For a sentence."""
    names = {"train_loss": "training loss", "val_loss": "validation loss"}
    names |= {VAL_ANSWER_LOSS.key: "answer loss", VAL_REWARD.key: "held-out reward"}
    return (names | {VAL_PREFERRED.key: "share of chosen answers preferred"}).get(key, key)
