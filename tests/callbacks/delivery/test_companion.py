"""The companion process and its notifications, which go to a server on loopback."""

import os
import re
import signal
from pathlib import Path

import psutil
import pytest

from mlx_report import Reporter, UsageError, find_runs
from mlx_report.callbacks.delivery.companion.server import StallDetector
from mlx_report.runs.liveness import wait_for_companion
from mlx_report.views.verdicts import describe_verdict
from tests.support import readback
from tests.support.processes import after_step, lora, python, start_lora, wait_for


def find_companions():
    """Return the companion processes that run in this test's folder."""
    return [
        process
        for process in psutil.process_iter(["cmdline", "cwd"])
        if "cli.companion" in " ".join(process.info["cmdline"] or ())
        and process.info["cwd"] == str(Path.cwd())
    ]


def test_the_end_notification_has_the_verdict_and_its_url_is_never_stored(tiny_args, inbox):
    flags = ["--notify", inbox.target, "--report-to", "wandb,swanlab", "--max-minutes", "1e-9"]
    output = lora(*tiny_args, *flags).output
    ((_, notification),) = inbox.bodies
    assert notification["title"] == "adapters: stopped"
    assert "Best: answer loss" in notification["message"]
    Path("../notify.yaml").write_text(f"notify: [{inbox.target!r}]\ntag: night")
    lora(*tiny_args, "--resume", "-c", "../notify.yaml", MLX_REPORT_NOTIFY=inbox.target)
    output += lora(*tiny_args, "--notify", "desktop", inbox.target, code=2).output
    assert find_runs()[0].tags == ["night"]
    assert len(inbox.bodies) == 2
    assert f"Verdict: {describe_verdict(find_runs()[0].verdict)}" in inbox.bodies[1][1]["message"]
    assert "Resume with" in output
    assert "private-topic" not in output
    assert not find_companions()
    files = (path for path in Path().rglob("*") if path.is_file())
    assert [path for path in files if b"private-topic" in path.read_bytes()] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "action", "status"),
    [
        ([], "os.kill(os.getpid(), signal.SIGKILL)", "crashed"),
        ([], "os.killpg(0, signal.SIGINT)", "interrupted"),
        ([], "os.killpg(0, signal.SIGHUP); os.killpg(0, signal.SIGKILL)", "crashed"),
        (["--learning-rate", "1e38"], "pass", "diverged"),
    ],
    ids=["a kill", "Ctrl-C", "a closed terminal", "divergence"],
)
def test_a_bad_end_is_notified_once_and_the_tracker_has_every_report(
    flags, action, status, tiny_args, inbox
):
    setup = after_step(11, action) + "    os.setpgid(0, 0)"
    arguments = [*tiny_args, *flags, "--notify", inbox.target, "--report-to", "wandb"]
    lora(*arguments, setup=setup, code=None)
    (run,) = find_runs()
    wait_for_companion(run.path, 300)
    assert inbox.titles() == [f"adapters: {status}"]
    assert (run.path / "report.html").exists()
    assert inbox.severities() == ["warning" if status == "interrupted" else "failure"]
    assert readback.wandb(".")["epoch"] == readback.journal(run)["epoch"]
    wait_for(lambda: not find_companions())


def test_a_quick_resume_waits_for_the_last_companion(inbox):
    code = f"""
        import os
        from mlx_report import Reporter, find_runs
        earlier = find_runs()
        reporter = Reporter("wandb", companion=True, notify={inbox.target!r}, finish_timeout=150)
        reporter.start(resume=earlier[0].id if earlier else None)
        reporter.log({{"loss": 1.0}}, len(earlier))
        assert "wandb" not in sys.modules
        if not earlier:
            os._exit(0)
    """
    python(code)
    python(code)
    assert readback.wandb(".") == {"loss": [(0, 1), (1, 1)]}
    assert [title.rpartition(" ")[2] for title in inbox.titles()] == ["crashed", "finished"]


def test_a_companion_is_replaced_if_it_dies_and_has_low_priority_and_no_mlx_or_torch(caplog):
    with Reporter("tensorboard", companion=True) as reporter:
        reporter.log({"loss": 2.0}, 1)
        reporter.flush()
        assert readback.tensorboard(".") == {"loss": [(1, 2)]}
        (first,) = find_companions()
        assert first.nice() > psutil.Process().nice()
        assert not any(re.search("libmlx|libtorch", region.path) for region in first.memory_maps())
        first.kill()
        reporter.log({"loss": 1.0}, 2)
    assert readback.tensorboard(".") == {"loss": [(1, 2), (2, 1)]}
    assert not find_companions()
    assert "restarting it" in caplog.text
    reporter.log({"test_loss": 3.0}, 2)
    reporter.finish()
    assert readback.tensorboard(".")["test_loss"] == [(2, 3)]


