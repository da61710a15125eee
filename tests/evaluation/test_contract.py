"""Every kind of model gives the same results through the pipeline, in every training mode."""

import contextlib
import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest

from mlx_report import find_runs, ship
from mlx_report.evaluation.datasets import Selection
from mlx_report.evaluation.endpoint import EndpointModel, LlamaCppModel
from mlx_report.evaluation.models import TrainingModel, load_mlx_model
from mlx_report.evaluation.pipeline import predict, score
from mlx_report.evaluation.tasks import ScoringConfig, Task
from mlx_report.evaluation.vision import load_vision_model
from mlx_report.integrations.llama_cpp import LlamaCpp
from mlx_report.integrations.mlx_lm.models import TrainableNetwork
from mlx_report.integrations.openai_server import Endpoint
from mlx_report.runs.weights import find_result_weights
from mlx_report.utils.training_config import TrainingConfig
from tests.support import runtimes
from tests.support.processes import Job, lora
from tests.support.tiny import chat, write_rows
from tests.support.tiny_vlm import make_pictures, make_vlm

pytestmark = pytest.mark.external

SOUNDS = {"cat": "meow", "dog": "woof"}
MAX_TOKENS = 12
QUESTIONS = [(f"{number} {animal}", animal) for number in range(10, 40) for animal in SOUNDS]
HELD_OUT = QUESTIONS[34:]
REWARDS = """
from mlx_lm_lora.trainer.grpo_reward_functions import register_reward_function
@register_reward_function()
def same(prompts, completions, answer, types=None):
    return [float(text == expected) for text, expected in zip(completions, answer)]
"""
MODES = {
    "sft": {},
    "dpo": {"train_mode": "dpo"},
    "grpo": {
        "train_mode": "grpo",
        "reward_functions_file": "rewards.py",
        "reward_functions": "same",
    },
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Make a base, a fused model that has learned the task, and held-out rows for each mode."""
    folder = tmp_path_factory.mktemp("project")
    with contextlib.chdir(folder):
        runtimes.convertible_model("base")
        chats = [chat(prompt, SOUNDS[animal], "Hi") for prompt, animal in QUESTIONS]
        write_rows("sft", train=chats[:34], test=chats[34:])
        flags = "--model base --data sft --train --num-layers 2 --mask-prompt --iters 250"
        lora(*flags.split(), "--fine-tune-type", "full", "--learning-rate", "3e-3")
        ship("adapters", "tuned", dequantize=True, generate=False)
        rows = [{"system": "Hi", "prompt": prompt} for prompt, _ in HELD_OUT]
        answers = [SOUNDS[animal] for _, animal in HELD_OUT]
        rejected = ["woof" if answer == "meow" else "meow" for answer in answers]
        columns = list(zip(rows, answers, rejected, strict=True))
        write_rows("dpo", test=[row | {"chosen": a, "rejected": b} for row, a, b in columns])
        write_rows("grpo", test=[row | {"answer": a} for row, a, _ in columns])
        write_rows("rejected", test=[chat(row["prompt"], b, "Hi") for row, _, b in columns])
        Path("rewards.py").write_text(REWARDS)
    return folder


@contextlib.contextmanager
def loaded(project):
    with load_mlx_model("tuned", str(project / "tuned"), None, trusted=False) as model:
        yield model


@contextlib.contextmanager
def in_training(project):
    network, _ = mlx_lm.load(str(project / "tuned"))
    yield TrainingModel(TrainableNetwork(network.train()))


@contextlib.contextmanager
def behind_a_server(project):
    port = runtimes.free_port()
    Job("mlx_lm.server", ["--model", project / "tuned", "--port", port]).wait_for("Starting httpd")
    yield EndpointModel(Endpoint(f"http://127.0.0.1:{port}"))


@contextlib.contextmanager
def in_llama_cpp(project):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", runtimes.PATH)
        patch.delenv("LD_PRELOAD", raising=False)
        llama_cpp = LlamaCpp.find(runtimes.CHECKOUT)
        if not (project / "tuned.gguf").exists():
            llama_cpp.convert(project / "tuned", project / "tuned.gguf", "tuned")
        with llama_cpp.serve(project / "tuned.gguf", 512) as server:
            yield LlamaCppModel(server)


def check_contract(task, predictions, base, *, answers, losses):
    """Compare with `answers` and `losses`, which the trainer's own library gave, by line."""
    outputs = zip(task.questions, predictions.outputs, strict=True)
    assert {sample.line: output.text for sample, output in outputs} == answers
    assert all(output.stopped for output in predictions.outputs)
    measured = {loss.line: (loss.answer or loss).nll for loss in predictions.losses}
    assert measured == pytest.approx(losses, rel=0.05, abs=2e-3)
    assert list(measured) == sorted(measured)

    evaluation = score(task, predictions, base)
    right = [answers[sample.line] == sample.expected for sample in task.questions]
    verdict = evaluation.task_verdict
    assert verdict.base.tuned == pytest.approx(sum(right) / len(right))
    assert verdict.base.examples == len(answers)
    assert verdict.base.outcome == "better"
    assert verdict.get_baseline("blind").outcome == "better"
    return evaluation


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [loaded, in_training, behind_a_server, in_llama_cpp])
def test_a_language_model(kind, mode, project, monkeypatch):
    monkeypatch.chdir(project)
    training_config = TrainingConfig.from_values({"data": mode, "mask_prompt": True, **MODES[mode]})
    scoring = ScoringConfig.from_training_config(
        training_config, "reward" if mode == "grpo" else "exact", MAX_TOKENS
    )
    with load_mlx_model("base", "base", None, trusted=False) as model:
        task = Task(model.dataset(training_config, Selection(), []), scoring)
        base = score(task, predict(task, model), None)
    with kind(project) as model:
        predictions = predict(task, model)

    network, tokenizer = mlx_lm.load("tuned")
    answers = {}
    for line, (prompt, _) in enumerate(HELD_OUT, 1):
        turns = chat(prompt, "", "Hi")["messages"][:-1]
        tokens = tokenizer.apply_chat_template(turns, add_generation_prompt=True)
        answers[line] = mlx_lm.generate(network, tokenizer, tokens, max_tokens=MAX_TOKENS)
    losses = answer_losses("sft") if kind is not behind_a_server else {}
    evaluation = check_contract(task, predictions, base, answers=answers, losses=losses)
    if mode == "dpo" and losses:
        rejected = {loss.line: loss.rejected.nll for loss in predictions.losses}
        assert rejected == pytest.approx(answer_losses("rejected"), rel=0.05)
        assert evaluation.loss_verdict.base.tuned == 1


