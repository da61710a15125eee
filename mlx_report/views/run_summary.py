"""The short summary that is printed when a run ends. `show` prints the full report."""

from rich.console import Console

from mlx_report.analysis.findings.commands import get_run_argument, shorten_path
from mlx_report.analysis.findings.finding import Finding
from mlx_report.analysis.findings.memorization import find_memorization
from mlx_report.analysis.findings.rules import diagnose_run
from mlx_report.runs.layout import REPORT_FILE
from mlx_report.runs.run import StoredRun
from mlx_report.runs.weights import find_best_weights
from mlx_report.utils.advice import Action, Advice
from mlx_report.utils.formatting import format_count
from mlx_report.views.next_step import choose_next_step
from mlx_report.views.run_verdict import describe_run
from mlx_report.views.show import format_headline
from mlx_report.views.terminal import (
    make_console,
    print_action,
    print_field,
    print_finding,
    print_statement,
)
from mlx_report.views.wording import format_best, format_test_losses, suggest_generate


def show_run_summary(run: StoredRun) -> None:
    """Print a run's final status, verdict, findings, best weights and next command."""
    console = make_console()
    folder = get_run_argument(run)
    statements = describe_run(run, folder=folder)
    console.print()
    console.print(format_headline(run))
    if statements:
        console.print()
        print_statement(console, statements[0], run.name)
    next_step = choose_next_step(run, statements, diagnose_run(run))
    _print_findings(console, next_step.findings, folder)
    test_losses = format_test_losses(run)
    if test_losses:
        print_field(console, "Test:", test_losses)
    weights_folder = _print_weights(console, run)
    if (run.path / REPORT_FILE).exists():
        print_field(console, "Page:", shorten_path(run.path / REPORT_FILE))
    if next_step.text:
        print_field(console, "Next:", next_step.text)
    elif weights_folder and run.status != "interrupted":
        action = suggest_generate(run, weights_folder)
        if action:
            print_action(console, action)


def _print_findings(console: Console, findings: list[Finding], folder: str) -> None:
    """Print the findings, with advice only for alarms. Preflight alarms are only counted."""
    for finding in findings:
        if not finding.is_from_preflight:
            advice = finding.advice if finding.alarm else Advice()
            print_finding(console, finding.message, advice, alarm=finding.alarm)
    preflight_alarms = sum(finding.alarm and finding.is_from_preflight for finding in findings)
    if preflight_alarms:
        problems = format_count(preflight_alarms, "problem")
        message = f"The checks before training found {problems} with the data or the settings."
        action = Action.from_arguments("To list them", "mlx_report", "show", folder)
        print_finding(console, message, Advice.combine(action), alarm=True)


def _print_weights(console: Console, run: StoredRun) -> str | None:
    """Print where the weights to use are, and return that folder if trained weights were kept."""
    memorization = find_memorization(run)
    if memorization is not None:
        folder = shorten_path(memorization.weights.preferred_path)
        print_field(console, "Weights:", f"{folder} (step {memorization.weights.step:,})")
        return folder
    best = run.best
    if best is None or not best.step:
        return None
    weights = find_best_weights(run)
    if weights is None:
        print_field(console, "Best:", f"{format_best(best)}; those weights were not kept")
        return None
    folder = shorten_path(weights.preferred_path)
    print_field(console, "Weights:", f"{folder} (step {best.step:,})")
    return folder
