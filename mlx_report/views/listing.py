"""The output of `runs`: a table with a row for each run."""

import math
import time
from collections.abc import Callable, Sequence

from rich.text import Text

from mlx_report.analysis.findings.commands import get_run_argument
from mlx_report.analysis.monitored_metrics import apply_common_monitor, get_best_cost
from mlx_report.analysis.run_filters import get_setting
from mlx_report.analysis.run_names import make_run_labels
from mlx_report.runs.run import StoredRun
from mlx_report.utils.files import get_disk_usage
from mlx_report.utils.formatting import (
    escape_unprintable,
    format_bytes,
    format_gigabytes,
    format_number,
    human_readable_time,
)
from mlx_report.views.terminal import format_status, make_console, make_table
from mlx_report.views.wording import format_best_heading, format_setting

_Column = tuple[str, list[str] | list[Text]]  # A header and its cells.

# The lowest value sorts first, so a value is negated where more is better.
_NUMERIC_SORT_KEYS: dict[str, Callable[[StoredRun], float | None]] = {
    "age": lambda run: run.started,
    "best": get_best_cost,
    "steps": lambda run: _negate(run.summary.step),
    "speed": lambda run: _negate(run.summary.tokens_per_second),
    "memory": lambda run: run.summary.peak_memory,
}
SORT_KEYS = (*_NUMERIC_SORT_KEYS, "name", "status")


def _negate(value: float | None) -> float | None:
    return None if value is None else -value


def sort_runs(runs: list[StoredRun], by: str, *, reverse: bool) -> list[StoredRun]:
    """Sort runs by one of `SORT_KEYS`. Runs that lack the value come last, in either direction."""
    if by in ("name", "status"):
        return sorted(runs, key=lambda run: getattr(run, by).casefold(), reverse=reverse)
    if by == "best":
        runs = apply_common_monitor(runs, "loss")
    values = {}
    for run in runs:
        value = _NUMERIC_SORT_KEYS[by](run)
        if value is not None and not math.isnan(value):
            values[run] = value
    runs_without_value = [run for run in runs if run not in values]
    return sorted(values, key=lambda run: values[run], reverse=reverse) + runs_without_value


def show_runs(runs: list[StoredRun], settings: Sequence[str] = ()) -> None:
    """Print a table of runs, dropping the least important columns if the terminal is narrow.

    Args:
        settings: Config keys that get a column each.
    """
    console = make_console()
    numeric_columns = _format_numeric_columns(runs)
    columns: list[_Column] = [
        ("run", list(make_run_labels(runs).values())),
        ("status", [format_status(run.status) for run in runs]),
        *numeric_columns.items(),
    ]
    for key in settings:
        columns.append((key, [format_setting(get_setting(run, key)) for run in runs]))
    if any(run.tags for run in runs):
        columns.append(("tags", [", ".join(run.tags) for run in runs]))
    columns.append(("path", [get_run_argument(run) for run in runs]))
    if _measure_width(columns) > console.width:
        # A wrapped path cannot be copied, and every command accepts the end of an id.
        columns[-1] = ("id", [run.id[-6:] for run in runs])
    for optional_header in ("memory", "tok/s"):
        if _measure_width(columns) > console.width:
            columns = [(header, cells) for header, cells in columns if header != optional_header]
            del numeric_columns[optional_header]
    headers = [header for header, _ in columns]
    rows = zip(*(cells for _, cells in columns), strict=True)
    console.print(make_table(headers, rows, numeric=range(2, 2 + len(numeric_columns))))


def _format_numeric_columns(runs: list[StoredRun]) -> dict[str, list[str]]:
    """Return the cells of the right-aligned columns, by header."""
    now = time.time()
    best_heading = format_best_heading(runs)
    return {
        "age": [human_readable_time(now - run.started) for run in runs],
        "steps": ["-" if run.summary.step is None else f"{run.summary.step:,}" for run in runs],
        best_heading: [_format_best_cell(run, best_heading) for run in runs],
        "tok/s": [format_number(run.summary.tokens_per_second) for run in runs],
        "memory": [format_gigabytes(run.summary.peak_memory) for run in runs],
        "size": [format_bytes(get_disk_usage(run.path)) for run in runs],
    }


def _format_best_cell(run: StoredRun, heading: str) -> str:
    """Format a run's best value, with its metric's key if the heading does not name one."""
    best = run.best
    if best is None:
        return "-"
    if heading == "best":
        return f"{best.key} {format_number(best.value)}"
    return format_number(best.value)


def _measure_width(columns: Sequence[_Column]) -> int:
    """Return the width of the unwrapped table, with two spaces between columns."""
    widths = [
        max(len(header), *(len(escape_unprintable(cell)) for cell in cells))
        for header, cells in columns
    ]
    return sum(widths) + 2 * (len(widths) - 1)
