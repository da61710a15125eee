"""`eval`: the base model and its adapters, on the same examples."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rich.console import Console

from ..core.advice import Action
from ..core.formatting import counted, number
from ..core.metrics import BITS_PER_BYTE, DRIFT, NLL, OF_EVAL, SCORE, TOKEN_ACCURACY, Metric
from ..judge.ranking import Entrant, rank
from ..judge.verdict import Evaluation, Verdict
from ..store.results import Task
from . import verdicts
from .terminal import console, print_action, print_statement, table, text

_WORST = 5


class Row(NamedTuple):
    """One model in the table."""

    name: str
    path: str
    evaluation: Evaluation
    is_base: bool
    base: str  # an adapter's base by name, or a base's description
    can_be_shipped: bool  # It is an adapter, and not a whole model.

    @property
    def verdict(self) -> Verdict | None:
        """By the task where it was scored, since that is what counts."""
        return None if self.is_base else self.evaluation.by_task or self.evaluation.by_loss


def show_evaluation(rows: Sequence[Row], examples: str, ship_flags: list[str]) -> None:
    """`ship_flags` make `ship` use the same base and rows."""
    out, figures = console(), [row.evaluation.figures() for row in rows]
    metrics = [metric for metric in OF_EVAL.values() if any(metric in each for each in figures)]
    is_one_base = sum(row.is_base for row in rows) == 1
    cells = (
        [row.name, *(_cell(m, each.get(m)) for m in metrics), _against_base(row, is_one_base)]
        for row, each in zip(rows, figures, strict=True)
    )
    out.print(text(f"On {examples}:"))
    against = f"{'score' if SCORE in metrics else 'loss'} against base (95%)"
    headers = ["model", *(metric.heading for metric in metrics), against]
    out.print(table(headers, cells, numeric=range(1, len(metrics) + 1)))
    for row in rows:
        if row.is_base:
            out.print(text(f"{row.name} is {row.base}.", "dim"))
    tuned = [row for row in rows if not row.is_base]
    leader = _leader(tuned)
    out.print()
    if not is_one_base and leader.evaluation.task is None:
        out.print("These losses compare only under one base. --generate scores all on one scale.")
        return
    if tuned[1:]:
        out.print(text(f"{leader.name} has the best figures.", "bold"))
    for statement in verdicts.of_evaluation(leader.evaluation):
        print_statement(out, statement)
    if leader.evaluation.task is not None:
        _print_answers(out, leader.evaluation.task)
    else:
        out.print("That rests on loss alone. Where rows have prompts, --generate scores the task.")
    if leader.can_be_shipped and (found := leader.verdict) and found.outcome == "better":
        command = ["mlx_report", "ship", leader.path, "-o", "shipped", *ship_flags]
        print_action(out, Action.of("Next", *command))


def _cell(metric: Metric, value: float | None) -> str:
    return f"{value:.1%}" if metric.is_a_share and value is not None else number(value)


def _leader(rows: list[Row]) -> Row:
    """By the task if it was scored, and among equals by the loss."""
    for metric in (BITS_PER_BYTE, SCORE):
        entrants = [Entrant(row, row.evaluation.measurement(metric)) for row in rows]
        rows = rank([each for each in entrants if each.measurement]).order or rows
    return rows[0]


def _against_base(row: Row, is_one_base: bool) -> str:
    if (found := row.verdict) is None:
        return ""
    which = "" if is_one_base else f" against {row.base}"
    return f"{found.outcome}{which} ({verdicts.interval_words(found.interval)})"


def _print_answers(out: Console, task: Task) -> None:
    worst = verdicts.worst_first(task)[:_WORST]
    rows = (
        [
            each.line,
            *map(verdicts.shortened, (each.prompt, each.expected, each.base.text, each.tuned.text)),
            number(each.tuned.score),
        ]
        for each in worst
    )
    grid = table([task.unit, "prompt", "expected", "base", "tuned", "score"], rows, range(1))
    grid.leading = 1
    out.print()
    are_level = len({each.tuned.score for each in task.questions}) == 1
    title = "All answers score alike" if are_level else f"The worst {counted(len(worst), 'answer')}"
    out.print(text(f"{title}; --json has all:", "bold"))
    out.print(grid)


def as_json(row: Row) -> dict[str, Any]:
    figures, found, task = row.evaluation.figures(), row.verdict, row.evaluation.task
    by_loss = None if row.is_base else row.evaluation.by_loss
    answers = [
        {"line": each.line, "prompt": each.prompt, "expected": each.expected}
        | {"answer": each.tuned.text, "stopped": each.tuned.stopped, "score": each.tuned.score}
        for each in (verdicts.worst_first(task) if task else ())
    ]
    return {
        "name": row.name,
        "path": row.path,
        "step": row.evaluation.step,
        "base": None if row.is_base else row.base,
        "nll": figures[NLL],
        "accuracy": figures[TOKEN_ACCURACY],
        "bits_per_byte": figures.get(BITS_PER_BYTE),
        "score": figures.get(SCORE),
        "unfinished": task and sum(not each["stopped"] for each in answers),
        "drift": figures.get(DRIFT),
        "outcome": found and found.outcome,
        "interval": found and list(found.interval),
        "nll_interval": by_loss and list(by_loss.interval),
        "leaked": found and found.leaked,
        "answers": answers,
    }
