"""Count a model's total, trainable and frozen parameters."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mlx_report.utils.files import write_bytes
from mlx_report.utils.formatting import escape_unprintable, format_bytes, pretty_int
from mlx_report.utils.messages import print_line
from mlx_report.utils.ranks import get_rank


class Parameter(NamedTuple):
    """One array of a model. `weights` is its number of weights, after unpacking quantized ones."""

    name: str
    shape: tuple[int, ...]
    weights: int
    nbytes: int
    trainable: bool


def model_summary(
    model: Any, *, log_file: str | os.PathLike[str] | None = None, prefix: str = ""
) -> dict[str, int]:
    """Print an MLX model's size on rank 0, and return it on every rank.

    The keys are `total`, `trainable` and `frozen`, and the same with `_bytes`. With `log_file`,
    rank 0 writes the architecture there, and `trainable.txt` and `frozen.txt` beside it.
    """
    parameters = list(iter_parameters(model))
    groups = {
        "total": parameters,
        "trainable": [parameter for parameter in parameters if parameter.trainable],
        "frozen": [parameter for parameter in parameters if not parameter.trainable],
    }
    sizes = {}
    for name, group in groups.items():
        sizes[name] = sum(parameter.weights for parameter in group)
    for name, group in groups.items():
        sizes[f"{name}_bytes"] = sum(parameter.nbytes for parameter in group)
    if get_rank() != 0:
        return sizes

    parts = []
    for name in groups:
        byte_count = sizes[f"{name}_bytes"]
        parts.append(f"{pretty_int(sizes[name])} {name} ({format_bytes(byte_count)})")
    line = f"{escape_unprintable(prefix)}Parameters: {', '.join(parts)}"
    print_line(line)
    if log_file is not None:
        write_bytes(Path(log_file), f"{model}\n\n{line}\n".encode())
        for name in ("trainable", "frozen"):
            _write_parameter_list(Path(log_file).with_name(f"{name}.txt"), groups[name])
    return sizes


def _write_parameter_list(path: Path, parameters: list[Parameter]) -> None:
    """Write each parameter's name, shape and number of weights as a tab-separated line."""
    lines = [
        f"{parameter.name}\t{parameter.shape}\t{parameter.weights}\n" for parameter in parameters
    ]
    write_bytes(path, "".join(lines).encode())


def iter_parameters(model: Any) -> Iterator[Parameter]:
    """Yield each array of a model once, however many layers share it."""
    from mlx.utils import tree_flatten

    trainable = dict(tree_flatten(model.trainable_parameters()))
    modules = dict(model.named_modules())
    seen_ids = set()
    for name, array in tree_flatten(model.parameters()):
        if id(array) in seen_ids:
            continue
        seen_ids.add(id(array))
        module_name, _, attribute = name.rpartition(".")
        yield Parameter(
            name=name,
            shape=tuple(array.shape),
            weights=_count_weights(array, modules.get(module_name), attribute),
            nbytes=array.nbytes,
            trainable=name in trainable,
        )


def _count_weights(array: Any, module: Any, attribute: str) -> int:
    """Return the number of weights in an array, which is the `attribute` of `module`."""
    is_quantized = module is not None and "scales" in module and hasattr(module, "bits")
    if is_quantized and attribute == "weight":  # Several weights are packed into each element.
        return int(array.nbytes * 8 // module.bits)
    if is_quantized and attribute in ("scales", "biases"):  # They take space, but are not weights.
        return 0
    return int(array.size)
