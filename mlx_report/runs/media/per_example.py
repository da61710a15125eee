"""A value for each held-out example, which is what a verdict is made from."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

import msgspec
import numpy as np

from mlx_report.utils.arrays import Floats, to_numpy
from mlx_report.utils.ranks import Group, all_gather_bytes, get_world_size

MAX_EXAMPLES = 1_000_000


class PerExample(float):
    """Log it in place of its mean. To trackers, guards and arithmetic, it is that mean.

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
                weights = [weights.get(each, math.nan) for each in values]
            if isinstance(targets, Mapping):
                targets = [targets[each] for each in values if each in targets]
            ids = [str(each.tolist() if hasattr(each, "tolist") else each) for each in values]
            if len(set(ids)) < len(ids):
                raise ValueError("two examples have the same id")
            values = list(values.values())
        values = _one_each(values)
        weights = np.ones(len(values)) if weights is None else _one_each(weights)
        if len(weights) != len(values) or not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError("each example needs one weight, which is finite and not below 0")
        with np.errstate(all="ignore"):  # The mean of none is NaN.
            self = super().__new__(cls, values[weights > 0] @ weights[weights > 0] / weights.sum())
        self.ids, self.values, self.weights = ids, values, weights
        self.targets = None if targets is None else _classes(targets)
        if self.targets is not None and len(self.targets) != len(values):
            raise ValueError("each example needs one target")
        if self.targets is not None and not np.isin(values[weights > 0], (0, 1)).all():
            raise ValueError("targets are for values that are right or wrong, 1 or 0")
        return self

    def reduce(self, group: Group | None = None) -> "PerExample":
        """The examples of all the ranks together. Every rank must call it."""
        if get_world_size(group) == 1:
            return self
        columns = [self.ids, self.values.tolist(), self.weights.tolist(), self.targets]
        by_rank = map(
            msgspec.msgpack.decode, all_gather_bytes(msgspec.msgpack.encode(columns), group)
        )
        ids, values, weights, targets = (
            None if None in parts else [item for part in parts for item in part]
            for parts in zip(*by_rank, strict=True)
        )
        if ids is None:
            return PerExample(values, weights, targets=targets)
        by_id = (column and dict(zip(ids, column, strict=True)) for column in (values, weights))
        return PerExample(*by_id, targets=targets and dict(zip(ids, targets, strict=True)))


def is_majority(examples: PerExample) -> list[bool] | None:
    """Return whether each example's target is the most common one. None without targets."""
    if not examples.targets:
        return None
    totals = Counter[Any]()
    for target, weight in zip(examples.targets, examples.weights.tolist(), strict=True):
        totals[target] += weight
    ((majority, _),) = totals.most_common(1)
    return [target == majority for target in examples.targets]


def _classes(targets: Any) -> list[Any]:
    """Flatten an array, a list of names or numbers, or a list of batches."""
    targets = targets.tolist() if hasattr(targets, "tolist") else targets
    if isinstance(targets, list | tuple):
        return [target for part in targets for target in _classes(part)]
    if not isinstance(targets, str | int | float):
        raise TypeError(f"a target is a number or a name, not {type(targets).__name__}")
    return [targets]


def _one_each(numbers: Any) -> Floats:
    """A list of batches counts as one array."""
    if isinstance(numbers, list | tuple) and numbers and hasattr(numbers[0], "tolist"):
        numbers = np.concatenate([np.atleast_1d(to_numpy(batch)) for batch in numbers])
    array = np.atleast_1d(to_numpy(numbers))
    if array.size != len(array):
        raise ValueError(f"expected one number for each example, not the shape {array.shape}")
    if len(array) > MAX_EXAMPLES:
        raise ValueError(f"{len(array):,} examples are more than the limit of {MAX_EXAMPLES:,}")
    return array.astype(np.float64).reshape(-1)
