"""One seed for every random generator in the process."""

import hashlib
import operator
import random
import sys

import numpy as np


def set_seeds(seed: int, rank: int = 0) -> None:
    """Seed `random`, NumPy, MLX and, if it is loaded, torch.

    Each (seed, rank) pair gets streams of its own. Leave `rank` at 0 wherever ranks must agree:
    when they initialise a model, and under mlx-lm's trainer, which shards one shared shuffle.
    """
    import mlx.core as mx

    # Hashed, because with `seed + rank` one run's rank 1 would repeat the next run's rank 0.
    digest = hashlib.sha256(f"{operator.index(seed)}/{operator.index(rank)}".encode()).digest()
    random.seed(digest)
    np.random.seed(np.frombuffer(digest[:16], "<u4"))
    mx.random.seed(int.from_bytes(digest[16:24], "little"))
    if (torch := sys.modules.get("torch")) is not None:
        torch.manual_seed(int.from_bytes(digest[24:], "little"))
