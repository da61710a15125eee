"""`ship --gguf`, with the real llama.cpp, and its Modelfile in the real Ollama."""

import contextlib
import json
import random
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from mlx_report.cli import main
from mlx_report.evaluation.datasets import Selection, load_dataset
from mlx_report.export.modelfile import ModelfileError, render_modelfile
from mlx_report.integrations.llama_cpp import LlamaCpp
from mlx_report.integrations.mlx_lm.data import load_tokenizer
from mlx_report.utils.training_config import TrainingConfig
from tests.support import runtimes
from tests.support.processes import Job, lora, wait_for
from tests.support.runtimes import CHECKOUT, environment, free_port, serving
from tests.support.templates import FAMILIES, model_of, with_template
from tests.support.tiny import (
    chat,
    edit_json,
    make_model,
    mixture_of_experts,
    write_plain_text,
    write_rows,
)

FLAGS = ["--model", "model", "--data", "data", "--train", "--num-layers", "2"]
GGUF = ["--llama-cpp", CHECKOUT, "--gguf"]
THINKING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}: "
    "{% if m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant: "
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
    "{% endif %}"
)


@pytest.fixture(autouse=True)
def _put_runtimes_on_path(monkeypatch):
    monkeypatch.setenv("PATH", runtimes.PATH)
    monkeypatch.delenv("LD_PRELOAD", raising=False)


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    with contextlib.chdir(project):
        runtimes.convertible_model("model")
        words = {"cat": "meow", "dog": "woof"}
        rows = [chat(f"{n} {animal}", words[animal]) for n in range(10, 40) for animal in words]
        write_rows(train=rows[:34], test=rows[34:])
        learning_flags = (
            "--mask-prompt --fine-tune-type full --learning-rate 3e-3 --iters 250 --save-every 250"
        )
        lora(*FLAGS, *learning_flags.split())
    return project


@pytest.mark.external
def test_a_verified_file_does_the_task_in_llama_cpp_and_in_ollama(trained_project, cli, capsys):
    shutil.copytree(trained_project, ".", dirs_exist_ok=True)
    shown = cli("ship", "adapters", "-o", "out", *GGUF)
    assert "Verified" in shown
    assert sorted(path.suffix for path in Path("out").iterdir()) == ["", ".gguf", ".md", ".png"]
    assert not list(Path().glob(".ship*"))
    exported_bytes = b"".join(path.read_bytes() for path in Path("out").iterdir())
    assert str(Path.cwd()).encode() not in exported_bytes
    port = free_port()
    commands = re.findall(r"^(?:Serve|Test|Or in Ollama): (.*)", shown, re.M)
    serve, test, create, test_ollama = (
        shlex.split(re.sub("8080|11434", str(port), command)) for command in commands
    )

    def evaluate_served(command):
        main([*command[1:], "--json"])
        result = json.loads(capsys.readouterr().out)["served"]
        return result["arrived"], result["same_answers"], result["other_template"]

    with serving([*serve, "--port", str(port)], port):
        assert evaluate_served(test) == (True, 26, None)
    with serving(["ollama", "serve"], port):
        subprocess.run(create, env=environment(port), check=True, capture_output=True)
        assert evaluate_served(test_ollama) == (True, 26, None)
        # The template is explicit, since each version of Ollama has another default.
        from_line = Path("out/Modelfile").read_text().splitlines()[0]
        Path("out/Modelfile").write_text(f"{from_line}\nTEMPLATE {{{{ .Prompt }}}}\n")
        subprocess.run(create, env=environment(port), check=True, capture_output=True)
        prompt_lengths = evaluate_served(test_ollama)[2]
        assert prompt_lengths["served"] < prompt_lengths["trained"]
        assert main(test_ollama[1:-2]) == 2
        assert "--served-model to one of: out" in capsys.readouterr().err


@pytest.mark.external
def test_export_moves_past_a_type_that_fails_and_its_loss_matches_mlx(
    trained_project, ship, cli, monkeypatch
):
    shutil.copytree(trained_project, ".", dirs_exist_ok=True)
    original_quantize = LlamaCpp.quantize

    def quantize(self, unquantized, file, kind):
        """Write the untuned base model in place of the first type."""
        if kind == "Q4_K_M":
            unquantized = unquantized.with_name("base.gguf")
            self.convert(Path("model"), unquantized, "base")
        original_quantize(self, unquantized, file, "F16")

    monkeypatch.setattr(LlamaCpp, "quantize", quantize)
    result = ship("adapters", "-o", "out", *GGUF)
    lost, kept = result["tried"]
    assert lost["gguf"] == "Q4_K_M"
    assert lost["score"] == 0
    assert kept["gguf"] == "Q5_K_M"
    assert kept["score"] == 1
    adapter_loss = json.loads(cli("eval", "adapters", "--json"))["results"][1]["answer_loss"]
    assert kept["answer_loss"] == pytest.approx(adapter_loss, rel=0.05)
    assert lost["loss_kept"] < 0.2


@pytest.mark.external
def test_the_loss_of_split_characters_matches_mlx(ship, cli):
    runtimes.convertible_model("model")
    rows = [chat(f"{number} cat", "\U0001f431 \u732b") for number in range(12)]
    write_rows(train=rows[:8], test=rows[8:])
    lora(*FLAGS, "--iters", "2", "--mask-prompt")
    loss = json.loads(cli("eval", "adapters", "--json"))["results"][1]["answer_loss"]
    result = ship("adapters", "-o", "out", *GGUF, "F32", code=1)
    assert result["answer_loss"] == pytest.approx(loss, rel=5e-3)


