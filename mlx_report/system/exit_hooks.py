"""The program's exit: learning of it before any SDK does, and getting through it whole."""

import atexit
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import TracebackType

_STILL_SECONDS, _SETTLING_SECONDS = 0.4, 3.0

_unjoined: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class ExitHooks:
    """Calls `on_exit` with the uncaught exception, or with None at a plain exit.

    Hooks run last in, first out. So make this after the SDKs have set theirs: SwanLab's closes its
    run, and whatever had not yet been delivered would be lost.
    """

    def __init__(self, on_exit: Callable[[BaseException | None], None]) -> None:
        self._on_exit: Callable[[BaseException | None], None] | None = on_exit
        self._previous = sys.excepthook
        sys.excepthook = self._uncaught
        atexit.register(self._exiting)

    def remove(self) -> None:
        self._on_exit = None
        atexit.unregister(self._exiting)
        if sys.excepthook == self._uncaught:
            sys.excepthook = self._previous

    def _exiting(self) -> None:
        if self._on_exit is not None:
            self._on_exit(None)

    def _uncaught(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        try:
            # At an interactive prompt, an error does not end the program.
            if self._on_exit is not None and not hasattr(sys, "ps1"):
                self._on_exit(error)
        finally:
            self._previous(kind, error, traceback)


def let_settle_at_exit(thread: threading.Thread) -> None:
    """A daemon thread that is busy in a C library, such as OpenSSL, can crash the exit."""
    _unjoined.add(thread)


@atexit.register  # At import, and so after the SDKs' hooks, which can wake a blocked thread.
def _wait_until_threads_are_still() -> None:
    began = moved = time.monotonic()
    before = None
    while alive := [thread for thread in _unjoined if thread.is_alive()]:
        frames = (sys._current_frames().get(thread.ident or 0) for thread in alive)
        places, now = [frame and (frame, frame.f_lasti) for frame in frames], time.monotonic()
        if places != before:
            before, moved = places, now
        if now - moved > _STILL_SECONDS or now - began > _SETTLING_SECONDS:
            return
        time.sleep(0.02)
