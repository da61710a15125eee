"""A BatchNorm classifier, ranked by accuracy. If it is killed, the next run resumes exactly."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

from mlx_report import PerExample, Protector, Reporter, Run, load_weights, set_seeds


def make_spirals(count):
    """Make three interleaved arms, far from the origin, so that BatchNorm has work to do."""
    labels = np.random.randint(0, 3, count)
    radius = np.random.uniform(0.1, 1, count)
    angle = 2 * np.pi * labels / 3 + 4 * radius + np.random.normal(0, 0.25, count)
    points = 5 + np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return mx.array(points, mx.float32), mx.array(labels)


def make_network():
    """Make a small network with BatchNorm and dropout."""
    block = [nn.Linear(2, 48), nn.BatchNorm(48), nn.Tanh(), nn.Dropout(0.05)]
    return nn.Sequential(*block, nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 3))


def loss_fn(model, points, labels):
    """Compute the mean cross-entropy."""
    return nn.losses.cross_entropy(model(points), labels, reduction="mean")


def compute_accuracy(model):
    """Return whether each example is correct, which gives the run a verdict."""
    is_right = model.eval()(val_points).argmax(axis=1) == val_labels
    model.train()
    return PerExample(is_right, targets=val_labels)


set_seeds(0)
points, labels = make_spirals(2000)
val_points, val_labels = make_spirals(500)
model = make_network()
optimizer = optim.Adam(optim.cosine_decay(1e-2, 600))
reporter = Reporter("tensorboard", log_dir="demo/classifier", monitor="val_acc")

with Protector(model, optimizer, reporter, resume=True, save_every=100) as protector:
    for step in protector.steps(600):
        rows = mx.array(np.random.randint(0, len(labels), 64))
        loss, gradients = nn.value_and_grad(model, loss_fn)(model, points[rows], labels[rows])
        optimizer.update(model, gradients)
        mx.eval(model.state, optimizer.state)
        reporter.log({"train_loss": loss}, step)
        if step == 1 or step % 50 == 0:
            reporter.log({"val_acc": compute_accuracy(model)}, step)

run = Run(reporter.path)
best = run.best
reloaded = make_network()
load_weights(reloaded, best.path)
accuracy = compute_accuracy(reloaded)
print(f"Best accuracy {best.value:.3f}, at step {best.step}; reloaded {accuracy:.3f}")
print(f"Compared with the first validation and the majority class: {run.verdict.outcome}")
