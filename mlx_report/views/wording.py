"""Text about a run that the terminal, the HTML page and the notebook views share."""

import os
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from mlx_report.analysis.findings.curves import get_training_curve
from mlx_report.analysis.monitored_metrics import MetricSummary, list_metric_keys
from mlx_report.analysis.stored_results import read_usage
from mlx_report.analysis.verdict import Verdict
from mlx_report.runs.best import Best
from mlx_report.runs.layout import ADAPTER_CONFIG_FILE
from mlx_report.runs.results import TaskScores
from mlx_report.runs.run import StoredRun
from mlx_report.runs.summary import Summary
from mlx_report.runs.weights import find_best_weights
from mlx_report.utils.advice import Action
from mlx_report.utils.formatting import (
    format_count,
    format_gigabytes,
    format_number,
    human_readable_time,
)
from mlx_report.utils.metrics import (
    LEAKED_TEST_KEY,
    VAL_ANSWER_LOSS,
    MonitoredMetric,
    find_loss_key,
    get_display_name,
    infer_mode,
    infer_split,
)
from mlx_report.views.metric_groups import select_quality_keys

_MAX_EXTRA_METRICS = 4


class ResultTable(NamedTuple):
    """Formatted results. Each row has a name, a value, a difference and an outcome."""

    headers: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]


class Statement(NamedTuple):
    """A labeled conclusion, ready to be printed or rendered as HTML.

    Attributes:
        label: The bold prefix, such as "Verdict:".
        text: The conclusion itself.
        tone: "good", "bad" or "plain". It sets the color of the text.
        details: Supporting lines, shown below the text.
        headline: How good the model is. It is shown first, then `table`, and then the conclusion.
        action: The command to run next, if there is one.
        verdict: The verdict that the statement describes, if any.
        task: The task scores behind that verdict, if any.
    """

    label: str
    text: str
    tone: str = "plain"
    details: tuple[str, ...] = ()
    headline: str = ""
    table: ResultTable | None = None
    action: Action | None = None
    verdict: Verdict | None = None
    task: TaskScores | None = None


def format_summary(summary: Summary, total_steps: int = 0) -> list[str]:
    """Format a run's step, duration, training loss, speed and peak memory, where known."""
    parts = []
    if summary.step is not None:
        step = f"step {summary.step:,}"
        if total_steps and total_steps != summary.step:
            step += f" of {total_steps:,}"
        parts.append(step)
    if summary.seconds is not None:
        parts.append(human_readable_time(summary.seconds))
    if summary.train_loss is not None:
        parts.append(f"train loss {format_number(summary.train_loss)}")
    if summary.tokens_per_second is not None:
        parts.append(f"{format_number(summary.tokens_per_second)} tok/s")
    if summary.peak_memory is not None:
        parts.append(f"{format_gigabytes(summary.peak_memory)} peak")
    return parts


def format_live_progress(run: StoredRun) -> list[str]:
    """Format a running run's time left and latest validation. Other runs give an empty list."""
    if run.status != "running":
        return []
    parts = []
    seconds_left = _estimate_seconds_left(run)
    if seconds_left is not None:
        parts.append(f"about {human_readable_time(seconds_left)} left")
    if run.objective is None:
        return parts
    curve = run.curve(run.objective.key)
    if len(curve.steps):
        latest = f"{format_number(curve.values[-1])} at step {curve.steps[-1]:,}"
        # The best weights are saved before their value is logged, so they can be ahead of it.
        if run.best and run.best.step <= curve.steps[-1]:
            latest += f" (best {format_number(run.best.value)})"
        parts.append(f"{get_display_name(run.objective.key)} {latest}")
    return parts


def _estimate_seconds_left(run: StoredRun) -> float | None:
    """Extrapolate from the average time per step so far, which includes validations."""
    steps, _, seconds = get_training_curve(run)
    if len(steps) < 2 or not steps[0] < steps[-1] <= run.training_config.iters:
        return None
    seconds_per_step = (seconds[-1] - seconds[0]) / (steps[-1] - steps[0])
    return float(seconds_per_step * (run.training_config.iters - steps[-1]))


def format_best(best: Best) -> str:
    """Format a best value, as in "validation loss 1.2 at step 300"."""
    return f"{get_display_name(best.key)} {format_number(best.value)} at step {best.step:,}"


