"""From whatever a loop reports to flat keys with plain numbers and media."""

import dataclasses
import re
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

from mlx_report.runs.media import Histogram, Media, as_media, of_large_array
from mlx_report.runs.media.per_example import PerExample
from mlx_report.utils.arrays import count_elements, explain_read_error, to_number
from mlx_report.utils.formatting import escape_surrogates
from mlx_report.utils.limits import MAX_DEPTH, MAX_KEY_LENGTH, MAX_KEYS, SPARE_KEYS
from mlx_report.utils.messages import warn_caller

SHORT_VECTOR = 32  # Up to here each element is a series; beyond, the array is a histogram.
Leaf = float | Media | PerExample
_PLAIN = {float, int}
_TOO_MANY = f"a run may have at most {MAX_KEYS:,} keys"


class _PastLimit(ValueError):
    """Nothing more under this top-level key is worth walking."""


class Flat(NamedTuple):
    """A report by key. The means of its `examples` are among its `values`."""

    values: dict[str, float]
    media: dict[str, Media]
    examples: dict[str, PerExample]


class Flattener:
    """Converts one run's reports. It remembers their keys, to bound them and to warn only once."""

    def __init__(self, reserved: Container[str] = ()) -> None:
        self._reserved = reserved
        self.keys: set[str] = set()
        self._warned: set[str] = set()

    def flatten(self, report: Mapping[Any, Any]) -> Flat:
        """Split a report into numbers and media, leaving out what cannot be logged."""
        flat: dict[str, Any] = {}
        for name, value in report.items():
            leaves: dict[str, Any] = {}
            try:
                for key, leaf in self._leaves(str(name), value, depth=0):
                    if len(leaves) > MAX_KEYS:
                        raise _PastLimit(_TOO_MANY)
                    leaves[self._free_key(key, flat, leaves)] = leaf
                self._admit(leaves.keys() - self.keys)
            except _PastLimit as limit:
                self._warn_once(str(limit), f"cannot log {str(name)[:80]!r}: {limit}")
                leaves = {key: leaf for key, leaf in leaves.items() if key in self.keys}
            flat |= leaves
        examples = {key: each for key, each in flat.items() if isinstance(each, PerExample)}
        flat |= {key: float(each) for key, each in examples.items()}
        media = {key: flat.pop(key) for key in list(flat) if type(flat[key]) not in _PLAIN}
        return Flat(flat, media, examples)

    def _leaves(self, key: str, value: Any, depth: int) -> Iterator[tuple[str, Leaf]]:
        if depth > MAX_DEPTH:
            raise _PastLimit(f"values may nest at most {MAX_DEPTH} deep")
        try:
            if len(key) > MAX_KEY_LENGTH:
                raise ValueError(f"a key may have at most {MAX_KEY_LENGTH:,} characters")
            converted = _convert(value)
        except Exception as error:  # `tolist` may be anyone's code.
            self._warn_once(key[:80], f"cannot log {key[:80]!r}: {explain_read_error(error)}")
            return
        if isinstance(converted, Mapping):
            for name, item in converted.items():
                yield from self._leaves(f"{key}/{name}", item, depth + 1)
            return
        if isinstance(converted, Histogram) and converted.non_finite:
            yield f"{key}/non_finite", converted.non_finite
        if not isinstance(converted, Histogram) or converted.counts:
            yield key, converted

    def _free_key(self, key: str, *taken: Container[str]) -> str:
        key = spelled = escape_surrogates(key)
        while any(key in each for each in (*taken, self._reserved)):
            key += "'"
        if key != spelled:
            self._warn_once(key, f"two values are named {spelled!r}; one is {key!r}")
        return key

    def _admit(self, new_keys: set[str]) -> None:
        """All of a value's keys or none. Numbered keys are what fills a run, so they stop first."""
        numbered = any(re.search(r"\d\d", key) for key in new_keys)
        if new_keys and len(self.keys) + len(new_keys) > MAX_KEYS + (0 if numbered else SPARE_KEYS):
            raise _PastLimit(_TOO_MANY)
        self.keys |= new_keys

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self._warned and len(self._warned) < MAX_KEYS:
            self._warned.add(subject)
            warn_caller(message)


def _convert(value: Any) -> Leaf | Mapping[Any, Any]:
    """A leaf, or the children of a container by name."""
    if isinstance(value, Mapping | Media | PerExample):
        return value
    if (media := as_media(value)) is not None:
        return media
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if hasattr(value, "tolist"):
        if (count_elements(value) or 0) > SHORT_VECTOR:
            return of_large_array(value)
        value = value.tolist()
    if isinstance(value, list | tuple):
        return _convert_sequence(value)
    number = to_number(value)
    return number if abs(number) < 2**63 else float(number)


def _convert_sequence(items: list[Any] | tuple[Any, ...]) -> Leaf | Mapping[Any, Any]:
    if not items:
        raise ValueError("it is empty")
    if len(items) == 1:
        return _convert(items[0])
    first = items[0]
    if len(items) > SHORT_VECTOR and (isinstance(first, int | float) or count_elements(first) == 1):
        return Histogram(items)
    return dict(enumerate(items[: MAX_KEYS + 1]))
