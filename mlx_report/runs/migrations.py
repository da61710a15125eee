"""All that earlier versions stored in another way, and how it is read today.

Version 0.1 named no launcher, recorded no owner of an adapter folder, and had one `state.json` for
all of a checkpoint. Version 0.2 knew a base by the sums of its arrays.
"""

import contextlib
import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_report.runs.base_model import BaseFingerprint
from mlx_report.runs.layout import ADAPTER_CONFIG_FILE, BEST_DIR, RUNS_DIR, Header, read_header

_MARK_OF_A_COPY = ".copied-by-mlx-report"  # in 0.1's `best`, where it could make no link
_EXACT_HASH_COLUMNS = 6
_RENAMED_FINDINGS = {"truncation": "truncated"}

# Runs


def is_of_version_0_1(header: Header) -> bool:
    return header.launcher is None and _has_our_settings(header.config)


def launcher_of(header: Header) -> str | None:
    return "lora" if is_of_version_0_1(header) else header.launcher


def base_of(header: Header) -> BaseFingerprint:
    return header.base or BaseFingerprint(sums=header.model_fingerprint)


def kind_of_finding(stored: str) -> str:
    return _RENAMED_FINDINGS.get(stored, stored)


def summary_with_its_best(stored: dict[str, Any]) -> dict[str, Any]:
    """That of an `end` line. 0.1 knew the losses only by mlx-lm's names. Raises KeyError."""
    if "best" in stored or "train_loss" not in stored:
        return stored
    point = {"step": stored["best_step"], "value": stored["best_val_loss"]}
    return stored | {"best": {"key": "val_loss", "mode": "min"} | point}


def guess_tracker_store(tracker: str, run: Path) -> str | None:
    """For a receipt that names none. MLflow's default is in the folder where the run began."""
    began_in = read_header(run).environment.get("directory")
    return f"sqlite:///{began_in}/mlflow.db" if tracker == "mlflow" else None


def resamples_validation_batches(config: Mapping[str, Any]) -> bool:
    """Runs from before `--stock-validation` did, unless they had `--fixed-validation`."""
    is_fixed = config.get("fixed_validation") or config.get("early_stop")
    return bool(config.get("stock_validation", True)) and not is_fixed


RETIRED_SETTINGS = ("fixed_validation",)


def has_only_exact_hashes(table: NDArray[np.int64]) -> bool:
    """Return whether the table was stored by 0.3 or earlier, which did not ignore punctuation."""
    return bool(table.shape[1] <= _EXACT_HASH_COLUMNS)


# Adapter folders


def was_saved_by_version_0_1(folder: Path) -> bool:
    """Whether the weights at its top are, so that no claim says which run made them."""
    with contextlib.suppress(OSError, TypeError, ValueError):
        return _has_our_settings(json.loads((folder / ADAPTER_CONFIG_FILE).read_bytes()))
    return False


def is_best_folder_of_version_0_1(best: Path) -> bool:
    if best.is_symlink():
        return best.readlink().parts[-3::2] == (RUNS_DIR, BEST_DIR)
    return (best / _MARK_OF_A_COPY).exists()


def remove_version_0_1_markers(best: Path) -> None:
    """Raises OSError."""
    if best.is_symlink():
        best.unlink()
    (best / _MARK_OF_A_COPY).unlink(missing_ok=True)


def _has_our_settings(settings: Mapping[str, Any]) -> bool:
    return "no_keep_best" in settings


# Checkpoints


def merge_validation_settings(earlier: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """So that it has one curve, a run keeps 0.1's draws, and one fixed draw if it had that."""
    if earlier.get("is_of_version_0_1"):
        now = now | {"stock_validation": True, "is_of_version_0_1": True}
    return now | {"fixed_validation": bool(now["fixed_validation"] or earlier["fixed_validation"])}


def is_manifest_of_version_0_1(manifest: bytes) -> bool:
    return "mlx_key" in json.loads(manifest)


def upgrade_version_0_1_checkpoint(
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


def compute_version_0_2_fingerprint(model: Any) -> str:
    """Version 0.2's, which misses weights that have changed places. Its runs have no other."""
    from mlx.utils import tree_flatten

    sums = sorted(_sums(dict(tree_flatten(model.parameters()))).items())
    return hashlib.sha256(repr(sums).encode()).hexdigest()[:16]


def read_frozen_checksums(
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
