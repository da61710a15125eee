"""`Protector`: best weights, clean stops and exact resume, for any loop."""

import contextlib
from collections.abc import Generator
from types import TracebackType
from typing import Any, Self

from ..core.callback import StopTraining
from ..core.messages import UsageError, tell
from ..core.ranks import Group
from ..system.secrets import Masker
from ..writing.chaining import links
from ..writing.opening import merged_config
from ..writing.reporter import Reporter
from .parts import UserState
from .protection import Policy, Protection
from .resuming import ResumePoint, agreed, own_loop_point
from .session import Session


class Protector:
    """Starts and finishes a reporter, sees what it logs, and protects the training meanwhile.

    It keeps the best weights by the reporter's objective, and checkpoints from which a later
    process continues exactly. At Ctrl-C, SIGTERM or SIGHUP it finishes the step, saves, and raises
    what the signal would have. Spoiled weights raise `StopTraining`, and are never saved.

    Example:
        with Protector(model, optimizer, reporter, resume=True, early_stop=3) as protector:
            for step in protector.steps(1000):
                reporter.log({"train_loss": train_step()}, step)
                if step % 50 == 0:
                    reporter.log({"val_acc": evaluate()}, step)

    Args:
        resume: True continues the latest run with the reporter's name and config, or one that
            was cut short, if there is one. A run's id continues that run.
        save_every: Steps between checkpoints. With None, there is one only at a stop or the end.
        early_stop: Stop after this many values of the objective without improvement.
        max_minutes: Stop after this much training. Each resume gets it anew.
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
            if value is not None and not value > 0:
                raise UsageError(f"{name} must be None or above 0, not {value}")
        if not isinstance(reporter, Reporter):
            raise TypeError(f"a Protector needs a Reporter, not {type(reporter).__name__}")
        self._model, self._optimizer, self._reporter = model, optimizer, reporter
        self._policy = Policy(
            save_every=save_every,
            early_stop=early_stop,
            max_minutes=max_minutes,
            keep_best=keep_best,
        )
        self._resume, self._user = resume, UserState()
        self._protection: Protection | None = None
        self._is_entered = False
        self._yielded: int | None = None

    @property
    def step(self) -> int:
        """The number of steps done."""
        return self._protection.step if self._protection else 0

    @property
    def state(self) -> dict[Any, Any]:
        """Your own dict, saved with each checkpoint and restored on entering the block."""
        return self._user.values

    @state.setter
    def state(self, values: dict[Any, Any]) -> None:
        self._user.values = values

    @property
    def is_out_of_patience(self) -> bool:
        """Whether `early_stop` has ended the run. A resume with the same patience stays stopped."""
        return self._protection is not None and self._protection.standing.patience.is_exhausted

    def __enter__(self) -> Self:
        """Raises UsageError if the checkpoint to resume from is damaged or of another model."""
        with contextlib.ExitStack() as stack:
            session = stack.enter_context(Session(self._reporter))
            self._protection = protection = Protection(
                self._model,
                self._optimizer,
                self._reporter,
                session,
                self._policy,
                self._resume_point(session.job),
                lambda: {"user": self._user.state_dict()},
            )
            stack.callback(protection.close)
            if "user" in protection.saved:
                self._user.load_state_dict(protection.saved["user"])
            self._leave, self._is_entered, self._yielded = stack.pop_all(), True, None
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        if error is None:
            self._say_what_was_unprotected(self._entered())
        self._is_entered = False
        return self._leave.__exit__(kind, error, traceback)

    def steps(self, total: int) -> Generator[int, None, None]:
        """The steps up to `total`, from 1 or from the checkpoint on. It ends early at a stop."""
        protection = self._entered()
        with protection.stepping() as is_resuming:
            self._yielded = self.step
            if is_resuming and self.step >= total:
                self._tell(f"the run has done its {self.step:,} steps")
            try:
                while True:
                    protection.stop_if_due(total)
                    protection.checkpoint_if_due(total)
                    self._yielded = self.step + 1
                    yield self._yielded
                    protection.advance()
            except StopTraining as ending:
                protection.end(ending)
                protection.checkpoint()
                if ending.status != "finished":
                    self._tell(f"{ending.status} after step {self.step:,}: {ending}")
                if ending.status == "interrupted":
                    raise

    def stop(self, reason: str = "by request") -> None:
        """End `steps` once the present step is done, with a checkpoint. Any rank may call it."""
        if self._protection is not None:
            self._protection.stops.request(StopTraining(reason))

    def _entered(self) -> Protection:
        if self._protection is None or not self._is_entered:
            raise UsageError("enter the protector first: `with Protector(...) as protector`")
        return self._protection

    def _resume_point(self, job: Group | None) -> ResumePoint | None:
        wanted, run = self._resume, self._reporter.chain_link.run
        if not wanted:
            return None
        chain = [link.settings for link in links(self._reporter)]
        config = merged_config(chain)
        masked, ranks = Masker(config).settings(config), job.size() if job else 1
        if run and not (run.finished or run.resumed):
            tell("a reporter that has already started cannot resume; let the Protector start it")
        return agreed(lambda: own_loop_point(chain[0], wanted, masked, ranks), job)

    def _say_what_was_unprotected(self, protection: Protection) -> None:
        if self._yielded is None:
            self._tell(
                "protector.steps() was never looped over, so nothing was checkpointed or stopped"
            )
        elif self._yielded > self.step:
            self._tell(
                f"the loop was left during step {self._yielded:,}, so no checkpoint was saved at "
                "its end. protector.stop() saves one; in a zip, put protector.steps() first"
            )
        if self.step > protection.first_step and (
            self._policy.keep_best or self._policy.early_stop
        ):
            protection.scores.complain_if_none()

    def _tell(self, message: str) -> None:
        if self._entered().run.info.rank == 0:
            tell(message)
