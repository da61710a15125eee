"""Convert LoRA and DoRA layers between mlx-lm and PEFT's format, without torch."""

from collections import defaultdict
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_unflatten

from mlx_report.integrations.mlx_lm.families import (
    Arrays,
    Config,
    find_family,
    has_two_rope_factors,
)
from mlx_report.integrations.patching import import_trainer
from mlx_report.runs.peft_config import PeftConfig
from mlx_report.utils.messages import UsageError
from mlx_report.utils.training_config import TrainingConfig

tuner = import_trainer("mlx_lm.tuner.utils", "mlx-lm")

_PREFIX = "base_model.model."
# PEFT stores each matrix transposed.
_SUFFIXES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
_ROUTERS = (".mlp.gate", ".router.proj")  # Transformers does not make all of these linear layers.


def convert_to_peft(network: Any, config: Config) -> tuple[Arrays, PeftConfig]:
    """Return the adapter of a network as PEFT's arrays and config.

    Raises:
        UsageError: PEFT would not compute what mlx-lm does.
    """
    family = find_family(network, config)
    layers = {name: layer for name, layer in network.named_modules() if "lora_a" in layer}
    _check_convertible(layers, config)
    arrays = {
        f"{_PREFIX}{family.get_module_name(name)}.{suffix}": layer[key].T
        for name, layer in layers.items()
        for key, suffix in _SUFFIXES.items()
        if key in layer
    }
    layer = next(iter(layers.values()))
    rank = layer.lora_a.shape[1]
    return arrays, PeftConfig(
        r=rank,
        lora_alpha=layer.scale * rank,
        target_modules=sorted(map(family.get_module_name, layers)),
        use_dora="m" in layer,
    )


def _check_convertible(layers: dict[str, Any], config: Config) -> None:
    alternative = "--dequantize writes a whole model for Transformers"
    if not layers:
        raise UsageError(f"--peft needs LoRA or DoRA, and this is a full fine-tune. {alternative}")
    if "quantization" in config:
        raise UsageError(
            "PEFT cannot load a base model that is quantized for MLX. Pass its unquantized "
            "original with --model ORIGINAL, and the adapter is verified on that"
        )
    if has_two_rope_factors(config):
        raise UsageError(
            f"--peft does not support this {config.get('model_type')} model: mlx-lm trained it "
            f"with its long RoPE factors, and other runtimes would use the short. {alternative}"
        )
    for name, layer in sorted(layers.items()):
        if not isinstance(layer, tuner.LoRALinear | tuner.DoRALinear) or name.endswith(_ROUTERS):
            raise UsageError(
                f"--peft cannot convert the adapter of {name}: it supports no experts, routers or "
                f"embeddings. {alternative}. Or train with only attention layers in "
                "lora_parameters.keys, such as self_attn.q_proj"
            )


def add_peft_adapter(
    network: Any, config: Config, arrays: Arrays, training_config: TrainingConfig
) -> None:
    """Wrap a network's linear layers in the LoRA or DoRA layers of a PEFT adapter.

    Raises:
        ValueError: An array does not belong to such a layer of this network.
    """
    find_family(network, config)
    linear_layers = {
        _to_short_name(name): (name, layer)
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear | nn.QuantizedLinear)
    }
    layer_class = tuner.DoRALinear if training_config.fine_tune_type == "dora" else tuner.LoRALinear
    settings = training_config.lora_parameters or {}
    adapters = []
    for module, parameters in _group_by_module(arrays).items():
        if _to_short_name(module) not in linear_layers:
            raise ValueError(f"the base model has no linear layer {module}")
        name, linear = linear_layers[_to_short_name(module)]
        adapter = layer_class.from_base(linear, r=settings["rank"], scale=settings["scale"])
        expected = {key: adapter[key].shape for key in _SUFFIXES if key in adapter}
        if {key: array.shape for key, array in parameters.items()} != expected:
            raise ValueError(f"the arrays of {module} do not fit the base model and the config")
        adapter.update(parameters)
        adapters.append((name, adapter))
    network.update_modules(tree_unflatten(adapters))
    mx.eval([adapter[key] for _, adapter in adapters for key in _SUFFIXES if key in adapter])


def _group_by_module(arrays: Arrays) -> dict[str, Arrays]:
    """Return each module's arrays, with mlx-lm's names and layout."""
    modules: dict[str, Arrays] = defaultdict(dict)
    for name, array in arrays.items():
        key = next((key for key, suffix in _SUFFIXES.items() if name.endswith(f".{suffix}")), None)
        if key is None:
            raise ValueError(f"{name} is not a LoRA weight of a linear layer")
        modules[name.removeprefix(_PREFIX).removesuffix(f".{_SUFFIXES[key]}")][key] = array.T
    if not modules:
        raise ValueError("it has no arrays")
    return modules


def _to_short_name(module: str) -> str:
    """Drop the wrappers from a module's name, which mlx-lm and Transformers nest differently."""
    return ".".join(part for part in module.split(".") if part not in ("model", "language_model"))
