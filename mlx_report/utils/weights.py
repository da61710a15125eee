"""Find the weights that training changes, and save, load and hash them."""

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

_BATCH_NORM_STATISTICS = ("running_mean", "running_var")


class TrainedWeights:
    """Tracks the arrays that are needed to turn the initial model into the trained one.

    These are more than the trainable arrays: BatchNorm's statistics are frozen, and yet they
    change. So may a codebook or a moving average. Frozen arrays that stay the same are excluded.

    Args:
        model: The model, before it is trained.
        frozen_can_change: False if no frozen array but BatchNorm's statistics can change. The base
            model then does not have to be read again at each save.

    Attributes:
        base: The initial checksum of each frozen array.
    """

    def __init__(self, model: Any, *, frozen_can_change: bool = True) -> None:
        self.model = model
        self._frozen_can_change = frozen_can_change
        self.base = compute_checksums(self.frozen())

    def get_arrays(self) -> Arrays:
        """Return the arrays to save: all except the frozen ones that have not changed."""
        # Take these first, since another thread may keep training during the checksums.
        arrays = _get_all_weights(self.model)
        frozen = self.frozen()
        checksums = compute_checksums(frozen) if self._frozen_can_change else self.base
        unchanged = {name for name in frozen if checksums.get(name) == self.base.get(name)}
        # Wrapping a layer in an adapter gives its frozen arrays new names.
        renamed_checksums = {self.base[name] for name in self.base.keys() - arrays.keys()}
        new_names = checksums.keys() - self.base.keys()
        unchanged.update(name for name in new_names if checksums[name] in renamed_checksums)
        return {name: array for name, array in arrays.items() if name not in unchanged}

    def frozen(self) -> Arrays:
        """Return the arrays that are not trainable, except BatchNorm's statistics."""
        trainable = get_trainable_weights(self.model)
        return {
            name: array
            for name, array in _get_all_weights(self.model).items()
            if name not in trainable and not name.endswith(_BATCH_NORM_STATISTICS)
        }

    def find_mismatch(self, saved: Arrays, saved_base: dict[str, int]) -> str | None:
        """Return why loading a checkpoint would not reproduce its model, or None if it would.

        Args:
            saved: The arrays in the checkpoint.
            saved_base: The checksums of the frozen arrays when the checkpoint was saved.
        """
        arrays = _get_all_weights(self.model)
        for name, array in saved.items():
            if name not in arrays:
                return f"the model has no {name}"
            if arrays[name].shape != array.shape:
                return f"{name} had shape {array.shape}, and now has {arrays[name].shape}"
        for name in arrays.keys() - saved.keys():
            is_frozen = name in self.base or name in saved_base
            if not is_frozen and not name.endswith(_BATCH_NORM_STATISTICS):
                return f"the checkpoint has no {name}"
        for name, checksum in saved_base.items():
            if name not in saved and self.base.get(name, checksum) != checksum:
                return f"the base model has changed (its {name} has different values)"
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

    container = nn.Module()
    if not isinstance(model, Mapping):
        container["models"] = [as_module(member) for member in model]
        return container
    for name, member in model.items():
        if not (isinstance(name, str) and name[:1].isalpha() and "." not in name):
            raise UsageError(f"a model's name must start with a letter and have no dot: {name!r}")
        container[name] = as_module(member)
    return container


def _get_all_weights(model: Any) -> Arrays:
    from mlx.utils import tree_flatten

    return dict(tree_flatten(model.parameters()))


def get_trainable_weights(model: Any) -> Arrays:
    """Return a model's trainable arrays by dotted name."""
    from mlx.utils import tree_flatten

    return dict(tree_flatten(model.trainable_parameters()))


def hash_weights(model: Any) -> str:
    """Hash all of a model's weights. The result does not depend on where they were loaded from."""
    checksums = sorted(compute_checksums(_get_all_weights(model)).items())
    return hashlib.sha256(repr(checksums).encode()).hexdigest()[:16]


def find_non_finite(arrays: Arrays) -> str | None:
    """Return the name of the first array that holds NaN or an infinity, or None."""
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
    """Read all the arrays of a safetensors file into memory."""
    import mlx.core as mx

    arrays: Arrays = mx.load(source, format="safetensors")
    mx.eval(arrays)  # Loading is lazy, and the file may be deleted afterwards.
    return arrays


def compute_checksums(arrays: Arrays) -> dict[str, int]:
    """Return the CRC-32C of each array. Memory is unified, so reading the bytes needs no copy."""
    import mlx.core as mx

    def compute_checksum(array: Any) -> int:
        if not array.size:
            return 0
        stream = mx.cpu if array.itemsize == 8 else None  # Metal has no float64.
        bits = mx.view(array, getattr(mx, f"uint{8 * array.itemsize}"), stream=stream)
        return crc32c.crc32c(np.ascontiguousarray(bits).reshape(-1).view(np.uint8).data)

    return {name: compute_checksum(array) for name, array in arrays.items()}
