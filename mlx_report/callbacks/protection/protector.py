"""`Protector`: best weights, clean stops and exact resume, for any loop."""

import contextlib
import functools
import math
import numbers
import os
from collections.abc import Generator, Iterable
from types import TracebackType
from typing import Any, Self, TypeVar

from mlx_report.callbacks.chaining import find_chain_links
from mlx_report.callbacks.protection.epochs import EpochPosition
from mlx_report.callbacks.protection.frozen_randomness import FrozenRandomnessCheck
from mlx_report.callbacks.protection.protection import Protection, ProtectionPolicy
from mlx_report.callbacks.protection.resuming import (
    ResumePoint,
    decide_on_rank_zero,
    find_protector_resume_point,
)
from mlx_report.callbacks.protection.session import RunSession
from mlx_report.callbacks.protection.training_state import OptimizerState, UserState
from mlx_report.callbacks.reporter import Reporter
from mlx_report.callbacks.run_setup import build_masked_config
from mlx_report.loop.progress.tracking import ResumedIterator, get_length
from mlx_report.runs.checkpoints import Trial, list_checkpoints
from mlx_report.utils.messages import UsageError, describe_error, warn
from mlx_report.utils.ranks import Group
from mlx_report.utils.training_callback import StopTraining
from mlx_report.utils.weights import as_module

Batch = TypeVar("Batch")


