"""Guards: the callbacks `EarlyStopping`, `DivergenceGuard` and `BestCheckpoint`.

They chain through `wrapped_callback`, like any other callback. A guard passes each report down the
chain before it raises `StopTraining`, so the report that ended the run is recorded wherever the
reporter is in the chain. In a distributed job, give every rank the same losses.
"""

import functools
import math
import os
import weakref
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mlx_report.callbacks.chaining import find_chain_links
from mlx_report.callbacks.live_run import LiveRun, find_open_run
from mlx_report.callbacks.protection.adapter_config import derive_adapter_config
from mlx_report.callbacks.protection.best_weights import BestWeights
from mlx_report.callbacks.protection.divergence import (
    stop_if_loss_not_finite,
    stop_if_weights_not_finite,
)
from mlx_report.callbacks.protection.late_scores import LateScoreDetector
from mlx_report.callbacks.protection.monitoring import MetricMonitor, Patience
from mlx_report.runs.best import MonitoredScore, get_best_folder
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

# Lets `EarlyStopping` say where the best weights are.
_best_checkpoints: weakref.WeakSet["BestCheckpoint"] = weakref.WeakSet()


class Guard(TrainingCallback):
    """The base of callbacks that watch one metric, and warn if they never receive it.

    A guard may wrap its reporter, be wrapped by it, or have none.
    """

    _hook_name = "on_val_loss_report"  # the hook through which it receives its metric

    def __init__(self, wrapped_callback: TrainingCallback | None) -> None:
        self.wrapped_callback = wrapped_callback
        self._run: LiveRun | None = None
        self._reset_state()
        links = find_chain_links(wrapped_callback)
        if links:
            links[0].add_start_listener(self.on_run_start)

    def _reset_state(self) -> None:
        self._was_called = False
        self._has_seen_key = False
        self._has_warned = False
        self._steps_logged: set[int] = set()
        # The metric that reports have lacked, the step of the first, and the keys that they had.
        self._missing_key: str | None = None
        self._step_without_key: Any = None
        self._other_keys: dict[str, None] = {}
        # A stop that this guard raised, with its step, until training is seen to continue.
        self._pending_stop: tuple[int, StopTraining] | None = None

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        """Pass the report to the wrapped callback."""
        if self.wrapped_callback is not None:
            self.wrapped_callback.on_train_loss_report(train_info)

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        """Pass the report to the wrapped callback."""
        if self.wrapped_callback is not None:
            self.wrapped_callback.on_val_loss_report(val_info)

    def on_run_start(self, info: RunInfo) -> None:
        """Reset the guard and attach it to a new run. A `Reporter` in the chain calls this."""
        run = find_open_run(info.path)
        if run is None or run is self._run:
            return
        self._run = run
        self._reset_state()
        run.observers.append(self._observe_report)
        run.finish_callbacks += [self._warn_if_never_called, self._warn_if_key_is_missing]
        self._prepare_for_run(run)

    def _prepare_for_run(self, run: LiveRun) -> None:
        """Reset a subclass's state or, if the run is resumed, restore it."""

    def _choose_key(self, values: Mapping[str, Any]) -> str:
        """Return the key of the metric to watch, given a report. The report may lack it."""
        raise NotImplementedError

    def _read_metric(self, report: Mapping[str, Any]) -> tuple[str, float] | None:
        """Return the watched metric's key and value, or None if the report lacks it.

        This starts a wrapped reporter, and warns once if the metric has never been reported.
        """
        links = find_chain_links(self.wrapped_callback)
        if links:
            links[0].ensure_started()
        if self._run is not None:
            self._warn_if_stop_was_ignored(self._run.last_step)
        values = flatten_config(report, separator="/")
        self._was_called = True
        key = self._choose_key(values)
        if key in values:
            self._has_seen_key = True
            return key, float(to_number(values[key]))
        if not (self._has_seen_key or self._has_warned):
            self._record_missing_key(key, values)
        return None

    def _record_missing_key(self, key: str, values: Mapping[str, Any]) -> None:
        """Warn once a whole step has lacked the metric. Each validation set may have a report."""
        self._other_keys |= dict.fromkeys(name for name in values if name != "iteration")
        step = values.get("iteration")
        if self._missing_key is None:
            self._step_without_key = step
        self._missing_key = key
        is_same_step = step is not None and step == self._step_without_key
        if self._run is None or not is_same_step:
            self._warn_if_key_is_missing()

    def _warn_if_key_is_missing(self) -> None:
        if self._missing_key is not None and not self._has_seen_key:
            self._warn_once(
                f"monitors {self._missing_key!r}, but the reports contain only: "
                f"{', '.join(self._other_keys)}. Choose one of these with monitor="
            )

    def _record_stop(self, stop: StopTraining) -> None:
        """Record a stop on the run, in case the trainer catches the exception."""
        if self._run is not None and self._run.guard_outcome is None:
            self._run.guard_outcome = get_exit_status(stop)
            self._pending_stop = (self._run.last_step, stop)

    def _warn_if_stop_was_ignored(self, step: int) -> None:
        """Warn, and correct the run's outcome, if training has gone past this guard's stop."""
        if self._run is None or self._pending_stop is None:
            return
        stop_step, stop = self._pending_stop
        if step > stop_step:
            self._pending_stop = None
            reason = (
                f"{type(self).__name__} raised StopTraining at step {stop_step:,}, but it was "
                f"caught and training continued: {stop}"
            )
            self._run.guard_outcome = ("finished", reason)
            warn(reason)

    def _observe_report(self, step: int, values: dict[str, float]) -> None:
        """Check a logged report for an ignored stop, or for a metric that bypasses the guard."""
        if self._pending_stop is not None and any(map(is_training_key, values)):
            self._warn_if_stop_was_ignored(step)
        if self._was_called or self._has_warned:
            return
        if self._choose_key(values) in values:
            self._steps_logged.add(step)
            # A hook's report is logged before it reaches the guard, so one step proves nothing.
            if len(self._steps_logged) > 1:
                self._warn_if_never_called()

    def _warn_if_never_called(self) -> None:
        if not self._was_called and self._run is not None and self._run.last_step >= 0:
            self._warn_once(
                "has received no reports, so it protects nothing. It is called through "
                f"{self._hook_name}(), not log(). Use a Protector, which handles both"
            )

    def _warn_once(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"{type(self).__name__} {problem}")


