"""`mlx_report.lora` compared with plain `mlx_lm.lora`, and the features that it adds."""

import json
import math
import os
import re
from pathlib import Path

import mlx.core as mx
import pytest

from mlx_report import find_runs
from tests.support import readback
from tests.support.processes import Job, lora, stock_lora
from tests.support.tiny import make_data, make_model, same_weights, validation_loss

DROPOUT = "lora_parameters: {rank: 4, scale: 10.0, dropout: 0.2}\n"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora", "dora", "full", "quantized"])
def test_weights_equal_plain_mlx_lm_bit_for_bit(kind, tiny_args, tmp_path):
    Path("c.yaml").write_text(DROPOUT)
    arguments = [*tiny_args, "-c", "c.yaml", "--val-batches", "1", "--test", "--test-batches", "1"]
    arguments += ["--num-layers", "2"]
    if kind == "quantized":
        source = make_model(tmp_path / "wide", width=64)
        Job("mlx_lm.convert", ["--hf-path", source, "--mlx-path", "q", "-q"]).wait()
        arguments += ["--model", "q", "--iters", "10"]
    else:
        arguments += ["--fine-tune-type", kind]
    mlx_lm_output = stock_lora(*arguments, "--adapter-path", "stock").output
    extras = ["--sample-prompt", "old cow?", "--sample-max-tokens", "5"]
    validation = {
        "dora": ["--stock-validation", "--early-stop", "9"],
        "full": ["--stock-validation"],
    }
    lora(*arguments, *extras, *validation.get(kind, []))

    assert same_weights("stock", "adapters")
    assert same_weights("stock", "adapters", "0000010_adapters.safetensors")
    mlx_lm_config, our_config = (
        json.loads(Path(folder, "adapter_config.json").read_text())
        for folder in ("stock", "adapters")
    )
    assert mlx_lm_config.keys() == our_config.keys()
    assert {key for key in mlx_lm_config if mlx_lm_config[key] != our_config[key]} == {
        "adapter_path"
    }
    (run,) = find_runs()
    assert f"Test loss {run.series('test_loss')[1][0]:.3f}" in mlx_lm_output
    if kind == "full":
        losses = run.series("val_loss")[1][:-1]
        assert {f"{loss:.3f}" in mlx_lm_output for loss in losses} == {True}
    printed = re.findall(r"(\d\.\d{3}) [▼▲]", mlx_lm_output)
    assert printed == [f"{loss:.3f}" for loss in run.series("train_loss")[1]]
    assert [step for step, _ in run.media("samples/1")] == run.series("val_loss")[0].tolist()


def test_every_tracker_gets_correct_and_additional_metrics(tiny_args):
    Path("c.yaml").write_text("report_to: [TensorBoard, wandb, swanlab]\nrun_name: first try\n")
    arguments = ["-c", "c.yaml", "--iters", "21", "--max-seq-length", "28", "--test"]
    output = lora(*tiny_args, *arguments).output
    (run,) = find_runs()
    readback.assert_trackers_match(run, "adapters")
    last = {key: points[-1][1] for key, points in readback.journal(run).items()}
    assert run.status == "finished"
    assert run.name == "first try"
    assert run.series("train_loss")[0].tolist() == [5, 10, 15, 20, 21]
    assert run.series("val_loss")[0].tolist() == [0, 9, 19, 20, 21]
    assert last["epoch"] == 21 / 16
    assert last["val_perplexity"] == math.exp(last["val_loss"])
    assert last["test_perplexity"] == math.exp(last["test_loss"])
    assert last["trainable_parameters"] == 4352
    assert last["total_parameters"] == 41440
    assert 0 < last["truncated_examples"] < last["checked_examples"] == 64
    assert 0 < last["active_memory"] <= last["peak_memory"]
    assert "cache_memory" in last
    # Both speeds divide by one time, so their ratio is the tokens in the window's one step.
    tokens = run.series("trained_tokens")[1]
    assert last["tokens_per_second"] / last["iterations_per_second"] == pytest.approx(
        tokens[-1] - tokens[-2]
    )
    assert re.search(
        r"\[21/21\] loss: \S+ \| epoch: .* lr: .* tok/s: .* mem: \S+ MB \| eta", output
    )
    assert output.endswith("Next: mlx_report eval adapters\n")
    assert (run.path / "report.html").exists()


@pytest.mark.parametrize(("accumulation", "report_every"), [(1, 1), (1, 3), (2, 5)])
def test_the_gradient_norm_is_the_length_of_the_last_sgd_step(
    accumulation, report_every, tiny_args
):
    steps = 2 * report_every
    flags = ["--steps-per-report", report_every, "--grad-accumulation-steps", accumulation]
    flags += ["--save-every", 1, "--iters", steps, "--optimizer", "sgd", "--learning-rate", 0.01]
    output = lora(*tiny_args, *flags).output
    first, second = (mx.load(f"adapters/{n:07}_adapters.safetensors") for n in (steps - 1, steps))
    step_length = math.sqrt(
        sum((first[name] - second[name]).square().sum().item() for name in first)
    )
    assert find_runs()[0].series("grad_norm")[1][1] == pytest.approx(step_length / 0.01, rel=1e-3)
    assert "\x1b" not in output
    assert "\r" not in output


