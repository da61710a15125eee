"""Adapters in PEFT's format: those that `ship --peft` writes, and those that PEFT writes."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import mlx_lm
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.tiny import CHAT_TEMPLATE
from mlx_report import UsageError, evaluate, ship
from mlx_report.cli import main
from tests.export.test_families import (
    QUICK,
    assert_refused,
    assert_same_logits,
    measure_loss,
    train,
)
from tests.support.families import make_family_model
from tests.support.processes import lora, run
from tests.support.runtimes import CHECKOUT
from tests.support.tiny import chat, edit_json, write_rows


def test_dora_is_converted():
    train("qwen2", "--fine-tune-type", "dora")
    result = ship("adapters", "out", peft=True, **QUICK).as_json()
    assert result["answer_loss"] == pytest.approx(measure_loss("adapters"), rel=1e-5)
    assert_same_logits(
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), "out")
    )


def test_a_full_fine_tune_is_refused():
    train("llama", "--fine-tune-type", "full")
    assert_refused("adapters", "full fine-tune", peft=True)


@pytest.mark.external
def test_the_printed_code_loads_it_and_llama_cpp_converts_it():
    train("llama")
    ship("adapters", "out", peft=True, **QUICK)
    files = b"".join(path.read_bytes() for path in Path("out").iterdir())
    assert str(Path.cwd()).encode() not in files
    (code,) = re.findall(r"```python\n(.*?)```", Path("out/README.md").read_text(), re.DOTALL)
    names = {}
    exec(code.replace("BASE_MODEL", "model").replace("FOLDER", "out"), names)
    assert_same_logits(names["model"])
    converter = Path(CHECKOUT, "convert_lora_to_gguf.py")
    run(sys.executable, converter, "out", "--base", "model", "--outfile", "lora.gguf")
    assert Path("lora.gguf").read_bytes().count(b".lora_a") == 14


@pytest.mark.slow
@pytest.mark.usefixtures("_in_a_learned_project")
def test_an_adapter_of_a_quantized_model_is_verified_only_on_the_original(capsys):
    assert_refused("adapters", "--model ORIGINAL", peft=True)
    # It was trained on 2 bits, and does not carry over.
    assert ship("adapters", "lost", peft=True, model="model-float").outcome == "no_gain"
    mlx_lm.convert("model-float", "8-bit", quantize=True, q_bits=8, q_group_size=32)
    flags = "--model 8-bit --data data --train --num-layers 2 --mask-prompt --iters 120"
    lora(*flags.split(), "--learning-rate", "1e-3", "--adapter-path", "fine")
    assert ship("fine", "out", peft=True, model="model-float").outcome == "verified"

    evaluate("out", model="model-float", data="data").show()
    advice = shlex.split(capsys.readouterr().out.rpartition("Next: ")[2])
    assert main(advice[1:]) == 0


def save_with_peft(**settings):
    """Save a random adapter with PEFT. Return its loss on the one test row."""
    make_family_model("qwen2")
    row = chat("cat?", "meow")
    write_rows(test=[row])
    settings = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False} | settings
    base = AutoModelForCausalLM.from_pretrained("model")
    model = get_peft_model(base, LoraConfig(r=4, lora_alpha=12, **settings)).eval()
    model.save_pretrained("theirs")
    tokens = AutoTokenizer.from_pretrained("model").apply_chat_template(row["messages"]).input_ids
    labels = [-100] * (len(tokens) - 5) + tokens[-5:]
    return model(input_ids=torch.tensor([tokens]), labels=torch.tensor([labels])).loss.item()


@pytest.mark.parametrize("settings", [{}, {"use_rslora": True}, {"use_dora": True}])
def test_eval_gives_the_loss_that_peft_does(settings):
    loss = save_with_peft(**settings)
    assert measure_loss("theirs", data="data") == pytest.approx(loss, rel=1e-4)
    edit_json("theirs/adapter_config.json", lora_alpha=1)  # The cached loss no longer holds.
    assert measure_loss("theirs", data="data") != pytest.approx(loss, rel=1e-3)


def test_ship_fuses_it_but_does_not_pass_it_off_as_an_mlx_adapter():
    loss = save_with_peft()
    assert_refused("theirs", "PEFT adapter", data="data")
    result = ship("theirs", "out", fuse=True, data="data", **QUICK).as_json()
    assert result["answer_loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"modules_to_save": ["lm_head"]}, "modules_to_save.*lm_head"),
        ({"alpha_pattern": {"q_proj": 2}}, "alpha_pattern"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
    ],
)
def test_eval_refuses_what_it_would_compute_differently(settings, cause):
    save_with_peft(**settings)
    with pytest.raises(UsageError, match=cause):
        evaluate("theirs", data="data", **QUICK)


def test_eval_refuses_a_config_that_is_not_that_of_the_weights():
    save_with_peft()
    config = Path("theirs/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"r": 8}))
    with pytest.raises(UsageError, match="do not fit"):
        evaluate("theirs", data="data", **QUICK)


def test_an_adapter_with_its_own_chat_template_needs_a_base_that_has_it():
    save_with_peft()
    Path("theirs/chat_template.jinja").write_text(CHAT_TEMPLATE.replace("Q: ", "Question: "))
    with pytest.raises(UsageError, match="--model"):
        evaluate("theirs", data="data", **QUICK)
    shutil.copytree("model", "copy")
    shutil.copy("theirs/chat_template.jinja", "copy")
    assert measure_loss("theirs", data="data", model="copy") > 0
