"""The text of notifications. They leave the machine, so they have no path, prompt or data row."""

from mlx_report.analysis.findings.advice import suggest_resume
from mlx_report.analysis.findings.rules import diagnose_run
from mlx_report.analysis.stored_results import read_best_evidence, read_verdict
from mlx_report.runs.run import StoredRun
from mlx_report.utils.formatting import escape_unprintable, human_readable_time
from mlx_report.views.run_verdict import format_weights_suffix
from mlx_report.views.verdicts import describe_verdict, format_result
from mlx_report.views.wording import format_best, format_summary


def format_end_notification(run: StoredRun) -> tuple[str, str]:
    """Return the title and the body of the notification for a run that has ended."""
    lines = [_format_progress(run)]
    if run.reason:
        # An error's message could contain anything, so only its type is sent.
        lines.append(run.reason.partition(":")[0] if run.status == "failed" else run.reason)
    evidence = read_best_evidence(run)
    verdict = read_verdict(run)
    if verdict is not None:
        if evidence is not None and evidence.task and evidence.task.has_built_in_scorer:
            lines.append(format_result(verdict, evidence.task, "the held-out rows"))
        label = "Verdict:" if verdict.outcome else "No verdict yet:"
        lines.append(f"{label} {describe_verdict(verdict)}{format_weights_suffix(run, verdict)}.")
    if run.best is not None:
        lines.append(f"Best: {format_best(run.best)}")
    alarm_kinds = dict.fromkeys(finding.kind for finding in diagnose_run(run) if finding.alarm)
    if alarm_kinds:
        lines.append(f"Alarms: {', '.join(alarm_kinds)}")
    short_id = run.id[-6:]
    lines.append(f"mlx_report show {short_id}")
    resume = suggest_resume(run, short_id)
    if resume:
        lines.append(resume.command)
    title = escape_unprintable(f"{run.name}: {run.status}")
    body = "\n".join(map(escape_unprintable, lines))
    return title, body


def format_stall_notification(run: StoredRun, seconds: float) -> tuple[str, str]:
    """Return the title and the body of the notification for a run that has stopped logging."""
    silence = human_readable_time(seconds)
    title = escape_unprintable(f"{run.name}: stalled")
    body = f"Still running, with no report for {silence}.\n{_format_progress(run)}"
    return title, body


def _format_progress(run: StoredRun) -> str:
    if run.summary.step is None:
        return "No reports."
    return " · ".join(format_summary(run.summary, run.training_config.iters))
