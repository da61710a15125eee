"""The `adapter_config.json` of a LoRA adapter in PEFT's format."""

import math
from typing import Any

import msgspec

PEFT_WEIGHTS_FILE = "adapter_model.safetensors"

# Each of these changes what an adapter computes, and mlx-lm's LoRA layers have no equivalent.
_UNSUPPORTED_SETTINGS = (
    "alora_invocation_tokens",
    "alpha_pattern",
    "arrow_config",
    "fan_in_fan_out",
    "layer_replication",
    "modules_to_save",
    "rank_pattern",
    "target_parameters",
    "use_qalora",
)
# Others, such as PiSSA, also change the base model's weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


class PeftConfig(msgspec.Struct, kw_only=True):
    """The settings of PEFT's `LoraConfig` that an mlx-lm adapter has too, with PEFT's defaults."""

    peft_type: str = "LORA"
    task_type: str | None = "CAUSAL_LM"
    base_model_name_or_path: str | None = None
    r: int = 8
    lora_alpha: float = 8
    lora_dropout: float = 0.0
    target_modules: list[str] | str | None = None
    use_dora: bool = False
    use_rslora: bool = False


def to_training_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Convert the values of a PEFT config to mlx-lm's settings.

    Raises:
        ValueError: It has a value of the wrong type, or one that mlx-lm cannot apply.
    """
    config = msgspec.convert(values, PeftConfig)
    unsupported = [name for name in _UNSUPPORTED_SETTINGS if values.get(name)]
    if config.peft_type != "LORA":
        unsupported.append("peft_type")
    if config.task_type not in (None, "CAUSAL_LM"):
        unsupported.append("task_type")
    if values.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        unsupported.append("init_lora_weights")
    if config.r < 1:
        unsupported.append("r")
    if unsupported:
        name = unsupported[0]
        raise ValueError(f"{name}={values[name]} is not supported")
    scale = config.lora_alpha / (math.sqrt(config.r) if config.use_rslora else config.r)
    return {
        "model": config.base_model_name_or_path,
        "fine_tune_type": "dora" if config.use_dora else "lora",
        "lora_parameters": {"rank": config.r, "scale": scale, "dropout": config.lora_dropout},
    }
