"""The output of `show`: the full report of one run."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from mlx_report.analysis.findings.advice import find_nearest_save, suggest_resume
from mlx_report.analysis.findings.commands import get_run_argument, shorten_path
from mlx_report.analysis.findings.curves import get_training_key
from mlx_report.analysis.findings.finding import Finding
from mlx_report.analysis.findings.machine_rules import compute_rank_stats
from mlx_report.analysis.findings.rules import diagnose_run
from mlx_report.analysis.monitored_metrics import check_metric_keys, summarize_metric
from mlx_report.runs.best import Best
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import find_best_weights
from mlx_report.utils.formatting import format_gigabytes, format_number
from mlx_report.utils.metrics import VAL_ANSWER_LOSS, find_loss_key
from mlx_report.views.answer_tables import print_groups
from mlx_report.views.chart import draw_chart
from mlx_report.views.metric_groups import select_quality_keys
from mlx_report.views.next_step import choose_next_step
from mlx_report.views.run_verdict import describe_run
from mlx_report.views.terminal import (
    escape_text,
    format_status,
    make_console,
    make_table,
    print_action,
    print_field,
    print_finding,
    print_side_results,
    print_statement,
)
from mlx_report.views.wording import (
    explain_missing_best,
    format_best,
    format_live_progress,
    format_summary,
    format_test_losses,
    suggest_generate,
)

_MAX_METRICS = 12


def show_run(run: StoredRun, metrics: Sequence[str] = ()) -> None:
    """Print a run's status, chart, metrics, findings, verdicts and best weights.

    Args:
        metrics: The metrics to chart and list, instead of the default ones.

    Raises:
        UsageError: The run does not have one of the metrics.
    """
    check_metric_keys(metrics, [run])
    console = make_console()
    console.print(format_headline(run))
    _print_tags_and_note(console, run)
    curves = {key: run.curve(key) for key in metrics or select_default_metrics(run)}
    chart = draw_chart(console, curves)
    if chart:
        console.print(chart)
    _print_metrics(console, run, metrics or select_quality_keys(run.keys()))
    if run.world_size > 1:
        _print_ranks(console, run)
    statements = describe_run(run)
    if statements:
        console.print()
        print_statement(console, statements[0], run.name)
    print_side_results(console, statements[1:])
    if statements and statements[0].task:
        print_groups(console, statements[0].task)
    next_step = choose_next_step(run, statements, diagnose_run(run))
    _print_findings(console, run, next_step.findings)
    test_losses = format_test_losses(run)
    if test_losses:
        print_field(console, "Test:", test_losses)
    if run.best is None:
        print_field(console, "No best:", explain_missing_best([run]))
    else:
        _print_best(console, run, run.best)
    print_field(console, "Run:", f"{get_run_argument(run)} (id {run.id})")
    if next_step.text:
        print_field(console, "Next:", next_step.text)
    elif resume := suggest_resume(run):
        print_field(console, "Next:", resume.command)


def select_default_metrics(run: StoredRun) -> list[str]:
    """Return the keys to chart by default: the monitored metric, the losses, or the first key."""
    keys = run.keys()
    monitored = run.objective
    history = run.journals.history()
    losses = [key for key in (history.loss_key("train"), history.loss_key("validation")) if key]
    if monitored and monitored.key in keys and not monitored.is_validation_loss:
        if monitored.key == VAL_ANSWER_LOSS.key:
            return [*losses, monitored.key]
        return [monitored.key]
    if losses:
        return losses
    logged_keys = [key for key in keys if not key.startswith("system/")]
    loss_like_keys = [key for key in logged_keys if "loss" in key]
    return loss_like_keys[:2] or logged_keys[:1]


def format_headline(run: StoredRun) -> Text:
    """Return two lines: the run's name and status, then its progress."""
    reason = ""
    if run.reason and run.status in ("finished", "stopped", "interrupted"):
        reason = f" ({run.reason})"
    progress = format_summary(run.summary, run.training_config.iters) + format_live_progress(run)
    return Text.assemble(
        escape_text(run.name, "bold"),
        "  ",
        format_status(run.status),
        escape_text(reason),
        "\n",
        " · ".join(progress) or "no reports",
    )


def _print_tags_and_note(console: Console, run: StoredRun) -> None:
    tags = ", ".join(run.tags)
    if tags:
        print_field(console, "Tags:", tags)
    if run.note:
        print_field(console, "Note:", run.note)


def _print_metrics(console: Console, run: StoredRun, keys: Sequence[str]) -> None:
    rows = []
    for key in keys[:_MAX_METRICS]:
        summary = summarize_metric(run, key)
        if summary:
            best_step = "-" if summary.best_step is None else f"{summary.best_step:,}"
            rows.append((key, format_number(summary.last), format_number(summary.best), best_step))
    if rows:
        console.print()
        console.print(make_table(["metric", "last", "best", "at step"], rows, numeric=range(1, 4)))
    if len(keys) > _MAX_METRICS:
        console.print(f"Use --json to see {len(keys) - _MAX_METRICS:,} more.", style="dim")


def _print_ranks(console: Console, run: StoredRun) -> None:
    """Print the status, speed and peak memory of each process of a distributed run."""
    ranks = compute_rank_stats(run)
    rows = [
        (
            stats.rank,
            format_status(stats.status),
            format_number(stats.speed),
            format_gigabytes(stats.peak_memory),
        )
        for stats in ranks
    ]
    headers = ["rank", "status", ranks[0].unit or "speed", "peak memory"]
    console.print()
    console.print(make_table(headers, rows, numeric=range(2, 4)))
    if len(ranks) < run.world_size:
        message = f"Only {len(ranks)} of {run.world_size} ranks have a journal in this folder."
        console.print(message, style="dim")


def _print_findings(console: Console, run: StoredRun, findings: list[Finding]) -> None:
    console.print()
    if findings:
        for finding in findings:
            print_finding(console, finding.message, finding.advice, alarm=finding.alarm)
    elif get_training_key(run) or find_loss_key(run.keys(), "validation") or not run.keys():
        console.print("No findings.")
    else:
        console.print("No findings, but no metric is named like a training or validation loss.")
    console.print()


def _print_best(console: Console, run: StoredRun, best: Best) -> None:
    """Print the best value, and where its weights or the nearest saved weights are."""
    weights = find_best_weights(run)
    nearest_save = None if weights else find_nearest_save(run, best.step)
    description = format_best(best)
    if not best.step:
        description += ", before any training"
    elif not weights and not nearest_save:
        description += "; those weights were not kept"
    print_field(console, "Best:", description)
    if nearest_save:
        print_field(console, "Nearest save:", nearest_save.describe(best.step))
    if weights:
        folder = shorten_path(weights.preferred_path)
        print_field(console, "Weights:", folder)
        action = suggest_generate(run, folder)
        if action:
            print_action(console, action)
