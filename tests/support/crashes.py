"""Killing real processes at seeded moments, and checking what is left. The benchmarks do it too."""

import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import mlx.core as mx

from mlx_report import find_runs
from mlx_report.cli import main
from tests.support import readback
from tests.support.processes import environment, lora, script, start_lora
from tests.support.tiny import same_weights

_NO_CORE = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
_LOGGING = f"""
    {_NO_CORE}
    import itertools, os, time
    import numpy as np
    from mlx_report import Image, Reporter
    reporter = Reporter(sys.argv[2], log_dir=sys.argv[1]).start()
    image = Image(np.random.rand(128, 128, 3))
    for step in itertools.count():
        reporter.log({{"loss": step}} | ({{"image": image}} if step % 20 == 0 else {{}}), step)
        os.write(2, b"\\0")
        time.sleep(0.0005)
"""


def _draw_crash(seed):
    """Return a random moment between 0 and 1, and a fatal signal."""
    draw = random.Random(seed)
    return draw.random(), draw.choice([signal.SIGKILL, signal.SIGABRT])


def crash_a_loop(seed, trackers):
    """Kill a loop. Check that no acknowledged report is lost, and that `sync` sends them all."""
    folder = f"loop-{seed}"
    moment, signal_number = _draw_crash(seed)
    command = [sys.executable, script(_LOGGING), folder, trackers]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), **pipes) as process:
        while process.stderr.read(1) not in (b"\0", b""):
            pass
        time.sleep(0.3 * moment)
        process.send_signal(signal_number)
        acknowledged = 1 + process.stderr.read().count(b"\0")
    (run,) = find_runs(folder)
    losses = run.series("loss")[1].tolist()
    assert run.status == "crashed"
    assert losses == list(range(len(losses)))
    assert len(losses) - acknowledged in (0, 1)
    assert [image.size for _, image in run.media("image")] == [(128, 128)] * len(losses[::20])
    assert main(["sync", folder, "--report-to", trackers]) == 0
    for name in trackers.split(","):
        assert dict(getattr(readback, name)(folder)["loss"]) == dict(enumerate(losses))


def crash_a_fine_tune(seed, arguments, whole):
    """Kill a fine-tune that saves at every step, and check that `--resume` is still exact."""
    folder = f"tune-{seed}"
    moment, signal_number = _draw_crash(seed)
    arguments = [*arguments, "--adapter-path", folder, "--save-every", "1"]
    job = start_lora(*arguments, setup=_NO_CORE)
    job.wait_for("] loss:")
    time.sleep(0.4 * moment)
    job.signal(signal_number)
    job.wait(code=None)
    for path in Path(folder).rglob("*.safetensors"):
        if ".partial" not in str(path):
            mx.eval(mx.load(str(path)))
    lora(*arguments, "--resume")
    (run,) = find_runs(folder)
    (reference,) = find_runs(whole)
    assert same_weights(whole, folder)
    assert (run.best.step, run.best.val_loss) == (
        reference.best.step,
        reference.best.val_loss,
    )
    for key in ("train_loss", "val_loss"):
        assert readback.journal(run)[key] == readback.journal(reference)[key]
