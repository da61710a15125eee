from pathlib import Path

import mlx.nn as nn
import pytest

from mlx_report import model_summary


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_quantized_layers_count_their_real_weights(bits, capsys):
    model = nn.Sequential(nn.QuantizedLinear(64, 32, bits=bits), nn.Linear(32, 2))
    sizes = model_summary(model, log_file="logs/model.txt", prefix="net: ")
    assert sizes["total"] == 2146
    assert sizes["trainable"] == 66
    assert sizes["frozen"] == 2080
    assert sizes["frozen_bytes"] == 2048 * bits // 8 + 3 * 32 * 4
    assert capsys.readouterr().out.startswith("net: Parameters: 2.1 K total")
    assert "QuantizedLinear" in Path("logs/model.txt").read_text()
    assert "layers.1.weight" in Path("logs/trainable.txt").read_text()
    assert "layers.1" not in Path("logs/frozen.txt").read_text()


def test_a_shared_layer_counts_once():
    layer = nn.Linear(3, 3, bias=False)
    assert model_summary(nn.Sequential(layer, layer))["total"] == 9
