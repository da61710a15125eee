"""Flatten whatever a training loop logs into keys with plain numbers or media."""

import dataclasses
import re
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mlx_report.runs.media import Histogram, Media, convert_large_array, infer_media
from mlx_report.runs.media.per_example import PerExample
from mlx_report.runs.media.sdk_objects import SdkObject, wrap_sdk_object
from mlx_report.utils.arrays import count_elements, explain_read_error, to_number, to_numpy
from mlx_report.utils.formatting import escape_surrogates
from mlx_report.utils.limits import MAX_DEPTH, MAX_KEY_LENGTH, MAX_KEYS, SPARE_KEYS
from mlx_report.utils.messages import warn_caller

MAX_VECTOR_LENGTH = 32  # Up to here each element gets a key; longer arrays become media.
Leaf = float | Media | PerExample | SdkObject
# What MLX and torch call the arrays of a layer, and what programs call a tree of such arrays.
_PARAMETER_NAMES = {"weight", "bias", "lora_a", "lora_b", "scales", "biases", "Wx", "Wh"}
_TREE_NAMES = {"grad", "grads", "gradient", "gradients", "params", "parameters"}
_NUMBER_TYPES = {float, int}
_TOO_MANY_KEYS = f"a run may have at most {MAX_KEYS:,} keys"


class _LimitError(ValueError):
    """A value has exceeded a limit, so the rest of its top-level key is skipped."""


@dataclasses.dataclass(frozen=True)
class _LayerStatistics:
    """What is logged of one array in a tree of parameters or gradients."""

    norm: float
    histogram: Histogram


class FlatReport(NamedTuple):
    """A report's contents by flat key.

    The means of its `examples` are among its `values`, and the copies of its `sdk_objects` among
    its `media`.
    """

    values: dict[str, float]
    media: dict[str, Media]
    examples: dict[str, PerExample]
    sdk_objects: dict[str, SdkObject]


class Flattener:
    """Flattens one run's reports. It remembers their keys, to limit them and to warn only once."""

    def __init__(self, reserved: Container[str] = ()) -> None:
        self._reserved = reserved
        self.keys: set[str] = set()
        self._warned: set[str] = set()

    def flatten(self, report: Mapping[Any, Any]) -> FlatReport:
        """Split a report into numbers and media, skipping what cannot be logged."""
        flat: dict[str, Any] = {}
        for name, value in report.items():
            leaves: dict[str, Any] = {}
            try:
                for key, leaf in self._iter_leaves(str(name), value, depth=0):
                    if len(leaves) > MAX_KEYS:
                        raise _LimitError(_TOO_MANY_KEYS)
                    leaves[self._make_unique_key(key, flat, leaves)] = leaf
                self._register_keys(leaves.keys() - self.keys)
            except _LimitError as limit:
                self._warn_once(str(limit), f"cannot log {str(name)[:80]!r}: {limit}")
                leaves = {key: leaf for key, leaf in leaves.items() if key in self.keys}
            flat |= leaves
        examples = {key: leaf for key, leaf in flat.items() if isinstance(leaf, PerExample)}
        flat |= {key: float(leaf) for key, leaf in examples.items()}
        sdk_objects = {key: leaf for key, leaf in flat.items() if isinstance(leaf, SdkObject)}
        flat |= {key: leaf.copy for key, leaf in sdk_objects.items()}
        media = {key: flat.pop(key) for key in list(flat) if type(flat[key]) not in _NUMBER_TYPES}
        return FlatReport(flat, media, examples, sdk_objects)

    def _iter_leaves(self, key: str, value: Any, depth: int) -> Iterator[tuple[str, Leaf]]:
        """Yield the numbers and media in a value, with nested names joined by slashes."""
        if depth > MAX_DEPTH:
            raise _LimitError(f"values may nest at most {MAX_DEPTH} deep")
        try:
            if len(key) > MAX_KEY_LENGTH:
                raise ValueError(f"a key may have at most {MAX_KEY_LENGTH:,} characters")
            converted = _convert(value, key)
        except Exception as error:  # `tolist` may be anyone's code.
            self._warn_once(key[:80], f"cannot log {key[:80]!r}: {explain_read_error(error)}")
            return
        if isinstance(converted, Mapping):
            for name, item in converted.items():
                yield from self._iter_leaves(f"{key}/{name}", item, depth + 1)
            return
        if isinstance(converted, _LayerStatistics):
            yield f"{key}/norm", converted.norm
            converted = converted.histogram
        if isinstance(converted, Histogram) and converted.non_finite:
            yield f"{key}/non_finite", converted.non_finite
        if not isinstance(converted, Histogram) or converted.counts:
            yield key, converted

    def _make_unique_key(self, key: str, *taken: Container[str]) -> str:
        """Add apostrophes to a key until it is neither taken nor reserved, and warn if so."""
        original = escape_surrogates(key)
        key = original
        while any(key in keys for keys in (*taken, self._reserved)):
            key += "'"
        if key != original:
            self._warn_once(key, f"two values are named {original!r}; one was renamed to {key!r}")
        return key

    def _register_keys(self, new_keys: set[str]) -> None:
        """Accept all of a value's new keys, or none if the run would then have too many."""
        if not new_keys:
            return
        # Numbered keys are what usually fills a run, so the spare room is kept for the others.
        is_numbered = any(re.search(r"\d\d", key) for key in new_keys)
        limit = MAX_KEYS if is_numbered else MAX_KEYS + SPARE_KEYS
        if len(self.keys) + len(new_keys) > limit:
            raise _LimitError(_TOO_MANY_KEYS)
        self.keys |= new_keys

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self._warned and len(self._warned) < MAX_KEYS:
            self._warned.add(subject)
            warn_caller(message)


