"""Callbacks that protect a run. They chain through `wrapped_callback`, like any other.

A guard passes each report down the chain before it raises `StopTraining`, so the report that ended
the run is on record wherever the reporter stands. In a job, give every rank the same losses.


What the guards share: a place in a chain of callbacks, and an objective to go by.
"""

import functools
import math
import os
import weakref
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mlx_report.callbacks.chaining import find_chain_links
from mlx_report.callbacks.live_run import LiveRun, open_run_at
from mlx_report.callbacks.protection.adapter_config import derive_adapter_config
from mlx_report.callbacks.protection.best_weights import BestWeights
from mlx_report.callbacks.protection.divergence import stop_if_not_finite, stop_if_spoiled
from mlx_report.callbacks.protection.late_scores import LateScores
from mlx_report.callbacks.protection.monitoring import Patience, Standing
from mlx_report.runs.best import Score, get_best_folder
from mlx_report.runs.records import RunInfo
from mlx_report.utils.arrays import to_number
from mlx_report.utils.config import flatten_config, to_json_config
from mlx_report.utils.messages import warn
from mlx_report.utils.metrics import (
    VALIDATION_LOSS,
    Mode,
    MonitoredMetric,
    find_loss_key,
    find_monitor_candidates,
    is_training_key,
)
from mlx_report.utils.ranks import get_rank
from mlx_report.utils.system.secrets import Masker
from mlx_report.utils.training_callback import (
    StopTraining,
    TrainingCallback,
    get_exit_status,
    iter_callbacks,
)
from mlx_report.utils.weights import TrainedWeights, as_module

_keepers: weakref.WeakSet["BestCheckpoint"] = weakref.WeakSet()


class Guard(TrainingCallback):
    """A callback that protects a run. It may wrap its reporter, be wrapped by it, or have none."""

    _hook = "on_val_loss_report"  # the one that feeds it

    def __init__(self, wrapped_callback: TrainingCallback | None) -> None:
        self.wrapped_callback = wrapped_callback
        self._run: LiveRun | None = None
        self._fed = self._found_key = self._complained = False
        self._steps_logged: set[int] = set()
        self._stop: tuple[int, StopTraining] | None = None  # raised at a step, and not yet ignored
        for link in find_chain_links(wrapped_callback)[:1]:
            link.tell_of_runs(self.on_run_start)

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        """Pass the report on."""
        if self.wrapped_callback is not None:
            self.wrapped_callback.on_train_loss_report(train_info)

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        """Pass the report on."""
        if self.wrapped_callback is not None:
            self.wrapped_callback.on_val_loss_report(val_info)

    def on_run_start(self, info: RunInfo) -> None:
        """Called by a `Reporter` in the same chain. A new run starts the guard afresh."""
        run = open_run_at(info.path)
        if run is not None and run is not self._run:
            self._run, self._steps_logged = run, set()
            self._fed = self._found_key = self._complained = False
            self._stop = None
            run.observers.append(self._note_logged)
            run.closers.append(self._complain_if_unfed)
            self._begin(run)

    def _begin(self, run: LiveRun) -> None:
        """Start afresh or, if the run is resumed, pick up where it was."""

    def _key_among(self, keys: Mapping[str, Any]) -> str:
        """The key that the guard needs, given those of a report."""
        raise NotImplementedError

    def _read(self, report: Mapping[str, Any]) -> tuple[str, float] | None:
        """The guard's key and its value. If the first reports lack it, that is said once."""
        for link in find_chain_links(self.wrapped_callback)[:1]:
            link.ensure_started()
        if self._run is not None:
            self._note_training_went_on(self._run.last_step)
        self._fed, values = True, flatten_config(report, separator="/")
        if (key := self._key_among(values)) in values:
            self._found_key = True
            return key, float(to_number(values[key]))
        if not self._found_key:
            seen = ", ".join(name for name in values if name != "iteration")
            self._complain(f"needs {key!r}, and a report has only: {seen}. monitor= names another")
        return None

    def _note_stop(self, stop: StopTraining) -> None:
        """Record a stop on the run, in case the trainer catches the exception."""
        if self._run is not None and self._run.guard_outcome is None:
            self._run.guard_outcome = get_exit_status(stop)
            self._stop = (self._run.last_step, stop)

    def _note_training_went_on(self, step: int) -> None:
        if self._run is None or self._stop is None:
            return
        stop_step, stop = self._stop
        if step > stop_step:
            self._stop = None
            reason = (
                f"{type(self).__name__} raised StopTraining at step {stop_step:,}, but it was "
                f"caught and training continued: {stop}"
            )
            self._run.guard_outcome = ("finished", reason)
            warn(reason)

    def _note_logged(self, step: int, values: dict[str, float]) -> None:
        if self._stop is not None and any(map(is_training_key, values)):
            self._note_training_went_on(step)
        # A hook's report is journalled before it gets here, so one such step proves nothing.
        if not (self._fed or self._complained) and self._key_among(values) in values:
            self._steps_logged.add(step)
            if len(self._steps_logged) > 1:
                self._complain_if_unfed()

    def _complain_if_unfed(self) -> None:
        if not self._fed and self._run is not None and self._run.last_step >= 0:
            self._complain(
                f"has had no report, and protects nothing. It is fed by {self._hook}(), not by "
                "log(); a Protector sees both"
            )

    def _complain(self, problem: str) -> None:
        if not self._complained:
            self._complained = True
            warn(f"{type(self).__name__} {problem}")


