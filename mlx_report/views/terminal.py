"""Printing in which other people's text is never markup, an emoji code or an escape sequence."""

import os
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from mlx_report.utils.advice import Action, Advice
from mlx_report.utils.formatting import escape_unprintable
from mlx_report.views.wording import Statement

STATUS_STYLES = {
    "running": "cyan",
    "finished": "green",
    "stopped": "green",
    "interrupted": "yellow",
}
_PIPE_WIDTH = 200


class _Console(Console):
    """A console that leaves a closed pipe to the command."""

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, whatever the program's own outcome.


def console() -> Console:
    fixed = (sys.stdout is not None and sys.stdout.isatty()) or "COLUMNS" in os.environ
    return _Console(
        markup=False,
        emoji=False,
        highlight=False,
        force_jupyter=False,
        width=None if fixed else _PIPE_WIDTH,
    )


def text(value: object, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text(escape_unprintable(value), style)


def status_text(status: str) -> Text:
    return Text(status, STATUS_STYLES.get(status, "red"))


def short_path(path: Path) -> str:
    """Relative where that is shorter to read and to type."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def print_unbroken(out: Console, label: str, value: object) -> None:
    """A path or a command, left for the terminal to wrap so that it can be copied whole."""
    out.print(Text.assemble((label, "bold"), " ", text(value)), soft_wrap=True)


def print_action(out: Console, action: Action) -> None:
    print_unbroken(out, f"{action.lead}:", action.command)


def print_note(out: Console, message: str, advice: Advice, *, alarm: bool) -> None:
    """A finding or a problem. Each command has a line to itself, and stays in one piece."""
    mark = Text("! ", "bold red") if alarm else Text("i ", "bold cyan")
    for line in _wrapped(out, escape_unprintable(message)):
        out.print(Text.assemble(mark, line), soft_wrap=True)
        mark = Text("  ")
    words = advice.words
    for action in advice.actions:
        _print_dim(out, f"{words} {action.lead}:".strip())
        out.print(text(f"  {action.command}"), soft_wrap=True)
        words = ""
    _print_dim(out, words)


def _print_dim(out: Console, words: str) -> None:
    for line in _wrapped(out, escape_unprintable(words)):
        out.print(Text.assemble("  ", (line, "dim")), soft_wrap=True)


def print_statement(out: Console, said: Statement) -> None:
    style = {"good": "green", "bad": "red"}.get(said.tone, "")
    out.print(Text.assemble((said.label, "bold"), " ", text(said.words, style)), soft_wrap=True)
    for detail in said.details:
        for line in _wrapped(out, escape_unprintable(detail)):
            out.print(Text(f"  {line}"), soft_wrap=True)


def _wrapped(out: Console, words: str) -> list[str]:
    width = max(min(out.width, 100), 20) - 2
    return textwrap.wrap(words, width, break_on_hyphens=False, break_long_words=False)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], numeric: range) -> Table:
    grid = Table(box=None, pad_edge=False, header_style="bold dim")
    for index, header in enumerate(headers):
        right = index in numeric
        grid.add_column(
            text(header), justify="right" if right else "left", no_wrap=right, overflow="fold"
        )
    for row in rows:
        grid.add_row(*map(text, row))
    return grid
