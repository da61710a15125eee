"""A run that was evaluated on several sets goes by all of them."""

import statistics
from collections import defaultdict
from dataclasses import replace

from ..core.objective import Objective, loss_key, split_of
from .imported_run import ImportedRun

MEAN_OF_SETS = "val_mean_loss"


def with_mean_of_sets(run: ImportedRun) -> ImportedRun:
    """It gets the mean of their losses at each step that has them all."""
    keys = {key for point in run.points for key in point.values}
    losses = {key for key in keys if key.endswith("loss") and split_of(key) == "validation"}
    if len(losses) < 2 or loss_key(keys, "validation"):
        return run
    by_step: dict[int, dict[str, float]] = defaultdict(dict)
    points = []
    for point in run.points:
        new = {key: value for key, value in point.values.items() if key in losses}
        by_step[point.step] |= new
        mean = {}
        if new and len(by_step[point.step]) == len(losses):
            mean[MEAN_OF_SETS] = statistics.fmean(by_step[point.step].values())
        points.append(point._replace(values=point.values | mean))
    if all(len(each) < len(losses) for each in by_step.values()):
        return run
    return replace(run, points=points, objective=run.objective or Objective(MEAN_OF_SETS, "min"))
