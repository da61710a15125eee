"""The two curves that a run is judged by, under its own names.

Level and noise of a curve, by medians, so that one outlier does not move them.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mlx_report.analysis.findings import advice
from mlx_report.runs.run import StoredRun
from mlx_report.utils.arrays import Floats
from mlx_report.utils.curves import Curve
from mlx_report.utils.formatting import format_number, format_ranges
from mlx_report.utils.metrics import find_loss_key, get_display_name, infer_mode, infer_split

_MAD_TO_SIGMA = 1.4826
_POLICY_LOSS = 0.25  # It starts nearer to 0 than this.
_TRAINING = (None, "train")


def level(values: Floats) -> float:
    return float(np.median(values))


def rolling_level(values: Floats, width: int) -> Floats:
    """Of each stretch of so many points. Of a long curve, a few hundred stretches stand for all."""
    stretches = np.lib.stride_tricks.sliding_window_view(values, width)
    stride = len(stretches) // 200 + 1
    levels = np.median(
        stretches[(len(stretches) - 1) % stride :: stride, :: width // 500 + 1], axis=1
    )
    return np.repeat(levels, stride)[-len(stretches) :]


def noise(values: Floats) -> float:
    """The scatter of points around a smooth trend. With too few points to tell, 0."""
    if len(values) < 5:
        return 0.0
    # Second differences cancel a slope, and have six times the variance of the points.
    return _MAD_TO_SIGMA * level(np.abs(np.diff(values, 2))) / 6**0.5


def quarters(values: Floats) -> list[Floats]:
    return np.array_split(values, 4)


@dataclass(frozen=True)
class Curves:
    """Finite points. `held_out` is the objective if that is held out, or the validation loss.

    Attributes:
        unpadded: `val_nll`, if the run has it at each validation.
        sign: 1 if a lower `held_out` is better, and -1 if a higher.
        floor: A change of the loss below this means nothing.
        ends_finite: Whether the last reports of both were finite.
    """

    train: Curve
    validation: Curve
    held_out: Curve
    unpadded: Curve | None
    train_name: str
    held_out_name: str
    sign: int
    floor: float
    ends_finite: bool

    @classmethod
    def of(cls, run: StoredRun) -> Self:
        history, keys, objective = run.journals.history(), run.keys(), run.objective
        train, validation = get_training_curve(run).finite(), history.loss("validation").finite()
        if _is_policy_gradient(run, train) or np.any(train.values < 0):
            train, validation = train.where(slice(0)), validation.where(slice(0))
        key, held_out, sign = find_loss_key(keys, "validation"), validation, 1
        if (
            objective
            and not objective.is_validation_loss
            and infer_split(objective.key) not in _TRAINING
        ):
            key, sign = objective.key, int(objective.cost(1))
            held_out = history.comparable_curve(key).finite()
        nll = history.comparable_curve("val_nll").finite()
        has_nll = 0 < len(nll.steps) == len(validation.steps)
        whole = (get_training_curve(run), run.curve(key or ""))
        return cls(
            train=train,
            validation=_without_twin(validation),
            held_out=_without_twin(held_out),
            unpadded=_without_twin(nll) if has_nll else None,
            train_name=get_display_name(get_training_key(run) or ""),
            held_out_name=get_display_name(key or ""),
            sign=sign,
            # A language model's loss is in nats. Any other may be on any scale.
            floor=0.02 if advice.has_flags(run) else 0.0,
            ends_finite=all(np.isfinite(each.values[-1:]).all() for each in whole),
        )


def get_training_key(run: StoredRun) -> str | None:
    """Its training loss, or else another training metric that should fall, such as `train/mse`."""
    falling = (
        key for key in run.keys() if infer_mode(key) == "min" and infer_split(key) in _TRAINING
    )
    return run.journals.history().loss_key("train") or next(falling, None)


def get_training_curve(run: StoredRun) -> Curve:
    return run.curve(get_training_key(run) or "train_loss")


def _is_policy_gradient(run: StoredRun, train: Curve) -> bool:
    """Such a loss hovers around 0 however training goes."""
    is_rewarded = any("reward" in key and "chosen" not in key for key in run.keys())
    is_preference = any("chosen" in key for key in run.keys())
    return is_rewarded and not is_preference and bool(np.all(train.values[:1] < _POLICY_LOSS))


def _without_twin(curve: Curve) -> Curve:
    """A launcher's last two validations are one update apart, and count as one."""
    steps = curve.steps
    is_twin = len(steps) > 2 and steps[-1] - steps[-2] == 1 < steps[-2] - steps[-3]
    return curve.where(np.delete(np.arange(len(steps)), -2)) if is_twin else curve


def from_to(start: float, end: float) -> str:
    return f"from {format_number(start)} to {format_number(end)}"


def rows_at(run: StoredRun, step: int, lead: str) -> str:
    """A sentence on the rows behind the report at a step, where a launcher has recorded them."""
    batches = [b for rank in run.ranks if (b := run.journals.history(rank).worst_batches.get(step))]
    if not batches:
        return ""
    rows = sorted({row for batch in batches for row in batch.rows})
    return f" {lead} {batches[0].file}, {format_ranges(batches[0].unit, rows, limit=32)}."
