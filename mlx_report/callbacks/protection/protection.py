"""What protects one training. A loop calls it between its steps, and it calls no loop."""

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
    best_in_place,
    load_checkpoint,
    roll_back_to,
    save_checkpoint,
)
from mlx_report.callbacks.protection.divergence import stop_if_spoiled
from mlx_report.callbacks.protection.late_scores import LateScores
from mlx_report.callbacks.protection.monitoring import ObjectiveReader, Patience, Standing
from mlx_report.callbacks.protection.resuming import ResumePoint
from mlx_report.callbacks.protection.session import RunSession
from mlx_report.callbacks.protection.stop_conditions import Stops
from mlx_report.callbacks.protection.training_state import OptimizerState
from mlx_report.callbacks.reporter import Reporter
from mlx_report.runs import events
from mlx_report.runs.best import Score, get_best_folder
from mlx_report.runs.checkpoints import Trial, get_checkpoint_folder, list_checkpoints
from mlx_report.runs.migrations import read_frozen_checksums
from mlx_report.utils.files import remove_path
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.metrics import MonitoredMetric, is_training_key
from mlx_report.utils.random_state import RandomStates, preserve_random_state
from mlx_report.utils.training_callback import StopTraining
from mlx_report.utils.weights import SAVE_ERRORS, TrainedWeights, describe_save_error

STEP_EVENT = "mlx_report.step"  # An audit event, with the number of the step that is just done.
SAVE_SECONDS = 300.0  # An own loop is saved this often, however few steps it has done.
_REPORTS_IN_AN_EPOCH = 10  # With as many in each step, `save_every` counts the reports.

_is_training_key = functools.lru_cache(maxsize=1024)(is_training_key)  # Asked at every report.


@dataclass(frozen=True, kw_only=True)
class ProtectionPolicy:
    """The first four are a `Protector`'s arguments. The defaults of the rest fit any loop.

    Attributes:
        is_own_loop: The loop is the user's, so a step may be an epoch, and a score may be late.
        steps_per_update: A trainer keeps pending gradients to itself, so checkpoints wait for one.
        scores_its_checkpoints: A step's score is of the very weights of that step's checkpoint.
        adapter_config: Saved beside the weights. By default, the reporter's config.
    """

    save_every: int | None
    early_stop: int | None
    max_minutes: float | None
    keep_best: bool
    is_own_loop: bool = False
    keeps_checkpoints: bool = True
    steps_per_update: int = 1
    frozen_weights_can_change: bool = True
    scores_its_checkpoints: bool = False
    adapter_config: dict[str, Any] | None = None


