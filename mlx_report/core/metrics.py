"""The metrics that are kept by example: how each adds up, and across what it compares."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Literal

Mode = Literal["min", "max"]
ResultKind = Literal[
    "validation", "loss", "task", "drift"
]  # of the stored results that it comes from


ENOUGH_EXAMPLES = 25  # With fewer, the intervals cover less often than they say.


@dataclass(frozen=True)
class Metric:
    """The sum of the examples' `total`, over the sum of their `weight`.

    Attributes:
        is_by_token: It compares only between models with the same network and tokens.
        is_a_share: It is shown as a percentage.
    """

    key: str
    heading: str
    mode: Mode
    kind: ResultKind
    total: Callable[[Any], float]
    weight: Callable[[Any], float] = attrgetter("tokens")
    is_by_token: bool = True
    is_a_share: bool = False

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
SCORE = Metric("eval/score", "score", "max", "task", attrgetter("score"), _one, is_by_token=False)
UNFINISHED = Metric(
    "eval/unfinished",
    "never stop",
    "min",
    "task",
    lambda answer: not answer.stopped,
    _one,
    is_by_token=False,
    is_a_share=True,
)
DRIFT = Metric("eval/drift", "drift", "min", "drift", attrgetter("divergence"))
VAL_NLL = replace(NLL, key="val_nll", heading="loss without padding", kind="validation")
VAL_TOKEN_ACCURACY = replace(TOKEN_ACCURACY, key="val_token_accuracy", kind="validation")

OF_EVAL = {
    metric.key: metric for metric in (NLL, TOKEN_ACCURACY, BITS_PER_BYTE, SCORE, UNFINISHED, DRIFT)
}
OF_A_VALIDATION = {metric.key: metric for metric in (VAL_NLL, VAL_TOKEN_ACCURACY)}


def metric_for(key: str) -> Metric | None:
    """The one that tests a key. mlx-lm's loss counts padding, which no example has."""
    if key in ("val_loss", "val_perplexity"):
        return VAL_NLL
    return OF_EVAL.get(key) or OF_A_VALIDATION.get(key)
