"""Callbacks that protect a run. They chain through `wrapped_callback`, like any other.

A guard passes each report down the chain before it raises `StopTraining`, so the report that ended
the run is on record wherever the reporter stands. In a job, give every rank the same losses.
"""

import math
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.arrays import to_number
from ..core.callback import StopTraining, TrainingCallback, chain
from ..core.config import flat_config, plain_config
from ..core.messages import notify
from ..core.objective import VALIDATION_LOSS, Mode, Objective, loss_key, usual_objectives
from ..core.ranks import get_rank
from ..store.best import Score
from ..store.layout import BEST
from ..store.record import RunInfo
from ..system.secrets import Masker
from ..writing.chaining import links
from ..writing.live_run import LiveRun, open_run_at
from .best_weights import BestWeights
from .divergence import stop_if_not_finite, stop_if_spoiled
from .patience import Patience
from .weights import TrainedWeights

_keepers: weakref.WeakSet["BestCheckpoint"] = weakref.WeakSet()


class _Guard(TrainingCallback):
    """A callback that protects a run. It may wrap its reporter, be wrapped by it, or have none."""

    _hook = "on_val_loss_report"  # the one that feeds it

    def __init__(self, wrapped_callback: TrainingCallback | None) -> None:
        self.wrapped_callback = wrapped_callback
        self._run: LiveRun | None = None
        self._fed = self._found_key = self._complained = False
        self._steps_logged: set[int] = set()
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
        self._fed, values = True, flat_config(report, separator="/")
        if (key := self._key_among(values)) in values:
            self._found_key = True
            return key, float(to_number(values[key]))
        if not self._found_key:
            seen = ", ".join(name for name in values if name != "iteration")
            self._complain(f"needs {key!r}, and a report has only: {seen}. monitor= names another")
        return None

    def _note_logged(self, step: int, values: dict[str, float]) -> None:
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
            notify(f"{type(self).__name__} {problem}")


class _ObjectiveGuard(_Guard):
    """A guard that goes by its own `monitor` and `mode`, or else by its run's objective."""

    def __init__(
        self, wrapped_callback: TrainingCallback | None, monitor: str | None, mode: str | None
    ) -> None:
        self._own_objective = Objective.given(monitor or (mode and VALIDATION_LOSS.key), mode)
        self._recognised: Objective | None = None
        self._steps: tuple[int, int] | None = None  # of the first and the latest validation
        super().__init__(wrapped_callback)

    @property
    def objective(self) -> Objective:
        """The `key` and `mode` that it goes by."""
        of_run = self._run.objective if self._run else None
        return self._own_objective or of_run or self._recognised or VALIDATION_LOSS

    def _key_among(self, keys: Mapping[str, Any]) -> str:
        if self._fed and not self._found_key:
            self._recognised = next(iter(usual_objectives(keys)), None)
        return self.objective.key

    def _is_new_training(self, step: int) -> bool:
        """Without a reporter, only a return to the first step shows that training began anew."""
        first, last = self._steps or (step, step)
        anew = step <= first < last and (self._run is None or self._run.finished)
        self._steps = (step if anew else first, step)
        return anew


class EarlyStopping(_ObjectiveGuard, Patience):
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
        Patience.__init__(self, patience, min_delta)
        _ObjectiveGuard.__init__(self, wrapped_callback, monitor, mode)

    def _begin(self, run: LiveRun) -> None:
        self.reset()
        if self._own_objective is not None:
            run.propose(self._own_objective)
        if run.resumed:
            history = run.history()
            objective = self._own_objective or run.objective or history.usual_objective()
            for value in history.curve(objective.key).values.tolist() if objective else ():
                self.count(objective or self.objective, value)

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        """Count the validation, and raise `StopTraining` if patience has run out."""
        found = self._read(val_info)
        super().on_val_loss_report(val_info)
        if found is None:
            return
        if self._is_new_training(_step(val_info)):
            self.reset()
        self.count(self.objective, found[1])
        try:
            self.stop_if_exhausted()
        except StopTraining:
            # mlx-lm's report, or that of a trainer modelled on it. Our launchers save at a stop.
            if "val_time" in val_info and not (self._run and self._run.journal.header.launcher):
                self._say_where_the_weights_are()
            raise

    def _say_where_the_weights_are(self) -> None:
        kept = [each.path for each in _keepers if each.step is not None and self._is_with(each)]
        if get_rank() == 0:
            notify(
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


class DivergenceGuard(_Guard):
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
        self.model, self._monitor = model, monitor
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
        stop_if_not_finite(to_number(loss), step)
        if self.model is not None:
            stop_if_spoiled(self.model, step)


class BestCheckpoint(_ObjectiveGuard):
    """Keeps the weights of the best validation, on rank 0, without a frozen base.

    Args:
        path: The folder. With a `Reporter` in the chain, the default is `best` in the run's folder.
        config: Saved as `adapter_config.json`, which mlx-lm needs to load the folder. By default,
            the reporter's.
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
        self.model, self._config = model, config
        self.path = None if path is None else Path(path)
        self._in_run_folder = path is None
        self._weights = TrainedWeights(model)
        self._best: BestWeights | None = None
        _keepers.add(self)
        super().__init__(wrapped_callback, monitor, mode)

    @property
    def step(self) -> int | None:
        """The step of the weights that are kept."""
        return self._best.score.step if self._best and self._best.score else None

    @property
    def value(self) -> float | None:
        """Their score."""
        return self._best.score.value if self._best and self._best.score else None

    @property
    def val_loss(self) -> float:
        """Their score if it is a validation loss, and otherwise infinity."""
        is_loss = self.objective.is_validation_loss
        return self.value if is_loss and self.value is not None else math.inf

    def _begin(self, run: LiveRun) -> None:
        if self._own_objective is not None:
            run.propose(self._own_objective, settle=True)
        if self._in_run_folder or self.path is None:
            self.path = run.info.path / BEST
        else:
            run.note_best_folder(self.path)
        self._best = self._open(self.path, run)
        if run.resumed:
            self._best.resume(self._own_objective or run.objective, run.last_step)

    def _open(self, folder: Path, run: LiveRun | None) -> BestWeights:
        config = run.info.config if run else None
        if self._config is not None:
            config = Masker(plain := plain_config(self._config)).settings(plain)
        run_id = run.info.id if run and not self._in_run_folder else None
        return BestWeights(self._weights, folder, config, writes=get_rank() == 0, run_id=run_id)

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        """Save the weights if this validation is the best yet, then pass the report on."""
        found, step = self._read(val_info), _step(val_info)
        if self.path is None:
            raise ValueError("BestCheckpoint needs a path, or a Reporter in its chain")
        if self._is_new_training(step) or self._best is None:
            self._best = self._open(self.path, None)
        if found is not None:
            if self._run is not None:
                self._run.propose(self.objective)
            self._best.offer(Score(self.objective, step, found[1]))
        super().on_val_loss_report(val_info)


def _step(report: dict[str, Any]) -> int:
    return int(to_number(report.get("iteration", 0)))
