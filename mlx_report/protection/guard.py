"""What the guards share: a place in a chain of callbacks, and an objective to go by."""

from collections.abc import Collection, Mapping
from typing import Any

from mlx_report.core.arrays import to_number
from mlx_report.core.callback import StopTraining, TrainingCallback, outcome
from mlx_report.core.config import flat_config
from mlx_report.core.messages import tell
from mlx_report.core.objective import VALIDATION_LOSS, Objective, is_of_training, usual_objectives
from mlx_report.protection.late_scores import LateScores
from mlx_report.protection.standing import Standing
from mlx_report.store.best import Score
from mlx_report.store.record import RunInfo
from mlx_report.writing.chaining import links
from mlx_report.writing.live_run import LiveRun, open_run_at


class Guard(TrainingCallback):
    """A callback that protects a run. It may wrap its reporter, be wrapped by it, or have none."""

    _hook = "on_val_loss_report"  # the one that feeds it

    def __init__(self, wrapped_callback: TrainingCallback | None) -> None:
        self.wrapped_callback = wrapped_callback
        self._run: LiveRun | None = None
        self._fed = self._found_key = self._complained = False
        self._steps_logged: set[int] = set()
        self._stop: tuple[int, StopTraining] | None = None  # raised at a step, and not yet ignored
        for link in links(wrapped_callback)[:1]:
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
        for link in links(self.wrapped_callback)[:1]:
            link.started()
        if self._run is not None:
            self._note_training_went_on(self._run.last_step)
        self._fed, values = True, flat_config(report, separator="/")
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
            self._run.guard_outcome = outcome(stop)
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
            tell(reason)

    def _note_logged(self, step: int, values: dict[str, float]) -> None:
        if self._stop is not None and any(map(is_of_training, values)):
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
            tell(f"{type(self).__name__} {problem}")


class ObjectiveGuard(Guard):
    """A guard that goes by its own `monitor` and `mode`, or else by its run's objective."""

    def __init__(
        self, wrapped_callback: TrainingCallback | None, monitor: str | None, mode: str | None
    ) -> None:
        self._own_objective = Objective.given(monitor or (mode and VALIDATION_LOSS.key), mode)
        self._recognised: Objective | None = None
        self._standing: Standing | None = None
        self._late_scores = LateScores()
        self._steps: tuple[int, int] | None = None  # of the first and the latest validation
        super().__init__(wrapped_callback)

    @property
    def objective(self) -> Objective:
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
            self._recognised = next(iter(usual_objectives(keys)), None)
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
