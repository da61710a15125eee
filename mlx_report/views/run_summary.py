"""The short summary that is printed when a run ends. `show` prints the full report."""

from rich.console import Console

from mlx_report.analysis.findings.rules import diagnose_run
from mlx_report.analysis.stored_results import read_verdict
from mlx_report.runs.layout import REPORT_FILE
from mlx_report.runs.run import StoredRun
from mlx_report.runs.search import list_runs_in_log_dir
from mlx_report.runs.weights import find_best_weights
from mlx_report.utils.advice import Action, Advice
from mlx_report.utils.formatting import format_count
from mlx_report.views.show import find_next_action, format_headline
from mlx_report.views.terminal import (
    make_console,
    print_action,
    print_field,
    print_finding,
    print_statement,
    shorten_path,
)
from mlx_report.views.verdicts import describe_run
from mlx_report.views.wording import format_best, format_test_losses, suggest_generate


def show_run_summary(run: StoredRun) -> None:
    """Print a run's final status, verdict, findings, best weights and next command."""
    console = make_console()
    folder = _choose_run_argument(run)
    statements = describe_run(run, folder=folder)
    console.print()
    console.print(format_headline(run))
    for index, statement in enumerate(statements):
        # Only the training's verdict keeps its details. `eval` has printed those of the others.
        if index == 0 and read_verdict(run):
            print_statement(console, statement)
        else:
            print_statement(console, statement._replace(details=()))
    test_losses = format_test_losses(run)
    if test_losses:
        print_field(console, "Test:", test_losses)
    _print_findings(console, run, folder)
    weights_folder = _print_weights(console, run)
    if (run.path / REPORT_FILE).exists():
        print_field(console, "Page:", shorten_path(run.path / REPORT_FILE))
    action = find_next_action(run, statements)
    if action is None and weights_folder and run.status != "interrupted":
        action = suggest_generate(run, weights_folder)
    if action:
        print_action(console, action)


def _choose_run_argument(run: StoredRun) -> str:
    """Return the path that names a run in a command: its adapter folder, if no other is in it."""
    run_paths = [other.path.resolve() for other in list_runs_in_log_dir(run.adapter_folder)]
    is_only_run = run_paths == [run.path.resolve()]
    return shorten_path(run.adapter_folder if is_only_run else run.path)


def _print_findings(console: Console, run: StoredRun, folder: str) -> None:
    """Print the findings, with advice only for alarms. Preflight alarms are only counted."""
    findings = diagnose_run(run)
    for finding in findings:
        if not finding.is_from_preflight:
            advice = finding.advice if finding.alarm else Advice()
            print_finding(console, finding.message, advice, alarm=finding.alarm)
    preflight_alarms = sum(finding.alarm and finding.is_from_preflight for finding in findings)
    if preflight_alarms:
        problems = format_count(preflight_alarms, "problem")
        message = f"The launch found {problems} with the data or the settings."
        action = Action.from_arguments("To see", "mlx_report", "show", folder)
        print_finding(console, message, Advice.combine(action), alarm=True)


def _print_weights(console: Console, run: StoredRun) -> str | None:
    """Print where the best weights are, and return that folder if trained weights were kept."""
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
