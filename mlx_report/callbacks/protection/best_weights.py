"""Saving the weights that have the best validation score so far."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlx_report.runs.best import MonitoredScore, encode_best_score, read_best_score
from mlx_report.runs.layout import ADAPTER_CONFIG_FILE, ROLLED_BACK_INFIX, WEIGHTS_FILE
from mlx_report.utils.files import link_or_copy, remove_path, write_json
from mlx_report.utils.messages import warn
from mlx_report.utils.metrics import MonitoredMetric
from mlx_report.utils.weights import (
    SAVE_ERRORS,
    TrainedWeights,
    describe_save_error,
    find_non_finite,
    save_arrays,
)


class BestWeights:
    """A folder that holds the weights with the best score so far.

    Args:
        weights: The model's weights to save.
        folder: Where to save them.
        get_config: Returns the `adapter_config.json` that mlx-lm needs to load them.
        is_writer: False on the ranks that only track the best score, and write no files.
        run_id: Stored with weights outside the run's own folder, which a later run may overwrite.

    Attributes:
        score: The score of the saved weights, or None if there are none.
    """

    def __init__(
        self,
        *,
        weights: TrainedWeights,
        folder: Path,
        get_config: Callable[[], dict[str, Any]],
        is_writer: bool,
        run_id: str | None = None,
    ) -> None:
        self.folder = folder
        self.score: MonitoredScore | None = None
        self._weights = weights
        self._get_config = get_config
        self._is_writer = is_writer
        self._run_id = run_id

    def save_if_best(self, score: MonitoredScore) -> None:
        """Save the model's current weights if they are finite and `score` is the best yet.

        A failed save gives a warning, and leaves the best score as it was.
        """
        if not score.beats(self.score):
            return
        arrays = self._weights.get_arrays()
        if find_non_finite(arrays):
            return
        try:
            if self._is_writer:
                config = self._get_config()
                if config:
                    write_json(self.folder / ADAPTER_CONFIG_FILE, config)
                metadata = encode_best_score(score, self._run_id)
                save_arrays(self.folder / WEIGHTS_FILE, arrays, metadata)
        except SAVE_ERRORS as error:
            cause = describe_save_error(error)
            warn(f"cannot save the best weights of step {score.step} in {self.folder}: {cause}")
            return
        self.score = score

    def resume(self, metric: MonitoredMetric | None, last_step: int) -> None:
        """Take the best score from the saved weights.

        Weights from after `last_step`, or chosen by a different metric, are moved aside instead.
        """
        saved = read_best_score(self.folder)
        if saved is None or (saved.step <= last_step and metric in (None, saved.objective)):
            self.score = saved
        else:
            self.move_aside()

    def delete(self) -> None:
        """Delete the saved weights, and forget their score."""
        self.score = None
        if self._is_writer:
            remove_path(self.folder / WEIGHTS_FILE)

    def move_aside(self) -> None:
        """Move the saved weights to a sibling folder, and forget their score.

        They are not deleted, since training may never reach as good a score again.
        """
        self.score = None
        if not self._is_writer:
            return
        saved = read_best_score(self.folder)
        if saved is None:
            return
        folder = self.folder.resolve()
        backup = folder.with_name(f"{folder.name}{ROLLED_BACK_INFIX}{saved.step}")
        for name in (ADAPTER_CONFIG_FILE, WEIGHTS_FILE):
            if (self.folder / name).exists():
                link_or_copy(self.folder / name, backup / name)
        remove_path(self.folder / WEIGHTS_FILE)
