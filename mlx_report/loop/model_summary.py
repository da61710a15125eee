"""How large a model is, and how much of it trains.

Keeping one bad term of a loss from spoiling its value.

One seed for every random generator in the process.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mlx_report.utils.files import write_bytes
from mlx_report.utils.formatting import escape_unprintable, format_bytes, pretty_int
from mlx_report.utils.messages import print_line
from mlx_report.utils.ranks import get_rank


class Parameter(NamedTuple):
    """One array of a model. `weights` counts its numbers as they are when unpacked."""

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
    everything = list(iter_parameters(model))
    groups = {
        "total": everything,
        "trainable": [each for each in everything if each.trainable],
        "frozen": [each for each in everything if not each.trainable],
    }
    sizes = {name: sum(each.weights for each in group) for name, group in groups.items()}
    sizes |= {f"{name}_bytes": sum(each.nbytes for each in group) for name, group in groups.items()}
    if get_rank() != 0:
        return sizes
    parts = (f"{pretty_int(sizes[n])} {n} ({format_bytes(sizes[f'{n}_bytes'])})" for n in groups)
    line = f"{escape_unprintable(prefix)}Parameters: {', '.join(parts)}"
    print_line(line)
    if log_file is not None:
        write_bytes(Path(log_file), f"{model}\n\n{line}\n".encode())
        for name in ("trainable", "frozen"):
            rows = "".join(f"{p.name}\t{p.shape}\t{p.weights}\n" for p in groups[name])
            write_bytes(Path(log_file).with_name(f"{name}.txt"), rows.encode())
    return sizes


def iter_parameters(model: Any) -> Iterator[Parameter]:
    """Each array once, however many layers share it."""
    from mlx.utils import tree_flatten

    trainable = dict(tree_flatten(model.trainable_parameters()))
    modules = dict(model.named_modules())
    seen = set()
    for name, array in tree_flatten(model.parameters()):
        if id(array) in seen:
            continue
        seen.add(id(array))
        owner, _, leaf = name.rpartition(".")
        module, weights = modules.get(owner), array.size
        if module is not None and "scales" in module and hasattr(module, "bits"):
            # Weights are packed into words. Scales and offsets take room, but are not weights.
            unpacked = array.nbytes * 8 // module.bits
            weights = {"weight": unpacked, "scales": 0, "biases": 0}.get(leaf, weights)
        yield Parameter(name, tuple(array.shape), weights, array.nbytes, name in trainable)
