"""`Protector`: best weights, clean stops and exact resume, for any loop."""

import contextlib
from collections.abc import Generator, Iterator
from types import TracebackType
from typing import Any, Self

from ..core.callback import StopTraining
from ..core.messages import UsageError, notify
from ..core.objective import Objective
from ..store import events
from ..store.layout import BEST
from ..system.secrets import Masker
from ..writing.chaining import links
from ..writing.live_run import LiveRun
from ..writing.opening import merged_config
from ..writing.reporter import Reporter
from .best_weights import BestWeights
from .checkpoints import Checkpoint, best_in_place, load_checkpoint, roll_back_to, save_checkpoint
from .divergence import stop_if_spoiled
from .loop import Loop
from .migration import frozen_checksums
from .parts import OptimizerState, Part, RandomStates, UserState, randomness_untouched
from .resuming import ResumePoint, agreed, own_loop_point
from .scores import Scores
from .stops import Stops
from .supervisor import Supervisor
from .weights import TrainedWeights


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
        loop: For the package's own launchers; it may change.

    Attributes:
        step: The number of steps done.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        reporter: Reporter,
        *,
        resume: bool | str | ResumePoint | None = False,
        save_every: int | None = 100,
        early_stop: int | None = None,
        max_minutes: float | None = None,
        keep_best: bool = True,
        loop: Loop | None = None,
    ) -> None:
        limits = {"save_every": save_every, "early_stop": early_stop, "max_minutes": max_minutes}
        for name, value in limits.items():
            if value is not None and not value > 0:
                raise UsageError(f"{name} must be None or above 0, not {value}")
        if not isinstance(reporter, Reporter):
            raise TypeError(f"a Protector needs a Reporter, not {type(reporter).__name__}")
        self._model, self._optimizer, self._reporter = model, optimizer, reporter
        self._resume, self._save_every, self._keep_best = resume, save_every, keep_best
        self._early_stop, self._max_minutes = early_stop, max_minutes
        self._loop, self._user = loop or Loop(), UserState()
        self._run: LiveRun | None = None
        self._yielded: int | None = None
        self.step = 0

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
        return self._stops.patience.waited >= self._stops.patience.patience

    def __enter__(self) -> Self:
        """Raises UsageError if the checkpoint to resume from is damaged or of another model."""
        with contextlib.ExitStack() as stack:
            self._supervisor = self._loop.supervisor or stack.enter_context(
                Supervisor(self._reporter)
            )
            self._open()
            self._leave = stack.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        if self._run is not None and self._observe in self._run.observers:
            self._run.observers.remove(self._observe)
        if error is None:
            self._say_what_was_unprotected()
        self._run = None
        return self._leave.__exit__(kind, error, traceback)

    def steps(self, total: int) -> Generator[int, None, None]:
        """The steps up to `total`, from 1 or from the checkpoint on. It ends early at a stop."""
        if self._run is None:
            raise UsageError("enter the protector first: `with Protector(...) as protector`")
        with self._supervisor.signals.deferred():
            self._stops.begin(self.step, self._run.clock.now)
            self._yielded = self.step
            self._restore_last_parts(total)
            try:
                yield from self._until_stopped(total)
            except StopTraining as ending:
                self._close(ending)

    def stop(self, reason: str = "by request") -> None:
        """End `steps` once the present step is done, with a checkpoint. Any rank may call it."""
        self._stops.request(StopTraining(reason))

    # Starting

    def _open(self) -> None:
        job, loop = self._supervisor.job, self._loop
        self._weights = TrainedWeights(
            self._model, frozen_can_change=loop.frozen_weights_can_change
        )
        self._optimizer_state = OptimizerState(self._optimizer)
        self._stops = Stops(self._model, self._supervisor, self._early_stop, self._max_minutes)
        self._saved_parts: dict[str, Any] = {}
        self._checkpoint_due = False
        self._yielded = None
        self.step = self._first_step = self._highest_logged = 0
        # The run stays untouched until the checkpoint has proved to fit.
        if (point := self._resume_point()) is not None:
            self._restore(load_checkpoint(point.folder, point.step, job))
            self._reporter.start(resume=point.run, step=max(point.step, self._highest_logged))
        else:
            self._reporter.start()
        self._run = run = self._reporter.chain_link.started()
        self._config = loop.adapter_config or run.info.config
        self._best = BestWeights(
            self._weights, run.info.path / BEST, self._config, writes=run.info.rank == 0
        )
        if point is not None and point.folder is not None:
            roll_back_to(point.folder, self._best)
        if run.resumed:
            self._best.resume(run.objective, run.last_step)
        own = self._saved_parts.get("protector", {})
        if own.get("objective", _fields(run.objective)) != _fields(run.objective):
            self._stops.patience.reset()
        self._scores = Scores(run)
        run.observers.append(self._observe)

    def _resume_point(self) -> ResumePoint | None:
        wanted, job = self._resume, self._supervisor.job
        if isinstance(wanted, ResumePoint) or not wanted:
            return wanted or None
        chain = [link.settings for link in links(self._reporter)]
        config = Masker(config := merged_config(chain)).settings(config)
        if (run := self._reporter.chain_link.run) and not (run.finished or run.resumed):
            notify("a reporter that has already started cannot resume; let the Protector start it")
        return agreed(
            lambda: own_loop_point(chain[0], wanted, config, job.size() if job else 1), job
        )

    def _restore(self, checkpoint: Checkpoint) -> None:
        parts = self._saved_parts = checkpoint.parts
        base = frozen_checksums(parts["protector"], self._weights.frozen(), self._weights.base)
        if problem := self._weights.mismatch(checkpoint.weights, base):
            raise UsageError(f"cannot resume from step {checkpoint.step:,}: {problem}")
        self._model.load_weights(list(checkpoint.weights.items()), strict=False)
        self._optimizer_state.load_state_dict(checkpoint.optimizer)
        self._stops.patience.load_state_dict(parts["patience"])
        self._stops.counted_step = parts["protector"]["counted_step"]
        self._highest_logged = parts["protector"].get("highest_logged", 0)
        if "user" in parts:
            self._user.load_state_dict(parts["user"])
        self.step = self._first_step = checkpoint.step

    def _restore_last_parts(self, total: int) -> None:
        """The random states come last, since code before the loop may draw from them."""
        if self._saved_parts and self.step == self._first_step:
            RandomStates().load_state_dict(self._saved_parts["random"])
            self._loop.load_state_dict(self._saved_parts["loop"])
            if not self._loop.validates_as_before(self._saved_parts["loop"]):
                self._rescore_the_best()
            if self.step >= total:
                self._tell(f"the run has done its {self.step:,} steps")

    def _rescore_the_best(self) -> None:
        """Scores of two kinds cannot be compared, so the best weights get one of the new kind."""
        assert self._run is not None
        self._run.journal.append(events.Rescore())
        self._stops.patience.reset()
        self._best.score, counted_step = None, self._stops.counted_step
        with best_in_place(self._model, self._best.folder, self._supervisor.job) as step:
            if step is not None:
                self._stops.counted_step = -1
                with randomness_untouched():
                    self._loop.validate(step)
                self._stops.counted_step = counted_step
        self._write_checkpoint()

    # Training

    def _until_stopped(self, total: int) -> Iterator[int]:
        """Raises `StopTraining` at the end, whatever it is."""
        loop = self._loop
        last_update = total - total % loop.steps_per_update
        while True:
            self._stop_if_due(total)
            if self._is_at_update() and (self._checkpoint_due or self.step == last_update):
                self._checkpoint()
            if loop.before_step(self.step + 1):
                self._stop_if_due(total)
            self._yielded = self.step + 1
            yield self._yielded
            self.step += 1
            if self._save_every and self.step % self._save_every == 0:
                stop_if_spoiled(self._model, self.step)
                self._checkpoint_due = True
                with self._surviving_the_disk("the adapter"):
                    loop.save(self.step)

    def _is_at_update(self) -> bool:
        return self.step % self._loop.steps_per_update == 0

    def _stop_if_due(self, total: int) -> None:
        self._supervisor.signals.note_progress()
        if self.step >= total:
            raise StopTraining("", "finished")
        if self._is_at_update():
            self._stops.vote(self.step)

    def _observe(self, step: int, values: dict[str, float]) -> None:
        self._highest_logged = max(self._highest_logged, step)
        self._stops.note_losses(step, values)
        if (score := self._scores.of(step, values)) is None:
            return
        if self._scores.changed_objective:
            self._best.score, self._stops.counted_step = None, -1
            self._stops.patience.reset()
        self._stops.note_score(score)
        with self._supervisor.signals.waiting_for_no_peer():
            if self._keep_best and self._best.offer(score):
                self._loop.best_changed()

    def _close(self, ending: StopTraining) -> None:
        self._stops.end()
        self._supervisor.signals.heeded = bool(self._supervisor.signals.received)
        try:
            if ending.status != "diverged":
                stop_if_spoiled(self._model, self.step)
        except StopTraining as spoiled:
            ending = spoiled
        self._supervisor.ending = ending
        if ending.status == "diverged":
            raise ending from None
        try:
            self._loop.wrap_up(ending, self.step)
        finally:
            if self._is_at_update():
                self._checkpoint()
        if ending.status != "finished":
            self._tell(f"{ending.status} after step {self.step:,}: {ending}")
        if ending.status == "interrupted":
            raise ending from None

    def _checkpoint(self) -> None:
        self._checkpoint_due = False
        if self.step > self._first_step:
            self._write_checkpoint()
            self._loop.checkpointed()

    def _write_checkpoint(self) -> None:
        run = self._run
        assert run is not None
        stop_if_spoiled(self._model, self.step)
        run.journal.append(events.Checkpoint(self.step))
        run.journal.sync()
        if not self._loop.keeps_checkpoints:
            return
        parts: dict[str, Part] = {
            "random": RandomStates(),
            "patience": self._stops.patience,
            "user": self._user,
            "loop": self._loop,
        }
        own: dict[str, Any] = {
            "counted_step": self._stops.counted_step,
            "frozen": self._weights.base,
        }
        # A loop over epochs reports at other steps than ours.
        own |= {"objective": _fields(run.objective), "highest_logged": self._highest_logged}
        states = {name: part.state_dict() for name, part in parts.items()} | {"protector": own}
        weights, optimizer = self._weights.current(), self._optimizer_state.state_dict()
        with self._surviving_the_disk("a checkpoint"):
            best = self._best.score if self._loop.scores_its_checkpoints else None
            is_best = best is not None and best.step == self.step
            checkpoint = Checkpoint(self.step, weights, optimizer, states, is_best)
            save_checkpoint(run.info.path, checkpoint, self._config, self._supervisor.job)

    @contextlib.contextmanager
    def _surviving_the_disk(self, what: str) -> Iterator[None]:
        try:
            with self._supervisor.signals.waiting_for_no_peer():
                yield
        except OSError as error:
            folder = self._reporter.chain_link.settings.log_dir
            notify(f"cannot save {what} of step {self.step} in {folder}: {error.strerror}")

    def _say_what_was_unprotected(self) -> None:
        if self._loop.supervisor is not None:  # A launcher's data may simply have no validation.
            return
        if self._yielded is None:
            self._tell(
                "protector.steps() was never looped over, so nothing was checkpointed or stopped"
            )
        elif self._yielded > self.step:
            self._tell(
                f"the loop was left during step {self._yielded:,}, so no checkpoint was saved at "
                "its end. protector.stop() saves one; in a zip, put protector.steps() first"
            )
        if self.step > self._first_step and (self._keep_best or self._early_stop):
            self._scores.complain_if_none()

    def _tell(self, message: str) -> None:
        """A launcher says these things in its own words."""
        if self._loop.supervisor is None and self._run is not None and self._run.info.rank == 0:
            notify(message)


def _fields(objective: Objective | None) -> list[str]:
    return [] if objective is None else [objective.key, objective.mode]
