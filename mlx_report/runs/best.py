"""A run's best point, and the label by which a weights file says that it holds it."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from mlx_report.runs.layout import BEST_DIR, ROLLED_BACK_INFIX, WEIGHTS_FILE
from mlx_report.utils.metrics import VALIDATION_LOSS, MonitoredMetric
from mlx_report.utils.safetensors import read_metadata


class Score(NamedTuple):
    """An objective's value at a step."""

    objective: MonitoredMetric
    step: int
    value: float

    def beats(self, other: "Score | None") -> bool:
        return self.objective.improves(self.value, other and other.value)


@dataclass(frozen=True)
class Best:
    """The best finite `value` of the metric `key`.

    Attributes:
        val_loss: That of the step, if the metric is the validation loss or one that
            `mlx_report.lora` measures with it, and otherwise None.
        path: The folder with exactly those weights, if they were kept.
    """

    step: int
    key: str
    value: float
    val_loss: float | None
    path: Path | None

    @classmethod
    def of(cls, score: Score, path: Path | None, val_loss: float | None) -> Self:
        val_loss = score.value if score.objective.is_validation_loss else val_loss
        return cls(score.step, score.objective.key, score.value, val_loss, path)


def get_best_folder(parent: Path) -> Path:
    """A run's own or, in an adapter folder, the copy of its owner's."""
    return parent / BEST_DIR


def list_rolled_back_folders(run: Path) -> list[Path]:
    """Best weights from after the checkpoint that a resume went back to."""
    return sorted(run.glob(f"{BEST_DIR}{ROLLED_BACK_INFIX}*"))


def encode_best_score(score: Score, run_id: str | None = None) -> dict[str, str]:
    """Safetensors metadata. Inside the file, it cannot get out of step with the weights.

    Weights outside their run's folder also name the run, since another may replace them.
    """
    fields = {"step": str(score.step)} | ({"run": run_id} if run_id else {})
    if score.objective == VALIDATION_LOSS:
        return fields | {"val_loss": repr(score.value)}
    objective = score.objective
    return fields | {"key": objective.key, "mode": objective.mode, "value": repr(score.value)}


def read_best_score(folder: Path, run_id: str | None = None) -> Score | None:
    """The score of the weights in a folder, if they are labelled, whole, and no other run's."""
    try:
        fields = read_metadata(folder / WEIGHTS_FILE)
        if run_id is not None and fields.get("run", run_id) != run_id:
            return None
        objective = MonitoredMetric.from_arguments(fields.get("key"), fields.get("mode"))
        value = fields["value" if objective else "val_loss"]
        return Score(objective or VALIDATION_LOSS, int(fields["step"]), float(value))
    except (LookupError, OSError, ValueError):
        return None
