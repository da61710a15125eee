"""`check --fit` against the runs that it predicts, on a CPU and not on Metal.

It downloads SmolLM2-135M.
"""

import contextlib
import io
import json
import random
import time

from benchmarks.measuring import run_in_process
from benchmarks.smol import download_smollm
from examples.tiny import make_model
from tests.support.tiny import chat, write_rows

SMALL = "--num-layers 2 --iters 60 --steps-per-eval 30"
CASES = {
    "LoRA, short rows": f"{SMALL} --model model --data short",
    "LoRA, long rows": f"{SMALL} --model model --data long",
    "DoRA, long rows, accumulating": f"{SMALL} --model model --data long --fine-tune-type dora "
    "--grad-accumulation-steps 4 --batch-size 1",
    "full, short rows": f"{SMALL} --model model --data short --fine-tune-type full",
    "full, long rows, checkpointing": f"{SMALL} --model model --data long --fine-tune-type full "
    "--grad-checkpoint",
    "LoRA on 4 bits, short rows": f"{SMALL} --model quantized --data short",
    "DoRA on 4 bits, short rows": f"{SMALL} --model quantized --data short --fine-tune-type dora",
    "SmolLM2, LoRA": "--model smol --data short --iters 30 --mask-prompt",
}


def predict_fit(flags):
    """Return the report of `check --fit`, and the seconds that it took."""
    from mlx_report.cli import main

    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["check", *flags.split(), "--fit", "--json"])
    return json.loads(printed.getvalue())["fit"], time.perf_counter() - began


def train(flags):
    """Train, and return the real peak memory and seconds."""
    from mlx_report import find_runs
    from mlx_report.cli import main

    main(["lora", *flags.split(), "--train"])
    summary = find_runs()[-1].summary
    return summary.peak_memory, summary.seconds


def main():
    from mlx_lm import convert

    convert(str(make_model("model", width=128)), "quantized", quantize=True)
    download_smollm("smol")
    draw = random.Random(0)
    words = "one two three four five six seven".split()
    for folder, max_words in {"short": 20, "long": 150}.items():
        texts = (
            " ".join(draw.choices(words, k=draw.randint(max_words // 4, max_words)))
            for _ in range(256)
        )
        rows = [chat(text, text[:12]) for text in texts]
        write_rows(folder, train=rows[:240], valid=rows[240:])
    for case, flags in CASES.items():
        fit, took = run_in_process(predict_fit, flags)
        peak, seconds = run_in_process(train, flags)
        print(
            f"{case}: peak {fit['peak_memory'] / peak:.2f} of {peak:.3f} GB, time "
            f"{fit['seconds'] / seconds:.2f} of {seconds:.0f} s; the check took {took:.0f} s",
            flush=True,
        )
