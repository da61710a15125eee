"""Where a training stands by its objective. A `Protector`, a launcher and the guards share it."""

import math
from typing import Any

from mlx_report.core.messages import tell
from mlx_report.core.objective import Objective
from mlx_report.protection.best_weights import BestWeights
from mlx_report.protection.patience import Patience
from mlx_report.store.best import Score
from mlx_report.writing.live_run import LiveRun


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
            tell(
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
        self, run: LiveRun, objective: Objective | None, patience: dict[str, Any] | None = None
    ) -> None:
        """Go on from a run's last step. Without a saved `patience`, its journal is counted anew."""
        if self.best is not None:
            self.best.resume(objective, run.last_step)
        if patience is not None:
            self.patience.load_state_dict(patience)
        elif math.isfinite(self.patience.patience):
            history = run.history()
            if objective := objective or history.usual_objective():
                for value in history.curve(objective.key).values.tolist():
                    self.patience.count(objective, value)
