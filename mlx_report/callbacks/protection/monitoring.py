"""Following the monitored metric: reading its scores, counting patience and keeping the best.

`Protector`, the launchers and the guards all use these classes.
"""

import math
from typing import Any

from mlx_report.callbacks.live_run import LiveRun
from mlx_report.callbacks.protection.best_weights import BestWeights
from mlx_report.runs.best import MonitoredScore
from mlx_report.utils.formatting import format_count
from mlx_report.utils.messages import warn
from mlx_report.utils.metrics import MonitoredMetric, find_monitor_candidates, infer_split
from mlx_report.utils.training_callback import StopTraining

_MAX_KEYS_IN_WARNING = 30


class ScoreReader:
    """Picks the monitored metric's scores out of a run's reports.

    If the run has no monitored metric, it gets the best candidate among the keys reported so far,
    which is the one that a reader of the stored run would choose.

    Attributes:
        has_metric_changed: The latest report replaced the monitored metric with another.
    """

    def __init__(self, run: LiveRun) -> None:
        self.has_metric_changed = False
        self._run = run
        self._infers_metric = run.objective is None
        self._may_warn = run.info.rank == 0  # until there has been a score or a warning
        self._validation_steps: set[int] = set()

    def read_score(self, step: int, values: dict[str, float]) -> MonitoredScore | None:
        """Return the monitored metric's score in a report, or None if the report lacks it."""
        previous_metric = self._run.objective
        if self._infers_metric:
            keys = [previous_metric.key, *values] if previous_metric else list(values)
            candidates = find_monitor_candidates(keys)
            if candidates:
                self._run.propose_metric(candidates[0], replace=True)
        metric = self._run.objective
        self.has_metric_changed = previous_metric not in (None, metric)
        if metric is not None and metric.key in values:
            self._may_warn = False
            return MonitoredScore(metric, step, values[metric.key])
        if self._may_warn and any(infer_split(key) == "validation" for key in values):
            self._validation_steps.add(step)
            if len(self._validation_steps) > 1:  # A whole validation has gone by without a score.
                self.warn_if_never_scored()
        return None

    def warn_if_never_scored(self) -> None:
        """Warn once if the monitored metric was never logged, and list the keys that were."""
        if not self._may_warn:
            return
        self._may_warn = False
        metric = self._run.objective
        name = repr(metric.key) if metric else "a standard validation metric"
        keys = ", ".join(self._run.keys()[:_MAX_KEYS_IN_WARNING])
        warn(
            f"{name} was not logged, so best weights and early stopping have nothing to monitor. "
            f"Set monitor to one of: {keys}"
        )


class Patience:
    """Counts the validations since the last improvement, for early stopping.

    Args:
        patience: The number of validations in a row without improvement that exhausts it.
        min_delta: How much a score must beat the best by to count as an improvement.

    Attributes:
        best: The score of the last improvement.
        waited: The number of validations since then.
    """

    def __init__(self, patience: float, min_delta: float = 0.0) -> None:
        if not (patience >= 1 and min_delta >= 0):
            raise ValueError("patience must be at least 1, and min_delta at least 0")
        self.patience = patience
        self.min_delta = min_delta
        self.reset()

    def reset(self) -> None:
        """Forget all validations."""
        self.best = math.inf  # Any finite score improves on a non-finite one, in either mode.
        self.waited = 0

    def update(self, metric: MonitoredMetric, value: float) -> None:
        """Count one validation, or restart the count if its score is an improvement."""
        if metric.improves(value, self.best, self.min_delta):
            self.best = value
            self.waited = 0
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
        """Return the best score and the count, for a checkpoint."""
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.best = state["best"]
        self.waited = state["waited"]


class MetricMonitor:
    """Uses each validation score to save the best weights and to count patience.

    Args:
        best_weights: Where to save the best weights. With None, none are saved.
        patience: The counter for early stopping. By default, one that never runs out.
    """

    def __init__(
        self, best_weights: BestWeights | None = None, patience: Patience | None = None
    ) -> None:
        self.best_weights = best_weights
        self.patience = patience or Patience(math.inf)
        self._has_warned_of_late_score = False

    @property
    def best_score(self) -> MonitoredScore | None:
        """The score of the saved best weights, if there are any."""
        return self.best_weights.score if self.best_weights else None

    def record_score(self, score: MonitoredScore, *, counts_for_patience: bool = True) -> None:
        """Record a score of the model's current weights, and save them if they are the best."""
        if counts_for_patience:
            self.patience.update(score.objective, score.value)
        if self.best_weights is not None:
            self.best_weights.save_if_best(score)

    def record_late_score(
        self, score: MonitoredScore, *, counts_for_patience: bool = True, suspect_step: int | None
    ) -> None:
        """Record a score of weights that the model no longer has, so that nothing can be saved.

        Args:
            score: The late score.
            counts_for_patience: Whether early stopping counts this validation.
            suspect_step: The step of an earlier score that now seems to have been late too. Best
                weights that were saved for it are deleted.
        """
        if counts_for_patience:
            self.patience.update(score.objective, score.value)
        if self.best_weights is None:
            return
        if self.best_score is not None and self.best_score.step == suspect_step:
            self.best_weights.delete()
        if score.beats(self.best_score) and not self._has_warned_of_late_score:
            self._has_warned_of_late_score = True
            warn(
                f"{score.objective.key} of step {score.step:,} was logged after training had moved "
                "on, so no best weights are saved for it. Log each validation from the training "
                "loop, with the current step"
            )

    def reset(self) -> None:
        """Forget the scores so far, for when later scores cannot be compared with them."""
        self.patience.reset()
        if self.best_weights is not None:
            self.best_weights.score = None

    def resume(
        self,
        run: LiveRun,
        metric: MonitoredMetric | None,
        patience_state: dict[str, Any] | None = None,
    ) -> None:
        """Restore the best score and the patience as of a resumed run's last step.

        Without `patience_state`, the patience is counted again from the run's journal.
        """
        if self.best_weights is not None:
            self.best_weights.resume(metric, run.last_step)
        if patience_state is not None:
            self.patience.load_state_dict(patience_state)
        elif math.isfinite(self.patience.patience):
            history = run.history()
            metric = metric or history.find_default_objective()
            if metric is not None:
                for value in history.curve(metric.key).values.tolist():
                    self.patience.update(metric, value)
