"""Seconds from the launch to the first training batch, with W&B and SwanLab, against mlx-lm."""

import time

from benchmarks.measuring import format_spread, ratios
from tests.support.processes import python
from tests.support.tiny import make_data, make_model

ARGUMENTS = "--model model --data data --train --num-layers 2 --iters 2 --report-to wandb,swanlab"
LAUNCH = """
    import time
    from mlx_lm import lora
    from mlx_lm.models.llama import Model
    stock = Model.__call__
    def call(self, *given, **named):
        if self.training:
            print("FIRST", time.time())
        return stock(self, *given, **named)
    Model.__call__ = call
    if sys.argv.pop(1) == "stock":
        lora.main()
    else:
        from mlx_report.cli import lora
        lora()
"""


def main():
    make_model("model")
    make_data("data")
    seconds = {"stock": [], "ours": []}
    for _ in range(5):
        for name, times in seconds.items():
            began = time.time()
            output = python(LAUNCH, name, *ARGUMENTS.split(), "--adapter-path", name).stdout
            times.append(float(output.partition("FIRST ")[2].split()[0]) - began)
    print(f"mlx-lm {format_spread(seconds['stock'], 2)}, ours {format_spread(seconds['ours'], 2)}")
    print(f"ours over mlx-lm: {format_spread(ratios(seconds['ours'], seconds['stock']), 2)}")