def format_test_losses(run: StoredRun) -> str | None:
    """Format the test losses of the best and the last weights, or else the latest test loss.

    Returns:
        None if the run has no test loss.
    """
    losses: dict[int, float] = {}
    for key in ("best_test_loss", "test_loss"):
        steps, values = run.series(key)
        losses.update(zip(steps.tolist(), values.tolist(), strict=True))
    if not losses:
        return None
    weight_names = {run.summary.step: "the last weights"}
    if run.best:
        weight_names[run.best.step] = "the best weights"
    named_steps = [step for step in losses if step in weight_names]
    parts = []
    for step in named_steps or list(losses)[-1:]:
        weights = f"step {step:,}"
        if step in weight_names:
            weights = f"{weight_names[step]} ({weights})"
        parts.append(f"{format_number(losses[step])} for {weights}")
    text = f"loss {', '.join(parts)}"
    leaked = run.curve(LEAKED_TEST_KEY).finite().values
    if len(leaked) and leaked[-1]:
        rows = format_count(int(leaked[-1]), "test row")
        text += f". This is optimistic: {rows} leaked from the training set."
    return text


def format_best_heading(runs: list[StoredRun]) -> str:
    """Return the heading for a table column that holds each run's best value."""
    keys = {run.best.key for run in runs if run.best}
    if all(MonitoredMetric(key, "min").is_validation_loss for key in keys):
        return "best val"
    if len(keys) == 1:
        return f"best {get_display_name(keys.pop())}"
    return "best"


def explain_missing_best(runs: list[StoredRun]) -> str:
    """Explain why none of the runs has a best value, and how to get one."""
    monitored_keys = [run.objective.key for run in runs if run.objective]
    if monitored_keys and monitored_keys[0] not in ("val_loss", VAL_ANSWER_LOSS.key):
        return f"no finite {monitored_keys[0]} was reported."
    held_out = [key for key in list_metric_keys(runs) if infer_split(key) in ("validation", "test")]
    for key in select_quality_keys(held_out):
        if infer_mode(key) is None:
            return f"to rank by {key}, give --monitor {shlex.quote(key)} --mode min or max."
    return "no validation loss was reported. Use --monitor KEY to rank by another metric."


def select_extra_metrics(runs: list[StoredRun], first: str | None = None) -> list[str]:
    """Select a few metrics for a table of runs, besides the monitored one and the training loss.

    Args:
        first: A metric to put before the others.
    """
    keys = list_metric_keys(runs)
    excluded = {find_loss_key(keys, "train")}
    excluded.update(run.objective.key for run in runs if run.objective)
    excluded.add("val_perplexity")  # It carries the same information as `val_loss`.
    candidates = select_quality_keys(keys)
    if first:
        candidates.insert(0, first)
    return [key for key in dict.fromkeys(candidates) if key not in excluded][:_MAX_EXTRA_METRICS]


def format_last_and_best(summary: MetricSummary | None) -> str:
    """Format a metric's last value, followed by its best in parentheses if that differs."""
    if summary is None:
        return "-"
    if summary.best is None or summary.best == summary.last:
        return format_number(summary.last)
    return f"{format_number(summary.last)} ({format_number(summary.best)})"


def suggest_generate(run: StoredRun, folder: str, *, absolute: bool = False) -> Action | None:
    """Build the `mlx_lm.generate` command for a run's best weights, if mlx-lm can load them.

    Args:
        folder: The path of the weights, as the command should spell it.
        absolute: Whether to give a local base model by its absolute path.
    """
    weights = find_best_weights(run)
    if (
        weights is None
        or not (weights.path / ADAPTER_CONFIG_FILE).exists()
        or not weights.is_loadable_by_mlx_lm
    ):
        return None
    model = weights.training_config.model
    if absolute and os.path.exists(model):  # noqa: PTH110 - `Path` raises for a long name.
        model = str(Path(model).resolve())
    flags = ["--model", model, "--adapter-path", folder, *read_usage(run).flags()]
    return Action.from_arguments("Try", "mlx_lm.generate", *flags)


def format_setting(value: Any) -> str:
    """Format a config value for a table cell. None becomes "-"."""
    if value is None:
        return "-"
    if isinstance(value, list):
        return ", ".join(map(format_setting, value))
    if isinstance(value, float):
        value = float(f"{value:.14g}")  # Hide rounding error: 3 * 1e-4 is not quite 0.0003.
    return str(value)
