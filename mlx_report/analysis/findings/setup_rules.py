"""Findings about how a run was set up."""

import numpy as np

from mlx_report.analysis.findings.curves import Curves
from mlx_report.analysis.findings.finding import Finding, rule
from mlx_report.runs.migrations import resamples_validation_batches
from mlx_report.runs.run import StoredRun
from mlx_report.utils.advice import Advice
from mlx_report.utils.formatting import format_number, format_percent


def _last(run: StoredRun, key: str) -> int | None:
    values = run.curve(key).finite().values
    return int(values[-1]) if len(values) else None


@rule()
def validation_subsets(run: StoredRun, curves: Curves) -> Finding | None:
    training_config = run.recipe
    drawn = max(training_config.val_batches, 0) * max(training_config.batch_size, 0)
    examples = _last(run, "val_examples") or 0
    val = curves.validation
    whole = examples < drawn + training_config.batch_size
    if not drawn or whole or not resamples_validation_batches(run.config) or len(val.values) < 3:
        return None
    first, second = np.argsort(val.values)[:2]
    margin = val.values[second] - val.values[first]
    if abs(val.steps[first] - val.steps[second]) <= 1 or margin > 0.05 * abs(val.values[first]):
        return None
    return Finding(
        "validation_subsets",
        int(val.steps[first]),
        f"Each validation drew a different {drawn:,} of {examples:,} examples, and the best leads "
        f"step {val.steps[second]:,} by only {format_number(margin)}, which may be luck.",
        Advice(
            "Leave out --stock-validation."
            if training_config.stock_validation
            else "mlx_report.lora validates on the same examples each time."
        ),
        alarm=False,
    )


@rule(outranked_by=("no_target",))
def truncated(run: StoredRun, curves: Curves) -> Finding | None:
    limit = run.recipe.max_seq_length or "the maximum number of"
    if examples := _last(run, "truncated_examples"):
        checked = max(_last(run, "checked_examples") or 0, examples)
        message = (
            f"{examples:,} of {checked:,} examples ({format_percent(examples / checked)}) were cut"
        )
    elif batches := _last(run, "truncated_batches"):
        message = f"Examples in {batches:,} of the batches were cut"
    else:
        return None
    return Finding(
        "truncated",
        None,
        f"{message} to {limit} tokens, so the model never saw how they end.",
        Advice("Raise --max-seq-length, or split the long examples."),
    )


@rule()
def warmup(run: StoredRun, curves: Curves) -> Finding | None:
    rate, schedule = run.curve("learning_rate").finite(), run.recipe.lr_schedule or {}
    if run.status not in ("finished", "stopped") or not len(rate.values):
        return None
    step = int(rate.steps[-1])
    length = schedule["warmup"] if isinstance(schedule.get("warmup"), int) else 0
    updates = step // max(run.recipe.steps_per_update, 1)
    if length and length >= updates:
        evidence = f"Warm-up lasts {length:,} optimizer updates, and the run made {updates:,}"
    elif not length and len(rate.values) >= 4 and np.all(np.diff(rate.values) > 0):
        evidence = "The learning rate rose at every report"
    else:
        return None
    return Finding(
        "warmup",
        step,
        f"{evidence}: it never left warm-up, and ended at a rate of {format_number(rate.values[-1])}.",
        Advice("Shorten the warm-up. It counts optimizer updates, so accumulation stretches it."),
    )
