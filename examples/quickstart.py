"""From checking the data to shipping, on a tiny model. `make demo` runs this."""

import os
import shlex
import sys

from tiny import make_data, make_model, teach_to_shrug

from mlx_report import find_runs
from mlx_report.cli import main

if sys.platform == "linux":
    # MLX's CPU back end would need g++, and most of a minute, to compile its kernels.
    os.environ.setdefault("MLX_DISABLE_COMPILE", "1")


def mlx_report(command):
    print(f"\n$ mlx_report {command}", flush=True)
    if code := main(shlex.split(command)):
        sys.exit(code)


teach_to_shrug(make_model("demo/model"))
make_data("demo/data", train=44, valid=26, test=26)

data = "--model demo/model --data demo/data --mask-prompt"
mlx_report(f"check {data}")
mlx_report(
    f"lora {data} --train --adapter-path demo/adapters --num-layers 2 --iters 120 "
    "--learning-rate 1e-3 --steps-per-report 40 --steps-per-eval 40 --save-every 120 "
    "--sample-rows 1 --report-to tensorboard"
)
run = find_runs("demo/adapters")[-1]
mlx_report(f"eval {run.path}")
mlx_report(f"ship {run.path} -o demo/shipped --fuse")
print(f"\nOpen {(run.path / 'report.html').resolve()}")
