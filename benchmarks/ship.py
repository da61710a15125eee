"""MLX's peak memory in `ship --fuse`, against `mlx_lm.fuse` and a validation, on a 4-bit model."""

import os
import sys

import mlx.core as mx

from benchmarks.measuring import run_in_process
from examples.tiny import make_data, make_model
from tests.support.processes import Job, stock_lora

FLAGS = "--model q --data data --batch-size 1"


def measure(words):
    """Run a command, and return MLX's peak memory in bytes."""
    from mlx_lm import fuse, lora

    from mlx_report.cli import main

    sys.argv = words.split()
    {"fuse": fuse.main, "lora": lora.main, "ship": lambda: main(sys.argv)}[sys.argv[0]]()
    return mx.get_peak_memory()


def main():
    os.environ["XDG_CACHE_HOME"] = os.devnull  # so that nothing is remembered
    Job("mlx_lm.convert", ["--hf-path", make_model("model", 512), "--mlx-path", "q", "-q"]).wait()
    make_data("data", valid=2, test=4)
    stock_lora(*FLAGS.split(), "--train", "--num-layers", "1", "--iters", "2")
    peers = [run_in_process(measure, words) for words in ("fuse --model q", f"lora {FLAGS} --test")]
    print(f"mlx_lm.fuse {peers[0] / 1e6:.1f} MB, a validation {peers[1] / 1e6:.1f} MB")
    for bits in (4, 6, 16):
        peak = run_in_process(measure, f"ship adapters -o out --bits {bits} --no-general")
        print(f"at {bits} bits, over the larger: {peak / max(peers):.2f}", flush=True)
