"""The launcher on SmolLM2-135M, with default flags, against plain mlx_lm.lora.

It downloads the model. What is timed is the whole period from one training batch to the next, so
all of the launcher's work between steps counts.
"""

import json
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.measuring import format_spread, ratios, run_in_rounds
from benchmarks.smol import download_smollm

ARGUMENTS = ["--model", "model", "--train", "--data", "data", "--iters", "21", "--batch-size", "1"]


def measure(name):
    """Train, and return the mean seconds from one batch to the next."""
    from mlx_lm import lora
    from mlx_lm.tuner import trainer

    from mlx_report.cli import main

    stock = trainer.iterate_batches
    drawn = []

    def timed(*args, **kwargs):
        for batch in stock(*args, **kwargs):
            drawn.append(time.perf_counter())
            yield batch

    trainer.iterate_batches = timed
    trainer.train.__defaults__ = tuple(
        timed if d is stock else d for d in trainer.train.__defaults__
    )
    sys.argv = [name, *ARGUMENTS]
    if name == "stock":
        lora.main()
    else:
        main(["lora", *ARGUMENTS])
    periods = [b - a for a, b in pairwise(drawn[2:])]  # The first two compile.
    return statistics.mean(periods)


def main():
    download_smollm("model")
    Path("data").mkdir()
    rows = (json.dumps({"text": f"{n} and {n} make {2 * n}."}) for n in range(50))
    Path("data/train.jsonl").write_text("\n".join(rows))
    results = run_in_rounds(measure, ["stock", "ours"], 3)
    stock = format_spread(results["stock"], 3)
    ours = format_spread(results["ours"], 3)
    print(f"seconds a step: mlx-lm {stock}, ours {ours}")
    print(f"ours over mlx-lm: {format_spread(ratios(results['ours'], results['stock']), 3)}")
