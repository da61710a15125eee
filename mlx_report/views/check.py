"""`check`: the state of the training data."""

import dataclasses
import shlex
from typing import Any

from rich.console import Console
from rich.text import Text

from ..core.advice import Advice
from ..core.formatting import counted, printable, without_middle
from ..findings.data_report import MENDED_IN_A_COPY, DataReport, Preview
from .terminal import console, print_note, print_unbroken, table

_LONGEST_PART = 400


def show_check(report: DataReport, max_length: int, *, is_copied: bool) -> None:
    """What a copy has mended needs no advice."""
    out = console()
    rows = [
        [
            split,
            f"{each.rows:,}",
            *(
                f"{each.lengths[name]:,}" if each.lengths else "-"
                for name in ("median", "p90", "p99", "max")
            ),
            "-" if each.learned_share is None else f"{each.learned_share:.0%}",
        ]
        for split, each in report.splits.items()
    ]
    headers = ["split", "rows", "median tokens", "90%", "99%", "longest", "learned from"]
    out.print(table(headers, rows, numeric=range(1, 7)))
    if (fit := report.fitting_length) is not None:
        now = "cuts nothing off" if fit <= max_length else "cuts some off"
        out.print(f"--max-seq-length {fit} would fit every row; {max_length} {now}.")
    if "valid" not in report.splits and not is_copied:
        out.print("There is no validation set, and so no best weights. --write DIR splits one off.")
    if report.example is not None:
        _print_example(out, report.example)
    out.print()
    for problem in report.problems:
        advice = "" if is_copied and problem.kind in MENDED_IN_A_COPY else problem.advice
        print_note(out, problem.message, Advice(advice), alarm=problem.harms)
    harmful = sum(problem.harms for problem in report.problems)
    if harmful or not report.problems:
        out.print(
            f"{counted(harmful, 'problem')} would harm training." if harmful else "No problems."
        )


def show_copy(folder: str, written: dict[str, int]) -> None:
    counts = ", ".join(f"{counted(rows, 'row')} in {name}.jsonl" for name, rows in written.items())
    print_unbroken(out := console(), "Wrote", f"{folder}: {counts}")
    print_unbroken(out, "Next:", f"train with {shlex.join(['--data', folder])}")


def as_json(report: DataReport, written: dict[str, int] | None) -> dict[str, Any]:
    fields = ("kind", "file", "lines", "unit", "message", "advice", "harms")
    return {
        "problems": [{name: getattr(each, name) for name in fields} for each in report.problems],
        "splits": {name: dataclasses.asdict(each) for name, each in report.splits.items()},
        "fitting_length": report.fitting_length,
        "example": report.example and dataclasses.asdict(report.example),
        "written": written,
    }


def _print_example(out: Console, example: Preview) -> None:
    out.print()
    where = f"{example.file}, {example.unit} {example.line}"
    out.print(
        Text(printable(f"{where}, as the model sees it. It learns ⟦what is in these⟧:"), "dim")
    )
    cut_off = f"  (cut off: {_shortened(example.cut_off, 80)})" if example.cut_off else ""
    parts = [_shortened(example.given), (f"⟦{_shortened(example.learned)}⟧", "bold green")]
    out.print(Text.assemble(*parts, (cut_off, "red")))  # type: ignore[arg-type]


def _shortened(text: str, most: int = _LONGEST_PART) -> str:
    return "\n".join(map(printable, without_middle(text, most).split("\n")))
