"""What the terminal and the page both say of a run."""

import os
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from mlx_report.analysis.findings.curves import get_training_curve
from mlx_report.analysis.monitored_metrics import MetricSummary, list_metric_keys
from mlx_report.analysis.stored import read_usage
from mlx_report.analysis.verdict import Verdict
from mlx_report.runs.best import Best
from mlx_report.runs.layout import ADAPTER_CONFIG_FILE
from mlx_report.runs.results import TaskScores
from mlx_report.runs.run import StoredRun
from mlx_report.runs.summary import Summary
from mlx_report.runs.weights import find_best_weights
from mlx_report.utils.advice import Action
from mlx_report.utils.formatting import format_number, human_readable_time
from mlx_report.utils.metrics import (
    VAL_ANSWER_LOSS,
    MonitoredMetric,
    find_loss_key,
    get_display_name,
    infer_mode,
    infer_split,
)
from mlx_report.views.groups import result_keys

_MOST_RESULTS = 4


class Statement(NamedTuple):
    """`tone` is good, bad or plain. `action` is what to run next, if anything."""

    label: str
    words: str
    tone: str = "plain"
    details: tuple[str, ...] = ()
    action: Action | None = None
    verdict: Verdict | None = None  # the one that it puts into words
    task: TaskScores | None = None


def format_summary(summary: Summary, total: int = 0) -> list[str]:
    """The headline figures that the run has."""
    of_total = f" of {total:,}" if total and total != summary.step else ""
    known = {
        f"step {summary.step or 0:,}{of_total}": summary.step,
        human_readable_time(summary.seconds): summary.seconds,
        f"train loss {format_number(summary.train_loss)}": summary.train_loss,
        f"{format_number(summary.tokens_per_second)} tok/s": summary.tokens_per_second,
        f"{format_number(summary.peak_memory)} GB peak": summary.peak_memory,
    }
    return [words for words, value in known.items() if value is not None]


def progress(run: StoredRun) -> list[str]:
    return format_summary(run.summary, run.recipe.iters) + outlook(run)


def outlook(run: StoredRun) -> list[str]:
    """While it runs, the time left and its latest validation."""
    if run.status != "running":
        return []
    said = []
    if (seconds := _seconds_left(run)) is not None:
        said.append(f"about {human_readable_time(seconds)} left")
    if run.objective and len((curve := run.curve(run.objective.key)).steps):
        latest = f"{format_number(curve.values[-1])} at step {curve.steps[-1]:,}"
        is_known = run.best and run.best.step <= curve.steps[-1]  # Weights are saved first.
        best = f" (best {format_number(run.best.value)})" if run.best and is_known else ""
        said.append(f"{get_display_name(run.objective.key)} {latest}{best}")
    return said


def _seconds_left(run: StoredRun) -> float | None:
    """At its pace so far, validations included."""
    steps, _, seconds = get_training_curve(run)
    if len(steps) < 2 or not steps[0] < steps[-1] <= run.recipe.iters:
        return None
    pace = (seconds[-1] - seconds[0]) / (steps[-1] - steps[0])
    return float(pace * (run.recipe.iters - steps[-1]))


def best_words(best: Best) -> str:
    return f"{get_display_name(best.key)} {format_number(best.value)} at step {best.step:,}"


def test_words(run: StoredRun) -> str | None:
    """Each test loss, with the weights that it is of."""
    losses: dict[int, float] = {}
    for key in ("best_test_loss", "test_loss"):
        losses |= zip(*(column.tolist() for column in run.series(key)), strict=True)
    names = {run.summary.step: "the last weights"}
    names |= {run.best.step: "the best weights"} if run.best else {}
    shown = [step for step in losses if step in names] or list(losses)[-1:]
    said = (
        f"{format_number(losses[step])} for "
        + (f"{names[step]} (step {step:,})" if step in names else f"step {step:,}")
        for step in shown
    )
    return f"loss {', '.join(said)}" if shown else None


def best_heading(runs: list[StoredRun]) -> str:
    """For a column of the runs' best values."""
    bests = [best for run in runs if (best := run.best)]
    if all(MonitoredMetric(best.key, "min").is_validation_loss for best in bests):
        return "best val"
    return (
        f"best {get_display_name(bests[0].key)}"
        if len({best.key for best in bests}) == 1
        else "best"
    )


def no_best(runs: list[StoredRun]) -> str:
    """Why none of the runs has a best value, and what would give them one."""
    named = [run.objective.key for run in runs if run.objective]
    if named and named[0] not in ("val_loss", VAL_ANSWER_LOSS.key):
        return f"no finite {named[0]} was reported."
    held_out = [key for key in list_metric_keys(runs) if infer_split(key) in ("validation", "test")]
    if unclear := [key for key in result_keys(held_out) if infer_mode(key) is None]:
        return (
            f"to rank by {unclear[0]}, give --monitor {shlex.quote(unclear[0])} --mode min or max."
        )
    return "no validation loss was reported. --monitor KEY ranks by another metric."


def other_results(runs: list[StoredRun], first: str | None = None) -> list[str]:
    """The few metrics that a table of runs has room for, beside the objective and training loss."""
    keys = list_metric_keys(runs)
    shown = {find_loss_key(keys, "train"), *(run.objective.key for run in runs if run.objective)}
    shown.add("val_perplexity")  # It says what `val_loss` does.
    wanted = dict.fromkeys([*([first] if first else []), *result_keys(keys)])
    return [key for key in wanted if key not in shown][:_MOST_RESULTS]


def last_and_best(found: MetricSummary | None) -> str:
    if found is None:
        return "-"
    best = (
        "" if found.best is None or found.best == found.last else f" ({format_number(found.best)})"
    )
    return format_number(found.last) + best


def trying(run: StoredRun, folder: str, *, absolute: bool = False) -> Action | None:
    """The command that generates from a run's best weights, if mlx-lm can load them."""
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


def setting(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(setting, value))
    if isinstance(value, float):
        value = float(f"{value:.14g}")  # 3 * 1e-4 is not quite 0.0003.
    return "-" if value is None else str(value)
