"""What earlier versions stored in checkpoints. In 0.1, one `state.json` held every part."""

import hashlib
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


def summed_fingerprint(model: Any) -> str:
    """Version 0.2's, which misses weights that have changed places. Its runs have no other."""
    from mlx.utils import tree_flatten

    sums = sorted(_sums(dict(tree_flatten(model.parameters()))).items())
    return hashlib.sha256(repr(sums).encode()).hexdigest()[:16]


def frozen_checksums(
    saved: dict[str, Any], arrays: dict[str, Any], checksums: dict[str, int]
) -> dict[str, int]:
    """A checkpoint's. Version 0.2 kept sums, so an array with the right sum counts as the same."""
    if "frozen" in saved:
        return dict(saved["frozen"])
    sums = _sums({name: arrays[name] for name in saved["base"] if name in arrays})
    return {
        name: checksums[name] if sums.get(name) == total else -1
        for name, total in saved["base"].items()
    }


def _sums(arrays: dict[str, Any]) -> dict[str, int]:
    import mlx.core as mx

    def total(array: Any) -> Any:
        stream = mx.cpu if array.itemsize == 8 else None  # Metal has no float64.
        bits = mx.view(array, getattr(mx, f"uint{8 * array.itemsize}"), stream=stream)
        return mx.sum(bits, stream=stream)

    sums = {name: total(array) for name, array in arrays.items()}
    mx.eval(sums)
    return {name: each.item() for name, each in sums.items()}