class MetricGuard(Guard):
    """A guard that follows a validation metric: its own `monitor`, or else the run's."""

    def __init__(
        self, wrapped_callback: TrainingCallback | None, monitor: str | None, mode: str | None
    ) -> None:
        if mode and not monitor:
            monitor = VALIDATION_LOSS.key
        self._explicit_metric = MonitoredMetric.from_arguments(monitor or None, mode)
        self._inferred_metric: MonitoredMetric | None = None
        self._metric_monitor: MetricMonitor | None = None
        self._late_scores = LateScoreDetector()
        self._validation_steps: tuple[int, int] | None = None  # the first and the latest
        super().__init__(wrapped_callback)

    @property
    def objective(self) -> MonitoredMetric:
        """The monitored metric, with its `key` and `mode`."""
        run_metric = self._run.objective if self._run else None
        return self._explicit_metric or run_metric or self._inferred_metric or VALIDATION_LOSS

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        """Pass the report to the wrapped callback, and record how far training has come."""
        super().on_train_loss_report(train_info)
        if train_info.get("iteration") is not None:
            step = self._get_stored_step(train_info, int(to_number(train_info["iteration"])))
            self._late_scores.record_training_thread()
            self._late_scores.record_training_report(step, position=step)

    def _choose_key(self, values: Mapping[str, Any]) -> str:
        if self._was_called and not self._has_seen_key:
            self._inferred_metric = next(iter(find_monitor_candidates(values)), None)
        return self.objective.key

    def _create_monitor(self, run: LiveRun | None) -> MetricMonitor:
        """Return a `MetricMonitor` for a new training. `run` is None if no reporter started it."""
        raise NotImplementedError

    def _prepare_for_run(self, run: LiveRun) -> None:
        self._metric_monitor = self._create_monitor(run)
        self._late_scores = LateScoreDetector()
        if run.is_resumed:
            self._metric_monitor.resume(run, self._explicit_metric or run.objective)

    def _record_validation(self, val_info: dict[str, Any]) -> MetricMonitor | None:
        """Give a validation's score to the monitor, and return the monitor.

        Returns None if the validation lacks the monitored metric.
        """
        metric = self._read_metric(val_info)
        iteration = val_info.get("iteration")
        step = 0 if iteration is None else int(to_number(iteration))
        is_new_training = self._detect_new_training(step)
        if is_new_training:
            self._late_scores = LateScoreDetector()
        if is_new_training or self._metric_monitor is None:
            self._metric_monitor = self._create_monitor(None)
        if metric is None:
            return None
        key, value = metric
        step = self._get_stored_step([key], step)
        score = MonitoredScore(self.objective, step, value)
        if iteration is not None and self._is_late(step):
            self._metric_monitor.record_late_score(
                score, suspect_step=self._late_scores.assumed_step
            )
        else:
            if self._run is not None:
                self._run.journal.repair()  # The folder may have been moved.
            self._metric_monitor.record_score(score)
        return self._metric_monitor

    def _get_stored_step(self, keys: Collection[str], step: int) -> int:
        """Return the run's step for a trainer's. They differ once the trainer's has restarted."""
        return step if self._run is None else self._run.steps.get_stored_step(keys, step)

    def _is_late(self, step: int) -> bool:
        """Record a score's step, and return whether the model has been trained past it."""
        steps_done = self._late_scores.training_step or 0
        # A guard sees only some steps, so training may be past the last that it knows of.
        return self._late_scores.check_late(step, position=None, steps_done=steps_done)

    def _detect_new_training(self, step: int) -> bool:
        """Record a validation's step, and return whether it begins another training.

        Without an open run, the only sign of that is a return to the first step.
        """
        first_step, last_step = self._validation_steps or (step, step)
        has_open_run = self._run is not None and not self._run.is_finished
        is_new = step <= first_step < last_step and not has_open_run
        if is_new:
            first_step = step
        self._validation_steps = (first_step, step)
        return is_new


