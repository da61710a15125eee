"""A run's best score, and the metadata that records it inside the best weights file."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from mlx_report.runs.layout import BEST_DIR, ROLLED_BACK_INFIX, WEIGHTS_FILE, Header
from mlx_report.utils.metrics import VALIDATION_LOSS, MonitoredMetric
from mlx_report.utils.safetensors import read_metadata


class MonitoredScore(NamedTuple):
    """The value of a monitored metric (`objective`) at a step."""

    objective: MonitoredMetric
    step: int
    value: float

    def beats(self, other: "MonitoredScore | None") -> bool:
        """Return whether this score improves on another, which is None if there is none yet."""
        previous = None if other is None else other.value
        return self.objective.improves(self.value, previous)


@dataclass(frozen=True)
class Best:
    """The best finite `value` of the metric `key`.

    Attributes:
        val_loss: The validation loss at that step, if `key` is the validation loss or a metric
            that `mlx_report.lora` measures with it. Otherwise None.
        path: The folder with exactly those weights, if they were kept.
    """

    step: int
    key: str
    value: float
    val_loss: float | None
    path: Path | None

    @classmethod
    def from_score(cls, score: MonitoredScore, path: Path | None, val_loss: float | None) -> Self:
        """Build it from a score. `val_loss` is used only if the score is of another metric."""
        if score.objective.is_validation_loss:
            val_loss = score.value
        return cls(
            step=score.step,
            key=score.objective.key,
            value=score.value,
            val_loss=val_loss,
            path=path,
        )


def get_best_folder(parent: Path) -> Path:
    """Return the folder of best weights inside a run folder or an adapter folder.

    In an adapter folder, it holds a copy from the run that owns that folder.
    """
    return parent / BEST_DIR


def locate_best_folder(run: Path, header: Header) -> Path:
    """Return the folder for a run's best weights, which may be outside the run's own folder."""
    if header.best_path is None:
        return get_best_folder(run)
    return Path(os.path.normpath(run.resolve() / header.best_path))


def list_rolled_back_folders(run: Path) -> list[Path]:
    """List the folders of best weights from steps that a resume later rolled back."""
    return sorted(run.glob(f"{BEST_DIR}{ROLLED_BACK_INFIX}*"))


def encode_best_score(score: MonitoredScore, run_id: str | None = None) -> dict[str, str]:
    """Encode a score as safetensors metadata, where it cannot get out of step with the weights.

    Args:
        run_id: Needed for weights outside their run's folder, which another run may replace.
    """
    metadata = {"step": str(score.step)}
    if run_id:
        metadata["run"] = run_id
    if score.objective == VALIDATION_LOSS:
        metadata["val_loss"] = repr(score.value)
    else:
        metadata["key"] = score.objective.key
        metadata["mode"] = score.objective.mode
        metadata["value"] = repr(score.value)
    return metadata


def read_best_score(folder: Path, run_id: str | None = None) -> MonitoredScore | None:
    """Read the score from the metadata of the weights in a folder.

    Returns:
        None if the weights are missing or damaged, have no score, or name a run other than
        `run_id`.
    """
    try:
        metadata = read_metadata(folder / WEIGHTS_FILE)
        if run_id is not None and metadata.get("run", run_id) != run_id:
            return None
        objective = MonitoredMetric.from_arguments(metadata.get("key"), metadata.get("mode"))
        value = metadata["value" if objective else "val_loss"]
        return MonitoredScore(objective or VALIDATION_LOSS, int(metadata["step"]), float(value))
    except (LookupError, OSError, ValueError):
        return None
