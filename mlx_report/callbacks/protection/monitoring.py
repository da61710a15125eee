"""Where a training stands by its objective. A `Protector`, a launcher and the guards share it.

Counting the validations since the last improvement.

Picking the objective's values out of a run's reports.
"""

import math
from typing import Any

from mlx_report.callbacks.live_run import LiveRun
from mlx_report.callbacks.protection.best_weights import BestWeights
from mlx_report.runs.best import Score
from mlx_report.utils.formatting import format_count
from mlx_report.utils.messages import warn
from mlx_report.utils.metrics import MonitoredMetric, find_monitor_candidates, infer_split
from mlx_report.utils.training_callback import StopTraining


class ObjectiveReader:
    """A run with no objective gets the likeliest that it has reported, as a reader would choose."""

    def __init__(self, run: LiveRun) -> None:
        self.changed_objective = False  # The last score is of another metric than those before.
        self._run, self._guessing = run, run.objective is None
        self._explained = run.info.rank != 0
        self._validated_at: set[int] = set()

    def of(self, step: int, values: dict[str, float]) -> Score | None:
        """The objective's value in a report, if it has one."""
        before = self._run.objective
        if self._guessing and (
            usual := find_monitor_candidates([*([before.key] if before else []), *values])
        ):
            self._run.propose(usual[0], replace=True)
        objective = self._run.objective
        self.changed_objective = before not in (None, objective)
        if objective is not None and objective.key in values:
            self._explained = True
            return Score(objective, step, values[objective.key])
        if not self._explained and any(infer_split(key) == "validation" for key in values):
            self._validated_at.add(step)
            if len(self._validated_at) > 1:  # A whole validation has gone by without it.
                self.complain_if_none()
        return None

    def complain_if_none(self) -> None:
        """Say once that there has been no score, and what there is to choose from."""
        if not self._explained:
            self._explained, objective = True, self._run.objective
            warn(
                f"{repr(objective.key) if objective else 'a usual validation metric'} has not been "
                "logged, so there is no best to keep or to stop by. monitor takes any of: "
                f"{', '.join(self._run.keys()[:30])}"
            )


class Patience:
    """Runs out after `patience` validations in a row that do not beat `best` by `min_delta`."""

    def __init__(self, patience: float, min_delta: float = 0.0) -> None:
        if not (patience >= 1 and min_delta >= 0):
            raise ValueError("patience must be at least 1, and min_delta at least 0")
        self.patience, self.min_delta = patience, min_delta
        self.reset()

    def reset(self) -> None:
        """Forget all validations."""
        self.best, self.waited = math.inf, 0  # Not finite, so any value improves on it.

    def count(self, objective: MonitoredMetric, value: float) -> None:
        """Take a validation's result."""
        if objective.improves(value, self.best, self.min_delta):
            self.best, self.waited = value, 0
        else:
            self.waited += 1

    @property
    def is_exhausted(self) -> bool:
        return self.waited >= self.patience

    def stop_if_exhausted(self) -> None:
        """Raise `StopTraining` if patience has run out."""
        if self.is_exhausted:
            raise StopTraining(f"no improvement in {format_count(self.waited, 'validation')}")

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint has to keep."""
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        self.best, self.waited = state["best"], state["waited"]


class Standing:
    """The best weights, if they are kept, and the validations since the last improvement."""

    def __init__(self, best: BestWeights | None = None, patience: Patience | None = None) -> None:
        self.best = best
        self.patience = patience or Patience(math.inf)
        self._has_warned_of_late_score = False

    @property
    def best_score(self) -> Score | None:
        return self.best.score if self.best else None

    def take(self, score: Score, *, counts: bool = True) -> None:
        """A score of the model's present weights. Patience goes only by those that count."""
        if counts:
            self.patience.count(score.objective, score.value)
        if self.best is not None:
            self.best.offer(score)

    def take_late(self, score: Score, *, counts: bool = True, doubted_step: int | None) -> None:
        """Take a score of weights that the model no longer has. Nothing is saved.

        Args:
            doubted_step: Weights that were saved for this step are discarded.
        """
        if counts:
            self.patience.count(score.objective, score.value)
        if self.best is None:
            return
        if self.best.score is not None and self.best.score.step == doubted_step:
            self.best.discard()
        if score.beats(self.best.score) and not self._has_warned_of_late_score:
            self._has_warned_of_late_score = True
            warn(
                f"{score.objective.key} of step {score.step:,} was logged after training had moved "
                "on, so no best weights are saved for it. Log each validation from the training "
                "loop, with the current step"
            )

    def forget_the_scores(self) -> None:
        """Those to come cannot be compared with them."""
        self.patience.reset()
        if self.best is not None:
            self.best.score = None

    def resume(
        self,
        run: LiveRun,
        objective: MonitoredMetric | None,
        patience: dict[str, Any] | None = None,
    ) -> None:
        """Go on from a run's last step. Without a saved `patience`, its journal is counted anew."""
        if self.best is not None:
            self.best.resume(objective, run.last_step)
        if patience is not None:
            self.patience.load_state_dict(patience)
        elif math.isfinite(self.patience.patience):
            history = run.history()
            if objective := objective or history.find_default_objective():
                for value in history.curve(objective.key).values.tolist():
                    self.patience.count(objective, value)
