"""Numbers, times and other people's text, for reading."""

import base64
import math
import re
from collections.abc import Sequence
from itertools import groupby
from typing import SupportsFloat

# Controls, lone surrogates and the marks that reorder text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def pretty_int(number: SupportsFloat) -> str:
    """A count with at most one decimal: 12345 is `12.3 K`, and 999950 is `1 M`."""
    value = float(number)
    if not math.isfinite(value):
        return str(value)
    if abs(round(value)) < 1000:
        return str(round(value))
    for unit in "KMBT":
        value /= 1000
        if abs(round(value, 1)) < 1000 or unit == "T":
            break
    return f"{f'{value:,.1f}'.removesuffix('.0')} {unit}"


def human_readable_time(seconds: SupportsFloat | None) -> str:
    """A duration in its two largest units, such as `3h 05m`. An unknown one is `?`."""
    if seconds is None or not 0 <= float(seconds) < math.inf:
        return "?"
    minutes, whole_seconds = divmod(round(float(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {whole_seconds:02}s" if minutes else f"{whole_seconds}s"


def format_number(value: float | None) -> str:
    """A measurement to four significant digits. A missing one is `-`."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else format_significant(value, 4)


def format_significant(value: float, digits: int) -> str:
    """A value just short of 1 or 100 gets more digits, or it would pass for a perfect score."""
    while (shown := f"{value:.{digits}g}") in ("1", "100") and value < float(shown):
        digits += 1
    return shown


def format_percent(share: float, decimals: int = 0) -> str:
    """With more decimals where it would falsely read as all or none."""
    while 0 < share < 1 and round(100 * share, decimals) in (0, 100) and decimals < 6:
        decimals += 1
    return f"{share:.{decimals}%}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_ranges(unit: str, numbers: Sequence[int], limit: int = 8) -> str:
    """Sorted line or row numbers, with runs joined: `lines 3, 7-9 and 12 more`."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda at: at[1] - at[0])]
    words = [f"{run[0]}-{run[-1]}" if run[2:] else ", ".join(map(str, run)) for run in runs[:limit]]
    more = f" and {sum(map(len, runs[limit:])):,} more" if runs[limit:] else ""
    return f"{unit}{'' if len(numbers) == 1 else 's'} {', '.join(words)}{more}"


def format_names(names: Sequence[str], limit: int = 30) -> str:
    """Quote and join names, such as those of columns: `'id', 'topic' and 12 more`."""
    shown = ", ".join(repr(truncate_middle(name, 40)) for name in names[:limit])
    if len(names) > limit:
        return f"{shown} and {len(names) - limit:,} more"
    return shown


def format_bytes(count: float) -> str:
    """In units of 1,000, as Finder shows them."""
    power = min(max(int(math.log10(max(count, 1) * 1.0005)) // 3, 1), 4)
    return f"{count / 1000**power:.3g} {' kMGT'[power]}B"


def truncate_middle(text: str, limit: int) -> str:
    """About so many characters. The end is kept, since a long prompt has its question there."""
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}"


def split_words(name: str) -> list[str]:
    """In lower case: `valAcc` and `val/acc` both have `val` and `acc`."""
    return [word.lower() for word in _WORD.findall(name)]


def escape_unprintable(text: object) -> str:
    """Text on one line that cannot steer a terminal: control characters show as escapes."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def escape_surrogates(text: str) -> str:
    """Text that UTF-8 can hold. File names and cut-off generations can carry lone surrogates."""
    return text.encode("utf-8", "backslashreplace").decode()


def shorten_to_line(text: str, limit: int = 160) -> str:
    """On one line."""
    return truncate_middle(" ".join(text.split()), limit)


def to_data_url(data: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
