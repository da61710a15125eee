"""Chained callbacks, guards and a tracker of your own, around a model that overfits."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from mlx_report import (
    BestCheckpoint,
    EarlyStopping,
    Reporter,
    TensorBoardCallback,
    Tracker,
    TrainingCallback,
    set_seeds,
)


class PrintValidation(TrainingCallback):
    """A callback runs on the training thread, and gets the dict as it was reported."""

    def on_val_loss_report(self, val_info):
        print(f"step {val_info['iteration']}: validation loss {val_info['val_loss'].item():.3f}")


class CountingTracker(Tracker):
    """A tracker runs on a thread of its own, gets plain numbers, and cannot slow training."""

    records = 0

    def write(self, record):
        self.records += 1

    def finish(self, status):
        print(f"The tracker saw the run end as {status}, after {self.records} records")


def noisy_line(count):
    """Make random inputs, and targets that are their first feature plus noise."""
    x = mx.random.normal((count, 8))
    return x, x[:, :1] + 0.5 * mx.random.normal((count, 1))


set_seeds(0)
train = noisy_line(24)
valid = noisy_line(200)
model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = optim.Adam(3e-3)


def loss_on(x, y):
    """Compute the model's mean squared error."""
    return nn.losses.mse_loss(model(x), y)


chain = EarlyStopping(patience=3, wrapped_callback=PrintValidation())
chain = BestCheckpoint(model, wrapped_callback=chain)
chain = TensorBoardCallback("demo", "demo/chained", {}, wrapped_callback=chain)

# EarlyStopping raises to leave the loop. The block records the run as stopped, and exits normally.
with Reporter(CountingTracker(), log_dir="demo/chained", wrapped_callback=chain) as reporter:
    for step in range(1, 2001):
        loss, gradients = nn.value_and_grad(model, loss_on)(*train)
        optimizer.update(model, gradients)
        mx.eval(model.state, optimizer.state)
        reporter.on_train_loss_report({"iteration": step, "train_loss": loss})
        if step % 10 == 0:
            reporter.on_val_loss_report({"iteration": step, "val_loss": loss_on(*valid)})

print(f"The best weights are in {reporter.path / 'best'}")
