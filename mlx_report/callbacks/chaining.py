"""How reporters that wrap one another come to share one run.

A chain may hold other people's callbacks between the reporters, and those may hide what they wrap.
So a reporter also finds the run through the report that its thread is passing down.
"""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mlx_report.callbacks import unused
from mlx_report.callbacks.live_run import LiveRun
from mlx_report.callbacks.opening import ReporterSettings, add_settings, open_run
from mlx_report.runs.records import RunInfo
from mlx_report.utils.messages import UsageError
from mlx_report.utils.signatures import get_signature
from mlx_report.utils.system.exit import ExitHooks
from mlx_report.utils.training_callback import Status, get_exit_status, iter_callbacks


class _Passing(threading.local):
    """The report that this thread is passing down a chain, and the run that already has it."""

    run: LiveRun | None = None
    keys: frozenset[str] = frozenset()
    repeating = False  # An inner reporter's `log` is being shown that report.


passing = _Passing()


class Link:
    """One reporter's place in its chain, and the run that it is on.

    Args:
        only_journals: The reporter does nothing with a report but journal it and pass it on, so
            the chain can go past it once the run has the report.
    """

    def __init__(self, reporter: Any, settings: ReporterSettings, *, only_journals: bool) -> None:
        self.settings, self.only_journals = settings, only_journals
        self.run: LiveRun | None = None
        self._reporter = reporter
        self._listeners: list[weakref.WeakMethod[Callable[[RunInfo], None]]] = []
        self._hooks: ExitHooks | None = None
        self._finished = False
        self._starting = threading.RLock()
        unused.note_reporter()

    def tell_of_runs(self, listener: Callable[[RunInfo], None]) -> None:
        """Call a method at each start, and now if a run is open. For what wraps the reporter."""
        self._listeners.append(weakref.WeakMethod(listener))
        if self.run is not None and not self.run.finished:
            listener(self.run.info)

    def start(self, resume: str | None, step: int | None) -> None:
        """Open a run or join the chain's, and move it to `step`.

        Raises:
            UsageError: The reporter is on another run than `resume`, or is already past `step`.
        """
        unused.note_accounted_for()
        with self._starting:
            run = self._open_run_in_chain()
            if run is not None and resume not in (None, run.info.id, run.info.path.name):
                raise UsageError(
                    f"cannot resume run {resume}: this reporter is already on run {run.info.id}. "
                    "Resume before any report, `with` block or other start"
                )
            settings = [link.settings for link in find_chain_links(self._reporter)]
            if run is None:
                self._join(open_run(settings, resume, step))
                return
            if step is not None and resume is not None:
                run.resume_at(step)
            elif step is not None:
                run.skip_to(step)
            if run is not self.run:
                run.shared = True
                add_settings(run, settings)
                self._join(run)

    def ensure_started(self) -> LiveRun:
        """The run, which is opened if there has been none."""
        with self._starting:
            if self.run is None:
                self._reporter.start()
            assert self.run is not None
            return self.run

    def flush(self) -> None:
        if self.run is not None:
            self.run.flush()
        if (below := self._next_with("flush")) is not None:
            below.flush()

    def finish(self, status: Status, reason: str | None) -> None:
        run = self.run
        if (self._finished and not (run and run.has_late_reports)) or (run and run.forked):
            return
        self._finished = True
        if self._hooks is not None:
            self._hooks.remove()
        if run is not None:
            run.finish(status, reason)
        elif status == "finished" and not find_chain_links(self._reporter.wrapped_callback):
            unused.warn_never_started()
        if (below := self._next_with("finish")) is not None:
            accepted = get_signature(below.finish).parameters
            known = {"status": status, "reason": reason}
            below.finish(**{name: value for name, value in known.items() if name in accepted})

    def _next_with(self, method: str) -> Any:
        """The nearest wrapped callback that has a method. Passing it further is that one's job."""
        below = iter_callbacks(self._reporter.wrapped_callback)
        return next((each for each in below if callable(getattr(each, method, None))), None)

    def _open_run_in_chain(self) -> LiveRun | None:
        """This reporter's own, that of one that wraps it, or that of one that it wraps."""
        outer = passing.run
        if outer is not None and outer.info.log_dir != self.settings.folder:
            outer = None
        runs = [self.run, outer, *(link.run for link in find_chain_links(self._reporter))]
        return next((run for run in runs if run is not None and not run.finished), None)

    def _join(self, run: LiveRun) -> None:
        """Put this reporter, and those that it wraps, on the run."""
        trackers, apart, notices, listeners = [], [], [], []
        for callback in iter_callbacks(self._reporter):
            if (link := _link_of(callback)) is None:
                listeners.append(getattr(callback, "on_run_start", None))
            elif link.run is None or link.run.finished:
                link.run, link._finished = run, False
                run.shared = run.shared or link is not self
                project = link.settings.project or run.info.project
                config = run.journal.header.config
                info = dataclasses.replace(run.info, project=project, config=config)
                feeds = [(*named, info) for named in link.settings.trackers.items()]
                trackers += feeds
                apart += [feed for feed in feeds if feed[0] in link.settings.for_companion]
                notices += link.settings.notify
                listeners += [reference() for reference in link._listeners]
        for listener in dict.fromkeys(filter(None, listeners)):
            listener(run.info)
        try:
            run.relays.hand_over(apart[0][2] if apart else run.info, apart, notices)
            run.relays.add(trackers)
        finally:
            self._hooks = ExitHooks(
                lambda error: self._reporter.finish(*get_exit_status(error)), run.note_dying_thread
            )


def find_chain_links(callback: object) -> list[Link]:
    """Those of the reporters in a chain, outermost first."""
    return [link for each in iter_callbacks(callback) if (link := _link_of(each)) is not None]


def _link_of(callback: object) -> Link | None:
    link = getattr(callback, "chain_link", None)
    return link if isinstance(link, Link) else None


def pass_down(below: Any, hook: str, report: dict[str, Any], run: LiveRun) -> None:
    """Give a report that the run has to the next callback that does something with it."""
    while type(link := getattr(below, "chain_link", None)) is Link:
        if not (link.only_journals and link.run is run):
            break
        below = below.wrapped_callback
    if below is not None:
        outer = passing.run, passing.keys
        passing.run, passing.keys = run, frozenset(report)
        try:
            getattr(below, hook)(report)
        finally:
            passing.run, passing.keys = outer


@contextlib.contextmanager
def repeating_report() -> Iterator[None]:
    """Within this, `log` gets the report that is being passed down once more."""
    passing.repeating = True
    try:
        yield
    finally:
        passing.repeating = False


def without_repeats(run: LiveRun, values: Mapping[Any, Any], step: Any) -> tuple[Any, Any]:
    """Of a repeated report, only what a callback higher up has added to it, with its step."""
    if passing.run is not run:
        return values, step
    added = {key: value for key, value in values.items() if key not in passing.keys}
    return added, values.get("iteration", run.last_step) if step is None else step
