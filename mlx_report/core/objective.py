"""What "better" means in a run, and what the usual names of metrics stand for."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple, Self, get_args

from mlx_report.core.formatting import words_in
from mlx_report.core.messages import UsageError
from mlx_report.core.metrics import Mode as Mode
from mlx_report.core.metrics import metric_for

Split = Literal["train", "validation", "test"]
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
class Objective:
    """The metric that ranks a run's weights, and whether its lowest or highest value is best."""

    key: str
    mode: Mode

    @classmethod
    def given(cls, monitor: str | None, mode: str | None = None) -> Self | None:
        """From a user's `monitor` and `mode`. None if neither was given.

        Raises:
            UsageError: The mode is not valid, or is needed and missing.
        """
        if monitor is None and mode is None:
            return None
        if not isinstance(monitor, str) or not monitor:
            raise UsageError(f"monitor must be the name of a metric, not {monitor!r}")
        if mode is None and (mode := usual_mode(monitor)) is None:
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


VALIDATION_LOSS = Objective("val_loss", "min")


def usual_mode(key: str) -> Mode | None:
    """The better direction of a metric with a usual name, such as `eval/loss` or `valAcc`."""
    if metric := metric_for(key):
        return metric.mode
    words = _meaning(key).words
    # The last word names the quantity: `top1_error` is an error, and `loss_scale` no loss.
    return _DIRECTIONS.get(words[-1]) if words and "rejected" not in words else None


def split_of(key: str) -> Split | None:
    """The data that a key says it was measured on."""
    return _meaning(key).split


def is_of_training(key: str) -> bool:
    return split_of(key) == "train" or loss_key([key], "train") == key


def loss_key(keys: Iterable[str], split: Split) -> str | None:
    """The key that holds a split's loss. A bare `loss` is the training loss."""
    losses = [key for key in keys if _meaning(key).words == ("loss",)]
    named = [key for key in losses if split_of(key) == split]
    bare = [key for key in losses if split_of(key) is None and split == "train"]
    return min(named or bare, key=_unusualness, default=None)


def usual_objectives(keys: Iterable[str]) -> list[Objective]:
    """The held-out metrics among the keys, the likeliest objective first."""

    def unlikeliness(each: Objective) -> tuple[bool, bool, bool]:
        split, words = _meaning(each.key)
        return split == "test", words != ("loss",), _unusualness(each.key)

    held_out = (key for key in keys if split_of(key) in ("validation", "test"))
    found = (Objective(key, mode) for key in held_out if (mode := usual_mode(key)))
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
    words = words_in(key)
    split = next((_SPLITS[word] for word in words if word in _SPLITS), None)
    return _Meaning(split, tuple(w for w in words if w not in _SPLITS and w not in _QUALIFIERS))
