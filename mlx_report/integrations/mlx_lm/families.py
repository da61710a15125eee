"""The original names and layouts of each model family's weights, which other runtimes expect.

mlx-lm renames and reshapes weights as it loads them, in each family's `sanitize`. This undoes that.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_report.utils.messages import UsageError

Arrays = dict[str, mx.array]
Config = dict[str, Any]

_MLX_TEXT_MODEL = "language_model.model."
_ORIGINAL_TEXT_MODEL = "model.language_model."
_QWEN3_5_SHIFTED_NORMS = re.compile(r"(layernorm|model\.norm|[qk]_norm)\.weight$")


@dataclass(frozen=True)
class Family:
    """How to give one family's weights to Transformers and to llama.cpp's converter.

    Attributes:
        steps: The functions that undo `sanitize`, in order.
        text_module: Where `AutoModelForCausalLM` has the layers, which a PEFT adapter must name.
        has_draft_layers: mlx-lm drops its layers for multi-token prediction.
    """

    steps: tuple[Callable[[Arrays, Config], Arrays], ...] = ()
    text_module: str = "model."
    has_draft_layers: bool = False

    def restore(self, weights: Arrays, config: Config) -> Arrays:
        """Return unquantized weights under their original names and layouts. This is lazy."""
        for step in self.steps:
            weights = step(weights, config)
        return weights

    def get_module_name(self, name: str) -> str:
        """Return the name that Transformers has for one of mlx-lm's linear layers."""
        return _rename_text_model(name, self.text_module)


def _rename_text_model(name: str, prefix: str) -> str:
    if name.startswith(_MLX_TEXT_MODEL):
        return prefix + name.removeprefix(_MLX_TEXT_MODEL)
    return name.removeprefix("language_model.")


def _unwrap_text_model(weights: Arrays, config: Config) -> Arrays:
    prefix = _ORIGINAL_TEXT_MODEL if "text_config" in config else "model."
    return {_rename_text_model(name, prefix): array for name, array in weights.items()}


def _split_experts(weights: Arrays, config: Config) -> Arrays:
    """Give each expert its own matrices."""
    restored = {}
    for name, array in weights.items():
        if ".switch_mlp." in name:
            for index in range(len(array)):
                restored[name.replace(".switch_mlp.", f".experts.{index}.")] = array[index]
        else:
            restored[name] = array
    return restored


def _join_expert_projections(weights: Arrays, config: Config) -> Arrays:
    """Put the experts' gate and up projections into one array."""
    restored = {}
    for name, array in weights.items():
        match = re.fullmatch(r"(.*?)(?:\.experts)?\.switch_(?:mlp|glu)\.(\w+)\.weight", name)
        if match is None:
            restored[name] = array
        elif match[2] == "down_proj":
            restored[f"{match[1]}.experts.down_proj"] = array
        elif match[2] == "gate_proj":
            up = weights[name.replace("gate_proj", "up_proj")]
            restored[f"{match[1]}.experts.gate_up_proj"] = mx.concatenate([array, up], axis=-2)
    return restored


def _transpose_convolutions(weights: Arrays, config: Config) -> Arrays:
    """Put the kernel's axis last, as torch has it."""
    return {
        name: array.swapaxes(1, 2) if name.endswith((".conv.weight", ".conv1d.weight")) else array
        for name, array in weights.items()
    }


def _center_norms(weights: Arrays, config: Config) -> Arrays:
    """Store Qwen3.5's norms as their difference from 1."""
    return {
        name: array - 1 if _QWEN3_5_SHIFTED_NORMS.search(name) else array
        for name, array in weights.items()
    }


_UNCHANGED = Family()  # Its `sanitize` only drops arrays that are unused.
_WITH_VISION = Family(text_module=_ORIGINAL_TEXT_MODEL)
_SEPARATE_EXPERTS = Family((_split_experts,))
_QWEN3_5_STEPS = (_center_norms, _transpose_convolutions, _unwrap_text_model)

# By the name of mlx-lm's module, which serves Mistral as `llama`. The tests restore each of these.
FAMILIES = {
    "gemma3": _WITH_VISION,
    "gemma3_text": _UNCHANGED,
    "gemma4": Family((_join_expert_projections, _unwrap_text_model), _ORIGINAL_TEXT_MODEL),
    "glm": _UNCHANGED,
    "granite": _UNCHANGED,
    "lfm2": Family((_transpose_convolutions,)),
    "llama": _UNCHANGED,
    "ministral3": _UNCHANGED,
    "mistral3": _WITH_VISION,
    "olmo2": _UNCHANGED,
    "qwen2": _UNCHANGED,
    "qwen3": _UNCHANGED,
    "qwen3_5": Family(_QWEN3_5_STEPS, has_draft_layers=True),
    "qwen3_5_moe": Family((_join_expert_projections, *_QWEN3_5_STEPS), has_draft_layers=True),
    "qwen3_moe": _SEPARATE_EXPERTS,
    "seed_oss": _UNCHANGED,
    "smollm3": _UNCHANGED,
}


def find_family(network: Any, config: Config) -> Family:
    """Return a model's family.

    Raises:
        UsageError: mlx-lm may have changed its weights in a way that is not known here.
    """
    if not hasattr(network, "sanitize"):
        return _UNCHANGED
    family = FAMILIES.get(type(network).__module__.removeprefix("mlx_lm.models."))
    if family is None:
        raise UsageError(
            f"mlx-lm rearranges the weights of {config.get('model_type')} models, and they cannot "
            "yet be converted to or from the layout of other runtimes. `ship --fuse` writes a "
            "model for MLX"
        )
    return family


def has_two_rope_factors(config: Config) -> bool:
    """Return whether other runtimes would encode short texts' positions differently from mlx-lm.

    With LongRoPE, as in Phi-3.5, they choose the factors by length. mlx-lm always takes the long.
    """
    return config != keep_long_rope_factors(config)


def keep_long_rope_factors(config: Config) -> Config:
    """Return a config that makes other runtimes use the RoPE factors that training used."""
    changed = {}
    for section in ("rope_scaling", "rope_parameters"):
        rope = config.get(section) or {}
        if "long_factor" in rope:
            changed[section] = rope | {"short_factor": rope["long_factor"]}
    return config | changed
