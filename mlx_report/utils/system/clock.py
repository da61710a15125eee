"""A clock that measures training time, and excludes sleep and suspension."""

import contextlib
import threading
import time
from collections.abc import Callable

_TICK_SECONDS = 0.25
_MAX_IDLE_SECONDS = 1.5  # A longer gap between ticks, with no CPU work done, is a suspension.
_MIN_PAUSE_SECONDS = 1.0


class TrainingClock:
    """A clock that stands still while the machine sleeps or the process is suspended (Ctrl-Z).

    `time.monotonic` already excludes sleep and changes of the system time. A suspension can be
    detected only by a background thread that misses its ticks.

    Args:
        on_pause: Called with the seconds by which the wall clock has run ahead of this clock.

    Attributes:
        suspended: The total seconds for which the process was suspended.
    """

    def __init__(self, on_pause: Callable[[float], None]) -> None:
        self.suspended = 0.0
        self._on_pause = on_pause
        self._last_times = _read_clocks()
        self._lock = threading.RLock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._tick, name="mlx-report clock", daemon=True)
        with contextlib.suppress(RuntimeError):  # No thread can start while Python shuts down.
            self._thread.start()

    def now(self) -> float:
        """Return the seconds since an arbitrary moment, and report any pause to `on_pause`."""
        # In a forked child the thread is gone, and the lock may be held forever.
        if not self._thread.is_alive():
            return time.monotonic() - self.suspended
        with self._lock:
            last_wall, last_monotonic, last_cpu = self._last_times
            self._last_times = _read_clocks()
            wall, monotonic, cpu = self._last_times
            elapsed = monotonic - last_monotonic
            idle = elapsed - (cpu - last_cpu)
            if idle > _MAX_IDLE_SECONDS:
                suspension = idle - _TICK_SECONDS
                self.suspended += suspension
                elapsed -= suspension
            now = monotonic - self.suspended
        pause = wall - last_wall - elapsed
        if abs(pause) > _MIN_PAUSE_SECONDS:
            self._on_pause(pause)
        return now

    def stop(self) -> None:
        """Report any last pause, and end the background thread."""
        self.now()
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def _tick(self) -> None:
        while not self._stopped.wait(_TICK_SECONDS):
            self.now()


def _read_clocks() -> tuple[float, float, float]:
    """Return the wall time, the monotonic time and the CPU time of this process."""
    return time.time(), time.monotonic(), time.process_time()
