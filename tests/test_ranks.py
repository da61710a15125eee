"""Real `mx.distributed` jobs on loopback."""

import json
import os
import random
import shutil
import socket
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from mlx_report import find_runs, get_resume_checkpoint
from mlx_report.analysis.findings.rules import diagnose_run
from mlx_report.cli import main
from mlx_report.runs.results import Losses, read_results
from tests.support import readback
from tests.support.processes import Job, after_step, python, run, script
from tests.support.tiny import chat, one_at_a_time, same_weights, write_rows


def free_ports(count):
    while True:
        first = random.SystemRandom().randrange(20000, 30000)
        try:
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first


def mpirun_for_mlx_launch():
    """Make a folder with an `mpirun`, since `mlx.launch` uses an option of Open MPI 5."""
    real = shutil.which("mpirun")
    wrapper = Path("bin/mpirun").resolve()
    if " 4." not in run(real, "--version").stdout:
        return Path(real).parent
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nshift 2\nexec {real} "$@"\n')
    wrapper.chmod(0o755)
    return wrapper.parent


# Each rank works in a folder of its own, as it would on a machine of its own.
OWN_DISK = """
    import os
    RANK = int(os.environ.get("MLX_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    os.makedirs(f"mac{RANK}", exist_ok=True)
    os.chdir(f"mac{RANK}")
    sys.modules.update(wandb=None, swanlab=None)
"""
# `mlx.launch` polls its ranks' pipes without a pause, which would take a core from them.
MLX_LAUNCH = """
    import select, time
    from importlib import metadata
    stock = select.select
    select.select = lambda *pipes: time.sleep(0.02) or stock(*pipes)
    metadata.entry_points(group="console_scripts")["mlx.launch"].load()()
"""


def on_own_disk(code):
    return script(textwrap.dedent(OWN_DISK) + textwrap.dedent(code))


def launch(ranks, code, *arguments, backend="ring"):
    options = ["--backend", backend, "-n", ranks, "--starting-port", free_ports(ranks)]
    path = os.environ["PATH"]
    if backend == "mpi":
        path = f"{mpirun_for_mlx_launch()}:{path}"
        as_root = " --allow-run-as-root" if os.geteuid() == 0 else ""
        options += [f"--mpi-arg=--oversubscribe --mca btl self,vader{as_root}"]
    command = [sys.executable, on_own_disk(code), *arguments]
    result = python(MLX_LAUNCH, *options, "--", *command, PATH=path)
    return result.stdout + result.stderr


def ring_of_two(code, *arguments):
    """With the variables that `mlx.launch` would set. On Linux it starts much sooner."""
    port = free_ports(2)
    hosts = Path("hosts.json").resolve()
    program = on_own_disk(code)
    hosts.write_text(json.dumps([[f"127.0.0.1:{port + rank}"] for rank in (0, 1)]))
    jobs = [Job(program, arguments, MLX_RANK=rank, MLX_HOSTFILE=hosts) for rank in (0, 1)]
    return "".join(job.wait().output for job in jobs)


def all_copied_together():
    for disk in Path().glob("mac*"):
        shutil.copytree(disk / "adapters/runs", "all/runs", dirs_exist_ok=True)
    return find_runs("all")


def copied_together():
    (stored,) = all_copied_together()
    return stored


