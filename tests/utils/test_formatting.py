import math

import mlx.core as mx
import pytest

from mlx_report import human_readable_time, pretty_int
from mlx_report.utils.formatting import escape_unprintable, format_number, format_percent


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0, "0"),
        (999, "999"),
        (1000, "1 K"),
        (12345, "12.3 K"),
        (999_949, "999.9 K"),
        (999_950, "1 M"),
        (-2_500_000, "-2.5 M"),
        (7 * 10**9, "7 B"),
        (10**15, "1,000 T"),
        (mx.array(12345), "12.3 K"),
        (math.nan, "nan"),
    ],
)
def test_pretty_int_abbreviates_counts(value, text):
    assert pretty_int(value) == text


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "0s"),
        (59.6, "1m 00s"),
        (3725, "1h 02m"),
        (3 * 86400 + 3600, "3d 01h"),
        (None, "?"),
        (math.inf, "?"),
        (math.nan, "?"),
        (-1, "?"),
    ],
)
def test_human_readable_time_shows_the_two_largest_units(seconds, text):
    assert human_readable_time(seconds) == text


def test_control_characters_are_escaped():
    assert escape_unprintable("a\x1b[2J\n\u202e猫🙂") == "a\\x1b[2J\\n\\u202e猫🙂"


@pytest.mark.parametrize(
    ("value", "text"), [(0.99996, "0.99996"), (99.9996, "99.9996"), (1.0, "1"), (0.99949, "0.9995")]
)
def test_a_number_does_not_round_up_to_a_perfect_score(value, text):
    assert format_number(value) == text


@pytest.mark.parametrize(
    ("share", "text"), [(0.9996, "99.96%"), (0.001, "0.1%"), (1, "100%"), (0, "0%"), (0.5, "50%")]
)
def test_a_percentage_does_not_round_to_all_or_none(share, text):
    assert format_percent(share) == text
