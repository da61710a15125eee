"""Moving a batch to a torch or an MLX device, without importing either."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mlx_report.utils.arrays import is_torch


def copy_data_to_device(data: Any, device: Any, *args: Any, **kwargs: Any) -> Any:
    """A copy of nested data for a device, with every container's type kept.

    For a torch device or a string, whatever has a `to` method gets `to(device, *args, **kwargs)`.
    For an MLX device, torch tensors and numeric NumPy arrays become MLX arrays, which all of
    MLX's devices share. Other leaves, modules included, pass through.
    """
    mx = sys.modules.get("mlx.core")
    if mx is not None and isinstance(device, mx.Device | mx.DeviceType | mx.Stream):
        return _walk(data, lambda leaf: _to_mlx(leaf, mx), lambda _: False)

    def has_to(value: Any) -> bool:
        return not isinstance(value, type) and callable(getattr(type(value), "to", None))

    def move(leaf: Any) -> Any:
        movable = not isinstance(leaf, type) and callable(getattr(leaf, "to", None))
        return leaf.to(device, *args, **kwargs) if movable else leaf

    return _walk(data, move, has_to)


def _walk(data: Any, move: Callable[[Any], Any], moves_itself: Callable[[Any], bool]) -> Any:
    def walk(item: Any) -> Any:
        return _walk(item, move, moves_itself)

    nn = sys.modules.get("mlx.nn")
    if nn is not None and isinstance(data, nn.Module):  # It is a dict, too.
        return data
    if moves_itself(data):
        return move(data)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        # Not through `__init__`, which would run `__post_init__` again and skip some fields.
        moved: Any = copy.copy(data)
        for field in dataclasses.fields(data):
            if hasattr(data, field.name):
                object.__setattr__(moved, field.name, walk(getattr(data, field.name)))
        if isinstance(data, dict):  # transformers' outputs are both.
            moved.update({key: walk(value) for key, value in data.items()})
        return moved
    if isinstance(data, Mapping):
        return _same_mapping(data, {key: walk(value) for key, value in data.items()})
    if isinstance(data, list):
        moved = copy.copy(data)
        moved[:] = map(walk, data)
        return moved
    if isinstance(data, tuple):
        kind: Any = type(data)
        return getattr(kind, "_make", kind)([walk(item) for item in data])
    return move(data)


def _same_mapping(original: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if isinstance(original, dict):  # A copy keeps a default factory, and any other attribute.
        moved = copy.copy(original)
        for key, value in items.items():
            moved[key] = value
        return moved
    # A copy of any other mapping could share its storage with the original.
    kind: Any = type(original)
    try:
        return kind(items)
    except TypeError:
        return kind(**items)


def _to_mlx(leaf: Any, mx: Any) -> Any:
    if is_torch(leaf):
        tensor = leaf.detach().cpu()
        if tensor.is_floating_point() and str(tensor.dtype) not in _NUMPY_FLOATS:
            return mx.array(tensor.float().numpy()).astype(mx.bfloat16)  # Exact: it only widened.
        leaf = tensor.numpy(force=True)
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        # MLX reads neither negative strides nor another byte order.
        return mx.array(np.array(leaf, dtype=leaf.dtype.newbyteorder("="), order="C", copy=None))
    return leaf


_NUMPY_FLOATS = ("torch.float16", "torch.float32", "torch.float64")
