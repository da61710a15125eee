"""What a meter costs an mx.async_eval loop, and what ProgressMeter.track costs against tqdm."""

import io
import time

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
from tqdm import tqdm

from mlx_report import AverageMeter, ProgressMeter


class Terminal(io.StringIO):
    def isatty(self):
        return True


def time_loop(wrap, count, update=None):
    """Return the nanoseconds that each item of a wrapped loop takes."""
    began = time.perf_counter()
    progress = wrap(range(count), file=Terminal())
    if update is None:
        for _ in progress:
            pass
    else:
        for _ in progress:
            update(progress)
    return (time.perf_counter() - began) / count * 1e9


def compare_with_tqdm():
    """Print the cost per item of `track` and of tqdm, with and without a value to show."""
    cases = {
        "an empty loop": (2_000_000, None, None),
        "one value per item": (
            50_000,
            lambda bar: bar.update(loss=0.5),
            lambda bar: bar.set_postfix(loss=0.5, refresh=False),
        ),
    }
    for name, (count, update, set_postfix) in cases.items():
        rounds = [
            [time_loop(ProgressMeter.track, count, update), time_loop(tqdm, count, set_postfix)]
            for _ in range(9)
        ]
        ours, theirs = np.median(rounds, axis=0)
        print(f"track, {name}: {ours:.0f} ns, tqdm {theirs:.0f} ns, ratio {ours / theirs:.2f}")


def compare_with_no_meter():
    """Print the speed of a loop that feeds a meter, as a percentage of its speed without one."""
    model = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 1))
    optimizer = optim.SGD(1e-3)
    batch = mx.random.normal((64, 128))
    meter = AverageMeter("loss")
    loss_and_grad = nn.value_and_grad(model, lambda: model(batch).square().mean())

    def seconds(feed):
        began = time.perf_counter()
        for _ in range(100):
            loss, gradients = loss_and_grad()
            optimizer.update(model, gradients)
            mx.async_eval(loss, model.state)
            feed(loss)
        mx.eval(model.state)
        return time.perf_counter() - began

    feeds = {"no meter": lambda loss: None, "AverageMeter": meter.update, "item()": mx.array.item}
    times = np.array([[seconds(feed) for feed in feeds.values()] for _ in range(40)])
    print(f"a step takes {np.median(times[:, 0]) * 10:.2f} ms")
    for name, with_meter in list(zip(feeds, times.T, strict=True))[1:]:
        low, middle, high = np.percentile(100 * times[:, 0] / with_meter, [25, 50, 75])
        print(f"{name}: {middle:.1f} (quartiles {low:.1f} to {high:.1f})")


def main():
    compare_with_no_meter()
    compare_with_tqdm()
