"""Time spent training, as opposed to time that has passed."""

import contextlib
import threading
import time
from collections.abc import Callable

_TICK_SECONDS = 0.25
_LONGEST_DELAY = 1.5  # A tick that is later than this, with no work done, was suspended.
_LEAST_PAUSE = 1.0


class TrainingClock:
    """Stands still while the machine sleeps or the process is suspended, as by Ctrl-Z.

    `time.monotonic` leaves out sleep, and changes of the clock. Only a thread that fails to tick
    can tell of a suspension.

    Args:
        on_pause: Gets the seconds by which the wall clock has run ahead of this one.
    """

    def __init__(self, on_pause: Callable[[float], None]) -> None:
        self.suspended = 0.0
        self._on_pause = on_pause
        self._last = _readings()
        self._lock, self._stopped = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._tick, name="mlx-report clock", daemon=True)
        with contextlib.suppress(RuntimeError):  # No thread can start while Python shuts down.
            self._thread.start()

    def now(self) -> float:
        """Seconds since an arbitrary moment."""
        # In a forked child the thread is gone, and the lock may be held for good.
        if not self._thread.is_alive():
            return time.monotonic() - self.suspended
        with self._lock:
            before, self._last = self._last, _readings()
            wall, steady, worked = (
                now - then for now, then in zip(self._last, before, strict=True)
            )
            if (idle := steady - worked) > _LONGEST_DELAY:
                self.suspended += idle - _TICK_SECONDS
                steady -= idle - _TICK_SECONDS
            now = self._last[1] - self.suspended
        if abs(wall - steady) > _LEAST_PAUSE:
            self._on_pause(wall - steady)
        return now

    def stop(self) -> None:
        self.now()
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def _tick(self) -> None:
        while not self._stopped.wait(_TICK_SECONDS):
            self.now()


def _readings() -> tuple[float, float, float]:
    return time.time(), time.monotonic(), time.process_time()
