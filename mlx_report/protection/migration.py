"""Checkpoints of version 0.1, whose one `state.json` held the state of every part."""

import json
import math
from typing import Any

import numpy as np


def is_manifest_of_version_0_1(manifest: bytes) -> bool:
    return "mlx_key" in json.loads(manifest)


def from_version_0_1(
    optimizer: dict[str, Any], manifest: bytes, adapter_config: bytes
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The optimizer's state and the other parts'. Only `mlx_report.lora` made checkpoints then."""
    state, config = json.loads(manifest), json.loads(adapter_config)
    rates = None if config.get("lr_schedule") else [float(np.float32(config["learning_rate"]))]
    lowest, now = float(state["lowest"]), tuple(state["data"]["now"])
    parts = {
        "random": {"mlx": state["mlx_key"], "numpy": now},
        "patience": {"best": float(state["patience"]), "waited": state["waited"]},
        "protector": {"counted_step": state["counted"], "base": {}},
        "loop": {
            "batches": {
                "drawn": state["step"],
                "shuffle": tuple(state["data"]["shuffle"]),
                "now": now,
            },
            "window": state["window"]
            | {k: float(state["window"][k]) for k in ("loss", "grad_norm")},
            "trained_tokens": state["trained_tokens"],
            "lowest": lowest if math.isfinite(lowest) else None,
            "validation": {key: config.get(key) for key in ("val_batches", "fixed_validation")}
            | {"stock_validation": True, "is_of_version_0_1": True},
        },
    }
    return {"state": optimizer, "given_rates": rates}, parts
