"""Where a Mac differs from Linux. Each difference is injected, so none of this needs a Mac."""

import fcntl
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from mlx_report import Reporter, find_runs, get_resume_checkpoint
from mlx_report.utils.system.environment import describe_environment
from mlx_report.utils.system.mac import keep_awake
from tests.support.processes import ROOT, Job, after_step, lora, run, wait_for
from tests.support.tiny import same_weights


@pytest.fixture
def program(monkeypatch):
    """Puts a shell script first on the path."""
    Path("bin").mkdir()
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")

    def make(name, script):
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)

    return make


def test_no_probe_can_end_a_run(monkeypatch):
    def broken(*arguments):
        raise RuntimeError("host_statistics64 failed")

    for name in ("virtual_memory", "swap_memory", "sensors_battery", "Process"):
        monkeypatch.setattr(psutil, name, broken)
    with Reporter() as reporter:
        reporter.log({"loss": 1}, 1)
        assert find_runs()[0].status == "running"
    assert (find_runs()[0].status, find_runs()[0].environment["memory_gb"]) == ("finished", None)


def test_nothing_forks_the_training_process(tiny_args):
    subprocess.run(["git", "init", "-q"], check=True)
    no_fork = """
        import os, platform, subprocess
        def fork(*arguments):
            os._exit(99)
        os.fork = subprocess._fork_exec = fork
        platform.uname.__globals__["_uname_cache"] = None
    """
    lora(*tiny_args, "--iters", "2", "--report-to", "tensorboard", setup=no_fork)
    assert find_runs()[0].status == "finished"


@pytest.mark.parametrize(
    ("in_repository", "has_tools", "called"),
    [(False, True, False), (True, False, False), (True, True, True)],
)
def test_git_is_called_only_where_it_opens_no_dialog(
    in_repository, has_tools, called, program, monkeypatch
):
    program("git", "touch called; echo abc")
    program("xcode-select", "echo /Library/Developer" if has_tools else "exit 2")
    if in_repository:
        Path(".git").mkdir()
    monkeypatch.setattr(sys, "platform", "darwin")
    assert (describe_environment()["git_commit"] == "abc") == Path("called").exists() == called


def test_caffeinate_keeps_the_mac_awake_for_the_block_and_no_longer(program, monkeypatch):
    program("caffeinate", 'echo $$ "$@" > draft; mv draft asked; exec sleep 999')
    monkeypatch.setattr(sys, "platform", "darwin")
    with keep_awake():
        wait_for(Path("asked").exists)
    pid, *arguments = Path("asked").read_text().split()
    assert arguments == ["-i", "-w", str(os.getpid())] and not psutil.pid_exists(int(pid))


@pytest.mark.parametrize(("flags", "awake"), [([], True), (["--allow-sleep"], False)])
def test_the_launcher_stays_awake_unless_told_not_to(flags, awake, tiny_args):
    on_a_mac = """
        import types
        from mlx_report.utils.system import mac as awake, subprocesses
        awake.sys = types.SimpleNamespace(platform="darwin")
        awake.start_process = lambda *words, **to: print(words[0]) or subprocesses.start_process("true", **to)
    """
    assert (
        "caffeinate" in lora(*tiny_args, "--iters", "1", *flags, setup=on_a_mac).output
    ) == awake


@pytest.mark.parametrize("supported", [True, False])
def test_a_flush_reaches_the_drive_or_falls_back(supported, monkeypatch):
    calls = []

    def full_sync(descriptor, command):
        calls.append(command)
        if not supported:
            raise OSError(45, "Operation not supported")

    with Reporter() as reporter:
        monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        monkeypatch.setattr(fcntl, "fcntl", full_sync)
        monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
        reporter.flush()
        assert calls == ([51] if supported else [51, "fsync"])


def test_finders_files_come_and_go(tiny_args):
    finder = """
        from pathlib import Path
        from mlx_report.callbacks.protection import checkpoints
        stock = checkpoints.write_manifest
        def write_manifest(folder, step):
            for name in (".DS_Store", "._adapters.safetensors"):
                (folder / name).write_text("Finder")
            stock(folder, step)
        checkpoints.write_manifest = write_manifest
    """
    lora(*tiny_args, "--iters", "10", setup=finder)
    for path in [*Path("adapters").rglob("*")]:
        if path.name.startswith("."):
            path.unlink()
        else:
            path.with_name(f"._{path.name}").write_text("Finder")
    assert get_resume_checkpoint("adapters").name == "0000010"
    assert "from step 10" in lora(*tiny_args, "--resume").output
    assert [each.status for each in find_runs()] == ["finished"]


def test_a_live_journal_is_not_itself_locked_so_that_a_share_lets_others_read_it():
    with Reporter() as reporter, (reporter.path / "journal-0.jsonl").open() as journal:
        fcntl.flock(journal, fcntl.LOCK_SH | fcntl.LOCK_NB)
        assert find_runs()[0].status == "running"


def test_a_writer_of_version_0_1_is_still_seen_and_respected():
    with Reporter() as reporter:
        pass
    with (reporter.path / "journal-0.jsonl").open("a") as journal:
        fcntl.flock(journal, fcntl.LOCK_EX)
        print('{"event": "start", "time": 1, "locked": true}', file=journal, flush=True)
        assert find_runs()[0].status == "running"
        with pytest.raises(ValueError, match="still writing"):
            Reporter().start(resume=reporter.path.name)


def test_the_advice_after_metal_runs_out_of_memory_can_be_followed(tiny_args):
    error = "[METAL] Command buffer execution failed: Insufficient Memory (00000008)"
    output = lora(*tiny_args, setup=after_step(13, f"raise RuntimeError({error!r})"), code=1).output
    assert "Metal ran out of memory" in output
    advice = shlex.split(next(line for line in output.splitlines() if "mlx_report resume" in line))
    assert advice[-1] == "--grad-checkpoint"
    Job("mlx_report.cli", advice[1:]).wait()
    lora(*tiny_args, "--adapter-path", "whole", "--grad-checkpoint")
    assert find_runs("adapters")[0].status == "finished" and same_weights("whole", "adapters")


def make_venv(*pythons):
    return run("sh", ROOT / ".ci/make-venv", "env", *pythons, check=False)


def test_without_a_fit_python_make_says_what_to_install_and_leaves_nothing(program):
    program("python3.9", "exit 1")
    result = make_venv("python3.9")
    assert result.returncode == 1 and "brew install python" in result.stderr
    assert not Path("env").exists()


def test_make_passes_over_an_old_python_and_replaces_a_broken_environment(program):
    program("python3", "exit 1")
    program("python3.13", f'exec {shlex.quote(sys.executable)} "$@"')
    Path("env/bin").mkdir(parents=True)
    Path("env/pyvenv.cfg").touch()
    shutil.copy("bin/python3", "env/bin/python")
    assert make_venv().returncode == 0
    assert "pip" in run("env/bin/python", "-m", "pip", "--version").stdout
