"""A value for each held-out example, which is what a verdict is made from."""

import math
from collections.abc import Mapping
from typing import Any, Self

import msgspec
import numpy as np

from ..core.arrays import Floats, to_numpy
from ..core.ranks import Group, collect, get_world_size

MAX_EXAMPLES = 1_000_000


class PerExample(float):
    """Log it in place of its mean. To trackers, guards and arithmetic, it is that mean.

    Example:
        reporter.log({"val_acc": PerExample(predictions == labels)}, step)

    Args:
        values: An array or a list, with the same examples in the same order each time. Or a
            mapping from the examples' ids, which may differ between reports and runs.
        weights: What each example counts for, such as its tokens, in the same form.

    Raises:
        TypeError, ValueError: They are not one real number for each example.
    """

    ids: list[str] | None
    values: Floats
    weights: Floats

    def __new__(cls, values: Any, weights: Any = None) -> Self:
        ids = None
        if isinstance(values, Mapping):
            if isinstance(weights, Mapping):
                weights = [weights.get(each, math.nan) for each in values]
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
        return self

    def reduce(self, group: Group | None = None) -> "PerExample":
        """The examples of all the ranks together. Every rank must call it."""
        if get_world_size(group) == 1:
            return self
        own = msgspec.msgpack.encode([self.ids, self.values.tolist(), self.weights.tolist()])
        ids, values, weights = zip(*map(msgspec.msgpack.decode, collect(own, group)), strict=True)
        joined = [np.concatenate(values), np.concatenate(weights)]
        if None in ids:
            return PerExample(*joined)
        names = [name for of_a_rank in ids for name in of_a_rank]
        return PerExample(*(dict(zip(names, each.tolist(), strict=True)) for each in joined))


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
