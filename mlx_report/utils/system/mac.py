"""Keep a Mac awake, and read its state through programs that need no root access.

A reading that is not available is omitted from the result.
"""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator

from mlx_report.utils.system.subprocesses import read_output, start_process

Readings = dict[str, float]


@contextlib.contextmanager
def keep_awake() -> Iterator[None]:
    """Keep a Mac from sleeping during the block, which would pause a training or an evaluation.

    The display may still sleep, because it competes for the GPU while it is on.
    """
    process: subprocess.Popen[bytes] | None = None
    if sys.platform == "darwin":
        with contextlib.suppress(OSError):  # With `-w` it also ends if this process is killed.
            process = start_process(
                "caffeinate", "-i", "-w", str(os.getpid()), stdout=subprocess.DEVNULL
            )
    try:
        yield
    finally:
        if process is not None:
            process.kill()
            process.wait()


def read_gpu_usage() -> Readings:
    """Read the GPU's utilization in percent, and its memory use in GB."""
    output = read_output("ioreg", "-r", "-d", "1", "-w", "0", "-c", "IOAccelerator")
    # The closing quotes exclude the `(driver)` variant of each key, which is always 0.
    utilization = _parse_reading("gpu_utilization", r'"Device Utilization %"\s*=\s*(\d+)', output)
    memory = _parse_reading("gpu_memory", r'"In use system memory"\s*=\s*(\d+)', output, unit=1e9)
    return utilization | memory


def read_memory_pressure() -> Readings:
    """Read the memory pressure level: 1 is normal, 2 a warning and 4 critical."""
    output = read_output("sysctl", "kern.memorystatus_vm_pressure_level")
    return _parse_reading("memory_pressure", r"vm_pressure_level: (\d+)", output)


def read_thermal_pressure() -> Readings:
    """Read the thermal pressure level, from 0 (nominal) to 4. A throttled Mac can report 0."""
    output = read_output("notifyutil", "-g", "com.apple.system.thermalpressurelevel")
    return _parse_reading("thermal_pressure", r"thermalpressurelevel\s+(\d+)", output)


def read_low_power_mode() -> Readings:
    """Read whether Low Power Mode is on (1) or off (0)."""
    # Some Macs report `lowpowermode` and others `powermode`, where 1 is low and 2 is high.
    modes = re.findall(r"^\s*(?:low)?powermode\s+(\d+)", read_output("pmset", "-g"), re.MULTILINE)
    if not modes:
        return {}
    return {"low_power_mode": int("1" in modes)}


def _parse_reading(name: str, pattern: str, output: str, unit: float = 1) -> Readings:
    """Return the integer that the pattern captures, divided by `unit`, under `name`."""
    match = re.search(pattern, output)
    if match is None:
        return {}
    return {name: int(match[1]) / unit}
