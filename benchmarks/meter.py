"""An mx.async_eval loop with a meter fed at every step: percent of the speed without one."""

import time

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

from mlx_report import AverageMeter


def main():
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
