"""Handling Ctrl-C, SIGTERM and SIGHUP during training.

The first signal asks for a clean stop after the current step. A second Ctrl-C always gets out.
"""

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

# After a signal, a rank waits at least this long for the other ranks before it exits unsaved.
PEER_GRACE_SECONDS = 30.0
# `timeout` signals the process and then its group. A repeat this soon is not a second request.
ECHO_SECONDS = 0.5

_STOP_OR_EXIT_MESSAGE = (
    "stopping after this step. Press Ctrl-C now to exit immediately without saving"
)
_STOP_OR_ABANDON_MESSAGE = "stopping after this step. Press Ctrl-C now to abandon the step"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_installed: list["StopSignals"] = []  # outermost first
_fork_state = threading.local()


class StopSignals:
    """A context manager that handles SIGINT, SIGTERM and SIGHUP.

    A signal raises `KeyboardInterrupt`, except inside `deferring`, where it only sets `received`.

    Off the main thread this does nothing. A signal that the process was told to ignore, as by
    `nohup` or a shell's `&`, stays ignored. A forked child, such as a data loader's worker, gets
    the previous handlers back.

    Args:
        before_exit: If given, a second Ctrl-C ends the process, after calling this. Python runs
            handlers only between the main thread's instructions, and that thread can sit in MLX
            for minutes, or forever if a peer has died. So a watcher thread does the exiting.
        is_distributed: The main thread may be waiting for other ranks.

    Attributes:
        received: The number of the first signal, or 0 if there has been none.
        was_deferred: That signal came inside `deferring`, and raised nothing.
        is_stopping: Training has stopped for the signal, and only saving is left.
    """

    def __init__(self, before_exit: Callable[[], None] | None, *, is_distributed: bool) -> None:
        self.received = 0
        self.was_deferred = False
        self.is_stopping = False
        self._received_at = 0.0
        self._before_exit = before_exit
        self._waits_for_peers = is_distributed
        self._is_deferring = False
        self._last_progress = time.monotonic()
        self._longest_progress_gap = 0.0
        self._cleanup = contextlib.ExitStack()
        self._previous_handlers: dict[int, Any] = {}
        self._previous_wakeup_fd: int | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        self._previous_handlers = {
            number: signal.getsignal(number)
            for number in _STOP_SIGNALS
            if signal.getsignal(number) not in (signal.SIG_IGN, None)
        }
        _installed.append(self)
        self._cleanup.callback(_installed.remove, self)
        if self._before_exit is not None:
            self._start_watcher()
        for number, handler in self._previous_handlers.items():
            self._cleanup.callback(signal.signal, number, handler)
            signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.close()

    def detach_after_fork(self) -> None:
        """Restore the previous handlers in a forked child, which has no step to finish."""
        # Running the cleanup would end the parent's watcher, through the shared pipe.
        self._cleanup.pop_all()
        if self._previous_wakeup_fd is not None:
            signal.set_wakeup_fd(self._previous_wakeup_fd)
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        if signal.SIGINT in self._previous_handlers:
            # Ctrl-C goes to the whole group, and the parent needs its workers to finish the step.
            _ignore_once(signal.SIGINT, self._previous_handlers[signal.SIGINT])

    def to_exception(self) -> BaseException:
        """Return the exception that ends the program as the signal would have."""
        if self.received in (0, signal.SIGINT):
            return KeyboardInterrupt()
        return SystemExit(128 + self.received)

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """Record a signal that comes during the block, instead of raising an exception."""
        was_deferring = self._is_deferring
        self._is_deferring = True
        self._last_progress = time.monotonic()
        try:
            yield
        finally:
            self._is_deferring = was_deferring

    def record_progress(self) -> None:
        """Tell the watcher thread that the main thread is not stuck waiting for another rank."""
        now = time.monotonic()
        self._longest_progress_gap = max(self._longest_progress_gap, now - self._last_progress)
        self._last_progress = now

    @contextlib.contextmanager
    def without_peer_timeout(self) -> Iterator[None]:
        """Let the block take as long as it needs, since it waits for no other rank."""
        waited_for_peers = self._waits_for_peers
        self._waits_for_peers = False
        try:
            yield
        finally:
            # In this order, or the watcher could count the block as time spent waiting.
            self._last_progress = time.monotonic()
            self._waits_for_peers = waited_for_peers

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        """Raise or defer the first signal. Without a watcher, raise at a second Ctrl-C."""
        if not self.received:
            # The time is set first, since an echo can interrupt this handler.
            self._received_at = time.monotonic()
            self.received = number
            if not self._is_deferring:
                raise KeyboardInterrupt
            self.was_deferred = True
            self._silence_child_errors()
            if self._before_exit is None:
                warn(_STOP_OR_ABANDON_MESSAGE)
            return
        is_echo = time.monotonic() - self._received_at < ECHO_SECONDS
        if number == signal.SIGINT and self._before_exit is None and not is_echo:
            raise KeyboardInterrupt

    def _silence_child_errors(self) -> None:
        """Suppress errors from the SIGCHLD handler, which could interrupt a save.

        torch raises from that handler when a worker dies. Its loader still notices the dead worker
        when it next waits for a batch.
        """
        handler = signal.getsignal(signal.SIGCHLD)
        if not callable(handler):
            return

        def handle_quietly(number: int, frame: FrameType | None) -> None:
            with contextlib.suppress(RuntimeError):
                handler(number, frame)

        self._cleanup.callback(signal.signal, signal.SIGCHLD, handler)
        signal.signal(signal.SIGCHLD, handle_quietly)

    def _start_watcher(self) -> None:
        """Start the watcher thread, with a pipe to which Python writes each signal's number."""
        read_fd, write_fd = os.pipe()
        os.set_blocking(write_fd, False)
        watcher = threading.Thread(target=self._watch, args=(read_fd,), daemon=True)
        watcher.start()
        self._cleanup.callback(os.close, read_fd)
        self._cleanup.callback(os.close, write_fd)
        self._cleanup.callback(watcher.join)
        self._cleanup.callback(os.write, write_fd, b"\0")
        self._previous_wakeup_fd = signal.set_wakeup_fd(write_fd)
        self._cleanup.callback(signal.set_wakeup_fd, self._previous_wakeup_fd)

    def _watch(self, pipe: int) -> None:
        """Wait for a stop signal, then exit at a second Ctrl-C or when a peer stops answering.

        This runs on the watcher thread. A zero byte in the pipe ends it.
        """
        first_signal = 0
        while not first_signal:
            numbers = _read_signal_numbers(pipe, timeout=None)
            if 0 in numbers:
                return
            first_signal = next((n for n in numbers if n in self._previous_handlers), 0)
        signalled_at = time.monotonic()

        while 0 not in numbers:  # Discard the echoes of the first signal.
            remaining = signalled_at + ECHO_SECONDS - time.monotonic()
            if remaining <= 0:
                break
            numbers = _read_signal_numbers(pipe, timeout=remaining)
        if self._is_deferring and not self.is_stopping:
            warn(_STOP_OR_EXIT_MESSAGE)

        while 0 not in numbers:
            numbers = _read_signal_numbers(pipe, timeout=1.0)
            if signal.SIGINT in numbers:
                self._exit_process(signal.SIGINT)
            stalled_seconds = time.monotonic() - max(signalled_at, self._last_progress)
            limit = max(PEER_GRACE_SECONDS, 3 * self._longest_progress_gap)
            if self._waits_for_peers and stalled_seconds > limit:
                warn("another rank stopped responding, so this rank is exiting without saving")
                self._exit_process(first_signal)

    def _exit_process(self, number: int) -> None:
        """Call `before_exit`, then exit at once with the exit code for a signal."""
        try:
            if self._before_exit is not None:
                self._before_exit()
        finally:
            os._exit(128 + number)


def _read_signal_numbers(pipe: int, timeout: float | None) -> bytes:
    """Return the signal numbers in the pipe, one a byte. Empty if none came in time."""
    readable, _, _ = select.select([pipe], [], [], timeout)
    return os.read(pipe, 64) if readable else b""


def _ignore_once(number: int, later_handler: Any) -> None:
    """Ignore the next signal with this number, and install `later_handler` for the rest."""

    def handle(number: int, frame: FrameType | None) -> None:
        signal.signal(number, later_handler)

    signal.signal(number, handle)


def _block_before_fork() -> None:
    """Hold signals back, or one sent before the child has its own handlers would be lost."""
    if _installed:
        _fork_state.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    else:
        _fork_state.mask = None


def _unblock_after_fork() -> None:
    if _fork_state.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _fork_state.mask)


def _restore_handlers_in_child() -> None:
    while _installed:
        _installed.pop().detach_after_fork()
    _unblock_after_fork()


os.register_at_fork(
    before=_block_before_fork,
    after_in_parent=_unblock_after_fork,
    after_in_child=_restore_handlers_in_child,
)
