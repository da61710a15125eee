"""Import a run from the `trainer_state.json` of Hugging Face's `Trainer`."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from mlx_report.runs.importers.imported_run import (
    ImportedReport,
    ImportedRun,
    find_validation_losses,
)
from mlx_report.utils.messages import warn
from mlx_report.utils.metrics import Mode, MonitoredMetric, infer_mode, infer_split
from mlx_report.utils.training_callback import Status

FILE_NAME = "trainer_state.json"

_RENAMED_KEYS = {"loss": "train_loss", "eval_runtime": "val_time", "peak_memory_gb": "peak_memory"}
# The last entry has figures of the whole run, among them a `train_loss` that is its mean.
_SKIPPED_KEYS = re.compile(r"step$|total_flos$|train_(loss|runtime|\w+_per_second)$")
_CHECKPOINT_PATH = re.compile(r".*checkpoint-(\d{1,15})/?")
_WEIGHT_FILE_PATTERNS = ("*model*.safetensors", "*model*.bin")
_SETTING_NAMES = {
    "max_steps": "iters",
    "train_batch_size": "batch_size",
    "num_train_epochs": "epochs",
}


class _LogEntrySchema(msgspec.Struct):
    step: float
    loss: float | None = None
    eval_loss: float | None = None


class _StateSchema(msgspec.Struct):
    """The fields that must be numbers. A loss of another type would be skipped unnoticed."""

    log_history: list[_LogEntrySchema]
    global_step: float = 0
    max_steps: float | None = None


def is_trainer_state(document: Any) -> bool:
    """Return whether parsed JSON is a Trainer's state."""
    return isinstance(document, dict) and isinstance(document.get("log_history"), list)


def rename_metric(key: str) -> str:
    """Return this package's name for a key of a Trainer's logs."""
    return _RENAMED_KEYS.get(key, re.sub("^eval_", "val_", key))


def is_step_metric(key: str) -> bool:
    """Return whether a key of a Trainer's logs measures one step, and not the whole run."""
    return not _SKIPPED_KEYS.match(key)


def parse_trainer_state(state: dict[str, Any], folder: Path | None) -> Iterator[ImportedRun]:
    """Yield the run in a Trainer's state, unless it has no reports.

    Args:
        folder: The folder that holds the file, to look for its checkpoints.

    Raises:
        ValueError: A step or a loss is not a number. The message names the field.
    """
    msgspec.convert(state, _StateSchema)
    best_checkpoint = _CHECKPOINT_PATH.fullmatch(str(state.get("best_model_checkpoint")))
    best_step = int(best_checkpoint[1]) if best_checkpoint else None
    history = _drop_ambiguous_evaluations(state["log_history"], best_step)
    entries = [entry for entry in history if _extract_values(entry)]
    if not entries:
        return
    reports = _make_reports(entries, _compute_seconds_per_step(state["log_history"]))
    last_step = max(report.step for report in reports)
    config = {ours: state[theirs] for theirs, ours in _SETTING_NAMES.items() if state.get(theirs)}
    status, reason = _infer_outcome(state, reports, last_step)
    run = ImportedRun(trainer="", reports=reports, status=status, reason=reason, config=config)
    # With several sets, a Trainer puts the set's name into each key, the runtime's too.
    if not any("eval_runtime" in entry for entry in entries):
        run.set_losses = find_validation_losses(reports)
    if best_checkpoint:
        run.saved[int(best_checkpoint[1])] = best_checkpoint[0]
    run.objective = _infer_objective(reports, state.get("best_metric"), best_step)
    if folder is not None:
        saved_step = int(state.get("global_step", last_step))
        run.saved = _find_saved_weights(folder, run.saved, saved_step)
    yield run


def _compute_seconds_per_step(history: list[dict[str, Any]]) -> float | None:
    """Return the mean duration of a step, if the history has the training's total time."""
    for entry in reversed(history):
        if "train_runtime" in entry:
            seconds: float = entry["train_runtime"] / max(entry["step"], 1)
            return seconds
    return None


