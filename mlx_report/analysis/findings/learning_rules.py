"""Findings about what the model has learned."""

import numpy as np

from mlx_report.analysis import stored
from mlx_report.analysis.findings import advice
from mlx_report.analysis.findings.curves import Curves, from_to, level, noise, quarters
from mlx_report.analysis.findings.finding import Finding, rule
from mlx_report.analysis.verdict import BaselineResult
from mlx_report.runs.migrations import resamples_validation_batches
from mlx_report.runs.run import StoredRun
from mlx_report.utils.advice import Advice
from mlx_report.utils.formatting import format_number
from mlx_report.utils.metrics import find_metric

_USUAL_VALIDATION_BATCHES = 25
_FEWEST_STEPS = 20  # Nothing is expected to show sooner.
_LONG_ENOUGH_SAMPLE = 50  # tokens


@rule(outranked_by=("divergence", "relapse"))
def overfitting(run: StoredRun, curves: Curves) -> Finding | None:
    val, train, sign = curves.held_out, curves.train, curves.sign
    if len(val.values) < 2:
        return None
    at = int((sign * val.values).argmin())
    step, best = int(val.steps[at]), val.values[at]
    earlier, later = train.values[train.steps <= step + 1], train.values[train.steps > step + 1]
    if not len(later):
        return None
    then = level(earlier[-max(3, len(earlier) // 4) :]) if len(earlier) else later[0]
    since = level(later[-max(3, len(later) // 4) :])
    is_far_lower = len(curves.validation.values) and since < 0.6 * curves.validation.values[-1]
    if at == 0 and sign > 0 and since > best:  # It has not even learned the training set.
        return None
    # A wide gap between the two losses is evidence in itself, so less is asked of the rise.
    has_worsened = _has_worsened(run, curves, at, scatters=1.5 if is_far_lower else 3)
    if not has_worsened or (since >= 0.95 * then and not is_far_lower):
        return None
    trend = f"fell {from_to(then, since)}" if since < then else f"stayed at {format_number(since)}"
    return Finding(
        "overfitting",
        step,
        f"After step {step:,} the {curves.held_out_name} {'rose' if sign > 0 else 'fell'} "
        f"{from_to(best, val.values[-1])}, while the {curves.train_name} {trend}.",
        Advice.combine(advice.good_weights(run, step), advice.stop_sooner(run)),
    )


def _has_worsened(run: StoredRun, curves: Curves, at: int, scatters: float) -> bool:
    """Whether the last held-out value is worse than the one `at` the best, beyond luck."""
    val = curves.held_out
    costs = curves.sign * val.values
    # With several points since the best, one of the two before the last must be worse too.
    now = min(costs[-1], level(costs[-3:])) if len(costs) - at > 3 else costs[-1]
    if now - costs[at] <= max(0.05 * abs(costs[at]), curves.floor):
        return False
    metric = run.objective and find_metric(run.objective.key)
    if metric and not _draws_anew(run):
        best, last = (stored.read_measurement(run, metric, int(val.steps[i])) for i in (at, -1))
        if (found := BaselineResult.of("base", best, last)) and not found.has_too_few_examples:
            return found.outcome == "worse"
    return bool(now - costs[at] > scatters * _scatter(run, curves))


def _scatter(run: StoredRun, curves: Curves) -> float:
    """Of the held-out values. A few cannot show it, but the training reports' batches can."""
    val, train = curves.held_out, curves.train
    if len(val.values) >= 8 or curves.sign < 0 or not advice.has_flags(run):
        return noise(val.values[1:])
    batches = run.recipe.val_batches if run.recipe.val_batches > 0 else _USUAL_VALIDATION_BATCHES
    per_report = level(np.diff(train.steps, prepend=0).astype(float))
    settled = train.values[len(train.values) // 3 :]  # The first fall is no noise.
    return float(noise(settled) * (per_report / batches) ** 0.5)


@rule(outranked_by=("divergence", "relapse"))
def no_learning(run: StoredRun, curves: Curves) -> Finding | None:
    train, val = curves.train, curves.held_out
    costs = curves.sign * val.values
    has_validations = len(costs) > 1 and val.steps[-1] >= _FEWEST_STEPS
    if len(train.values) < (4 if has_validations else 8):
        return None
    first, *_, last = quarters(train.values)
    start, end, scatter = float(first.mean()), float(last.mean()), noise(train.values)
    chance = 2.5 * scatter * (2 / len(last)) ** 0.5
    has_fallen = start - end > min(max(0.02 * start, chance), 0.12 * start)
    if has_fallen or first[0] - end > 0.05 * end + 3 * scatter or end <= curves.floor:
        return None
    if len(costs) > 1:
        gain = costs[0] - level(costs[1:])
        is_luck = gain < 2 * _scatter(run, curves) and _draws_anew(run)
        if gain > 0.03 * abs(costs[0]) and not is_luck:
            return None
    return Finding(
        "no_learning",
        int(train.steps[-1]),
        f"The {curves.train_name} did not clearly fall: {format_number(start)} in the first quarter, and "
        f"{format_number(end)} in the last.",
        Advice("Check too that the schedule and the trained layers are as meant."),
        rate_factor=10,
    )


def _draws_anew(run: StoredRun) -> bool:
    return advice.has_flags(run) and resamples_validation_batches(run.config)


@rule(outranked_by=("divergence", "no_learning"))
def untrained_best(run: StoredRun, curves: Curves) -> Finding | None:
    val = curves.held_out
    if len(val.values) < 2 or val.steps[0] != 0 or (curves.sign * val.values).argmin() != 0:
        return None
    if run.status == "running" or not (run.best and run.best.step == 0):
        return None
    if val.values[0] <= curves.floor:
        return None
    has_worsened = curves.sign * (val.values[-1] - val.values[0]) > 0.03 * abs(val.values[0])
    said = "Check too that the two sets are alike."
    if not has_worsened:
        said = "It got no worse either. If the base already does this well, hold out harder rows."
    return Finding(
        "untrained_best",
        0,
        f"The best weights are the untrained ones: the {curves.held_out_name} never beat its "
        f"starting {format_number(val.values[0])}.",
        Advice(said),
        rate_factor=0.3 if has_worsened else None,
    )


@rule(outranked_by=("divergence", "relapse"))
def endless_samples(run: StoredRun, curves: Curves) -> Finding | None:
    curve = run.curve("unfinished_samples").finite()
    if not len(curve.values) or curve.steps[-1] == 0 or curve.values[-1] < 1:
        return None
    limit = run.recipe.sample_max_tokens
    return Finding(
        "endless_samples",
        int(curve.steps[-1]),
        f"At step {curve.steps[-1]:,}, no sample had stopped after {limit} tokens.",
        Advice(
            "If answers are that long, raise --sample-max-tokens. If not, the model has not "
            "learned to stop: see that `mlx_report check` finds no row without an end."
        ),
        alarm=limit >= _LONG_ENOUGH_SAMPLE,
    )


@rule(outranked_by=("divergence", "relapse", "nan_validation", "no_learning", "overfitting"))
def still_improving(run: StoredRun, curves: Curves) -> Finding | None:
    val, costs = curves.held_out, curves.sign * curves.held_out.values
    if run.status not in ("finished", "stopped") or len(costs) < 3 or costs[-1] > costs.min():
        return None
    if not curves.ends_finite:
        return None
    is_padded = run.objective and run.objective.key in ("val_loss", "val_perplexity")
    if is_padded and (nll := curves.unpadded) and nll.values[-1] > nll.values.min():
        return None  # Only the padding is still being learned.
    end = int(val.steps[-1])
    since = int(np.flatnonzero(val.steps <= max(0.75 * end, val.steps[0]))[-1])
    # The first validation is of untrained weights, so a fall from there says nothing of the end.
    gain = costs[: since + 1].min() - costs[-1]  # Coming back from a wobble is no progress.
    if not since or gain <= max(
        0.05 * abs(costs[-1]), 4 * noise(costs[len(costs) // 2 :]), curves.floor
    ):
        return None
    schedule = "Its lr_schedule has to be as long." if run.recipe.lr_schedule else ""
    longer = advice.going_on(run, "--iters", str(2 * (run.summary.step or end)))
    return Finding(
        "still_improving",
        end,
        f"The {curves.held_out_name} was still {'falling' if curves.sign > 0 else 'rising'} at the "
        f"end: from {format_number(val.values[since])} at step {val.steps[since]:,} to "
        f"{format_number(val.values[-1])}.",
        Advice.combine("Train for longer.", schedule, longer),
        alarm=False,
    )
