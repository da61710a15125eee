"""`check`: the state of the training data."""

import dataclasses
import shlex
from typing import Any

from rich.console import Console
from rich.text import Text

from ..core.advice import Advice
from ..core.formatting import counted, percent, printable, without_middle
from ..data.check import CheckResult
from ..data.cleaning import Copy
from ..data.columns import Columns
from ..findings.data_report import DataReport, Preview, Problem, joined
from .terminal import console, print_note, print_unbroken, table, text

_LONGEST_PART = 400


def show_check(checked: CheckResult, max_length: int) -> None:
    """What a copy has mended needs no advice."""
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
    for problem in joined(report.problems):
        is_mended = is_copied and problem.kind not in {*checked.unmended, "setting", "warmup"}
        advice = Advice() if is_mended else problem.advice
        print_note(out, problem.message, advice, alarm=problem.harms)
    harmful = [each for each in joined(report.problems) if each.harms]
    left = sum(each.kind in checked.unmended for each in harmful)
    if harmful and report.splits:
        in_the_copy = f" The copy has {left or 'none'} of them." if is_copied else ""
        out.print(f"{counted(len(harmful), 'problem')} would harm training.{in_the_copy}")
    elif not report.problems:
        out.print("No problems.")


def _print_columns(out: Console, columns: Columns) -> None:
    if columns.answer:
        prompt = " and ".join(map(repr, columns.prompt))
        out.print(text(f"The prompt is {prompt}, and the answer is {columns.answer!r}."))


def _print_figures(out: Console, report: DataReport, max_length: int) -> None:
    rows = [
        [
            split,
            f"{each.rows:,}",
            *(
                f"{each.lengths[name]:,}" if each.lengths else "-"
                for name in ("median", "p90", "p99", "max")
            ),
            "-" if each.learned_share is None else percent(each.learned_share),
        ]
        for split, each in report.splits.items()
    ]
    headers = ["split", "rows", "median tokens", "90%", "99%", "longest", "learned from"]
    out.print(table(headers, rows, numeric=range(1, 7)))
    if (fit := report.fitting_length) is not None:
        now = "cuts nothing off" if fit <= max_length else "cuts some off"
        out.print(f"--max-seq-length {fit} would fit every row; {max_length} {now}.")
    if words := report.mostly_prompt:
        out.print(f"{words}.")


def _print_answer(out: Console, report: DataReport) -> None:
    if report.answer_after is not None:
        answer = report.example and report.example.answer
        of_this_row = f" This row's is: {without_middle(answer, 160)}" if answer else ""
        out.print(text(f"Answers begin after {report.answer_after!r}.{of_this_row}"))
    elif report.are_text:
        out.print(
            "No prompts were found in the rows. --answer-after TEXT says where answers begin."
        )


def show_copy(folder: str, copy: Copy, train_mode: str | None, *, is_masked: bool) -> None:
    out = console()
    if copy.left_out:
        kinds = ", ".join(f"{rows:,} {kind}" for kind, rows in copy.left_out.items())
        print_unbroken(out, "Left out:", kinds)
    files = (f"{counted(rows, 'row')} in {name}.jsonl" for name, rows in copy.written.items())
    print_unbroken(out, "Wrote", f"{folder}: {', '.join(files)}")
    flags = ["--data", folder, *(["--mask-prompt"] if is_masked else [])]
    flags += ["--train-mode", train_mode] if train_mode else []
    print_unbroken(out, "Next:", f"train with {shlex.join(flags)}")


def as_json(checked: CheckResult) -> dict[str, Any]:
    report, copy = checked.report, checked.copy
    return {
        "problems": list(map(_problem, report.problems)),
        "splits": {name: dataclasses.asdict(each) for name, each in report.splits.items()},
        "fitting_length": report.fitting_length,
        "example": report.example and dataclasses.asdict(report.example),
        "answer_after": report.answer_after,
        "written": copy and copy.written,
        "left_out": copy and copy.left_out,
    }


def _problem(problem: Problem) -> dict[str, Any]:
    fields = ("kind", "file", "lines", "unit", "message", "harms")
    actions = [list(action.arguments) for action in problem.advice.actions]
    advice = {"advice": str(problem.advice), "actions": actions}
    return {name: getattr(problem, name) for name in fields} | advice


def _print_example(out: Console, example: Preview) -> None:
    out.print()
    where = f"{example.file}, {example.unit} {example.line}"
    out.print(
        Text(printable(f"{where}, as the model sees it. It learns ⟦what is in these⟧:"), "dim")
    )
    cut_off = f"  (cut off: {_shortened(example.cut_off, 80)})" if example.cut_off else ""
    parts = [_shortened(example.given), (f"⟦{_shortened(example.learned)}⟧", "bold green")]
    out.print(Text.assemble(*parts, (cut_off, "red")))  # type: ignore[arg-type]


def _shortened(words: str, most: int = _LONGEST_PART) -> str:
    return "\n".join(map(printable, without_middle(words, most).split("\n")))