class Protector:
    """Adds best weights, checkpoints, early stopping and exact resume to a training loop.

    It starts and finishes the reporter, and selects the best weights by the reporter's monitored
    metric. It saves the trainable weights, BatchNorm's statistics, and any frozen array that has
    changed. For a model of mlx-lm, it also saves the settings that `mlx_lm.load` needs.

    At Ctrl-C, SIGTERM or SIGHUP it finishes the step, saves a checkpoint, and raises
    `KeyboardInterrupt` or `SystemExit`. If the step cannot finish, because the signal also ended a
    data loader's workers, the earlier steps are saved. If that step had already changed the
    weights, the last checkpoint is kept instead.

    It raises `StopTraining` and saves nothing if a weight is not finite, or if 10 training losses
    in a row are not finite and the weights have stopped changing.

    Example:
        with Protector(model, optimizer, reporter, resume=True, early_stop=3) as protector:
            for step in protector.steps(1000):
                reporter.log({"train_loss": train_step()}, step)
                if step % 50 == 0:
                    reporter.log({"val_acc": evaluate()}, step)

    For a loop over epochs and batches, use `epochs` and `batches` in place of `steps`.

    Args:
        model: An `mlx.nn.Module`, or a dict or list of them. Several models are saved in one file,
            with names such as `g.<name>` for a dict and `models.0.<name>` for a list.
        optimizer: An MLX optimizer, or a dict or list of them. They need not match the models.
        reporter: The `Reporter` that the loop logs to.
        resume: True continues the latest run with the reporter's name and config, if there is
            one. A function or object in the config is compared by its name and the values that it
            holds. A larger top-level `steps`, `iters` or `epochs` also continues the run, if the
            learning rate is constant. A run's id continues that run, whatever its config.
        save_every: Steps between checkpoints. Long steps, such as epochs, are saved sooner: after
            five minutes, or after that many reports. With None, there is a checkpoint only at a
            stop or the end.
        early_stop: Stop after this many validations in a row without improvement.
        max_minutes: Stop after this much training. The time starts again at each resume.
        keep_best: False keeps no best weights.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        reporter: Reporter,
        *,
        resume: bool | str | None = False,
        save_every: int | None = 100,
        early_stop: int | None = None,
        max_minutes: float | None = None,
        keep_best: bool = True,
    ) -> None:
        limits = {"save_every": save_every, "early_stop": early_stop, "max_minutes": max_minutes}
        for name, value in limits.items():
            if value is not None and not (isinstance(value, numbers.Real) and float(value) > 0):
                raise UsageError(f"{name} must be None or greater than 0, not {value!r}")
        if isinstance(resume, os.PathLike):
            raise UsageError(f"resume must be True or a run id, not a path: {resume}")
        if not isinstance(reporter, Reporter):
            raise TypeError(f"a Protector needs a Reporter, not {type(reporter).__name__}")
        self._model = as_module(model)
        self._optimizer = optimizer
        self._has_schedule = OptimizerState(optimizer).has_schedule
        self._reporter = reporter
        self._policy = ProtectionPolicy(
            save_every=save_every,
            early_stop=early_stop,
            max_minutes=max_minutes,
            keep_best=keep_best,
            is_user_loop=True,
        )
        self._resume = resume
        self._user_state = UserState()
        self._position: EpochPosition | None = None  # Only a loop over `epochs` has one.
        self._randomness_check = FrozenRandomnessCheck()
        self._protection: Protection | None = None
        self._is_entered = False
        self._has_loop_ended = False
        self._last_yielded_step: int | None = None

    @property
    def step(self) -> int:
        """The number of steps done."""
        return self._protection.step if self._protection else 0

    @property
    def state(self) -> dict[Any, Any]:
        """Your own dict, saved with each checkpoint and restored on entering the block.

        It can hold numbers, strings, arrays, NumPy generators, and lists, tuples, sets and dicts of
        those.
        """
        return self._user_state.values

    @state.setter
    def state(self, values: dict[Any, Any]) -> None:
        self._user_state.values = values

    @property
    def is_out_of_patience(self) -> bool:
        """Whether `early_stop` has ended the run. A resume with the same patience stays stopped."""
        return self._protection is not None and self._protection.monitor.patience.is_exhausted

    def __enter__(self) -> Self:
        """Start the reporter, and restore the checkpoint if there is one to resume from.

        Raises:
            UsageError: The checkpoint is damaged, or is of another model.
        """
        with contextlib.ExitStack() as stack:
            session = stack.enter_context(RunSession(self._reporter))
            self._session = session
            trial = self._build_trial()
            protection = Protection(
                model=self._model,
                optimizer=self._optimizer,
                reporter=self._reporter,
                session=session,
                policy=self._policy,
                point=self._find_resume_point(trial, session.group),
                loop_state=self._get_loop_state,
            )
            self._protection = protection
            stack.callback(protection.close)
            protection.trial = trial
            if "user" in protection.restored_state:
                self._user_state.load_state_dict(protection.restored_state["user"])
            self._exit_stack = stack.pop_all()
            self._is_entered = True
            self._last_yielded_step = None
            self._position = None
        return self

    def _get_loop_state(self) -> dict[str, Any]:
        parts = {"user": self._user_state.state_dict()}
        if self._position is not None:
            parts["epochs"] = self._position.state_dict()
        return parts

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        """Save if a signal cut a step short, and then finish the reporter."""
        protection = self._require_entered()
        try:
            if self._is_step_abandoned(error):
                error = self._save_after_abandoned_step(protection, error)
            elif error is None:
                self._warn_if_unprotected(protection)
        except BaseException as later_error:  # such as one more Ctrl-C. The run still has to end.
            error = later_error
            self._exit_stack.__exit__(type(error), error, error.__traceback__)
            raise
        finally:
            self._is_entered = False
        return self._exit_stack.__exit__(type(error) if error else None, error, traceback)

    def _is_step_abandoned(self, error: BaseException | None) -> bool:
        """Return whether a signal was waiting for a step that then did not finish.

        A signal from the terminal also ends a data loader's workers, and the loader then raises.
        """
        if self._session.group is not None:  # The other ranks would not join in a checkpoint.
            return False
        if self._has_loop_ended:  # Any signal came in the last step, and all is saved.
            return False
        has_diverged = isinstance(error, StopTraining) and error.status == "diverged"
        return self._session.has_deferred_signal and not has_diverged

    def _save_after_abandoned_step(
        self, protection: Protection, error: BaseException | None
    ) -> StopTraining:
        """Save the steps that were done, and return the ending to record."""
        reason = f"by a signal at step {self.step:,}"
        if isinstance(error, Exception) and not isinstance(error, StopTraining):
            reason += f", after which the loop raised {describe_error(error)}"
            self._warn_on_rank_zero(f"interrupted {reason}")
        # The code around the batches runs again on resume, so half of it must not be saved.
        is_outside_batches = self._position is not None and not self._position.is_in_batches
        if not (is_outside_batches and list_checkpoints(protection.run.info.path)):
            protection.save_after_abandoned_step()
        return StopTraining(reason, "interrupted")

    def steps(self, total: int) -> ResumedIterator[int]:
        """Yield the step numbers up to `total`, from 1 or from after the checkpoint.

        Checkpoints are saved between the steps. The loop ends early if there is a reason to stop.

        A step may be a whole epoch. Log its validation with the number that this yields, because a
        lower step is treated as a score of earlier weights.
        """
        length = _check_total(total, "steps")
        return ResumedIterator(self._run_steps(total), length, lambda: self.step)

    def epochs(self, total: int) -> ResumedIterator[int]:
        """Yield the epoch numbers up to `total`, from 1 or from the checkpoint's epoch.

        In each epoch, loop over `batches` once. A resume in the middle of an epoch runs the code
        before that loop again, with the same random states, so that it shuffles in the same way.
        What that code assigns to the weights, the optimizer or `state` is then undone, so that a
        learning rate decay there is applied only once.

        After `max_minutes` or `stop` ends the batches early, the code below them still runs.

        Example:
            for epoch in protector.epochs(10):
                for step, batch in protector.batches(loader):
                    reporter.log({"train_loss": train_step(batch)}, step)
                reporter.log({"val_loss": evaluate()}, protector.step)
        """
        length = _check_total(total, "epochs")
        return ResumedIterator(self._run_epochs(total), length, self._count_epochs_done)

    def batches(self, loader: Iterable[Batch]) -> ResumedIterator[tuple[int, Batch]]:
        """Yield `(step, batch)` for one epoch. The steps count on from one epoch to the next.

        Checkpoints are saved between the batches. A resume reads and discards those that were done.
        The loader's order must therefore be repeatable. In mlx-data, `prefetch` with more than one
        thread is not. To shorten an epoch, pass an `itertools.islice` of the loader.

        Raises:
            UsageError: This is not the first call in an epoch of `epochs`.
        """
        position = self._position
        if position is None or not position.awaits_batches:
            raise UsageError(
                "call protector.batches() once in each epoch of protector.epochs(), for the "
                "training batches. Loop over validation batches directly"
            )
        position.awaits_batches = False
        batches = self._run_batches(loader, position)
        return ResumedIterator(batches, get_length(loader), lambda: position.batches_done)

    def _run_steps(self, total: int) -> Generator[int, None, None]:
        protection = self._require_entered()
        self._position = None
        with protection.training_loop() as is_resuming:
            self._begin_loop(total)
            if is_resuming and self.step >= total:
                self._warn_on_rank_zero(f"the run has already completed its {self.step:,} steps")
            try:
                while True:
                    protection.stop_if_due(total)
                    protection.save_checkpoint_if_due(total)
                    yield self._begin_step()
                    self._end_step()
            except StopTraining as ending:
                self._end_loop(ending)

    def _run_epochs(self, total: int) -> Generator[int, None, None]:
        protection = self._require_entered()
        position = self._find_position()
        self._position = position
        with protection.training_loop() as is_resuming:
            self._begin_loop(total)
            if is_resuming and position.epochs_done >= total:
                self._warn_on_rank_zero(
                    f"the run has already completed its {position.epochs_done:,} epochs"
                )
            try:
                while position.epochs_done < total:
                    protection.stop_if_due(math.inf)
                    yield position.begin_epoch()
                    if self._has_loop_ended:  # It was stopped between two batches.
                        return
                    self._end_epoch(position)
                raise StopTraining("", "finished")
            except StopTraining as ending:
                self._end_loop(ending)

    def _run_batches(
        self, loader: Iterable[Batch], position: EpochPosition
    ) -> Generator[tuple[int, Batch], None, None]:
        protection = self._require_entered()
        for batch in position.iterate_remaining(loader, protection.reload_checkpoint):
            yield self._begin_step(), batch
            position.batches_done += 1
            try:
                self._end_step()
                protection.stop_if_due(math.inf)
                protection.save_checkpoint_if_due(math.inf)
            except StopTraining as ending:
                self._end_loop(ending)
                return

    def _find_position(self) -> EpochPosition:
        """Return the position in the epochs: that of an earlier loop, or of the checkpoint."""
        if self._position is not None:
            return self._position
        restored = self._require_entered().restored_state
        if restored and "epochs" not in restored:
            raise UsageError(
                "cannot resume: the checkpoint was saved by a loop over protector.steps(), so it "
                "has no epoch position. Continue with steps(), or start a new run with "
                "resume=False"
            )
        return EpochPosition(self._user_state, restored.get("epochs"))

    def _count_epochs_done(self) -> int:
        return self._find_position().epochs_done

    def _begin_loop(self, total: int) -> None:
        trial = self._require_entered().trial
        if trial is not None and math.isfinite(total):
            trial.total = int(total)
        self._has_loop_ended = False
        self._last_yielded_step = self.step

    def _begin_step(self) -> int:
        """Record that a step begins, and return its number."""
        self._require_entered().begin_step()
        self._randomness_check.begin_step()
        self._last_yielded_step = self.step + 1
        return self._last_yielded_step

    def _end_step(self) -> None:
        self._require_entered().end_step()
        advice = self._randomness_check.end_step()
        if advice:
            self._warn_on_rank_zero(advice)

    def _end_epoch(self, position: EpochPosition) -> None:
        if self._last_yielded_step != self.step:  # A `break` has ended the epoch's batches.
            self._end_step()
        if position.awaits_batches and not self.step:
            raise UsageError(
                "the first epoch did not loop over protector.batches(). If each epoch is one "
                "step, loop over protector.steps()"
            )
        position.end_epoch()

    def _end_loop(self, ending: StopTraining) -> None:
        """Save a last checkpoint, and raise `ending` if the program should not continue."""
        protection = self._require_entered()
        protection.end_training(ending)
        has_ended_epoch = self._position is not None and self._position.has_ended_epoch
        protection.save_checkpoint(is_forced=has_ended_epoch)
        if ending.status != "finished":
            self._warn_on_rank_zero(f"{ending.status} after step {self.step:,}: {ending}")
        if ending.status == "interrupted":
            raise ending
        self._has_loop_ended = True

    def stop(self, reason: str = "by request") -> None:
        """End the loop once the current step is done, with a checkpoint. Any rank may call it."""
        if self._protection is not None:
            self._protection.stop_conditions.request(StopTraining(reason))

    def _require_entered(self) -> Protection:
        """Return the `Protection`, or raise `UsageError` outside the `with` block."""
        if self._protection is None or not self._is_entered:
            raise UsageError("enter the protector first: `with Protector(...) as protector`")
        return self._protection

    def _build_trial(self) -> Trial:
        """Return the name and the masked config by which a later process finds this run."""
        chain = [link.settings for link in find_chain_links(self._reporter)]
        return Trial(
            name=chain[0].run_name if chain[0].name else None,
            config=build_masked_config(chain),
            learning_rates=OptimizerState(self._optimizer).get_learning_rates(),
        )

    def _find_resume_point(self, trial: Trial, group: Group | None) -> ResumePoint | None:
        """Return the checkpoint that all ranks resume from, or None for a new run."""
        if not self._resume:
            return None
        link = self._reporter.chain_link
        if link.run and not (link.run.is_finished or link.run.is_resumed):
            warn("a reporter that has already started cannot resume; let the Protector start it")
        find_point = functools.partial(
            find_protector_resume_point,
            link.settings,
            trial,
            resume=self._resume,
            world_size=group.size() if group else 1,
            has_schedule=self._has_schedule,
        )
        return decide_on_rank_zero(find_point, group)

    def _warn_if_unprotected(self, protection: Protection) -> None:
        """Warn if `steps` was never used or was left early, or if no score was ever logged."""
        if self._last_yielded_step is None:
            self._warn_on_rank_zero(
                "the loop never iterated over protector.steps(), so no checkpoints were saved and "
                "no stop conditions were checked"
            )
        elif self._position is not None:
            if not self._has_loop_ended:
                self._warn_on_rank_zero(
                    f"the loop exited during epoch {self._position.epochs_done + 1:,}, so no "
                    "final checkpoint was saved. Call protector.stop() to stop with a checkpoint"
                )
        elif self._last_yielded_step > self.step:
            self._warn_on_rank_zero(
                f"the loop exited during step {self._last_yielded_step:,}, so no final checkpoint "
                "was saved. Call protector.stop() to stop with a checkpoint. If you use zip(), "
                "put protector.steps() first"
            )
        needs_scores = self._policy.keep_best or self._policy.early_stop
        if needs_scores and self.step > protection.first_step:
            protection.score_reader.warn_if_never_scored()

    def _warn_on_rank_zero(self, message: str) -> None:
        if self._require_entered().run.info.rank == 0:
            warn(message)


def _check_total(total: Any, unit: str) -> int | None:
    """Return a loop's length, or None if it is infinite. Raise `UsageError` if not a number."""
    if not hasattr(total, "__float__"):
        raise UsageError(f"{unit}() takes the number of {unit}, not a {type(total).__name__}")
    return int(total) if math.isfinite(total) else None
