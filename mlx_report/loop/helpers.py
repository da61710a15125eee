"""How large a model is, and how much of it trains.

Keeping one bad term of a loss from spoiling its value.

One seed for every random generator in the process.
"""

import hashlib
import operator
import os
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlx_report.utils.files import write_bytes
from mlx_report.utils.formatting import pretty_bytes, pretty_int, printable
from mlx_report.utils.messages import say, warn
from mlx_report.utils.ranks import get_rank


def set_seeds(seed: int, rank: int = 0) -> None:
    """Seed `random`, NumPy, MLX and, if it is loaded, torch.

    Each (seed, rank) pair gets streams of its own. Leave `rank` at 0 wherever ranks must agree:
    when they initialise a model, and under mlx-lm's trainer, which shards one shared shuffle.
    """
    import mlx.core as mx

    # Hashed, because with `seed + rank` one run's rank 1 would repeat the next run's rank 0.
    digest = hashlib.sha256(f"{operator.index(seed)}/{operator.index(rank)}".encode()).digest()
    random.seed(digest)
    np.random.seed(np.frombuffer(digest[:16], "<u4"))
    mx.random.seed(int.from_bytes(digest[16:24], "little"))
    if (torch := sys.modules.get("torch")) is not None:
        torch.manual_seed(int.from_bytes(digest[24:], "little"))


def check_and_fix_inf_nan(
    array: Any, loss_name: str = "default", hard_max: float | None = 100
) -> Any:
    """Zero an MLX array's non-finite entries, and clamp it to ±`hard_max`. None passes through.

    It warns where the values can be read, which waits for them, and is silent under `mx.compile`.
    Report the original, not the result: a zero would hide the fault. The gradient of what made
    a non-finite entry can still be NaN.
    """
    if array is None:
        return None
    if hard_max is not None and not hard_max >= 0:
        raise ValueError(f"hard_max must be None, or 0 or more; not {hard_max}")
    import mlx.core as mx

    array = array if isinstance(array, mx.array) else mx.array(array)
    finite = mx.isfinite(array)
    try:
        if not finite.all().item():
            warn(f"{loss_name} has NaN or infinite values, which were set to 0")
    except ValueError:  # It is being traced.
        pass
    fixed = mx.where(finite, array, mx.zeros_like(array))
    return fixed if hard_max is None else mx.clip(fixed, -hard_max, hard_max)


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
    everything = list(parameters(model))
    groups = {
        "total": everything,
        "trainable": [each for each in everything if each.trainable],
        "frozen": [each for each in everything if not each.trainable],
    }
    sizes = {name: sum(each.weights for each in group) for name, group in groups.items()}
    sizes |= {f"{name}_bytes": sum(each.nbytes for each in group) for name, group in groups.items()}
    if get_rank() != 0:
        return sizes
    parts = (f"{pretty_int(sizes[n])} {n} ({pretty_bytes(sizes[f'{n}_bytes'])})" for n in groups)
    line = f"{printable(prefix)}Parameters: {', '.join(parts)}"
    say(line)
    if log_file is not None:
        write_bytes(Path(log_file), f"{model}\n\n{line}\n".encode())
        for name in ("trainable", "frozen"):
            rows = "".join(f"{p.name}\t{p.shape}\t{p.weights}\n" for p in groups[name])
            write_bytes(Path(log_file).with_name(f"{name}.txt"), rows.encode())
    return sizes


def parameters(model: Any) -> Iterator[Parameter]:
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
