"""Line charts in the terminal."""

import io

import numpy as np
import pytest
from rich.console import Console

from mlx_report.utils.curves import Curve
from mlx_report.views.chart import draw_chart


def draw_rows(values, y_max=None, width=80):
    """Draw a curve, and return each row's contents and axis label, from the top."""
    console = Console(file=io.StringIO(), width=width)
    steps = np.arange(len(values))
    console.print(
        draw_chart(console, {"loss": Curve(steps, np.array(values, float), steps)}, y_max)
    )
    rows = [line.split("│") for line in console.file.getvalue().splitlines() if "│" in line]
    return [(inside, label.strip().replace(",", "")) for _, inside, label in rows]


@pytest.mark.parametrize("width", [26, 80])
@pytest.mark.parametrize(
    ("high", "low"),
    [(1.59, 0.0046), (0.37, 0.21), (3e-5, -1e-6), (25_000, 7), (2.3004, 2.3001), (1e30, 2)],
)
def test_axis_labels_match_the_values_of_their_rows(high, low, width):
    rows = draw_rows(np.linspace(high, low, 50), width=width)
    assert rows[0][0][0] != " "
    assert rows[-1][0][-1] != " "
    heights = np.linspace(high, low, len(rows))
    labeled = [(float(label), y) for (_, label), y in zip(rows, heights, strict=True) if label]
    assert len(labeled) == 4
    assert all(abs(label - height) < (high - low) / 500 for label, height in labeled)


def test_label_at_zero_has_no_rounding_error():
    assert [label for _, label in draw_rows([-0.7, 1.4]) if label] == ["1.4", "0.7", "0", "-0.7"]


@pytest.mark.parametrize("value", [0, 2.5, -1e15])
def test_flat_curve_is_drawn_at_its_value(value):
    (label,) = [label for inside, label in draw_rows([value] * 3) if inside.strip()]
    assert float(label) == value


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("peak", [90, 1e15, 1e308])
def test_values_above_y_max_do_not_change_the_scale(peak):
    assert draw_rows([peak, 2, np.nan, 1], y_max=3)[0][1] == "3"
