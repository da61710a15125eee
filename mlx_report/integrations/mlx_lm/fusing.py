"""Fuse an adapter into its base model with mlx-lm, at a chosen number of bits, and save it."""

import contextlib
import json
import shutil
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from mlx_report.integrations.mlx_lm.data import load_tokenizer
from mlx_report.integrations.mlx_lm.model_files import sanitize_exported_files
from mlx_report.integrations.mlx_lm.models import ModelBundle, utils
from mlx_report.integrations.mlx_lm.prompt_cache import caches
from mlx_report.loop.model_summary import iter_parameters
from mlx_report.runs.layout import MODEL_CONFIG_FILE
from mlx_report.utils.files import write_json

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


def dequantize(model: ModelBundle) -> None:
    """Dequantize every layer in place, since Transformers cannot load MLX's quantized layers."""
    model.network = utils.dequantize_model(model.network)
    for section in ("quantization", "quantization_config"):
        model.config.pop(section, None)


def describe_non_dense_architecture(model: ModelBundle) -> str | None:
    """Return "a mixture of experts" or "a hybrid", or None for a dense transformer."""
    if any("Switch" in type(layer).__name__ for layer in model.network.modules()):
        return "a mixture of experts"
    cache_types = {type(layer) for layer in caches.make_prompt_cache(model.network)}
    if cache_types <= {caches.KVCache, caches.RotatingKVCache}:
        return None
    return "a hybrid"


def add_legacy_tokenizer_files(base: str, folder: Path, *, trusted: bool) -> None:
    """Add the tokenizer files and `add_bos_token` setting that llama.cpp's converter reads.

    Transformers no longer saves these, so a fused folder lacks them.
    """
    base_folder = utils._download(base)
    for name in ("tokenizer.model", "added_tokens.json"):
        if (base_folder / name).exists():
            shutil.copyfile(base_folder / name, folder / name)
    tokenizer = load_tokenizer(base, trust_remote_code=trusted)
    adds_bos = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    config_path = folder / "tokenizer_config.json"
    write_json(config_path, json.loads(config_path.read_bytes()) | {"add_bos_token": adds_bos})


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
    # Only an mlx-lm that keeps a vision tower has this keyword.
    options = {}
    if "vision_tower" in getattr(model.network, "model", {}):
        options["keep_vision_config"] = True
    utils.save_model(folder, model.network, donate_model=True)
    utils.save_config(model.config, folder / MODEL_CONFIG_FILE, **options)
    model.tokenizer.save_pretrained(folder)
    sanitize_exported_files(model, utils._download(model.source), folder, with_code=with_code)
