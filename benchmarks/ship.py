"""MLX's peak memory in `ship --fuse`, against `mlx_lm.fuse` and a validation, on a 4-bit model.

`ship` sizes its batches by the memory that is free. So it is measured both with none to spare,
which gives the least that it needs, and with this machine's.
"""

import os
import sys

import mlx.core as mx

from benchmarks.measuring import run_in_process
from examples.tiny import make_data, make_model
from tests.support.processes import Job, stock_lora

FLAGS = "--model q --data data --batch-size 1"


def measure(words, spare="all"):
    """Run a command, and return MLX's peak memory in bytes."""
    from mlx_lm import fuse, lora

    from mlx_report.cli import main
    from mlx_report.evaluation import models

    if spare == "none":
        models.get_batch_memory = lambda: 1.0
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
        words = f"ship adapters -o out --bits {bits} --no-general"
        for spare in ("none", "all"):
            ratio = run_in_process(measure, words, spare) / max(peers)
            print(f"at {bits} bits, {spare} to spare, over the larger: {ratio:.2f}", flush=True)
