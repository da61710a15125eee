"""MLX, NumPy and torch arrays, read without importing MLX or torch."""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_report.utils.limits import MAX_ELEMENTS, MAX_STEP

Floats = NDArray[np.float64]


def is_mlx(value: object) -> bool:
    mx = sys.modules.get("mlx.core")
    return mx is not None and isinstance(value, mx.array)


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def count_elements(array: Any) -> int | None:
    """How many elements an array has, if it can tell without being evaluated."""
    shape = getattr(array, "shape", None)
    return None if shape is None else math.prod(shape)


def to_number(value: Any) -> float:
    """The Python int or float in a number or a one-element array."""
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
    """A large array's real numbers. `tolist` would spend 32 bytes and 30 ns on each."""
    count = count_elements(data)
    if count is not None and count > MAX_ELEMENTS:
        raise ValueError(f"{count:,} elements are more than the limit of {MAX_ELEMENTS:,}")
    if is_mlx(data):
        mx = sys.modules["mlx.core"]
        data = data.astype(mx.float32) if data.dtype == mx.bfloat16 else data
        mx.eval(data)  # NumPy would swallow MLX's error.
    elif is_torch(data):
        data = data.detach().cpu()
        data = (data.float() if data.is_floating_point() and data.itemsize < 4 else data).numpy()
    elif isinstance(data, list | tuple) and data and hasattr(data[0], "tolist"):
        data = [to_numpy(item) for item in data]
    elif hasattr(data, "tolist") and not hasattr(data, "__array__"):
        data = data.tolist()
    array = np.asarray(data)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"expected real numbers, not {array.dtype}")
    return array


def explain_read_error(error: Exception) -> str:
    """Why an array could not be read and, for MLX's two traps, what to do instead."""
    text = str(error)
    if "transformation" in text or "without a primitive" in text:
        return (
            "it has no value inside mx.compile or mx.vmap. Return it from the compiled function "
            "and report it outside"
        )
    if "current thread" in text:
        return "it is a lazy array of another thread. Call mx.eval on it there first"
    return text


def to_step(step: Any) -> int:
    """A step as a Python int, from any whole number or one-element array."""
    try:
        number = to_number(step)
    except TypeError as error:
        raise TypeError(f"step must be a whole number, not {step!r}") from error
    if not 0 <= number <= MAX_STEP or number != int(number):
        raise ValueError(f"step must be a whole number from 0 to {MAX_STEP:,}, not {step!r}")
    return int(number)
