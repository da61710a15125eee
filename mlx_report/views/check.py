"""`check`: the state of the training data."""

import dataclasses
import shlex
from typing import Any

from rich.console import Console
from rich.text import Text

from mlx_report.analysis.findings.data_problems import (
    PROBLEM_KINDS,
    DataProblem,
    DataReport,
    RowPreview,
    merge_problems,
)
from mlx_report.data.check import CheckResult
from mlx_report.data.columns import ColumnMapping
from mlx_report.utils.advice import Advice
from mlx_report.utils.formatting import (
    escape_unprintable,
    format_count,
    format_percent,
    truncate_middle,
)
from mlx_report.views.terminal import console, print_note, print_unbroken, table, text

_LONGEST_PART = 400


def show_check(checked: CheckResult, max_length: int) -> None:
    """Print the figures and problems of the data that was given."""
    out, report, is_copied = console(), checked.report, checked.copy is not None
    if checked.columns is not None:
        _print_columns(out, checked.columns)
    if checked.train_mode not in (None, "sft"):
        out.print(f"As rows for `mlx_report lm-lora --train-mode {checked.train_mode}`:")
    if report.splits:
        _print_figures(out, report, max_length)
        if "valid" not in report.splits and not is_copied:
            out.print("There is no validation set, and so no best weights. --write DIR makes one.")
        if report.example is not None:
            _print_example(out, report.example)
            _print_answer(out, report)
        out.print()
    for problem in merge_problems(report.problems):
        # What harms the copy too is repeated below, with its advice.
        is_settled = is_copied and problem.harms and not PROBLEM_KINDS[problem.kind].drops_rows
        advice = Advice() if is_settled else problem.advice
        print_note(out, problem.message, advice, alarm=problem.harms)
    harmful = [problem for problem in merge_problems(report.problems) if problem.harms]
    if harmful and report.splits:
        subject = "training on the original" if is_copied else "training"
        out.print(f"{format_count(len(harmful), 'problem')} would harm {subject}.")
    elif not report.problems:
        out.print("No problems.")


def _print_columns(out: Console, columns: ColumnMapping) -> None:
    if columns.answer:
        prompt = " and ".join(map(repr, columns.prompt))
        out.print(text(f"The prompt is {prompt}, and the answer is {columns.answer!r}."))
    elif columns.text:
        out.print(text(f"The rows are text, under the key {columns.text!r}."))


def _print_figures(out: Console, report: DataReport, max_length: int) -> None:
    rows = [
        [
            split,
            f"{each.rows:,}",
            *(
                f"{each.lengths[name]:,}" if each.lengths else "-"
                for name in ("median", "p90", "p99", "max")
            ),
            "-" if each.learned_share is None else format_percent(each.learned_share),
        ]
        for split, each in report.splits.items()
    ]
    headers = ["split", "rows", "median tokens", "90%", "99%", "longest", "learned from"]
    out.print(table(headers, rows, numeric=range(1, 7)))
    if (fit := report.max_row_tokens) is not None:
        now = "cuts nothing off" if fit <= max_length else "cuts some off"
        out.print(f"--max-seq-length {fit} would fit every row; {max_length} {now}.")
    if words := report.prompt_share_warning:
        out.print(f"{words}.")


def _print_answer(out: Console, report: DataReport) -> None:
    if report.answer_after is not None:
        answer = report.example and report.example.answer
        of_this_row = f" This row's is: {truncate_middle(answer, 160)}" if answer else ""
        out.print(text(f"Answers begin after {report.answer_after!r}.{of_this_row}"))
    elif report.is_plain_text:
        out.print(
            "No prompts were found in the rows. --answer-after TEXT says where answers begin."
        )


def show_copy(folder: str, checked: CheckResult, *, is_masked: bool) -> None:
    """Print what was written, and what a check of it has found."""
    out = console()
    copy = checked.copy
    assert copy is not None
    if copy.left_out:
        kinds = ", ".join(f"{rows:,} {kind}" for kind, rows in copy.left_out.items())
        print_unbroken(out, "Left out:", kinds)
    files = (f"{format_count(rows, 'row')} in {name}.jsonl" for name, rows in copy.written.items())
    print_unbroken(out, "Wrote", f"{folder}: {', '.join(files)}")
    if copy.displaced:
        out.print(
            f"With so few different prompts, the split of {format_count(copy.displaced, 'row')} "
            "may change when rows are added."
        )
    harmful = [problem for problem in merge_problems(checked.copy_problems) if problem.harms]
    for problem in harmful:
        print_note(out, problem.message, problem.advice, alarm=True)
    if harmful:
        out.print(f"Checked the copy: {format_count(len(harmful), 'problem')} would harm training.")
    else:
        out.print("Checked the copy: nothing would harm training.")
    flags = ["--data", folder, *(["--mask-prompt"] if is_masked else [])]
    flags += ["--train-mode", checked.train_mode] if checked.train_mode else []
    print_unbroken(out, "Next:", f"train with {shlex.join(flags)}")


def as_json(checked: CheckResult) -> dict[str, Any]:
    report, copy = checked.report, checked.copy
    return {
        "problems": list(map(_problem, report.problems)),
        "splits": {name: dataclasses.asdict(each) for name, each in report.splits.items()},
        "fitting_length": report.max_row_tokens,
        "example": report.example and dataclasses.asdict(report.example),
        "answer_after": report.answer_after,
        "written": copy and copy.written,
        "left_out": copy and copy.left_out,
        "copy_problems": copy and list(map(_problem, checked.copy_problems)),
    }


def _problem(problem: DataProblem) -> dict[str, Any]:
    fields = ("kind", "file", "lines", "unit", "message", "harms")
    actions = [list(action.arguments) for action in problem.advice.actions]
    advice = {"advice": str(problem.advice), "actions": actions}
    return {name: getattr(problem, name) for name in fields} | advice


def _print_example(out: Console, example: RowPreview) -> None:
    out.print()
    where = f"{example.file}, {example.unit} {example.line}"
    out.print(
        Text(
            escape_unprintable(f"{where}, as the model sees it. It learns ⟦what is in these⟧:"),
            "dim",
        )
    )
    cut_off = f"  (cut off: {_shortened(example.cut_off, 80)})" if example.cut_off else ""
    parts = [_shortened(example.given), (f"⟦{_shortened(example.learned)}⟧", "bold green")]
    out.print(Text.assemble(*parts, (cut_off, "red")))  # type: ignore[arg-type]


def _shortened(words: str, most: int = _LONGEST_PART) -> str:
    return "\n".join(map(escape_unprintable, truncate_middle(words, most).split("\n")))
