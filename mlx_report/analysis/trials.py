"""Ranking runs that were stopped at different steps, as the trials of a sweep are.

Two runs are compared only up to the point that both have reached. With different batch sizes,
that point is a share of each run's planned steps, so that they have seen the same data.
"""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np

from mlx_report.analysis import stored_results
from mlx_report.analysis.measurement import Measurement, restrict_to_shared_examples
from mlx_report.analysis.ranking import Margin, Ranking, RankingEntry, compute_margins, is_win
from mlx_report.runs.run import StoredRun
from mlx_report.utils.metrics import VAL_NLL, Metric, MonitoredMetric

PAUSE_REASON = "paused by --stop-at"
_FAILED_STATUSES = ("crashed", "failed", "diverged")


def is_paused(run: StoredRun) -> bool:
    """Return whether `--stop-at` ended a run before its last step."""
    return run.status == "stopped" and run.reason == PAUSE_REASON


def get_stop_step(iters: int, steps_per_update: int, share: Fraction) -> int:
    """Return the step at which a share of a run is done. It is after a whole optimizer update."""
    if share == 1:
        return iters
    updates = max(math.floor(share * iters) // steps_per_update, 1)
    return min(updates * steps_per_update, iters)


def get_progress(run: StoredRun) -> Fraction:
    """Return the share of its planned steps that a run has done. An early stop counts as all."""
    has_ended = run.status in ("finished", "stopped") and not is_paused(run)
    if has_ended or not run.training_config.iters:
        return Fraction(1)
    return Fraction(run.summary.step or 0, run.training_config.iters)


def find_best_so_far(run: StoredRun, last_step: int) -> tuple[int, float] | None:
    """Return the step and the value of a run's best trained validation, up to a step."""
    if run.objective is None:
        return None
    steps, values = run.series(run.objective.key)
    candidates = [
        (int(step), float(value))
        for step, value in zip(steps, values, strict=True)
        if 0 < step <= last_step and math.isfinite(value)
    ]
    cost = run.objective.cost
    return min(candidates, key=lambda candidate: cost(candidate[1]), default=None)


def sort_by_best_so_far(last_steps: dict[StoredRun, int]) -> list[StoredRun]:
    """Sort runs by their best validation up to a step of each. Those without one come last."""
    bests = {run: find_best_so_far(run, step) for run, step in last_steps.items()}
    costs = {
        run: run.objective.cost(best[1]) for run, best in bests.items() if best and run.objective
    }
    monitor = next((run.objective for run in costs), None)
    metric = stored_results.find_per_example_metric(monitor, costs) if monitor else None
    if metric is not None:
        # Runs with different batch sizes validate on different numbers of rows.
        entries = [_make_entry(run, metric, last_steps[run]) for run in costs]
        shared = restrict_to_shared_examples([entry.measurement for entry in entries])
        if all(shared):
            costs = {
                run: metric.cost(scores.mean) for run, scores in zip(costs, shared, strict=True)
            }
    return sorted(last_steps, key=lambda run: costs.get(run, math.inf))


def rank_trials(
    runs: list[StoredRun], monitor: MonitoredMetric, metric: Metric | None
) -> Ranking[StoredRun]:
    """Rank the run with the best value first and the others by how far they came, and test it.

    The leader is tested against each other run at the last point that both have reached.
    """

    def sort_key(run: StoredRun) -> tuple[bool, Fraction, float]:
        cost = monitor.cost(run.best.value if run.best else None)
        return run.status in _FAILED_STATUSES, -get_progress(run), cost

    others = sorted(runs, key=sort_key)
    last_steps = {
        run: run.summary.step or 0 for run in others if run.status not in _FAILED_STATUSES
    }
    leader = sort_by_best_so_far(last_steps)[0]
    others.remove(leader)
    order = [leader, *others]
    margins = []
    for other in others:
        margin = _test_lead(leader, other, metric, len(others)) if metric else None
        if margin is not None:
            margins.append(margin)
    if not margins:
        return Ranking("unmeasured", order)
    return Ranking("win" if is_win(margins) else "tie", order, margins)


def _test_lead(
    leader: StoredRun, other: StoredRun, metric: Metric, comparisons: int
) -> Margin[StoredRun] | None:
    """Compare two runs up to the point that both reached, if both have scores there."""
    share = min(get_progress(leader), get_progress(other))
    steps = [math.ceil(share * run.training_config.iters) for run in (leader, other)]
    if share < 1 and leader.training_config.batch_size == other.training_config.batch_size:
        step = min(int(get_progress(run) * run.training_config.iters) for run in (leader, other))
        steps = [step, step]
    entries = [
        _make_entry(run, metric, step) for run, step in zip((leader, other), steps, strict=True)
    ]
    shared = restrict_to_shared_examples([entry.measurement for entry in entries])
    if not all(shared):
        return None
    first, second = (
        replace(entry, measurement=scores) for entry, scores in zip(entries, shared, strict=True)
    )
    first = replace(first, picked_from=first.picked_from * comparisons)
    (margin,) = compute_margins([first, second])
    return replace(margin, step=None if share == 1 else steps[0])


def _make_entry(run: StoredRun, metric: Metric, last_step: int) -> RankingEntry[StoredRun]:
    """Return the per-example scores of a run's best validation up to a step."""
    best = find_best_so_far(run, last_step)
    if best is None or run.objective is None:
        return RankingEntry(run, Measurement(VAL_NLL))
    steps = run.series(run.objective.key)[0]
    return RankingEntry(
        model=run,
        measurement=stored_results.read_measurement(run, metric, best[0]),
        picked_from=int(np.count_nonzero((steps > 0) & (steps <= last_step))),
    )
