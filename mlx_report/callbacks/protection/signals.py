"""Ctrl-C and its kin: first a request to stop cleanly, then a way out that always works."""

import contextlib
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self

from mlx_report.utils.messages import warn

PEER_GRACE_SECONDS = 30.0
# `timeout` signals the process and then its group. The echo is no second request.
ECHO_SECONDS = 0.5

_STOPPING = "stopping after this step. A Ctrl-C now stops at once, unsaved"
_FINISHING = "stopping after this step. A Ctrl-C now abandons the step"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_installed: list["StopSignals"] = []  # outermost first
_forking = threading.local()


class StopSignals:
    """Turns SIGINT, SIGTERM and SIGHUP into exceptions or, while `deferred`, into `received`.

    Off the main thread it does nothing, and a signal that the process was told to ignore, as by
    `nohup` or a shell's `&`, stays ignored. A forked child, such as a data loader's worker, gets
    the earlier handlers back.

    Args:
        before_exit: Allows ending the process, and is called first. Python runs handlers only
            between the main thread's instructions, and that thread can sit in MLX for minutes, or
            for good if a peer has died. So with this, a second thread watches the signals too.
        in_job: Other ranks may be waited for.
    """

    def __init__(self, before_exit: Callable[[], None] | None, *, in_job: bool) -> None:
        self.received = 0
        self.was_deferred = False  # The signal came during the steps, and raised nothing.
        self.heeded = False  # Training has stopped, and only saving is left.
        self._received_at = 0.0
        self._before_exit, self._in_job = before_exit, in_job
        self._deferred = False
        self._last_progress, self._longest_gap = time.monotonic(), 0.0
        self._undo = contextlib.ExitStack()
        self._earlier_handlers: dict[int, Any] = {}
        self._earlier_wakeup_fd: int | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        self._earlier_handlers = {
            number: signal.getsignal(number)
            for number in _STOP_SIGNALS
            if signal.getsignal(number) not in (signal.SIG_IGN, None)
        }
        _installed.append(self)
        self._undo.callback(_installed.remove, self)
        if self._before_exit is not None:
            self._start_watching()
        for number, handler in self._earlier_handlers.items():
            self._undo.callback(signal.signal, number, handler)
            signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._undo.close()

    def leave_to_parent(self) -> None:
        """Put the earlier handlers back in a forked child, which has no step to finish."""
        self._undo.pop_all()  # Unwinding would end the parent's watcher, through the shared pipe.
        if self._earlier_wakeup_fd is not None:
            signal.set_wakeup_fd(self._earlier_wakeup_fd)
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)
        if signal.SIGINT in self._earlier_handlers:
            # Ctrl-C goes to the whole group, and the parent needs its workers to finish the step.
            _ignore_once(signal.SIGINT, self._earlier_handlers[signal.SIGINT])

    def as_exception(self) -> BaseException:
        """What ends the program as the signal would have."""
        if self.received in (0, signal.SIGINT):
            return KeyboardInterrupt()
        return SystemExit(128 + self.received)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        was_deferred, self._deferred = self._deferred, True
        self._last_progress = time.monotonic()
        try:
            yield
        finally:
            self._deferred = was_deferred

    def record_progress(self) -> None:
        """The main thread is not stuck."""
        now = time.monotonic()
        self._longest_gap = max(self._longest_gap, now - self._last_progress)
        self._last_progress = now

    @contextlib.contextmanager
    def waiting_for_no_peer(self) -> Iterator[None]:
        """Work that involves no other rank, and so may take as long as it needs."""
        in_job, self._in_job = self._in_job, False
        try:
            yield
        finally:
            self._last_progress, self._in_job = time.monotonic(), in_job

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.received:
            self.received, self._received_at = number, time.monotonic()
            if not self._deferred:
                raise KeyboardInterrupt
            self.was_deferred = True
            self._silence_child_errors()
            if self._before_exit is None:
                warn(_FINISHING)
            return
        is_echo = time.monotonic() - self._received_at < ECHO_SECONDS
        if number == signal.SIGINT and self._before_exit is None and not is_echo:
            raise KeyboardInterrupt

    def _silence_child_errors(self) -> None:
        """torch raises from its SIGCHLD handler when a worker dies, which would break into a save.

        Its loader still notices the dead worker when it next waits for a batch.
        """
        handler = signal.getsignal(signal.SIGCHLD)
        if not callable(handler):
            return

        def handle_quietly(number: int, frame: FrameType | None) -> None:
            with contextlib.suppress(RuntimeError):
                handler(number, frame)

        self._undo.callback(signal.signal, signal.SIGCHLD, handler)
        signal.signal(signal.SIGCHLD, handle_quietly)

    def _start_watching(self) -> None:
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        watcher = threading.Thread(target=self._watch, args=(reading,), daemon=True)
        watcher.start()
        self._undo.callback(os.close, reading)
        self._undo.callback(os.close, writing)
        self._undo.callback(watcher.join)
        self._undo.callback(os.write, writing, b"\0")
        self._earlier_wakeup_fd = signal.set_wakeup_fd(writing)
        self._undo.callback(signal.set_wakeup_fd, self._earlier_wakeup_fd)

    def _watch(self, pipe: int) -> None:
        """Python writes each signal's number to the pipe. A zero ends the watch."""

        def arrivals(timeout: float | None) -> bytes:
            return os.read(pipe, 64) if select.select([pipe], [], [], timeout)[0] else b""

        numbers = b""
        while not (first := next((n for n in numbers if n in self._earlier_handlers), 0)):
            if 0 in (numbers := arrivals(None)):
                return
        first_at = time.monotonic()
        while 0 not in numbers and (left := first_at + ECHO_SECONDS - time.monotonic()) > 0:
            numbers = arrivals(left)
        if self._deferred and not self.heeded:
            warn(_STOPPING)
        while 0 not in numbers:
            if signal.SIGINT in (numbers := arrivals(1.0)):
                self._exit(signal.SIGINT)
            quiet = time.monotonic() - max(first_at, self._last_progress)
            if self._in_job and quiet > max(PEER_GRACE_SECONDS, 3 * self._longest_gap):
                warn("another rank no longer answers, so this one exits without saving")
                self._exit(first)

    def _exit(self, number: int) -> None:
        try:
            if self._before_exit is not None:
                self._before_exit()
        finally:
            os._exit(128 + number)


def _ignore_once(number: int, later_handler: Any) -> None:
    def handle(number: int, frame: FrameType | None) -> None:
        signal.signal(number, later_handler)

    signal.signal(number, handle)


def _block_before_fork() -> None:
    """Hold signals back, or one sent before the child has its own handlers would be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS) if _installed else None


def _unblock_after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _reset_in_child() -> None:
    while _installed:
        _installed.pop().leave_to_parent()
    _unblock_after_fork()


os.register_at_fork(
    before=_block_before_fork, after_in_parent=_unblock_after_fork, after_in_child=_reset_in_child
)