def test_the_best_folder_reproduces_its_loss_and_outlives_the_next_run(tiny, tiny_args):
    lora(*tiny_args)
    again = lora(*tiny_args, "--resume-adapter-file", "adapters/adapters.safetensors").output
    first, second = find_runs()
    assert "will overwrite 2 intermediate checkpoints" in again
    assert second.series("val_loss")[1][0] == pytest.approx(first.series("val_loss")[1][-1])
    for run in (first, second):
        assert run.best.value == run.series("val_answer_loss")[1].min()
        assert validation_loss(tiny, run.best.path) == pytest.approx(run.best.val_loss, rel=1e-6)
    assert same_weights("adapters/best", second.best.path)
    assert not Path("adapters/best").is_symlink()
    model = ["--model", tiny / "model", "--adapter-path", "adapters/best"]
    Job("mlx_lm.fuse", [*model, "--save-path", "fused"]).wait()
    Job("mlx_lm.generate", [*model, "--prompt", "old cow?", "--max-tokens", "3"]).wait()


def test_no_keep_best_keeps_none_and_a_users_best_folder_is_left_alone(tiny_args):
    Path("adapters/best").mkdir(parents=True)
    lora(*tiny_args, "--no-keep-best", "--iters", "2")
    assert lora(*tiny_args, "--iters", "2").output.count("is left unchanged") == 1
    assert [run.best.path is None for run in find_runs()] == [True, False]
    assert os.listdir("adapters/best") == []  # noqa: PTH208


def test_a_diverged_run_fails_and_overwrites_nothing(tiny_args):
    lora(*tiny_args)
    paths = [*Path("adapters").glob("*.*"), *Path("adapters").glob("best/*")]
    files_before = {path: path.read_bytes() for path in paths}
    assert Path("adapters/best/adapters.safetensors") in files_before
    output = lora(*tiny_args, "--learning-rate", "1e38", "--fine-tune-type", "full", code=1).output
    run = find_runs()[-1]
    assert run.status == "diverged"
    assert {path: path.read_bytes() for path in paths} == files_before
    words = " ".join(output.split())
    assert f"at step {run.summary.step}" in words
    assert "Lower the learning rate to" in words
    assert run.best.step == 0
    assert "Weights:" not in words
    for path in Path("adapters").rglob("*.safetensors"):
        assert all(mx.isfinite(array).all() for array in mx.load(str(path)).values())


def test_early_stop_validates_on_one_subset(tiny_args):
    flags = ["--learning-rate", "0", "--iters", "500", "--val-batches", "1", "--early-stop", "2"]
    lora(*tiny_args, *flags, "--stock-validation")
    (run,) = find_runs()
    steps, losses = run.series("val_loss")
    assert run.status == "stopped"
    assert steps.tolist() == [0, 9, 19]
    assert len(set(losses)) == 1
    assert run.series("train_loss")[0][-1] == 19


def test_the_time_limit_saves_validated_weights(tiny, tiny_args):
    output = lora(*tiny_args, "--iters", "100000", "--max-minutes", "0.01").output
    (run,) = find_runs()
    steps, losses = run.series("val_loss")
    assert run.status == "stopped"
    assert steps[-1] == run.summary.step
    assert validation_loss(tiny, "adapters") == pytest.approx(losses[-1], rel=1e-6)
    assert "--resume" in output.splitlines()[-1]


def test_run_without_validation_has_no_best_and_can_be_tested_later(tiny, tiny_args):
    (make_data("data") / "valid.jsonl").unlink()
    lora(*tiny_args, "--data", "data", "--iters", "2")
    lora("--model", tiny / "model", "--data", "data", "--test")
    (run,) = find_runs()
    assert run.status == "finished"
    assert run.best is None
    assert run.series("test_loss")[0].tolist() == [2]


def test_samples_work_with_gradient_checkpointing(tiny_args):
    flags = ["--grad-checkpoint", "--iters", "2", "--sample-max-tokens", "3"]
    lora(*tiny_args, *flags, "--sample-prompt", "a", "--sample-prompt", "b")
    (run,) = find_runs()
    assert [[step for step, _ in run.media(f"samples/{n}")] for n in (1, 2)] == [[0, 1, 2]] * 2


def test_data_that_mlx_lm_rejects_fails_the_run_in_one_line(tiny_args):
    (make_data("data") / "train.jsonl").write_text('{"question": 1}\n' * 4)
    output = lora(*tiny_args, "--data", "data", code=2).output
    assert "Unsupported data format" in output
    assert "Traceback" not in output
    assert find_runs()[0].status == "failed"
