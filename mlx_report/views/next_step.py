"""The one next step that ends the report of a run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from mlx_report.analysis.findings.finding import Finding
from mlx_report.runs.run import StoredRun
from mlx_report.utils.advice import Action, Advice
from mlx_report.views.wording import Statement

# These make the weights unfit for use, so their advice comes before `eval` and `ship`.
_URGENT_KINDS = (
    "divergence",
    "crash",
    "nan_validation",
    "no_learning",
    "untrained_best",
    "high_learning_rate",
    "low_learning_rate",
    "format_only",
    "style_only",
    "length_only",
    "confused_label",
    "unlearned_label",
    "suspect_labels",
)


class NextStep(NamedTuple):
    """What to do next.

    Attributes:
        text: A command, or a sentence if no command does it. It is empty if there is no step.
        findings: The run's findings, without the advice that `text` gives.
    """

    text: str
    findings: list[Finding]


def choose_next_step(
    run: StoredRun, statements: Sequence[Statement], findings: list[Finding]
) -> NextStep:
    """Choose an urgent finding's advice, or else the verdict's command, or else other advice."""
    if run.status in ("running", "interrupted"):
        return NextStep("", findings)
    advised = [finding for finding in findings if finding.advice and not finding.is_from_preflight]
    for finding in advised:
        if finding.kind in _URGENT_KINDS:
            return _take_advice(finding, findings)
    action = find_next_action(run, statements)
    if action is not None:
        return NextStep(action.command, findings)
    for finding in advised:
        if finding.alarm or finding.kind == "still_improving":
            return _take_advice(finding, findings)
    return NextStep("", findings)


def find_next_action(run: StoredRun, statements: Sequence[Statement]) -> Action | None:
    """Return the command that the verdict suggests, if the run has completed."""
    if run.status not in ("finished", "stopped"):
        return None
    return statements[0].action if statements else None


def _take_advice(finding: Finding, findings: list[Finding]) -> NextStep:
    """Make a finding's first whole command the next step, or else all of its advice."""
    advice = finding.advice
    commands = [action for action in advice.actions if action.is_whole_command]
    if commands:
        text = commands[0].command
        rest = Advice(
            advice.words, tuple(other for other in advice.actions if other != commands[0])
        )
    else:
        text = str(advice)
        rest = Advice()
    shortened = replace(finding, advice=rest)
    return NextStep(text, [shortened if other is finding else other for other in findings])
