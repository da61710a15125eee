"""`runs`: a row for each run."""

import math
import time
from collections.abc import Callable, Sequence

from rich.text import Text

from mlx_report.analysis.monitored_metrics import apply_common_monitor, get_best_cost
from mlx_report.analysis.run_filters import get_setting
from mlx_report.analysis.run_names import make_run_labels
from mlx_report.runs.run import StoredRun
from mlx_report.utils.files import get_disk_usage
from mlx_report.utils.formatting import (
    escape_unprintable,
    format_bytes,
    format_number,
    human_readable_time,
)
from mlx_report.views.terminal import console, short_path, status_text, table
from mlx_report.views.wording import best_heading, setting

_ORDERS: dict[str, Callable[[StoredRun], float | None]] = {  # best first
    "age": lambda run: run.started,
    "best": get_best_cost,
    "steps": lambda run: run.summary.step and -run.summary.step,
    "speed": lambda run: run.summary.tokens_per_second and -run.summary.tokens_per_second,
    "memory": lambda run: run.summary.peak_memory,
}
ORDERS = (*_ORDERS, "name", "status")


def sort_runs(runs: list[StoredRun], by: str, *, reverse: bool) -> list[StoredRun]:
    """Runs that lack the figure come last, in either direction."""
    if by in ("name", "status"):
        return sorted(runs, key=lambda run: getattr(run, by).casefold(), reverse=reverse)
    runs = apply_common_monitor(runs, "loss") if by in ("best", "loss") else runs
    figures = {run: _ORDERS[by](run) for run in runs}
    known = {run: f for run, f in figures.items() if f is not None and not math.isnan(f)}
    return sorted(known, key=known.__getitem__, reverse=reverse) + [
        r for r in runs if r not in known
    ]


def _best_cell(run: StoredRun, heading: str) -> str:
    best = run.best
    if best is None:
        return "-"
    return (
        f"{best.key} {format_number(best.value)}"
        if heading == "best"
        else format_number(best.value)
    )


def show_runs(runs: list[StoredRun], settings: Sequence[str] = ()) -> None:
    out, names, now, heading = console(), make_run_labels(runs), time.time(), best_heading(runs)
    numbers: dict[str, Callable[[StoredRun], str]] = {
        "age": lambda run: human_readable_time(now - run.started),
        "steps": lambda run: "-" if run.summary.step is None else f"{run.summary.step:,}",
        heading: lambda run: _best_cell(run, heading),
        "tok/s": lambda run: format_number(run.summary.tokens_per_second),
        "peak GB": lambda run: format_number(run.summary.peak_memory),
        "size": lambda run: format_bytes(get_disk_usage(run.path)),
    }
    columns: list[tuple[str, list[str] | list[Text]]] = [
        ("run", list(names.values())),
        ("status", [status_text(run.status) for run in runs]),
        *((header, list(map(cell, runs))) for header, cell in numbers.items()),
        *((key, [setting(get_setting(run, key)) for run in runs]) for key in settings),
    ]
    if any(run.tags for run in runs):
        columns.append(("tags", [", ".join(run.tags) for run in runs]))
    paths = ("path", [short_path(run.path) for run in runs])
    # A path is no use in pieces, and any command takes the end of an id.
    fits = _width([*columns, paths]) <= out.width
    columns.append(paths if fits else ("id", [run.id[-6:] for run in runs]))
    for spare in ("peak GB", "tok/s"):
        if _width(columns) > out.width:
            columns = [column for column in columns if column[0] != spare]
            del numbers[spare]
    headers, cells = zip(*columns, strict=True)
    out.print(table(headers, zip(*cells, strict=True), numeric=range(2, 2 + len(numbers))))


def _width(columns: Sequence[tuple[str, list[str] | list[Text]]]) -> int:
    return (
        sum(
            max(len(header), *(len(escape_unprintable(c)) for c in cells)) + 2
            for header, cells in columns
        )
        - 2
    )
