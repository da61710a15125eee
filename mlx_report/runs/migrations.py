"""Read the runs, adapter folders and checkpoints that versions 0.1 to 0.3 stored.

Version 0.1 named no launcher, recorded no owner of an adapter folder, and kept all of a
checkpoint's state in one `state.json`. Version 0.2 identified a base model by the sums of its
arrays. Version 0.3 hashed training rows with their punctuation.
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
from mlx_report.runs.events import Scored
from mlx_report.runs.layout import ADAPTER_CONFIG_FILE, BEST_DIR, RUNS_DIR, Header, read_header
from mlx_report.utils.metrics import MIN_EXAMPLES

RETIRED_SETTINGS = ("fixed_validation",)

_COPY_MARKER = ".copied-by-mlx-report"  # in 0.1's `best` folder, where it could not make a link
_EXACT_HASH_COLUMNS = 6  # the width of a table of row hashes, up to 0.3
_RENAMED_FINDINGS = {"truncation": "truncated"}

# Runs


def is_of_version_0_1(header: Header) -> bool:
    """Return whether a run was made by the `mlx_report.lora` of version 0.1."""
    return header.launcher is None and _has_lora_settings(header.config)


def get_launcher(header: Header) -> str | None:
    """Return the name of the launcher that made a run, which 0.1 did not record."""
    return "lora" if is_of_version_0_1(header) else header.launcher


def get_base_fingerprint(header: Header) -> BaseFingerprint:
    """Return the fingerprint of a run's base model, falling back to 0.2's sums."""
    return header.base or BaseFingerprint(sums=header.model_fingerprint)


def upgrade_finding_kind(kind: str) -> str:
    """Return today's name for a stored kind of finding."""
    return _RENAMED_FINDINGS.get(kind, kind)


def count_scored_examples(scored: Scored) -> int:
    """Return the number of examples in a result. For 0.2, which stored none, assume enough."""
    return scored.examples or MIN_EXAMPLES


def upgrade_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Add `best` to the summary of an `end` event from 0.1, if it has mlx-lm's losses.

    Version 0.1 recognized the losses only by mlx-lm's names.

    Raises:
        KeyError: The summary has a training loss, but no best validation loss.
    """
    if "best" in summary or "train_loss" not in summary:
        return summary
    best = {
        "key": "val_loss",
        "mode": "min",
        "step": summary["best_step"],
        "value": summary["best_val_loss"],
    }
    return summary | {"best": best}


def guess_tracker_store(tracker: str, run: Path) -> str | None:
    """Guess where a tracker sent a run whose sync offset names no destination.

    Only MLflow's can be guessed: its default is in the directory where the run began.
    """
    directory = read_header(run).environment.get("directory")
    return f"sqlite:///{directory}/mlflow.db" if tracker == "mlflow" else None


def resamples_validation_batches(config: Mapping[str, Any]) -> bool:
    """Return whether a run drew new batches for each validation, as plain mlx-lm does.

    Runs from before `--stock-validation` did, unless they had `--fixed-validation`.
    """
    is_fixed = config.get("fixed_validation") or config.get("early_stop")
    return bool(config.get("stock_validation", True)) and not is_fixed


def has_only_exact_hashes(table: NDArray[np.int64]) -> bool:
    """Return whether row hashes are from 0.3 or earlier, which did not ignore punctuation."""
    return bool(table.shape[1] <= _EXACT_HASH_COLUMNS)


# Adapter folders


def was_saved_by_version_0_1(folder: Path) -> bool:
    """Return whether 0.1 saved an adapter folder's weights, so that they have no known owner."""
    with contextlib.suppress(OSError, TypeError, ValueError):
        return _has_lora_settings(json.loads((folder / ADAPTER_CONFIG_FILE).read_bytes()))
    return False


def is_best_folder_of_version_0_1(best: Path) -> bool:
    """Return whether 0.1 made this `best` folder, as a link into a run or as a marked copy."""
    if best.is_symlink():
        return best.readlink().parts[-3::2] == (RUNS_DIR, BEST_DIR)  # runs/<id>/best
    return (best / _COPY_MARKER).exists()


def remove_version_0_1_markers(best: Path) -> None:
    """Remove 0.1's `best` link, or the marker file in its copy.

    Raises:
        OSError: It cannot be removed.
    """
    if best.is_symlink():
        best.unlink()
    (best / _COPY_MARKER).unlink(missing_ok=True)


