import math

import mlx.core as mx
import pytest

from mlx_report import human_readable_time, pretty_int
from mlx_report.utils.formatting import escape_unprintable, format_number, format_percent


@pytest.mark.parametrize(
    ("value", "text"),
    [
        *[(0, "0"), (999, "999"), (1000, "1 K"), (12345, "12.3 K"), (999_949, "999.9 K")],
        *[(999_950, "1 M"), (-2_500_000, "-2.5 M"), (7 * 10**9, "7 B"), (10**15, "1,000 T")],
        *[(mx.array(12345), "12.3 K"), (math.nan, "nan")],
    ],
)
def test_pretty_int(value, text):
    assert pretty_int(value) == text


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        *[(0, "0s"), (59.6, "1m 00s"), (3725, "1h 02m"), (3 * 86400 + 3600, "3d 01h")],
        *[(None, "?"), (math.inf, "?"), (math.nan, "?"), (-1, "?")],
    ],
)
def test_human_readable_time(seconds, text):
    assert human_readable_time(seconds) == text


def test_printable_text_cannot_steer_a_terminal():
    assert escape_unprintable("a\x1b[2J\n\u202e猫🙂") == "a\\x1b[2J\\n\\u202e猫🙂"


def test_nearly_all_is_not_shown_as_all():
    assert list(map(format_number, [0.99996, 99.9996, 1.0, 0.99949])) == [
        "0.99996",
        "99.9996",
        "1",
        "0.9995",
    ]
    assert list(map(format_percent, [0.9996, 0.001, 1, 0, 0.5])) == [
        "99.96%",
        "0.1%",
        "100%",
        "0%",
        "50%",
    ]
