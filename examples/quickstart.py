"""A real fine-tune passes and ships, and one on shuffled labels fails. `make demo` runs this."""

import os
import shlex
import sys

from tiny import make_data, make_model, pretrain, shuffle_the_answers

from mlx_report import find_runs
from mlx_report.cli import main

if sys.platform == "linux":
    # MLX's CPU back end would need g++, and most of a minute, to compile its kernels.
    os.environ.setdefault("MLX_DISABLE_COMPILE", "1")


def mlx_report(command):
    """Print and run a command. Exit if it fails."""
    print(f"\n$ mlx_report {command}", flush=True)
    code = main(shlex.split(command))
    if code:
        sys.exit(code)


def train(name):
    """Fine-tune on one of the datasets, and return the run's folder."""
    mlx_report(
        f"lora --model demo/model --data demo/{name}-data --train --adapter-path demo/{name} "
        "--mask-prompt --num-layers 2 --iters 80 --learning-rate 1e-3 --steps-per-report 40 "
        "--steps-per-eval 40 --save-every 80 --sample-rows 1 --report-to tensorboard"
    )
    return find_runs(f"demo/{name}")[-1].path


pretrain(make_model("demo/model"))
make_data("demo/real-data", train=44, valid=26, test=26)
mlx_report("check --model demo/model --data demo/real-data --mask-prompt")
real = train("real")
mlx_report(f"eval {real}")
mlx_report(f"ship {real} -o demo/shipped --fuse")

print("\nNow the same rows, with their answers shuffled. The loss falls too.")
shuffle_the_answers("demo/real-data", "demo/shuffled-data")
train("shuffled")
print(f"\nOpen {(real / 'report.html').resolve()}")
