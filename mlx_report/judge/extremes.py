"""The last and the best value of each of a run's metrics."""

from typing import NamedTuple

from mlx_report.core.objective import Mode, Objective, usual_mode
from mlx_report.store.run import Run


class Extremes(NamedTuple):
    """`mode` and the best are None where nothing tells which direction is better."""

    last: float
    last_step: int
    mode: Mode | None
    best: float | None
    best_step: int | None


def extremes(run: Run, key: str) -> Extremes | None:
    """None for a key that the run has no value of."""
    history = run.journals.history()
    curve = history.curve(key)
    if not len(curve.steps):
        return None
    mode = run.objective.mode if run.objective and run.objective.key == key else usual_mode(key)
    best = history.best(Objective(key, mode)) if mode else None
    last, last_step = float(curve.values[-1]), int(curve.steps[-1])
    return Extremes(last, last_step, mode, best and best.value, best and best.step)


def all_extremes(run: Run) -> dict[str, Extremes]:
    """All but the machine's samples."""
    keys = (key for key in run.keys() if not run.journals.history().is_sample(key))
    return {key: found for key in keys if (found := extremes(run, key))}
