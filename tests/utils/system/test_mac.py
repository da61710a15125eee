"""Where a Mac differs from Linux. Each difference is injected, so none of this needs a Mac."""

import fcntl
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from mlx_report import Reporter, find_runs, get_resume_checkpoint
from mlx_report.utils.system.environment import describe_environment
from mlx_report.utils.system.mac import keep_awake
from mlx_report.utils.system.memory import get_batch_memory, get_memory_limit
from tests.support.processes import ROOT, Job, after_step, lora, run, wait_for
from tests.support.tiny import same_weights


@pytest.fixture
def fake_program(monkeypatch):
    """Return a function that installs a shell script first on the path."""
    Path("bin").mkdir()
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")

    def install(name, script):
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)

    return install


def test_failing_system_probes_do_not_end_a_run(monkeypatch):
    def broken(*arguments):
        raise RuntimeError("host_statistics64 failed")

    for name in ("virtual_memory", "swap_memory", "sensors_battery", "Process"):
        monkeypatch.setattr(psutil, name, broken)
    with Reporter() as reporter:
        reporter.log({"loss": 1}, 1)
        assert find_runs()[0].status == "running"
    assert find_runs()[0].status == "finished"
    assert find_runs()[0].environment["memory_gb"] is None


@pytest.mark.external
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
    in_repository, has_tools, called, fake_program, monkeypatch
):
    fake_program("git", "touch called; echo abc")
    fake_program("xcode-select", "echo /Library/Developer" if has_tools else "exit 2")
    if in_repository:
        Path(".git").mkdir()
    monkeypatch.setattr(sys, "platform", "darwin")
    has_commit = describe_environment()["git_commit"] == "abc"
    assert has_commit == called
    assert Path("called").exists() == called


def test_caffeinate_keeps_the_mac_awake_for_the_block_and_no_longer(fake_program, monkeypatch):
    fake_program("caffeinate", 'echo $$ "$@" > draft; mv draft asked; exec sleep 999')
    monkeypatch.setattr(sys, "platform", "darwin")
    with keep_awake():
        wait_for(Path("asked").exists)
    pid, *arguments = Path("asked").read_text().split()
    assert arguments == ["-i", "-w", str(os.getpid())]
    assert not psutil.pid_exists(int(pid))


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "awake"), [([], True), (["--allow-sleep"], False)])
def test_the_launcher_keeps_the_mac_awake_unless_sleep_is_allowed(flags, awake, tiny_args):
    on_a_mac = """
        import types
        from mlx_report.utils.system import mac, subprocesses
        def start_process(program, *arguments, **options):
            print(program)
            return subprocesses.start_process("true", **options)
        mac.sys = types.SimpleNamespace(platform="darwin")
        mac.start_process = start_process
    """
    output = lora(*tiny_args, "--iters", "1", *flags, setup=on_a_mac).output
    assert ("caffeinate" in output) == awake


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


@pytest.mark.slow
def test_resume_works_when_finder_adds_and_removes_hidden_files(tiny_args):
    finder = """
        from pathlib import Path
        from mlx_report.callbacks.protection import checkpoints
        original = checkpoints.write_manifest
        def write_manifest(folder, step):
            for name in (".DS_Store", "._adapters.safetensors"):
                (folder / name).write_text("Finder")
            original(folder, step)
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
    assert [stored_run.status for stored_run in find_runs()] == ["finished"]


def test_a_live_journal_is_not_locked_so_it_can_be_read_on_a_network_share():
    with Reporter() as reporter, (reporter.path / "journal-0.jsonl").open() as journal:
        fcntl.flock(journal, fcntl.LOCK_SH | fcntl.LOCK_NB)
        assert find_runs()[0].status == "running"


def test_a_journal_locked_by_version_0_1_counts_as_running_and_blocks_resume():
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
    line = next(line for line in output.splitlines() if "mlx_report resume" in line)
    advice = shlex.split(line[line.index("mlx_report resume") :])
    assert advice[-1] == "--grad-checkpoint"
    Job("mlx_report.cli", advice[1:]).wait()
    lora(*tiny_args, "--adapter-path", "whole", "--grad-checkpoint")
    assert find_runs("adapters")[0].status == "finished"
    assert same_weights("whole", "adapters")


def test_the_display_watchdog_is_not_taken_for_a_lack_of_memory(tiny_args):
    error = "[METAL] Command buffer execution failed: Impacting Interactivity (0000000e)"
    output = lora(*tiny_args, setup=after_step(13, f"raise RuntimeError({error!r})"), code=1).output
    assert "AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1" in output
    assert "--grad-checkpoint" not in output


def test_the_memory_limit_is_the_working_set_however_little_is_free(monkeypatch):
    monkeypatch.setattr("mlx.core.device_info", lambda: {"max_recommended_working_set_size": 11e9})
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2.6e9))
    assert get_memory_limit().size == 11e9
    assert get_batch_memory() < 2.6e9


def make_venv(*pythons):
    return run("sh", ROOT / ".ci/make-venv", "env", *pythons, check=False)


def test_make_without_a_suitable_python_says_what_to_install_and_leaves_nothing(fake_program):
    fake_program("python3.9", "exit 1")
    result = make_venv("python3.9")
    assert result.returncode == 1
    assert "brew install python" in result.stderr
    assert not Path("env").exists()


@pytest.mark.slow
def test_make_skips_an_old_python_and_replaces_a_broken_environment(fake_program):
    fake_program("python3", "exit 1")
    fake_program("python3.13", f'exec {shlex.quote(sys.executable)} "$@"')
    Path("env/bin").mkdir(parents=True)
    Path("env/pyvenv.cfg").touch()
    shutil.copy("bin/python3", "env/bin/python")
    assert make_venv().returncode == 0
    assert "pip" in run("env/bin/python", "-m", "pip", "--version").stdout
