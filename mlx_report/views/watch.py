"""`watch`: a run as it goes. Each look reads only what is new."""

import math
import time
from collections import deque
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live

from mlx_report.runs.records import RecordReader
from mlx_report.runs.run import StoredRun
from mlx_report.utils.formatting import format_number
from mlx_report.utils.messages import UsageError
from mlx_report.views.chart import draw_chart
from mlx_report.views.ending import show_ending
from mlx_report.views.show import default_metrics, headline
from mlx_report.views.terminal import console, text
from mlx_report.views.wording import outlook

_EARLIER_REPORTS = 10
_MOST_FIELDS = 8
_SUMMARY_SECONDS = 60


def watch(run: StoredRun, interval: float) -> None:
    """Return when the run has ended or died."""
    out = console()
    if out.is_terminal and not out.no_color:
        _draw(out, run, interval)
    else:
        _print_lines(out, run, interval)
    show_ending(run)


def _looks(run: StoredRun, interval: float) -> Iterator[None]:
    """Refresh the run until it has ended. Raises UsageError if its folder is removed."""
    while True:
        if not run.path.exists():
            raise UsageError(f"{run.path} has been removed")
        run.refresh()
        running = run.status == "running"
        yield
        if not running:
            return
        time.sleep(interval)


def _draw(out: Console, run: StoredRun, interval: float) -> None:
    with Live(console=out, auto_refresh=False) as live:
        for _ in _looks(run, interval):
            picture = draw_chart(out, {key: run.curve(key) for key in default_metrics(run)})
            # At the end, the closing summary has the headline.
            parts = [headline(run) if run.status == "running" else None, picture]
            live.update(Group(*(part for part in parts if part is not None)), refresh=True)


def _print_lines(out: Console, run: StoredRun, interval: float) -> None:
    reader, summed_up = RecordReader(run.path, run.ranks[0]), -math.inf
    for look, _ in enumerate(_looks(run, interval)):
        reports = (each for each in reader.read() if each.axis == "iteration" and each.values)
        for report in deque(reports, None if look else _EARLIER_REPORTS):
            values = list(report.values.items())[:_MOST_FIELDS]
            fields = " | ".join(f"{key}: {format_number(value)}" for key, value in values)
            out.print(text(f"[{report.step}] {fields}"), soft_wrap=True)
        if time.monotonic() >= summed_up + _SUMMARY_SECONDS and (said := outlook(run)):
            summed_up = time.monotonic()
            out.print(text(" · ".join(said)), soft_wrap=True)
