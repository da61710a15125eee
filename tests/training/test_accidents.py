"""Everyday accidents, which must lose nothing that plain mlx-lm would have kept."""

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
def finished_run_template(tiny_args, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "adapters"
    lora(*tiny_args, "--adapter-path", folder)
    return folder


@pytest.fixture
def finished_run(finished_run_template):
    """Copy a finished run to `adapters`, and return the untouched original."""
    shutil.copytree(finished_run_template, "adapters")
    return finished_run_template


def read_top_level_files(folder="adapters"):
    """Return the contents of the top-level files and of `best/`, by relative path."""
    paths = [*Path(folder).glob("*.*"), *Path(folder).glob("best/*")]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def run_suggested_command(output, lead):
    """Run the command that a message gives after `lead`."""
    command = shlex.split(output.partition(lead)[2].splitlines()[0])
    assert command[0] == "mlx_report"
    return Job("mlx_report.cli", command[1:]).wait().output


@pytest.mark.slow
def test_interrupted_rerun_changes_nothing_and_resume_picks_the_first_run(finished_run, tiny_args):
    repeat = [*tiny_args, "--learning-rate", "2e-3"]
    output = lora(*repeat, setup=after_step(1, CTRL_C), code=130).output
    assert read_top_level_files() == read_top_level_files(finished_run)
    first, accident = find_runs()
    resumed = lora(*tiny_args, "--resume").output
    assert f"Resuming run {first.id}" in resumed
    assert f"resume {accident.path}" in resumed
    assert same_weights(finished_run, "adapters")

    run_suggested_command(output, "Resume with: ")
    lora(*repeat, "--adapter-path", "whole")
    assert same_weights("whole", "adapters")
    assert same_weights("whole/best", "adapters/best")


def test_diverged_rerun_leaves_the_top_level_files_unchanged(finished_run, tiny_args):
    lora(*tiny_args, "--learning-rate", "1e38", code=1)
    assert read_top_level_files() == read_top_level_files(finished_run)


def test_run_without_validation_removes_an_older_top_level_best(finished_run, tiny_args):
    (make_data("data") / "valid.jsonl").unlink()
    lora(*tiny_args, "--data", "data", "--iters", "2")
    assert not Path("adapters/best").exists()
    assert same_weights(finished_run / "best", find_runs()[0].best.path)


def test_best_folder_of_a_deleted_run_is_backed_up(finished_run, tiny_args):
    shutil.rmtree("adapters/runs")
    lora(*tiny_args, "--iters", "2")
    (backup,) = Path("adapters").glob("best-before-*")
    assert same_weights(finished_run / "best", backup)


@pytest.mark.parametrize("move", [shutil.copytree, shutil.move])
def test_a_copied_or_renamed_run_does_not_confuse_the_resume(move, finished_run, tiny_args):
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
        assert run.status == "stopped"
        assert run.summary.step == 9


@pytest.mark.slow
@pytest.mark.parametrize("case", ["stock's", "stock's over ours", "damaged", "no checkpoints"])
def test_resume_refuses_where_starting_afresh_would_overwrite(case, finished_run, tiny_args):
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
    before = read_top_level_files()
    refusal = lora(*tiny_args, "--resume", code=2).output
    assert read_top_level_files() == before
    advice = shlex.split(refusal.partition(", pass ")[2].partition(" instead")[0])
    lora(*tiny_args, *advice, "--adapter-path", "onwards", "--iters", "1")
    continued_initial_loss = find_runs("onwards")[0].series("val_loss")[1][0]
    untrained_loss = find_runs(finished_run)[0].series("val_loss")[1][0]
    assert continued_initial_loss < untrained_loss


def test_resuming_a_chosen_run_keeps_another_programs_weights(finished_run, tiny_args):
    stock_lora(*tiny_args, "--iters", "3")
    mlx_lm_files = read_top_level_files()
    run_suggested_command(lora(*tiny_args, "--resume", code=2).output, "own checkpoint: ")
    (backup,) = Path("adapters").glob("before-*")
    assert read_top_level_files(backup).items() <= mlx_lm_files.items()
    assert len(read_top_level_files(backup)) == 2
    assert same_weights(finished_run, "adapters")


def test_interrupted_run_is_not_resumed_in_place_of_a_version_0_1_run(tiny, tiny_args):
    shutil.copytree(processes.ROOT / "tests/.checkpoint_0_1", "adapters", symlinks=True)
    lora(*tiny_args, setup=after_step(1, CTRL_C), code=130)
    assert "cannot resume with changed" in lora(*tiny_args, "--resume", code=2).output


def test_diverged_run_with_only_initial_best_weights_does_not_own_the_folder(tiny_args):
    lora(*tiny_args, "--learning-rate", "1e38", code=1)
    lora(*tiny_args, setup=after_step(1, CTRL_C), code=130)
    assert Path("adapters/adapters.safetensors").exists()


def test_a_project_that_was_moved_resumes_from_anywhere(finished_run, tiny, tiny_args, monkeypatch):
    shutil.copytree(tiny, "project")
    with monkeypatch.context() as inside:
        inside.chdir("project")
        relative = ["--model", "model", "--data", "data"]
        lora(*tiny_args, *relative, setup=after_step(3, CTRL_C), code=130)
    Path("project").rename("moved")
    output = Job("mlx_report.cli", ["resume", "moved/adapters"]).wait().output
    assert "Loading moved/model" in output
    assert "Weights: moved/adapters/best" in output
    assert same_weights(finished_run, "moved/adapters")


def test_full_disk_deletes_files_of_earlier_runs_but_keeps_their_best_weights(
    finished_run, tiny_args
):
    stats = [path.stat() for path in Path("adapters").rglob("*.safetensors")]
    sizes_by_inode = {stat.st_ino: stat.st_size for stat in stats}
    lora(
        *tiny_args, "--seed", "1", setup=small_disk("adapters", sum(sizes_by_inode.values()) + 9000)
    )
    earlier, later = find_runs()
    assert later.status == "finished"
    assert same_weights(finished_run / "best", earlier.best.path)
    assert not same_weights(finished_run, "adapters")


def test_a_drive_that_reports_no_free_space_but_takes_writes_loses_nothing(
    finished_run, monkeypatch
):
    before = set(Path("adapters").rglob("*"))
    usage = shutil.disk_usage(".")._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    make_room_to_start(Path("adapters"))
    assert set(Path("adapters").rglob("*")) == before


def test_full_disk_deletes_only_as_much_as_a_new_run_needs(finished_run, monkeypatch):
    older, newer = sorted(Path("adapters").glob("runs/*/checkpoints/*"))

    def write_bytes(path, data):
        if older.exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    make_room_to_start(Path("adapters"))
    assert not older.exists()
    assert newer.exists()


def test_resume_refuses_a_replaced_base_model(tiny, tiny_args):
    weights = shutil.copytree(tiny / "model", Path("model")) / "model.safetensors"
    lora(*tiny_args, "--model", "model", "--iters", "2")
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    refusal = lora(*tiny_args, "--model", "model", "--resume", code=2).output
    assert "changed weights of the base model" in refusal


@pytest.mark.slow
def test_after_a_change_of_validation_the_best_is_scored_again(tiny, tiny_args):
    shutil.copytree(tiny / "model", "model")
    data = make_data("data")  # Its four validation batches differ enough for one to be lucky.
    frozen = [*tiny_args, "--data", data, "--learning-rate", "0", "--steps-per-eval", "1"]
    lora(*frozen, "--val-batches", "1", "--iters", "10", "--stock-validation")
    lucky = find_runs()[0].best
    lora(*frozen, "--val-batches", "-1", "--iters", "12", "--learning-rate", "1e-7", "--resume")
    best = find_runs()[0].best
    assert lucky.val_loss < best.val_loss
    assert best.step == 12
    assert validation_loss(Path(), "adapters/best") == pytest.approx(best.val_loss, rel=1e-6)


def test_an_archive_of_best_has_the_weights(finished_run):
    with tarfile.open("best.tar", "w") as archive:
        archive.add("adapters/best")
        assert archive.getmember("adapters/best/adapters.safetensors").size > 10_000


def test_second_launcher_in_the_same_folder_is_refused(tiny_args):
    waiting = "print('waiting', flush=True); time.sleep(999)"
    first = start_lora(*tiny_args, setup=after_step(1, waiting))
    first.wait_for("waiting")
    try:
        assert "adapters is in use" in lora(*tiny_args, code=2).output
    finally:
        first.signal(signal.SIGKILL)
        first.wait(-9)
    assert len(find_runs()) == 1


@pytest.mark.slow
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
    assert run.status == "finished"
    assert same_weights("stock", "adapters")
    steps, losses = run.series("train_loss")
    (note,) = (
        finding
        for finding in diagnose_run(run)
        if finding.alarm or finding.kind == "non_finite_loss"
    )
    assert note.kind == "non_finite_loss"
    assert note.step == steps[np.isnan(losses)][0]


@pytest.mark.slow
def test_training_succeeds_on_a_disk_that_only_just_fits_plain_mlx_lm(tiny_args):
    flags = [*tiny_args, "--num-layers", "2"]
    stock_lora(*flags, "--adapter-path", "stock")
    weights_bytes = Path("stock/adapters.safetensors").stat().st_size
    output = lora(*flags, setup=small_disk("adapters", 8 * weights_bytes)).output
    assert "to make room for the weights" in output
    for name in ("adapters.safetensors", "0000020_adapters.safetensors"):
        assert same_weights("stock", "adapters", name)


@pytest.mark.slow
def test_bad_row_that_is_never_drawn_does_not_stop_training(tiny_args):
    for split in ("train", "valid"):
        make_data("source", train=64, valid=16)
        rows = Path(f"source/{split}.jsonl").read_text()
        Path("data").mkdir(exist_ok=True)
        Path(f"data/{split}.jsonl").write_text(rows + '{"a": 1, "b": 2}\n')
    stock_lora(*tiny_args, "--data", "data", "--adapter-path", "stock")
    lora(*tiny_args, "--data", "data")
    assert same_weights("stock", "adapters")


@pytest.mark.slow
def test_a_signal_that_was_ignored_stays_ignored(tiny_args):
    ignored = "\n        import signal; signal.signal(2, signal.SIG_IGN)"
    lora(*tiny_args, setup=ignored + after_step(3, CTRL_C))
    assert find_runs()[0].status == "finished"


def test_quickly_repeated_signal_counts_as_one(tiny_args):
    long_echo_window = (
        "\n        from mlx_report.callbacks.protection import signals; signals.ECHO_SECONDS = 999"
    )
    twice = after_step(3, f"{CTRL_C}; time.sleep(0.01); {CTRL_C}")
    lora(*tiny_args, setup=long_echo_window + twice, code=130)
    assert Path("adapters/adapters.safetensors").exists()


@pytest.mark.slow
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
    assert Path("code").read_text() == "0\n"
    assert find_runs()[0].status == "finished"


@pytest.mark.parametrize(("folder", "step"), [("adapters", 20), ("adapters/best", None)])
def test_testing_only_logs_to_the_run_that_made_the_weights(folder, step, finished_run, tiny):
    (before,) = find_runs()
    files = {*Path("adapters").rglob("*")}
    seconds = before.summary.seconds
    step = step or before.best.step
    paths = ["--model", tiny / "model", "--data", tiny / "data", "--adapter-path", folder]
    output = lora(*paths, "--test").output
    (run,) = find_runs()
    steps, losses = run.series("test_loss")
    added = {*Path("adapters").rglob("*")} - files
    assert steps.tolist() == [step]
    assert added == set()
    assert f"Test loss {losses[0]:.3f}" in output
    assert run.status == "finished"
    assert run.summary.seconds == pytest.approx(seconds, abs=60)


def test_testing_only_works_in_a_read_only_folder(finished_run, tiny):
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
    assert "Test loss" in output
    assert "cannot save the result" in output


@pytest.mark.slow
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
def test_odd_settings_that_mlx_lm_accepts_give_the_same_weights(yaml, tiny):
    Path("c.yaml").write_text(yaml)
    flags = ["--model", tiny / "model", "--data", tiny / "data", "--train", "-c", "c.yaml"]
    flags += ["--num-layers", "1", "--iters", "4"]
    stock_lora(*flags, "--adapter-path", "stock")
    output = lora(*flags).output
    assert same_weights("stock", "adapters")
    assert ('mask_prompt: "false" is read as true' in output) == ("mask_prompt" in yaml)
