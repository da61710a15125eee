"""The base of the callbacks that report to one tracker, with mlx-lm's constructor."""

import functools
import os
from collections.abc import Callable
from typing import Any

from mlx_report.callbacks.reporter import Reporter
from mlx_report.utils.training_callback import TrainingCallback


def _start_run_before(hook: Callable[..., None]) -> Callable[..., None]:
    """Wrap a hook so that the run is open before the hook is called."""

    @functools.wraps(hook)
    def wrapper(self: Reporter, *args: Any, **kwargs: Any) -> None:
        self.chain_link.ensure_started()
        hook(self, *args, **kwargs)

    return wrapper


class TrackerCallback(Reporter):
    """A reporter for one tracker, with the constructor of mlx-lm's callbacks.

    A subclass sets `_tracker` to the tracker's name. The keyword arguments are those of `Reporter`.
    """

    _tracker: str

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Open the run before a subclass's hooks, which may use the SDK before calling `super`."""
        super().__init_subclass__(**kwargs)
        for name in vars(cls).keys() & {"on_train_loss_report", "on_val_loss_report"}:
            setattr(cls, name, _start_run_before(vars(cls)[name]))

    def __init__(
        self,
        project_name: str | None,
        log_dir: str | os.PathLike[str] | None,
        config: Any,
        wrapped_callback: TrainingCallback | None = None,
        *,
        group: str | None = None,
        entity: str | None = None,
        job_type: str | None = None,
        notes: str | None = None,
    ) -> None:
        super().__init__(
            self._tracker,
            project_name=project_name,
            log_dir=log_dir,
            config=config,
            wrapped_callback=wrapped_callback,
            group=group,
            entity=entity,
            job_type=job_type,
            notes=notes,
        )
