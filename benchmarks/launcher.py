"""The launcher on SmolLM2-135M, with default flags, against stock mlx_lm.lora.

It downloads the model. What is timed is the whole period from one training batch to the next, so
all of the launcher's work between steps counts.
"""

import json
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

from .measuring import in_rounds, ratios, spread
from .smol import float32_smol

ARGUMENTS = ["--model", "model", "--train", "--data", "data", "--iters", "21", "--batch-size", "1"]


def measure(name):
    from mlx_lm import lora
    from mlx_lm.tuner import trainer

    from mlx_report.cli import main

    stock, drawn = trainer.iterate_batches, []

    def timed(*args, **kwargs):
        for batch in stock(*args, **kwargs):
            drawn.append(time.perf_counter())
            yield batch

    trainer.iterate_batches = timed
    trainer.train.__defaults__ = tuple(
        timed if d is stock else d for d in trainer.train.__defaults__
    )
    sys.argv = [name, *ARGUMENTS]
    lora.main() if name == "stock" else main(["lora", *ARGUMENTS])
    periods = [b - a for a, b in pairwise(drawn[2:])]  # The first two compile.
    return statistics.mean(periods)


def main():
    float32_smol("model")
    Path("data").mkdir()
    rows = (json.dumps({"text": f"{n} and {n} make {2 * n}."}) for n in range(50))
    Path("data/train.jsonl").write_text("\n".join(rows))
    results = in_rounds(measure, ["stock", "ours"], 3)
    print(f"seconds a step: stock {spread(results['stock'], 3)}, ours {spread(results['ours'], 3)}")
    print(f"ours over stock: {spread(ratios(results['ours'], results['stock']), 3)}")
