"""Copy a batch to a torch or an MLX device, without importing either."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mlx_report.utils.arrays import is_torch

_NUMPY_COMPATIBLE_FLOATS = ("torch.float16", "torch.float32", "torch.float64")


def copy_data_to_device(data: Any, device: Any, *args: Any, **kwargs: Any) -> Any:
    """Copy nested data to a device, keeping the type of every container.

    For a torch device or a string, whatever has a `to` method gets `to(device, *args, **kwargs)`.
    For an MLX device, torch tensors and numeric NumPy arrays become MLX arrays, which all of
    MLX's devices share. Other leaves, modules included, pass through.
    """
    mx = sys.modules.get("mlx.core")
    if mx is not None and isinstance(device, mx.Device | mx.DeviceType | mx.Stream):
        return _map_leaves(data, lambda leaf: _to_mlx(leaf, mx), is_leaf=lambda _: False)

    def has_to_method(value: Any) -> bool:
        return not isinstance(value, type) and callable(getattr(type(value), "to", None))

    def move(leaf: Any) -> Any:
        if isinstance(leaf, type) or not callable(getattr(leaf, "to", None)):
            return leaf
        return leaf.to(device, *args, **kwargs)

    return _map_leaves(data, move, is_leaf=has_to_method)


def _map_leaves(data: Any, move: Callable[[Any], Any], is_leaf: Callable[[Any], bool]) -> Any:
    """Copy nested containers, applying `move` to each leaf.

    A container for which `is_leaf` is true is passed to `move` whole.
    """

    def recurse(item: Any) -> Any:
        return _map_leaves(item, move, is_leaf)

    nn = sys.modules.get("mlx.nn")
    if nn is not None and isinstance(data, nn.Module):  # It is also a dict.
        return data
    if is_leaf(data):
        return move(data)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        return _map_dataclass(data, recurse)
    if isinstance(data, Mapping):
        return _rebuild_mapping(data, {key: recurse(value) for key, value in data.items()})
    if isinstance(data, list):
        moved = copy.copy(data)
        moved[:] = map(recurse, data)
        return moved
    if isinstance(data, tuple):
        tuple_type: Any = type(data)
        constructor = getattr(tuple_type, "_make", tuple_type)  # Named tuples have `_make`.
        return constructor([recurse(item) for item in data])
    return move(data)


def _map_dataclass(data: Any, convert: Callable[[Any], Any]) -> Any:
    """Copy a dataclass instance, applying `convert` to each field."""
    # Avoid `__init__`, which would run `__post_init__` again and skip some fields.
    moved = copy.copy(data)
    for field in dataclasses.fields(data):
        if hasattr(data, field.name):
            object.__setattr__(moved, field.name, convert(getattr(data, field.name)))
    if isinstance(data, dict):  # The outputs of transformers are both dataclasses and dicts.
        moved.update({key: convert(value) for key, value in data.items()})
    return moved


def _rebuild_mapping(original: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """Return a mapping of the same type as `original` that holds `items`."""
    if isinstance(original, dict):  # A copy keeps a default factory, and any other attribute.
        moved = copy.copy(original)
        for key, value in items.items():
            moved[key] = value
        return moved
    # A copy of any other mapping could share its storage with the original.
    mapping_type: Any = type(original)
    try:
        return mapping_type(items)
    except TypeError:
        return mapping_type(**items)


def _to_mlx(leaf: Any, mx: Any) -> Any:
    """Convert a torch tensor or a numeric NumPy array to MLX. Return other values unchanged."""
    if is_torch(leaf):
        tensor = leaf.detach().cpu()
        if tensor.is_floating_point() and str(tensor.dtype) not in _NUMPY_COMPATIBLE_FLOATS:
            # NumPy has no bfloat16. The detour through float32 loses nothing.
            return mx.array(tensor.float().numpy()).astype(mx.bfloat16)
        leaf = tensor.numpy(force=True)
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        # MLX reads neither negative strides nor another byte order.
        return mx.array(np.array(leaf, dtype=leaf.dtype.newbyteorder("="), order="C", copy=None))
    return leaf
