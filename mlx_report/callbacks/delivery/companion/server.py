"""The companion process itself.

It sends a live run to trackers, keeps its HTML report up to date, and sends notifications when the
run ends, stalls or diverges. If the trainer dies, it still finishes the trackers.
"""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Protocol

import psutil

from mlx_report.callbacks.delivery import notifications
from mlx_report.callbacks.delivery.companion.client import (
    BLOCKED_SIGNALS,
    LOCK_DESCRIPTOR,
    NOTIFIED,
    SERVED,
    WORKING,
    CompanionTask,
)
from mlx_report.callbacks.delivery.live_page import LivePage
from mlx_report.callbacks.delivery.workers import SyncWorkerPool, TrackerFeed
from mlx_report.integrations.trackers.registry import resolve_trackers
from mlx_report.integrations.trackers.tensorboard import import_without_torch
from mlx_report.runs.events import MEMORY_AHEAD, Entry, PreflightNotes, Report, Resume, Start
from mlx_report.runs.follower import JournalFollower
from mlx_report.runs.history import read_history
from mlx_report.runs.layout import get_journal_path, read_header
from mlx_report.runs.run import StoredRun
from mlx_report.utils.messages import UsageError, describe_error, warn
from mlx_report.utils.metrics import find_loss_key
from mlx_report.utils.training_callback import Status

STALL_VARIABLE = "MLX_REPORT_STALL_MINUTES"

_DEFAULT_STALL_MINUTES = 10.0
_STALL_GAP_FACTOR = 5  # A stall is this many times the longest gap between reports so far.
_STARTUP_FACTOR = 3  # The first report gets more time, since a model may have to be downloaded.
_EXIT_SECONDS = 8
_DIVERGING_LOSS_COUNT = 20  # non-finite losses in a row
_SEVERITIES: dict[Status, notifications.Severity] = {
    "crashed": "failure",
    "failed": "failure",
    "diverged": "failure",
    "interrupted": "warning",
}


class StallDetector:
    """Distinguishes a run that is stuck from one that is slow.

    A stall is a silence longer than both `min_seconds` and five times the longest earlier gap
    between reports.
    """

    def __init__(self, min_seconds: float, clock: Callable[[], float]) -> None:
        self._min_seconds = min_seconds
        self._clock = clock
        self._last_report_at = clock()
        self._longest_gap: float | None = None  # None before the first report
        self._is_stall_reported = False

    def record_report(self) -> None:
        """Record that a report has just arrived."""
        now = self._clock()
        if self._longest_gap is None:
            self._longest_gap = 0.0
        else:
            self._longest_gap = max(self._longest_gap, now - self._last_report_at)
        self._last_report_at = now
        self._is_stall_reported = False

    def detect_new_stall(self) -> float | None:
        """Return the seconds since the last report, once for each stall, and otherwise None."""
        if self._is_stall_reported:
            return None
        if self._longest_gap is None:
            limit = _STARTUP_FACTOR * self._min_seconds
        else:
            limit = _STALL_GAP_FACTOR * self._longest_gap
        silence = self._clock() - self._last_report_at
        if silence <= max(self._min_seconds, limit):
            return None
        self._is_stall_reported = True
        return silence


class CompanionViews(Protocol):
    """What the companion needs from `views`, a higher layer that it cannot import."""

    def write_page(self, run_folder: Path, refresh_seconds: float | None, /) -> None:
        """Write a run's HTML report. `refresh_seconds` is None for the final one."""

    def format_end_notification(self, run: StoredRun) -> tuple[str, str]:
        """Return the title and the body of the notification that a run has ended."""

    def format_stall_notification(self, run: StoredRun, seconds: float) -> tuple[str, str]:
        """Return the title and the body of the notification that a run has stalled."""


def serve(views: CompanionViews) -> None:
    """Run the companion process until its run has ended. The trainer's connection is stdin.

    It first closes the descriptors that it inherited. On return an alarm is set, which kills the
    process if an SDK keeps it from exiting.
    """
    os.closerange(LOCK_DESCRIPTOR + 1, 1024)  # A job's peers must see its sockets close.
    os.set_inheritable(LOCK_DESCRIPTOR, False)  # noqa: FBT003 (it takes no keywords)
    trainer = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with contextlib.suppress(EOFError, OSError):
        _CompanionServer(trainer, trainer.recv(), views).run()
    signal.alarm(_EXIT_SECONDS)  # An SDK can hang in its exit hook.


