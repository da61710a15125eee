"""The program's exit: learning of it before any SDK does, and getting through it whole.

The code that the program is exiting with, which Python does not pass to exit hooks.

Watching begins at import, because `sys.exit(main())` looks up `sys.exit` before `main` runs.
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
_STILL_SECONDS, _SETTLING_SECONDS = 0.4, 3.0
_IDLE_CPU_SECONDS = 0.005  # Threads that only poll use less while they are watched.

_unjoined: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def get_uncaught_exit() -> SystemExit | None:
    """Return the `SystemExit` that ended the program, if one did. Call it from an exit hook.

    Python 3.11 shows only those raised by `sys.exit`, `exit` and `quit`.
    """
    if any(map(_has_returned, _stack_at_last_exit)):  # The program caught it.
        return None
    return _last_exit


def _has_returned(frame: FrameType) -> bool:
    last_instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return last_instruction.startswith(("RETURN", "YIELD"))


def _record(error: BaseException) -> None:
    global _last_exit, _stack_at_last_exit
    if isinstance(error, SystemExit) and threading.current_thread() is threading.main_thread():
        program = sys._getframe(1).f_back  # Skip this function and its caller.
        _last_exit = error
        _stack_at_last_exit = []
        while program is not None:
            _stack_at_last_exit.append(program)
            program = program.f_back


class _RecordedExit:
    """Stands in for an exit function, and records what it raises."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.__wrapped__(*args, **kwargs)
        except SystemExit as error:
            _record(error)
            raise


def _on_unwind(code: CodeType, offset: int, error: BaseException) -> None:
    _record(error)


def _watch() -> None:
    if sys.version_info >= (3, 12):
        tool = 4  # Python reserves no purpose for this id.
        with contextlib.suppress(ValueError):  # Another tool has it.
            sys.monitoring.use_tool_id(tool, "mlx-report")
            sys.monitoring.register_callback(tool, sys.monitoring.events.PY_UNWIND, _on_unwind)
            sys.monitoring.set_events(tool, sys.monitoring.events.PY_UNWIND)
            return
    for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(module, name):
            setattr(module, name, _RecordedExit(getattr(module, name)))


_watch()


class ExitHooks:
    """Calls `on_exit` with the uncaught exception or `SystemExit`, or with None at a plain exit.

    `on_thread_error` gets an uncaught exception of any other thread, on that thread.

    Hooks run last in, first out. So make this after the SDKs have set theirs: SwanLab's closes its
    run, and whatever had not yet been delivered would be lost.
    """

    def __init__(
        self,
        on_exit: Callable[[BaseException | None], None],
        on_thread_error: Callable[[BaseException], None],
    ) -> None:
        self._on_exit: Callable[[BaseException | None], None] | None = on_exit
        self._on_thread_error = on_thread_error
        self._previous, sys.excepthook = sys.excepthook, self._uncaught
        self._previous_in_thread = threading.excepthook
        threading.excepthook = self._uncaught_in_thread
        atexit.register(self._exiting)

    def remove(self) -> None:
        self._on_exit = None
        atexit.unregister(self._exiting)
        if sys.excepthook == self._uncaught:
            sys.excepthook = self._previous
        if threading.excepthook == self._uncaught_in_thread:
            threading.excepthook = self._previous_in_thread

    def _uncaught_in_thread(self, details: threading.ExceptHookArgs) -> None:
        if details.exc_value is not None:
            self._on_thread_error(details.exc_value)
        self._previous_in_thread(details)

    def _exiting(self) -> None:
        if self._on_exit is not None:
            self._on_exit(get_uncaught_exit())

    def _uncaught(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        try:
            # At an interactive prompt, an error does not end the program.
            if self._on_exit is not None and not hasattr(sys, "ps1"):
                self._on_exit(error)
        finally:
            self._previous(kind, error, traceback)


def wait_for_idle_at_exit(thread: threading.Thread) -> None:
    """A daemon thread that is busy in a C library, such as OpenSSL, can crash the exit."""
    _unjoined.add(thread)


@atexit.register  # At import, and so after the SDKs' hooks, which can wake a blocked thread.
def _wait_until_threads_are_still() -> None:
    """A thread in one long C call stays in its place too, but it uses the processor."""
    began = moved = time.monotonic()
    before, worked = None, 0.0
    while alive := [thread for thread in _unjoined if thread.is_alive()]:
        frames = (sys._current_frames().get(thread.ident or 0) for thread in alive)
        places, now = [frame and (frame, frame.f_lasti) for frame in frames], time.monotonic()
        others_work = time.process_time() - time.thread_time()
        if places != before or others_work - worked > _IDLE_CPU_SECONDS:
            before, moved, worked = places, now, others_work
        if now - moved > _STILL_SECONDS or now - began > _SETTLING_SECONDS:
            return
        time.sleep(0.02)
