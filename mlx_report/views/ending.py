"""The end of a run, to be read in five seconds. `show` has the rest."""

from rich.console import Console

from mlx_report.analysis.findings.rules import diagnose_run
from mlx_report.analysis.stored import read_verdict
from mlx_report.runs.layout import REPORT_FILE
from mlx_report.runs.run import StoredRun
from mlx_report.runs.search import list_runs_in_log_dir
from mlx_report.runs.weights import find_best_weights
from mlx_report.utils.advice import Action, Advice
from mlx_report.utils.formatting import format_count
from mlx_report.views import verdicts
from mlx_report.views.show import headline, next_action
from mlx_report.views.terminal import (
    console,
    print_action,
    print_note,
    print_statement,
    print_unbroken,
    short_path,
)
from mlx_report.views.wording import best_words, test_words, trying


def show_ending(run: StoredRun) -> None:
    """How it ended, the verdict, what went wrong, the weights and the next command."""
    out = console()
    is_alone = [each.path.resolve() for each in list_runs_in_log_dir(run.adapter_folder)] == [
        run.path.resolve()
    ]
    folder = short_path(run.adapter_folder if is_alone else run.path)
    statements = verdicts.of_run(run, folder=folder)
    out.print()
    out.print(headline(run))
    for said in statements:  # `eval` has given the details of its own.
        print_statement(
            out, said if said is statements[0] and read_verdict(run) else said._replace(details=())
        )
    if test := test_words(run):
        print_unbroken(out, "Test:", test)
    _print_findings(out, run, folder)
    weights = _print_weights(out, run)
    if (run.path / REPORT_FILE).exists():
        print_unbroken(out, "Page:", short_path(run.path / REPORT_FILE))
    if (action := next_action(run, statements)) or (
        weights and run.status != "interrupted" and (action := trying(run, weights))
    ):
        print_action(out, action)


def _print_findings(out: Console, run: StoredRun, folder: str) -> None:
    """Only an alarm gets its advice. What was said at the launch is only counted."""
    found = diagnose_run(run)
    for finding in found:
        if not finding.is_from_preflight:
            advice = finding.advice if finding.alarm else Advice()
            print_note(out, finding.message, advice, alarm=finding.alarm)
    if harmful := sum(each.alarm and each.is_from_preflight for each in found):
        message = (
            f"The launch found {format_count(harmful, 'problem')} with the data or the settings."
        )
        action = Action.from_arguments("To see", "mlx_report", "show", folder)
        print_note(out, message, Advice.combine(action), alarm=True)


def _print_weights(out: Console, run: StoredRun) -> str | None:
    """Returns their folder, if trained weights were kept."""
    if (best := run.best) is None or not best.step:
        return None
    weights = find_best_weights(run)
    if weights is None:
        print_unbroken(out, "Best:", f"{best_words(best)}; those weights were not kept")
        return None
    folder = short_path(weights.preferred_path)
    print_unbroken(out, "Weights:", f"{folder} (step {best.step:,})")
    return folder
