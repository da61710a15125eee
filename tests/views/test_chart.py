"""The terminal's chart."""

import io

import numpy as np
import pytest
from rich.console import Console

from mlx_report.store.history import Curve
from mlx_report.views.terminal import chart


def rows_of(values, top=None):
    """What is inside the frame, and the label beside it, from the top."""
    out, steps = Console(file=io.StringIO(), width=80), np.arange(len(values))
    out.print(chart(out, {"loss": Curve(steps, np.array(values, float), steps)}, top))
    rows = [line.split("│") for line in out.file.getvalue().splitlines() if "│" in line]
    return [(inside, label.strip().replace(",", "")) for _, inside, label in rows]


@pytest.mark.parametrize(
    ("high", "low"), [(1.59, 0.0046), (1.2, 0.006), (0.37, 0.21), (3e-5, -1e-6), (25_000, 7)]
)
def test_a_label_is_the_value_of_its_row(high, low):
    rows = rows_of(np.linspace(high, low, 50))
    assert rows[0][0][0] != " " and rows[-1][0][-1] != " "
    heights = np.linspace(high, low, len(rows))
    labelled = [(float(label), at) for (_, label), at in zip(rows, heights, strict=True) if label]
    assert len(labelled) == 4
    assert all(label == pytest.approx(height, rel=1e-3) for label, height in labelled)


@pytest.mark.parametrize("value", [0, 2.5, -1e15])
def test_a_flat_curve_lies_at_its_value(value):
    (label,) = [label for inside, label in rows_of([value] * 3) if inside.strip()]
    assert float(label) == value


def test_what_is_cut_off_does_not_set_the_scale():
    assert rows_of([90, 2, np.nan, 1], top=3)[0][1] == "3"
