"""`Protection`: the best weights, stop conditions and checkpoints of one training.

It does not run the loop. A `Protector` or a launcher calls it between the steps.
"""

import contextlib
import functools
import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from mlx_report.callbacks.protection.adapter_config import derive_adapter_config
from mlx_report.callbacks.protection.best_weights import BestWeights
from mlx_report.callbacks.protection.checkpoints import (
    TrainingState,
    load_checkpoint,
    roll_back_files,
    save_checkpoint,
    swap_in_best_weights,
)
from mlx_report.callbacks.protection.divergence import stop_if_weights_not_finite
from mlx_report.callbacks.protection.late_scores import LateScoreDetector
from mlx_report.callbacks.protection.monitoring import MetricMonitor, Patience, ScoreReader
from mlx_report.callbacks.protection.resuming import ResumePoint
from mlx_report.callbacks.protection.session import RunSession
from mlx_report.callbacks.protection.stop_conditions import StopConditions
from mlx_report.callbacks.protection.training_state import OptimizerState
from mlx_report.callbacks.reporter import Reporter
from mlx_report.runs import events
from mlx_report.runs.best import MonitoredScore, get_best_folder
from mlx_report.runs.checkpoints import Trial, get_checkpoint_folder, list_checkpoints
from mlx_report.runs.migrations import read_frozen_checksums
from mlx_report.utils.files import remove_path
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.metrics import MonitoredMetric, is_training_key
from mlx_report.utils.random_state import RandomStates, preserve_random_state
from mlx_report.utils.training_callback import StopTraining
from mlx_report.utils.weights import SAVE_ERRORS, TrainedWeights, describe_save_error

# A `sys.audit` event that is raised after each step, with the step's number.
STEP_EVENT = "mlx_report.step"
# A user's loop gets a checkpoint this often, however few steps it has done.
SAVE_SECONDS = 300.0
# Steps with this many reports each are probably epochs, so `save_every` then counts the reports.
_MIN_REPORTS_IN_EPOCH = 10

# Cached, since it is called for every report.
_is_training_key_cached = functools.lru_cache(maxsize=1024)(is_training_key)


@dataclass(frozen=True, kw_only=True)
class ProtectionPolicy:
    """When to save and when to stop. The defaults are safe for any loop.

    Attributes:
        save_every: The number of steps between checkpoints.
        early_stop: Stop after this many validations without improvement.
        max_minutes: Stop after this much training.
        keep_best: Whether to save the best weights.
        is_user_loop: The user wrote the loop, so a step may be an epoch, and a score may be logged
            after training has moved on.
        keeps_checkpoints: Whether checkpoints are written to disk.
        steps_per_update: The number of steps over which gradients accumulate. A trainer does not
            expose pending gradients, so checkpoints wait for an optimizer update.
        frozen_weights_can_change: Whether training may modify arrays that are not trainable.
        validates_saved_weights: A step's score is of exactly the weights in its checkpoint.
        adapter_config: Saved beside the weights. By default, the reporter's config.
    """

    save_every: int | None
    early_stop: int | None
    max_minutes: float | None
    keep_best: bool
    is_user_loop: bool = False
    keeps_checkpoints: bool = True
    steps_per_update: int = 1
    frozen_weights_can_change: bool = True
    validates_saved_weights: bool = False
    adapter_config: dict[str, Any] | None = None


