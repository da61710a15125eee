"""`Protector`: best weights, clean stops and exact resume, for any loop."""

import contextlib
import functools
import math
import numbers
import os
from collections.abc import Generator
from types import TracebackType
from typing import Any, Self

from mlx_report.callbacks.chaining import find_chain_links
from mlx_report.callbacks.protection.protection import Protection, ProtectionPolicy
from mlx_report.callbacks.protection.resuming import (
    ResumePoint,
    decide_on_rank_zero,
    find_protector_resume_point,
)
from mlx_report.callbacks.protection.session import RunSession
from mlx_report.callbacks.protection.training_state import OptimizerState, UserState
from mlx_report.callbacks.reporter import Reporter
from mlx_report.callbacks.run_setup import collect_secret_sources, merge_configs
from mlx_report.runs.checkpoints import Trial
from mlx_report.utils.messages import UsageError, describe_error, warn
from mlx_report.utils.ranks import Group
from mlx_report.utils.system.secrets import Masker
from mlx_report.utils.training_callback import StopTraining
from mlx_report.utils.weights import as_module


class Protector:
    """Starts and finishes a reporter, sees what it logs, and protects the training meanwhile.

    It keeps the best weights by the reporter's monitored metric, and checkpoints from which a later
    process continues exactly. At Ctrl-C, SIGTERM or SIGHUP it finishes the step, saves, and raises
    what the signal would have. Non-finite weights raise `StopTraining`, and are never saved.

    Example:
        with Protector(model, optimizer, reporter, resume=True, early_stop=3) as protector:
            for step in protector.steps(1000):
                reporter.log({"train_loss": train_step()}, step)
                if step % 50 == 0:
                    reporter.log({"val_acc": evaluate()}, step)

    Args:
        model: An `mlx.nn.Module`, or a dict or list of them.
        optimizer: An MLX optimizer, or a dict or list of them.
        reporter: The `Reporter` that the loop logs to.
        resume: True continues the latest run with the reporter's name and config, if there is
            one. A run's id continues that run, whatever its config.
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
                raise UsageError(f"{name} must be None or above 0, not {value!r}")
        if isinstance(resume, os.PathLike):
            raise UsageError(f"resume takes True or a run's id, not a path: {resume}")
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
        """Your own dict, saved with each checkpoint and restored on entering the block."""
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
                loop_state=lambda: {"user": self._user_state.state_dict()},
            )
            self._protection = protection
            stack.callback(protection.close)
            protection.trial = trial
            if "user" in protection.restored_state:
                self._user_state.load_state_dict(protection.restored_state["user"])
            self._exit_stack = stack.pop_all()
            self._is_entered = True
            self._last_yielded_step = None
        return self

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
        protection.save_after_abandoned_step()
        return StopTraining(reason, "interrupted")

    def steps(self, total: int) -> Generator[int, None, None]:
        """Yield the step numbers up to `total`, from 1 or from after the checkpoint.

        Checkpoints are saved between the steps. The loop ends early if there is a reason to stop.
        """
        protection = self._require_entered()
        if not hasattr(total, "__float__"):
            raise UsageError(f"steps() takes the number of steps, not a {type(total).__name__}")
        if protection.trial is not None and math.isfinite(total):
            protection.trial.total = int(total)
        with protection.training_loop() as is_resuming:
            self._has_loop_ended = False
            self._last_yielded_step = self.step
            if is_resuming and self.step >= total:
                self._warn_on_rank_zero(f"the run has done its {self.step:,} steps")
            try:
                while True:
                    protection.stop_if_due(total)
                    protection.save_checkpoint_if_due(total)
                    self._last_yielded_step = self.step + 1
                    protection.begin_step()
                    yield self._last_yielded_step
                    protection.end_step()
            except StopTraining as ending:
                protection.end_training(ending)
                protection.save_checkpoint()
                if ending.status != "finished":
                    self._warn_on_rank_zero(f"{ending.status} after step {self.step:,}: {ending}")
                if ending.status == "interrupted":
                    raise
                self._has_loop_ended = True

    def stop(self, reason: str = "by request") -> None:
        """End `steps` once the current step is done, with a checkpoint. Any rank may call it."""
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
        config = merge_configs(chain)
        masker = Masker(collect_secret_sources(chain, config))
        name = chain[0].run_name if chain[0].name else None
        return Trial(name=name, config=masker.mask_settings(config))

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
                "protector.steps() was never looped over, so nothing was checkpointed or stopped"
            )
        elif self._last_yielded_step > self.step:
            self._warn_on_rank_zero(
                f"the loop was left during step {self._last_yielded_step:,}, so no checkpoint was "
                "saved at its end. protector.stop() saves one; in a zip, put protector.steps() "
                "first"
            )
        needs_scores = self._policy.keep_best or self._policy.early_stop
        if needs_scores and self.step > protection.first_step:
            protection.score_reader.warn_if_never_scored()

    def _warn_on_rank_zero(self, message: str) -> None:
        if self._require_entered().run.info.rank == 0:
            warn(message)
