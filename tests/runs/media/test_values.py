"""Flattening logged values into keys with numbers or media."""

import dataclasses
import math
import threading
import warnings
from collections import namedtuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mlx.utils import tree_flatten

from mlx_report import Histogram, Text
from mlx_report.runs.media.values import Flattener
from mlx_report.utils.arrays import to_step
from mlx_report.utils.limits import MAX_KEYS


def flatten(report):
    """Return a report's numbers and its media."""
    return Flattener().flatten(report)[:2]


@pytest.mark.parametrize(
    "value",
    [
        mx.array(1.5, mx.bfloat16),
        mx.array([[0.5]], mx.float16) * 3,
        np.float16(1.5),
        np.longdouble(1.5),
        np.array([1.5]),
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.tensor([1.5], requires_grad=True),
        [mx.array(1.5)],
    ],
    ids=repr,
)
def test_one_element_is_a_scalar(value):
    assert flatten({"x": value}) == ({"x": 1.5}, {})


def test_containers_nest_with_slashes():
    pair = namedtuple("Pair", "low high")(1, True)
    point = dataclasses.make_dataclass("Point", ["x"])(mx.array([2, 3]))
    values, _ = flatten({"a": {"b": pair, 7: point}})
    assert values == {"a/b/low": 1, "a/b/high": 1, "a/7/x/0": 2, "a/7/x/1": 3}


@pytest.mark.parametrize(
    "array",
    [
        mx.arange(100).astype(mx.bfloat16),
        torch.arange(100, dtype=torch.bfloat16).requires_grad_(),
        np.arange(100).reshape(10, 10),
        list(range(100)),
        list(mx.arange(100)),
    ],
    ids=lambda array: type(array).__name__,
)
def test_a_large_array_is_a_histogram(array):
    histogram = flatten({"x": array})[1]["x"]
    assert sum(histogram.counts) == 100
    assert histogram.edges[0] == 0
    assert histogram.edges[-1] == 99


@pytest.mark.parametrize("layout", ["nested", "flat", "unnamed"])
def test_a_tree_of_gradients_has_a_norm_and_a_histogram_for_each_array(layout):
    model = nn.Sequential(nn.Linear(16, 4), nn.ReLU(), nn.Linear(4, 2))
    _, gradients = nn.value_and_grad(model, lambda: model(mx.ones(16)).sum())()
    arrays = dict(tree_flatten(gradients))
    report = {"nested": {"g": gradients}, "flat": arrays, "unnamed": {"grads": [*arrays.values()]}}
    values, media = flatten(report[layout])
    assert list(values) == [f"{key}/norm" for key in media]
    norms = [mx.linalg.norm(array).item() for array in arrays.values()]
    assert list(values.values()) == pytest.approx(norms)
    assert [sum(bins.counts) for bins in media.values()] == [64, 4, 8, 2]


def test_the_norm_of_a_half_precision_gradient_does_not_overflow():
    values, _ = flatten({"grads": {"w": mx.full(4, 60000, mx.float16)}})
    assert values == {"grads/w/norm": 120000}


def test_a_short_vector_of_metrics_keeps_a_series_for_each_element():
    values, _ = flatten({"val": {"recall": mx.array([0.5, 1.0])}, "weight": mx.array([1, 2])})
    assert values == {"val/recall/0": 0.5, "val/recall/1": 1, "weight/0": 1, "weight/1": 2}


def test_a_histogram_counts_what_it_cannot_bin():
    values, media = flatten({"some": [1.0] * 40 + [math.nan, math.inf], "all": [math.nan] * 40})
    assert values == {"some/non_finite": 2, "all/non_finite": 40}
    assert {key: histogram.counts for key, histogram in media.items()} == {"some": [40]}


@given(st.lists(st.floats(), min_size=1, max_size=50))
def test_any_floats_make_a_histogram(numbers):
    histogram = Histogram(numbers)
    assert sum(histogram.counts) + histogram.non_finite == len(numbers)
    assert histogram.edges == sorted(set(histogram.edges))