class Protection:
    """Starts a reporter, watches what it logs, and saves or stops the training when due.

    Args:
        model: The model in training.
        optimizer: Its optimizer, or a list or dict of them.
        reporter: The reporter to start.
        session: Handles signals, and agreement among the ranks.
        policy: When to save and when to stop.
        point: The checkpoint to resume from, or None for a new run.
        loop_state: Returns the loop's own parts of a checkpoint, by name.

    Attributes:
        step: The number of steps done.
        first_step: The number of steps that were done before this process began.
        restored_state: The parts of the checkpoint that it resumed from. Empty for a new run.
        config: What is saved beside the weights as `adapter_config.json`.
        trial: The run's name and config. If it is set, each checkpoint stores it.

    Raises:
        UsageError: The checkpoint is of another model. The run is then untouched.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        reporter: Reporter,
        session: RunSession,
        policy: ProtectionPolicy,
        point: ResumePoint | None,
        loop_state: Callable[[], dict[str, Any]],
    ) -> None:
        self._model = model
        self._session = session
        self._resume_point = point
        self._policy = policy
        self._get_loop_state = loop_state
        self._log_dir = reporter.chain_link.settings.log_dir
        self._weights = TrainedWeights(model, frozen_can_change=policy.frozen_weights_can_change)
        self._optimizer = OptimizerState(optimizer)
        self.restored_state: dict[str, Any] = {}
        self.trial: Trial | None = None
        self.step = 0
        self._highest_logged_step = 0
        # A resume can repeat a validation, which must count only once toward patience.
        self._last_counted_step = -1
        self._is_checkpoint_due = False
        self._has_ended = False
        self._is_in_step = False
        self._late_scores = LateScoreDetector()
        self._late_scores.record_training_thread()
        self._has_trained_in_step = False
        self._updates_before_step: list[Any] = []
        if point is None:
            reporter.start()
        else:
            self._restore_checkpoint(load_checkpoint(point.folder, point.step, session.group))
            reporter.start(resume=point.run, step=max(point.step, self._highest_logged_step))
        self.first_step = self.step
        self.run = reporter.chain_link.ensure_started()
        self.run.steps.load_state_dict(self.restored_state.get("steps", {}))
        self._mark_saved()
        self.config = policy.adapter_config or self.run.info.config
        if policy.is_user_loop:
            self.config = self.config | derive_adapter_config(self._weights)
        self._set_up_monitor(point)
        self.score_reader = ScoreReader(self.run)
        self.stop_conditions = StopConditions(model, self.monitor.patience, policy.max_minutes)
        self.run.observers.append(self._observe_report)

    def close(self) -> None:
        """Stop watching the run's reports."""
        if self._observe_report in self.run.observers:
            self.run.observers.remove(self._observe_report)

    def _restore_checkpoint(self, state: TrainingState) -> None:
        """Load a checkpoint into the model, the optimizer and this object's counters."""
        saved = state.parts["protector"]
        base = read_frozen_checksums(saved, self._weights.frozen(), self._weights.base)
        mismatch = self._weights.find_mismatch(state.weights, base)
        if mismatch:
            raise UsageError(f"cannot resume from step {state.step:,}: {mismatch}")
        self._load_weights_and_optimizer(state)
        self._last_counted_step = saved["counted_step"]
        self._highest_logged_step = saved.get("highest_logged", 0)
        self.step = state.step
        self.restored_state = state.parts
        self._late_scores.load_state_dict(saved.get("late_scores", {}))
        if saved.get("has_partial_step"):
            warn(
                f"the checkpoint also holds part of step {self.step + 1:,}, which is trained "
                "again, so the resume is not exact"
            )

    def _load_weights_and_optimizer(self, state: TrainingState) -> None:
        self._model.load_weights(list(state.weights.items()), strict=False)
        self._optimizer.load_state_dict(state.optimizer)

    def reload_checkpoint(self) -> None:
        """Undo changes to the weights and the optimizer since the resume. Every rank must call."""
        point = self._resume_point
        if point is not None:
            state = load_checkpoint(point.folder, point.step, self._session.group)
            self._load_weights_and_optimizer(state)

    def _set_up_monitor(self, point: ResumePoint | None) -> None:
        """Create the best weights and the patience, and restore them if the run is resumed."""
        run = self.run
        self._best_weights = BestWeights(
            weights=self._weights,
            folder=get_best_folder(run.info.path),
            get_config=lambda: self.config,
            is_writer=run.info.rank == 0,
        )
        if point is not None and point.folder is not None:
            # A loop over epochs validates its last batch after the checkpoint of that batch.
            kept_step = point.step if "epochs" in self.restored_state else None
            roll_back_files(point.folder, self._best_weights, kept_step=kept_step)
        patience = Patience(self._policy.early_stop or math.inf)
        best_weights = self._best_weights if self._policy.keep_best else None
        self.monitor = MetricMonitor(best_weights, patience)
        if run.is_resumed:
            self.monitor.resume(run, run.objective, self.restored_state.get("patience"))
        if self.restored_state:
            metric = _serialize_metric(run.objective)
            saved_metric = self.restored_state["protector"].get("objective", metric)
            if saved_metric != metric:
                patience.reset()

    def _observe_report(self, step: int, values: dict[str, float]) -> None:
        """Check a report's loss and score, just before it is written to the journal."""
        if step > self._highest_logged_step:
            self._highest_logged_step = step
            self._unsaved_reports += 1
        self.stop_conditions.record_report(step, values)
        is_training = self._policy.is_user_loop and any(map(_is_training_key_cached, values))
        score = self.score_reader.read_score(step, values)
        if score is not None:
            self._record_score(score, is_late=self._is_late(step, is_training=is_training))
        if is_training:
            self._has_trained_in_step = True
            self._late_scores.record_training_report(step, self._position)

    @property
    def _position(self) -> int:
        """The step in progress, or else the last one done."""
        return self.step + 1 if self._is_in_step else self.step

    def _is_late(self, step: int, *, is_training: bool) -> bool:
        """Record a score's step, and return whether the model has been trained past it."""
        if not self._policy.is_user_loop:  # A launcher validates between its steps.
            return False
        if is_training and self._late_scores.training_step is None:
            self._late_scores.record_training_report(step, self._position)
        steps_done = self.step
        # Without a training report, a loop that counts from 0 would look one step late.
        if self._late_scores.training_step is not None and self._has_step_changed_weights():
            steps_done = self._position
        return self._late_scores.check_late(step, position=self._position, steps_done=steps_done)

    def _record_score(self, score: MonitoredScore, *, is_late: bool) -> None:
        """Count a score toward patience, and save the weights if they are the best."""
        if self.score_reader.has_metric_changed:
            self.monitor.reset()
            self._last_counted_step = -1
        # A validation of the final weights is an extra one, so patience must not count it.
        is_counted = score.step > self._last_counted_step and not self._has_ended
        if is_counted:
            self._last_counted_step = score.step
        if is_late:
            suspect_step = self._late_scores.assumed_step
            self.monitor.record_late_score(
                score, counts_for_patience=is_counted, suspect_step=suspect_step
            )
            return
        with self._session.without_peer_timeout():
            self.run.journal.repair()  # The folder may have been moved.
            self.monitor.record_score(score, counts_for_patience=is_counted)

    @contextlib.contextmanager
    def training_loop(self) -> Iterator[bool]:
        """Defer signals and start the time limit, for a block that runs the steps.

        A checkpoint's random states are restored only here, since code before the loop may draw
        random numbers.

        Yields:
            Whether the steps continue from a checkpoint.
        """
        with self._session.deferring_signals():
            self._has_ended = False
            self._late_scores.record_training_thread()
            self.stop_conditions.start_timer(self.step, self.run.clock.now)
            is_resuming = bool(self.restored_state) and self.step == self.first_step
            if is_resuming:
                RandomStates().load_state_dict(self.restored_state["random"])
            yield is_resuming

    def use_best_weights(self) -> contextlib.AbstractContextManager[int | None]:
        """Return a context in which the model has the best weights. Every rank must enter it.

        It yields their step, or None if there are none.
        """
        return swap_in_best_weights(self._model, self._best_weights.folder, self._session.group)

    def delete_best_weights(self) -> None:
        """Delete the folder of the best weights."""
        remove_path(self._best_weights.folder)

    def rescore_best_weights(self, validate: Callable[[int], None]) -> None:
        """Forget the scores so far, validate the best weights again, and save a checkpoint.

        This is for when the way of scoring has changed, so that old and new scores do not compare.

        Args:
            validate: Validates the model, and logs the result at the given step.
        """
        self.run.journal.append(events.Rescore())
        self.monitor.reset()
        counted_step = self._last_counted_step
        self._last_counted_step = -1
        with self.use_best_weights() as step:
            if step is not None:
                with preserve_random_state():
                    validate(step)
        self._last_counted_step = counted_step
        self._write_checkpoint()

    def stop_if_due(self, total: float) -> None:
        """Raise `StopTraining` after `total` steps, or if any rank has a reason to stop.

        Every rank must call this between steps. The ranks also agree here on an early checkpoint.
        """
        self._session.record_progress()
        if self.step >= total:
            raise StopTraining("", "finished")
        if self._is_at_optimizer_update():
            stop = self.stop_conditions.check(self.step)
            if self._session.vote(self.step, stop, wants_save=self._needs_early_checkpoint()):
                self._is_checkpoint_due = True

    def _needs_early_checkpoint(self) -> bool:
        """Return whether a loop with long steps, such as epochs, needs a checkpoint early."""
        save_every = self._policy.save_every
        unsaved_steps = self.step - self._saved_step
        if not (self._policy.is_user_loop and save_every and unsaved_steps):
            return False
        if self._unsaved_reports >= max(save_every, _MIN_REPORTS_IN_EPOCH * unsaved_steps):
            return True
        return time.monotonic() - self._saved_at >= SAVE_SECONDS

    def _mark_saved(self) -> None:
        self._saved_step = self.step
        self._saved_at = time.monotonic()
        self._unsaved_reports = 0

    def save_checkpoint_if_due(self, total: float) -> bool:
        """Save a checkpoint if one is due or this is the last update. Return whether it saved."""
        last_update = total - total % self._policy.steps_per_update
        if self._is_checkpoint_due or self.step == last_update:
            return self.save_checkpoint()
        return False

    def begin_step(self) -> None:
        """Record that a step of a user's loop begins. It may be abandoned, or log a late score."""
        self._has_trained_in_step = False
        self._updates_before_step = self._optimizer.get_update_counts()
        self._is_in_step = True

    def end_step(self) -> bool:
        """Count a finished step, and return whether a save is due.

        Raises:
            StopTraining: A save is due, but the weights are not finite.
        """
        self._is_in_step = False
        self.step += 1
        sys.audit(STEP_EVENT, self.step)
        if not self._policy.save_every or self.step % self._policy.save_every:
            return False
        stop_if_weights_not_finite(self._model, self.step)
        self._is_checkpoint_due = True
        return True

    def end_training(self, ending: StopTraining) -> None:
        """Record why training has stopped.

        Raises:
            StopTraining: Training diverged or the weights are not finite, so nothing may be saved.
        """
        self._has_ended = True
        try:
            if ending.status != "diverged":
                stop_if_weights_not_finite(self._model, self.step)
        except StopTraining as divergence:
            ending = divergence
        self._session.record_ending(ending)
        if ending.status == "diverged":
            raise ending from None

    def save_checkpoint(self, *, is_forced: bool = False) -> bool:
        """Save a checkpoint, unless gradients are pending or this process has done no step.

        Args:
            is_forced: Save even without a new step, since the loop's own state has moved on.

        Returns:
            Whether it tried to save.
        """
        if not self._is_at_optimizer_update():
            return False
        self._is_checkpoint_due = False
        if self.step <= self.first_step and not is_forced:
            return False
        self._write_checkpoint()
        return True

    def save_after_abandoned_step(self) -> None:
        """Save what can be saved when a step could not finish. Not for a job of several ranks.

        Raises:
            StopTraining: The weights are not finite.
        """
        checkpoints = list_checkpoints(self.run.info.path)
        if not self._has_step_changed_weights():
            is_saved = get_checkpoint_folder(self.run.info.path, self.step) in checkpoints
            if self.step > self.first_step and not is_saved:
                self._write_checkpoint()
        elif checkpoints:  # An exact resume is worth more than part of a step.
            warn(
                f"step {self.step + 1:,} had already changed the weights, so a resume goes back to "
                f"the checkpoint of step {int(checkpoints[-1].name):,}"
            )
        else:
            self._write_checkpoint(has_partial_step=True)

    def _has_step_changed_weights(self) -> bool:
        """Return whether the step in progress has logged training or updated the optimizer."""
        if not self._is_in_step:
            return False
        counts = zip(self._updates_before_step, self._optimizer.get_update_counts(), strict=True)
        return self._has_trained_in_step or any(bool(before != now) for before, now in counts)

    def _is_at_optimizer_update(self) -> bool:
        return self.step % self._policy.steps_per_update == 0

    def _write_checkpoint(self, *, has_partial_step: bool = False) -> None:
        """Check the weights, sync the journal, and write the checkpoint's files.

        Args:
            has_partial_step: The weights include part of the next step, so a resume is not exact.
        """
        stop_if_weights_not_finite(self._model, self.step)
        self.run.journal.append(events.Checkpoint(self.step))
        self.run.journal.sync()
        if not self._policy.keeps_checkpoints:
            return
        parts = self._get_loop_state() | {
            "random": RandomStates().state_dict(),
            "patience": self.monitor.patience.state_dict(),
            "steps": self.run.steps.state_dict(),
            "protector": {
                "counted_step": self._last_counted_step,
                "frozen": self._weights.base,
                "objective": _serialize_metric(self.run.objective),
                # In a loop over epochs, the logged steps differ from `self.step`.
                "highest_logged": self._highest_logged_step,
                "late_scores": self._late_scores.state_dict(),
                "has_partial_step": has_partial_step,
            },
        }
        if self.trial is not None:
            self.trial.learning_rates = self._optimizer.get_learning_rates()
        best = self.monitor.best_score if self._policy.validates_saved_weights else None
        state = TrainingState(
            step=self.step,
            weights=self._weights.get_arrays(),
            optimizer=self._optimizer.state_dict(),
            parts=parts,
            has_best_weights=best is not None and best.step == self.step,
            trial=self.trial,
        )
        with self.warn_on_save_error("a checkpoint"):
            save_checkpoint(self.run.info.path, state, self.config, self._session.group)
        self._mark_saved()

    @contextlib.contextmanager
    def warn_on_save_error(self, what: str) -> Iterator[None]:
        """Turn a failed save in the block into a warning, so that training continues.

        Args:
            what: What is being saved, such as "a checkpoint".
        """
        try:
            with self._session.without_peer_timeout():
                yield
        except SAVE_ERRORS as error:
            cause = describe_save_error(error)
            warn(f"cannot save {what} of step {self.step} in {self._log_dir}: {cause}")


def _serialize_metric(metric: MonitoredMetric | None) -> list[str]:
    return [] if metric is None else [metric.key, metric.mode]