class ObjectiveGuard(Guard):
    """A guard that goes by its own `monitor` and `mode`, or else by its run's objective."""

    def __init__(
        self, wrapped_callback: TrainingCallback | None, monitor: str | None, mode: str | None
    ) -> None:
        self._own_objective = MonitoredMetric.from_arguments(
            monitor or (mode and VALIDATION_LOSS.key), mode
        )
        self._recognised: MonitoredMetric | None = None
        self._standing: Standing | None = None
        self._late_scores = LateScores()
        self._steps: tuple[int, int] | None = None  # of the first and the latest validation
        super().__init__(wrapped_callback)

    @property
    def objective(self) -> MonitoredMetric:
        """The `key` and `mode` that it goes by."""
        of_run = self._run.objective if self._run else None
        return self._own_objective or of_run or self._recognised or VALIDATION_LOSS

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        """Note how far training has come, and pass the report on."""
        super().on_train_loss_report(train_info)
        if train_info.get("iteration") is not None:
            step = self._stored_step(train_info, int(to_number(train_info["iteration"])))
            self._late_scores.note_training_thread()
            self._late_scores.note_training(step, position=step)

    def _key_among(self, keys: Mapping[str, Any]) -> str:
        if self._fed and not self._found_key:
            self._recognised = next(iter(find_monitor_candidates(keys)), None)
        return self.objective.key

    def _new_standing(self, run: LiveRun | None) -> Standing:
        raise NotImplementedError

    def _begin(self, run: LiveRun) -> None:
        self._standing = self._new_standing(run)
        self._late_scores = LateScores()
        if run.resumed:
            self._standing.resume(run, self._own_objective or run.objective)

    def _take(self, val_info: dict[str, Any]) -> Standing | None:
        """How the training stands after a validation. None if that lacks the objective."""
        found, step = self._read(val_info), int(to_number(val_info.get("iteration", 0)))
        is_new_training = self._is_new_training(step)
        if is_new_training:
            self._late_scores = LateScores()
        if is_new_training or self._standing is None:
            self._standing = self._new_standing(None)
        if found is None:
            return None
        step = self._stored_step([found[0]], step)
        score = Score(self.objective, step, found[1])
        if "iteration" in val_info and self._is_late(step):
            self._standing.take_late(score, doubted_step=self._late_scores.assumed_step)
        else:
            if self._run is not None:
                self._run.journal.repair()  # The folder may have been moved.
            self._standing.take(score)
        return self._standing

    def _stored_step(self, keys: Collection[str], step: int) -> int:
        """Return the step as the run has it, which differs once the trainer's has restarted."""
        return step if self._run is None else self._run.steps.stored_step(keys, step)

    def _is_late(self, step: int) -> bool:
        done = self._late_scores.training_step or 0
        # A guard sees only some steps, so training may be past the last that it knows of.
        return self._late_scores.is_late(step, position=None, done=done)

    def _is_new_training(self, step: int) -> bool:
        """Without a reporter, only a return to the first step shows that training began anew."""
        first, last = self._steps or (step, step)
        anew = step <= first < last and (self._run is None or self._run.finished)
        self._steps = (step if anew else first, step)
        return anew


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
            warn(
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
        return same_run or self in iter_callbacks(keeper) or keeper in iter_callbacks(self)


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
        return self._monitor or find_loss_key(keys, "train") or "train_loss"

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
                self.path = get_best_folder(run.info.path)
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
        plain = to_json_config(self._config)
        return {**derived, **Masker(plain).mask_settings(plain)}

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        """Save the weights if this validation is the best yet, then pass the report on."""
        if self._take(val_info) is not None and self._run is not None:
            self._run.propose(self.objective)
        super().on_val_loss_report(val_info)
