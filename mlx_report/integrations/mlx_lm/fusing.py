"""Fuse an adapter into its base model with mlx-lm, at a chosen number of bits, and save it."""

import contextlib
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from mlx_report.integrations.mlx_lm.model_files import sanitize_exported_files
from mlx_report.integrations.mlx_lm.models import ModelBundle, utils
from mlx_report.loop.model_summary import iter_parameters
from mlx_report.runs.layout import MODEL_CONFIG_FILE

UNQUANTIZED = 16  # the number of bits that stands for no quantization


def get_base_bits(model: ModelBundle) -> int:
    """Return the bits that the base model is quantized to, or `UNQUANTIZED`."""
    return int((model.config.get("quantization") or {}).get("bits", UNQUANTIZED))


def count_bytes(model: ModelBundle) -> int:
    """Return the size of the model's weights in bytes, without reading lazy weights."""
    return sum(array.nbytes for _, array in tree_flatten(model.network.parameters()))


def estimate_bytes(model: ModelBundle, bits: int) -> int:
    """Estimate the model's size in bytes if all its layers had this many bits."""
    weight_count = sum(parameter.weights for parameter in iter_parameters(model.network))
    if bits == UNQUANTIZED:
        bytes_per_weight: int = _find_main_dtype(model).size
        return weight_count * bytes_per_weight
    return weight_count * bits // 8


def fuse(model: ModelBundle, bits: int) -> None:
    """Merge the adapter into a lazily loaded model, in place. Nothing is computed yet.

    In a quantized base, the adapted layers get `bits`, but a layer that the base keeps at a higher
    precision, such as a router, loses none. An unquantized base is quantized as a whole.
    """
    base_bits = get_base_bits(model)
    dtype = _find_main_dtype(model)
    fused_layers = []
    for name, layer in model.network.named_modules():
        if not hasattr(layer, "fuse"):
            continue
        base_layer = layer.get("linear", layer.get("embedding"))
        has_higher_precision = (
            getattr(base_layer, "bits", 0) > base_bits and base_layer.bits >= bits
        )
        if bits == base_bits or has_higher_precision or not hasattr(base_layer, "bits"):
            fused = layer.fuse()
        else:
            fused = _requantize(layer.fuse(dequantize=True), base_layer, bits)
            model.config["quantization"][name] = _get_quantization_config(fused)
        fused_layers.append((name, fused))
    for _, layer in fused_layers:
        layer.set_dtype(dtype)  # DoRA's magnitudes would make it float32.
    if fused_layers:
        model.network.update_modules(tree_unflatten(fused_layers))
    if base_bits == UNQUANTIZED and bits != UNQUANTIZED:
        group_size = 64
        with contextlib.redirect_stdout(sys.stderr):
            model.network, model.config = utils.quantize_model(
                model.network, model.config, group_size, bits
            )


def has_vision(folder: Path) -> bool:
    """Return whether the config in a model's folder has a vision section."""
    config = folder / MODEL_CONFIG_FILE
    return config.exists() and "vision_config" in json.loads(config.read_bytes())


def _find_main_dtype(model: ModelBundle) -> mx.Dtype:
    """Return the floating-point type that most of the base model's weights have."""
    sizes = Counter[mx.Dtype]()
    for name, array in tree_flatten(model.network.parameters()):
        is_adapter_weight = name.rpartition(".")[2] in ("lora_a", "lora_b", "m")
        if mx.issubdtype(array.dtype, mx.floating) and not is_adapter_weight:
            sizes[array.dtype] += array.size
    return sizes.most_common(1)[0][0]


def _requantize(layer: Any, base_layer: Any, bits: int) -> Any:
    """Quantize a fused layer to `bits`, unless the group size does not divide its width."""
    # Only the affine mode has a choice of bits, and its smallest group is 32.
    group_size = max(base_layer.group_size, 32)
    if bits == UNQUANTIZED or layer.weight.shape[-1] % group_size:
        return layer
    return layer.to_quantized(group_size=group_size, bits=bits)


def _get_quantization_config(layer: Any) -> dict[str, Any] | bool:
    """Return a layer's entry for the config's `quantization`, which is False if it has none."""
    if not hasattr(layer, "bits"):
        return False
    return {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}


def save(model: ModelBundle, folder: Path, *, with_code: bool) -> None:
    """Write the files that `mlx_lm.load` needs. This frees the model's weights as it goes."""
    for _, array in tree_flatten(model.network.parameters()):
        mx.eval(array)  # One at a time, so that only one layer is ever unquantized.
    mx.clear_cache()
    utils.save_model(folder, model.network, donate_model=True)
    save_settings(model, folder, with_code=with_code)


def save_settings(model: ModelBundle, folder: Path, *, with_code: bool) -> None:
    """Write a model's config and tokenizer, without any private text."""
    # Only an mlx-lm that keeps a vision tower has this keyword.
    options = {}
    if "vision_tower" in getattr(model.network, "model", {}):
        options["keep_vision_config"] = True
    utils.save_config(model.config, folder / MODEL_CONFIG_FILE, **options)
    model.tokenizer.save_pretrained(folder)
    sanitize_exported_files(model, utils._download(model.source), folder, with_code=with_code)
