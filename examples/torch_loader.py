"""A PyTorch `DataLoader` feeds an MLX model. Needs `pip install torch`."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import torch
from torch.utils.data import DataLoader

from mlx_report import AverageMeter, Reporter, copy_data_to_device, set_seeds

set_seeds(0)
dataset = [{"x": x, "y": x.sum(dim=0, keepdim=True)} for x in torch.randn(256, 4)]
loader = DataLoader(dataset, batch_size=24, shuffle=True)

model = nn.Linear(4, 1)
optimizer = optim.SGD(0.05)
loss_and_grad = nn.value_and_grad(model, lambda x, y: nn.losses.mse_loss(model(x), y))

with Reporter(log_dir="demo/torch_loader") as reporter:
    for epoch in range(1, 6):
        meter = AverageMeter("loss", ":.4f")
        for batch in loader:
            batch = copy_data_to_device(batch, mx.default_device())
            loss, gradients = loss_and_grad(batch["x"], batch["y"])
            optimizer.update(model, gradients)
            mx.async_eval(loss, model.state)
            meter.update(loss, n=len(batch["x"]))  # The last batch is smaller, and counts less.
        reporter.log({"loss": meter.average}, step=epoch * len(loader))
        print(f"epoch {epoch} {meter}")
