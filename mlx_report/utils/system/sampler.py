"""A slow thread that records the machine's state. Memory is in GB of 10^9 bytes, as in mlx-lm."""

import contextlib
import sys
import threading
from collections.abc import Callable, Sequence

import psutil

from mlx_report.utils.system import mac
from mlx_report.utils.system.mac import Readings
from mlx_report.utils.system.subprocesses import TIME_LIMIT

Probe = Callable[[], Readings]

_READINGS = """
    active_memory cache_memory working_set_limit free_memory swap_growth battery_percent on_battery
    gpu_utilization gpu_memory memory_pressure thermal_pressure low_power_mode
"""
SAMPLED_KEYS = frozenset(f"system/{name}" for name in _READINGS.split())


def mlx_memory() -> Readings:
    mx = sys.modules.get("mlx.core")
    if mx is None:
        return {}
    readings = {
        "active_memory": mx.get_active_memory() / 1e9,
        "cache_memory": mx.get_cache_memory() / 1e9,
    }
    if limit := mx.device_info().get("max_recommended_working_set_size"):
        readings["working_set_limit"] = limit / 1e9
    return readings


def free_memory() -> Readings:
    return {"free_memory": psutil.virtual_memory().available / 1e9}


def battery() -> Readings:
    state = psutil.sensors_battery()
    if state is None:
        return {}
    if state.power_plugged is None:
        return {"battery_percent": state.percent}
    return {"battery_percent": state.percent, "on_battery": int(not state.power_plugged)}


class SwapGrowth:
    """Swap belongs to the whole machine, so only its growth says something about the run."""

    def __init__(self) -> None:
        self._first: int | None = None

    def __call__(self) -> Readings:
        used = psutil.swap_memory().used
        if self._first is None:
            self._first = used
        return {"swap_growth": (used - self._first) / 1e9}


def get_default_probes() -> list[Probe]:
    probes: list[Probe] = [mlx_memory, free_memory, SwapGrowth(), battery]
    if sys.platform == "darwin":
        probes += [mac.gpu, mac.memory_pressure, mac.thermal_pressure, mac.low_power_mode]
    return probes


class SystemSampler:
    """Calls `record` with the readings, at once and then every `interval` seconds."""

    def __init__(
        self, record: Callable[[Readings], None], interval: float, probes: Sequence[Probe]
    ) -> None:
        self._record, self._interval, self._probes = record, interval, probes
        self._stuck: dict[Probe, threading.Thread] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mlx-report sampler", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(TIME_LIMIT + 1)

    def _run(self) -> None:
        with contextlib.suppress(RuntimeError):  # No thread can start while Python shuts down.
            while True:
                if readings := self._sample():
                    self._record({f"system/{name}": value for name, value in readings.items()})
                if self._stopped.wait(self._interval):
                    return

    def _sample(self) -> Readings:
        """Give each probe a thread, since a system call that hangs cannot be cancelled."""
        readings: Readings = {}

        def read(probe: Probe) -> None:
            with contextlib.suppress(Exception):
                readings.update(probe())

        for probe in self._probes:
            if probe in self._stuck and self._stuck[probe].is_alive():
                continue
            thread = threading.Thread(target=read, args=(probe,), daemon=True)
            thread.start()
            thread.join(TIME_LIMIT)
            if thread.is_alive():
                self._stuck[probe] = thread
        return dict(readings)
