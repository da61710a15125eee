"""The output of `watch`: a live view of a run. Each poll reads only the new records."""

import math
import time
from collections import deque
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live

from mlx_report.runs.records import RecordReader
from mlx_report.runs.run import StoredRun
from mlx_report.utils.formatting import format_gigabytes, format_number
from mlx_report.utils.messages import UsageError
from mlx_report.views.chart import draw_chart
from mlx_report.views.run_summary import show_run_summary
from mlx_report.views.show import format_headline, select_default_metrics
from mlx_report.views.terminal import escape_text, make_console
from mlx_report.views.wording import format_live_progress

_MAX_PAST_RECORDS = 10
_MAX_FIELDS = 8
_PROGRESS_INTERVAL_SECONDS = 60


def watch(run: StoredRun, interval: float) -> None:
    """Follow a run until it ends or dies, then print its closing summary.

    A color terminal gets a live chart. Any other output gets a line for each record.

    Args:
        interval: The seconds between polls.

    Raises:
        UsageError: The run's folder was removed.
    """
    console = make_console()
    if console.is_terminal and not console.no_color:
        _show_live_chart(console, run, interval)
    else:
        _print_records(console, run, interval)
    show_run_summary(run)


def _poll(run: StoredRun, interval: float) -> Iterator[None]:
    """Refresh the run and yield, repeatedly. The last yield comes after the run has ended."""
    while True:
        if not run.path.exists():
            raise UsageError(f"{run.path} has been removed")
        run.refresh()
        is_running = run.status == "running"
        yield
        if not is_running:
            return
        time.sleep(interval)


def _show_live_chart(console: Console, run: StoredRun, interval: float) -> None:
    with Live(console=console, auto_refresh=False) as live:
        for _ in _poll(run, interval):
            chart = draw_chart(
                console, {key: run.curve(key) for key in select_default_metrics(run)}
            )
            parts: list[RenderableType] = []
            if run.status == "running":  # Afterward, the closing summary has the headline.
                parts.append(format_headline(run))
            if chart is not None:
                parts.append(chart)
            live.update(Group(*parts), refresh=True)


def _format_field(key: str, value: float) -> str:
    is_memory = key in ("peak_memory", "active_memory", "cache_memory")
    return f"{key}: {format_gigabytes(value) if is_memory else format_number(value)}"


def _print_records(console: Console, run: StoredRun, interval: float) -> None:
    """Print the last few records, then each new one, and the time left once a minute."""
    reader = RecordReader(run.path, run.ranks[0])
    last_progress_time = -math.inf
    max_records: int | None = _MAX_PAST_RECORDS
    for _ in _poll(run, interval):
        records = (
            record for record in reader.read() if record.axis == "iteration" and record.values
        )
        for record in deque(records, maxlen=max_records):
            values = list(record.values.items())[:_MAX_FIELDS]
            fields = " | ".join(_format_field(key, value) for key, value in values)
            console.print(escape_text(f"[{record.step}] {fields}"), soft_wrap=True)
        max_records = None
        if time.monotonic() >= last_progress_time + _PROGRESS_INTERVAL_SECONDS:
            progress = format_live_progress(run)
            if progress:
                last_progress_time = time.monotonic()
                console.print(escape_text(" · ".join(progress)), soft_wrap=True)
