"""Picking the objective's values out of a run's reports."""

from mlx_report.core.messages import tell
from mlx_report.core.objective import split_of, usual_objectives
from mlx_report.store.best import Score
from mlx_report.writing.live_run import LiveRun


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
            usual := usual_objectives([*([before.key] if before else []), *values])
        ):
            self._run.propose(usual[0], replace=True)
        objective = self._run.objective
        self.changed_objective = before not in (None, objective)
        if objective is not None and objective.key in values:
            self._explained = True
            return Score(objective, step, values[objective.key])
        if not self._explained and any(split_of(key) == "validation" for key in values):
            self._validated_at.add(step)
            if len(self._validated_at) > 1:  # A whole validation has gone by without it.
                self.complain_if_none()
        return None

    def complain_if_none(self) -> None:
        """Say once that there has been no score, and what there is to choose from."""
        if not self._explained:
            self._explained, objective = True, self._run.objective
            tell(
                f"{repr(objective.key) if objective else 'a usual validation metric'} has not been "
                "logged, so there is no best to keep or to stop by. monitor takes any of: "
                f"{', '.join(self._run.keys()[:30])}"
            )
