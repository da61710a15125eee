"""`watch`: a run as it goes. Each look reads only what is new."""

import time
from collections import deque
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live

from ..core.formatting import number
from ..core.messages import UsageError
from ..store.follower import Follower
from ..store.history import History
from ..store.layout import journal_path
from ..store.run import Run
from ..store.summary import RankState, Tally, job_state
from .show import default_metrics, headline, show_closing
from .terminal import chart, console, text

_EARLIER_REPORTS = 10
_MOST_FIELDS = 8


def watch(run: Run, interval: float) -> None:
    """Return when the run has ended or died."""
    out = console()
    follower = Follower(journal_path(run.path, run.ranks[0]))
    if out.is_terminal and not out.no_color:
        _draw(out, run, follower, _states(run, interval))
    else:
        _print_lines(out, follower, _states(run, interval))
    show_closing(Run(run.path))


def _states(run: Run, interval: float) -> Iterator[RankState]:
    tallies = [Tally(journal_path(run.path, rank)) for rank in run.ranks]
    while True:
        if not run.path.exists():
            raise UsageError(f"{run.path} has been removed")
        state = job_state([tally.state() for tally in tallies])
        yield state
        if state.status != "running":
            return
        time.sleep(interval)


def _draw(out: Console, run: Run, follower: Follower, states: Iterator[RankState]) -> None:
    history = History()
    with Live(console=out, auto_refresh=False) as live:
        for state in states:
            history.add(follower.read())
            picture = chart(out, {k: history.curve(k) for k in default_metrics(history.keys())})
            top = headline(run, state.status, state.reason, state.summary)
            # At the end, the closing summary has the headline.
            parts = [top if state.status == "running" else None, picture]
            live.update(Group(*(part for part in parts if part is not None)), refresh=True)


def _print_lines(out: Console, follower: Follower, states: Iterator[RankState]) -> None:
    for look, _ in enumerate(states):
        reports = (entry for entry in follower.read() if "event" not in entry and entry["values"])
        for entry in deque(reports, None if look else _EARLIER_REPORTS):
            values = list(entry["values"].items())[:_MOST_FIELDS]
            fields = " | ".join(f"{key}: {number(value)}" for key, value in values)
            out.print(text(f"[{entry['step']}] {fields}"), soft_wrap=True)