LOOP = """
    import json, pathlib
    import mlx.core as mx
    from mlx_report import *
    class Own(Tracker):
        all_ranks = True
        def write(self, record):
            with open("own.jsonl", "a") as file:
                print(json.dumps([record.rank, record.values]), file=file)
    loss = AverageMeter("loss", ":.1f")
    with Reporter(["tensorboard", Own()], log_dir="adapters") as reporter:
        assert get_rank() == RANK
        for step in range(RANK + 1):
            reporter.log({"tokens_per_second": 40 if RANK == 1 else 100, f"only{RANK}": 1}, step)
        loss.update(mx.array(RANK), n=RANK + 1)
        ProgressMeter(1, [loss], f"rank {RANK} ").display(1)
        pathlib.Path("mean").write_text(repr([loss.reduce(), get_world_size()]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "backend"), [(4, "ring"), pytest.param(2, "mpi", marks=pytest.mark.external)]
)
def test_a_job_is_one_run(ranks, backend, capsys):
    output = launch(ranks, LOOP, backend=backend)
    stored = copied_together()
    everyone = range(ranks)
    assert (stored.status, stored.ranks) == ("finished", list(everyone)), output
    assert [f"rank {rank} [1/1]" in output for rank in everyone] == [rank == 0 for rank in everyone]
    assert readback.tensorboard("all").keys() == {"tokens_per_second", "only0"}
    mean = sum(rank * (rank + 1) for rank in everyone) / sum(rank + 1 for rank in everyone)
    for rank in everyone:
        assert len(stored.series(f"only{rank}", rank)[0]) == rank + 1
        assert Path(f"mac{rank}/mean").read_text() == repr([mean, ranks])
        local = [json.loads(line) for line in Path(f"mac{rank}/own.jsonl").read_text().splitlines()]
        assert [(r, f"only{rank}" in values) for r, values in local] == [(rank, True)] * (rank + 1)
    assert main(["show", "all"]) == 0
    assert "Rank 1 is a straggler: 40 tokens/s" in capsys.readouterr().out


PROTECTED_LOOP = """
    import os, pathlib
    import mlx.core as mx, mlx.nn as nn, mlx.optimizers as optim
    from mlx_report import *
    folder, stops_at = sys.argv[1], int(sys.argv[2])
    mx.random.seed(0)
    model, optimizer = nn.Linear(2, 1), optim.Adam(0.05)
    mx.random.seed(RANK)
    held_out = mx.random.normal((30, 2))
    errors = lambda x: (model(x)[:, 0] - x.sum(1)) ** 2
    reporter = Reporter(log_dir=folder, monitor="val_loss")
    with Protector(model, optimizer, reporter, resume=True, save_every=4) as protector:
        for step in protector.steps(20):
            batch = mx.random.normal((4, 2))
            _, gradients = nn.value_and_grad(model, lambda: errors(batch).mean())()
            optimizer.update(model, nn.average_gradients(gradients))
            mx.eval(model.state, optimizer.state)
            val_errors = PerExample(errors(held_out))
            reporter.log({"val_loss": val_errors.reduce(), "val_error": val_errors}, step)
            if (RANK, step) == (1, stops_at):
                protector.stop()
    pathlib.Path(f"{folder}-{stops_at}").write_text(repr([protector.step, model.weight.tolist()]))
"""


@pytest.mark.slow
def test_a_protected_loop_stops_resumes_and_is_judged_on_both_ranks(cli):
    for arguments in ("whole", 0), ("adapters", 7), ("adapters", 0):
        ring_of_two(PROTECTED_LOOP, *map(str, arguments))
    for disk in Path().glob("mac*"):
        assert json.loads((disk / "adapters-7").read_text())[0] == 7
        assert (disk / "adapters-0").read_text() == Path("mac0/whole-0").read_text()
    (alone,) = find_runs("mac0/adapters")
    together = copied_together()
    by_rank = together.judged_by("val_error")
    for verdict in (alone.verdict, together.verdict, by_rank.verdict):
        assert (verdict.outcome, verdict.base.examples) == ("improved", 60)
        assert verdict.base.value == pytest.approx(alone.series("val_loss")[1][0])


def test_all_ranks_save_when_the_time_is_up_on_one():
    ring_of_two("""
        import mlx.nn as nn, mlx.optimizers as optim
        from mlx_report import Protector, Reporter
        from mlx_report.callbacks.protection import protection
        reporter = Reporter()
        with Protector(nn.Linear(1, 1), optim.SGD(0.1), reporter) as protector:
            for step in protector.steps(4):
                protection.SAVE_SECONDS = 0 if (RANK, step) == (1, 2) else 300
    """)
    (run,) = find_runs("mac0")
    saved = sorted(path.parent.name for path in run.path.glob("checkpoints/*/parts-1.safetensors"))
    assert saved == ["0000002", "0000004"]


def test_a_group_that_is_passed_in_needs_no_variables():
    launch(
        2,
        """
        import mlx.core as mx
        from mlx_report import Reporter, RunningMeter, get_rank
        group = mx.distributed.init()
        del os.environ["MLX_RANK"]
        meter = RunningMeter("x")
        for _ in range(1 + 2 * RANK):
            meter.update(4 * RANK)
        with Reporter(log_dir="adapters", group=group) as reporter:
            reporter.log({"rank": get_rank(group), "mean": meter.reduce(group)})
        """,
    )
    stored = copied_together()
    for rank in (0, 1):
        assert [stored.series(key, rank)[1].tolist() for key in ("rank", "mean")] == [[rank], [3]]


def test_a_reporter_on_one_rank_alone_runs_no_collective():
    launch(
        2,
        """
        import mlx.core as mx
        from mlx_report import Reporter
        if mx.distributed.init().rank() == 0:
            Reporter(distributed=False).log({"a": 1})
        open("sum", "w").write(str(mx.distributed.all_sum(mx.array(1)).item()))
        """,
    )
    assert [Path(f"mac{rank}/sum").read_text() for rank in (0, 1)] == ["2", "2"]
    assert [stored.world_size for stored in find_runs()] == [1]


FINE_TUNE = """
        from mlx_report.cli import lora
        sys.exit(lora())
