"""Learning how the program ends, before any SDK does."""

import atexit
import sys
from collections.abc import Callable
from types import TracebackType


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
