"""What a notice says. It has no path, prompt or row of data, since it leaves the machine."""

from mlx_report.analysis.findings.advice import suggest_resume
from mlx_report.analysis.findings.rules import diagnose_run
from mlx_report.analysis.stored import read_verdict
from mlx_report.runs.run import StoredRun
from mlx_report.utils.formatting import escape_unprintable, human_readable_time
from mlx_report.views.verdicts import describe_verdict, which_weights
from mlx_report.views.wording import best_words, format_summary


def format_end_notification(run: StoredRun) -> tuple[str, str]:
    """A title and a body."""
    lines = [_progress(run)]
    if run.reason:  # An error's own words could be anything.
        lines.append(run.reason.partition(":")[0] if run.status == "failed" else run.reason)
    if (found := read_verdict(run)) is not None:
        label = "Verdict:" if found.outcome else "No verdict yet:"
        lines.append(f"{label} {describe_verdict(found)}{which_weights(run, found)}.")
    if run.best is not None:
        lines.append(f"Best: {best_words(run.best)}")
    if alarms := dict.fromkeys(finding.kind for finding in diagnose_run(run) if finding.alarm):
        lines.append(f"Alarms: {', '.join(alarms)}")
    lines.append(f"mlx_report show {run.id[-6:]}")
    if action := suggest_resume(run, run.id[-6:]):
        lines.append(action.command)
    return escape_unprintable(f"{run.name}: {run.status}"), "\n".join(
        map(escape_unprintable, lines)
    )


def format_stall_notification(run: StoredRun, seconds: float) -> tuple[str, str]:
    body = f"Still running, with no report for {human_readable_time(seconds)}.\n{_progress(run)}"
    return escape_unprintable(f"{run.name}: stalled"), body


def _progress(run: StoredRun) -> str:
    if run.summary.step is None:
        return "No reports."
    return " · ".join(format_summary(run.summary, run.recipe.iters))