class _CompanionServer:
    """Serves one training process, until that finishes its run or dies."""

    def __init__(self, trainer: Connection, task: CompanionTask, views: CompanionViews) -> None:
        """Take over the trainer's `argv` and signals, and start a sync worker for each tracker."""
        self._trainer = trainer
        self._info = task.info
        self._views = views
        self._journal_path = get_journal_path(task.info.path, task.info.rank)
        _stand_in_for_trainer(task)
        if "tensorboard" in task.trackers:
            with contextlib.suppress(Exception):  # Its sync worker will report the error.
                import_without_torch()
        self._sync_workers = SyncWorkerPool(task.info.finish_timeout)
        trackers = resolve_trackers(task.trackers)
        feeds = [TrackerFeed(name, tracker, task.info) for name, tracker in trackers.items()]
        self._sync_workers.start(feeds)
        self._targets = notifications.filter_usable_targets(task.notify)
        self._sender_threads: list[threading.Thread] = []
        self._non_finite_count = 0  # losses in a row

    def run(self) -> None:
        """Follow the run to its end, then send the notifications and finish the trackers."""
        page = LivePage(self._info.path, self._views.write_page)
        needs_final_page = True
        try:
            status = self._follow_until_finish()
        except (EOFError, OSError):  # The trainer has died.
            status = self._handle_trainer_death()
        else:
            with contextlib.suppress(UsageError):  # A launcher writes its own.
                needs_final_page = read_header(self._info.path).launcher is None
        with self._serving_request():
            self._notify_of_end(status)
            _start_thread(self._confirm_notifications)
            page.close(write_final=needs_final_page)
            self._sync_workers.wait(status)
            deadline = time.monotonic() + self._info.finish_timeout
            for thread in self._sender_threads:
                thread.join(deadline - time.monotonic())

    def _follow_until_finish(self) -> Status:
        """Serve flushes and watch the journal. Return the status that the trainer finishes with."""
        follower = JournalFollower(self._journal_path)
        stalls = StallDetector(_read_stall_seconds(), time.monotonic)
        while True:
            if self._trainer.poll(1):
                status: Status | None = self._trainer.recv()
                if status is not None:
                    return status
                with self._serving_request():
                    self._sync_workers.wait(None)
            self._sync_workers.warn_if_stuck()
            if self._targets:
                self._notify_of_problems(follower, stalls)

    def _notify_of_problems(self, follower: JournalFollower, stalls: StallDetector) -> None:
        """Read the new journal entries, and notify of low memory, divergence or a stall."""
        entries = []
        with contextlib.suppress(OSError):  # A network drive's hiccup is not the trainer's death.
            entries = _drop_outdated_entries(follower.read())
        self._notify_if_memory_is_short(entries)
        reports = [entry for entry in entries if isinstance(entry, Report)]
        if reports:
            stalls.record_report()
            self._notify_if_diverging(reports)
        stalled_seconds = stalls.detect_new_stall()
        if stalled_seconds is not None:
            self._notify_of_stall(stalled_seconds)

    def _notify_if_diverging(self, reports: list[Report]) -> None:
        """Notify of a long series of non-finite losses.

        A launcher would have stopped by then, but a loop without a guard keeps training.
        """
        for report in reports:
            key = find_loss_key(report.values, "train")
            if not key:
                continue
            if math.isfinite(report.values[key]):
                self._non_finite_count = 0
            else:
                self._non_finite_count += 1
            if self._non_finite_count == _DIVERGING_LOSS_COUNT:
                body = f"Still running, but the loss is NaN or infinite at step {report.step:,}."
                self._notify(f"{self._info.name}: diverging", body, "warning")

    def _notify_if_memory_is_short(self, entries: list[Entry]) -> None:
        """Pass on the trainer's predictions that it will run out of memory."""
        for entry in entries:
            if not isinstance(entry, PreflightNotes):
                continue
            for note in entry.notes:
                if note.kind == MEMORY_AHEAD:
                    title = f"{self._info.name}: will run out of memory"
                    self._notify(title, note.message, "warning")

    def _handle_trainer_death(self) -> Status:
        """Wait until the run no longer reads as running, and return its status."""
        end = read_history(self._journal_path).end
        with _warn_on_view_error():
            # The trainer's lock can be released a moment after its connection closes.
            deadline = time.monotonic() + 2
            while StoredRun(self._info.path).status == "running" and time.monotonic() < deadline:
                time.sleep(0.05)
        return end.status if end else "crashed"

    def _notify_of_end(self, status: Status) -> None:
        if not self._targets:
            return
        title = f"{self._info.name}: {status}"
        body = "The run's folder cannot be read."
        with _warn_on_view_error():
            title, body = self._views.format_end_notification(StoredRun(self._info.path))
        self._notify(title, body, _SEVERITIES.get(status, "info"))

    def _confirm_notifications(self) -> None:
        """Wait until the notifications have been sent, and then tell the trainer."""
        for thread in self._sender_threads:
            thread.join()
        with contextlib.suppress(OSError):
            self._trainer.send(NOTIFIED)

    def _notify_of_stall(self, seconds: float) -> None:
        with _warn_on_view_error():
            title, body = self._views.format_stall_notification(StoredRun(self._info.path), seconds)
            self._notify(title, body, "warning")

    def _notify(self, title: str, body: str, severity: notifications.Severity) -> None:
        """Send a notification to every target, each on its own thread."""
        for target in self._targets:
            thread = _start_thread(notifications.send_notification, target, title, body, severity)
            self._sender_threads.append(thread)

    @contextlib.contextmanager
    def _serving_request(self) -> Iterator[None]:
        """Send the trainer `WORKING` each second during the block, and `SERVED` after it."""
        done = threading.Event()

        def send_answers() -> None:
            with contextlib.suppress(OSError):  # The trainer may have died.
                while not done.wait(1):
                    self._trainer.send(WORKING)
                self._trainer.send(SERVED)

        thread = _start_thread(send_answers)
        try:
            yield
        finally:
            done.set()
            thread.join()