def _is_layer_array(value: Any, key: str) -> bool:
    """Return whether a value is one of the arrays in a tree of parameters or gradients."""
    if (count_elements(value) or 0) <= 1:
        return False
    *parents, name = re.split(r"[/.]", key)
    return bool(parents) and (name in _PARAMETER_NAMES or not _TREE_NAMES.isdisjoint(parents))


def _compute_layer_statistics(value: Any) -> _LayerStatistics:
    array = to_numpy(value).ravel()
    # In float64, since the squares of exploding gradients overflow a narrower type.
    squares = np.einsum("i,i->", array, array, dtype=np.float64)
    return _LayerStatistics(norm=float(np.sqrt(squares)), histogram=Histogram(array))


def _convert(value: Any, key: str) -> Leaf | _LayerStatistics | Mapping[Any, Any]:
    """Convert a value to a number or media or, if it is a container, to its children by name."""
    if isinstance(value, Mapping | Media | PerExample):
        return value
    sdk_object = None if type(value) in _NUMBER_TYPES else wrap_sdk_object(value)
    if sdk_object is not None:
        return sdk_object
    media = infer_media(value)
    if media is not None:
        return media
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if hasattr(value, "tolist"):
        if _is_layer_array(value, key):
            return _compute_layer_statistics(value)
        if (count_elements(value) or 0) > MAX_VECTOR_LENGTH:
            return convert_large_array(value)
        value = value.tolist()
    if isinstance(value, list | tuple):
        return _convert_sequence(value, key)
    number = to_number(value)
    return number if abs(number) < 2**63 else float(number)


def _convert_sequence(
    items: list[Any] | tuple[Any, ...], key: str
) -> Leaf | _LayerStatistics | Mapping[Any, Any]:
    """Convert a list to its only item, to a histogram if it is long, or to its items by index."""
    if not items:
        raise ValueError("it is empty")
    if len(items) == 1:
        return _convert(items[0], key)
    first = items[0]
    if len(items) > MAX_VECTOR_LENGTH and (
        isinstance(first, int | float) or count_elements(first) == 1
    ):
        return Histogram(items)
    return dict(enumerate(items[: MAX_KEYS + 1]))
