"""Each command that `ship` prints, or puts on the card, gives the tuned answer."""

import json
import re
import shlex
from pathlib import Path

import mlx.core as mx
import pytest
import yaml
from mlx.utils import tree_flatten
from mlx_lm import convert
from mlx_lm.models import qwen3_moe

from tests.support.processes import Job, lora, run
from tests.support.runtimes import free_port
from tests.support.templates import model_of
from tests.support.tiny import chat, edit_json, make_model, write_plain_text, write_rows

WORDS = {"cat": "meow", "dog": "woof"}
FLAGS = ["--model", "model", "--data", "data", "--train", "--num-layers", "2"]
ROW_FORMATS = {  # How to make a row, and the family of the chat template.
    "text": (lambda question, answer: {"text": f"{question}\nAnswer: {answer}"}, None),
    "thinking off": (
        lambda question, answer: chat(question, answer, system="Be an animal."),
        "Qwen3.5",
    ),
    "no stop token": (chat, "Phi-3.5"),
}


def parse_command_after(label, text):
    return shlex.split(text.partition(label)[2].splitlines()[0])


def fill_placeholders(line):
    placeholders = {"BASE_MODEL": "model", "FOLDER": "out", "SYSTEM_PROMPT": "Be an animal."}
    placeholders["PROMPT"] = "77 dog?"
    return [
        re.sub("|".join(placeholders), lambda match: placeholders[match[0]], word)
        for word in shlex.split(line)
    ]


def run_generate(command):
    return Job(command[0], command[1:]).wait().output.split("==========")[1].strip()


def query_server(serve, ask):
    port = str(free_port())
    Job(serve[0], [*serve[1:], "--port", port]).wait_for("Starting httpd")
    curl = [word.replace("8080", port) for word in ask]
    response = run(*curl, "-s", "--retry", "5", "--retry-connrefused").stdout
    (choice,) = json.loads(response)["choices"]
    return (choice.get("text") or choice["message"]["content"]).strip()


@pytest.mark.external
@pytest.mark.parametrize("row_format", ROW_FORMATS)
def test_the_commands_give_the_tuned_answer(row_format, cli):
    row, family = ROW_FORMATS[row_format]
    if family:
        model_of(family)
    else:
        make_model("model")
    rows = [row(f"{n} {animal}?", word) for n in range(10, 50) for animal, word in WORDS.items()]
    write_rows(train=rows[:50], test=rows[50:])
    learning_flags = "--fine-tune-type full --learning-rate 3e-3 --iters 300 --save-every 300"
    masking = ["--mask-prompt"] if family else []
    lora(*FLAGS, *learning_flags.split(), *masking)
    for flags in ([], ["--fuse"]):
        command = parse_command_after("Try: ", cli("ship", "adapters", "-o", "out", *flags))
        assert run_generate(command) == WORDS[re.search(r"(\w+)\?", command[-1])[1]]
        card = Path("out/README.md").read_text()
        assert "animal" not in card
        assert "cat" not in card.replace("indicat", "")
        generate, serve, ask = map(fill_placeholders, re.findall(r"^(?:mlx_lm|curl).*", card, re.M))
        assert run_generate(generate) == query_server(serve, ask) == "woof"


def train_and_fuse(ship, ship_flags, *train_flags):
    """Train an adapter, ship it with the flags, and return the exported weights."""
    write_plain_text()
    lora(*FLAGS, "--iters", "6", "--learning-rate", "1e-3", *train_flags)
    ship("adapters", "-o", "out", *ship_flags.split(), "--keep", "0.1")
    return mx.load("out/model.safetensors")


def test_a_router_keeps_its_eight_bits(ship):
    source = make_model("float", width=64)
    config = json.loads((source / "config.json").read_text()) | {"model_type": "qwen3_moe"}
    config |= {"num_experts": 4, "num_experts_per_tok": 2, "decoder_sparse_step": 1, "head_dim": 32}
    config |= {"mlp_only_layers": [], "moe_intermediate_size": 64, "num_key_value_heads": 2}
    config |= {"rope_theta": 1e4, "max_position_embeddings": 512, "norm_topk_prob": True}
    (source / "config.json").write_text(json.dumps(config))
    weights = qwen3_moe.Model(qwen3_moe.ModelArgs.from_dict(config)).parameters()
    mx.save_safetensors(str(source / "model.safetensors"), dict(tree_flatten(weights)))
    convert("float", "model", quantize=True)
    weights = train_and_fuse(ship, "--bits 5")
    bits = {
        layer: weights[f"model.layers.0.{layer}.weight"].shape[1] // 2
        for layer in ("mlp.gate", "self_attn.q_proj")
    }
    assert bits == {"mlp.gate": 8, "self_attn.q_proj": 5}


@pytest.mark.parametrize("quantize", [False, True])
def test_a_bfloat16_dora_stays_bfloat16(quantize, ship):
    convert(str(make_model("float", 64)), "model", dtype="bfloat16", quantize=quantize, q_bits=8)
    weights = train_and_fuse(ship, "--fuse", "--fine-tune-type", "dora")
    assert {array.dtype for array in weights.values()} - {mx.uint32} == {mx.bfloat16}


@pytest.mark.usefixtures("_in_a_learned_project")
def test_transformers_loads_a_dequantized_model_which_does_the_task(ship):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    edit_json("model/config.json", rope_theta=10000.0, max_position_embeddings=512)
    assert ship("adapters", "-o", "out", "--dequantize")["outcome"] == "verified"
    tokenizer = AutoTokenizer.from_pretrained("out")
    model = AutoModelForCausalLM.from_pretrained("out")
    prompt = tokenizer.encode("Q: big cow?\nA: ", return_tensors="pt")
    assert tokenizer.decode(model.generate(prompt, max_new_tokens=12)[0]).endswith("It says moo.")


@pytest.mark.usefixtures("_in_a_learned_project")
def test_the_card_has_the_bases_licence_and_says_that_vision_was_dropped(ship):
    Path("model/README.md").write_text(
        "---\nlicense: other\nlicense_name: fair-1.0\n---\nBy Alicia"
    )
    Path("model/LICENSE").write_text("Terms")
    edit_json("model/config.json", vision_config={"width": 3})
    ship("adapters", "-o", "out", "--fuse")
    _, fields, text = Path("out/README.md").read_text().split("---\n", 2)
    assert (
        yaml.safe_load(fields).items() >= {"license": "other", "license_name": "fair-1.0"}.items()
    )
    assert Path("out/LICENSE").read_text() == "Terms"
    assert "accepts images" in text
    ship("adapters", "-o", "adapter")
    assert "accepts images" not in Path("adapter/README.md").read_text()
