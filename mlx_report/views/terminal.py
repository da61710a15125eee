"""Terminal printing that never treats user text as markup, emoji codes or escape sequences."""

import os
import sys
import textwrap
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from mlx_report.utils.advice import Action, Advice
from mlx_report.utils.formatting import escape_unprintable
from mlx_report.views.wording import Statement

_STATUS_STYLES = {
    "running": "cyan",
    "finished": "green",
    "stopped": "green",
    "interrupted": "yellow",
}
_TONE_STYLES = {"good": "green", "bad": "red"}
_PIPE_WIDTH = 200


class _Console(Console):
    """A console that raises BrokenPipeError, so that the command can handle a closed pipe."""

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, whatever the command's outcome.


def make_console() -> Console:
    """Create a console for stdout, with markup, emoji codes and highlighting turned off."""
    is_terminal = sys.stdout is not None and sys.stdout.isatty()
    has_known_width = is_terminal or "COLUMNS" in os.environ
    return _Console(
        markup=False,
        emoji=False,
        highlight=False,
        force_jupyter=False,
        width=None if has_known_width else _PIPE_WIDTH,
    )


def escape_text(value: object, style: str = "") -> Text:
    """Convert a value to rich text with its unprintable characters escaped.

    A value that is already rich text is returned unchanged.
    """
    if isinstance(value, Text):
        return value
    return Text(escape_unprintable(value), style)


def format_status(status: str) -> Text:
    """Return a run's status as colored text."""
    return Text(status, _STATUS_STYLES.get(status, "red"))


def print_field(console: Console, label: str, value: object) -> None:
    """Print a bold label and a value with no line breaks, so that a path can be copied whole."""
    console.print(Text.assemble((label, "bold"), " ", escape_text(value)), soft_wrap=True)


def print_action(console: Console, action: Action) -> None:
    """Print a suggested command after its label, on one line."""
    print_field(console, f"{action.lead}:", action.command)


def print_finding(console: Console, message: str, advice: Advice, *, alarm: bool) -> None:
    """Print a finding or a data problem, then its advice, with each command on its own line."""
    prefix = Text("! ", "bold red") if alarm else Text("i ", "bold cyan")
    for line in _wrap(console, message):
        console.print(Text.assemble(prefix, line), soft_wrap=True)
        prefix = Text("  ")
    explanation = advice.words
    for action in advice.actions:
        _print_dim(console, f"{explanation} {action.lead}:".strip())
        console.print(escape_text(f"  {action.command}"), soft_wrap=True)
        explanation = ""
    _print_dim(console, explanation)


def _print_dim(console: Console, text: str) -> None:
    for line in _wrap(console, text):
        console.print(Text.assemble("  ", (line, "dim")), soft_wrap=True)


def print_statement(console: Console, statement: Statement, name: str = "") -> None:
    """Print a statement's headline and table, its label and colored text, and its details.

    Args:
        name: The model's name, to put before the headline.
    """
    if statement.headline:
        headline = f"{name}: {statement.headline}" if name else statement.headline
        console.print(escape_text(headline, "bold"), soft_wrap=True)
    if statement.table:
        console.print()
        console.print(make_table(*statement.table, numeric=range(1, 3)))
        console.print()
    text = escape_text(statement.text, _TONE_STYLES.get(statement.tone, ""))
    console.print(Text.assemble((statement.label, "bold"), " ", text), soft_wrap=True)
    for detail in statement.details:
        for line in _wrap(console, detail):
            console.print(Text(f"  {line}"), soft_wrap=True)


def print_side_results(console: Console, statements: Iterable[Statement]) -> None:
    """Print statements that follow a verdict, each with its own command, if it has one."""
    for statement in statements:
        print_statement(console, statement)
        if statement.action:
            _print_dim(console, f"{statement.action.lead}:")
            console.print(escape_text(f"  {statement.action.command}"), soft_wrap=True)


def _wrap(console: Console, text: str) -> list[str]:
    """Escape text and wrap it at spaces, leaving room for an indent of two columns."""
    width = max(min(console.width, 100), 20) - 2
    escaped = escape_unprintable(text)
    return textwrap.wrap(escaped, width, break_on_hyphens=False, break_long_words=False)


def make_table(headers: Sequence[str], rows: Iterable[Sequence[object]], numeric: range) -> Table:
    """Build a borderless table with escaped cells.

    Args:
        numeric: The indices of the columns that are right-aligned and never wrapped.
    """
    table = Table(box=None, pad_edge=False, header_style="bold dim")
    for index, header in enumerate(headers):
        is_numeric = index in numeric
        table.add_column(
            escape_text(header),
            justify="right" if is_numeric else "left",
            no_wrap=is_numeric,
            overflow="fold",
        )
    for row in rows:
        table.add_row(*map(escape_text, row))
    return table
