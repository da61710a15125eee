"""A real file-size limit stands in for a full disk: writes tear and fail the same way."""

import errno
import fcntl
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

from mlx_report import Image, Protector, Reporter, Run, find_runs, get_resume_checkpoint
from mlx_report.cli import main
from tests.support import readback
from tests.support.processes import after_step, environment, lora, python, script
from tests.support.runs import Recording
from tests.support.tiny import same_weights

FILLING = """
    import resource
    import numpy as np
    from mlx_report import Image, Reporter
    room = resource.getrlimit(resource.RLIMIT_FSIZE)
    with Reporter("tensorboard") as reporter:
        for step in range(300):
            if step == 50:
                resource.setrlimit(resource.RLIMIT_FSIZE, (6000, room[1]))
            if step == 200 and sys.argv[1] == "frees":
                resource.setrlimit(resource.RLIMIT_FSIZE, room)
            reporter.log({"loss": step}, step)
            if step == 150:
                reporter.log({"noise": Image(np.random.rand(99, 99))}, step)
                reporter.flush()
"""


def test_a_full_disk_that_has_room_again_loses_nothing():
    result = python(FILLING, "frees")
    (run,) = find_runs()
    assert (run.status, run.series("loss")[1].tolist()) == ("finished", list(range(300)))
    assert [image.size for _, image in run.media("noise")] == [(99, 99)]
    assert result.stderr.count("cannot write to") == 1
    assert all(map(json.loads, (run.path / "journal-0.jsonl").read_text().splitlines()))
    assert main(["sync", "--report-to", "tensorboard"]) == 0
    assert readback.tensorboard(".") == readback.journal(run)


def test_a_disk_that_stays_full_says_what_is_lost():
    assert re.search(r"the last \d+ journal lines could not", python(FILLING, "stays").stderr)


def test_the_last_lines_go_to_another_disk_if_there_is_one(monkeypatch, caplog):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, Reporter(system_interval=None) as reporter:
        patch.setattr("os.write", full)
        reporter.log({"loss": 1}, 1)
    spare = Path(re.search(r"are in (\S+);", caplog.text)[1])
    with (reporter.path / "journal-0.jsonl").open("ab") as journal:
        journal.write(spare.read_bytes())
    spare.unlink()
    assert (Run(reporter.path).status, Run(reporter.path).summary.step) == ("finished", 1)


@pytest.mark.slow
def test_a_fine_tune_outlives_failed_saves(tiny_args):
    limit = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, ({}, r.RLIM_INFINITY))"
    setup = after_step(7, limit.format(10_000)) + after_step(
        15, limit.format("r.RLIM_INFINITY")
    ).replace("stock", "s2")
    output = lora(*tiny_args, setup=setup).output
    lora(*tiny_args, "--adapter-path", "whole")
    assert "cannot save the adapter of step 10" in output
    assert "cannot save the best" in output
    assert same_weights("whole", "adapters")
    assert list(Path("adapters").rglob("*.partial")) == []


def test_a_run_folder_that_is_deleted_comes_back(caplog):
    tracker = Recording()
    with Reporter(tracker, log_dir="adapters") as reporter:
        reporter.log({"loss": 1}, 1)
        shutil.rmtree("adapters")
        reporter.log({"loss": 2, "image": Image(np.ones((2, 2)))}, 2)
        reporter.flush()
        assert find_runs()[0].status == "running"
    (run,) = find_runs()
    assert (run.status, run.series("loss")[1].tolist()) == ("finished", [1, 2])
    assert (len(tracker.records), caplog.text.count("was removed")) == (2, 1)


def test_a_fine_tune_outlives_its_folder(tiny_args):
    lora(*tiny_args, setup=after_step(12, "__import__('shutil').rmtree('adapters')"))
    (run,) = find_runs()
    assert run.series("train_loss")[0].tolist() == [5, 10, 15, 20]
    assert Path("adapters/best/adapter_config.json").exists()


