"""Rules about unstable training: a loss that diverged, rose again, spiked or was not finite."""

import numpy as np

from mlx_report.analysis.findings import advice
from mlx_report.analysis.findings.curves import (
    RunCurves,
    compute_rolling_median,
    describe_batch_rows,
    estimate_noise,
    format_change,
    get_training_curve,
    median,
)
from mlx_report.analysis.findings.finding import Finding, rule
from mlx_report.analysis.findings.learning_rates import DIVERGENCE_FACTOR
from mlx_report.runs.run import StoredRun
from mlx_report.utils.advice import Advice
from mlx_report.utils.arrays import Floats
from mlx_report.utils.formatting import format_count, format_number

_MAX_STEPS_LISTED = 5
_SPIKE_SIGMAS = 4.5
_EMPTY_BATCH_ADVICE = (
    "The loss of a batch is NaN if all its answers are truncated or masked. Raise "
    "--max-seq-length. `mlx_report check` lists such rows, and mlx_report.lora skips them."
)
_TRUNCATION_ADVICE = f"Some examples were truncated. {_EMPTY_BATCH_ADVICE}"


def _count_trailing_non_finite(run: StoredRun) -> int:
    """Count the consecutive NaN or infinite training losses at the end of a run."""
    is_finite = np.isfinite(get_training_curve(run).values)
    last_finite = int(np.flatnonzero(is_finite).max(initial=-1))
    return len(is_finite) - 1 - last_finite


def _ended_with_non_finite_weights(run: StoredRun) -> bool:
    """Return whether the last training loss is not finite, and the weights were not checked.

    A launcher checks the weights before it saves them, so they are finite if it ended in order.
    """
    was_checked = run.launcher is not None and run.status in ("finished", "stopped", "interrupted")
    return _count_trailing_non_finite(run) > 0 and not was_checked


def _estimate_log_noise(losses: Floats) -> float:
    """Estimate the noise of a loss relative to its size, as a standard deviation of its log."""
    return estimate_noise(np.log(losses + 1e-9))


