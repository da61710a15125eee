"""A Mac's state, from programs that need no root. A reading that is not there is left out.

Keeping a Mac from sleeping, which would pause a training or an evaluation.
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
    """The display may still sleep: lit, it would compete for the GPU."""
    helper: subprocess.Popen[bytes] | None = None
    if sys.platform == "darwin":
        with contextlib.suppress(OSError):  # With `-w` it also ends if this process is killed.
            helper = start_process(
                "caffeinate", "-i", "-w", str(os.getpid()), stdout=subprocess.DEVNULL
            )
    try:
        yield
    finally:
        if helper is not None:
            helper.kill()
            helper.wait()


def gpu() -> Readings:
    # The closing quote keeps out each key's `(driver)` twin, which reads 0.
    output = read_output("ioreg", "-r", "-d", "1", "-w", "0", "-c", "IOAccelerator")
    return {
        **_find("gpu_utilization", r'"Device Utilization %"\s*=\s*(\d+)', output),
        **_find("gpu_memory", r'"In use system memory"\s*=\s*(\d+)', output, per_unit=1e9),
    }


def memory_pressure() -> Readings:
    """1 is normal, 2 a warning and 4 critical."""
    output = read_output("sysctl", "kern.memorystatus_vm_pressure_level")
    return _find("memory_pressure", r"vm_pressure_level: (\d+)", output)


def thermal_pressure() -> Readings:
    """From 0 (nominal) to 4. It can read 0 on a throttled machine."""
    output = read_output("notifyutil", "-g", "com.apple.system.thermalpressurelevel")
    return _find("thermal_pressure", r"thermalpressurelevel\s+(\d+)", output)


def low_power_mode() -> Readings:
    # Some Macs say `lowpowermode` and others `powermode`, where 1 is low and 2 is high.
    modes = re.findall(r"^\s*(?:low)?powermode\s+(\d+)", read_output("pmset", "-g"), re.MULTILINE)
    return {"low_power_mode": int("1" in modes)} if modes else {}


def _find(name: str, pattern: str, output: str, per_unit: float = 1) -> Readings:
    match = re.search(pattern, output)
    return {name: int(match[1]) / per_unit} if match else {}
