"""The base of the callbacks that report to one tracker, with mlx-lm's constructor."""

import functools
import os
from collections.abc import Callable
from typing import Any

from mlx_report.callbacks.reporter import Reporter
from mlx_report.utils.training_callback import TrainingCallback


def _once_started(hook: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(hook)
    def started_first(self: Reporter, *given: Any, **named: Any) -> None:
        self.chain_link.ensure_started()
        hook(self, *given, **named)

    return started_first


class TrackerCallback(Reporter):
    """A reporter to one tracker, with the constructor of mlx-lm's callbacks."""

    _tracker: str

    def __init_subclass__(cls, **options: Any) -> None:
        """A subclass may use the SDK before it calls ours, so its hooks find the run open."""
        super().__init_subclass__(**options)
        for name in vars(cls).keys() & {"on_train_loss_report", "on_val_loss_report"}:
            setattr(cls, name, _once_started(vars(cls)[name]))

    def __init__(
        self,
        project_name: str | None,
        log_dir: str | os.PathLike[str] | None,
        config: Any,
        wrapped_callback: TrainingCallback | None = None,
    ) -> None:
        super().__init__(
            self._tracker,
            project_name=project_name,
            log_dir=log_dir,
            config=config,
            wrapped_callback=wrapped_callback,
        )
