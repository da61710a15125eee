"""A metric with one value for each held-out example, from which a verdict can be computed."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Self

import msgspec
import numpy as np

from mlx_report.utils.arrays import Floats, to_numpy
from mlx_report.utils.ranks import Group, all_gather_bytes, get_world_size

MAX_EXAMPLES = 1_000_000


class PerExample(float):
    """A metric's value for each example, to log in place of their mean.

    To trackers, guards and arithmetic, it is a float equal to that mean.

    Example:
        reporter.log({"val_acc": PerExample(predictions == labels, targets=labels)}, step)

    Args:
        values: An array or a list, with the same examples in the same order each time. Or a
            mapping from the examples' ids, which may differ between reports and runs.
        weights: What each example counts for, such as its tokens, in the same form.
        targets: Each example's class, in the same form, for values that are right or wrong. The
            verdict then also compares the model with always predicting the majority class.

    Raises:
        TypeError, ValueError: They are not one real number for each example.
    """

    ids: list[str] | None
    values: Floats
    weights: Floats
    targets: list[Any] | None

    def __new__(cls, values: Any, weights: Any = None, *, targets: Any = None) -> Self:
        ids = None
        if isinstance(values, Mapping):
            if isinstance(weights, Mapping):
                weights = [weights.get(key, math.nan) for key in values]
            if isinstance(targets, Mapping):
                targets = [targets[key] for key in values if key in targets]
            ids = _to_ids(values)
            values = list(values.values())
        values = _to_vector(values)
        weights = np.ones(len(values)) if weights is None else _to_vector(weights)
        if len(weights) != len(values) or not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError("each example needs one finite, non-negative weight")
        is_counted = weights > 0
        with np.errstate(all="ignore"):  # The mean of no examples is NaN.
            mean = values[is_counted] @ weights[is_counted] / weights.sum()
        self = super().__new__(cls, mean)
        self.ids = ids
        self.values = values
        self.weights = weights
        self.targets = None
        if targets is not None:
            self.targets = _flatten_targets(targets)
            if len(self.targets) != len(values):
                raise ValueError("each example needs one target")
            if not np.isin(values[is_counted], (0, 1)).all():
                raise ValueError(
                    "targets can be used only with values of 1 (correct) or 0 (incorrect)"
                )
        return self

    def reduce(self, group: Group | None = None) -> "PerExample":
        """Gather the examples of all ranks into one `PerExample`. Every rank must call it.

        An id that several ranks have counts once, with the last rank's value.
        """
        if get_world_size(group) == 1:
            return self
        columns = [self.ids, self.values.tolist(), self.weights.tolist(), self.targets]
        messages = all_gather_bytes(msgspec.msgpack.encode(columns), group)
        columns_by_rank = map(msgspec.msgpack.decode, messages)
        ids, values, weights, targets = map(_concatenate, zip(*columns_by_rank, strict=True))
        if ids:
            values = dict(zip(ids, values, strict=True))
            weights = dict(zip(ids, weights, strict=True))
            if targets:
                targets = dict(zip(ids, targets, strict=True))
        return PerExample(values, weights, targets=targets)


def mark_majority_targets(examples: PerExample) -> list[bool] | None:
    """Return whether each example's target is the most common one. None without targets."""
    if not examples.targets:
        return None
    totals = Counter[Any]()
    for target, weight in zip(examples.targets, examples.weights.tolist(), strict=True):
        totals[target] += weight
    majority, _ = totals.most_common(1)[0]
    return [target == majority for target in examples.targets]


def _concatenate(parts: tuple[Any, ...]) -> Any:
    """Join the ranks' lists into one, or return None if any rank has none."""
    if None in parts:
        return None
    return [item for part in parts for item in part]


def _to_ids(keys: Iterable[Any]) -> list[str]:
    """Convert the examples' keys to strings, or raise ValueError if two are then the same."""
    ids = [str(key.tolist() if hasattr(key, "tolist") else key) for key in keys]
    if len(set(ids)) < len(ids):
        raise ValueError("two examples have the same id")
    return ids


def _flatten_targets(targets: Any) -> list[Any]:
    """Flatten an array, a list of names or numbers, or a list of batches."""
    if hasattr(targets, "tolist"):
        targets = targets.tolist()
    if isinstance(targets, list | tuple):
        return [target for part in targets for target in _flatten_targets(part)]
    if not isinstance(targets, str | int | float):
        raise TypeError(f"a target must be a number or a string, not {type(targets).__name__}")
    return [targets]


def _to_vector(numbers: Any) -> Floats:
    """Convert an array, a list or a list of batches to one float for each example."""
    if isinstance(numbers, list | tuple) and numbers and hasattr(numbers[0], "tolist"):
        numbers = np.concatenate([np.atleast_1d(to_numpy(batch)) for batch in numbers])
    array = np.atleast_1d(to_numpy(numbers))
    if array.size != len(array):
        raise ValueError(f"expected one number for each example, not the shape {array.shape}")
    if len(array) > MAX_EXAMPLES:
        raise ValueError(f"{len(array):,} examples exceed the limit of {MAX_EXAMPLES:,}")
    return array.astype(np.float64).reshape(-1)