def _has_lora_settings(settings: Mapping[str, Any]) -> bool:
    """Return whether the settings have an option that `mlx_report.lora` adds to mlx-lm's."""
    return "no_keep_best" in settings


# Checkpoints


def merge_validation_settings(earlier: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """Return the validation settings for a resumed run, so that its curve stays comparable.

    A run from 0.1 keeps that version's sampling, and a run with fixed batches keeps them fixed.
    """
    merged = dict(current)
    if earlier.get("is_of_version_0_1"):
        merged["stock_validation"] = True
        merged["is_of_version_0_1"] = True
    merged["fixed_validation"] = bool(current["fixed_validation"] or earlier["fixed_validation"])
    return merged


def is_manifest_of_version_0_1(manifest: bytes) -> bool:
    """Return whether a checkpoint's `state.json` is in 0.1's format."""
    return "mlx_key" in json.loads(manifest)


def upgrade_version_0_1_checkpoint(
    optimizer: dict[str, Any], manifest: bytes, adapter_config: bytes
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Convert a checkpoint from 0.1, when only `mlx_report.lora` made them, to today's format.

    Returns:
        The optimizer's state, and the states of the other parts of the training by name.
    """
    state = json.loads(manifest)
    config = json.loads(adapter_config)
    learning_rates = None
    if not config.get("lr_schedule"):
        learning_rates = [float(np.float32(config["learning_rate"]))]
    lowest_loss = float(state["lowest"])
    numpy_state = tuple(state["data"]["now"])
    window_floats = {key: float(state["window"][key]) for key in ("loss", "grad_norm")}
    parts = {
        "random": {"mlx": state["mlx_key"], "numpy": numpy_state},
        "patience": {"best": float(state["patience"]), "waited": state["waited"]},
        "protector": {"counted_step": state["counted"], "base": {}},
        "loop": {
            "batches": {
                "drawn": state["step"],
                "shuffle": tuple(state["data"]["shuffle"]),
                "now": numpy_state,
            },
            "window": state["window"] | window_floats,
            "trained_tokens": state["trained_tokens"],
            "lowest": lowest_loss if math.isfinite(lowest_loss) else None,
            "validation": {
                "val_batches": config.get("val_batches"),
                "fixed_validation": config.get("fixed_validation"),
                "stock_validation": True,
                "is_of_version_0_1": True,
            },
        },
    }
    return {"state": optimizer, "given_rates": learning_rates}, parts


def compute_version_0_2_fingerprint(model: Any) -> str:
    """Hash the sums of a model's arrays, which is the only fingerprint that 0.2's runs have.

    It does not notice weights that have swapped places within an array.
    """
    from mlx.utils import tree_flatten

    sums = _sum_array_bits(dict(tree_flatten(model.parameters())))
    return hashlib.sha256(repr(sorted(sums.items())).encode()).hexdigest()[:16]


def read_frozen_checksums(
    saved: dict[str, Any], arrays: dict[str, Any], checksums: dict[str, int]
) -> dict[str, int]:
    """Return the checksums of the frozen parameters that a checkpoint was saved with.

    Version 0.2 stored sums instead. An array that still has its stored sum gets its current
    checksum, and any other gets -1, which matches nothing.

    Args:
        saved: The protector's state in the checkpoint.
        arrays: The model's current arrays, by name.
        checksums: Their checksums.
    """
    if "frozen" in saved:
        return dict(saved["frozen"])
    sums = _sum_array_bits({name: arrays[name] for name in saved["base"] if name in arrays})
    return {
        name: checksums[name] if sums.get(name) == saved_sum else -1
        for name, saved_sum in saved["base"].items()
    }


def _sum_array_bits(arrays: dict[str, Any]) -> dict[str, int]:
    """Sum each array's elements, with their bits read as unsigned integers."""
    import mlx.core as mx

    def sum_bits(array: Any) -> Any:
        stream = mx.cpu if array.itemsize == 8 else None  # Metal has no float64.
        bits = mx.view(array, getattr(mx, f"uint{8 * array.itemsize}"), stream=stream)
        return mx.sum(bits, stream=stream)

    sums = {name: sum_bits(array) for name, array in arrays.items()}
    mx.eval(sums)
    return {name: total.item() for name, total in sums.items()}
