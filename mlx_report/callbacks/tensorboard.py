"""The callback for TensorBoard, and a logger in the style of PyTorch training scripts."""

import os
from collections.abc import Mapping
from typing import Any, Self

from mlx_report.callbacks.reporter import Reporter
from mlx_report.callbacks.tracker_callback import TrackerCallback
from mlx_report.utils.ranks import get_rank


class TensorBoardLogger:
    """Logs to a run under `path`, on rank 0 only. `tensorboard --logdir PATH` shows it.

    Example:
        with TensorBoardLogger("out") as logger:
            logger.log("loss", 0.5, step=1)
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fspath(path)
        self._reporter = Reporter("tensorboard", log_dir=path, distributed=False)
        self._is_rank_zero = get_rank() == 0

    @property
    def path(self) -> str:
        """The folder that was passed to the constructor."""
        return self._path

    def log(self, name: str, data: Any, step: Any) -> None:
        """Report one value."""
        self.log_dict({name: data}, step)

    def log_dict(self, payload: Mapping[str, Any], step: Any) -> None:
        """Report several values."""
        if self._is_rank_zero:
            self._reporter.log(payload, step)

    def log_visuals(self, name: str, data: Any, step: Any, fps: float = 4) -> None:
        """Report a 3-D array as an image, or a 5-D one as videos."""
        if self._is_rank_zero:
            self._reporter.log_visuals(name, data, step, fps)

    def flush(self) -> None:
        """Wait until the event file has every report so far."""
        self._reporter.flush()

    def close(self) -> None:
        """End the run. If the program does not call this, it is called at exit."""
        self._reporter.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> bool:
        return self._reporter.__exit__(*exception)


class TensorBoardCallback(TrackerCallback):
    """Writes TensorBoard events into the run's folder."""

    _tracker = "tensorboard"
