"""`sweep` against a full grid of five learning rates: its winner, its steps and its time.

The fine-tunes are real and tiny, so the time is mostly that of starting processes. The grid is a
shell loop over `mlx_report.lora`. Its winner ties if `compare` finds no significant difference.
"""

import contextlib
import io
import itertools
import os
import sys
import time

from benchmarks.shuffled_labels import TASKS, write_task
from examples.tiny import make_model, pretrain
from mlx_report import compare, sweep
from mlx_report.utils.training_config import to_cli_args
from tests.support.processes import run

RATES = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]
SETTINGS = {"model": "model", "mask_prompt": True, "num_layers": 2, "shots": 0}
SETTINGS |= {"iters": int(os.environ.get("SWEEP_ITERS", "160")), "steps_per_eval": 40}


def run_trial(task, seed):
    """Return whether the sweep's winner holds up, its share of the steps, and of the time."""
    name = f"{task}-{seed}"
    write_task(name, task, seed, is_shuffled=False, sizes={"train": 200, "valid": 40})
    settings = SETTINGS | {"data": name, "seed": seed}
    started = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        result = sweep(**settings, learning_rate=RATES, adapter_path=f"{name}/sweep")
    sweep_seconds = time.perf_counter() - started

    started = time.perf_counter()
    for rate in RATES:
        flags = to_cli_args(
            settings | {"learning_rate": rate, "adapter_path": f"{name}/grid/{rate}"}
        )
        run(sys.executable, "-m", "mlx_report", "lora", "--train", *flags, check=False)
    grid_seconds = time.perf_counter() - started

    rate = result.winner.config["learning_rate"]
    grid_winner = compare(f"{name}/grid").winner
    is_same = rate == grid_winner.config["learning_rate"]
    holds_up = is_same or compare(f"{name}/grid/{rate}", grid_winner).outcome == "tie"
    steps = result.steps_trained / (len(RATES) * SETTINGS["iters"])
    print(f"{name}: {rate:g}, and the grid {grid_winner.config['learning_rate']:g}", flush=True)
    return is_same, holds_up, steps, sweep_seconds / grid_seconds


def main():
    pretrain(make_model("model"))
    tasks = zip(itertools.cycle(TASKS), range(int(os.environ.get("SWEEP_TASKS", "10"))))
    same, held_up, steps, times = zip(*itertools.starmap(run_trial, tasks), strict=True)
    print(
        f"the grid's winner in {sum(same)} of {len(same)}, and that or a tie in {sum(held_up)}; at "
        f"most {max(steps):.0%} of its steps; {min(times):.2f} to {max(times):.2f} of its time"
    )
