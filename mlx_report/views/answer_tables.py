"""Terminal tables of a task's answers: the weakest groups, the wrong answers, and the changes."""

from rich.console import Console

from mlx_report.analysis.answers import (
    compute_field_accuracies,
    find_wrong_answers,
    is_right_or_wrong,
)
from mlx_report.analysis.changes import Changes
from mlx_report.analysis.groups import get_group_column, score_groups
from mlx_report.runs.results import TaskScores
from mlx_report.utils.formatting import format_count, format_percent, shorten_to_line
from mlx_report.utils.metrics import SCORE
from mlx_report.views.terminal import escape_text, make_table, print_field
from mlx_report.views.verdicts import ScoreFormat

_MAX_GROUPS = 5
_MAX_REQUESTED_GROUPS = 30  # with --group-by
_MAX_ANSWERS = 4
_MAX_BROKEN_ANSWERS = 8
_MAX_CELL_LENGTH = 70


def print_groups(console: Console, task: TaskScores) -> None:
    """Print the scores of the weakest groups, and of the weakest JSON fields."""
    groups = score_groups(task)
    limit = _MAX_REQUESTED_GROUPS if task.group_by else _MAX_GROUPS
    shown = [group for group in groups if task.group_by or group.score < 1][:limit]
    score_format = ScoreFormat.for_metric(SCORE, task)
    rows = [
        (
            shorten_cell(group.name),
            _format_group_size(group.correct, group.examples),
            score_format.format_value(group.score),
            "below the rest" if group.is_weak else "",
        )
        for group in shown
    ]
    count_heading = "correct" if is_right_or_wrong(task) else "rows"
    headers = [get_group_column(task) or "", count_heading, score_format.heading, ""]
    _print_weakest(console, headers, rows, len(groups))

    fields = compute_field_accuracies(task)
    rows = [
        (
            shorten_cell(field.name),
            _format_group_size(round(field.right * field.answers), field.answers),
            format_percent(field.right),
            "no better than its most common value" if field.is_guessed else "",
        )
        for field in fields[:_MAX_GROUPS]
        if field.right < 1
    ]
    _print_weakest(console, ["field", "correct", "accuracy", ""], rows, len(fields))


def _format_group_size(correct: int | None, total: int) -> str:
    return f"{total:,}" if correct is None else f"{correct:,} of {total:,}"


def _print_weakest(
    console: Console, headers: list[str], rows: list[tuple[str, str, str, str]], total: int
) -> None:
    if not rows:
        return
    extent = "weakest first" if len(rows) == total else f"the weakest {len(rows)} of {total:,}"
    print_title(console, f"By {headers[0]}, {extent}:")
    console.print(make_table(headers, rows, numeric=range(1, 3)))


def print_wrong_answers(console: Console, task: TaskScores) -> None:
    """Print a table of the few lowest-scoring answers, if any answer is wrong."""
    wrong = find_wrong_answers(task)
    if not wrong:
        return
    is_binary = is_right_or_wrong(task)
    score_format = ScoreFormat.for_metric(SCORE, task)
    rows = []
    for sample in wrong[:_MAX_ANSWERS]:
        texts = map(shorten_cell, (sample.prompt, sample.expected, sample.tuned.text))
        score = "" if is_binary else score_format.format_value(sample.tuned.score)
        rows.append([sample.line, *texts, score])
    if not is_binary:
        title = "The lowest scores"
    elif len(wrong) > len(rows):
        title = f"{len(rows)} of the {len(wrong):,} wrong answers"
    else:
        title = format_count(len(wrong), "wrong answer")
    print_title(console, f"{title} (--json has all answers):")
    headers = [task.unit, "prompt", "expected", "answer", "" if is_binary else score_format.heading]
    console.print(make_table(headers, rows, numeric=range(1)))


def describe_changes(changes: Changes, task: TaskScores) -> str:
    """Say how many answers were fixed and broken, and whether the difference is real."""
    score_format = ScoreFormat.for_metric(SCORE, task)
    difference = changes.difference
    fixed, broken = ("improved", "got worse") if changes.is_graded else ("fixed", "broken")
    outcome = "a tie" if difference.outcome == "tie" else difference.outcome
    return (
        f"{len(changes.fixed):,} {fixed}, {len(changes.broken):,} {broken}. The "
        f"{score_format.heading} went from {score_format.format_value(difference.value)} to "
        f"{score_format.format_value(difference.tuned)} (95% CI "
        f"{score_format.format_difference(difference.interval)}): {outcome}."
    )


def print_changes(
    console: Console, changes: Changes, task: TaskScores, *, before: str, after: str
) -> None:
    """Print what changed from one model to another, with the groups and the broken answers."""
    console.print()
    print_field(console, f"From {before} to {after}:", describe_changes(changes, task))
    by_size = sorted(changes.groups, key=lambda group: -abs(group.fixed - group.broken))
    moved = [group for group in changes.groups if group in by_size[:_MAX_GROUPS]]
    if moved:
        rows = [(shorten_cell(group.name), group.fixed, group.broken) for group in moved]
        headers = [get_group_column(task) or "", "fixed", "broken"]
        console.print(make_table(headers, rows, numeric=range(1, 3)))
    broken_rows = [
        [new.line, *map(shorten_cell, (new.prompt, new.expected, old.tuned.text, new.tuned.text))]
        for old, new in changes.broken[:_MAX_BROKEN_ANSWERS]
    ]
    if broken_rows:
        count = f"{len(broken_rows)} of {len(changes.broken):,}"
        print_title(console, f"{'Worse' if changes.is_graded else 'Broken'} in {after} ({count}):")
        headers = [task.unit, "prompt", "expected", before, after]
        console.print(make_table(headers, broken_rows, numeric=range(1)))


def print_title(console: Console, title: str) -> None:
    """Print a blank line, and then the title of a table."""
    console.print()
    console.print(escape_text(title, "bold"))


def shorten_cell(text: str) -> str:
    """Shorten a text to fit one cell of a table."""
    return shorten_to_line(text, _MAX_CELL_LENGTH)
