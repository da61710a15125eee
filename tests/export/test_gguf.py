"""`ship --gguf`, with the real llama.cpp, and its Modelfile in the real Ollama."""

import contextlib
import json
import random
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from mlx_report.cli import main
from mlx_report.evaluation.datasets import Selection, load_dataset
from mlx_report.export.modelfile import NoModelfile, modelfile
from mlx_report.integrations.llama_cpp import LlamaCpp
from mlx_report.integrations.mlx_lm.data import load_tokenizer
from mlx_report.utils.training_config import TrainingConfig
from tests.support import runtimes
from tests.support.processes import Job, lora
from tests.support.runtimes import CHECKOUT, environment, free_port, serving
from tests.support.templates import FAMILIES, model_of, with_template
from tests.support.tiny import (
    chat,
    make_model,
    mixture_of_experts,
    write_plain_text,
    write_rows,
)

FLAGS = ["--model", "model", "--data", "data", "--train", "--num-layers", "2"]
GGUF = ["--llama-cpp", CHECKOUT, "--gguf"]


@pytest.fixture(autouse=True)
def _with_the_programs(monkeypatch):
    monkeypatch.setenv("PATH", runtimes.PATH)
    monkeypatch.delenv("LD_PRELOAD", raising=False)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with contextlib.chdir(project := tmp_path_factory.mktemp("project")):
        runtimes.convertible_model("model")
        words = {"cat": "meow", "dog": "woof"}
        rows = [chat(f"{n} {animal}", words[animal]) for n in range(10, 40) for animal in words]
        write_rows(train=rows[:34], test=rows[34:])
        learn = (
            "--mask-prompt --fine-tune-type full --learning-rate 3e-3 --iters 250 --save-every 250"
        )
        lora(*FLAGS, *learn.split())
    return project


def test_a_verified_file_does_the_task_in_llama_cpp_and_in_ollama(trained, cli, capsys):
    shutil.copytree(trained, ".", dirs_exist_ok=True)
    shown = cli("ship", "adapters", "-o", "out", *GGUF)
    assert "Verified" in shown
    assert sorted(path.suffix for path in Path("out").iterdir()) == ["", ".gguf", ".md", ".png"]
    assert not list(Path().glob(".ship*")) and str(Path.cwd()).encode() not in b"".join(
        path.read_bytes() for path in Path("out").iterdir()
    )
    port = free_port()
    commands = re.findall(r"^(?:Serve|Test|Or in Ollama): (.*)", shown, re.M)
    serve, test, create, test_ollama = (
        shlex.split(re.sub("8080|11434", str(port), c)) for c in commands
    )

    def served(command):
        main([*command[1:], "--json"])
        found = json.loads(capsys.readouterr().out)["served"]
        return found["arrived"], found["same_answers"], found["other_template"]

    with serving([*serve, "--port", str(port)], port):
        assert served(test) == (True, 26, None)
    with serving(["ollama", "serve"], port):
        subprocess.run(create, env=environment(port), check=True, capture_output=True)
        assert served(test_ollama) == (True, 26, None)
        Path("out/Modelfile").write_text(Path("out/Modelfile").read_text().splitlines()[0])
        subprocess.run(create, env=environment(port), check=True, capture_output=True)
        guessed = served(test_ollama)[2]
        assert guessed["served"] < guessed["trained"]
        assert (
            main(test_ollama[1:-2]) == 2 and "--served-model takes out" in capsys.readouterr().err
        )


def test_it_climbs_past_a_type_that_loses_the_task_and_its_loss_is_mlxs(
    trained, ship, cli, monkeypatch
):
    shutil.copytree(trained, ".", dirs_exist_ok=True)
    stock = LlamaCpp.quantize

    def quantize(self, whole, file, kind):
        """The first type comes out as the untuned base."""
        if kind == "Q4_K_M":
            self.convert(Path("model"), whole := whole.with_name("base.gguf"), "base")
        stock(self, whole, file, "F16")

    monkeypatch.setattr(LlamaCpp, "quantize", quantize)
    found = ship("adapters", "-o", "out", *GGUF)
    lost, kept = found["tried"]
    assert (lost["gguf"], lost["score"], kept["gguf"], kept["score"]) == ("Q4_K_M", 0, "Q5_K_M", 1)
    of_the_adapter = json.loads(cli("eval", "adapters", "--json"))["results"][1]["answer_loss"]
    assert (
        kept["answer_loss"] == pytest.approx(of_the_adapter, rel=0.05) and lost["loss_kept"] < 0.2
    )


def test_an_exact_copy_of_a_dpo_adapter_is_verified(ship):
    runtimes.convertible_model("model")
    letters = [random.Random(number).sample("cd", 2) for number in range(120)]
    rows = [
        {"prompt": f"{number} {one * 12}", "chosen": one.upper(), "rejected": other.upper()}
        for number, (one, other) in enumerate(letters)
    ]
    write_rows(train=rows[:80], valid=rows[80:])
    Path("c.yaml").write_text("fuse: false\nlora_parameters: {rank: 8, scale: 10.0, dropout: 0.0}")
    flags = "--train-mode dpo --batch-size 4 --iters 80 --learning-rate 2e-3 --beta 0.5 -c c.yaml"
    Job("mlx_report.cli", ["lm-lora", *FLAGS, *flags.split()], MLX_DISABLE_COMPILE="1").wait()
    shipped = ship("adapters", "-o", "out", *GGUF, "F16")
    assert shipped["outcome"] == "verified"
    assert shipped["preferred"] == shipped["verdict"]["best"]


@pytest.mark.parametrize(
    ("make", "flags", "cause"),
    [
        (make_model, ["--gguf"], "needs llama.cpp's convert_hf_to_gguf.py"),
        (make_model, [*GGUF, "Q4_X"], "has no type Q4_X"),
        (mixture_of_experts, GGUF, "mixtral is a mixture of experts"),
        (make_model, GGUF, "convert_hf_to_gguf.py failed: "),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_nothing(make, flags, cause, capsys):
    make("model"), write_plain_text()
    lora(*FLAGS, "--iters", "2")
    assert main(["ship", "adapters", "-o", "out", *flags]) == 2
    assert cause in capsys.readouterr().err and not [*Path().glob(".ship*"), *Path().glob("out")]


def modelfile_for(model, rows):
    write_rows(test=rows)
    tokenizer = load_tokenizer(str(model), trust_remote_code=False)
    dataset = load_dataset(TrainingConfig.from_values({"data": "data"}), tokenizer, Selection(), [])
    return modelfile("m.gguf", dataset.template, dataset.usage, dataset.samples)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gpt-oss"])
def test_each_dense_family_gets_a_modelfile_with_its_stop_token(family):
    rows = [chat("Hi", "Yes"), chat("Why?", "So", system="Be brief.")]
    rows.append({"messages": rows[1]["messages"] + rows[0]["messages"]})
    stop = "<|end|>" if family == "Phi-3.5" else FAMILIES[family][2][0]
    assert f'PARAMETER stop "{stop}"' in modelfile_for(model_of(family), rows)


def test_a_template_that_ollama_cannot_follow_gets_none(tiny):
    template = "{% for m in messages %}{{ m.content }} ({{ m.content | length }})<eos>{% endfor %}"
    with pytest.raises(NoModelfile):
        modelfile_for(with_template(tiny / "model", template), [chat("Hello", "Yes")])
