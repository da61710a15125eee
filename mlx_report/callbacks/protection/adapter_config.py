"""Deriving from a model the `adapter_config.json` that mlx-lm needs to load its weights."""

import re
from collections.abc import Iterable
from typing import Any

from mlx_report.utils.messages import warn
from mlx_report.utils.weights import TrainedWeights

_ADAPTER_ARRAYS = ("lora_a", "lora_b", "m")
_LAYER_PREFIX = re.compile(r"^.*?\.\d+\.")


def derive_adapter_config(weights: TrainedWeights) -> dict[str, Any]:
    """Return the settings that `mlx_lm.load` needs to rebuild a model's adapters.

    They are empty for a model that is not mlx-lm's, and, with a warning, for adapters that mlx-lm
    cannot rebuild.
    """
    model = weights.model
    if not _is_mlx_lm_model(model):
        return {}
    adapters = _find_adapters(model)
    if not adapters:
        return {"fine_tune_type": "full"}
    problem = _explain_if_unloadable(adapters, weights.get_arrays())
    if problem:
        warn(
            f"mlx_lm.load cannot load the saved weights, because {problem}. To load them, build "
            "the model as in training and call model.load_weights(path, strict=False)"
        )
        return {}
    # mlx-lm also takes full paths, which describe any choice of layers exactly.
    return _describe_adapters(model, adapters, keys=sorted(adapters))


def derive_lora_settings(model: Any) -> dict[str, Any]:
    """Return a model's LoRA settings for a run's config. They are empty unless they are uniform."""
    adapters = _find_adapters(model) if _is_mlx_lm_model(model) else {}
    if not adapters or _explain_if_unloadable(adapters, weight_names=()):
        return {}
    keys = {_LAYER_PREFIX.sub("", name) for name in adapters}
    return _describe_adapters(model, adapters, keys=sorted(keys))


def _find_adapters(model: Any) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules()
        if "lora_a" in module and hasattr(module, "scale")
    }


def _describe_adapters(model: Any, adapters: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    adapter = next(iter(adapters.values()))
    return {
        "fine_tune_type": "dora" if _is_dora(adapter) else "lora",
        "num_layers": sum(map(_has_adapter, model.layers)),
        "lora_parameters": {
            "rank": _get_lora_rank(adapter),
            "scale": float(adapter.scale),
            "dropout": round(1 - adapter.dropout._p_1, 12),
            "keys": keys,
        },
    }


def _is_mlx_lm_model(model: Any) -> bool:
    return any(base.__module__.startswith("mlx_lm.models.") for base in type(model).__mro__)


def _explain_if_unloadable(adapters: dict[str, Any], weight_names: Iterable[str]) -> str | None:
    """Return the reason why mlx-lm cannot rebuild these adapters, or None if it can."""
    if not all(type(module).__module__.startswith("mlx_lm.") for module in adapters.values()):
        return "the adapters are not mlx-lm's LoRA or DoRA layers"
    kinds = {
        (_is_dora(module), _get_lora_rank(module), float(module.scale))
        for module in adapters.values()
    }
    if len(kinds) > 1:
        return "the adapters differ in type, rank or scale"
    for name in weight_names:
        if name.rpartition(".")[2] not in _ADAPTER_ARRAYS:
            return f"they include {name}, which is not part of an adapter"
    return None


def _has_adapter(layer: Any) -> bool:
    return layer is not None and any("lora_a" in module for module in layer.modules())


def _is_dora(adapter: Any) -> bool:
    return "m" in adapter


def _get_lora_rank(adapter: Any) -> int:
    # A mixture of experts has (experts, rank, inputs), and other layers have (inputs, rank).
    return int(adapter.lora_a.shape[1])