@pytest.mark.external
def test_a_server_that_turns_thinking_on_still_prompts_as_in_training(ship):
    """Ollama 0.30 and later send chats to llama-server, with this option."""
    runtimes.convertible_model("model")
    edit_json("model/tokenizer_config.json", chat_template=THINKING_TEMPLATE)
    rows = [chat(f"{number} cat", "meow") for number in range(12)]
    write_rows(train=rows[:8], test=rows[8:])
    lora(*FLAGS, "--iters", "2", "--max-seq-length", "5000")
    ship("adapters", "-o", "out", *GGUF, "F16", "--no-generate", code=1)
    request = {
        "messages": [{"role": "user", "content": "Hi"}],
        "chat_template_kwargs": {"enable_thinking": True},
    }
    with LlamaCpp.find(CHECKOUT).serve(Path("out/model-F16.gguf"), 512) as server:
        prompt = server.request_json("/apply-template", request)["prompt"]
    assert prompt.endswith("<think></think>")
    assert int(re.search(r"num_ctx (\d+)", Path("out/Modelfile").read_text())[1]) > 5000


@pytest.mark.external
def test_the_server_ends_when_ship_is_killed():
    Path("llama-server").write_text("#!/bin/sh\necho $$ > pid; mv pid server.pid; exec sleep 600")
    Path("llama-server").chmod(0o755)
    script = (
        "from mlx_report.integrations.llama_cpp import LlamaCpp\n"
        "LlamaCpp(None, None, './llama-server').serve('model.gguf', 512).__enter__()"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        wait_for(
            lambda: Path("server.pid").exists() and len(psutil.Process(process.pid).children()) == 2
        )
        server = psutil.Process(int(Path("server.pid").read_text()))
        process.kill()

    def has_ended():
        with contextlib.suppress(psutil.NoSuchProcess):
            return server.status() == psutil.STATUS_ZOMBIE
        return True

    wait_for(has_ended)


@pytest.mark.external
def test_an_exact_copy_of_a_dpo_adapter_is_verified(ship):
    runtimes.convertible_model("model")
    letters = [random.Random(number).sample("cd", 2) for number in range(120)]
    rows = [
        {
            "prompt": f"{number} {chosen * 12}",
            "chosen": chosen.upper(),
            "rejected": rejected.upper(),
        }
        for number, (chosen, rejected) in enumerate(letters)
    ]
    write_rows(train=rows[:80], valid=rows[80:])
    Path("c.yaml").write_text("fuse: false\nlora_parameters: {rank: 8, scale: 10.0, dropout: 0.0}")
    flags = "--train-mode dpo --batch-size 4 --iters 80 --learning-rate 1e-3 --beta 0.5 -c c.yaml"
    seed = "import mlx.core as mx; mx.random.seed(0)"  # mlx-lm-lora seeds only after it adds LoRA.
    Job("mlx_report.cli", ["lm-lora", *FLAGS, *flags.split()], seed, MLX_DISABLE_COMPILE="1").wait()
    shipped = ship("adapters", "-o", "out", *GGUF, "F16")
    assert shipped["outcome"] == "verified"
    assert shipped["preferred"] == shipped["verdict"]["best"]


@pytest.mark.external
@pytest.mark.parametrize(
    ("make", "flags", "cause"),
    [
        (make_model, ["--gguf"], "needs llama.cpp's convert_hf_to_gguf.py"),
        (make_model, [*GGUF, "Q4_X"], "has no type Q4_X"),
        (mixture_of_experts, GGUF, "mixtral"),
        (make_model, GGUF, "convert_hf_to_gguf.py failed: "),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_nothing(make, flags, cause, capsys):
    make("model")
    write_plain_text()
    lora(*FLAGS, "--iters", "2")
    assert main(["ship", "adapters", "-o", "out", *flags]) == 2
    assert cause in capsys.readouterr().err
    assert not [*Path().glob(".ship*"), *Path().glob("out")]


def make_modelfile(model, rows):
    write_rows(test=rows)
    tokenizer = load_tokenizer(str(model), trust_remote_code=False)
    dataset = load_dataset(TrainingConfig.from_values({"data": "data"}), tokenizer, Selection(), [])
    return render_modelfile("m.gguf", dataset.template, dataset.usage, dataset.samples)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gpt-oss"])
def test_each_dense_family_gets_a_modelfile_with_its_stop_token(family):
    rows = [chat("Hi", "Yes"), chat("Why?", "So", system="Be brief.")]
    rows.append({"messages": rows[1]["messages"] + rows[0]["messages"]})
    stop = "<|end|>" if family == "Phi-3.5" else FAMILIES[family][2][0]
    assert f'PARAMETER stop "{stop}"' in make_modelfile(model_of(family), rows)


def test_template_that_ollama_cannot_reproduce_gets_no_modelfile(tiny):
    template = "{% for m in messages %}{{ m.content }} ({{ m.content | length }})<eos>{% endfor %}"
    with pytest.raises(ModelfileError):
        make_modelfile(with_template(tiny / "model", template), [chat("Hello", "Yes")])
