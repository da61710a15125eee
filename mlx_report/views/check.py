"""The output of `check`: statistics and problems of the training data."""

import dataclasses
import shlex
from collections.abc import Iterable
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
from mlx_report.data.replay import ReplayCounts
from mlx_report.utils.advice import Advice
from mlx_report.utils.formatting import (
    escape_unprintable,
    format_count,
    format_percent,
    truncate_middle,
)
from mlx_report.views.as_json import advice_to_json
from mlx_report.views.terminal import (
    escape_text,
    make_console,
    make_table,
    print_field,
    print_finding,
)

_MAX_PREVIEW_LENGTH = 400


def show_check(result: CheckResult, max_length: int) -> None:
    """Print the statistics, an example row and the problems of the checked data.

    Args:
        max_length: The value of `--max-seq-length`.
    """
    console = make_console()
    report = result.report
    has_copy = result.copy is not None
    if result.columns is not None:
        _print_column_mapping(console, result.columns)
    if result.train_mode not in (None, "sft"):
        console.print(f"Checked for `mlx_report lm-lora --train-mode {result.train_mode}`:")
    if report.splits:
        _print_split_statistics(console, report, max_length)
        if "valid" not in report.splits and not has_copy:
            console.print(
                "There is no validation set, so no best weights will be saved. Use --write DIR to "
                "create one."
            )
        if report.example is not None:
            _print_example(console, report.example)
            _print_answer_start(console, report)
        console.print()
    _print_problems(console, report, has_copy=has_copy)


def _print_column_mapping(console: Console, columns: ColumnMapping) -> None:
    if columns.answer:
        prompt = " and ".join(map(repr, columns.prompt))
        noun = "columns" if len(columns.prompt) > 1 else "column"
        mapping = f"The prompt comes from {noun} {prompt}, and the answer from {columns.answer!r}."
        console.print(escape_text(mapping))
    elif columns.text:
        console.print(escape_text(f"The rows are text, under the key {columns.text!r}."))


def _print_split_statistics(console: Console, report: DataReport, max_length: int) -> None:
    rows = []
    for split, stats in report.splits.items():
        lengths = [
            f"{stats.lengths[name]:,}" if stats.lengths else "-"
            for name in ("median", "p90", "p99", "max")
        ]
        learned = "-" if stats.learned_share is None else format_percent(stats.learned_share)
        rows.append([split, f"{stats.rows:,}", *lengths, learned])
    headers = ["split", "rows", "median tokens", "90%", "99%", "longest", "tokens trained on"]
    console.print(make_table(headers, rows, numeric=range(1, 7)))
    longest = report.max_row_tokens
    if longest is not None:
        effect = "truncates none" if longest <= max_length else "truncates some"
        console.print(f"--max-seq-length {longest} would fit every row; {max_length} {effect}.")
    if report.prompt_share_warning:
        console.print(f"{report.prompt_share_warning}.")


def _print_example(console: Console, example: RowPreview) -> None:
    """Print a row as the model sees it, marking the part that counts toward the loss."""
    console.print()
    location = f"{example.file}, {example.unit} {example.line}"
    heading = f"{location}, as the model sees it. It is trained on ⟦the text in these brackets⟧:"
    console.print(escape_text(heading, "dim"))
    learned = f"⟦{_format_preview(example.learned)}⟧"
    cut_off = f"  (truncated: {_format_preview(example.cut_off, 80)})" if example.cut_off else ""
    console.print(
        Text.assemble(_format_preview(example.given), (learned, "bold green"), (cut_off, "red"))
    )


def _format_preview(text: str, max_length: int = _MAX_PREVIEW_LENGTH) -> str:
    """Truncate text in the middle, and escape unprintable characters other than newlines."""
    lines = truncate_middle(text, max_length).split("\n")
    return "\n".join(map(escape_unprintable, lines))


def _print_answer_start(console: Console, report: DataReport) -> None:
    """Print where answers begin in plain-text rows, or how to specify that."""
    if report.answer_after is not None:
        message = f"Answers begin after {report.answer_after!r}."
        if report.example and report.example.answer:
            message += f" This row's answer is: {truncate_middle(report.example.answer, 160)}"
        console.print(escape_text(message))
    elif report.is_plain_text:
        console.print(
            "No prompts were found in the rows. Pass --answer-after TEXT to mark where answers "
            "begin."
        )


