"""Interrupt runs with real signals, and check that resuming gives exactly the same run."""

import shlex
import shutil
import signal
from pathlib import Path

import pytest

from mlx_report import find_runs, get_resume_checkpoint
from tests.support import readback
from tests.support.processes import after_step, lora, start_lora
from tests.support.tiny import change_base, edit_json, same_weights

DEMANDING_CONFIG = """
lora_parameters: {rank: 4, scale: 10.0, dropout: 0.2}
lr_schedule: {name: cosine_decay, arguments: [1e-3, 20], warmup: 3}
grad_accumulation_steps: 3
val_batches: 1
iters: 41
steps_per_eval: 7
"""
REPEATABLE_KEYS = (
    "train_loss",
    "val_loss",
    "grad_norm",
    "learning_rate",
    "trained_tokens",
    "epoch",
)


@pytest.fixture(scope="module")
def arguments(tiny, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "c.yaml"
    config.write_text(DEMANDING_CONFIG)
    paths = ["--model", tiny / "model", "--data", tiny / "data", "-c", config]
    return [*paths, "--train", "--num-layers", "1", "--steps-per-report", "5", "--save-every", "10"]


@pytest.fixture(scope="module")
def uninterrupted(arguments, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    lora(*arguments, "--adapter-path", folder)
    return folder


def assert_same_run(uninterrupted):
    (expected,) = find_runs(uninterrupted)
    (run,) = find_runs("adapters")
    assert run.status == "finished"
    assert run.best.step == expected.best.step
    assert run.best.val_loss == expected.best.val_loss
    assert same_weights(uninterrupted, "adapters")
    assert same_weights(uninterrupted, "adapters", "0000030_adapters.safetensors")
    curves = readback.journal(run)
    expected_curves = readback.journal(expected)
    assert {key: curves[key] for key in REPEATABLE_KEYS} == {
        key: expected_curves[key] for key in REPEATABLE_KEYS
    }
    return run


def signal_code(number):
    """Return code that sends a signal to its own process."""
    return f"os.kill(os.getpid(), {int(number)})"


@pytest.mark.slow
@pytest.mark.parametrize(("number", "step", "saved"), [(2, 17, 18), (15, 32, 33), (1, 6, 6)])
def test_signal_saves_a_checkpoint_and_the_printed_command_resumes(
    number, step, saved, arguments, uninterrupted
):
    stopped = lora(*arguments, setup=after_step(step, signal_code(number)), code=128 + number)
    (run,) = find_runs()
    assert run.status == "interrupted"
    assert run.summary.step == saved
    assert same_weights(get_resume_checkpoint("adapters"), "adapters")
    command = shlex.split(stopped.output.partition("Resume with: ")[2])
    assert command[0] == "mlx_report.lora"
    lora(*command[1:])
    assert_same_run(uninterrupted)


@pytest.mark.slow
def test_after_kill_9_the_journal_and_the_trackers_have_one_curve(arguments, uninterrupted):
    arguments = [*arguments, "--report-to", "tensorboard", "--resume"]
    first = lora(*arguments, setup=after_step(28, signal_code(signal.SIGKILL)), code=-9)
    (run,) = find_runs()
    assert "nothing to resume" in first.output
    assert run.status == "crashed"
    assert run.series("train_loss")[0][-1] == 25
    assert "from step 21" in lora(*arguments, "--report-to", "tensorboard,wandb,swanlab").output
    readback.assert_trackers_match(assert_same_run(uninterrupted), "adapters")


@pytest.mark.slow
def test_damaged_checkpoint_falls_back_to_the_previous_one(arguments, uninterrupted):
    lora(*arguments, setup=after_step(35, signal_code(signal.SIGKILL)), code=-9)
    (get_resume_checkpoint("adapters") / "optimizer.safetensors").write_bytes(b"torn")
    assert get_resume_checkpoint("adapters").name == "0000021"
    lora(*arguments, "--resume")
    assert_same_run(uninterrupted)


def test_a_resume_never_loses_weights_that_it_rolls_back(arguments):
    lora(*arguments, setup=after_step(29, signal_code(signal.SIGKILL)), code=-9)
    before = {path: path.read_bytes() for path in Path("adapters").rglob("*.*") if path.is_file()}
    best = find_runs()[0].best
    unloadable = "import mlx_lm.lora; mlx_lm.lora.load = lambda *a, **k: open('gone')"
    lora(*arguments, "--resume", setup=unloadable, code=2)
    assert {path: path.read_bytes() for path in before} == before
    lora(*arguments, "--resume", "--iters", "22")
    kept = best.path.with_name(f"best-rolled-back-{best.step}") / "adapters.safetensors"
    assert kept.read_bytes() == before[best.path / "adapters.safetensors"]


def test_a_signal_in_the_last_step_skips_the_test_set(tiny_args):
    lora(*tiny_args, "--iters", "2", "--test", setup=after_step(2, signal_code(15)), code=143)
    assert find_runs()[0].series("test_loss")[1].tolist() == []
    assert Path("adapters/adapters.safetensors").exists()


def test_resuming_a_finished_run_changes_nothing(arguments, uninterrupted):
    shutil.copytree(uninterrupted, "adapters", symlinks=True)
    lora(*arguments, "--resume")
    assert_same_run(uninterrupted)


def test_a_second_ctrl_c_exits_at_once_even_inside_a_long_call(arguments):
    # A blocked signal's handler cannot run on the main thread, as in a long call into MLX.
    stuck = (
        "signal.pthread_sigmask(signal.SIG_BLOCK, [2]); print('stuck', flush=True); time.sleep(999)"
    )
    job = start_lora(*arguments, setup=after_step(2, stuck))
    job.wait_for("stuck")
    job.signal(signal.SIGINT)
    job.wait_for("stopping after this step")
    job.signal(signal.SIGINT)
    job.wait(130)
    assert find_runs()[0].status == "interrupted"
    assert not Path("adapters/adapters.safetensors").exists()


@pytest.mark.slow
def test_changed_settings_are_named_or_refused(tiny, tiny_args):
    shutil.copytree(tiny / "data", "moved")
    lora(*tiny_args, "--iters", "10")
    refused = lora(*tiny_args, "--resume", "--batch-size", "2", "--seed", "1", code=2).output
    assert "cannot resume with changed batch_size (4 -> 2), seed (0 -> 1)" in refused
    named = lora(*tiny_args, "--resume", "--learning-rate", "0.5e-3", "--data", "moved").output
    assert "changed iters (10 -> 20), learning_rate (0.001 -> 0.0005)\n" in named
    (run,) = find_runs()
    assert run.series("learning_rate")[1] == pytest.approx([1e-3, 1e-3, 5e-4, 5e-4])
    with Path("moved/train.jsonl").open("a") as file:
        file.write(Path("moved/valid.jsonl").read_text())
    assert (
        "data_fingerprint.train" in lora(*tiny_args, "--resume", "--data", "moved", code=2).output
    )


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "muon", "sgd", "adafactor"])
def test_every_optimizer_resumes_exactly(optimizer, tiny_args):
    # Uncompiled, since each optimizer's kernels would take g++ a quarter of a minute.
    arguments = [*tiny_args, "--optimizer", optimizer]
    uncompiled = {"MLX_DISABLE_COMPILE": "1"}
    lora(*arguments, "--iters", "6", "--adapter-path", "whole", **uncompiled)
    lora(*arguments, "--iters", "6", setup=after_step(3, signal_code(15)), code=143, **uncompiled)
    lora(*arguments, "--iters", "6", "--resume", **uncompiled)
    assert same_weights("whole", "adapters")


@pytest.mark.slow
@pytest.mark.parametrize("part", ["weights", "configuration", "chat template"])
def test_another_base_is_refused_and_the_run_stays_as_it_was(part, tiny, tiny_args):
    flags = [*tiny_args, "--model", shutil.copytree(tiny / "model", "model")]
    lora(*flags, "--iters", "2")
    journal = next(Path().rglob("journal-0.jsonl"))
    before = journal.read_bytes()
    change_base(part)
    assert f"changed {part} of the base" in lora(*flags, "--resume", code=2).output
    assert journal.read_bytes() == before
    shutil.rmtree("model")
    shutil.copytree(tiny / "model", "model")
    edit_json("model/config.json", _name_or_path="/elsewhere", transformers_version="9")
    lora(*flags, "--resume", "--iters", "3")
