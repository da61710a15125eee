"""Each model family through training, `eval` and each export, against the other runtime."""

import contextlib
import json
import re
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from mlx_report import UsageError, evaluate, ship
from mlx_report.integrations.mlx_lm.families import FAMILIES
from mlx_report.integrations.mlx_lm.models import open_model
from mlx_report.integrations.mlx_lm.portable import restore_weights
from tests.support import runtimes
from tests.support.families import MODELS, make_converter, make_family_model
from tests.support.processes import ROOT, lora
from tests.support.tiny import SOUNDS, chat, write_rows

TOKENS = list(range(40, 64))
QUICK = {"generate": False, "general": False, "shots": 0}


def read_table():
    """Return the manual's table: for each `model_type`, whether each export is supported."""
    manual = (ROOT / "docs/shipping.md").read_text()
    rows = re.findall(r"^\| [^|]+ \| `(\w+)` \| (.+) \| (.+) \| (.+) \|$", manual, re.MULTILINE)
    return {
        model_type: dict(zip(("dequantize", "peft", "gguf"), cells, strict=True))
        for model_type, *cells in rows[1:]
    }


TABLE = read_table()


def train(model_type, *flags):
    make_family_model(model_type)
    rows = [chat(f"{number} {animal}?", SOUNDS[animal]) for number in "123" for animal in SOUNDS]
    write_rows(train=rows[:12], test=rows[12:])
    settings = "--model model --data data --train --num-layers 2 --iters 4 --learning-rate 1e-3"
    lora(*settings.split(), "--mask-prompt", *flags, MLX_DISABLE_COMPILE="1")


@pytest.fixture(scope="module", params=TABLE)
def project(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with contextlib.chdir(folder):
        train(request.param)
    return request.param, folder


def mlx_logits(folder, adapter=None):
    model, _ = mlx_lm.load(str(folder), adapter_path=adapter and str(adapter))
    return np.array(model(mx.array([TOKENS]))[0])


def assert_same_logits(model, folder="."):
    """Check that a torch model is much closer to the fine-tuned model than its base is."""
    expected = mlx_logits(Path(folder, "model"), Path(folder, "adapters"))
    with torch.no_grad():
        logits = model.eval()(torch.tensor([TOKENS])).logits[0].numpy()
    assert np.abs(mlx_logits(Path(folder, "model")) - expected).max() > 0.1
    assert np.abs(logits - expected).max() < 2e-3


def assert_refused(adapters, name, **options):
    with pytest.raises(UsageError, match=name):
        ship(adapters, "out", **options, **QUICK)
    assert not Path("out").exists()


def measure_loss(path, **options):
    return evaluate(path, **options, **QUICK).as_json()["results"][-1]["answer_loss"]


def test_the_manual_lists_the_families():
    assert len(TABLE) == 10


@pytest.mark.slow
def test_transformers_computes_what_mlx_does(project):
    model_type, folder = project
    if TABLE[model_type]["dequantize"] != "yes":
        assert_refused(folder / "adapters", model_type, dequantize=True)
        return
    result = ship(folder / "adapters", "out", dequantize=True, **QUICK).as_json()
    assert result["answer_loss"] == pytest.approx(measure_loss(folder / "adapters"), rel=1e-4)
    model, info = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not info["missing_keys"]
    assert not info["unexpected_keys"]
    assert_same_logits(model, folder)


@pytest.mark.slow
def test_peft_computes_what_mlx_does(project):
    model_type, folder = project
    cell = TABLE[model_type]["peft"]
    if cell != "yes":
        assert_refused(folder / "adapters", f"{model_type}|mlp.gate", peft=True)
        if not cell.startswith("attention"):
            return
        keys = ["self_attn.q_proj", "self_attn.v_proj"]
        settings = {"lora_parameters": {"keys": keys, "rank": 4, "scale": 10.0, "dropout": 0.0}}
        Path("keys.yaml").write_text(json.dumps(settings))
        train(model_type, "--config", "keys.yaml")
        folder = Path.cwd()
    result = ship(folder / "adapters", "out", peft=True, **QUICK).as_json()
    assert result["answer_loss"] == pytest.approx(measure_loss(folder / "adapters"), rel=1e-5)
    base = AutoModelForCausalLM.from_pretrained(folder / "model")
    assert_same_logits(PeftModel.from_pretrained(base, "out"), folder)


@pytest.mark.external
def test_llama_cpp_computes_what_mlx_does(project, monkeypatch):
    model_type, folder = project
    monkeypatch.setenv("PATH", runtimes.PATH)
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    options = {"gguf": "F32", "llama_cpp": make_converter("tools")}
    if TABLE[model_type]["gguf"] != "yes":
        assert_refused(folder / "adapters", model_type, **options)
        return
    result = ship(folder / "adapters", "out", **options, **QUICK).as_json()
    assert result["answer_loss"] == pytest.approx(measure_loss(folder / "adapters"), rel=5e-3)


def test_each_supported_family_has_a_tiny_model():
    assert FAMILIES.keys() <= MODELS.keys()


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        *((model_type, {}) for model_type in FAMILIES),
        ("gemma4", {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}),
    ],
)
def test_the_original_arrays_are_restored_also_from_a_converted_model(model_type, changes):
    make_family_model(model_type, moe_intermediate_size=32, **changes)
    original = mx.load("model/model.safetensors")
    text = {name for name in original if not re.search("vis(ion|ual)|projector", name)}
    mlx_lm.convert("model", "converted")
    for source in ("model", "converted"):
        with open_model(source, trusted=False) as model:
            restored = restore_weights(model)
        assert restored.keys() == text
        assert all(mx.allclose(restored[name], original[name], atol=1e-6) for name in text)


def test_a_layout_that_differs_from_the_original_is_refused(monkeypatch):
    make_family_model("lfm2")
    monkeypatch.setitem(FAMILIES, "lfm2", FAMILIES["llama"])
    with open_model("model", trusted=False) as model, pytest.raises(UsageError, match=r"conv\."):
        restore_weights(model)