def test_wandbs_stop_button_stops_the_trainer(tiny_args):
    job = start_lora(*tiny_args, "--iters", "100000", "--report-to", "wandb")
    job.wait_for("[     5/")
    wait_for(lambda: list(Path("adapters").glob("wandb/*/*.wandb")))
    (companion,) = find_companions()
    os.kill(companion.pid, signal.SIGINT)  # as W&B does
    job.wait(130)
    assert find_runs()[0].status == "interrupted"


def test_wandbs_process_metrics_are_the_trainers():
    python(
        """
        import threading, time
        from mlx_report import Reporter
        from tests.support import processes, readback
        for _ in range(77):
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        with Reporter("wandb", companion=True, finish_timeout=250) as reporter:
            def has_samples():  # Its offline file is written a block at a time.
                reporter.log({"padding": list(range(30))})
                return any(record.item for record in readback.wandb_records(".", "stats"))
            processes.wait_for(has_samples)
        """,
        WANDB_X_STATS_SAMPLING_INTERVAL="0.2",
    )
    items = (item for record in readback.wandb_records(".", "stats") for item in record.item)
    assert max(float(item.value_json) for item in items if "threads" in item.key) >= 77


def test_a_stall_is_notified_and_a_failed_notification_only_warns(inbox, monkeypatch, caplog):
    monkeypatch.setenv("MLX_REPORT_STALL_MINUTES", "0.01")
    with Reporter(notify=[inbox.target, "nosuch://secret"], name="slow") as reporter:
        reporter.log({"loss": 1.0}, 1)
        wait_for(inbox.titles)
        inbox.mode = "rejects"
    assert inbox.titles() == ["slow: stalled", "slow: finished"]
    assert inbox.severities() == ["warning", "info"]
    assert "could not send the notification to json" in caplog.text
    assert "nosuch URL" in caplog.text
    assert "secret" not in caplog.text
    assert find_runs()[0].status == "finished"
    with pytest.raises(UsageError, match="or an apprise URL"):
        Reporter(notify="me@example.org")


def test_a_lasting_nan_loss_is_notified_and_the_url_is_masked_in_errors(inbox):
    with (
        pytest.raises(OSError, match="private"),
        Reporter(notify=inbox.target, name="x") as reporter,
    ):
        for step in range(30):
            reporter.log({"loss": float("nan")}, step)
        wait_for(inbox.titles)
        raise OSError(inbox.target)
    assert inbox.titles() == ["x: diverging", "x: failed"]
    assert find_runs()[0].reason == "OSError: ***"


def test_a_desktop_notification_passes_its_text_as_arguments(monkeypatch):
    for name in ("osascript", "notify-send"):
        Path(name).write_text('#!/bin/sh\nprintf "%s\\n" "$@" > shown\n')
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    Reporter(notify="desktop", name='-e "$(x)"').start().finish()
    assert '--\n-e "$(x)": finished\n' in Path("shown").read_text()


def test_a_slow_run_is_not_a_stall():
    now = [0.0]
    detector = StallDetector(600, lambda: now[0])

    def detect_after(seconds):
        now[0] += seconds
        return detector.detect_new_stall()

    assert detect_after(1500) is None  # The model is downloading.
    detector.record_report()
    assert detect_after(500) is None
    detector.record_report()
    assert [detect_after(2000), detect_after(1000), detect_after(9000)] == [None, 3000, None]


def test_a_validation_before_ctrl_c_is_not_sent_again(tiny_args):
    setup = """
        import os, signal
        from mlx_report.training.lora.validation import Validator
        original_measure = Validator.measure
        calls = []
        def measure(self, after_batch):
            calls.append(1)
            if len(calls) == 2:
                os.kill(os.getpid(), signal.SIGINT)
            return original_measure(self, after_batch)
        Validator.measure = measure
    """
    lora(*tiny_args, "--report-to", "wandb", setup=setup, code=130)
    lora(*tiny_args, "--report-to", "wandb", "--resume")
    assert [step for step, _ in readback.wandb(".")["val_loss"]] == [0, 9, 19, 20]


@pytest.mark.slow
@pytest.mark.parametrize("step", [5, None], ids=["rolled back", "kept"])
def test_losses_from_before_a_resume_cause_no_notification(step, inbox, monkeypatch):
    with Reporter(name="x") as first:
        for number in range(40):
            first.log({"loss": 1.0 if number <= 5 else float("nan")}, number)
    monkeypatch.setenv("MLX_REPORT_STALL_MINUTES", "0.01")
    with Reporter(notify=inbox.target).start(resume=first.path.name, step=step) as second:
        second.log({"loss": 0.5})
        wait_for(inbox.titles)  # A stall shows that the companion has read the journal.
    assert inbox.titles() == ["x: stalled", "x: finished"]