@rule("non_finite_loss")
def detect_non_finite_loss(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Report training losses that were NaN or infinite in a run that survived them."""
    curve = get_training_curve(run)
    steps = curve.steps[~np.isfinite(curve.values)]
    if not len(steps) or _ended_with_non_finite_weights(run):
        return None
    first_steps = steps[:_MAX_STEPS_LISTED].tolist()
    step_list = ", ".join(f"{step:,}" for step in first_steps)
    if len(steps) > _MAX_STEPS_LISTED:
        step_list += " and later"
    message = (
        f"The training loss was not finite in {format_count(len(steps), 'report')}, at step "
        f"{step_list}, and training continued."
    )
    for step in first_steps:
        message += describe_batch_rows(run, step, f"Step {step:,} had")
    return Finding(
        kind="non_finite_loss",
        step=first_steps[0],
        message=message,
        advice=Advice(
            "An overflow at a masked position can cause this without harming the weights. If it "
            "happens again, use bfloat16 weights instead of float16."
        ),
        alarm=False,
    )


@rule("negative_loss")
def detect_negative_loss(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Say that the loss curves were not checked, if the training loss is often negative."""
    if not curves.is_often_negative:
        return None
    curve = get_training_curve(run)
    steps = curve.steps[curve.values < 0]
    return Finding(
        kind="negative_loss",
        step=int(steps[0]),
        message=(
            f"The {curves.train_name} is negative in {format_count(len(steps), 'report')}, so the "
            "loss curves were not checked for overfitting, spikes or a lack of progress."
        ),
        advice=Advice("If this loss should never be negative, check its sign."),
        alarm=False,
    )


@rule("nan_validation", outranked_by=("divergence",))
def detect_nan_validation(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Report a run whose last validation loss is NaN or infinite."""
    curve = run.journals.history().loss("validation")
    if not len(curve.values) or np.isfinite(curve.values[-1]):
        return None
    subject = "The last validation" if np.isfinite(curve.values).any() else "Every validation"
    if advice.get_run_origin(run) == "mlx-lm log":
        remedy = _EMPTY_BATCH_ADVICE
    else:
        remedy = "Check for validation rows without target tokens, and for float16 overflows."
    return Finding(
        kind="nan_validation",
        step=int(curve.steps[-1]),
        message=f"{subject} gave a non-finite loss, so the quality of the weights is unknown.",
        advice=Advice(remedy),
    )


@rule("divergence")
def detect_divergence(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Report a loss that became non-finite for good, or that shot up and stayed above its start."""
    remedy = ""
    if _ended_with_non_finite_weights(run):
        step, message = _describe_non_finite_ending(run, curves)
        remedy = _explain_non_finite_ending(run, curves)
    elif (non_finite_step := _find_validation_divergence(run, curves)) is not None:
        step = non_finite_step
        message = f"The validation loss became non-finite at step {step:,}."
    elif run.status == "diverged":
        step = run.summary.step or 0
        message = f"Training diverged: {run.reason}."
    elif (explosion := _find_loss_explosion(curves)) is not None:
        step, message = explosion
    else:
        return None
    weights_advice = None
    if run.best and run.best.step:
        weights_advice = advice.suggest_weights(run, run.best.step)
    return Finding(
        kind="divergence",
        step=step,
        message=message,
        advice=Advice.combine(remedy, weights_advice),
        learning_rate_factor=None if remedy == _TRUNCATION_ADVICE else DIVERGENCE_FACTOR,
    )


def _describe_non_finite_ending(run: StoredRun, curves: RunCurves) -> tuple[int, str]:
    """Return the step from which the training loss stayed non-finite, and a message about it."""
    curve = get_training_curve(run)
    index = len(curve.values) - _count_trailing_non_finite(run)
    step = int(curve.steps[index])
    message = f"The {curves.train_name} became {curve.values[index]} at step {step:,}"
    message += f", after {format_number(curve.values[index - 1])}." if index else "."
    return step, message + describe_batch_rows(run, step, "That batch had")


def _explain_non_finite_ending(run: StoredRun, curves: RunCurves) -> str:
    """Return the most likely cause of a non-finite loss: instability, truncation or float16."""
    losses = curves.train.values
    if len(losses) > 2 and losses[-1] > 1.5 * median(losses[-6:-1]):
        return "The loss was already rising."
    truncation_keys = ("truncated_batches", "truncated_examples")
    was_truncated = any(run.curve(key).values.any() for key in truncation_keys)
    # Only `mlx_report.lora` skips a batch with nothing to learn.
    if was_truncated and run.launcher != "lora":
        return _TRUNCATION_ADVICE
    return "If the weights are float16, use bfloat16, which does not overflow."


def _find_validation_divergence(run: StoredRun, curves: RunCurves) -> int | None:
    """Return the step from which a validation loss that had been finite stayed non-finite.

    The result is None if a later, finite training loss shows that the weights are still sound.
    """
    if not len(curves.validation.steps):
        return None
    last_finite_step = curves.validation.steps[-1]
    all_steps = run.journals.history().loss("validation").steps
    later_steps = all_steps[all_steps > last_finite_step]
    if not len(later_steps) or np.any(curves.train.steps > last_finite_step + 1):
        return None
    return int(later_steps[0])


def _find_loss_explosion(curves: RunCurves) -> tuple[int, str] | None:
    """Return the step and a message if a finite training loss shot up and ended above its start.

    It can shoot up before the first training report, and then spend the run coming down. So the
    first validation loss is tried as the start too.
    """
    train = curves.train
    if len(train.values) < 3:
        return None
    peak = train.values.max()
    start = float(train.values[: min(2, len(train.values) // 2)].max())
    end = median(train.values[-max(len(train.values) // 4, 1) :])
    if end > 2 * start + curves.min_change and start + curves.min_change > 0:
        rise = format_change(start, peak)
        reference = "its initial value"
    elif _has_exploded_since_first_validation(curves, final_loss=end):
        start = float(curves.validation.values[0])
        rise = f"to {format_number(peak)}"
        reference = f"the first validation loss, {format_number(start)}"
    else:
        return None
    threshold = 2 * start if peak > 2 * start else end
    step = int(train.steps[np.argmax(train.values >= threshold)])
    message = (
        f"Training diverged: the {curves.train_name} rose {rise}, and ended at "
        f"{format_number(train.values[-1])}, above {reference}."
    )
    return step, message


def _has_exploded_since_first_validation(curves: RunCurves, final_loss: float) -> bool:
    """Return whether training went far above the first validation loss, and both ended above it."""
    validation = curves.validation
    if len(validation.values) < 2 or validation.steps[0] > curves.train.steps[0]:
        return False
    start = float(validation.values[0])
    peak = curves.train.values.max()
    has_doubled = peak > 2 * start + curves.min_change
    has_jumped_and_never_improved = peak > 1.5 * start and validation.values.argmin() == 0
    ends_higher = min(final_loss, validation.values[-1]) > 1.05 * start + curves.min_change
    return bool((has_doubled or has_jumped_and_never_improved) and ends_higher)


@rule("relapse", outranked_by=("divergence",))
def detect_relapse(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Report a training loss that fell and then rose for good, along with any validation loss."""
    train = curves.train
    validation = curves.unpadded or curves.validation
    if len(train.values) < 8:
        return None
    width = max(len(train.values) // 8, 3)
    smoothed = compute_rolling_median(train.values, width)
    end = float(smoothed[-1])
    # The lowest of many medians is too low by chance, by a few of their standard errors.
    chance_ratio = np.exp(min(3.5 * _estimate_log_noise(train.values) / width**0.5, 50))
    if len(validation.values) > 2:
        best_loss = validation.values.min()
        last_loss = validation.values[-1]
        step = int(validation.steps[validation.values <= 1.1 * best_loss][-1])
        last_window = max(int(np.searchsorted(train.steps, step)) - width // 2, 0)
        lowest = float(smoothed[: last_window + 1].min())
        has_validation_risen = last_loss > 1.2 * best_loss + curves.min_change
        has_risen = has_validation_risen and end > max(1.15, chance_ratio**0.6) * lowest
        name = "validation loss without padding" if curves.unpadded else "validation loss"
        loss_at_step = validation.values[validation.steps == step][0]
        evidence = f", and the {name} {format_change(loss_at_step, last_loss)}"
    else:
        step = int(train.steps[smoothed.argmin() + width // 2])
        lowest = float(smoothed.min())
        has_risen = end > 1.5 * chance_ratio * lowest + curves.min_change
        evidence = ""
    if not has_risen or end - lowest < curves.min_change:
        return None
    if run.best and run.best.step > step:
        weights_advice = Advice("Even the best weights are from after the rise.")
    else:
        weights_advice = advice.suggest_weights(run, run.best.step if run.best else step)
    rise = format_change(lowest, end)
    return Finding(
        kind="relapse",
        step=step,
        message=f"After step {step:,}, the {curves.train_name} rose {rise}{evidence}.",
        advice=weights_advice,
        learning_rate_factor=0.3,
    )


@rule("loss_spike", outranked_by=("divergence", "relapse"))
def detect_loss_spike(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Report the largest brief jump in the training loss, with the data rows behind it if known."""
    losses = curves.train.values
    width = min(20, max(4, len(losses) // 8))
    if len(losses) <= 2 * width:
        return None
    # Each block of reports, after the first, is compared with itself and the block before it.
    all_blocks = np.pad(losses, (0, -len(losses) % width), "edge").reshape(-1, width)
    blocks = all_blocks[1:]
    previous_blocks = all_blocks[:-1]
    typical = np.median(np.hstack([previous_blocks, blocks]), axis=1)
    peaks = blocks.max(axis=1)
    # Compare ratios, because the losses of small batches have a long upper tail.
    is_outlier = peaks > typical * np.exp(min(_SPIKE_SIGMAS * _estimate_log_noise(losses), 50))
    min_jump = np.maximum(0.4 * typical, 0.15 * losses[:3].max() + curves.min_change)
    is_large = peaks - previous_blocks.max(axis=1) > min_jump
    spikes = np.flatnonzero(is_outlier & is_large)
    if not len(spikes):
        return None

    def get_peak_step(block: int) -> int:
        return int(curves.train.steps[(block + 1) * width + int(blocks[block].argmax())])

    largest = int(spikes[np.argmax((peaks - typical)[spikes])])
    step = get_peak_step(largest)
    rows = describe_batch_rows(run, step, "The batch with the highest loss had")
    message = (
        f"The {curves.train_name} jumped to {format_number(peaks[largest])} at step {step:,}, from "
        f"about {format_number(typical[largest])}.{rows}"
    )
    if len(spikes) > 1:
        message += f" It is the largest of {len(spikes)} spikes."
    for block in spikes[spikes != largest][:_MAX_STEPS_LISTED].tolist():
        other_step = get_peak_step(block)
        message += describe_batch_rows(run, other_step, f"The one at step {other_step:,} had")
    where = "those rows" if rows else "the rows near that step"
    return Finding(
        kind="loss_spike",
        step=step,
        message=message,
        advice=Advice(f"Check {where} for bad examples."),
    )