def test_an_unwritable_folder_is_an_error_at_the_start():
    Path("file").touch()
    with pytest.raises(OSError, match="file"):
        Reporter(log_dir="file/adapters").start()


def test_without_flock_a_run_is_still_known_to_be_live_or_dead(monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    code = """
        import fcntl
        def unsupported(*arguments):
            raise OSError(95, "Operation not supported")
        fcntl.flock = unsupported
        from mlx_report import Reporter
        Reporter().log({"a": 1})
        print(flush=True)
        input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script(code)], env=environment(), **pipes) as writer:
        writer.stdout.readline()
        assert find_runs()[0].status == "running"
        monkeypatch.setattr(fcntl, "flock", unsupported)
        assert find_runs()[0].status == "running"
        writer.kill()
    assert find_runs()[0].status == "crashed"


@pytest.mark.slow
def test_without_links_best_is_a_copy(tiny_args):
    setup = """
        import os
        def unsupported(*arguments, **options):
            raise OSError(95, "Operation not supported")
        os.symlink = os.link = unsupported
    """
    lora(*tiny_args, "--iters", "10", setup=setup)
    lora(*tiny_args, "--resume", setup=setup)
    assert not Path("adapters/best").is_symlink()
    assert same_weights("adapters/best", find_runs()[0].best.path)


def train_and_move(moves):
    """Train to a best step of 2. `moves` maps a step to what happens to the folder after it."""
    reporter = Reporter("tensorboard", log_dir="out")
    with Protector(nn.Linear(1, 1), optim.SGD(0.1), reporter, save_every=2) as protector:
        for step in protector.steps(8):
            reporter.log({"val_loss": abs(step - 2)}, step)
            if step in moves:
                moves[step]()
            reporter.log({"image": Image(np.full((2, 2), step / 8))}, step)


def rename(old, new):
    return lambda: Path(old).rename(new)


@pytest.mark.parametrize(
    "moves",
    [
        {1: rename("out", "keep")},
        {5: rename("out", "keep")},
        {8: rename("out", "keep")},
        {3: rename("out", "first"), 6: rename("first", "keep")},
    ],
    ids=["before the best", "after it", "in the last step", "twice"],
)
def test_a_run_follows_its_folder_when_that_is_renamed(moves):
    train_and_move(moves)
    assert len(find_runs()) == 1
    shutil.rmtree("out")
    (run,) = find_runs("keep")
    assert run.status == "finished"
    assert run.best.step == 2
    assert run.best.path is not None
    assert get_resume_checkpoint(run.path).name == "0000008"
    assert [step for step, _ in run.media("image")] == list(range(1, 9))


def test_a_run_that_is_moved_to_the_trash_comes_back_with_its_weights():
    train_and_move({5: rename("out", ".Trash")})
    shutil.rmtree(".Trash")
    (run,) = find_runs()
    assert run.status == "finished"
    assert run.best.path is not None


def test_without_links_a_moved_run_is_copied_back(monkeypatch):
    def unsupported(*arguments, **options):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(Path, "symlink_to", unsupported)
    train_and_move({5: rename("out", "keep")})
    (run,) = find_runs("out")
    assert run.status == "finished"
    assert run.best.path is not None


def test_a_run_that_is_moved_and_then_deleted_comes_back():
    train_and_move({3: rename("out", "keep"), 6: lambda: shutil.rmtree("keep")})
    (run,) = find_runs()
    assert run.status == "finished"
    assert run.series("val_loss")[0].tolist() == list(range(1, 9))


@pytest.mark.slow
def test_a_fine_tune_whose_folder_is_renamed_keeps_its_run_and_its_final_weights(tiny_args):
    lora(*tiny_args, setup=after_step(12, "os.rename('adapters', 'keep')"))
    (run,) = find_runs("keep")
    assert run.status == "finished"
    assert same_weights("adapters", get_resume_checkpoint(run.path))
