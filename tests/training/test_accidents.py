"""Ordinary mishaps that must cost nothing that they would not cost under stock mlx-lm."""

import errno
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from mlx_report import find_runs
from mlx_report.analysis.findings.rules import diagnose_run
from mlx_report.training.adapter_folder import make_room_to_start
from tests.support import processes
from tests.support.processes import Job, after_step, lora, small_disk, start_lora, stock_lora
from tests.support.tiny import make_data, same_weights, validation_loss

CTRL_C = "os.kill(os.getpid(), 2)"
KILL = "os.kill(os.getpid(), 9)"


@pytest.fixture(scope="module")
def finished_once(tiny_args, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "adapters"
    lora(*tiny_args, "--adapter-path", folder)
    return folder


@pytest.fixture
def finished(finished_once):
    """A finished run in `adapters`. It is also an untouched copy to compare with."""
    shutil.copytree(finished_once, "adapters")
    return finished_once


def top(folder="adapters"):
    paths = [*Path(folder).glob("*.*"), *Path(folder).glob("best/*")]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def follow(output, lead):
    """Run the command that a message gives after `lead`."""
    command = shlex.split(output.partition(lead)[2].splitlines()[0])
    assert command[0] == "mlx_report"
    return Job("mlx_report.cli", command[1:]).wait().output


def test_a_repeat_that_is_interrupted_changes_nothing_and_is_not_what_resumes(finished, tiny_args):
    repeat = [*tiny_args, "--learning-rate", "2e-3"]
    output = lora(*repeat, setup=after_step(1, CTRL_C), code=130).output
    assert top() == top(finished)
    first, accident = find_runs()
    resumed = lora(*tiny_args, "--resume").output
    assert f"Resuming run {first.id}" in resumed and f"resume {accident.path}" in resumed
    assert same_weights(finished, "adapters")

    follow(output, "Resume with: ")
    lora(*repeat, "--adapter-path", "whole")
    assert same_weights("whole", "adapters") and same_weights("whole/best", "adapters/best")


def test_a_repeat_that_diverges_leaves_best_alone(finished, tiny_args):
    lora(*tiny_args, "--learning-rate", "1e38", code=1)
    assert top() == top(finished)


def test_a_run_without_validation_does_not_stand_beside_an_older_best(finished, tiny_args):
    (make_data("data") / "valid.jsonl").unlink()
    lora(*tiny_args, "--data", "data", "--iters", "2")
    assert not Path("adapters/best").exists()
    assert same_weights(finished / "best", find_runs()[0].best.path)


def test_a_best_whose_run_was_deleted_is_moved_aside(finished, tiny_args):
    shutil.rmtree("adapters/runs")
    lora(*tiny_args, "--iters", "2")
    (aside,) = Path("adapters").glob("best-before-*")
    assert same_weights(finished / "best", aside)


@pytest.mark.parametrize("move", [shutil.copytree, shutil.move])
def test_a_copied_or_renamed_run_does_not_confuse_the_resume(move, finished, tiny_args):
    (owner,) = find_runs()
    lora(*tiny_args, setup=after_step(1, CTRL_C), code=130)
    move(find_runs()[1].path, "adapters/runs/zzz")
    shutil.copytree(owner.path, "adapters/runs/zzz copy")
    assert f"Resuming run {owner.id} from step 20" in lora(*tiny_args, "--resume").output


def test_an_early_stopped_run_stays_stopped_under_a_restart_script(tiny_args):
    flags = ["--learning-rate", "0", "--iters", "500", "--early-stop", "1", "--resume"]
    for _ in range(2):
        assert "Resume with" not in lora(*tiny_args, *flags).output
        (run,) = find_runs()
        assert (run.status, run.summary.step) == ("stopped", 9)


@pytest.mark.parametrize("case", ["stock's", "stock's over ours", "damaged", "no checkpoints"])
def test_resume_refuses_where_starting_afresh_would_overwrite(case, finished, tiny_args):
    if case == "damaged":
        for path in Path("adapters/runs").glob("*/checkpoints/*/adapters.safetensors"):
            path.write_bytes(path.read_bytes()[:-4096] + bytes(4096))
    elif case == "no checkpoints":
        lora(*tiny_args, "--iters", "12", "--no-checkpoints")
        assert not (find_runs()[-1].path / "checkpoints").exists()
    else:
        if case == "stock's":
            shutil.rmtree("adapters")
        stock_lora(*tiny_args, "--iters", "3")
    before = top()
    refusal = lora(*tiny_args, "--resume", code=2).output
    assert top() == before
    advice = shlex.split(refusal.partition(", put ")[2].partition(" in place")[0])
    lora(*tiny_args, *advice, "--adapter-path", "onwards", "--iters", "1")
    assert (
        find_runs("onwards")[0].series("val_loss")[1][0]
        < find_runs(finished)[0].series("val_loss")[1][0]
    )


def test_resuming_a_chosen_run_keeps_another_programs_weights(finished, tiny_args):
    stock_lora(*tiny_args, "--iters", "3")
    stocks = top()
    follow(lora(*tiny_args, "--resume", code=2).output, "own checkpoint: ")
    (aside,) = Path("adapters").glob("before-*")
    assert top(aside).items() <= stocks.items() and len(top(aside)) == 2
    assert same_weights(finished, "adapters")


def test_an_accident_in_a_folder_of_version_0_1_is_not_what_resumes(tiny, tiny_args):
    shutil.copytree(processes.ROOT / "tests/.checkpoint_0_1", "adapters", symlinks=True)
    lora(*tiny_args, setup=after_step(1, CTRL_C), code=130)
    assert "cannot resume with changed" in lora(*tiny_args, "--resume", code=2).output


def test_the_untrained_best_of_a_diverged_run_does_not_hold_the_folder(tiny_args):
    lora(*tiny_args, "--learning-rate", "1e38", code=1)
    lora(*tiny_args, setup=after_step(1, CTRL_C), code=130)
    assert Path("adapters/adapters.safetensors").exists()


def test_a_project_that_was_moved_resumes_from_anywhere(finished, tiny, tiny_args, monkeypatch):
    shutil.copytree(tiny, "project")
    with monkeypatch.context() as inside:
        inside.chdir("project")
        relative = ["--model", "model", "--data", "data"]
        lora(*tiny_args, *relative, setup=after_step(3, CTRL_C), code=130)
    Path("project").rename("moved")
    output = Job("mlx_report.cli", ["resume", "moved/adapters"]).wait().output
    assert "Loading moved/model" in output and "Weights: moved/adapters/best" in output
    assert same_weights(finished, "moved/adapters")


def test_earlier_runs_files_make_way_too(finished, tiny_args):
    files = {f.stat().st_ino: f.stat().st_size for f in Path("adapters").rglob("*.safetensors")}
    lora(*tiny_args, "--seed", "1", setup=small_disk("adapters", sum(files.values()) + 9000))
    earlier, later = find_runs()
    assert later.status == "finished" and same_weights(finished / "best", earlier.best.path)
    assert not same_weights(finished, "adapters")


def test_a_drive_that_reports_no_free_space_but_takes_writes_loses_nothing(finished, monkeypatch):
    before = set(Path("adapters").rglob("*"))
    usage = shutil.disk_usage(".")._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    make_room_to_start(Path("adapters"))
    assert set(Path("adapters").rglob("*")) == before


def test_a_full_disk_gives_up_only_what_a_new_run_needs(finished, monkeypatch):
    older, newer = sorted(Path("adapters").glob("runs/*/checkpoints/*"))

    def write_bytes(path, data):
        if older.exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    make_room_to_start(Path("adapters"))
    assert not older.exists()
    assert newer.exists()


def test_a_base_model_that_was_replaced_is_noticed(tiny, tiny_args):
    weights = shutil.copytree(tiny / "model", Path("model")) / "model.safetensors"
    lora(*tiny_args, "--model", "model", "--iters", "2")
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    refusal = lora(*tiny_args, "--model", "model", "--resume", code=2).output
    assert "changed weights of the base model" in refusal


def test_after_a_change_of_validation_the_best_is_scored_again(tiny, tiny_args):
    shutil.copytree(tiny / "model", "model")
    data = make_data("data")  # Its four validation batches differ enough for one to be lucky.
    frozen = [*tiny_args, "--data", data, "--learning-rate", "0", "--steps-per-eval", "1"]
    lora(*frozen, "--val-batches", "1", "--iters", "10", "--stock-validation")
    lucky = find_runs()[0].best
    lora(*frozen, "--val-batches", "-1", "--iters", "12", "--learning-rate", "1e-7", "--resume")
    best = find_runs()[0].best
    assert lucky.val_loss < best.val_loss and best.step == 12
    assert validation_loss(Path(), "adapters/best") == pytest.approx(best.val_loss, rel=1e-6)


def test_an_archive_of_best_has_the_weights(finished):
    with tarfile.open("best.tar", "w") as archive:
        archive.add("adapters/best")
        assert archive.getmember("adapters/best/adapters.safetensors").size > 10_000


def test_a_second_launcher_on_a_path_in_use_is_told_so(tiny_args):
    waiting = "print('waiting', flush=True); time.sleep(999)"
    first = start_lora(*tiny_args, setup=after_step(1, waiting))
    first.wait_for("waiting")
    try:
        assert "adapters is in use" in lora(*tiny_args, code=2).output
    finally:
        first.signal(signal.SIGKILL)
        first.wait(-9)
    assert len(find_runs()) == 1


def test_a_nan_loss_with_finite_gradients_is_recorded_and_training_goes_on(tiny_args):
    sometimes_nan = """
        import mlx.core as mx
        from mlx_lm.tuner import trainer
        def loss(model, batch, lengths):
            value, tokens = trainer.default_loss(model, batch, lengths)
            is_bad = (batch.sum() % 5 == 0) & model.training
            return value + mx.where(is_bad, float("nan"), 0), tokens
        stock, defaults = trainer.default_loss, trainer.train.__defaults__
        trainer.train.__defaults__ = tuple(loss if d is stock else d for d in defaults)
    """
    options = {"setup": sometimes_nan, "MLX_DISABLE_COMPILE": "1"}
    Job("mlx_lm.lora", [*tiny_args, "--adapter-path", "stock"], **options).wait()
    lora(*tiny_args, **options)
    (run,) = find_runs()
    assert run.status == "finished" and same_weights("stock", "adapters")
    steps, losses = run.series("train_loss")
    (note,) = (each for each in diagnose_run(run) if each.alarm or each.kind == "non_finite_loss")
    assert (note.kind, note.step) == ("non_finite_loss", steps[np.isnan(losses)][0])


def test_on_a_disk_where_stock_fits_our_files_make_way(tiny_args):
    flags = [*tiny_args, "--num-layers", "2"]
    stock_lora(*flags, "--adapter-path", "stock")
    one = Path("stock/adapters.safetensors").stat().st_size
    output = lora(*flags, setup=small_disk("adapters", 8 * one)).output
    assert "makes way for the weights" in output
    for name in ("adapters.safetensors", "0000020_adapters.safetensors"):
        assert same_weights("stock", "adapters", name)


def test_a_bad_row_that_is_never_drawn_ends_nothing(tiny_args):
    for split in ("train", "valid"):
        make_data("source", train=64, valid=16)
        rows = Path(f"source/{split}.jsonl").read_text()
        Path("data").mkdir(exist_ok=True)
        Path(f"data/{split}.jsonl").write_text(rows + '{"a": 1, "b": 2}\n')
    stock_lora(*tiny_args, "--data", "data", "--adapter-path", "stock")
    lora(*tiny_args, "--data", "data")
    assert same_weights("stock", "adapters")


def test_a_signal_that_was_ignored_stays_ignored(tiny_args):
    ignored = "\n        import signal; signal.signal(2, signal.SIG_IGN)"
    lora(*tiny_args, setup=ignored + after_step(3, CTRL_C))
    assert find_runs()[0].status == "finished"


def test_a_signal_and_its_echo_are_one_request(tiny_args):
    patient = (
        "\n        from mlx_report.callbacks.protection import signals; signals.ECHO_SECONDS = 999"
    )
    twice = after_step(3, f"{CTRL_C}; time.sleep(0.01); {CTRL_C}")
    lora(*tiny_args, setup=patient + twice, code=130)
    assert Path("adapters/adapters.safetensors").exists()


@pytest.mark.parametrize("redirection", [">&-", "| true", "2>&1 | true"])
def test_a_closed_or_broken_output_does_not_fail_a_finished_run(redirection, tiny_args):
    program = processes.script("""
        sys.modules.update(wandb=None, swanlab=None)  # mlx-lm would spend seconds importing them.
        from mlx_report.cli import lora
        sys.exit(lora())
    """)
    command = shlex.join([sys.executable, str(program), *tiny_args, "--iters", "2"])
    subprocess.run(
        ["sh", "-c", f"({command}; echo $? > code) {redirection}"], env=processes.environment()
    )
    assert (Path("code").read_text(), find_runs()[0].status) == ("0\n", "finished")


@pytest.mark.parametrize(("folder", "step"), [("adapters", 20), ("adapters/best", None)])
def test_a_test_alone_belongs_to_the_run_that_made_the_weights(folder, step, finished, tiny):
    (before,), files = find_runs(), {*Path("adapters").rglob("*")}
    seconds, step = before.summary.seconds, step or before.best.step
    paths = ["--model", tiny / "model", "--data", tiny / "data", "--adapter-path", folder]
    output = lora(*paths, "--test").output
    (run,) = find_runs()
    (steps, losses), added = run.series("test_loss"), {*Path("adapters").rglob("*")} - files
    assert (steps.tolist(), added) == ([step], set()) and f"Test loss {losses[0]:.3f}" in output
    assert (run.status, run.summary.seconds) == ("finished", pytest.approx(seconds, abs=60))


def test_a_test_alone_works_on_a_folder_that_cannot_be_written(finished, tiny):
    read_only = """
        import os
        stock = os.open
        def refusing(path, flags, *rest, **options):
            if "adapters" in str(path) and flags & (os.O_RDWR | os.O_WRONLY):
                raise OSError(30, "Read-only file system", str(path))
            return stock(path, flags, *rest, **options)
        os.open = refusing
    """
    output = lora(
        "--model", tiny / "model", "--data", tiny / "data", "--test", setup=read_only
    ).output
    assert "Test loss" in output and "the result is not kept" in output


@pytest.mark.parametrize(
    "yaml",
    [
        "test: false\ntest_batches: 0",
        "model: {name: elsewhere}",
        "early_stop: false\nresume: ''\nrun_name: {a: 1}",
        "steps_per_eval: -1\nsave_every: -2\nsteps_per_report: -2",
        "mask_prompt: 'false'",
        "val_batches: -2\nclear_cache_threshold: [1]",
    ],
)
def test_settings_that_stock_takes_give_stocks_weights(yaml, tiny):
    Path("c.yaml").write_text(yaml)
    flags = ["--model", tiny / "model", "--data", tiny / "data", "--train", "-c", "c.yaml"]
    flags += ["--num-layers", "1", "--iters", "4"]
    stock_lora(*flags, "--adapter-path", "stock")
    output = lora(*flags).output
    assert same_weights("stock", "adapters")
    assert ('reads mask_prompt: "false" as true' in output) == ("mask_prompt" in yaml)
