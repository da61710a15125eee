"""`show`: one run, in full."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from mlx_report.analysis.findings.advice import find_nearest_save
from mlx_report.analysis.findings.curves import get_training_key
from mlx_report.analysis.findings.machine_rules import compute_rank_stats
from mlx_report.analysis.findings.rules import diagnose_run
from mlx_report.analysis.monitored_metrics import check_metric_keys, summarize_metric
from mlx_report.runs.best import Best
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import find_best_weights
from mlx_report.utils.advice import Action
from mlx_report.utils.formatting import format_number
from mlx_report.utils.metrics import VAL_ANSWER_LOSS, find_loss_key
from mlx_report.views import verdicts
from mlx_report.views.chart import draw_chart
from mlx_report.views.groups import result_keys
from mlx_report.views.terminal import (
    console,
    print_action,
    print_note,
    print_statement,
    print_unbroken,
    short_path,
    status_text,
    table,
    text,
)
from mlx_report.views.wording import Statement, best_words, no_best, progress, test_words, trying

_MOST_METRICS = 12


def default_metrics(run: StoredRun) -> list[str]:
    """The objective, or the losses, or else the first metric that the run has."""
    keys, objective = run.keys(), run.objective
    history = run.journals.history()
    losses = [key for key in (history.loss_key("train"), history.loss_key("validation")) if key]
    if objective and objective.key in keys and not objective.is_validation_loss:
        return [*losses, objective.key] if objective.key == VAL_ANSWER_LOSS.key else [objective.key]
    others = [key for key in keys if not key.startswith("system/")]
    return losses or [key for key in others if "loss" in key][:2] or others[:1]


def headline(run: StoredRun) -> Text:
    status, reason = run.status, run.reason
    why = text(
        f" ({reason})" if reason and status in ("finished", "stopped", "interrupted") else ""
    )
    numbers = " · ".join(progress(run)) or "no reports"
    return Text.assemble(text(run.name, "bold"), "  ", status_text(status), why, "\n", numbers)


def show_run(run: StoredRun, metrics: Sequence[str] = ()) -> None:
    check_metric_keys(metrics, [run])
    out = console()
    out.print(headline(run))
    for label, words in {"Tags:": ", ".join(run.tags), "Note:": run.note}.items():
        if words:
            print_unbroken(out, label, words)
    curves = {key: run.curve(key) for key in metrics or default_metrics(run)}
    if picture := draw_chart(out, curves):
        out.print(picture)
    _print_metrics(out, run, metrics or result_keys(run.keys()))
    if run.world_size > 1:
        _print_ranks(out, run)
    _print_findings(out, run)
    statements = verdicts.of_run(run)
    for statement in statements:
        print_statement(out, statement)
    if test := test_words(run):
        print_unbroken(out, "Test:", test)
    if run.best is None:
        print_unbroken(out, "No best:", no_best([run]))
    else:
        _print_best(out, run, run.best)
    print_unbroken(out, "Run:", short_path(run.path))
    if action := next_action(run, statements):
        print_action(out, action)


def next_action(run: StoredRun, statements: Sequence[Statement]) -> Action | None:
    """A run that was cut short is to be resumed first."""
    is_over = run.status in ("finished", "stopped")
    return next((each.action for each in statements if each.action and is_over), None)


def _print_metrics(out: Console, run: StoredRun, keys: Sequence[str]) -> None:
    rows = [
        (
            key,
            format_number(m.last),
            format_number(m.best),
            "-" if m.best_step is None else f"{m.best_step:,}",
        )
        for key in keys[:_MOST_METRICS]
        if (m := summarize_metric(run, key))
    ]
    if rows:
        out.print()
        out.print(table(["metric", "last", "best", "at step"], rows, range(1, 4)))
    if more := keys[_MOST_METRICS:]:
        out.print(f"--json has {len(more):,} more.", style="dim")


def _print_ranks(out: Console, run: StoredRun) -> None:
    ranks = compute_rank_stats(run)
    rows = [
        (r.rank, status_text(r.status), format_number(r.speed), format_number(r.peak_memory))
        for r in ranks
    ]
    out.print()
    out.print(table(["rank", "status", ranks[0].unit or "speed", "peak GB"], rows, range(2, 4)))
    if len(ranks) < run.world_size:
        out.print(f"The journals of {len(ranks)} of {run.world_size} ranks are here.", style="dim")


def _print_findings(out: Console, run: StoredRun) -> None:
    found = diagnose_run(run)
    out.print()
    for finding in found:
        print_note(out, finding.message, finding.advice, alarm=finding.alarm)
    if not found:
        is_judged = (
            get_training_key(run) or find_loss_key(run.keys(), "validation") or not run.keys()
        )
        unjudged = "No findings, but no metric is named like a loss of training or validation."
        out.print("No findings." if is_judged else unjudged)
    out.print()


def _print_best(out: Console, run: StoredRun, best: Best) -> None:
    weights, words = find_best_weights(run), best_words(best)
    save = None if weights else find_nearest_save(run, best.step)
    if not best.step:
        words += ", before any training"
    elif not (weights or save):
        words += "; those weights were not kept"
    print_unbroken(out, "Best:", words)
    if save:
        print_unbroken(out, "Nearest save:", save.describe(best.step))
    if weights:
        print_unbroken(out, "Weights:", folder := short_path(weights.path))
        if action := trying(run, folder):
            print_action(out, action)
