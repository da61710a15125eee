"""A real LoRA fine-tune through the launcher, on a tiny model. `make demo` runs this."""

import os
import subprocess
import sys

from tiny import make_data, make_model

from mlx_report import find_runs

if sys.platform == "linux":
    # MLX's CPU back end would need g++, and most of a minute, to compile its kernels.
    os.environ.setdefault("MLX_DISABLE_COMPILE", "1")

make_model("demo/model")
make_data("demo/data")

arguments = [
    *("--model", "demo/model", "--train", "--data", "demo/data"),
    *("--adapter-path", "demo/adapters", "--report-to", "tensorboard"),
    *("--num-layers", "2", "--iters", "200", "--learning-rate", "1e-3"),
    *("--steps-per-report", "20", "--steps-per-eval", "40"),
    *("--sample-prompt", "old cow?", "--sample-max-tokens", "20"),
]
subprocess.run([sys.executable, "-m", "mlx_report", "lora", *arguments], check=True)

run = find_runs("demo/adapters")[-1]
print(f"\nOpen {(run.path / 'report.html').resolve()}")
