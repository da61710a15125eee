import math

import mlx.core as mx
import pytest

from mlx_report import check_and_fix_inf_nan


def test_non_finite_entries_are_zeroed_with_a_warning():
    values = mx.array([math.nan, -math.inf, 500, 1], mx.bfloat16)
    with pytest.warns(RuntimeWarning, match="depth has NaN"):
        assert check_and_fix_inf_nan(values, "depth").tolist() == [0, 0, 100, 1]
        fixed = check_and_fix_inf_nan(values, "depth", hard_max=None)
    assert fixed.tolist() == [0, 0, 500, 1]
    assert fixed.dtype == mx.bfloat16
    assert check_and_fix_inf_nan(None) is None


def test_fixing_works_under_compile_and_grad():
    gradient = mx.grad(lambda x: check_and_fix_inf_nan(x).sum())
    values = mx.array([math.nan, 2.0])
    assert mx.compile(gradient)(values).tolist() == [0, 1]
    with pytest.warns(RuntimeWarning):
        assert gradient(values).tolist() == [0, 1]