def _make_reports(
    entries: list[dict[str, Any]], seconds_per_step: float | None
) -> list[ImportedReport]:
    """Convert log entries to reports.

    Most versions record only the total time, which is then spread evenly over the steps.
    """
    reports = []
    for entry in entries:
        step = int(entry["step"])
        if seconds_per_step:
            seconds = entry.get("train_runtime", seconds_per_step * entry["step"])
        else:
            seconds = seconds_per_step  # None if the total time is unknown, or else 0
        reports.append(ImportedReport(step, _extract_values(entry), seconds))
    return reports


def _infer_outcome(
    state: dict[str, Any], reports: list[ImportedReport], last_step: int
) -> tuple[Status, str | None]:
    """Return the run's status and the reason for it."""
    losses = [report.values["train_loss"] for report in reports if "train_loss" in report.values]
    if losses and not math.isfinite(losses[-1]):
        return "diverged", "the training loss is not finite"
    reached = max(last_step, state.get("global_step", 0))
    if reached < (state.get("max_steps") or 0):
        return "stopped", f"this state was saved at step {reached:,}"
    return "finished", None


def _drop_ambiguous_evaluations(
    history: list[dict[str, Any]], best_step: int | None
) -> list[dict[str, Any]]:
    """Drop the entries after the end of training that may not be of the last step's weights.

    The Trainer may have loaded its best weights by then, and still logs the last step.
    """
    end_indices = [index for index, entry in enumerate(history) if "train_loss" in entry]
    if not end_indices:
        return history
    end = end_indices[-1]
    kept = history[:end]
    last_step = history[end]["step"]
    earlier_keys = {key for entry in kept for key in _find_held_out_keys(entry)}
    for entry in history[end:]:
        keys = _find_held_out_keys(entry)
        is_new = bool(keys) and not keys & earlier_keys
        is_of_last_weights = is_new and best_step in (None, last_step)
        if entry["step"] > last_step or not earlier_keys or is_of_last_weights:
            kept.append(entry)
        elif is_new:
            names = ", ".join(sorted(keys))
            warn(f"skipped {names}, which could belong to step {best_step:,} or step {last_step:,}")
    return kept


def _find_held_out_keys(entry: dict[str, Any]) -> set[str]:
    return {key for key in entry if infer_split(key) in ("validation", "test")}


def _infer_objective(
    reports: list[ImportedReport], best_value: Any, best_step: int | None
) -> MonitoredMetric | None:
    """Find the validation metric with the best value, since the Trainer records no name for it."""
    for report in reports:
        if best_step not in (None, report.step):
            continue
        for key, value in report.values.items():
            if value != best_value or infer_split(key) != "validation":
                continue
            mode = _infer_mode_from_best(reports, key, best_value)
            if mode:
                return MonitoredMetric(key, mode)
    return None


def _infer_mode_from_best(
    reports: list[ImportedReport], key: str, best_value: float
) -> Mode | None:
    """Return "min" or "max" by which extreme of a key is the best value, or else by its name."""
    values = [report.values[key] for report in reports if key in report.values]
    is_lowest = min(values) == best_value
    is_highest = max(values) == best_value
    if is_lowest == is_highest:
        return infer_mode(key)
    return "min" if is_lowest else "max"


def _find_saved_weights(folder: Path, named: dict[int, str], last_step: int) -> dict[int, str]:
    """Return the paths of the checkpoints on disk and of any weights beside the state, by step.

    Args:
        named: The checkpoints that the state itself names.
    """
    output_dir = folder.parent if _CHECKPOINT_PATH.fullmatch(folder.name) else folder
    matches = (_CHECKPOINT_PATH.fullmatch(str(path)) for path in output_dir.glob("checkpoint-*"))
    on_disk = {int(match[1]): match[0] for match in matches if match}
    saved = named | on_disk
    # If another step was the best, the Trainer may have loaded that before it saved here.
    is_of_last_step = folder == output_dir and set(named) <= {last_step}
    has_weights = any(next(folder.glob(pattern), None) for pattern in _WEIGHT_FILE_PATTERNS)
    if is_of_last_step and has_weights and last_step not in on_disk:
        saved[last_step] = str(folder)
    return saved


def _extract_values(entry: dict[str, Any]) -> dict[str, float]:
    """Return a log entry's per-step numbers, under this package's keys."""
    return {
        rename_metric(key): value
        for key, value in entry.items()
        if type(value) in (int, float) and is_step_metric(key)
    }
