"""Recording a training that another library's trainer runs, from its start to its end."""

from collections.abc import Mapping
from typing import Any

from mlx_report.callbacks.chaining import find_chain_links
from mlx_report.callbacks.guards import BestCheckpoint
from mlx_report.utils.messages import UsageError
from mlx_report.utils.metrics import MonitoredMetric
from mlx_report.utils.training_callback import Status, TrainingCallback, iter_callbacks


class TrainerRun(TrainingCallback):
    """Gives a chain of callbacks a trainer's reports, its settings and its ending.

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

    def start(
        self, model: Any, config: Mapping[str, Any], monitor: MonitoredMetric | None = None
    ) -> None:
        """Open a run, or add to the one that is open. The reporter's own arguments take precedence.

        Args:
            model: The model that is about to be trained.
            config: The trainer's settings.
            monitor: The metric by which the trainer itself selects a model.
        """
        self._link.add_trainer_config(config)
        self._link.reporter.start()
        run = self._link.ensure_started()
        run.saves_at_stop = True
        if monitor is not None:
            run.propose_metric(monitor)
        if self._keeps_best and is_mlx_model(model):
            self._head = BestCheckpoint(model, wrapped_callback=self._chain)

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        self._head.on_train_loss_report(train_info)

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        self._head.on_val_loss_report(val_info)

    def log(self, values: Mapping[str, Any], step: int) -> None:
        """Record values that are of no concern to the guards."""
        self._link.reporter.log(values, step)

    def finish(self, status: Status = "finished", reason: str | None = None) -> None:
        """End the run, and release the model."""
        self._head = self._chain
        self._link.reporter.finish(status, reason)


def is_mlx_model(model: Any) -> bool:
    """Return whether a model is an `mlx.nn.Module`, without importing MLX."""
    return hasattr(model, "trainable_parameters")
