"""Starting a process, in ms."""

import sys
import time

from benchmarks.measuring import format_spread, ratios
from tests.support.processes import run

PEER = "import mlx_lm.tuner.callbacks"
COMMANDS = {
    PEER: ["-c", f"import sys; sys.modules['torch'] = None; {PEER}"],
    "import mlx_report": ["-c", "import mlx_report"],
    "mlx_report --help": ["-m", "mlx_report", "--help"],
    "from mlx_report import Reporter": ["-c", "from mlx_report import Reporter"],
}


def main():
    times = {name: [] for name in COMMANDS}
    for _ in range(7):
        for name, arguments in COMMANDS.items():
            began = time.perf_counter()
            run(sys.executable, *arguments)
            times[name].append(1000 * (time.perf_counter() - began))
    for name, milliseconds in times.items():
        speedup = format_spread(ratios(times[PEER], milliseconds))
        print(f"{name}: {format_spread(milliseconds, 0)}; the peer over it: {speedup}")
