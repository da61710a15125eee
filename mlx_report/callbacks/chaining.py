"""Sharing one run among reporters that wrap one another.

A chain is a callback together with all that it wraps through `wrapped_callback`. It may hold
third-party callbacks between the reporters, and those may hide what they wrap. So a reporter also
finds the run through the report that its thread is forwarding down the chain.
"""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mlx_report.callbacks import unused_warning
from mlx_report.callbacks.delivery.workers import TrackerFeed
from mlx_report.callbacks.live_run import LiveRun
from mlx_report.callbacks.run_setup import ReporterSettings, add_settings, open_run
from mlx_report.runs.records import RunInfo
from mlx_report.utils.messages import UsageError
from mlx_report.utils.signatures import get_signature
from mlx_report.utils.system.exit import ExitHooks
from mlx_report.utils.training_callback import Status, get_exit_status, iter_callbacks


class _ForwardingState(threading.local):
    """The report that the current thread is forwarding down a chain.

    Attributes:
        run: The run whose journal already has the report. None if nothing is being forwarded.
        keys: The report's keys.
        is_repeating: An inner reporter's `log` is being called with the same report.
    """

    run: LiveRun | None = None
    keys: frozenset[str] = frozenset()
    is_repeating = False


forwarding = _ForwardingState()


class ChainLink:
    """Connects one reporter to the run that its chain shares, and to the callbacks that it wraps.

    Args:
        reporter: The `Reporter` that owns this link.
        settings: The reporter's arguments.
        is_pass_through: The reporter only logs a report and forwards it, so it can be skipped once
            the run has the report.
    """

    def __init__(self, reporter: Any, settings: ReporterSettings, *, is_pass_through: bool) -> None:
        self.settings = settings
        self.is_pass_through = is_pass_through
        self.run: LiveRun | None = None
        self.reporter = reporter
        self._trainer_config: Mapping[str, Any] = {}
        self._start_listeners: list[weakref.WeakMethod[Callable[[RunInfo], None]]] = []
        self._exit_hooks: ExitHooks | None = None
        self._is_finished = False
        self._start_lock = threading.RLock()
        unused_warning.record_reporter_created()

    def add_start_listener(self, listener: Callable[[RunInfo], None]) -> None:
        """Call a bound method whenever a run starts, and now if one is open.

        This is for callbacks that wrap the reporter, which it cannot find by itself.
        """
        self._start_listeners.append(weakref.WeakMethod(listener))
        if self.run is not None and not self.run.is_finished:
            listener(self.run.info)

    def add_trainer_config(self, config: Mapping[str, Any]) -> None:
        """Add a trainer's settings to the open run and to later ones, below the user's config."""
        self._trainer_config = config
        run = self.find_open_run()
        if run is not None:
            add_settings(run, self.collect_settings())

    def collect_settings(self) -> list[ReporterSettings]:
        """Return the settings of this reporter and of those that it wraps, outermost first."""
        settings = [link.settings for link in find_chain_links(self.reporter)]
        if self._trainer_config:
            settings.append(dataclasses.replace(settings[-1], config=self._trainer_config))
        return settings

    def start(self, resume: str | None, step: int | None) -> None:
        """Open a run or join the chain's open run, and move it to `step`.

        Raises:
            UsageError: The reporter is on a run other than `resume`, or is already past `step`.
        """
        unused_warning.disable_exit_warning()
        with self._start_lock:
            run = self.find_open_run()
            if run is not None and resume not in (None, run.info.id, run.info.path.name):
                raise UsageError(
                    f"cannot resume run {resume}: this reporter has already started run "
                    f"{run.info.id}. Resume before logging anything or entering a `with` block"
                )
            settings = self.collect_settings()
            if run is None:
                self._join_run(open_run(settings, resume, step))
                return
            if step is not None and resume is not None:
                run.resume_at(step)
            elif step is not None:
                run.skip_to(step)
            if run is not self.run:
                run.is_shared = True
                add_settings(run, settings)
                self._join_run(run)

    def ensure_started(self) -> LiveRun:
        """Return the reporter's run, starting the reporter first if it has never had one."""
        with self._start_lock:
            if self.run is None:
                self.reporter.start()
            assert self.run is not None
            return self.run

    def flush(self) -> None:
        """Flush the run, and then the wrapped callbacks."""
        if self.run is not None:
            self.run.flush()
        wrapped = self._find_wrapped_with_method("flush")
        if wrapped is not None:
            wrapped.flush()

    def finish(self, status: Status, reason: str | None) -> None:
        """Finish the run, and then the wrapped callbacks. Repeat this only after new reports."""
        run = self.run
        if run is not None and run.is_forked:
            return
        has_late_reports = run is not None and run.has_late_reports
        if self._is_finished and not has_late_reports:
            return
        self._is_finished = True
        if self._exit_hooks is not None:
            self._exit_hooks.remove()
        if run is not None:
            run.finish(status, reason)
        elif status == "finished" and not find_chain_links(self.reporter.wrapped_callback):
            unused_warning.warn_never_started()
        wrapped = self._find_wrapped_with_method("finish")
        if wrapped is not None:
            accepted = get_signature(wrapped.finish).parameters
            arguments = {"status": status, "reason": reason}
            wrapped.finish(**{name: value for name, value in arguments.items() if name in accepted})

    def _find_wrapped_with_method(self, method: str) -> Any:
        """Return the nearest wrapped callback that has `method`. That one passes the call on."""
        for callback in iter_callbacks(self.reporter.wrapped_callback):
            if callable(getattr(callback, method, None)):
                return callback
        return None

    def find_open_run(self) -> LiveRun | None:
        """Return the unfinished run of this reporter, of an outer one, or of an inner one."""
        outer_run = forwarding.run
        if outer_run is not None and outer_run.info.log_dir != self.settings.folder:
            outer_run = None
        runs = [self.run, outer_run, *(link.run for link in find_chain_links(self.reporter))]
        return next((run for run in runs if run is not None and not run.is_finished), None)

    def _join_run(self, run: LiveRun) -> None:
        """Attach this reporter and those that it wraps to a run, and start their trackers."""
        feeds: list[TrackerFeed] = []
        companion_feeds: list[TrackerFeed] = []
        notify: list[str] = []
        wants_page = False
        listeners = []
        for callback in iter_callbacks(self.reporter):
            link = _get_chain_link(callback)
            if link is None:
                listeners.append(getattr(callback, "on_run_start", None))
            elif link.run is None or link.run.is_finished:
                link.run = run
                link._is_finished = False
                if link is not self:
                    run.is_shared = True
                for feed in _build_feeds(link.settings, run):
                    feeds.append(feed)
                    if feed.name in link.settings.companion_trackers:
                        companion_feeds.append(feed)
                notify += link.settings.notify
                wants_page |= link.settings.wants_page
                listeners += [reference() for reference in link._start_listeners]
        for listener in dict.fromkeys(listener for listener in listeners if listener):
            listener(run.info)
        try:
            companion_info = companion_feeds[0].info if companion_feeds else run.info
            run.sync_workers.start_companion(
                companion_info, companion_feeds, notify, for_page=wants_page
            )
            run.sync_workers.start_and_wait(feeds)
        finally:
            self._exit_hooks = ExitHooks(self._finish_at_exit, run.on_thread_failure)

    def _finish_at_exit(self, error: BaseException | None) -> None:
        self.reporter.finish(*get_exit_status(error))