LEAVES = st.floats(width=32, allow_nan=False).flatmap(
    lambda x: st.sampled_from([float, mx.array, np.float32, torch.tensor]).map(lambda f: (x, f(x)))
)
TREES = st.recursive(
    LEAVES, lambda inner: st.dictionaries(st.sampled_from("abc"), inner, min_size=1), max_leaves=8
)


@given(TREES)
def test_any_tree_of_any_arrays_keeps_its_numbers(tree):
    expected = {}

    def build(node, path):
        if isinstance(node, dict):
            return {name: build(child, f"{path}/{name}") for name, child in node.items()}
        expected[path] = node[0]
        return node[1]

    assert flatten({"t": build(tree, "t")}) == (expected, {})


@pytest.mark.parametrize("bad", [object(), None, 1j, [], b"x", 10**400, mx.array(1j)], ids=type)
def test_a_bad_value_warns_once_and_the_rest_is_kept(bad):
    flattener = Flattener()
    with pytest.warns(RuntimeWarning, match="'odd'") as caught:
        for _ in range(3):
            assert flattener.flatten({"odd": bad, "loss": 1.0})[0] == {"loss": 1.0}
    assert len(caught) == 1
    assert caught[0].filename == __file__


def test_a_warning_filter_of_error_does_not_raise(caplog):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert flatten({"odd": None, "loss": 1.0})[0] == {"loss": 1.0}
    assert "'odd'" in caplog.text


@pytest.mark.external
@pytest.mark.parametrize("size", [1, 100])
def test_a_call_inside_compile_says_what_to_do(size):
    @mx.compile
    def step(x):
        flatten({"loss": x * 2})
        return x + 1

    with pytest.warns(RuntimeWarning, match="Return it from the compiled function"):
        assert step(mx.ones(size)).tolist() == [2] * size


def test_another_threads_lazy_array_says_what_to_do():
    lazy = mx.ones(1) * 2
    with pytest.warns(RuntimeWarning, match="mx.eval"):
        thread = threading.Thread(target=flatten, args=({"x": lazy},))
        thread.start()
        thread.join()


def test_colliding_keys_are_kept_apart_and_named():
    with pytest.warns(RuntimeWarning, match="two values"):
        assert flatten({"a/b": 1, "a": {"b": 2}})[0] == {"a/b": 1, "a/b'": 2}


def make_dict_cycle():
    loop = {}
    loop.update(left=loop, right=loop)
    return loop


def make_list_cycle():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("report", "limit"),
    [
        ({"x": make_dict_cycle()}, "nest at most"),
        ({"x": make_list_cycle()}, "recursion"),
        ({"x" * 2000: 1}, "1,000 characters"),
        ({"x": "y" * 2_000_000}, "limit of 1,000,000"),
        ({"x": mx.zeros((2**15, 2**15))}, "elements exceed the limit"),
    ],
    ids=["cycle", "list cycle", "key", "text", "array"],
)
def test_past_a_limit_the_value_is_refused(report, limit):
    with pytest.warns(RuntimeWarning, match=limit):
        assert flatten(report | {"loss": 1.0}) == ({"loss": 1.0}, {})


def test_the_number_of_keys_is_limited_but_known_keys_are_still_logged():
    flattener = Flattener()
    with pytest.warns(RuntimeWarning, match="at most 10,000 keys") as caught:
        values = flattener.flatten({f"k{i}": i for i in range(MAX_KEYS + 50)}).values
    assert len(values) == MAX_KEYS
    assert len(caught) == 1
    assert flattener.flatten({"new10": 1, "k0": 2})[0] == {"k0": 2}


def test_a_string_is_text():
    assert isinstance(flatten({"x": "NaN"})[1]["x"], Text)


def test_a_step_must_be_a_whole_number_in_range():
    assert [to_step(s) for s in (mx.array(3), np.int64(3), 3.0, torch.tensor(3))] == [3] * 4
    for bad in (-1, 1.5, math.nan, 2**48, "3"):
        with pytest.raises((TypeError, ValueError), match="step must be"):
            to_step(bad)
