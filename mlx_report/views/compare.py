"""The output of `compare`: several runs, best first."""

from collections.abc import Iterable

from rich.console import Console

from mlx_report.analysis.findings.advice import find_nearest_save
from mlx_report.analysis.findings.commands import get_run_argument, shorten_path
from mlx_report.analysis.findings.comparison import Comparison
from mlx_report.analysis.run_names import make_run_labels
from mlx_report.analysis.stored_results import has_prompts
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import find_best_weights
from mlx_report.utils.advice import Action
from mlx_report.utils.curves import Curve
from mlx_report.utils.formatting import format_number
from mlx_report.utils.metrics import EVAL_METRICS, SCORE, infer_mode
from mlx_report.views.chart import COLORS, draw_chart
from mlx_report.views.columns import build_columns
from mlx_report.views.next_step import choose_next_step
from mlx_report.views.ranking import SEED_GROUP_HEADINGS, describe_comparison, format_seed_groups
from mlx_report.views.run_verdict import describe_run
from mlx_report.views.show import select_default_metrics
from mlx_report.views.terminal import (
    escape_text,
    format_status,
    make_console,
    make_table,
    print_action,
    print_field,
    print_statement,
)
from mlx_report.views.wording import (
    format_best_heading,
    format_last_and_best,
    format_setting,
    select_extra_metrics,
)

# With more differing settings than this, and more than there are runs, each setting gets a row.
_MAX_SETTING_COLUMNS = 3


def show_comparison(comparison: Comparison, paths: list[str], metric: str | None) -> None:
    """Print the ranked runs, a chart, the settings that differ, and the winner.

    Args:
        paths: The paths that the runs were found under, for the suggested `eval` command.
        metric: The metric to chart. By default, the leading run's main metric.
    """
    console = make_console()
    runs = comparison.ranked
    labels = make_run_labels(runs)
    _print_leaderboard(console, comparison, labels)
    _print_extra_metrics(console, labels, metric or _get_ranking_eval_key(comparison))
    _print_chart(console, labels, metric)
    console.print()
    _print_config_differences(console, comparison, labels)
    seed_groups = format_seed_groups(comparison)
    if seed_groups:
        console.print()
        console.print(make_table(SEED_GROUP_HEADINGS, seed_groups, numeric=range(1, 3)))
    console.print()
    for warning in comparison.warnings:
        # A warning may end in a command, which must stay on one line.
        console.print(escape_text(f"! {warning}", "yellow"), soft_wrap=True)
    print_statement(console, describe_comparison(comparison))
    _print_winner_weights(console, comparison, paths)


def _get_ranking_eval_key(comparison: Comparison) -> str | None:
    """Return the metric of `eval` that ranked the runs, which the leaderboard does not show."""
    margin = comparison.ranking.margin
    return margin.metric.key if margin and margin.metric.key in EVAL_METRICS else None


def _print_leaderboard(
    console: Console, comparison: Comparison, labels: dict[StoredRun, str]
) -> None:
    runs = comparison.ranked
    rows = [
        [
            labels[run],
            format_status(run.status),
            format_number(run.best.value if run.best else None),
            f"{run.best.step:,}" if run.best else "-",
            format_number(run.summary.train_loss),
            format_number(run.summary.tokens_per_second),
            ", ".join(finding.kind for finding in comparison.findings[run] if finding.alarm),
        ]
        for run in runs
    ]
    headers = [
        "run",
        "status",
        format_best_heading(runs),
        "at step",
        "train loss",
        "tok/s",
        "alarms",
    ]
    console.print(make_table(headers, rows, numeric=range(2, 6)))


def _print_extra_metrics(
    console: Console, labels: dict[StoredRun, str], metric: str | None
) -> None:
    """Print the last and best values of a few metrics that the leaderboard does not have."""
    runs = list(labels)
    columns = build_columns(runs, select_extra_metrics(runs, first=metric))
    if not columns:
        return
    rows = [
        [label, *(format_last_and_best(column.summarize(run)) for column in columns)]
        for run, label in labels.items()
    ]
    headers = ["last (best)", *(column.heading for column in columns)]
    console.print()
    console.print(make_table(headers, rows, numeric=range(1, len(columns) + 1)))
    for column in columns:
        if column.source:
            console.print(escape_text(column.legend, "dim"))


def _print_chart(console: Console, labels: dict[StoredRun, str], metric: str | None) -> None:
    """Chart one metric for the best runs, as many as there are colors."""
    runs = list(labels)
    keys = [metric] if metric else select_default_metrics(runs[0])
    if not keys:
        return
    key = keys[-1]
    charted_runs = list(build_columns(runs, [key])[0].runs)[: len(COLORS)]
    curves = {labels[run]: run.curve(key) for run in charted_runs}
    if key in EVAL_METRICS and all(len(curve.steps) < 2 for curve in curves.values()):
        return  # The table already has these single values.
    y_max = None
    if not metric and infer_mode(key) == "min":
        y_max = _choose_y_max(curves.values())
    chart = draw_chart(console, curves, y_max)
    if chart is None:
        return
    title = key
    if len(charted_runs) < len(runs):
        title += f" of the best {len(charted_runs)}"
    console.print(escape_text(title, "bold dim"), chart, new_line_start=True, sep="\n")


def _choose_y_max(curves: Iterable[Curve]) -> float | None:
    """Return a limit just above the highest first loss, if a diverged run would flatten others."""
    finite_values = [curve.finite().values for curve in curves]
    losses = [values for values in finite_values if len(values)]
    highest_start = float(max((values[0] for values in losses), default=0))
    has_diverged = any(values.max() > 2 * highest_start for values in losses)
    if has_diverged and len(losses) > 1 and 0 < highest_start < 1e15:
        return 1.2 * highest_start
    return None


def _print_config_differences(
    console: Console, comparison: Comparison, labels: dict[StoredRun, str]
) -> None:
    differences = {
        name: [format_setting(value) for value in values]
        for name, values in comparison.described_differences.items()
    }
    if not differences:
        console.print("The runs have the same settings.")
    elif len(differences) <= max(_MAX_SETTING_COLUMNS, len(labels)):
        run_rows = zip(labels.values(), *differences.values(), strict=True)
        console.print(make_table(["run", *differences], run_rows, numeric=range(0)))
    else:
        setting_rows = [[name, *values] for name, values in differences.items()]
        console.print(make_table(["setting", *labels.values()], setting_rows, numeric=range(0)))


def _print_winner_weights(console: Console, comparison: Comparison, paths: list[str]) -> None:
    """Print where the winner's weights are, and the next step: `eval`, if they have no score."""
    winner = comparison.winner
    if winner is None or winner.best is None or comparison.ranking.mismatches:
        return
    weights = comparison.ranking.weights or find_best_weights(winner)
    weights_path = weights.preferred_path if weights else winner.best.path
    if weights_path:
        print_field(console, "Weights:", shorten_path(weights_path))
    elif nearest_save := find_nearest_save(winner, winner.best.step):
        print_field(console, "Nearest save:", nearest_save.describe(winner.best.step))
    else:
        print_field(console, "Run:", f"{get_run_argument(winner)} (the best weights were not kept)")
    is_unscored = winner.best.key not in EVAL_METRICS and SCORE.key not in winner.keys()
    if weights and is_unscored and has_prompts(winner):
        print_action(console, Action.from_arguments("Next", "mlx_report", "eval", *paths))
        return
    next_step = choose_next_step(winner, describe_run(winner), comparison.findings[winner])
    if next_step.text:
        print_field(console, "Next:", next_step.text)
