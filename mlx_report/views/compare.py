"""`compare`: several runs, best first."""

from collections.abc import Iterable

from mlx_report.analysis.findings.advice import find_nearest_save
from mlx_report.analysis.findings.comparison import Comparison
from mlx_report.analysis.run_names import make_run_labels
from mlx_report.analysis.stored import has_prompts
from mlx_report.runs.weights import find_best_weights
from mlx_report.utils.advice import Action
from mlx_report.utils.curves import Curve
from mlx_report.utils.formatting import format_number
from mlx_report.utils.metrics import EVAL_METRICS, SCORE, infer_mode
from mlx_report.views import ranking
from mlx_report.views.chart import COLOURS, draw_chart
from mlx_report.views.columns import build_columns
from mlx_report.views.show import default_metrics
from mlx_report.views.terminal import (
    console,
    print_action,
    print_statement,
    print_unbroken,
    short_path,
    status_text,
    table,
    text,
)
from mlx_report.views.wording import best_heading, last_and_best, other_results, setting

_MOST_COLUMNS = 3  # of settings beside the runs; more go into a table of their own


def show_comparison(comparison: Comparison, paths: list[str], metric: str | None) -> None:
    """`paths` are those that the runs were found under."""
    runs, names, out = comparison.ranked, make_run_labels(comparison.ranked), console()
    rows = [
        [
            names[run],
            status_text(run.status),
            format_number(run.best.value if run.best else None),
            f"{run.best.step:,}" if run.best else "-",
            format_number(run.summary.train_loss),
            format_number(run.summary.tokens_per_second),
            ", ".join(finding.kind for finding in comparison.findings[run] if finding.alarm),
        ]
        for run in runs
    ]
    headers = ["run", "status", best_heading(runs), "at step", "train", "tok/s", "alarms"]
    out.print(table(headers, rows, numeric=range(2, 6)))

    if others := build_columns(runs, other_results(runs, first=metric)):
        cells = ([last_and_best(column.cell(run)) for column in others] for run in runs)
        by_name = ([name, *row] for name, row in zip(names.values(), cells, strict=True))
        out.print()
        headers = ["last (best)", *(column.heading for column in others)]
        out.print(table(headers, by_name, numeric=range(1, len(others) + 1)))
        for column in others:
            if column.about:
                out.print(text(column.legend, "dim"))

    for key in [metric] if metric else default_metrics(runs[0])[-1:]:
        shown = list(build_columns(runs, [key])[0].runs)[: len(COLOURS)]
        curves = {names[run]: run.curve(key) for run in shown}
        if key in EVAL_METRICS and all(len(curve.steps) < 2 for curve in curves.values()):
            continue  # The table says all.
        if picture := draw_chart(
            out, curves, _top(curves.values()) if not metric and infer_mode(key) == "min" else None
        ):
            of_best = f" of the best {len(shown)}" if len(shown) < len(runs) else ""
            out.print(text(f"{key}{of_best}", "bold dim"), picture, new_line_start=True, sep="\n")

    out.print()
    differences = {name: [*map(setting, row)] for name, row in comparison.differences.items()}
    if not differences:
        out.print("No setting differs.")
    elif len(differences) <= max(_MOST_COLUMNS, len(runs)):
        by_run = zip(names.values(), *differences.values(), strict=True)
        out.print(table(["run", *differences], by_run, numeric=range(0)))
    else:
        by_setting = ([name, *values] for name, values in differences.items())
        out.print(table(["setting", *names.values()], by_setting, numeric=range(0)))

    if settings := ranking.setting_rows(comparison):
        out.print()
        out.print(table(ranking.SETTING_HEADINGS, settings, numeric=range(1, 3)))

    out.print()
    for warning in comparison.warnings:
        out.print(text(f"! {warning}", "yellow"), soft_wrap=True)  # It may end in a command.
    print_statement(out, ranking.of_comparison(comparison))
    winner = comparison.winner
    if winner is None or winner.best is None or comparison.ranking.mismatches:
        return
    weights = comparison.ranking.weights or find_best_weights(winner)
    if saved := weights.path if weights else winner.best.path:
        print_unbroken(out, "Weights:", short_path(saved))
    elif save := find_nearest_save(winner, winner.best.step):
        print_unbroken(out, "Nearest save:", save.describe(winner.best.step))
    else:
        print_unbroken(out, "Run:", f"{short_path(winner.path)} (those weights were not kept)")
    is_unscored = winner.best.key not in EVAL_METRICS and SCORE.key not in winner.keys()
    if weights and is_unscored and has_prompts(winner):
        print_action(out, Action.from_arguments("Next", "mlx_report", "eval", *paths))


def _top(curves: Iterable[Curve]) -> float | None:
    """Just above the highest start, if a run that blew up would flatten all the others."""
    losses = [values for curve in curves if len(values := curve.finite().values)]
    start = float(max((values[0] for values in losses), default=0))
    blew_up = any(values.max() > 2 * start for values in losses)
    return 1.2 * start if 0 < start < 1e15 and len(losses) > 1 and blew_up else None
