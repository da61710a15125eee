"""mlx-lm's train() on the tiny model, reporting every step: percent of the unreported speed.

This machine's speed drifts by more than the effect. So one process alternates between stretches
with and without reports. Each stretch ends with a flush, which charges it for its background work.
"""

import statistics
import time
from types import SimpleNamespace

from tests.support.tiny import make_data, make_model

from .measuring import ALL, in_rounds, spread

STRETCH, PAIRS = 100, 10


class Alternating:
    def __init__(self, callback):
        self.callback, self.ends = callback, [time.perf_counter()]

    def on_train_loss_report(self, info):
        reporting = len(self.ends) % 2 == 0
        if reporting:
            self.callback.on_train_loss_report(info)
        if info["iteration"] % STRETCH == 0:
            if reporting and hasattr(self.callback, "flush"):
                self.callback.flush()
            self.ends.append(time.perf_counter())


def measure(name):
    import mlx.optimizers as optim
    from mlx_lm import load
    from mlx_lm.tuner import callbacks, datasets, trainer, utils

    from mlx_report import Reporter

    model, tokenizer = load("model")
    model.freeze()
    utils.linear_to_lora_layers(model, 2, {"rank": 8, "scale": 20.0, "dropout": 0.0})
    data = datasets.load_dataset(SimpleNamespace(data="data", train=True, test=False), tokenizer)[0]
    callback = Alternating(
        {
            "ours": lambda: Reporter(ALL).start(),
            "mlx_lm_chain": lambda: callbacks.get_reporting_callbacks(
                "wandb,swanlab", "p", "a", {}
            ),
            "nothing": callbacks.TrainingCallback,
        }[name]()
    )
    steps = STRETCH * (2 * PAIRS + 3)
    args = trainer.TrainingArgs(iters=steps, steps_per_report=1, steps_per_save=10**9)
    trainer.train(
        model, optim.Adam(1e-4), datasets.CacheDataset(data), None, args, training_callback=callback
    )
    spans = [b - a for a, b in zip(callback.ends, callback.ends[1:], strict=False)][2:]
    # Each reported stretch is set against the two beside it.
    speeds = [(spans[i - 1] + spans[i + 1]) / 2 / spans[i] for i in range(1, len(spans) - 1, 2)]
    return 100 * statistics.median(speeds), 1000 * statistics.median(spans[::2]) / STRETCH


def main():
    make_model("model")
    make_data("data")
    for name, rows in in_rounds(measure, ["ours", "mlx_lm_chain", "nothing"], 3).items():
        speeds, steps = zip(*rows, strict=True)
        print(f"{name}: {spread(speeds)} percent; an unreported step takes {spread(steps)} ms")
