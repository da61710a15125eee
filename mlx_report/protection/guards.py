"""Callbacks that protect a run. They chain through `wrapped_callback`, like any other.

A guard passes each report down the chain before it raises `StopTraining`, so the report that ended
the run is on record wherever the reporter stands. In a job, give every rank the same losses.
"""

import functools
import math
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlx_report.core.arrays import to_number
from mlx_report.core.callback import StopTraining, TrainingCallback, chain
from mlx_report.core.config import plain_config
from mlx_report.core.messages import tell
from mlx_report.core.objective import Mode, loss_key
from mlx_report.core.ranks import get_rank
from mlx_report.protection.adapter_config import derive_adapter_config
from mlx_report.protection.best_weights import BestWeights
from mlx_report.protection.divergence import stop_if_not_finite, stop_if_spoiled
from mlx_report.protection.guard import Guard, ObjectiveGuard
from mlx_report.protection.patience import Patience
from mlx_report.protection.standing import Standing
from mlx_report.protection.weights import TrainedWeights, as_module
from mlx_report.store.best import Score, best_folder
from mlx_report.system.secrets import Masker
from mlx_report.writing.live_run import LiveRun

_keepers: weakref.WeakSet["BestCheckpoint"] = weakref.WeakSet()


class EarlyStopping(ObjectiveGuard):
    """Stops after `patience` validations in a row that do not beat the best by `min_delta`.

    `monitor` and `mode` are by default the reporter's, or else the validation loss.
    """

    def __init__(
        self,
        patience: int,
        min_delta: float = 0.0,
        *,
        wrapped_callback: TrainingCallback | None = None,
        monitor: str | None = None,
        mode: Mode | None = None,
    ) -> None:
        self._patience = Patience(patience, min_delta)
        super().__init__(wrapped_callback, monitor, mode)

    def _new_standing(self, run: LiveRun | None) -> Standing:
        if run is not None and self._own_objective is not None:
            run.propose(self._own_objective)
        self._patience.reset()
        return Standing(patience=self._patience)

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        """Count the validation, and raise `StopTraining` if patience has run out."""
        standing = self._take(val_info)
        super().on_val_loss_report(val_info)
        try:
            if standing is not None:
                standing.patience.stop_if_exhausted()
        except StopTraining as stop:
            self._note_stop(stop)
            # mlx-lm's report, or that of a trainer modelled on it. Our launchers save at a stop.
            if "val_time" in val_info and not (self._run and self._run.journal.header.launcher):
                self._say_where_the_weights_are()
            raise

    def _say_where_the_weights_are(self) -> None:
        kept = [each.path for each in _keepers if each.step is not None and self._is_with(each)]
        if get_rank() == 0:
            tell(
                "stopping early, which skips the trainer's final save. "
                + (
                    f"The best weights are in {kept[0]}"
                    if kept
                    else "The latest weights are only in memory: save the model now, or chain a "
                    "BestCheckpoint"
                )
            )

    def _is_with(self, keeper: "BestCheckpoint") -> bool:
        same_run = self._run is not None and self._run is keeper._run
        return same_run or self in chain(keeper) or keeper in chain(self)


class DivergenceGuard(Guard):
    """Stops as `diverged` at a non-finite training loss or, given the model, weight.

    `monitor` is the loss's key. By default it is `train_loss`, or another usual name for it.
    """

    _hook = "on_train_loss_report"

    def __init__(
        self,
        model: Any = None,
        *,
        wrapped_callback: TrainingCallback | None = None,
        monitor: str | None = None,
    ) -> None:
        self.model = None if model is None else as_module(model)
        self._monitor = monitor
        super().__init__(wrapped_callback)

    def _key_among(self, keys: Mapping[str, Any]) -> str:
        return self._monitor or loss_key(keys, "train") or "train_loss"

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        """Pass the report on, then `check` it."""
        found = self._read(train_info)
        super().on_train_loss_report(train_info)
        self.check(train_info.get("iteration"), 0.0 if found is None else found[1])

    def check(self, step: Any, loss: Any = 0.0) -> None:
        """Raise `StopTraining` if training has diverged. Call it before you save."""
        self._fed = True
        step = None if step is None else to_number(step)
        try:
            stop_if_not_finite(to_number(loss), step)
            if self.model is not None:
                stop_if_spoiled(self.model, step)
        except StopTraining as stop:
            self._note_stop(stop)
            raise


class BestCheckpoint(ObjectiveGuard):
    """Keeps the weights of the best validation, on rank 0, without a frozen base.

    Args:
        path: The folder. With a `Reporter` in the chain, the default is `best` in the run's folder.
        config: Saved as `adapter_config.json`. By default, the reporter's. For a model of mlx-lm,
            the settings that it needs to load the folder are added from the model.
        monitor: By default the reporter's, or else the validation loss.
        mode: "min" or "max". It is needed only where the metric's name does not tell.
    """

    def __init__(
        self,
        model: Any,
        path: str | os.PathLike[str] | None = None,
        config: Any = None,
        *,
        wrapped_callback: TrainingCallback | None = None,
        monitor: str | None = None,
        mode: Mode | None = None,
    ) -> None:
        self.model = as_module(model)
        self._config = config
        self.path = None if path is None else Path(path)
        self._in_run_folder = path is None
        self._weights = TrainedWeights(self.model)
        _keepers.add(self)
        super().__init__(wrapped_callback, monitor, mode)

    @property
    def step(self) -> int | None:
        """The step of the weights that are kept."""
        return self._score.step if self._score else None

    @property
    def value(self) -> float | None:
        """Their score."""
        return self._score.value if self._score else None

    @property
    def val_loss(self) -> float:
        """Their score if it is a validation loss, and otherwise infinity."""
        is_loss = self.objective.is_validation_loss
        return self.value if is_loss and self.value is not None else math.inf

    @property
    def _score(self) -> Score | None:
        return self._standing.best_score if self._standing else None

    def _new_standing(self, run: LiveRun | None) -> Standing:
        run_config: dict[str, Any] = {}
        run_id = None
        if run is not None:
            run_config = run.info.config
            if self._own_objective is not None:
                run.propose(self._own_objective, settle=True)
            if self._in_run_folder or self.path is None:
                self.path = best_folder(run.info.path)
            else:
                run.note_best_folder(self.path)
                run_id = run.info.id
        if self.path is None:
            raise ValueError("BestCheckpoint needs a path, or a Reporter in its chain")
        # Read at the first save, since adapters may be added after the run has started.
        config = functools.cache(lambda: self._adapter_config(run_config))
        writes = get_rank() == 0
        return Standing(BestWeights(self._weights, self.path, config, writes=writes, run_id=run_id))

    def _adapter_config(self, run_config: dict[str, Any]) -> dict[str, Any]:
        derived = derive_adapter_config(self._weights)
        if self._config is None:
            return run_config | derived
        plain = plain_config(self._config)
        return {**derived, **Masker(plain).settings(plain)}

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        """Save the weights if this validation is the best yet, then pass the report on."""
        if self._take(val_info) is not None and self._run is not None:
            self._run.propose(self.objective)
        super().on_val_loss_report(val_info)
