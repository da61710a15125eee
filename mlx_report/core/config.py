"""Settings as plain JSON values."""

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import Any

from mlx_report.core.arrays import element_count
from mlx_report.core.formatting import encodable
from mlx_report.core.limits import MAX_DEPTH, MAX_KEYS
from mlx_report.core.object_names import is_module, stable_text


def as_mapping(config: Any) -> Mapping[Any, Any]:
    """The fields of a mapping, a dataclass, a Namespace or a like object."""
    if config is None:
        return {}
    if isinstance(config, Mapping):
        return config
    if dataclasses.is_dataclass(config):
        return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    if hasattr(config, "__dict__"):
        return dict(vars(config))
    raise TypeError(
        f"config must be a dict, a dataclass or a Namespace, not {type(config).__name__}"
    )


def plain_config(config: Any) -> dict[str, Any]:
    """A deep copy that strict JSON can hold. What has no JSON form becomes its text."""
    plain: dict[str, Any] = _plain(as_mapping(config), ())
    return plain


def flat_config(
    config: Mapping[str, Any], separator: str = ".", prefix: str = ""
) -> dict[str, Any]:
    """Nested settings under dotted names, such as `lora_parameters.rank`."""
    flat = {}
    for name, value in config.items():
        if isinstance(value, Mapping):
            flat.update(flat_config(value, separator, f"{prefix}{name}{separator}"))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def json_number(number: float) -> float | str:
    """A number for strict JSON, which has no NaN or infinity. `float` reads the words back."""
    if isinstance(number, int) or math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def _plain(value: Any, parents: tuple[int, ...]) -> Any:
    if isinstance(value, enum.Enum):
        value = value.value
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if abs(value) < 2**63 else str(value)
    if isinstance(value, float):
        return json_number(float(value))
    if id(value) in parents or len(parents) > MAX_DEPTH:
        return "..."
    parents = (*parents, id(value))
    if isinstance(value, type):
        return value.__name__
    if is_module(value):  # It is a dict of its weights, so ReLU and GELU would both be {}.
        return encodable(str(value))
    if isinstance(value, Mapping) or dataclasses.is_dataclass(value) or _is_namespace(value):
        items = as_mapping(value).items()
        return {encodable(str(name)): _plain(item, parents) for name, item in items}
    if isinstance(value, set | frozenset):  # A set's own order differs between processes.
        return _sorted([_plain(item, parents) for item in value])
    if isinstance(value, list | tuple):
        return [_plain(item, parents) for item in value]
    if hasattr(value, "tolist") and (element_count(value) or 0) <= MAX_KEYS:
        return _plain(value.tolist(), parents)
    return encodable(stable_text(value))


def _sorted(items: list[Any]) -> list[Any]:
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)


def _is_namespace(value: object) -> bool:
    return type(value).__name__.endswith("Namespace")
