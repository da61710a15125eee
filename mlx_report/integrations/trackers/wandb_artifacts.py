"""Upload a run's weights to W&B as a model artifact, if `WANDB_LOG_MODEL` asks for it."""

import os
import re
from pathlib import Path
from typing import Any, Literal

from mlx_report.runs.best import MonitoredScore, locate_best_folder, read_best_score
from mlx_report.runs.layout import ADAPTER_CONFIG_FILE, WEIGHTS_FILE, read_header
from mlx_report.runs.records import RunInfo
from mlx_report.runs.run import StoredRun
from mlx_report.utils.messages import warn

LogModel = Literal["end", "checkpoint", "false"]

# The values of the Transformers integration, whose version 4 also takes the words for true.
_LOG_MODEL_VALUES: dict[str, LogModel] = {
    **dict.fromkeys(("end", "true", "1", "yes", "on"), "end"),
    "checkpoint": "checkpoint",
    **dict.fromkeys(("false", "0", "no", "off", ""), "false"),
}
_SLOWEST_UPLOAD = 250_000  # bytes per second


def _read_log_model() -> LogModel:
    """Return the value of `WANDB_LOG_MODEL`. An unknown one gives a warning, and means false."""
    value = os.environ.get("WANDB_LOG_MODEL", "false")
    if value.lower() not in _LOG_MODEL_VALUES:
        warn(
            f"WANDB_LOG_MODEL must be end, checkpoint or false, not {value!r}. Nothing will be "
            "uploaded"
        )
        return "false"
    return _LOG_MODEL_VALUES[value.lower()]


class ModelUploader:
    """Logs the weights of one run as versions of the artifact `model-<W&B run id>`.

    Each version has the aliases `latest` and `step-<N>`, and best weights also have `best`. If
    several best weights are saved within one batch of records, only the last is logged.

    Attributes:
        upload_seconds: The time that the weights logged so far may need on a slow connection.
    """

    def __init__(self, sdk: Any, run: Any, info: RunInfo) -> None:
        self.upload_seconds = 0.0
        self._sdk = sdk
        self._run = run
        self._info = info
        self._log_model = _read_log_model()
        self._logged_score: MonitoredScore | None = None
        self._pending: list[Any] = []

    def log_checkpoint(self) -> None:
        """Log the best weights if they are new, and `WANDB_LOG_MODEL` is `checkpoint`."""
        if self._log_model == "checkpoint":
            self._log_best_weights()

    def log_at_end(self) -> None:
        """Log the best weights, or the last if no metric ranks them, and wait for the upload."""
        if self._log_model == "false":
            return
        self._log_best_weights()
        if self._logged_score is None:
            self._log_last_weights()
        pending = self._pending
        self._pending = []
        if not self._run.offline:
            for artifact in pending:
                artifact.wait(timeout=int(self._info.finish_timeout + self.upload_seconds))

    def _log_best_weights(self) -> None:
        folder = locate_best_folder(self._info.path, read_header(self._info.path))
        score = read_best_score(folder, self._info.id)
        if score is None or score == self._logged_score:
            return
        metadata = {"step": score.step, score.objective.key: score.value}
        artifact = self._create_artifact(folder / WEIGHTS_FILE, metadata)
        # Training may have saved better weights during the copy. The next call then logs those.
        if read_best_score(folder, self._info.id) == score:
            self._log(artifact, ["best", f"step-{score.step}"])
            self._logged_score = score

    def _log_last_weights(self) -> None:
        from mlx_report.runs.weights import find_weights_at_step

        run = StoredRun(self._info.path)
        step = run.summary.step
        weights = None if step is None else find_weights_at_step(run, step)
        if weights is None:
            warn("WANDB_LOG_MODEL is set, but the run has no best or final weights to upload")
            return
        self._log(self._create_artifact(weights.file, {"step": step}), [f"step-{step}"])

    def _create_artifact(self, weights: Path, metadata: dict[str, Any]) -> Any:
        """Copy the weights and their config into an artifact. No other file is ever added."""
        name = re.sub(r"[^A-Za-z0-9_.-]", "-", f"model-{self._run.id}")
        artifact = self._sdk.Artifact(name, type="model", metadata=metadata)
        artifact.add_file(str(weights), name=WEIGHTS_FILE, skip_cache=True)
        config = weights.with_name(ADAPTER_CONFIG_FILE)
        if config.exists():
            artifact.add_file(str(config), skip_cache=True)
        return artifact

    def _log(self, artifact: Any, aliases: list[str]) -> None:
        self.upload_seconds += artifact.size / _SLOWEST_UPLOAD
        self._pending.append(self._run.log_artifact(artifact, aliases=["latest", *aliases]))
