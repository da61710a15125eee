"""Recording a training that another library's trainer runs, from its start to its end."""

from collections.abc import Mapping
from typing import Any

from mlx_report.callbacks.chaining import find_chain_links
from mlx_report.callbacks.guards import BestCheckpoint
from mlx_report.callbacks.protection.adapter_config import derive_lora_settings
from mlx_report.callbacks.protection.resuming import (
    TrainerCheckpoint,
    decide_on_rank_zero,
    find_trainer_resume_point,
)
from mlx_report.utils.messages import UsageError
from mlx_report.utils.metrics import MonitoredMetric
from mlx_report.utils.ranks import get_world_size
from mlx_report.utils.training_callback import Status, TrainingCallback, iter_callbacks


class TrainerRun(TrainingCallback):
    """Passes a trainer's settings, reports and final status to a chain of callbacks.

    Args:
        callback: A `Reporter`, or a chain of callbacks that has one.
        keep_best: Save the best weights of an MLX model, unless the chain does so already.

    Raises:
        UsageError: The chain has no reporter.
    """

    def __init__(self, callback: TrainingCallback, *, keep_best: bool) -> None:
        links = find_chain_links(callback)
        if not links:
            raise UsageError(f"expected a Reporter, or a callback that wraps one, not {callback!r}")
        self._link = links[0]
        self._chain = callback
        self._head = callback
        has_best = any(isinstance(member, BestCheckpoint) for member in iter_callbacks(callback))
        self._keeps_best = keep_best and not has_best

    def start_training(
        self,
        model: Any,
        config: Mapping[str, Any],
        monitor: MonitoredMetric | None = None,
        checkpoint: TrainerCheckpoint | None = None,
    ) -> None:
        """Call `start` for a training. Unless `finish` follows, the run counts as interrupted."""
        earlier = self._link.find_open_run()
        if earlier is not None and earlier.is_trainer_active:
            self._link.reporter.finish()  # The program has caught its exception.
        self.start(model, config, monitor, checkpoint)
        self._link.ensure_started().is_trainer_active = True

    def start(
        self,
        model: Any,
        config: Mapping[str, Any],
        monitor: MonitoredMetric | None = None,
        checkpoint: TrainerCheckpoint | None = None,
    ) -> None:
        """Open a run, or add to the one that is open. The reporter's own arguments take precedence.

        Args:
            model: The model that is about to be trained.
            config: The trainer's settings.
            monitor: The metric by which the trainer itself selects a model.
            checkpoint: What the trainer resumes from. The run that saved it is continued.
        """
        self._link.add_trainer_config({**config, **derive_lora_settings(model)})
        if checkpoint is None:
            self._link.reporter.start()
        else:
            self._link.reporter.start(resume=self._choose_run(checkpoint), step=checkpoint.step)
        run = self._link.ensure_started()
        run.saves_at_stop = True
        if monitor is not None:
            run.propose_metric(monitor)
        if self._keeps_best and is_mlx_model(model):
            self._head = BestCheckpoint(model, wrapped_callback=self._chain)

    def _choose_run(self, checkpoint: TrainerCheckpoint) -> str | None:
        """Return the run to continue from a checkpoint, or None for a new one."""
        open_run = self._link.find_open_run()
        if open_run is not None:
            return open_run.info.id
        chain = self._link.collect_settings()
        group = chain[0].find_distributed_group()
        world_size = 1 if group is None else get_world_size(group)
        point = decide_on_rank_zero(
            lambda: find_trainer_resume_point(chain, checkpoint, world_size), group
        )
        return None if point is None else point.run

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        self._head.on_train_loss_report(train_info)

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        self._head.on_val_loss_report(val_info)

    def log(self, values: Mapping[str, Any], step: int) -> None:
        """Log values without passing them to the guards."""
        self._link.reporter.log(values, step)

    def finish(self, status: Status = "finished", reason: str | None = None) -> None:
        """End the run, and release the model."""
        self._head = self._chain
        if self._link.run is not None:
            self._link.run.is_trainer_active = False
        self._link.reporter.finish(status, reason)


def is_mlx_model(model: Any) -> bool:
    """Return whether a model is an `mlx.nn.Module`, without importing MLX."""
    return hasattr(model, "trainable_parameters")