class EarlyStopping(MetricGuard):
    """Raises `StopTraining` when the monitored metric no longer improves.

    If the trainer catches the exception and continues, there is a warning, which also becomes the
    run's `reason`. In a resumed run, the count continues from the step of the resume.

    Args:
        patience: Stop after this many validations in a row without improvement.
        min_delta: How much a score must beat the best by to count as an improvement.
        wrapped_callback: The next callback in the chain.
        monitor: The metric's key. By default the reporter's, or else the validation loss.
        mode: "min" or "max". Needed only if it cannot be inferred from the metric's name.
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

    def _create_monitor(self, run: LiveRun | None) -> MetricMonitor:
        if run is not None and self._explicit_metric is not None:
            run.propose_metric(self._explicit_metric)
        self._patience.reset()
        return MetricMonitor(patience=self._patience)

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        """Count the validation, and raise `StopTraining` if patience has run out."""
        monitor = self._record_validation(val_info)
        super().on_val_loss_report(val_info)
        if monitor is None:
            return
        try:
            monitor.patience.stop_if_exhausted()
        except StopTraining as stop:
            self._record_stop(stop)
            # Only mlx-lm, or a trainer modelled on it, reports `val_time`.
            is_mlx_lm = "val_time" in val_info
            run = self._run
            saves_at_stop = run is not None and (run.saves_at_stop or run.journal.header.launcher)
            if is_mlx_lm and not saves_at_stop:
                self._warn_final_save_skipped()
            raise

    def _warn_final_save_skipped(self) -> None:
        """Warn that the trainer will not save, and say where the weights are."""
        if get_rank() != 0:
            return
        folders = [
            checkpoint.path
            for checkpoint in _best_checkpoints
            if checkpoint.step is not None and self._guards_same_training(checkpoint)
        ]
        if folders:
            advice = f"The best weights are in {folders[0]}"
        else:
            advice = (
                "The latest weights are only in memory: save the model now, or chain a "
                "BestCheckpoint"
            )
        warn(f"stopping early, which skips the trainer's final save. {advice}")

    def _guards_same_training(self, other: "BestCheckpoint") -> bool:
        if self._run is not None and self._run is other._run:
            return True
        return self in iter_callbacks(other) or other in iter_callbacks(self)


class DivergenceGuard(Guard):
    """Stops training as `diverged` when the training loss or a weight is NaN or infinite.

    Args:
        model: The model whose trainable weights to check. Without it, only the loss is checked.
        wrapped_callback: The next callback in the chain.
        monitor: The loss's key. By default `train_loss`, or another common name for it.
    """

    _hook_name = "on_train_loss_report"

    def __init__(
        self,
        model: Any = None,
        *,
        wrapped_callback: TrainingCallback | None = None,
        monitor: str | None = None,
    ) -> None:
        self.model = None if model is None else as_module(model)
        self._loss_key = monitor
        super().__init__(wrapped_callback)

    def _choose_key(self, values: Mapping[str, Any]) -> str:
        return self._loss_key or find_loss_key(values, "train") or "train_loss"

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        """Pass the report to the wrapped callback, then `check` its loss."""
        metric = self._read_metric(train_info)
        super().on_train_loss_report(train_info)
        loss = 0.0 if metric is None else metric[1]
        self.check(train_info.get("iteration"), loss)

    def check(self, step: Any, loss: Any = 0.0) -> None:
        """Raise `StopTraining` if training has diverged. Call it before you save."""
        self._was_called = True
        step = None if step is None else to_number(step)
        try:
            stop_if_loss_not_finite(to_number(loss), step)
            if self.model is not None:
                stop_if_weights_not_finite(self.model, step)
        except StopTraining as stop:
            self._record_stop(stop)
            raise


class BestCheckpoint(MetricGuard):
    """Saves the weights of the best validation, on rank 0, without a frozen base model.

    If a run is resumed from a step before its best weights, they are moved to a folder whose name
    ends in `-rolled-back-<step>`.

    Args:
        model: The model that is being trained.
        path: The folder. With a `Reporter` in the chain, the default is `best` in the run's folder.
        config: Saved as `adapter_config.json`. By default, the reporter's. For a model of mlx-lm,
            the settings that it needs to load the folder are added from the model.
        wrapped_callback: The next callback in the chain.
        monitor: The metric's key. By default the reporter's, or else the validation loss.
        mode: "min" or "max". Needed only if it cannot be inferred from the metric's name.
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
        self._uses_run_folder = path is None
        self._weights = TrainedWeights(self.model)
        _best_checkpoints.add(self)
        super().__init__(wrapped_callback, monitor, mode)

    @property
    def step(self) -> int | None:
        """The step of the saved weights, or None if there are none."""
        return self._best_score.step if self._best_score else None

    @property
    def value(self) -> float | None:
        """The score of the saved weights, or None if there are none."""
        return self._best_score.value if self._best_score else None

    @property
    def val_loss(self) -> float:
        """The score of the saved weights if it is a validation loss, and otherwise infinity."""
        is_loss = self.objective.is_validation_loss
        return self.value if is_loss and self.value is not None else math.inf

    @property
    def _best_score(self) -> MonitoredScore | None:
        return self._metric_monitor.best_score if self._metric_monitor else None

    def _create_monitor(self, run: LiveRun | None) -> MetricMonitor:
        run_id = None
        if run is not None:
            if self._explicit_metric is not None:
                run.propose_metric(self._explicit_metric, final=True)
            if self._uses_run_folder or self.path is None:
                self.path = get_best_folder(run.info.path)
            else:
                run.record_best_folder(self.path)
                run_id = run.info.id
        if self.path is None:
            raise ValueError("BestCheckpoint needs a path, or a Reporter in its chain")
        best_weights = BestWeights(
            weights=self._weights,
            folder=self.path,
            # Built at the first save, since adapters may be added after the run has started.
            get_config=functools.cache(lambda: self._build_adapter_config(run)),
            is_writer=get_rank() == 0,
            run_id=run_id,
        )
        return MetricMonitor(best_weights)

    def _build_adapter_config(self, run: LiveRun | None) -> dict[str, Any]:
        """Return the contents of `adapter_config.json`.

        The settings read from the model override the run's config, but not an explicit `config`.
        """
        derived = derive_adapter_config(self._weights)
        if self._config is None:
            return derived if run is None else run.info.config | derived
        config = to_json_config(self._config)
        return {**derived, **Masker(config).mask_settings(config)}

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        """Save the weights if this validation is the best yet, then pass the report on."""
        monitor = self._record_validation(val_info)
        if monitor is not None and self._run is not None:
            self._run.propose_metric(self.objective)
        super().on_val_loss_report(val_info)
