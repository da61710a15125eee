import random

import mlx.core as mx
import numpy as np
import torch

from mlx_report import set_seeds


def test_each_seed_and_rank_has_its_own_random_streams():
    def draw_samples(seed, rank):
        set_seeds(seed, rank)
        return random.random(), np.random.rand(), mx.random.uniform().item(), torch.rand(1).item()

    assert draw_samples(1, 0) == draw_samples(1, 0)
    samples = [draw_samples(seed, rank) for seed in range(3) for rank in range(3)]
    assert [len(set(stream)) for stream in zip(*samples, strict=True)] == [9] * 4
