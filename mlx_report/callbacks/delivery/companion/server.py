"""The companion process: `sync` that follows a live run, and outlives its trainer.

Telling a run that is stuck from one that is slow.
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
    HELD_SIGNALS,
    LOCK_DESCRIPTOR,
    SERVED,
    TOLD,
    WORKING,
    Order,
)
from mlx_report.callbacks.delivery.live_page import LivePage
from mlx_report.callbacks.delivery.workers import Relays
from mlx_report.integrations.trackers.registry import resolve_trackers
from mlx_report.integrations.trackers.tensorboard import import_without_torch
from mlx_report.runs.events import MEMORY_AHEAD, Entry, PreflightNotes, Report, Resume, Start
from mlx_report.runs.follower import JournalFollower
from mlx_report.runs.history import read_history
from mlx_report.runs.layout import journal_path
from mlx_report.runs.run import StoredRun
from mlx_report.utils.messages import describe_error, warn
from mlx_report.utils.metrics import find_loss_key
from mlx_report.utils.training_callback import Status

_USUAL_GAPS = 5
_STARTING = 3  # A model may have to be downloaded first.
STALL_VARIABLE = "MLX_REPORT_STALL_MINUTES"

_STALL_MINUTES = 10.0
_EXIT_SECONDS = 8
_BAD_LOSSES = 20
_SEVERITIES: dict[Status, notifications.Severity] = {
    "crashed": "failure",
    "failed": "failure",
    "diverged": "failure",
    "interrupted": "warning",
}


class StallWatch:
    """A stall is a silence of `least` seconds, and five times the longest that has ended."""

    def __init__(self, least: float, clock: Callable[[], float]) -> None:
        self._least, self._clock, self._heard_at = least, clock, clock()
        self._longest: float | None = None
        self._is_told = False

    def note_report(self) -> None:
        gap = 0.0 if self._longest is None else self._clock() - self._heard_at
        self._longest = max(self._longest or 0.0, gap)
        self._heard_at, self._is_told = self._clock(), False

    def new_stall(self) -> float | None:
        """The length of the silence, once for each stall."""
        usual = _STARTING * self._least if self._longest is None else _USUAL_GAPS * self._longest
        if self._is_told or (silence := self._clock() - self._heard_at) <= max(self._least, usual):
            return None
        self._is_told = True
        return silence


class Views(Protocol):
    """How a run is shown. A notice is a title and a body."""

    def write_page(self, run: Path, follow: float | None, /) -> None: ...

    def format_end_notification(self, run: StoredRun) -> tuple[str, str]: ...

    def format_stall_notification(self, run: StoredRun, seconds: float) -> tuple[str, str]: ...


def serve(views: Views) -> None:
    """The whole life of the process."""
    os.closerange(LOCK_DESCRIPTOR + 1, 1024)  # A job's peers must see its sockets close.
    os.set_inheritable(LOCK_DESCRIPTOR, False)
    trainer = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with contextlib.suppress(EOFError, OSError):
        _Server(trainer, trainer.recv(), views).run()
    signal.alarm(_EXIT_SECONDS)  # An SDK can hang in its exit hook.


class _Server:
    """Serves one start of one trainer, to its end or its death."""

    def __init__(self, trainer: Connection, order: Order, views: Views) -> None:
        self._trainer, self._info, self._views = trainer, order.info, views
        self._journal = journal_path(order.info.path, order.info.rank)
        _stand_in_for_the_trainer(order)
        if "tensorboard" in order.trackers:
            with contextlib.suppress(Exception):  # Its relay will name the fault.
                import_without_torch()
        self._relays = Relays(order.info.finish_timeout)
        trackers = resolve_trackers(order.trackers).items()
        self._relays.start([(name, tracker, order.info) for name, tracker in trackers])
        self._targets = notifications.usable_targets(order.notify)
        self._senders: list[threading.Thread] = []
        self._bad_losses = 0  # in a row

    def run(self) -> None:
        page = LivePage(self._info.path, self._views.write_page)
        try:
            status = self._follow()
        except (EOFError, OSError):  # The trainer has died.
            status = self._last_status()
        with self._serving():
            self._tell(status)
            _in_background(self._confirm_the_notices)
            page.close()
            self._relays.wait(status)
            deadline = time.monotonic() + self._info.finish_timeout
            for sender in self._senders:
                sender.join(deadline - time.monotonic())

    def _follow(self) -> Status:
        """Until the trainer asks for the finish."""
        follower, stalls = (
            JournalFollower(self._journal),
            StallWatch(_stall_seconds(), time.monotonic),
        )
        while True:
            if self._trainer.poll(1):
                status: Status | None = self._trainer.recv()
                if status is not None:
                    return status
                with self._serving():
                    self._relays.wait(None)
            self._relays.name_the_stuck()
            if self._targets:
                entries = []
                with contextlib.suppress(OSError):  # A share that hiccups is no dead trainer.
                    entries = _of_this_start(follower.read())
                self._look_for_a_lack_of_memory(entries)
                reports = [entry for entry in entries if isinstance(entry, Report)]
                if reports:
                    stalls.note_report()
                    self._look_for_divergence(reports)
                if (seconds := stalls.new_stall()) is not None:
                    self._tell_of_stall(seconds)

    def _look_for_divergence(self, reports: list[Report]) -> None:
        """A loop without a guard trains on with NaN. A launcher would have ended by now."""
        for report in reports:
            if key := find_loss_key(report.values, "train"):
                self._bad_losses = 0 if math.isfinite(report.values[key]) else self._bad_losses + 1
                if self._bad_losses == _BAD_LOSSES:
                    body = f"Still running, with a loss that is not finite at step {report.step:,}."
                    self._send(f"{self._info.name}: diverging", body, "warning")

    def _look_for_a_lack_of_memory(self, entries: list[Entry]) -> None:
        for entry in entries:
            if isinstance(entry, PreflightNotes):
                for note in (note for note in entry.notes if note.kind == MEMORY_AHEAD):
                    self._send(
                        f"{self._info.name}: will run out of memory", note.message, "warning"
                    )

    def _last_status(self) -> Status:
        """Nobody else will write the page."""
        end = read_history(self._journal).end
        with self._viewing():
            deadline = time.monotonic() + 2  # Its lock can fall free a moment after its connection.
            while StoredRun(self._info.path).status == "running" and time.monotonic() < deadline:
                time.sleep(0.05)
            self._views.write_page(self._info.path, None)
        return end.status if end else "crashed"

    def _tell(self, status: Status) -> None:
        if self._targets:
            words = f"{self._info.name}: {status}", "The run's folder cannot be read."
            with self._viewing():
                words = self._views.format_end_notification(StoredRun(self._info.path))
            self._send(*words, _SEVERITIES.get(status, "info"))

    def _confirm_the_notices(self) -> None:
        for sender in self._senders:
            sender.join()
        with contextlib.suppress(OSError):
            self._trainer.send(TOLD)

    def _tell_of_stall(self, seconds: float) -> None:
        with self._viewing():
            self._send(
                *self._views.format_stall_notification(StoredRun(self._info.path), seconds),
                "warning",
            )

    def _send(self, title: str, body: str, severity: notifications.Severity) -> None:
        for target in self._targets:
            self._senders.append(_in_background(notifications.send, target, title, body, severity))

    @contextlib.contextmanager
    def _viewing(self) -> Iterator[None]:
        """No view is worth leaving the trackers open."""
        try:
            yield
        except Exception as error:
            warn(f"cannot summarise the run ({describe_error(error)})")

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        """Show the trainer, if it is there, that its request is being worked on."""
        done = threading.Event()

        def answer() -> None:
            with contextlib.suppress(OSError):
                while not done.wait(1):
                    self._trainer.send(WORKING)
                self._trainer.send(SERVED)

        answering = _in_background(answer)
        try:
            yield
        finally:
            done.set()
            answering.join()


def _of_this_start(entries: Iterable[Entry]) -> list[Entry]:
    """Drop what came before the last start or rollback, which says nothing of the run now."""
    current: list[Entry] = []
    for entry in entries:
        if isinstance(entry, Start):
            current.clear()
        elif isinstance(entry, Resume):
            current = [earlier for earlier in current if not isinstance(earlier, Report)]
        current.append(entry)
    return current


def _stand_in_for_the_trainer(order: Order) -> None:
    """What the SDKs record of their process, and do to it, is meant for the trainer."""
    trainer = order.info.trainer
    sys.argv = order.argv
    psutil.Process.__init__.__defaults__ = (trainer,)  # SwanLab samples `psutil.Process()`.

    def pass_on(number: int, _: object) -> None:
        """W&B's Stop button interrupts its own process. Only the trainer's end ends this one."""
        if number == signal.SIGINT and os.getppid() == trainer:
            os.kill(trainer, signal.SIGINT)

    for number in HELD_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # This drops one that came during the start.
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, HELD_SIGNALS)


def _stall_seconds() -> float:
    try:
        return 60 * float(os.environ.get(STALL_VARIABLE, _STALL_MINUTES))
    except ValueError:
        warn(f"{STALL_VARIABLE} is no number, so {_STALL_MINUTES:g} is used")
        return 60 * _STALL_MINUTES


def _in_background(work: Callable[..., None], *arguments: str) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