class Protection:
    """Starts the reporter, from a checkpoint if there is a `point`, and sees all that it logs.

    Args:
        loop_state: Gives the parts of a checkpoint that are the loop's own, by name.

    Attributes:
        step: The number of steps done.
        saved: The parts of the checkpoint that it resumed from.
        trial: Stored in each checkpoint, if it is set.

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
        self._model, self._session, self._policy = model, session, policy
        self._loop_state, self._log_dir = loop_state, reporter.chain_link.settings.log_dir
        self._weights = TrainedWeights(model, frozen_can_change=policy.frozen_weights_can_change)
        self._optimizer = OptimizerState(optimizer)
        self.restored_state: dict[str, Any] = {}
        self.trial: Trial | None = None
        self.step = self._highest_logged = 0
        self._counted_step = -1  # A resume can repeat a validation, which must count only once.
        self._is_checkpoint_due = self._has_ended = False
        self._is_in_step = False
        self._late_scores = LateScores()
        self._late_scores.note_training_thread()
        self._has_trained_in_step = False
        self._updates_before_step: list[Any] = []
        if point is None:
            reporter.start()
        else:
            self._restore(load_checkpoint(point.folder, point.step, session.group))
            reporter.start(resume=point.run, step=max(point.step, self._highest_logged))
        self.first_step, self.run = self.step, reporter.chain_link.ensure_started()
        self.run.steps.load_state_dict(self.restored_state.get("steps", {}))
        self._note_saved()
        self.config = policy.adapter_config or self.run.info.config
        if policy.is_own_loop:
            self.config = self.config | derive_adapter_config(self._weights)
        self._open_standing(point)
        self.scores = ObjectiveReader(self.run)
        self.stop_conditions = Stops(model, self.monitor.patience, policy.max_minutes)
        self.run.observers.append(self._observe)

    def close(self) -> None:
        if self._observe in self.run.observers:
            self.run.observers.remove(self._observe)

    def _restore(self, state: TrainingState) -> None:
        own = state.parts["protector"]
        base = read_frozen_checksums(own, self._weights.frozen(), self._weights.base)
        if problem := self._weights.find_mismatch(state.weights, base):
            raise UsageError(f"cannot resume from step {state.step:,}: {problem}")
        self._model.load_weights(list(state.weights.items()), strict=False)
        self._optimizer.load_state_dict(state.optimizer)
        self._counted_step, self._highest_logged = own["counted_step"], own.get("highest_logged", 0)
        self.step, self.restored_state = state.step, state.parts
        self._late_scores.load_state_dict(own.get("late_scores", {}))
        if own.get("has_partial_step"):
            warn(
                f"the checkpoint also holds part of step {self.step + 1:,}, which is trained "
                "again, so the resume is not exact"
            )

    def _open_standing(self, point: ResumePoint | None) -> None:
        run = self.run
        self._best = BestWeights(
            self._weights,
            get_best_folder(run.info.path),
            lambda: self.config,
            writes=run.info.rank == 0,
        )
        if point is not None and point.folder is not None:
            roll_back_to(point.folder, self._best)
        patience = Patience(self._policy.early_stop or math.inf)
        self.monitor = Standing(self._best if self._policy.keep_best else None, patience)
        if run.resumed:
            self.monitor.resume(run, run.objective, self.restored_state.get("patience"))
        objective = _fields(run.objective)
        if (
            self.restored_state
            and self.restored_state["protector"].get("objective", objective) != objective
        ):
            patience.reset()

    def _observe(self, step: int, values: dict[str, float]) -> None:
        if step > self._highest_logged:
            self._highest_logged = step
            self._unsaved_reports += 1
        self.stop_conditions.note_losses(step, values)
        is_training = self._policy.is_own_loop and any(map(_is_training_key, values))
        score = self.scores.of(step, values)
        if score is not None:
            self._take_score(score, is_late=self._is_late(step, is_training=is_training))
        if is_training:
            self._has_trained_in_step = True
            self._late_scores.note_training(step, self._position)

    @property
    def _position(self) -> int:
        return self.step + 1 if self._is_in_step else self.step

    def _is_late(self, step: int, *, is_training: bool) -> bool:
        if not self._policy.is_own_loop:  # A launcher validates between its steps.
            return False
        if is_training and self._late_scores.training_step is None:
            self._late_scores.note_training(step, self._position)
        done = self.step
        # Without a training report, a loop that counts from 0 would look one step late.
        if self._late_scores.training_step is not None and self._has_step_changed_weights():
            done = self._position
        return self._late_scores.is_late(step, position=self._position, done=done)

    def _take_score(self, score: Score, *, is_late: bool) -> None:
        if self.scores.changed_objective:
            self.monitor.forget_the_scores()
            self._counted_step = -1
        # A validation of the final weights is off the timetable, so it must not count.
        counts = score.step > self._counted_step and not self._has_ended
        if counts:
            self._counted_step = score.step
        if is_late:
            doubted_step = self._late_scores.assumed_step
            self.monitor.take_late(score, counts=counts, doubted_step=doubted_step)
            return
        with self._session.without_peer_timeout():
            self.run.journal.repair()  # The folder may have been moved.
            self.monitor.take(score, counts=counts)

    @contextlib.contextmanager
    def training_loop(self) -> Iterator[bool]:
        """Around the steps. Yields whether they go on from the checkpoint.

        Its random states come back only now, since code before the loop may draw from them.
        """
        with self._session.deferring_signals():
            self._has_ended = False
            self._late_scores.note_training_thread()
            self.stop_conditions.begin(self.step, self.run.clock.now)
            is_resuming = bool(self.restored_state) and self.step == self.first_step
            if is_resuming:
                RandomStates().load_state_dict(self.restored_state["random"])
            yield is_resuming

    def use_best_weights(self) -> contextlib.AbstractContextManager[int | None]:
        """Within this, the model has the best weights, whose step it yields. A collective."""
        return best_in_place(self._model, self._best.folder, self._session.group)

    def delete_best_weights(self) -> None:
        remove_path(self._best.folder)

    def rescore_best_weights(self, validate: Callable[[int], None]) -> None:
        """Scores of two kinds cannot be compared, so the best weights get one of the new kind."""
        self.run.journal.append(events.Rescore())
        self.monitor.forget_the_scores()
        counted_step, self._counted_step = self._counted_step, -1
        with self.use_best_weights() as step:
            if step is not None:
                with preserve_random_state():
                    validate(step)
        self._counted_step = counted_step
        self._write_checkpoint()

    def stop_if_due(self, total: int) -> None:
        """Raises `StopTraining` at the end, whatever it is."""
        self._session.record_progress()
        if self.step >= total:
            raise StopTraining("", "finished")
        if self._is_at_an_update():
            reason = self.stop_conditions.reason(self.step)
            if self._session.vote(self.step, reason, wants_save=self._has_much_unsaved()):
                self._is_checkpoint_due = True

    def _has_much_unsaved(self) -> bool:
        """Return whether a loop with long steps, such as epochs, needs a checkpoint early."""
        save_every = self._policy.save_every
        steps = self.step - self._saved_step
        if not (self._policy.is_own_loop and save_every and steps):
            return False
        if self._unsaved_reports >= max(save_every, _REPORTS_IN_AN_EPOCH * steps):
            return True
        return time.monotonic() - self._saved_at >= SAVE_SECONDS

    def _note_saved(self) -> None:
        self._saved_step = self.step
        self._saved_at = time.monotonic()
        self._unsaved_reports = 0

    def save_checkpoint_if_due(self, total: int) -> bool:
        """Returns whether it was."""
        last_update = total - total % self._policy.steps_per_update
        return (self._is_checkpoint_due or self.step == last_update) and self.save_checkpoint()

    def begin_step(self) -> None:
        """Note that an own loop's step begins. It may be abandoned, or log a late score."""
        self._has_trained_in_step = False
        self._updates_before_step = self._optimizer.update_counts()
        self._is_in_step = True

    def end_step(self) -> bool:
        """Count a step. Returns whether a save is due, for which the weights are then finite."""
        self._is_in_step = False
        self.step += 1
        sys.audit(STEP_EVENT, self.step)
        if not self._policy.save_every or self.step % self._policy.save_every:
            return False
        stop_if_spoiled(self._model, self.step)
        self._is_checkpoint_due = True
        return True

    def end_training(self, ending: StopTraining) -> None:
        """Training has stopped. Raises `StopTraining` if it diverged, so that nothing is saved."""
        self._has_ended = True
        try:
            if ending.status != "diverged":
                stop_if_spoiled(self._model, self.step)
        except StopTraining as spoiled:
            ending = spoiled
        self._session.end(ending)
        if ending.status == "diverged":
            raise ending from None

    def save_checkpoint(self) -> bool:
        """Returns False where there can be none, or there is nothing new."""
        if not self._is_at_an_update():
            return False
        self._is_checkpoint_due = False
        if self.step > self.first_step:
            self._write_checkpoint()
        return self.step > self.first_step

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
        if not self._is_in_step:
            return False
        counts = zip(self._updates_before_step, self._optimizer.update_counts(), strict=True)
        return self._has_trained_in_step or any(bool(before != now) for before, now in counts)

    def _is_at_an_update(self) -> bool:
        return self.step % self._policy.steps_per_update == 0

    def _write_checkpoint(self, *, has_partial_step: bool = False) -> None:
        stop_if_spoiled(self._model, self.step)
        self.run.journal.append(events.Checkpoint(self.step))
        self.run.journal.sync()
        if not self._policy.keeps_checkpoints:
            return
        parts = self._loop_state() | {
            "random": RandomStates().state_dict(),
            "patience": self.monitor.patience.state_dict(),
            "steps": self.run.steps.state_dict(),
            "protector": {
                "counted_step": self._counted_step,
                "frozen": self._weights.base,
                "objective": _fields(self.run.objective),
                "highest_logged": self._highest_logged,  # A loop over epochs has other steps.
                "late_scores": self._late_scores.state_dict(),
                "has_partial_step": has_partial_step,
            },
        }
        best = self.monitor.best_score if self._policy.scores_its_checkpoints else None
        is_best = best is not None and best.step == self.step
        weights, optimizer = self._weights.get_arrays(), self._optimizer.state_dict()
        with self.warn_on_save_error("a checkpoint"):
            state = TrainingState(self.step, weights, optimizer, parts, is_best, self.trial)
            save_checkpoint(self.run.info.path, state, self.config, self._session.group)
        self._note_saved()

    @contextlib.contextmanager
    def warn_on_save_error(self, what: str) -> Iterator[None]:
        """Turn a failed save into a warning, so that training goes on."""
        try:
            with self._session.without_peer_timeout():
                yield
        except SAVE_ERRORS as error:
            cause = describe_save_error(error)
            warn(f"cannot save {what} of step {self.step} in {self._log_dir}: {cause}")


def _fields(objective: MonitoredMetric | None) -> list[str]:
    return [] if objective is None else [objective.key, objective.mode]
