"""The terminal's chart."""

import io

import numpy as np
import pytest
from rich.console import Console

from mlx_report.utils.curves import Curve
from mlx_report.views.chart import draw_chart


def rows_of(values, top=None, width=80):
    """What is inside the frame, and the label beside it, from the top."""
    out, steps = Console(file=io.StringIO(), width=width), np.arange(len(values))
    out.print(draw_chart(out, {"loss": Curve(steps, np.array(values, float), steps)}, top))
    rows = [line.split("│") for line in out.file.getvalue().splitlines() if "│" in line]
    return [(inside, label.strip().replace(",", "")) for _, inside, label in rows]


@pytest.mark.parametrize("width", [26, 80])
@pytest.mark.parametrize(
    ("high", "low"),
    [(1.59, 0.0046), (0.37, 0.21), (3e-5, -1e-6), (25_000, 7), (2.3004, 2.3001), (1e30, 2)],
)
def test_a_label_is_the_value_of_its_row(high, low, width):
    rows = rows_of(np.linspace(high, low, 50), width=width)
    assert rows[0][0][0] != " " and rows[-1][0][-1] != " "
    heights = np.linspace(high, low, len(rows))
    labelled = [(float(label), at) for (_, label), at in zip(rows, heights, strict=True) if label]
    assert len(labelled) == 4
    assert all(abs(label - height) < (high - low) / 500 for label, height in labelled)


def test_a_row_at_zero_says_so():
    assert [label for _, label in rows_of([-0.7, 1.4]) if label] == ["1.4", "0.7", "0", "-0.7"]


@pytest.mark.parametrize("value", [0, 2.5, -1e15])
def test_a_flat_curve_lies_at_its_value(value):
    (label,) = [label for inside, label in rows_of([value] * 3) if inside.strip()]
    assert float(label) == value


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("peak", [90, 1e15, 1e308])
def test_what_is_cut_off_neither_sets_the_scale_nor_is_drawn_in_full(peak):
    assert rows_of([peak, 2, np.nan, 1], top=3)[0][1] == "3"