@contextlib.contextmanager
def _warn_on_view_error() -> Iterator[None]:
    """Turn an error in a page or a summary into a warning, so that the trackers still finish."""
    try:
        yield
    except Exception as error:
        warn(f"cannot summarize the run ({describe_error(error)})")


def _drop_outdated_entries(entries: Iterable[Entry]) -> list[Entry]:
    """Drop the entries before the last start, and the reports before the last rollback."""
    current: list[Entry] = []
    for entry in entries:
        if isinstance(entry, Start):
            current.clear()
        elif isinstance(entry, Resume):
            current = [earlier for earlier in current if not isinstance(earlier, Report)]
        current.append(entry)
    return current


def _stand_in_for_trainer(task: CompanionTask) -> None:
    """Make the SDKs record the trainer's command and process, and pass their SIGINT on to it."""
    trainer_pid = task.info.trainer
    sys.argv = task.argv
    psutil.Process.__init__.__defaults__ = (trainer_pid,)  # SwanLab samples `psutil.Process()`.

    def forward_interrupt(number: int, _: object) -> None:
        # W&B's Stop button interrupts its own process. This one ends only when the trainer does.
        if number == signal.SIGINT and os.getppid() == trainer_pid:
            os.kill(trainer_pid, signal.SIGINT)

    for number in BLOCKED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # This drops one that came during the start.
        signal.signal(number, forward_interrupt)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, BLOCKED_SIGNALS)


def _read_stall_seconds() -> float:
    """Return the shortest silence that counts as a stall, from the environment or the default."""
    try:
        return 60 * float(os.environ.get(STALL_VARIABLE, _DEFAULT_STALL_MINUTES))
    except ValueError:
        warn(f"{STALL_VARIABLE} is not a number; using {_DEFAULT_STALL_MINUTES:g}")
        return 60 * _DEFAULT_STALL_MINUTES


def _start_thread(function: Callable[..., None], *arguments: str) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
