"""mlx-lm loads the weights that a guard or a `Protector` saves, with no config from the user."""

import mlx.core as mx
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_map
from mlx_lm import load
from mlx_lm.tuner.lora import LoRALinear
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_report import BestCheckpoint, Protector, Reporter, get_resume_checkpoint
from mlx_report.callbacks.protection.adapter_config import derive_adapter_config
from mlx_report.utils.weights import TrainedWeights

LORA = {"rank": 3, "scale": 7.0, "dropout": 0.1}
TOKENS = mx.array([[1, 2, 3]])


def add_adapter_to_first_layer(model):
    attention = model.freeze().layers[0].self_attn
    attention.v_proj = LoRALinear.from_base(attention.v_proj, r=2)


PREPARATIONS = {
    "lora": lambda model: linear_to_lora_layers(model.freeze(), 1, LORA),
    "dora": lambda model: linear_to_lora_layers(model.freeze(), 2, LORA, use_dora=True),
    "embedding": lambda model: linear_to_lora_layers(
        model.freeze(), 1, LORA | {"keys": ["mlp.up_proj", "model.embed_tokens"]}
    ),
    "first layer": add_adapter_to_first_layer,
    "full": lambda model: None,
}


def perturb(model):
    weights = model.trainable_parameters()
    model.update(tree_map(lambda array: array + 0.1 * mx.random.normal(array.shape), weights))


def reloads_to_same_outputs(tiny, model, folder):
    loaded, _ = load(str(tiny / "model"), adapter_path=str(folder))
    return mx.array_equal(loaded(TOKENS), model.eval()(TOKENS))


@pytest.mark.parametrize("kind", PREPARATIONS)
def test_mlx_lm_loads_a_guards_best_weights(kind, tiny):
    model, _ = load(str(tiny / "model"))
    PREPARATIONS[kind](model)
    perturb(model)
    with Reporter(config={"num_layers": "all"}, wrapped_callback=BestCheckpoint(model)) as reporter:
        reporter.on_val_loss_report({"iteration": 1, "val_loss": 1.0})
    assert reloads_to_same_outputs(tiny, model, reporter.path / "best")


def test_adapters_may_be_added_after_the_run_has_started(tiny):
    model, _ = load(str(tiny / "model"))
    with Reporter(wrapped_callback=BestCheckpoint(model.freeze())) as reporter:
        PREPARATIONS["lora"](model)
        perturb(model)
        reporter.on_val_loss_report({"iteration": 1, "val_loss": 1.0})
    assert reloads_to_same_outputs(tiny, model, reporter.path / "best")


def test_mlx_lm_loads_a_protectors_best_weights_and_checkpoint(tiny):
    model, _ = load(str(tiny / "model"))
    PREPARATIONS["lora"](model)
    reporter = Reporter()
    with Protector(model, optim.SGD(0.1), reporter) as protector:
        for step in protector.steps(1):
            perturb(model)
            reporter.log({"val_loss": 1.0}, step)
    assert reloads_to_same_outputs(tiny, model, reporter.path / "best")
    assert reloads_to_same_outputs(tiny, model, get_resume_checkpoint(reporter.path))


def test_the_lora_rank_of_a_mixture_of_experts_is_read_correctly():
    from mlx_lm.models import mixtral

    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 9}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = mixtral.Model(mixtral.ModelArgs(model_type="mixtral", **sizes, **heads))
    linear_to_lora_layers(model.freeze(), 1, LORA)
    parameters = derive_adapter_config(TrainedWeights(model))["lora_parameters"]
    assert {name: parameters[name] for name in LORA} == LORA


@pytest.mark.parametrize(
    "change",
    [add_adapter_to_first_layer, lambda model: model.model.norm.unfreeze()],
    ids=["rank", "norm"],
)
def test_adapters_that_mlx_lm_cannot_rebuild_give_a_warning_whose_advice_works(
    change, tiny, caplog
):
    def build():
        model, _ = load(str(tiny / "model"))
        PREPARATIONS["lora"](model)
        change(model)
        model.unfreeze(keys=["lora_a", "lora_b"])
        return model

    model = build()
    best = BestCheckpoint(model, "best")
    for step in (1, 2):
        perturb(model)
        best.on_val_loss_report({"iteration": step, "val_loss": 1 / step})
    assert caplog.text.count("mlx_lm.load cannot load") == 1
    rebuilt = build().load_weights("best/adapters.safetensors", strict=False)
    assert mx.array_equal(rebuilt.eval()(TOKENS), model.eval()(TOKENS))
