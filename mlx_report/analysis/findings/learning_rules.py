"""Rules about what the model has learned: overfitting, no progress, or more progress to come."""

import numpy as np

from mlx_report.analysis import stored_results
from mlx_report.analysis.findings import advice
from mlx_report.analysis.findings.curves import (
    RunCurves,
    estimate_noise,
    format_change,
    median,
    split_quarters,
)
from mlx_report.analysis.findings.finding import Finding, rule
from mlx_report.analysis.verdict import BaselineResult
from mlx_report.runs.migrations import resamples_validation_batches
from mlx_report.runs.run import StoredRun
from mlx_report.utils.advice import Advice
from mlx_report.utils.arrays import Floats
from mlx_report.utils.formatting import format_number
from mlx_report.utils.metrics import find_metric

_DEFAULT_VALIDATION_BATCHES = 25
_MIN_REPORTS_TO_IGNORE_LAST = 12  # In a shorter curve, one high value at the end looks like a rise.
_MIN_STEPS_TO_LEARN = 20  # No progress is expected to show sooner.
_MIN_SAMPLE_TOKENS_FOR_ALARM = 50  # A shorter limit cuts off healthy answers too.


@rule("overfitting", outranked_by=("divergence", "relapse", "memorized"))
def detect_overfitting(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Report a held-out metric that got worse while the training loss fell or stayed far lower."""
    held_out = curves.held_out
    train = curves.train
    if len(held_out.values) < 2:
        return None
    best_index = int(curves.held_out_costs.argmin())
    best_step = int(held_out.steps[best_index])
    best_value = held_out.values[best_index]
    earlier_losses = train.values[train.steps <= best_step + 1]
    later_losses = train.values[train.steps > best_step + 1]
    if not len(later_losses):
        return None
    loss_at_best = (
        _median_of_last_quarter(earlier_losses) if len(earlier_losses) else later_losses[0]
    )
    final_loss = _median_of_last_quarter(later_losses)
    if best_index == 0 and curves.sign > 0 and final_loss > best_value:
        return None  # It has not even learned the training set.

    # A wide gap between the two losses is evidence in itself, so a smaller rise is enough.
    validation_losses = curves.validation.values
    has_wide_gap = len(validation_losses) > 0 and final_loss < 0.6 * validation_losses[-1]
    if not _has_worsened(run, curves, best_index, sigmas=1.5 if has_wide_gap else 3):
        return None
    if final_loss >= 0.95 * loss_at_best and not has_wide_gap:
        return None

    direction = "rose" if curves.sign > 0 else "fell"
    change = format_change(best_value, held_out.values[-1])
    start, end = _measure_later_trend(earlier_losses, later_losses)
    if end < start:
        train_trend = f"fell {format_change(start, end)}"
    elif has_wide_gap or end <= 1.05 * start + 3 * estimate_noise(train.values):
        train_trend = f"ended at {format_number(later_losses[-1])}"
    else:  # Both got worse, which is not overfitting.
        return Finding(
            kind="relapse",
            step=best_step,
            message=(
                f"After step {best_step:,}, the {curves.train_name} rose "
                f"{format_change(start, end)}, and the {curves.held_out_name} {direction} {change}."
            ),
            advice=advice.suggest_weights(run, best_step),
            learning_rate_factor=0.3,
        )
    # If no trained weights were the best, stopping earlier would not have helped.
    remedy = advice.suggest_early_stopping(run) if best_step else "Add training data."
    return Finding(
        kind="overfitting",
        step=best_step,
        message=(
            f"Overfitting: after step {best_step:,}, the {curves.held_out_name} {direction} "
            f"{change}, while the {curves.train_name} {train_trend}."
        ),
        advice=Advice.combine(advice.suggest_weights(run, best_step), remedy),
    )


def _measure_later_trend(earlier: Floats, later: Floats) -> tuple[float, float]:
    """Return the level of a loss where `later` begins and where it ends, as a chart shows them.

    The first level is from both sides of that point. Earlier values alone would put it too high
    on a falling curve, and so hide a rise.
    """
    radius = max(min(len(earlier), len(later)) // 8, 1)
    start = median(np.concatenate([earlier[-radius - 1 :], later[:radius]]))
    end = _median_of_last_quarter(later)
    if len(later) < _MIN_REPORTS_TO_IGNORE_LAST:
        end = max(end, float(later[-1]))
    return start, end


def _median_of_last_quarter(values: Floats) -> float:
    """Return the median of the last quarter of the values, or of the last three if that is more."""
    return median(values[-max(3, len(values) // 4) :])


def _has_worsened(run: StoredRun, curves: RunCurves, best_index: int, sigmas: float) -> bool:
    """Return whether the last held-out value is significantly worse than the best one.

    A paired test decides if there are enough per-example scores. Otherwise the change has to
    exceed `sigmas` times the noise.
    """
    costs = curves.held_out_costs
    best_cost = costs[best_index]
    final_cost = costs[-1]
    if len(costs) - best_index > 3:
        # With several points since the best, one of the two before the last must be worse too.
        final_cost = min(final_cost, median(costs[-3:]))
    if final_cost - best_cost <= max(0.05 * abs(best_cost), curves.min_change):
        return False
    metric = find_metric(run.objective.key) if run.objective else None
    if metric and not _resamples_validation(run):
        steps = curves.held_out.steps
        best = stored_results.read_measurement(run, metric, int(steps[best_index]))
        last = stored_results.read_measurement(run, metric, int(steps[-1]))
        result = BaselineResult.from_measurements("base", best, last)
        if result and not result.has_too_few_examples:
            return result.outcome == "worse"
    return bool(final_cost - best_cost > sigmas * _estimate_held_out_noise(run, curves))


def _estimate_held_out_noise(run: StoredRun, curves: RunCurves) -> float:
    """Estimate the standard deviation of a held-out value.

    A few validations cannot show it. For an mlx-lm run, the noise of the training loss is then
    scaled to the number of batches in a validation.
    """
    held_out = curves.held_out
    train = curves.train
    if len(held_out.values) >= 8 or curves.sign < 0 or not advice.uses_mlx_lm_flags(run):
        return estimate_noise(held_out.values[1:])
    validation_batches = run.training_config.val_batches
    if validation_batches <= 0:
        validation_batches = _DEFAULT_VALIDATION_BATCHES
    batches_per_report = median(np.diff(train.steps, prepend=0).astype(float))
    settled_losses = train.values[len(train.values) // 3 :]  # The initial fall is not noise.
    return float(estimate_noise(settled_losses) * (batches_per_report / validation_batches) ** 0.5)


def _resamples_validation(run: StoredRun) -> bool:
    """Return whether each validation drew new random batches, as plain mlx-lm does."""
    return advice.uses_mlx_lm_flags(run) and resamples_validation_batches(run.config)


@rule("no_learning", outranked_by=("divergence", "relapse", "memorized"))
def detect_no_learning(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Report a run in which neither the training loss nor the held-out metric clearly improved."""
    train = curves.train
    held_out = curves.held_out
    has_validations = len(held_out.values) > 1 and held_out.steps[-1] >= _MIN_STEPS_TO_LEARN
    min_reports = 4 if has_validations else 8
    if len(train.values) < min_reports:
        return None
    first_quarter, *_, last_quarter = split_quarters(train.values)
    start = float(first_quarter.mean())
    end = float(last_quarter.mean())
    noise = estimate_noise(train.values)
    fall_by_chance = 2.5 * noise * (2 / len(last_quarter)) ** 0.5
    has_fallen = start - end > min(max(0.02 * start, fall_by_chance), 0.12 * start)
    has_fallen_early = first_quarter[0] - end > 0.05 * end + 3 * noise
    if has_fallen or has_fallen_early or end <= curves.min_change:
        return None
    if _has_held_out_improved(run, curves):
        return None
    return Finding(
        kind="no_learning",
        step=int(train.steps[-1]),
        message=(
            f"The {curves.train_name} did not clearly fall: {format_number(start)} in the first "
            f"quarter, and {format_number(end)} in the last."
        ),
        advice=Advice("Also check the schedule, and which layers are trained."),
        learning_rate_factor=10,
    )


def _has_held_out_improved(run: StoredRun, curves: RunCurves) -> bool:
    """Return whether the held-out metric is typically 3% better than at first, beyond chance."""
    costs = curves.held_out_costs
    if len(costs) < 2:
        return False
    gain = costs[0] - median(costs[1:])
    is_chance = gain < 2 * _estimate_held_out_noise(run, curves) and _resamples_validation(run)
    return bool(gain > 0.03 * abs(costs[0]) and not is_chance)


@rule("untrained_best", outranked_by=("divergence", "no_learning", "overfitting", "memorized"))
def detect_untrained_best(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Report a run that has ended with its best held-out value at step 0, before any training."""
    held_out = curves.held_out
    if len(held_out.values) < 2 or held_out.steps[0] != 0 or curves.held_out_costs.argmin() != 0:
        return None
    if run.status == "running" or not (run.best and run.best.step == 0):
        return None
    start = held_out.values[0]
    if start <= curves.min_change:
        return None
    has_worsened = curves.sign * (held_out.values[-1] - start) > 0.03 * abs(start)
    if has_worsened:
        remedy = "Also check that the training and validation sets are similar."
    else:
        remedy = "If the base model already does this task well, validate on harder rows."
    return Finding(
        kind="untrained_best",
        step=0,
        message=(
            f"Training did not help: the {curves.held_out_name} never improved on its initial "
            f"value, {format_number(start)}."
        ),
        advice=Advice(remedy),
        learning_rate_factor=0.3 if has_worsened else None,
    )


@rule("endless_samples", outranked_by=("divergence", "relapse"))
def detect_endless_samples(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Report a run whose latest generated samples all reached the token limit without stopping."""
    unfinished = run.curve("unfinished_samples").finite()
    if not len(unfinished.values) or unfinished.steps[-1] == 0 or unfinished.values[-1] < 1:
        return None
    step = int(unfinished.steps[-1])
    limit = run.training_config.sample_max_tokens
    return Finding(
        kind="endless_samples",
        step=step,
        message=f"At step {step:,}, no sample had stopped after {limit} tokens.",
        advice=Advice(
            "If the answers are that long, raise --sample-max-tokens. Otherwise the model has not "
            "learned to stop: `mlx_report check` lists the rows that lack an end token."
        ),
        alarm=limit >= _MIN_SAMPLE_TOKENS_FOR_ALARM,
    )


@rule(
    "still_improving",
    outranked_by=("divergence", "relapse", "nan_validation", "no_learning", "overfitting"),
)
def detect_still_improving(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Report a finished run whose held-out metric still improved clearly in the last quarter."""
    held_out = curves.held_out
    costs = curves.held_out_costs
    if run.status not in ("finished", "stopped") or len(costs) < 3 or costs[-1] > costs.min():
        return None
    if not curves.ends_finite or _is_only_padding_improving(run, curves):
        return None
    last_step = int(held_out.steps[-1])
    reference_step = max(0.75 * last_step, held_out.steps[0])
    reference = int(np.flatnonzero(held_out.steps <= reference_step)[-1])
    if reference == 0:
        return None  # The first validation is of untrained weights, so it says nothing of the end.
    # Measure from the best value so far, because recovering from a setback is not progress.
    gain = costs[: reference + 1].min() - costs[-1]
    noise = estimate_noise(costs[len(costs) // 2 :])
    if gain <= max(0.05 * abs(costs[-1]), 4 * noise, curves.min_change):
        return None
    direction = "falling" if curves.sign > 0 else "rising"
    return Finding(
        kind="still_improving",
        step=last_step,
        message=(
            f"The {curves.held_out_name} was still {direction} at the end: from "
            f"{format_number(held_out.values[reference])} at step {held_out.steps[reference]:,} to "
            f"{format_number(held_out.values[-1])}."
        ),
        advice=advice.suggest_training_longer(run),
        alarm=False,
    )


def _is_only_padding_improving(run: StoredRun, curves: RunCurves) -> bool:
    """Return whether the monitored loss counts padding, and the loss without it has turned up."""
    counts_padding = run.objective and run.objective.key in ("val_loss", "val_perplexity")
    if not counts_padding or curves.unpadded is None:
        return False
    return bool(curves.unpadded.values[-1] > curves.unpadded.values.min())
