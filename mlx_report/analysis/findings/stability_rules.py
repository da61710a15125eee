"""Findings about a loss that went the wrong way."""

import numpy as np

from mlx_report.analysis.findings import advice
from mlx_report.analysis.findings.curves import (
    Curves,
    from_to,
    get_training_curve,
    level,
    noise,
    rolling_level,
    rows_at,
)
from mlx_report.analysis.findings.finding import Finding, rule
from mlx_report.analysis.findings.learning_rates import BLEW_UP
from mlx_report.runs.run import StoredRun
from mlx_report.utils.advice import Advice
from mlx_report.utils.formatting import format_count, format_number

_MOST_NAMED = 5
_SPIKE_SCATTERS = 4.5
_EMPTY_BATCH = (
    "A batch whose answers were all cut off or masked gives 0/0. Raise --max-seq-length; "
    "`mlx_report check` names the rows, and mlx_report.lora passes over them."
)
_WERE_CUT_OFF = f"Examples were cut off, and the loss was not rising. {_EMPTY_BATCH}"


def _ends_not_finite(run: StoredRun) -> int:
    """How many of the last training losses are NaN or infinite, in a row."""
    finite = np.isfinite(get_training_curve(run).values)
    return len(finite) - 1 - int(np.flatnonzero(finite).max(initial=-1))


def _is_lost(run: StoredRun) -> bool:
    """A launcher checks the weights before it saves them, so its `finished` is to be believed."""
    checked = run.launcher is not None and run.status in ("finished", "stopped", "interrupted")
    return bool(_ends_not_finite(run)) and not checked


@rule()
def non_finite_loss(run: StoredRun, curves: Curves) -> Finding | None:
    curve = get_training_curve(run)
    steps = curve.steps[~np.isfinite(curve.values)]
    if not len(steps) or _is_lost(run):
        return None
    listed = ", ".join(f"{step:,}" for step in steps[:_MOST_NAMED]) + (
        " and later" if steps[_MOST_NAMED:].size else ""
    )
    return Finding(
        "non_finite_loss",
        int(steps[0]),
        f"The training loss was not finite in {format_count(len(steps), 'report')}, at step {listed}, "
        "and training went on."
        + "".join(rows_at(run, int(step), f"Step {step:,} had") for step in steps[:_MOST_NAMED]),
        Advice(
            "An overflow at a masked position can do this and leave the weights sound. If it "
            "recurs, use bfloat16 weights in place of float16."
        ),
        alarm=False,
    )


@rule(outranked_by=("divergence",))
def nan_validation(run: StoredRun, curves: Curves) -> Finding | None:
    curve = run.journals.history().loss("validation")
    if not len(curve.values) or np.isfinite(curve.values[-1]):
        return None
    bad = int(np.count_nonzero(~np.isfinite(curve.values)))
    which = "Every validation" if bad == len(curve.values) else "The last validation"
    return Finding(
        "nan_validation",
        int(curve.steps[-1]),
        f"{which} gave a loss that is not finite, so nothing shows how good the weights are.",
        Advice(
            _EMPTY_BATCH
            if advice.get_run_origin(run) == "mlx-lm log"
            else "Look for validation rows with nothing to score, and for float16 overflows."
        ),
    )


@rule()
def divergence(run: StoredRun, curves: Curves) -> Finding | None:
    curve = get_training_curve(run)
    remedy = ""
    if _is_lost(run):
        first = len(curve.values) - _ends_not_finite(run)
        step = int(curve.steps[first])
        message = f"The {curves.train_name} became {curve.values[first]} at step {step:,}"
        message += f", after {format_number(curve.values[first - 1])}." if first else "."
        message += rows_at(run, step, "That batch had")
        remedy = _remedy_for_nan(run, curves)
    elif (lost_at := _validation_lost_at(run, curves)) is not None:
        step, message = lost_at, f"The validation loss stopped being finite at step {lost_at:,}."
    elif run.status == "diverged":
        step, message = run.summary.step or 0, f"Training diverged: {run.reason}."
    elif (blown := _blow_up(curves)) is not None:
        step, message = blown
    else:
        return None
    weights = advice.good_weights(run, run.best.step) if run.best and run.best.step else None
    factor = None if remedy == _WERE_CUT_OFF else BLEW_UP
    return Finding("divergence", step, message, Advice.combine(remedy, weights), rate_factor=factor)


def _validation_lost_at(run: StoredRun, curves: Curves) -> int | None:
    """Where it had been finite, and no training loss shows that the weights are still sound."""
    steps, finite = run.journals.history().loss("validation").steps, curves.validation.steps
    lost = steps[steps > finite[-1]] if len(finite) else finite
    return int(lost[0]) if len(lost) and not np.any(curves.train.steps > finite[-1] + 1) else None


def _remedy_for_nan(run: StoredRun, curves: Curves) -> str:
    values = curves.train.values
    if len(values) > 2 and values[-1] > 1.5 * level(values[-6:-1]):
        return "The loss was rising before."
    keys = ("truncated_batches", "truncated_examples")
    was_cut = any(run.curve(key).values.any() for key in keys)
    # Only `mlx_report.lora` passes over a batch with nothing to learn.
    if was_cut and run.launcher != "lora":
        return _WERE_CUT_OFF
    return "If the weights are float16, use bfloat16, which does not overflow."


