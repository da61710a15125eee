"""Nested state as one safetensors file: the arrays as tensors, and the rest as metadata.

Unlike a pickle, such a file runs no code when it is loaded.
"""

import io
import json
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any, BinaryIO

import numpy as np

from mlx_report.utils.arrays import is_mlx
from mlx_report.utils.weights import Arrays

_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, Counter, OrderedDict)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, set, dict)}


def write_tree(file: BinaryIO, tree: Any) -> None:
    """Raises TypeError for a value that `check_tree` would refuse."""
    import mlx.core as mx

    arrays: Arrays = {}
    skeleton = json.dumps(_pack(tree, arrays))
    mx.save_safetensors(file, arrays, {"tree": skeleton})


def check_tree(tree: Any) -> None:
    """Raises TypeError if the tree holds what cannot be saved."""
    _pack(tree, {})


def read_tree(source: str | BinaryIO) -> Any:
    """The inverse of `write_tree`. A file with no skeleton gives the tree of its dotted names."""
    import mlx.core as mx
    from mlx.utils import tree_unflatten

    arrays, metadata = mx.load(source, format="safetensors", return_metadata=True)
    mx.eval(arrays)  # Loading is lazy, and the file may be dropped.
    if "tree" not in metadata:
        return tree_unflatten(list(arrays.items()))
    return _unpack(json.loads(metadata["tree"]), arrays)


def _pack(value: Any, arrays: Arrays) -> Any:
    """Plain values and lists stand for themselves, and anything else is `{kind: contents}`."""
    import mlx.core as mx

    def tensor(array: Any) -> str:
        arrays[name := str(len(arrays))] = array
        return name

    if is_mlx(value) and value.dtype != mx.float64:
        return {"mlx": tensor(value)}
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        np.save(npy := io.BytesIO(), value)  # Safetensors lacks most of NumPy's types.
        kind = "numpy" if isinstance(value, np.ndarray) else "scalar"
        return {kind: tensor(mx.array(np.frombuffer(npy.getvalue(), np.uint8)))}
    if isinstance(value, np.random.Generator):
        return {"generator": _pack(value.bit_generator.state, arrays)}
    # Exact types only: a subclass would come back as its base, and fail after the resume.
    if (
        type(value) is defaultdict
        and (factory := value.default_factory)
        and factory in _FACTORIES.values()
    ):
        return {"defaultdict": _pack(dict(value), arrays), "of": factory.__name__}
    if type(value) in _MAPPINGS.values():
        pairs = [[_pack(k, arrays), _pack(v, arrays)] for k, v in value.items()]
        return {"pairs": pairs, "type": type(value).__name__}
    if type(value) in (list, tuple, set, deque):
        items = [_pack(item, arrays) for item in value]
        if type(value) is deque:
            return {"deque": items, "maxlen": value.maxlen}
        return items if type(value) is list else {type(value).__name__: items}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"a checkpoint cannot hold this {type(value).__name__}")


def _unpack(packed: Any, arrays: Arrays) -> Any:
    match packed:
        case list():
            return [_unpack(item, arrays) for item in packed]
        case {"mlx": name}:
            return arrays[name]
        case {"numpy": name} | {"scalar": name}:
            array = np.load(io.BytesIO(np.asarray(arrays[name]).tobytes()), allow_pickle=False)
            return array if "numpy" in packed else array[()]
        case {"generator": contents}:
            state = _unpack(contents, arrays)
            kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
            bits = kinds[state["bit_generator"]]()
            bits.state = state
            return np.random.Generator(bits)
        case {"pairs": pairs, "type": name}:
            return _MAPPINGS[name](dict(_unpack(pairs, arrays)))
        case {"defaultdict": contents, "of": name}:
            return defaultdict(_FACTORIES[name], _unpack(contents, arrays))
        case {"deque": items, "maxlen": length}:
            return deque(_unpack(items, arrays), length)
        case {"tuple": items} | {"set": items}:
            return (tuple if "tuple" in packed else set)(_unpack(items, arrays))
    return packed