def _print_problems(console: Console, report: DataReport, *, has_copy: bool) -> None:
    problems = merge_problems(report.problems)
    for problem in problems:
        # If such a problem harms the copy too, `show_copy` repeats it with its advice.
        omit_advice = has_copy and problem.harms and not PROBLEM_KINDS[problem.kind].drops_rows
        advice = Advice() if omit_advice else problem.advice
        print_finding(console, problem.message, advice, alarm=problem.harms)
    harmful = [problem for problem in problems if problem.harms]
    if harmful and report.splits:
        subject = "training on the original" if has_copy else "training"
        console.print(f"{format_count(len(harmful), 'problem')} would harm {subject}.")
    elif not report.problems:
        console.print("No problems.")


def show_copy(folder: str, result: CheckResult, training_flags: list[str]) -> None:
    """Print what `check --write` wrote, the copy's remaining problems, and how to train on it.

    Args:
        training_flags: The flags that the copy was made for, which training needs too.
    """
    console = make_console()
    copy = result.copy
    assert copy is not None
    if copy.left_out:
        kinds = ", ".join(f"{rows:,} {kind}" for kind, rows in copy.left_out.items())
        print_field(console, "Excluded:", kinds)
    files = [f"{format_count(rows, 'row')} in {name}.jsonl" for name, rows in copy.written.items()]
    print_field(console, "Wrote", f"{folder}: {', '.join(files)}")
    if result.replay:
        _print_replay(console, result.replay)
    if copy.repeated:
        console.print(
            f"The file repeats {format_count(copy.repeated, 'row')}, because mlx-lm never trains "
            "on an incomplete last batch."
        )
    if copy.displaced:
        console.print(
            f"There are few distinct prompts, so {format_count(copy.displaced, 'row')} may move "
            "to another split when you add rows."
        )
    harmful = [problem for problem in merge_problems(result.copy_problems) if problem.harms]
    for problem in harmful:
        print_finding(console, problem.message, problem.advice, alarm=True)
    if harmful:
        count = format_count(len(harmful), "problem")
        console.print(f"Checked the copy: {count} would harm training.")
    else:
        console.print("Checked the copy: no problems that would harm training.")
    flags = ["--data", folder, *training_flags]
    if result.train_mode:
        flags += ["--train-mode", result.train_mode]
    print_field(console, "Next:", f"train with {shlex.join(flags)}")


def _print_replay(console: Console, counts: ReplayCounts) -> None:
    """Print how many replayed rows were added, and why any prompts were skipped."""
    text = f"added {format_count(counts.added, 'row')} with the base model's own answers"
    if counts.present:
        text += f", to {counts.present:,} that were already there"
    reasons = {
        "with an unfinished answer": counts.unfinished,
        "too long for --max-seq-length": counts.too_long,
        "already in the data": counts.repeated,
    }
    skipped = [f"{count:,} {reason}" for reason, count in reasons.items() if count]
    if skipped:
        text += f". Skipped prompts: {', '.join(skipped)}"
    print_field(console, "Replay:", text)
    if counts.missing:
        usable = counts.requested - counts.missing
        message = f"The prompts gave only {usable:,} of the {counts.requested:,} replayed rows."
        remedy = "Give more prompts that have short answers with --replay-prompts FILE."
        if counts.too_long > counts.unfinished:
            remedy = "Raise --max-seq-length."
        print_finding(console, message, Advice(remedy), alarm=True)


def show_single_facts(result: CheckResult) -> None:
    """Print that held-out facts cannot be learned, if the rows seem to be one fact each."""
    if result.train_on_all is None:
        return
    message = (
        "Almost every question has its own answer. If these are facts to memorize, the model "
        "cannot learn the held-out ones, and validation will favour weights that know few facts."
    )
    print_finding(make_console(), message, Advice.combine(result.train_on_all), alarm=False)


def as_json(result: CheckResult) -> dict[str, Any]:
    """Return the output of `check --json`, apart from its `fit` key."""
    report = result.report
    copy = result.copy
    return {
        "problems": _problems_to_json(report.problems),
        "splits": {name: dataclasses.asdict(stats) for name, stats in report.splits.items()},
        "fitting_length": report.max_row_tokens,
        "example": dataclasses.asdict(report.example) if report.example else None,
        "answer_after": report.answer_after,
        "written": copy.written if copy else None,
        "left_out": copy.left_out if copy else None,
        "replay": dataclasses.asdict(result.replay) if result.replay else None,
        "single_facts": result.train_on_all is not None,
        "copy_problems": _problems_to_json(result.copy_problems) if copy else None,
    }


def _problems_to_json(problems: Iterable[DataProblem]) -> list[dict[str, Any]]:
    return [
        {
            "kind": problem.kind,
            "file": problem.file,
            "lines": problem.lines,
            "unit": problem.unit,
            "message": problem.message,
            "harms": problem.harms,
            **advice_to_json(problem.advice),
        }
        for problem in problems
    ]
