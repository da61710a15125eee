"""The training and held-out curves that the rules inspect, and robust statistics on curves.

The statistics use medians, so that one outlier does not move them.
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
_MAX_INITIAL_POLICY_LOSS = 0.25  # A policy gradient loss starts nearer to 0 than this.
_MAX_STRAY_NEGATIVE_SHARE = 0.1  # With more negative values, a loss has no natural zero.
_TRAINING_SPLITS = (None, "train")


def median(values: Floats) -> float:
    """Return the median as a Python float."""
    return float(np.median(values))


def compute_rolling_median(values: Floats, width: int) -> Floats:
    """Return the median of each window of `width` points.

    For a long curve, a few hundred windows are computed, and stand in for their neighbours.
    """
    windows = np.lib.stride_tricks.sliding_window_view(values, width)
    window_stride = len(windows) // 200 + 1
    point_stride = width // 500 + 1
    first_window = (len(windows) - 1) % window_stride  # So that the last window is computed.
    medians = np.median(windows[first_window::window_stride, ::point_stride], axis=1)
    return np.repeat(medians, window_stride)[-len(windows) :]


def estimate_noise(values: Floats) -> float:
    """Estimate the standard deviation of points around a smooth trend, or 0 from too few."""
    if len(values) < 5:
        return 0.0
    # Second differences cancel a slope, and have six times the variance of the points.
    return _MAD_TO_SIGMA * median(np.abs(np.diff(values, 2))) / 6**0.5


def split_quarters(values: Floats) -> list[Floats]:
    """Split values into four consecutive parts of nearly equal length."""
    return np.array_split(values, 4)


@dataclass(frozen=True)
class RunCurves:
    """The finite points of the curves that a run is diagnosed by.

    Attributes:
        train: The training loss. It is empty if its shape says nothing, as for a policy gradient.
        validation: The validation loss. It is empty in the same case.
        held_out: The monitored metric if that is held out, or else the validation loss.
        unpadded: The validation loss without padding (`val_nll`), if every validation has it.
        train_name: What messages call `train`.
        held_out_name: What messages call `held_out`.
        sign: 1 if a lower `held_out` is better, and -1 if a higher one is.
        min_change: A change of the loss below this means nothing.
        ends_finite: Whether the last training and held-out reports were both finite.
        is_often_negative: `train` is empty for that reason, since the rules compare ratios.
    """

    train: Curve
    validation: Curve
    held_out: Curve
    unpadded: Curve | None
    train_name: str
    held_out_name: str
    sign: int
    min_change: float
    ends_finite: bool
    is_often_negative: bool

    @classmethod
    def from_run(cls, run: StoredRun) -> Self:
        """Read the curves from a run, whatever it named its metrics."""
        history = run.journals.history()
        raw_train = get_training_curve(run)
        train = raw_train.finite()
        validation = history.loss("validation").finite()
        is_policy_gradient = _is_policy_gradient(run, train)
        is_negative = train.values < 0
        max_negatives = max(1, _MAX_STRAY_NEGATIVE_SHARE * len(is_negative))
        is_often_negative = not is_policy_gradient and bool(is_negative.sum() > max_negatives)
        if is_policy_gradient or is_often_negative:
            train = train.where(slice(0))
            validation = validation.where(slice(0))
        elif is_negative.any():
            train = train.where(~is_negative)

        held_out_key = find_loss_key(run.keys(), "validation")
        held_out = validation
        sign = 1
        monitor = run.objective
        if monitor and not monitor.is_validation_loss and not _is_training_split(monitor.key):
            held_out_key = monitor.key
            held_out = history.comparable_curve(held_out_key).finite()
            sign = int(monitor.cost(1))

        unpadded = history.comparable_curve("val_nll").finite()
        has_unpadded = 0 < len(unpadded.steps) == len(validation.steps)
        raw_curves = (raw_train, run.curve(held_out_key or ""))
        return cls(
            train=train,
            validation=_drop_repeated_validation(validation),
            held_out=_drop_repeated_validation(held_out),
            unpadded=_drop_repeated_validation(unpadded) if has_unpadded else None,
            train_name=get_display_name(get_training_key(run) or ""),
            held_out_name=get_display_name(held_out_key or ""),
            sign=sign,
            # A language model's loss is in nats. Any other may be on any scale.
            min_change=0.02 if advice.uses_mlx_lm_flags(run) else 0.0,
            ends_finite=all(np.isfinite(curve.values[-1:]).all() for curve in raw_curves),
            is_often_negative=is_often_negative,
        )

    @property
    def held_out_costs(self) -> Floats:
        """The held-out values, negated if necessary so that lower is better."""
        return self.sign * self.held_out.values


def get_training_key(run: StoredRun) -> str | None:
    """Return the key of the training loss, or else of a training metric such as `train/mse`."""
    minimized = (key for key in run.keys() if infer_mode(key) == "min" and _is_training_split(key))
    return run.journals.history().loss_key("train") or next(minimized, None)


def get_training_curve(run: StoredRun) -> Curve:
    """Return the curve of the training loss, or of the training metric that stands in for it."""
    return run.curve(get_training_key(run) or "train_loss")


def _is_training_split(key: str) -> bool:
    """Return whether a metric's name says that it is of the training data, or names no data."""
    return infer_split(key) in _TRAINING_SPLITS


def _is_policy_gradient(run: StoredRun, train: Curve) -> bool:
    """Return whether the loss is a policy gradient's, which stays near 0 however training goes."""
    has_rewards = any("reward" in key and "chosen" not in key for key in run.keys())
    has_preferences = any("chosen" in key for key in run.keys())
    starts_near_zero = bool(np.all(train.values[:1] < _MAX_INITIAL_POLICY_LOSS))
    return has_rewards and not has_preferences and starts_near_zero


def _drop_repeated_validation(curve: Curve) -> Curve:
    """Drop the last point but one if it is only one update before the last, as a launcher's is."""
    steps = curve.steps
    if len(steps) > 2 and steps[-1] - steps[-2] == 1 and steps[-2] - steps[-3] > 1:
        return curve.where(np.delete(np.arange(len(steps)), -2))
    return curve


def format_change(start: float, end: float) -> str:
    """Return a phrase such as "from 2.5 to 1.2"."""
    return f"from {format_number(start)} to {format_number(end)}"


def describe_batch_rows(run: StoredRun, step: int, lead: str) -> str:
    """Return a sentence that names the data rows of the worst batch of the report at a step.

    It begins with a space and `lead`. It is empty unless a launcher recorded the rows.
    """
    batches = []
    for rank in run.ranks:
        if batch := run.journals.history(rank).worst_batches.get(step):
            batches.append(batch)
    if not batches:
        return ""
    rows = sorted({row for batch in batches for row in batch.rows})
    return f" {lead} {batches[0].file}, {format_ranges(batches[0].unit, rows, limit=32)}."