def _build_feeds(settings: ReporterSettings, run: LiveRun) -> list[TrackerFeed]:
    """Pair each of a reporter's trackers with the run's info, under that reporter's project."""
    info = dataclasses.replace(
        run.info, project=settings.project or run.info.project, config=run.journal.header.config
    )
    return [TrackerFeed(name, tracker, info) for name, tracker in settings.trackers.items()]


def find_chain_links(callback: object) -> list[ChainLink]:
    """Return the links of the reporters among a callback and all it wraps, outermost first."""
    links = map(_get_chain_link, iter_callbacks(callback))
    return [link for link in links if link is not None]


def _get_chain_link(callback: object) -> ChainLink | None:
    link = getattr(callback, "chain_link", None)
    return link if isinstance(link, ChainLink) else None


def forward_report(callback: Any, hook: str, report: dict[str, Any], run: LiveRun) -> None:
    """Pass a report that `run` already has to the method `hook` of a wrapped callback.

    Reporters that would only log it to the same run again are skipped.
    """
    while type(link := getattr(callback, "chain_link", None)) is ChainLink:
        if not (link.is_pass_through and link.run is run):
            break
        callback = callback.wrapped_callback
    if callback is None:
        return
    keys = frozenset(report)
    outer_run = forwarding.run
    outer_keys = forwarding.keys
    forwarding.run = run
    forwarding.keys = keys
    try:
        getattr(callback, hook)(report)
    finally:
        forwarding.run = outer_run
        forwarding.keys = outer_keys


@contextlib.contextmanager
def repeating_report() -> Iterator[None]:
    """Mark the `log` calls in the block as repeats of the report that is being forwarded."""
    forwarding.is_repeating = True
    try:
        yield
    finally:
        forwarding.is_repeating = False


def drop_repeated_values(run: LiveRun, values: Mapping[Any, Any], step: Any) -> tuple[Any, Any]:
    """Return only the values that callbacks have added to a forwarded report, and its step."""
    if forwarding.run is not run:
        return values, step
    added = {key: value for key, value in values.items() if key not in forwarding.keys}
    if step is None:
        step = values.get("iteration", run.last_step)
    return added, step
