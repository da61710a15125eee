"""The callbacks that record and protect a training run.

Start with `reporter.py`. A `Reporter` writes each report to the run's journal, an append-only file
(`live_run.py`). From there, `delivery/` sends it to trackers such as W&B. `guards.py` has the
callbacks for early stopping, divergence and best weights, and `protection/` has `Protector`, which
adds checkpoints and signal handling. `wandb.py`, `swanlab.py` and `tensorboard.py` have the
chainable callbacks that take mlx-lm's arguments.
"""
