"""A hand-written loop with a progress bar, a running mean and images: a network learns to paint."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from mlx_report import ProgressMeter, Reporter, model_summary, set_seeds

config = {"steps": 300, "batch_size": 256, "learning_rate": 1e-2}
set_seeds(0)
model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 3), nn.Sigmoid())
optimizer = optim.Adam(config["learning_rate"])
model_summary(model)


def colours(points):
    """Return the target RGB colour of each point."""
    x = points[:, 0]
    y = points[:, 1]
    return (mx.stack([mx.sin(3 * x), mx.cos(3 * y), x * y], axis=1) + 1) / 2


loss_and_grad = nn.value_and_grad(model, lambda p: nn.losses.mse_loss(model(p), colours(p)))
canvas = mx.stack(mx.meshgrid(mx.linspace(-1, 1, 32), mx.linspace(-1, 1, 32)), axis=-1)

with Reporter("tensorboard", log_dir="demo/own_loop", config=config) as reporter:
    steps = range(1, config["steps"] + 1)
    progress = ProgressMeter.track(steps, reporter=reporter, reset_after_display=["loss"])
    for step in progress:
        points = mx.random.uniform(-1, 1, (config["batch_size"], 2))
        loss, gradients = loss_and_grad(points)
        optimizer.update(model, gradients)
        mx.async_eval(loss, model.state, optimizer.state)
        progress.update(loss=loss)  # Does not wait for the device.
        if step % 50 == 0:
            progress.display(step)  # Logs the mean of the last 50 losses.
            reporter.log_visuals("painting", model(canvas), step)
