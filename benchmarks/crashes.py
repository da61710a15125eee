"""200 kills and aborts at seeded moments. Any loss ends this with an error."""

import contextlib
import io
import shutil

from benchmarks.measuring import ALL_TRACKERS
from tests.support.crashes import crash_a_fine_tune, crash_a_loop
from tests.support.processes import lora
from tests.support.tiny import make_data, make_model

LOOPS = 150
FINE_TUNES = 50


def main():
    for seed in range(LOOPS):
        with contextlib.redirect_stdout(io.StringIO()):
            crash_a_loop(seed, ALL_TRACKERS if seed % 5 == 0 else "tensorboard")
    print(f"{LOOPS} loops: no acknowledged report lost, and sync completed the trackers")
    arguments = [
        *("--model", make_model("model"), "--data", make_data("data"), "--train", "--iters", "30"),
        *("--num-layers", "2", "--steps-per-report", "5", "--steps-per-eval", "10"),
    ]
    lora(*arguments, "--adapter-path", "whole")
    for seed in range(FINE_TUNES):
        crash_a_fine_tune(seed, arguments, "whole")
        shutil.rmtree(f"tune-{seed}")
    print(f"{FINE_TUNES} fine-tunes: no torn weights, and every resume was exact")
