"""MLX's peak memory in a fine-tune, against plain mlx_lm.lora, on a small bfloat16 model.

Short batches make the weights and gradients count for the most, which is the hard case.
"""

import sys

import mlx.core as mx

from benchmarks.measuring import run_in_process
from examples.tiny import make_data, make_model

ARGUMENTS = "--model model --train --data data --num-layers 2 --iters 4 --val-batches 1"
CASES = {
    "LoRA": "",
    "DoRA": "--fine-tune-type dora",
    "full": "--fine-tune-type full",
    "full, with SGD": "--fine-tune-type full --optimizer sgd",
    "full, accumulating": "--fine-tune-type full --grad-accumulation-steps 2",
}


def measure(name, flags):
    """Train, and return MLX's peak memory in bytes."""
    from mlx_lm import lora

    from mlx_report import find_runs
    from mlx_report.cli import main

    words = f"{ARGUMENTS} --batch-size 1 --save-every 2 --adapter-path {name} {flags}".split()
    sys.argv = [name, *words]
    if name == "stock":
        lora.main()
    else:
        main(["lora", *words])
    earlier = [] if name == "stock" else [find_runs(name)[-1].summary.peak_memory * 1e9]
    return max([mx.get_peak_memory(), *earlier])  # The launcher counts anew at its first step.


def main():
    weights = make_model("model", width=512) / "model.safetensors"
    halved = {name: array.astype(mx.bfloat16) for name, array in mx.load(str(weights)).items()}
    mx.eval(halved)
    mx.save_safetensors(str(weights), halved)
    make_data("data")
    for case, flags in CASES.items():
        stock, ours = (run_in_process(measure, name, flags) for name in ("stock", "ours"))
        print(
            f"{case}: mlx-lm {stock / 1e6:.1f} MB; ours over mlx-lm {ours / stock:.3f}", flush=True
        )
