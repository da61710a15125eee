"""Detect how the program exits before any tracker SDK does, and keep the exit from crashing.

Python does not pass the exit code to exit hooks, so this module records each `SystemExit`.
Recording begins at import, because `sys.exit(main())` looks up `sys.exit` before `main` runs.
"""

import atexit
import builtins
import contextlib
import dis
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, TracebackType
from typing import Any

_last_exit: SystemExit | None = None
_stack_at_last_exit: list[FrameType] = []

_IDLE_SECONDS = 0.4  # Threads count as idle after this long without activity.
_SETTLING_SECONDS = 3.0  # the longest wait for that
_IDLE_CPU_SECONDS = 0.005  # Threads that only poll use less CPU time than this in that period.

_threads_to_wait_for: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def get_uncaught_exit() -> SystemExit | None:
    """Return the `SystemExit` that ended the program, if one did. Call it from an exit hook.

    On Python 3.11 it sees only those raised by `sys.exit`, `exit` and `quit`.
    """
    if any(map(_has_returned, _stack_at_last_exit)):  # The program caught it.
        return None
    return _last_exit


def _has_returned(frame: FrameType) -> bool:
    """Return whether a frame ended normally, and not through an exception."""
    last_instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return last_instruction.startswith(("RETURN", "YIELD"))


def _record_exit(error: BaseException) -> None:
    """Remember a `SystemExit` of the main thread, and the frames that could still catch it."""
    global _last_exit, _stack_at_last_exit
    if isinstance(error, SystemExit) and threading.current_thread() is threading.main_thread():
        frame = sys._getframe(1).f_back  # Skip this function and its caller.
        _last_exit = error
        _stack_at_last_exit = []
        while frame is not None:
            _stack_at_last_exit.append(frame)
            frame = frame.f_back


class _RecordingExitFunction:
    """Wraps an exit function, and records the `SystemExit` that it raises."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.__wrapped__(*args, **kwargs)
        except SystemExit as error:
            _record_exit(error)
            raise


def _on_unwind(code: CodeType, offset: int, error: BaseException) -> None:
    _record_exit(error)


def _start_recording_exits() -> None:
    """Record exits through `sys.monitoring`, or else by wrapping the exit functions."""
    if sys.version_info >= (3, 12):
        tool = 4  # Python reserves no purpose for this id.
        with contextlib.suppress(ValueError):  # Another tool has it.
            sys.monitoring.use_tool_id(tool, "mlx-report")
            sys.monitoring.register_callback(tool, sys.monitoring.events.PY_UNWIND, _on_unwind)
            sys.monitoring.set_events(tool, sys.monitoring.events.PY_UNWIND)
            return
    for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(module, name):
            setattr(module, name, _RecordingExitFunction(getattr(module, name)))


_start_recording_exits()


class ExitHooks:
    """Hooks that report the program's exit and the uncaught exceptions of its threads.

    Exit hooks run last in, first out. So create this after the tracker SDKs have set theirs:
    SwanLab's hook closes its run, and whatever had not yet been delivered would be lost.

    Args:
        on_exit: Called with the uncaught exception or `SystemExit`, or with None at a plain exit.
        on_thread_error: Called with an uncaught exception of any other thread, on that thread.
    """

    def __init__(
        self,
        on_exit: Callable[[BaseException | None], None],
        on_thread_error: Callable[[BaseException], None],
    ) -> None:
        self._on_exit: Callable[[BaseException | None], None] | None = on_exit
        self._on_thread_error = on_thread_error
        self._previous_excepthook = sys.excepthook
        sys.excepthook = self._handle_exception
        self._previous_thread_excepthook = threading.excepthook
        threading.excepthook = self._handle_thread_exception
        atexit.register(self._handle_exit)

    def remove(self) -> None:
        """Disable the hooks, and restore the previous ones unless others were set since."""
        self._on_exit = None
        atexit.unregister(self._handle_exit)
        if sys.excepthook == self._handle_exception:
            sys.excepthook = self._previous_excepthook
        if threading.excepthook == self._handle_thread_exception:
            threading.excepthook = self._previous_thread_excepthook

    def _handle_thread_exception(self, details: threading.ExceptHookArgs) -> None:
        if details.exc_value is not None:
            self._on_thread_error(details.exc_value)
        self._previous_thread_excepthook(details)

    def _handle_exit(self) -> None:
        if self._on_exit is not None:
            self._on_exit(get_uncaught_exit())

    def _handle_exception(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        try:
            # At an interactive prompt, an error does not end the program.
            if self._on_exit is not None and not hasattr(sys, "ps1"):
                self._on_exit(error)
        finally:
            self._previous_excepthook(kind, error, traceback)


def wait_for_idle_at_exit(thread: threading.Thread) -> None:
    """Delay the program's exit briefly until a daemon thread is idle.

    A daemon thread that is busy in a C library, such as OpenSSL, can crash the exit.
    """
    _threads_to_wait_for.add(thread)


# Registered at import, so that it runs after the SDKs' hooks, which can wake a blocked thread.
@atexit.register
def _wait_until_threads_are_idle() -> None:
    """Wait until the registered threads have ended or are idle, or the time limit passes.

    Idle threads stay at one instruction. So does a thread in a long C call, but that uses the CPU.
    """
    start_time = time.monotonic()
    last_active_time = start_time
    last_positions = None
    last_cpu_seconds = 0.0
    while alive := [thread for thread in _threads_to_wait_for if thread.is_alive()]:
        positions = [_get_position(thread) for thread in alive]
        now = time.monotonic()
        cpu_seconds = time.process_time() - time.thread_time()  # of all the other threads
        if positions != last_positions or cpu_seconds - last_cpu_seconds > _IDLE_CPU_SECONDS:
            last_positions = positions
            last_active_time = now
            last_cpu_seconds = cpu_seconds
        if now - last_active_time > _IDLE_SECONDS or now - start_time > _SETTLING_SECONDS:
            return
        time.sleep(0.02)


def _get_position(thread: threading.Thread) -> tuple[FrameType, int] | None:
    """Return the frame and the instruction that a thread is executing."""
    frame = sys._current_frames().get(thread.ident or 0)
    if frame is None:
        return None
    return frame, frame.f_lasti
