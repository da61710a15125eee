"""Convert MLX, NumPy and torch arrays, without importing MLX or torch."""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_report.utils.limits import MAX_ELEMENTS, MAX_STEP

Floats = NDArray[np.float64]


def is_mlx(value: object) -> bool:
    """Return whether a value is an MLX array."""
    mx = sys.modules.get("mlx.core")
    return mx is not None and isinstance(value, mx.array)


def is_torch(value: object) -> bool:
    """Return whether a value is a torch tensor."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def count_elements(array: Any) -> int | None:
    """Return an array's number of elements without evaluating it, or None if it has no shape."""
    shape = getattr(array, "shape", None)
    return None if shape is None else math.prod(shape)


def to_number(value: Any) -> float:
    """Convert a number or a one-element array to a Python int or float.

    Raises:
        ValueError: The array does not have exactly one element, or cannot be read.
        TypeError: The value is not a real number.
    """
    if hasattr(value, "tolist"):
        if count_elements(value) not in (1, None):
            raise ValueError(f"expected one number, not an array of shape {tuple(value.shape)}")
        try:
            value = value.tolist()
        except (ValueError, RuntimeError) as error:
            raise ValueError(explain_read_error(error)) from error
        while isinstance(value, list) and len(value) == 1:
            value = value[0]
    if isinstance(value, int):
        return int(value)
    if isinstance(value, complex) or not hasattr(value, "__float__"):
        raise TypeError(f"expected a real number, not {type(value).__name__}")
    return float(value)


def to_numpy(data: Any) -> NDArray[Any]:
    """Convert an array, or a list of arrays or numbers, to a NumPy array of real numbers.

    Use this for large arrays, where `tolist` would spend 32 bytes and 30 ns on each element.

    Raises:
        ValueError: There are more than `MAX_ELEMENTS` elements.
        TypeError: The elements are not real numbers.
    """
    count = count_elements(data)
    if count is not None and count > MAX_ELEMENTS:
        raise ValueError(f"{count:,} elements exceed the limit of {MAX_ELEMENTS:,}")
    if is_mlx(data):
        mx = sys.modules["mlx.core"]
        if data.dtype == mx.bfloat16:
            data = data.astype(mx.float32)
        mx.eval(data)  # NumPy would swallow MLX's error.
    elif is_torch(data):
        data = data.detach().cpu()
        if data.is_floating_point() and data.itemsize < 4:
            data = data.float()
        data = data.numpy()
    elif isinstance(data, list | tuple) and data and hasattr(data[0], "tolist"):
        data = [to_numpy(item) for item in data]
    elif hasattr(data, "tolist") and not hasattr(data, "__array__"):
        data = data.tolist()
    array = np.asarray(data)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"expected real numbers, not {array.dtype}")
    return array


def explain_read_error(error: Exception) -> str:
    """Return why an array could not be read, with a remedy for MLX's two common errors."""
    message = str(error)
    if "transformation" in message or "without a primitive" in message:
        return (
            "it has no value inside mx.compile or mx.vmap. Return it from the compiled function "
            "and log it outside"
        )
    if "current thread" in message:
        return "it is a lazy array from another thread. Call mx.eval on it in that thread first"
    return message


def to_step(step: Any) -> int:
    """Convert a whole number or a one-element array to a step number.

    Raises:
        TypeError: It is not a number.
        ValueError: It is not a whole number from 0 to `MAX_STEP`.
    """
    try:
        number = to_number(step)
    except TypeError as error:
        raise TypeError(f"step must be a whole number, not {step!r}") from error
    if not 0 <= number <= MAX_STEP or number != int(number):
        raise ValueError(f"step must be a whole number from 0 to {MAX_STEP:,}, not {step!r}")
    return int(number)