"""


def last_steps(stored):
    return [int(stored.series("train_loss", rank)[0][-1]) for rank in stored.ranks]


def test_two_ranks_score_each_example_once(tiny, tiny_args):
    data = Path("data").resolve()
    shutil.copytree(tiny / "data", data)
    write_rows(valid=[chat("why " * number, "so") for number in range(1, 8)])
    ring_of_two(FINE_TUNE, *tiny_args, "--data", data, "--iters", "4", "--test")
    stored = copied_together()
    kept = read_results(stored.path, stored.journals.history().validations[4], Losses)
    plain = one_at_a_time(tiny / "model", "mac0/adapters", data / "valid.jsonl")
    np.testing.assert_allclose([(e.nll, e.tokens, e.correct) for e in kept.tuned], plain, rtol=1e-4)
    assert len(stored.series("best_test_loss")[1]) == 1


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_both_and_the_resume_is_exact(tiny_args):
    Path("c.yaml").write_text("lora_parameters: {rank: 4, scale: 10.0, dropout: 0.2}")
    arguments = [*tiny_args, "-c", Path("c.yaml").resolve(), "--val-batches", "1"]
    ring_of_two("import mlx_lm.lora; mlx_lm.lora.main()", *arguments, "--adapter-path", "stock")
    signal_to_one = after_step(13, "RANK and os.kill(os.getpid(), 15)")
    # The launcher ends the job when one rank exits, so the other must have saved by then.
    output = launch(2, signal_to_one + FINE_TUNE, *arguments)
    stored = copied_together()
    assert [(s.status, s.summary.step) for s in stored.journals.states().values()] == [
        ("interrupted", 13)
    ] * 2
    assert output.count("Resume with") == 1
    assert get_resume_checkpoint("mac1/adapters") is None
    ring_of_two(FINE_TUNE, *arguments, "--resume")
    assert same_weights("mac0/stock", "mac0/adapters")
    assert list(Path("mac1/adapters").rglob("*.safetensors")) == []
    stored = copied_together()
    assert (stored.status, last_steps(stored)) == ("finished", [20, 20])


@pytest.mark.slow
def test_guards_stop_both_ranks_at_one_step(tiny_args):
    """One job for all three, since starting its processes takes longer than training."""
    guards = {"--learning-rate 0 --early-stop 1": "stopped", "--learning-rate 1e38": "diverged"}
    guards["--max-minutes LIMIT"] = "stopped"  # Only one rank runs out of time.
    code = f"""
        from mlx_report.cli import main
        for flags in {list(guards)!r}:
            flags = flags.replace("LIMIT", "1e-9" if RANK else "99")
            main(["lora", *sys.argv[1:], *flags.split()])
    """
    ring_of_two(code, *tiny_args)
    for stored, status in zip(all_copied_together(), guards.values(), strict=True):
        assert [state.status for state in stored.journals.states().values()] == [status] * 2
        assert last_steps(stored)[0] == last_steps(stored)[1] < 20


@pytest.mark.slow
def test_when_a_rank_is_killed_the_other_ends_with_a_whole_journal(tiny_args):
    short_grace = (
        "\n        import mlx_report.callbacks.protection.signals as s; s.PEER_GRACE_SECONDS = 1"
    )
    kill_one = after_step(12, "RANK and os.kill(os.getpid(), 9)")
    launch(2, short_grace + kill_one + FINE_TUNE, *tiny_args)
    (survivor,) = find_runs("mac0")
    stored = copied_together()
    assert survivor.status in ("interrupted", "failed", "crashed")
    assert (stored.status, last_steps(stored)) == ("crashed", [10, 10])
    assert "crash" in [finding.kind for finding in diagnose_run(stored)]
