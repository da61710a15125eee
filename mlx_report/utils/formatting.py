"""Format numbers, durations and untrusted text for display."""

import base64
import math
import re
from collections.abc import Sequence
from typing import SupportsFloat

# Control characters, lone surrogates and the marks that reorder text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def pretty_int(number: SupportsFloat) -> str:
    """Abbreviate a count to at most one decimal: 12345 is `12.3 K`, and 999950 is `1 M`."""
    value = float(number)
    if not math.isfinite(value):
        return str(value)
    if abs(round(value)) < 1000:
        return str(round(value))
    for unit in "KMBT":
        value /= 1000
        if abs(round(value, 1)) < 1000 or unit == "T":
            break
    digits = f"{value:,.1f}".removesuffix(".0")
    return f"{digits} {unit}"


def human_readable_time(seconds: SupportsFloat | None) -> str:
    """Format a duration in its two largest units, such as `3h 05m`, or as `?` if it is unknown."""
    if seconds is None or not 0 <= float(seconds) < math.inf:
        return "?"
    minutes, whole_seconds = divmod(round(float(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    if minutes:
        return f"{minutes}m {whole_seconds:02}s"
    return f"{whole_seconds}s"


def format_number(value: float | None) -> str:
    """Format a measurement to at least four significant digits, or as `-` if it is missing."""
    if value is None:
        return "-"
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return format_significant(value, 4)


def format_significant(value: float, digits: int) -> str:
    """Format a value to a number of significant digits.

    A value just below 1 or 100 gets more digits, so that it does not look like a perfect score.
    """
    text = f"{value:.{digits}g}"
    while text in ("1", "100") and value < float(text):
        digits += 1
        text = f"{value:.{digits}g}"
    return text


def format_percent(share: float, decimals: int = 0) -> str:
    """Format a fraction as a percentage, adding decimals where it would round to 0% or 100%."""
    while 0 < share < 1 and round(100 * share, decimals) in (0, 100) and decimals < 6:
        decimals += 1
    return f"{share:.{decimals}%}"


def format_bytes(count: float) -> str:
    """Format a number of bytes as kB, MB, GB or TB, in units of 1,000 as Finder does."""
    # The factor moves a size that would round to 1,000 up to the next unit.
    power = int(math.log10(max(count, 1) * 1.0005)) // 3
    power = min(max(power, 1), 4)
    return f"{count / 1000**power:.3g} {' kMGT'[power]}B"


def format_gigabytes(gigabytes: float | None) -> str:
    """Format a memory metric, which is stored in GB, in a unit that suits its size."""
    if gigabytes is None or not math.isfinite(gigabytes * 1e9):
        return format_number(gigabytes)
    return format_bytes(gigabytes * 1e9)


def format_count(count: int, noun: str) -> str:
    """Format a count with a singular or plural noun: `1 row`, `1,200 rows`."""
    return f"{count:,} {_pluralize(noun, count)}"


def _pluralize(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def format_ranges(unit: str, numbers: Sequence[int], limit: int = 8) -> str:
    """Format sorted line or row numbers as ranges: `lines 3, 7-9 and 12 more`.

    Args:
        unit: The singular noun, such as `line`.
        numbers: The numbers, in ascending order.
        limit: The maximum number of ranges to show.
    """
    ranges = _group_consecutive(numbers)
    parts = []
    for consecutive in ranges[:limit]:
        if len(consecutive) > 2:
            parts.append(f"{consecutive[0]}-{consecutive[-1]}")
        else:
            parts.extend(map(str, consecutive))
    text = f"{_pluralize(unit, len(numbers))} {', '.join(parts)}"
    omitted = sum(map(len, ranges[limit:]))
    if omitted:
        return f"{text} and {omitted:,} more"
    return text


def _group_consecutive(numbers: Sequence[int]) -> list[list[int]]:
    groups: list[list[int]] = []
    for number in numbers:
        if groups and number == groups[-1][-1] + 1:
            groups[-1].append(number)
        else:
            groups.append([number])
    return groups


def format_names(names: Sequence[str], limit: int = 30) -> str:
    """Quote and join names, such as those of columns: `'id', 'topic' and 12 more`."""
    text = ", ".join(repr(truncate_middle(name, 40)) for name in names[:limit])
    if len(names) > limit:
        return f"{text} and {len(names) - limit:,} more"
    return text


def truncate_middle(text: str, limit: int) -> str:
    """Shorten text to about `limit` characters by replacing its middle with an ellipsis.

    The end is kept, because that is where a long prompt has its question.
    """
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} … {text[-limit // 2 :]}"


def shorten_to_line(text: str, limit: int = 160) -> str:
    """Collapse whitespace, and shorten the text to one line of about `limit` characters."""
    return truncate_middle(" ".join(text.split()), limit)


def split_words(name: str) -> list[str]:
    """Split a name into lowercase words: `valAcc` and `val/acc` both give `val` and `acc`."""
    return [word.lower() for word in _WORD.findall(name)]


def escape_unprintable(text: object) -> str:
    """Escape control characters, so that the text is one line and cannot control a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def escape_surrogates(text: str) -> str:
    """Escape lone surrogates, so that the text can be encoded as UTF-8.

    File names and truncated generations can contain them.
    """
    return text.encode("utf-8", "backslashreplace").decode()


def to_data_url(data: bytes, media_type: str) -> str:
    """Encode bytes as a base64 `data:` URL."""
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