def _blow_up(curves: Curves) -> tuple[int, str] | None:
    """It can blow up before the first training report, and then spend the run coming down."""
    train, val = curves.train, curves.validation
    if len(train.values) < 3:
        return None
    start = float(train.values[: min(2, len(train.values) // 2)].max())
    end = level(train.values[-max(len(train.values) // 4, 1) :])
    is_blown = end > 2 * start + curves.floor and start + curves.floor > 0
    shot, began = from_to(start, train.values.max()), "where it began"
    if not is_blown and len(val.values) > 1 and val.steps[0] <= train.steps[0]:
        start, ends = float(val.values[0]), min(end, val.values[-1])
        shot = f"to {format_number(train.values.max())}"
        began = f"the first validation loss, {format_number(start)}"
        has_doubled = train.values.max() > 2 * start + curves.floor
        has_leapt = train.values.max() > 1.5 * start and val.values.argmin() == 0
        is_blown = (has_doubled or has_leapt) and ends > 1.05 * start + curves.floor
    if not is_blown:
        return None
    high = 2 * start if train.values.max() > 2 * start else end
    step = int(train.steps[np.argmax(train.values >= high)])
    return step, (
        f"The {curves.train_name} shot {shot}, and ended at "
        f"{format_number(train.values[-1])}, above {began}."
    )


@rule(outranked_by=("divergence",))
def relapse(run: StoredRun, curves: Curves) -> Finding | None:
    train, val = curves.train, curves.unpadded or curves.validation
    if len(train.values) < 8:
        return None
    width = max(len(train.values) // 8, 3)
    levels = rolling_level(train.values, width)
    lowest, end = float(levels.min()), float(levels[-1])
    # The lowest of many levels is lucky, by a few of their standard errors.
    luck = np.exp(min(3.5 * noise(np.log(train.values + 1e-9)) / width**0.5, 50))
    step, evidence = int(train.steps[levels.argmin() + width // 2]), ""
    if len(val.values) > 2:
        best, last = val.values.min(), val.values[-1]
        step = int(val.steps[val.values <= 1.1 * best][-1])
        until = max(int(np.searchsorted(train.steps, step)) - width // 2, 0)
        lowest = float(levels[: until + 1].min())
        has_risen = last > 1.2 * best + curves.floor and end > max(1.15, luck**0.6) * lowest
        name = "validation loss without padding" if curves.unpadded else "validation loss"
        evidence = f", and the {name} {from_to(val.values[val.steps == step][0], last)}"
    else:
        has_risen = end > 1.5 * luck * lowest + curves.floor
    if not has_risen or end - lowest < curves.floor:
        return None
    if run.best and run.best.step > step:
        weights = Advice("Even the best weights are from after the rise.")
    else:
        weights = advice.good_weights(run, run.best.step if run.best else step)
    return Finding(
        "relapse",
        step,
        f"After step {step:,} the {curves.train_name} rose {from_to(lowest, end)}{evidence}.",
        weights,
        rate_factor=0.3,
    )


@rule(outranked_by=("divergence", "relapse"))
def loss_spike(run: StoredRun, curves: Curves) -> Finding | None:
    train = curves.train
    values, count = train.values, len(train.values)
    width = min(20, max(4, count // 8))
    if count <= 2 * width:
        return None
    # Each block of reports is judged against itself and the block before it.
    blocks = np.pad(values, (0, -count % width), "edge").reshape(-1, width)
    usual, peaks = np.median(np.hstack([blocks[:-1], blocks[1:]]), axis=1), blocks.max(axis=1)
    # In ratios, because the losses of small batches have a long upper tail.
    unusual = peaks[1:] > usual * np.exp(min(_SPIKE_SCATTERS * noise(np.log(values + 1e-9)), 50))
    large = peaks[1:] - peaks[:-1] > np.maximum(0.4 * usual, 0.15 * values[:3].max() + curves.floor)
    spikes = np.flatnonzero(unusual & large)
    if not len(spikes):
        return None
    block = int(spikes[np.argmax((peaks[1:] - usual)[spikes])])
    step = int(train.steps[(block + 1) * width + int(blocks[block + 1].argmax())])
    rows = rows_at(run, step, "The batch with the highest loss had")
    others = f" It is the largest of {len(spikes)} spikes." if len(spikes) > 1 else ""
    for other in spikes[spikes != block][:_MOST_NAMED].tolist():
        at = int(train.steps[(other + 1) * width + int(blocks[other + 1].argmax())])
        others += rows_at(run, at, f"The one at step {at:,} had")
    return Finding(
        "loss_spike",
        step,
        f"The {curves.train_name} jumped to {format_number(peaks[block + 1])} at step {step:,}, from "
        f"about {format_number(usual[block])}.{rows}{others}",
        Advice(f"Look for odd examples {'among those' if rows else 'near that step'}."),
    )