def answer_losses(data):
    """Sum each row's loss from the start of its answer to its end token, one row at a time."""
    network, tokenizer = mlx_lm.load("tuned")
    losses = {}
    for line, text in enumerate(Path(data, "test.jsonl").read_text().splitlines(), 1):
        turns = json.loads(text)["messages"]
        start = len(tokenizer.apply_chat_template(turns[:-1], add_generation_prompt=True))
        tokens = tokenizer.apply_chat_template(turns)
        tokens = mx.array(tokens[: tokens.index(tokenizer.eos_token_id, start) + 1])
        logits = network(tokens[None, :-1])[0]
        losses[line] = nn.losses.cross_entropy(logits, tokens[1:])[start - 1 :].sum().item()
    return losses


def test_a_vision_model(tiny):
    import mlx_vlm
    from mlx_vlm.trainer.common.model import prepare_model_for_training

    make_vlm(Path("model"), tiny / "model")
    data = make_pictures(Path("data").resolve(), train=48, valid=27)
    flags = "--iters 300 --batch-size 4 --learning-rate 3e-3 --train-type full --output-path out"
    arguments = ["vlm", "--model", "model", "--data", data, *flags.split()]
    Job("mlx_report.cli", arguments, MLX_DISABLE_COMPILE="1").wait()
    (run,) = find_runs()
    weights = find_result_weights(run)
    with load_vision_model("base", weights.training_config, None, trusted=False) as model:
        dataset = model.dataset(weights.training_config, Selection(), [])
        task = Task(dataset, ScoringConfig(scorer="exact", max_tokens=MAX_TOKENS))
        base = score(task, predict(task, model), None)
    with load_vision_model("tuned", weights.training_config, weights, trusted=False) as model:
        predictions = predict(task, model)

    network, processor = mlx_vlm.load("model")
    prepare_model_for_training(network, train_type="full", checkpoint_path=weights.path).eval()
    trainer = mlx_vlm.trainer.Trainer(network, processing_class=processor)
    prompt = mlx_vlm.apply_chat_template(processor, network.config, "Colour?", num_images=1)
    answers = {}
    losses = {}
    for line, text in enumerate((data / "valid.jsonl").read_text().splitlines(), 1):
        row = json.loads(text)
        generated = mlx_vlm.generate(
            network, processor, prompt, row["images"], max_tokens=MAX_TOKENS, temperature=0
        )
        answers[line] = generated.text
        metrics = trainer.evaluate([row])
        losses[line] = metrics["val_loss"] * metrics["val_num_tokens"]
    check_contract(task, predictions, base, answers=answers, losses=losses)
