"""Taking the adapters out of a model in training."""

import mlx.core as mx
import mlx_lm
import pytest
from mlx.utils import tree_map
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_report.integrations.mlx_lm.models import TrainableNetwork
from tests.support.tiny import make_model, mixture_of_experts, quantized_model


@pytest.mark.parametrize(
    ("make", "use_dora", "keys"),
    [
        (quantized_model, False, {}),
        (quantized_model, True, {}),
        (mixture_of_experts, False, {}),
        (make_model, True, {"keys": ["model.embed_tokens", "self_attn.v_proj"]}),
    ],
)
def test_without_its_adapters_a_model_is_exactly_its_base(make, use_dora, keys):
    make("model")
    model, _ = mlx_lm.load("model")
    tokens = mx.array([[5, 6, 7]])
    base = model(tokens)
    model.freeze()
    linear_to_lora_layers(model, 1, {"rank": 2, "scale": 2.0, "dropout": 0.0, **keys}, use_dora)
    model.update(tree_map(lambda weight: weight + 0.1, model.trainable_parameters()))
    tuned = model(tokens)
    assert not mx.allclose(tuned, base)

    network = TrainableNetwork(model)
    assert network.trains_only_adapters
    with network.without_adapters():
        assert mx.array_equal(model(tokens), base)
    assert mx.array_equal(model(tokens), tuned)
