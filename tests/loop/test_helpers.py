import math
import random
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch

from mlx_report import check_and_fix_inf_nan, get_rank, get_world_size, model_summary, set_seeds


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_quantized_layers_count_their_real_weights(bits, capsys):
    model = nn.Sequential(nn.QuantizedLinear(64, 32, bits=bits), nn.Linear(32, 2))
    sizes = model_summary(model, log_file="logs/model.txt", prefix="net: ")
    assert (sizes["total"], sizes["trainable"], sizes["frozen"]) == (2146, 66, 2080)
    assert sizes["frozen_bytes"] == 2048 * bits // 8 + 3 * 32 * 4
    assert capsys.readouterr().out.startswith("net: Parameters: 2.1 K total")
    assert "QuantizedLinear" in Path("logs/model.txt").read_text()
    assert "layers.1.weight" in Path("logs/trainable.txt").read_text()
    assert "layers.1" not in Path("logs/frozen.txt").read_text()


def test_a_shared_layer_counts_once():
    layer = nn.Linear(3, 3, bias=False)
    assert model_summary(nn.Sequential(layer, layer))["total"] == 9


def test_non_finite_entries_are_zeroed_and_named():
    values = mx.array([math.nan, -math.inf, 500, 1], mx.bfloat16)
    with pytest.warns(RuntimeWarning, match="depth has NaN"):
        assert check_and_fix_inf_nan(values, "depth").tolist() == [0, 0, 100, 1]
        fixed = check_and_fix_inf_nan(values, "depth", hard_max=None)
    assert (fixed.tolist(), fixed.dtype) == ([0, 0, 500, 1], mx.bfloat16)
    assert check_and_fix_inf_nan(None) is None


def test_fixing_works_under_compile_and_grad():
    gradient = mx.grad(lambda x: check_and_fix_inf_nan(x).sum())
    values = mx.array([math.nan, 2.0])
    assert mx.compile(gradient)(values).tolist() == [0, 1]
    with pytest.warns(RuntimeWarning):
        assert gradient(values).tolist() == [0, 1]


def test_each_seed_and_rank_has_streams_of_its_own():
    def draws(seed, rank):
        set_seeds(seed, rank)
        return random.random(), np.random.rand(), mx.random.uniform().item(), torch.rand(1).item()

    assert draws(1, 0) == draws(1, 0)
    everything = [draws(seed, rank) for seed in range(3) for rank in range(3)]
    assert [len(set(stream)) for stream in zip(*everything, strict=True)] == [9] * 4


def test_outside_a_job():
    assert (get_rank(), get_world_size()) == (0, 1)
