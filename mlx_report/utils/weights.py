"""Which of a model's arrays training changes, and saving them."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import crc32c
import numpy as np

from mlx_report.utils.files import atomic_file
from mlx_report.utils.messages import UsageError, describe_error

Arrays = dict[str, Any]

# MLX raises RuntimeError when, for example, Metal has no memory for the arrays being saved.
SAVE_ERRORS = (OSError, RuntimeError, MemoryError)

_STATISTICS = ("running_mean", "running_var")


class TrainedWeights:
    """All that it takes to turn the model, as it was built, into the trained one.

    That is more than the trainable arrays: BatchNorm's statistics are frozen, and yet they change.
    So may a codebook or a moving average. A frozen base is left out.

    Args:
        frozen_can_change: False if only the statistics can, which saves reading the base.
    """

    def __init__(self, model: Any, *, frozen_can_change: bool = True) -> None:
        self.model, self._frozen_can_change = model, frozen_can_change
        self.base = compute_checksums(self.frozen())

    def get_arrays(self) -> Arrays:
        arrays = self._all()  # First, since another thread may train on during the checksums.
        frozen = self.frozen()
        now = compute_checksums(frozen) if self._frozen_can_change else self.base
        unchanged = {name for name in frozen if now.get(name) == self.base.get(name)}
        # Wrapping a layer in an adapter gives its frozen arrays new names.
        renamed = {self.base[name] for name in self.base.keys() - arrays.keys()}
        unchanged.update(name for name in now.keys() - self.base.keys() if now[name] in renamed)
        return {name: array for name, array in arrays.items() if name not in unchanged}

    def _all(self) -> Arrays:
        from mlx.utils import tree_flatten

        return dict(tree_flatten(self.model.parameters()))

    def frozen(self) -> Arrays:
        trainable = get_trainable_weights(self.model)
        return {
            name: array
            for name, array in self._all().items()
            if name not in trainable and not name.endswith(_STATISTICS)
        }

    def find_mismatch(self, saved: Arrays, saved_base: dict[str, int]) -> str | None:
        """Why weights that were saved with another `base` would not give the same model."""
        arrays = self._all()
        for name, array in saved.items():
            if name not in arrays:
                return f"the model has no {name}"
            if arrays[name].shape != array.shape:
                return f"{name} had shape {array.shape}, and now has {arrays[name].shape}"
        for name in arrays.keys() - saved.keys():
            if name not in self.base and name not in saved_base and not name.endswith(_STATISTICS):
                return f"the checkpoint has no {name}"
        for name, checksum in saved_base.items():
            if name not in saved and self.base.get(name, checksum) != checksum:
                return f"the base model has been replaced (its {name} holds other numbers)"
        return None


def as_module(model: Any) -> Any:
    """Return the model, or one module that holds a dict or list of models.

    The weights of `{"g": generator}` are named `g.<name>`, and those of a list `models.0.<name>`.

    Raises:
        UsageError: It is none of these.
    """
    if hasattr(model, "trainable_parameters"):
        return model
    if not (isinstance(model, Mapping | list | tuple) and model):
        raise UsageError(
            f"model must be an mlx.nn.Module, or a list or dict of them, not {type(model).__name__}"
        )
    from mlx import nn

    holder = nn.Module()
    if isinstance(model, Mapping):
        for name, member in model.items():
            if not (isinstance(name, str) and name[:1].isalpha() and "." not in name):
                raise UsageError(
                    f"a model's name must start with a letter and have no dot: {name!r}"
                )
            holder[name] = as_module(member)
    else:
        holder["models"] = [as_module(member) for member in model]
    return holder


def get_trainable_weights(model: Any) -> Arrays:
    from mlx.utils import tree_flatten

    return dict(tree_flatten(model.trainable_parameters()))


def hash_weights(model: Any) -> str:
    """The same for the same weights, wherever they were loaded from."""
    from mlx.utils import tree_flatten

    by_name = sorted(compute_checksums(dict(tree_flatten(model.parameters()))).items())
    return hashlib.sha256(repr(by_name).encode()).hexdigest()[:16]


def find_non_finite(arrays: Arrays) -> str | None:
    """The name of an array that holds NaN or an infinity."""
    import mlx.core as mx

    finite = {name: mx.isfinite(array).all() for name, array in arrays.items()}
    mx.eval(finite)
    return next((name for name, all_finite in finite.items() if not all_finite), None)


def save_arrays(path: Path, arrays: Arrays, metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file atomically."""
    import mlx.core as mx

    with atomic_file(path) as file:
        mx.save_safetensors(file, arrays, metadata)


def describe_save_error(error: BaseException) -> str:
    """Return the cause of one of `SAVE_ERRORS` as one line."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return describe_error(error)


def load_arrays(source: str | BinaryIO) -> Arrays:
    import mlx.core as mx

    arrays: Arrays = mx.load(source, format="safetensors")
    mx.eval(arrays)  # Loading is lazy, and the file may be dropped.
    return arrays


def compute_checksums(arrays: Arrays) -> dict[str, int]:
    """The CRC-32C of each. Memory is unified, so reading an array's bytes takes no copy."""
    import mlx.core as mx

    def checksum(array: Any) -> int:
        stream = mx.cpu if array.itemsize == 8 else None  # Metal has no float64.
        bits = mx.view(array, getattr(mx, f"uint{8 * array.itemsize}"), stream=stream)
        return crc32c.crc32c(np.ascontiguousarray(bits).reshape(-1).view(np.uint8).data)

    return {name: checksum(array) if array.size else 0 for name, array in arrays.items()}
