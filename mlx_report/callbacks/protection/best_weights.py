"""Keeping the weights that scored best."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlx_report.runs.best import Score, encode_best_score, read_best_score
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
        config: Gives what is saved beside the weights, for mlx-lm to load them with.
        writes: False on the ranks that only keep count.
        run_id: For a folder outside the run's own, which later runs may take over.
    """

    def __init__(
        self,
        weights: TrainedWeights,
        folder: Path,
        config: Callable[[], dict[str, Any]],
        *,
        writes: bool,
        run_id: str | None = None,
    ) -> None:
        self.folder = folder
        self.score: Score | None = None
        self._weights, self._config, self._writes, self._run_id = weights, config, writes, run_id

    def offer(self, score: Score) -> bool:
        """Keep the model's present weights if the score is the best yet, and say whether it did."""
        if not score.beats(self.score) or find_non_finite(arrays := self._weights.get_arrays()):
            return False
        try:
            if self._writes:
                if config := self._config():
                    write_json(self.folder / ADAPTER_CONFIG_FILE, config)
                save_arrays(
                    self.folder / WEIGHTS_FILE, arrays, encode_best_score(score, self._run_id)
                )
        except SAVE_ERRORS as error:
            where = f"of step {score.step} in {self.folder}"
            warn(f"cannot save the best weights {where}: {describe_save_error(error)}")
            return False
        self.score = score
        return True

    def resume(self, objective: MonitoredMetric | None, last_step: int) -> None:
        """Go on from the folder's weights, unless they are of a later step or another objective."""
        saved = read_best_score(self.folder)
        if saved is None or (saved.step <= last_step and objective in (None, saved.objective)):
            self.score = saved
        else:
            self.set_aside()

    def discard(self) -> None:
        """Delete weights that have turned out not to be those of their score."""
        self.score = None
        if self._writes:
            remove_path(self.folder / WEIGHTS_FILE)

    def set_aside(self) -> None:
        """Start afresh. The weights move to a folder beside this one: none may be as good again."""
        self.score = None
        if self._writes and (saved := read_best_score(self.folder)) is not None:
            aside = self.folder.resolve()
            aside = aside.with_name(f"{aside.name}{ROLLED_BACK_INFIX}{saved.step}")
            for name in (ADAPTER_CONFIG_FILE, WEIGHTS_FILE):
                if (self.folder / name).exists():
                    link_or_copy(self.folder / name, aside / name)
            remove_path(self.folder / WEIGHTS_FILE)
