"""mlx-lm's fusing, with a choice of bits for the layers that were adapted."""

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
from mlx_report.integrations.mlx_lm.model_files import finish_folder
from mlx_report.integrations.mlx_lm.models import ModelBundle, utils
from mlx_report.integrations.mlx_lm.prompt_cache import caches
from mlx_report.loop.model_summary import iter_parameters
from mlx_report.runs.layout import MODEL_CONFIG_FILE
from mlx_report.utils.files import write_json

UNQUANTIZED = 16  # in place of a number of bits


def get_base_bits(model: ModelBundle) -> int:
    return int((model.config.get("quantization") or {}).get("bits", UNQUANTIZED))


def count_bytes(model: ModelBundle) -> int:
    """In bytes. Lazy weights stay unread."""
    return sum(array.nbytes for _, array in tree_flatten(model.network.parameters()))


def estimate_bytes(model: ModelBundle, bits: int) -> int:
    """About that of the model with all its layers at these bits."""
    weights = sum(each.weights for each in iter_parameters(model.network))
    return weights * _precision_of(model).size if bits == UNQUANTIZED else weights * bits // 8


def fuse(model: ModelBundle, bits: int) -> None:
    """Merge the adapter into a model that was loaded lazily. Nothing is computed yet.

    In a quantized base, the adapted layers get the bits, but one that the base keeps finer, such as
    a router, loses none. Any other base is quantized as a whole.
    """
    own_bits, fused, precision = get_base_bits(model), [], _precision_of(model)
    for name, layer in model.network.named_modules():
        if hasattr(layer, "fuse"):
            inner = layer.get("linear", layer.get("embedding"))
            is_finer = getattr(inner, "bits", 0) > own_bits and inner.bits >= bits
            if bits == own_bits or is_finer or not hasattr(inner, "bits"):
                fused.append((name, layer.fuse()))
            else:
                fused.append((name, _with_bits(layer.fuse(dequantize=True), inner, bits)))
                model.config["quantization"][name] = _quantization_of(fused[-1][1])
    for _, layer in fused:
        layer.set_dtype(precision)  # A DoRA's magnitudes would make it float32.
    if fused:
        model.network.update_modules(tree_unflatten(fused))
    if own_bits == UNQUANTIZED != bits:
        with contextlib.redirect_stdout(sys.stderr):
            model.network, model.config = utils.quantize_model(
                model.network, model.config, 64, bits
            )


def dequantize(model: ModelBundle) -> None:
    """Transformers refuses a folder with any layer that MLX has quantized."""
    model.network = utils.dequantize_model(model.network)
    for section in ("quantization", "quantization_config"):
        model.config.pop(section, None)


def describe_non_dense_architecture(model: ModelBundle) -> str | None:
    if any("Switch" in type(layer).__name__ for layer in model.network.modules()):
        return "a mixture of experts"
    kinds = {type(layer) for layer in caches.make_prompt_cache(model.network)}
    return None if kinds <= {caches.KVCache, caches.RotatingKVCache} else "a hybrid"


def add_legacy_tokenizer_files(base: str, folder: Path, *, trusted: bool) -> None:
    """Add to a fused folder what Transformers no longer saves, and llama.cpp's converter reads."""
    origin, settings = utils._download(base), folder / "tokenizer_config.json"
    for name in ("tokenizer.model", "added_tokens.json"):
        if (origin / name).exists():
            shutil.copyfile(origin / name, folder / name)
    tokenizer = load_tokenizer(base, trust_remote_code=trusted)
    adds_a_start = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    write_json(settings, json.loads(settings.read_bytes()) | {"add_bos_token": adds_a_start})


def has_vision(folder: Path) -> bool:
    config = folder / MODEL_CONFIG_FILE
    return config.exists() and "vision_config" in json.loads(config.read_bytes())


def _precision_of(model: ModelBundle) -> mx.Dtype:
    """That of most of the base's own numbers."""
    sizes = Counter[mx.Dtype]()
    for name, array in tree_flatten(model.network.parameters()):
        is_the_adapters = name.rpartition(".")[2] in ("lora_a", "lora_b", "m")
        if mx.issubdtype(array.dtype, mx.floating) and not is_the_adapters:
            sizes[array.dtype] += array.size
    return sizes.most_common(1)[0][0]


def _with_bits(layer: Any, before: Any, bits: int) -> Any:
    # Only the affine mode has a choice of bits, and its smallest group is 32.
    group_size = max(before.group_size, 32)
    if bits == UNQUANTIZED or layer.weight.shape[-1] % group_size:
        return layer
    return layer.to_quantized(group_size=group_size, bits=bits)


def _quantization_of(layer: Any) -> dict[str, Any] | bool:
    if not hasattr(layer, "bits"):
        return False
    return {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}


def save(model: ModelBundle, folder: Path, *, with_code: bool) -> None:
    """Write what `mlx_lm.load` needs. The model's weights are used up."""
    for _, array in tree_flatten(model.network.parameters()):
        mx.eval(array)  # One at a time, so that only one layer is ever unquantized.
    mx.clear_cache()
    # Only an mlx-lm that keeps a vision tower has this keyword.
    vision = (
        {"keep_vision_config": True}
        if "vision_tower" in getattr(model.network, "model", {})
        else {}
    )
    utils.save_model(folder, model.network, donate_model=True)
    utils.save_config(model.config, folder / MODEL_CONFIG_FILE, **vision)
    model.tokenizer.save_pretrained(folder)
    finish_folder(model, utils._download(model.source), folder, with_code=with_code)
