"""Convert a config to plain JSON values that are the same in every process.

Python shows functions and many other objects by their memory address. That differs between two
starts of one program, and can be equal for two different objects. So such an object is stored as
its name and a hash of its contents.
"""

import collections
import dataclasses
import enum
import hashlib
import math
import re
import types
from collections.abc import Mapping
from typing import Any

import msgspec

from mlx_report.utils.arrays import count_elements
from mlx_report.utils.formatting import escape_surrogates
from mlx_report.utils.limits import MAX_DEPTH, MAX_KEYS

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]{6,}")
_SCALARS = (type(None), bool, int, float, complex, str)
_MAX_PARTS = 10_000  # An object may refer to a whole data set.


def hash_json(value: Any) -> str:
    """Return a short hash of a JSON-serializable value, which is the same in every process."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:24]


def is_module(value: object) -> bool:
    """Return whether a value is an `mlx.nn.Module`, without importing MLX."""
    return hasattr(type(value), "trainable_parameters")


def as_mapping(config: Any) -> Mapping[Any, Any]:
    """Return the fields of a mapping, a dataclass, a Namespace or a similar object.

    Raises:
        TypeError: The object has no fields.
    """
    if config is None:
        return {}
    if isinstance(config, Mapping):
        return config
    if dataclasses.is_dataclass(config):
        return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    if hasattr(type(config), "keys") and hasattr(type(config), "__getitem__"):  # `wandb.config`
        return dict(config)
    if hasattr(config, "__dict__"):
        return dict(vars(config))
    raise TypeError(
        f"config must be a dict, a dataclass or a Namespace, not {type(config).__name__}"
    )


def flatten_config(
    config: Mapping[str, Any], separator: str = ".", prefix: str = ""
) -> dict[str, Any]:
    """Flatten nested settings into joined names, such as `lora_parameters.rank`."""
    flat = {}
    for name, value in config.items():
        if isinstance(value, Mapping):
            flat.update(flatten_config(value, separator, f"{prefix}{name}{separator}"))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def to_json_config(config: Any) -> dict[str, Any]:
    """Return a deep copy of a config that strict JSON can hold. Other values become text."""
    converted: dict[str, Any] = _to_json_value(as_mapping(config), ())
    return converted


def to_json_number(number: float) -> float | str:
    """Return a finite number as it is, and NaN or an infinity as text that `float` can parse.

    Strict JSON has no NaN or infinity.
    """
    if isinstance(number, int) or math.isfinite(number):
        return number
    if math.isnan(number):
        return "NaN"
    return "Infinity" if number > 0 else "-Infinity"


def _to_json_value(value: Any, parent_ids: tuple[int, ...]) -> Any:
    """Convert any value. `parent_ids` identifies the enclosing containers, to detect cycles."""
    if isinstance(value, enum.Enum):
        value = value.value
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if abs(value) < 2**63 else str(value)
    if isinstance(value, float):
        return to_json_number(float(value))
    if id(value) in parent_ids or len(parent_ids) > MAX_DEPTH:
        return "..."
    return _convert_object(value, (*parent_ids, id(value)))


def _convert_object(value: Any, parent_ids: tuple[int, ...]) -> Any:
    """Convert a container to a dict or a list, and any other object to text."""
    if isinstance(value, type):
        return value.__name__
    if is_module(value):  # It is a dict of its weights, so ReLU and GELU would both be {}.
        return escape_surrogates(str(value))
    if isinstance(value, Mapping) or dataclasses.is_dataclass(value) or _is_namespace(value):
        return {
            escape_surrogates(str(name)): _to_json_value(item, parent_ids)
            for name, item in as_mapping(value).items()
        }
    if isinstance(value, set | frozenset):  # A set's order differs between processes.
        return _sort_mixed_types([_to_json_value(item, parent_ids) for item in value])
    if isinstance(value, list | tuple):
        return [_to_json_value(item, parent_ids) for item in value]
    if hasattr(value, "tolist") and (count_elements(value) or 0) <= MAX_KEYS:
        return _to_json_value(value.tolist(), parent_ids)
    return escape_surrogates(_to_stable_text(value))


def _sort_mixed_types(items: list[Any]) -> list[Any]:
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)


def _is_namespace(value: object) -> bool:
    return type(value).__name__.endswith("Namespace")


def _to_stable_text(value: object) -> str:
    """Return `str(value)` or, if that shows an address, a name and a hash of the contents.

    `cosine_decay(1e-3, 100)` becomes, for example, `cosine_decay.<locals>.schedule#5d1f09c2`.
    The contents are hashed and not shown, because they may hold secrets.
    """
    text = str(value)
    if isinstance(value, str) or not _ADDRESS.search(text):
        return text
    return f"{_get_qualified_name(value)}#{_hash_contents(value)}"


def _get_qualified_name(value: object) -> str:
    name = getattr(value, "__qualname__", None)
    return name if isinstance(name, str) else type(value).__qualname__


def _hash_contents(value: object) -> str:
    """Hash what an object refers to, nearest first, up to `_MAX_PARTS` values."""
    hasher = hashlib.sha256()
    queue = collections.deque([value])
    remaining = _MAX_PARTS
    while queue:
        part = queue.popleft()
        if isinstance(part, bytes):
            hasher.update(part)
        elif isinstance(part, _SCALARS):
            hasher.update(ascii(part).encode())
        else:
            try:
                children = _get_children(part)[:remaining]
            except Exception:  # Any object may be in a config, such as a lock or a generator.
                children = []
            remaining -= len(children)
            queue.extend(children)
            hasher.update(ascii((_get_qualified_name(part), len(children))).encode())
        hasher.update(b"\0")
    return hasher.hexdigest()[:8]


def _get_children(value: Any) -> list[Any]:
    """Return the values that distinguish an object from others with the same name."""
    if isinstance(value, type | types.ModuleType):
        return [value.__name__]
    if isinstance(value, types.FunctionType):
        return _get_function_children(value)
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, list | tuple):
        return list(value[:_MAX_PARTS])
    if isinstance(value, set | frozenset):
        return sorted(_ADDRESS.sub("", repr(item)) for item in value)
    if is_module(value) or hasattr(value, "tolist"):
        return [str(value)]  # Weights may be random, and arrays large.
    if isinstance(value, Mapping):
        return list(value.items())
    text = repr(value)
    if not _ADDRESS.search(text):
        return [text]
    return [value.__reduce_ex__(4)]  # what pickle would store


def _get_function_children(function: types.FunctionType) -> list[Any]:
    """Return a function's captured variables, scalar globals and defaults, and a lambda's code."""
    code = function.__code__
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    # In a sweep written at the top level of a script, the swept variable is a global.
    used_globals = [function.__globals__.get(name) for name in code.co_names]
    constants = [value for value in used_globals if isinstance(value, _SCALARS)]
    children: list[Any] = [captured, constants, function.__defaults__, function.__kwdefaults__]
    if function.__name__ == "<lambda>":  # All lambdas have the same name.
        children.append(code)
    return children
