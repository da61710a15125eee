"""Sample system metrics in a background thread. Memory is in GB of 10^9 bytes, as in mlx-lm."""

import contextlib
import sys
import threading
from collections.abc import Callable, Sequence

import psutil

from mlx_report.utils.system import mac
from mlx_report.utils.system.mac import Readings
from mlx_report.utils.system.subprocesses import TIMEOUT_SECONDS

Probe = Callable[[], Readings]

_READING_NAMES = """
    active_memory cache_memory working_set_limit free_memory swap_growth battery_percent on_battery
    gpu_utilization gpu_memory memory_pressure thermal_pressure low_power_mode
"""
SAMPLED_KEYS = frozenset(f"system/{name}" for name in _READING_NAMES.split())


def read_mlx_memory() -> Readings:
    """Read MLX's active and cached memory and Metal's limit, if MLX is loaded."""
    mx = sys.modules.get("mlx.core")
    if mx is None:
        return {}
    readings = {
        "active_memory": mx.get_active_memory() / 1e9,
        "cache_memory": mx.get_cache_memory() / 1e9,
    }
    limit = mx.device_info().get("max_recommended_working_set_size")
    if limit:
        readings["working_set_limit"] = limit / 1e9
    return readings


def read_free_memory() -> Readings:
    """Read the memory that is available on the machine."""
    return {"free_memory": psutil.virtual_memory().available / 1e9}


def read_battery() -> Readings:
    """Read the battery's charge and whether the machine is unplugged, where they are known."""
    state = psutil.sensors_battery()
    if state is None:
        return {}
    if state.power_plugged is None:
        return {"battery_percent": state.percent}
    return {"battery_percent": state.percent, "on_battery": int(not state.power_plugged)}


class SwapGrowthProbe:
    """Reads how much the swap has grown since the first call.

    Swap belongs to the whole machine, so only its growth says something about the run.
    """

    def __init__(self) -> None:
        self._initial_used: int | None = None

    def __call__(self) -> Readings:
        used = psutil.swap_memory().used
        if self._initial_used is None:
            self._initial_used = used
        return {"swap_growth": (used - self._initial_used) / 1e9}


def get_default_probes() -> list[Probe]:
    """Return all the probes that work on this operating system."""
    probes: list[Probe] = [read_mlx_memory, read_free_memory, SwapGrowthProbe(), read_battery]
    if sys.platform == "darwin":
        probes += [
            mac.read_gpu_usage,
            mac.read_memory_pressure,
            mac.read_thermal_pressure,
            mac.read_low_power_mode,
        ]
    return probes


class SystemSampler:
    """Passes the probes' readings to `record`, at once and then every `interval` seconds."""

    def __init__(
        self, record: Callable[[Readings], None], interval: float, probes: Sequence[Probe]
    ) -> None:
        self._record = record
        self._interval = interval
        self._probes = probes
        self._stuck_threads: dict[Probe, threading.Thread] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mlx-report sampler", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Stop sampling, and wait briefly for the thread to end."""
        self._stopped.set()
        self._thread.join(TIMEOUT_SECONDS + 1)

    def _run(self) -> None:
        with contextlib.suppress(RuntimeError):  # No thread can start while Python shuts down.
            while True:
                readings = self._sample()
                if readings:
                    self._record({f"system/{name}": value for name, value in readings.items()})
                if self._stopped.wait(self._interval):
                    return

    def _sample(self) -> Readings:
        """Run all the probes and merge their readings, skipping any that fail or hang.

        Each probe gets its own thread, since a system call that hangs cannot be cancelled.
        """
        readings: Readings = {}

        def read(probe: Probe) -> None:
            with contextlib.suppress(Exception):
                readings.update(probe())

        for probe in self._probes:
            if probe in self._stuck_threads and self._stuck_threads[probe].is_alive():
                continue
            thread = threading.Thread(target=read, args=(probe,), daemon=True)
            thread.start()
            thread.join(TIMEOUT_SECONDS)
            if thread.is_alive():
                self._stuck_threads[probe] = thread
        return dict(readings)
