"""mlx-lm's train() on the tiny model, reporting every step: percent of the unreported speed.

This machine's speed drifts by more than the effect. So one process alternates between stretches
with and without reports. The start of each is not timed, since background work lags by a second.
"""

import statistics
import time
from types import SimpleNamespace

from benchmarks.measuring import ALL_TRACKERS, format_spread, run_in_rounds
from tests.support.tiny import make_data, make_model

STRETCH = 120
SETTLING_SECONDS = 1.2
PAIRS = 10


class Alternating:
    """Passes reports on in every other stretch of steps, and records each step's time."""

    def __init__(self, callback):
        self.callback = callback
        self.stretches = [[]]

    def on_train_loss_report(self, info):
        if len(self.stretches) % 2 == 0:
            self.callback.on_train_loss_report(info)
        self.stretches[-1].append(time.perf_counter())
        if info["iteration"] % STRETCH == 0:
            self.stretches.append([])


def seconds_per_step(times):
    """Return the mean step time of a stretch, without its first steps."""
    settled = [t for t in times if t >= min(times[0] + SETTLING_SECONDS, times[STRETCH // 2])]
    return (settled[-1] - settled[0]) / (len(settled) - 1)


def measure(name):
    """Train. Return each reported stretch's relative speed, and an unreported step's ms."""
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
            "companion": lambda: Reporter(ALL_TRACKERS, companion=True).start(),
            "threads": lambda: Reporter(ALL_TRACKERS).start(),
            "mlx_lm_chain": lambda: callbacks.get_reporting_callbacks(
                "wandb,swanlab", "p", "a", {}
            ),
            "nothing": callbacks.TrainingCallback,
        }[name]()
    )
    getattr(callback.callback, "flush", list)()  # The SDKs have loaded.
    steps = STRETCH * (2 * PAIRS + 1)
    args = trainer.TrainingArgs(iters=steps, steps_per_report=1, steps_per_save=10**9)
    trainer.train(
        model, optim.Adam(1e-4), datasets.CacheDataset(data), None, args, training_callback=callback
    )
    spans = [seconds_per_step(times) for times in callback.stretches[:-1]]
    # Each reported stretch is set against the two beside it.
    speeds = [50 * (spans[i - 1] + spans[i + 1]) / spans[i] for i in range(1, len(spans), 2)]
    return speeds, 1000 * statistics.median(spans[::2])


def main():
    make_model("model")
    make_data("data")
    for name, rows in run_in_rounds(
        measure, ["companion", "threads", "mlx_lm_chain", "nothing"], 1
    ).items():
        low, middle, high = statistics.quantiles(speed for speeds, _ in rows for speed in speeds)
        step = format_spread([milliseconds for _, milliseconds in rows])
        print(
            f"{name}: {middle:.1f} (quartiles {low:.1f} to {high:.1f}); unreported step {step} ms"
        )
