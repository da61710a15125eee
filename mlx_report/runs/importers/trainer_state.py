"""A run from the `trainer_state.json` of Hugging Face's `Trainer`."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlx_report.runs.importers.imported_run import ImportedReport, ImportedRun, validation_losses
from mlx_report.utils.messages import warn
from mlx_report.utils.metrics import MODES, MonitoredMetric, infer_mode, infer_split

FILE_NAME = "trainer_state.json"

_KEYS = {"loss": "train_loss", "eval_runtime": "val_time"}
# The last entry has figures of the whole run, among them a `train_loss` that is its mean.
_NOT_OF_A_STEP = re.compile(r"step$|total_flos$|train_(loss|runtime|\w+_per_second)$")
_CHECKPOINT = re.compile(r".*checkpoint-(\d{1,15})/?")
_WEIGHTS = ("*model*.safetensors", "*model*.bin")
_SETTINGS = {"max_steps": "iters", "train_batch_size": "batch_size", "num_train_epochs": "epochs"}


def is_trainer_state(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("log_history"), list)


def runs_in_trainer_state(state: dict[str, Any], folder: Path | None) -> Iterator[ImportedRun]:
    """Most versions record only the total time, which is then spread evenly over the steps.

    Args:
        folder: The one that the file lies in.
    """
    best = _CHECKPOINT.fullmatch(str(state.get("best_model_checkpoint")))
    of_known_weights = _of_known_weights(state["log_history"], int(best[1]) if best else None)
    entries = [entry for entry in of_known_weights if _values(entry)]
    if not entries:
        return
    last = max(int(entry["step"]) for entry in entries)
    totals = [entry for entry in state["log_history"] if "train_runtime" in entry]
    pace = totals[-1]["train_runtime"] / max(totals[-1]["step"], 1) if totals else None
    points = [
        ImportedReport(
            int(e["step"]), _values(e), pace and e.get("train_runtime", pace * e["step"])
        )
        for e in entries
    ]
    config = {ours: state[theirs] for theirs, ours in _SETTINGS.items() if state.get(theirs)}
    run = ImportedRun("", points, "finished", config=config)
    # With several sets, a Trainer puts the set's name into each key, the runtime's too.
    if not any("eval_runtime" in entry for entry in entries):
        run.set_losses = validation_losses(points)
    losses = [point.values["train_loss"] for point in points if "train_loss" in point.values]
    if losses and not math.isfinite(losses[-1]):
        run.status, run.reason = "diverged", "the training loss is not finite"
    elif (reached := max(last, state.get("global_step", 0))) < config.get("iters", 0):
        run.status, run.reason = "stopped", f"this state was saved at step {reached:,}"
    if best:
        run.saved[int(best[1])] = best[0]
    run.objective = _objective(points, state.get("best_metric"), int(best[1]) if best else None)
    if folder is not None:
        run.saved = _saves(folder, run.saved, state.get("global_step", last))
    yield run


def _of_known_weights(history: list[dict[str, Any]], best: int | None) -> list[dict[str, Any]]:
    """What is measured after the end may be of the best weights, if the Trainer loaded them."""
    ends = [at for at, entry in enumerate(history) if "train_loss" in entry]
    if not ends:
        return history
    kept, last = history[: ends[-1]], history[ends[-1]]["step"]
    measured = {key for entry in kept for key in _held_out(entry)}
    for entry in history[ends[-1] :]:
        keys = _held_out(entry)
        is_new = bool(keys) and not keys & measured
        if entry["step"] > last or not measured or (is_new and best in (None, last)):
            kept.append(entry)
        elif is_new:
            warn(f"left out {', '.join(sorted(keys))}, which may be of step {best:,} or {last:,}")
    return kept


def _held_out(entry: dict[str, Any]) -> set[str]:
    return {key for key in entry if infer_split(key) in ("validation", "test")}


def _objective(points: list[ImportedReport], best: Any, step: int | None) -> MonitoredMetric | None:
    """The Trainer records the value of its best metric, and not the name."""
    at_best = (point for point in points if step in (None, point.step))
    for key in (key for point in at_best for key, value in point.values.items() if value == best):
        values = [point.values[key] for point in points if key in point.values]
        modes = [mode for mode, end in zip(MODES, (min, max), strict=True) if end(values) == best]
        mode = modes[0] if len(modes) == 1 else infer_mode(key)
        if mode and infer_split(key) == "validation":
            return MonitoredMetric(key, mode)
    return None


def _saves(folder: Path, named: dict[int, str], step: int) -> dict[int, str]:
    """The checkpoints that are there, and the weights that lie beside the file."""
    top = folder.parent if _CHECKPOINT.fullmatch(folder.name) else folder
    numbered = (_CHECKPOINT.fullmatch(str(path)) for path in top.glob("checkpoint-*"))
    there = {int(match[1]): match[0] for match in numbered if match}
    saves = named | there
    # If another step was the best, the Trainer may have loaded that before it saved here.
    is_of_the_last = folder == top and set(named) <= {step}
    has_weights = any(next(folder.glob(name), None) for name in _WEIGHTS)
    if is_of_the_last and has_weights and step not in there:
        saves[step] = str(folder)
    return saves


def _values(entry: dict[str, Any]) -> dict[str, float]:
    return {
        _KEYS.get(key, re.sub("^eval_", "val_", key)): value
        for key, value in entry.items()
        if type(value) in (int, float) and not _NOT_OF_A_STEP.match(key)
    }
