"""Storing nested state in one safetensors file.

The arrays become tensors, and the rest becomes JSON in the metadata. Unlike a pickle, such a file
runs no code when it is loaded.
"""

import io
import json
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any, BinaryIO

import numpy as np

from mlx_report.utils.arrays import is_mlx
from mlx_report.utils.weights import Arrays

_MAPPING_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (dict, Counter, OrderedDict)}
_DEFAULT_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, set, dict)}


def write_tree(file: BinaryIO, tree: Any) -> None:
    """Write nested containers of arrays and plain values as a safetensors file.

    Raises:
        TypeError: The tree holds a value that cannot be saved.
    """
    import mlx.core as mx

    arrays: Arrays = {}
    skeleton = json.dumps(_pack(tree, arrays))
    mx.save_safetensors(file, arrays, {"tree": skeleton})


def check_serializable(tree: Any) -> None:
    """Raise `TypeError` if the tree holds a value that `write_tree` cannot save."""
    _pack(tree, {})


def read_tree(source: str | BinaryIO) -> Any:
    """Read a tree that `write_tree` wrote.

    For a plain safetensors file, return its arrays, nested by their dotted names.
    """
    import mlx.core as mx
    from mlx.utils import tree_unflatten

    arrays, metadata = mx.load(source, format="safetensors", return_metadata=True)
    mx.eval(arrays)  # Loading is lazy, and the file may be dropped.
    if "tree" not in metadata:
        return tree_unflatten(list(arrays.items()))
    return _unpack(json.loads(metadata["tree"]), arrays)


def _pack(value: Any, arrays: Arrays) -> Any:
    """Convert a value to JSON data, and move its arrays into `arrays`.

    Plain values and lists stand for themselves. Anything else becomes `{kind: contents}`.
    """
    import mlx.core as mx

    if is_mlx(value) and value.dtype != mx.float64:
        return {"mlx": _add_array(value, arrays)}
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        buffer = io.BytesIO()
        np.save(buffer, value)  # Stored as bytes, since safetensors lacks most of NumPy's types.
        data = mx.array(np.frombuffer(buffer.getvalue(), np.uint8))
        kind = "numpy" if isinstance(value, np.ndarray) else "scalar"
        return {kind: _add_array(data, arrays)}
    if isinstance(value, np.random.Generator):
        return {"generator": _pack(value.bit_generator.state, arrays)}
    if value is None or isinstance(value, str | int | float):
        return value
    return _pack_container(value, arrays)


def _pack_container(value: Any, arrays: Arrays) -> Any:
    """Convert a built-in container to JSON data, or raise `TypeError` for any other value."""
    # Exact types only: a subclass would come back as its base, and fail after the resume.
    kind = type(value)
    if kind is defaultdict and value.default_factory in _DEFAULT_FACTORIES.values():
        return {"defaultdict": _pack(dict(value), arrays), "of": value.default_factory.__name__}
    if kind in _MAPPING_TYPES.values():
        pairs = [[_pack(key, arrays), _pack(item, arrays)] for key, item in value.items()]
        return {"pairs": pairs, "type": kind.__name__}
    if kind not in (list, tuple, set, deque):
        raise TypeError(f"cannot save a value of type {kind.__name__} in a checkpoint")
    items = [_pack(item, arrays) for item in value]
    if kind is list:
        return items
    if kind is deque:
        return {"deque": items, "maxlen": value.maxlen}
    return {kind.__name__: items}


def _add_array(array: Any, arrays: Arrays) -> str:
    """Add an array under a new name, and return that name."""
    name = str(len(arrays))
    arrays[name] = array
    return name


def _unpack(packed: Any, arrays: Arrays) -> Any:
    """Rebuild the value that `_pack` converted."""
    match packed:
        case list():
            return [_unpack(item, arrays) for item in packed]
        case {"mlx": name}:
            return arrays[name]
        case {"numpy": name} | {"scalar": name}:
            array = np.load(io.BytesIO(np.asarray(arrays[name]).tobytes()), allow_pickle=False)
            return array if "numpy" in packed else array[()]
        case {"generator": contents}:
            return _restore_generator(_unpack(contents, arrays))
        case {"pairs": pairs, "type": name}:
            return _MAPPING_TYPES[name](dict(_unpack(pairs, arrays)))
        case {"defaultdict": contents, "of": name}:
            return defaultdict(_DEFAULT_FACTORIES[name], _unpack(contents, arrays))
        case {"deque": items, "maxlen": length}:
            return deque(_unpack(items, arrays), length)
        case {"tuple": items}:
            return tuple(_unpack(items, arrays))
        case {"set": items}:
            return set(_unpack(items, arrays))
    return packed


def _restore_generator(state: dict[str, Any]) -> "np.random.Generator":
    classes = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
    bit_generator = classes[state["bit_generator"]]()
    bit_generator.state = state
    return np.random.Generator(bit_generator)
