import dataclasses
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from types import MappingProxyType

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mlx_report import copy_data_to_device
from tests.support.processes import python

SingleItemTuple = namedtuple("SingleItemTuple", "item")


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenDataclass:
    item: object
    derived: object = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "derived", self.item)


CONTAINERS = [  # pairs of functions that wrap an item and unwrap it
    (lambda x: [x], lambda container: container[0]),
    (lambda x: (x,), lambda container: container[0]),
    (SingleItemTuple, lambda container: container.item),
    (FrozenDataclass, lambda container: container.item),
    (FrozenDataclass, lambda container: container.derived),
    (
        lambda x: defaultdict(list, k=x),
        lambda container: container.default_factory() or container["k"],
    ),
    *[
        (lambda x, kind=kind: kind({"k": x}), lambda container: container["k"])
        for kind in (dict, OrderedDict, UserDict, MappingProxyType)
    ],
]


@given(st.lists(st.sampled_from(CONTAINERS), max_size=4), st.booleans())
def test_containers_keep_their_types_and_the_original_is_untouched(containers, to_mlx):
    tensor = torch.tensor([1.0, 2.0])
    data = tensor
    for wrap, _ in containers:
        data = wrap(data)
    if to_mlx:
        moved = copy_data_to_device(data, mx.cpu)
    else:
        moved = copy_data_to_device(data, "cpu", torch.float16)
    for _, unwrap in reversed(containers):
        assert type(moved) is type(data)
        moved = unwrap(moved)
        data = unwrap(data)
    assert data is tensor
    assert moved.dtype == (mx.float32 if to_mlx else torch.float16)
    assert moved.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("leaf", "dtype"),
    [
        (torch.tensor([1.0, 2.0], dtype=torch.bfloat16, requires_grad=True), mx.bfloat16),
        (torch.tensor([1, 0, 2])[::2], mx.int64),
        (np.array([2, 1], np.uint8)[::-1], mx.uint8),
        (np.array([1, 2], ">f4"), mx.float32),
    ],
)
def test_arrays_become_mlx_arrays(leaf, dtype):
    moved = copy_data_to_device(leaf, mx.default_device())
    assert moved.dtype == dtype
    assert moved.tolist() == [1, 2]


@pytest.mark.parametrize("device", [mx.cpu, "cpu", torch.device("cpu")], ids=repr)
def test_other_leaves_pass_through(device):
    for leaf in [
        mx.ones(2),
        nn.Linear(1, 1),
        torch.nn.Linear(1, 1),
        np.array(["a"]),
        "s",
        FrozenDataclass,
    ]:
        assert copy_data_to_device([leaf], device)[0] is leaf


def test_copying_works_without_torch():
    python("""
        import mlx.core as mx, numpy as np
        from mlx_report import copy_data_to_device
        class Movable:
            def to(self, *args, **kwargs):
                return args, kwargs
        assert copy_data_to_device([Movable()], "mps", 1, a=2) == [(("mps", 1), {"a": 2})]
        assert isinstance(copy_data_to_device({"x": np.ones(2)}, mx.cpu)["x"], mx.array)
    """)
