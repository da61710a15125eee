"""Rules about how a run was configured: validation batches, sequence length and warm-up."""

import numpy as np

from mlx_report.analysis.findings.curves import RunCurves
from mlx_report.analysis.findings.finding import Finding, rule
from mlx_report.runs.migrations import resamples_validation_batches
from mlx_report.runs.run import StoredRun
from mlx_report.utils.advice import Advice
from mlx_report.utils.formatting import format_number, format_percent


def _get_last_count(run: StoredRun, key: str) -> int:
    """Return the last value of a metric that counts something, or 0 if it was not logged."""
    values = run.curve(key).finite().values
    return int(values[-1]) if len(values) else 0


@rule("validation_subsets")
def detect_validation_subsets(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Report a best step that may be luck, because each validation drew other examples."""
    config = run.training_config
    sampled = max(config.val_batches, 0) * max(config.batch_size, 0)
    available = _get_last_count(run, "val_examples")
    validation = curves.validation
    uses_all_examples = available < sampled + config.batch_size
    if not sampled or uses_all_examples or not resamples_validation_batches(run.config):
        return None
    if len(validation.values) < 3:
        return None
    best, runner_up = np.argsort(validation.values)[:2]
    margin = validation.values[runner_up] - validation.values[best]
    are_adjacent = abs(validation.steps[best] - validation.steps[runner_up]) <= 1
    if are_adjacent or margin > 0.05 * abs(validation.values[best]):
        return None
    if config.stock_validation:
        remedy = "Train without --stock-validation."
    else:
        remedy = "mlx_report.lora validates on the same examples each time."
    return Finding(
        kind="validation_subsets",
        step=int(validation.steps[best]),
        message=(
            f"Each validation sampled a different {sampled:,} of {available:,} examples. "
            f"The best step leads step {validation.steps[runner_up]:,} by only "
            f"{format_number(margin)}, which may be noise."
        ),
        advice=Advice(remedy),
        alarm=False,
    )


@rule("truncated", outranked_by=("no_target",))
def detect_truncation(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Report training examples that were cut off at the maximum sequence length."""
    if examples := _get_last_count(run, "truncated_examples"):
        checked = max(_get_last_count(run, "checked_examples"), examples)
        share = format_percent(examples / checked)
        evidence = f"{examples:,} of {checked:,} examples ({share}) were truncated"
    elif batches := _get_last_count(run, "truncated_batches"):
        evidence = f"Examples in {batches:,} of the batches were truncated"
    else:
        return None
    limit = run.training_config.max_seq_length or "the maximum number of"
    return Finding(
        kind="truncated",
        step=None,
        message=f"{evidence} to {limit} tokens, so the model never saw how they end.",
        advice=Advice("Raise --max-seq-length, or split the long examples."),
    )


@rule("warmup")
def detect_unfinished_warmup(run: StoredRun, curves: RunCurves) -> Finding | None:
    """Report a run that finished before its learning rate had warmed up."""
    rates = run.curve("learning_rate").finite()
    if run.status not in ("finished", "stopped") or not len(rates.values):
        return None
    step = int(rates.steps[-1])
    schedule = run.training_config.lr_schedule or {}
    warmup = schedule["warmup"] if isinstance(schedule.get("warmup"), int) else 0
    updates = step // max(run.training_config.steps_per_update, 1)
    if warmup and warmup >= updates:
        evidence = f"Warm-up lasts {warmup:,} optimizer updates, and the run made {updates:,}"
    elif not warmup and len(rates.values) >= 4 and np.all(np.diff(rates.values) > 0):
        evidence = "The learning rate rose at every report"
    else:
        return None
    final_rate = format_number(rates.values[-1])
    return Finding(
        kind="warmup",
        step=step,
        message=f"{evidence}: it ended during warm-up, at learning rate {final_rate}.",
        advice=Advice(
            "Shorten the warm-up. It counts optimizer updates, not gradient accumulation steps."
        ),
    )
