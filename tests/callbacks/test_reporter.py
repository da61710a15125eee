"""`Reporter`: what it stores, how it resumes, and which arguments it refuses."""

import argparse
import dataclasses
import json
import math
import subprocess
import time
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_report import Histogram, Image, Reporter, StopTraining, Text, UsageError, Video, find_runs
from mlx_report.views.show import select_default_metrics
from tests.support import readback
from tests.support.processes import python
from tests.support.runs import Recording, best_of


def test_constructing_touches_no_file_sdk_or_rank():
    python("""
        import os
        os.environ["MLX_RANK"] = "1"
        from mlx_report import Reporter
        Reporter("wandb,swanlab,tensorboard", log_dir="adapters")
        loaded = {"wandb", "swanlab", "tensorboardX", "mlx", "mlx_lm", "rich", "plotly"}
        assert not loaded & set(sys.modules) and not os.path.exists("adapters")
    """)


def test_a_report_is_in_the_journal_when_the_call_returns():
    reporter = Reporter(log_dir="adapters/")
    loss = mx.array(1.0)
    reporter.log({"loss": loss}, step=10)
    loss += 1
    (run,) = find_runs("adapters")
    assert run.status == "running"
    assert run.name == "adapters"
    assert run.path.resolve() == reporter.path
    assert [a.tolist() for a in run.series("loss")] == [[10], [1.0]]
    reporter.finish()


def test_the_journal_is_strict_json_and_keeps_every_number():
    numbers = [math.nan, math.inf, -math.inf, 1e300, 5e-324, 0.1 + 0.2, 2**70]
    with Reporter() as reporter:
        for number in numbers:
            reporter.log({"null": number})
    for line in (reporter.path / "journal-0.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    steps, values = find_runs()[0].series("null")
    assert steps.tolist() == list(range(7))
    np.testing.assert_array_equal(values, np.array(numbers, float))


def test_at_a_repeated_step_readers_take_the_later_and_the_journal_keeps_both():
    with pytest.warns(RuntimeWarning, match="'a'"), Reporter() as reporter:
        for step, values in [(5, {"a": 1}), (3, {"a": 2}), (5, {"a": 3, "b": 0})]:
            reporter.log(values, step)
    (run,) = find_runs()
    assert [a.tolist() for a in run.series("a")] == [[3, 5], [2, 3]]
    assert [r.values["a"] for r in run.records() if r.axis == "iteration"] == [1, 2, 3]


def test_iteration_is_the_step_and_not_a_metric():
    info = {"iteration": 1000, "loss": 1.0}
    with Reporter(system_interval=None) as reporter:
        for step in (info["iteration"], int("1000"), mx.array(1000)):
            reporter.log(info, step)
    assert [(r.step, r.values) for r in find_runs()[0].records()] == [(1000, {"loss": 1.0})] * 3


def test_media_reach_the_journal():
    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    with Reporter() as reporter:
        reporter.log(
            {"t": Text("hi"), "h": Histogram([1, 2, 2], bins=2), "i": Image(pixels, "c")}, 1
        )
        reporter.log_visuals("v", mx.random.uniform(shape=(1, 2, 3, 8, 8)), 1)
    (run,) = find_runs()
    media = {key: dict(run.media(key))[1] for key in run.media_keys()}
    assert media["t"].text == "hi"
    assert media["h"].counts == [1, 2]
    assert media["i"].caption == "c"
    assert np.array_equal(media["i"].open(), pixels)
    assert isinstance(media["v"], Video)


def test_a_report_too_long_for_one_line_is_kept_whole():
    with Reporter() as reporter:
        reporter.log({"loss": 1.0} | {f"t{i}": "x" * 10**6 for i in range(20)}, 1)
    (run,) = find_runs()
    assert run.series("loss")[1].tolist() == [1.0]
    assert len(run.media_keys()) == 20


@pytest.mark.parametrize("texts", [9_999, 20_000])
@pytest.mark.filterwarnings("ignore:mlx-report")
def test_one_large_list_does_not_drop_the_other_keys(texts):
    with Reporter() as reporter:
        reporter.log({"answers": ["a"] * texts, "lr": 1, "x" * 2000: 1, "top5": 1}, 1)
        reporter.log({"val_loss": 2}, 2)
    (run,) = find_runs()
    assert run.best.val_loss == 2
    assert len(run.media_keys()) == (texts if texts < 10_000 else 0)
    assert {"lr", "top5"} < {*run.keys()}


def test_stages_can_follow_each_other_after_a_flush():
    tracker = Recording()
    with Reporter(tracker, config={"lr": 1}) as reporter:
        reporter.on_train_loss_report({"iteration": 1, "train_loss": 2.0})
        reporter.flush()
        assert tracker.points == [(1, {"train_loss": 2.0})]
        reporter.log({"test_loss": 3.0}, 1)
    reporter.finish("failed")
    assert tracker.points == [(1, {"train_loss": 2.0}), (1, {"test_loss": 3.0})]
    assert [i.config for i in tracker.infos] == [{"lr": 1}]
    assert tracker.statuses == ["finished"]


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ValueError("bad"), "failed"),
        (KeyboardInterrupt(), "interrupted"),
        (SystemExit(0), "finished"),
        (SystemExit(3), "failed"),
        (StopTraining("nan", "diverged"), "diverged"),
    ],
)
def test_an_exception_sets_the_status_and_propagates(error, status):
    tracker = Recording()
    with pytest.raises(type(error)), Reporter(tracker):
        raise error
    assert find_runs()[0].status == status
    assert tracker.statuses == [status]


@pytest.mark.parametrize(
    ("ending", "status"),
    [("pass", "finished"), ("1 / 0", "failed"), ("raise KeyboardInterrupt", "interrupted")],
)
def test_a_forgotten_finish_runs_at_exit(ending, status):
    python(f"from mlx_report import Reporter\nReporter().log({{'a': 1}})\n{ending}", check=False)
    assert find_runs()[0].status == status


@dataclasses.dataclass
class Settings:
    out: Path
    scale: object
    hf_token: str


@pytest.mark.external
@pytest.mark.parametrize("kind", [dict, Settings, argparse.Namespace])
def test_run_json_has_the_config_and_the_environment(kind, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hidden-value")
    monkeypatch.setenv("MLX_METAL_FAST_SYNCH", "1")
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "m"], check=True)
    with Reporter(config=kind(out=Path("x"), scale=mx.array(2), hf_token="hidden-value")):
        pass
    (run,) = find_runs()
    assert run.config == {"out": "x", "scale": 2, "hf_token": "***"}
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert run.environment["git_commit"] == head
    assert run.environment["versions"]["mlx"] == mx.__version__
    assert run.environment["variables"]["MLX_METAL_FAST_SYNCH"] == "1"
    assert "hidden-value" not in (run.path / "run.json").read_text()


def test_a_resumed_run_is_one_curve_without_the_rolled_back_steps():
    with Reporter(name="first") as reporter:
        for step in range(1, 9):
            reporter.log({"loss": step, "val_loss": 10 - step, "note": "old"}, step)
    tracker = Recording()
    with Reporter(tracker).start(resume=reporter.path.name, step=4) as resumed:
        resumed.log({"loss": -5})
    (run,) = find_runs()
    assert [a.tolist() for a in run.series("loss")] == [[1, 2, 3, 4, 5], [1, 2, 3, 4, -5]]
    assert run.name == "first"
    assert run.summary.step == 5
    assert (run.best.step, run.best.val_loss) == (4, 6)
    assert [step for step, _ in run.media("note")] == [1, 2, 3, 4]
    assert [record.step for record in tracker.records] == [1, 2, 3, 4, 5]


def test_a_resume_without_a_step_appends_and_keeps_the_config_and_the_monitor():
    with Reporter(config={"lr": 1, "seed": 0}, monitor="score", mode="max") as reporter:
        reporter.log({"score": 5}, 8)
    with Reporter(config={"lr": 2}).start(resume=reporter.path.name) as resumed:
        resumed.log({"score": 3})
    (run,) = find_runs()
    assert [a.tolist() for a in run.series("score")] == [[8, 9], [5, 3]]
    assert run.config == {"lr": 2, "seed": 0}
    assert run.best.key == "score"
    assert run.best.value == 5


def test_a_reporter_on_one_run_cannot_resume_another():
    with Reporter() as earlier:
        pass
    with Reporter() as reporter:
        assert reporter.start(resume=reporter.path.name) is reporter
        with pytest.raises(ValueError, match="already started run"):
            reporter.start(resume=earlier.path.name)


def test_the_monitored_metric_is_stored_in_run_json_and_decides_the_best():
    with Reporter(monitor="val_acc") as reporter:
        for step, (loss, accuracy) in enumerate([(1, 0.5), (2, 0.75), (3, 0.25)]):
            reporter.log({"val_loss": loss, "val_acc": accuracy}, step)
    stored = json.loads((reporter.path / "run.json").read_text())
    assert stored["objective"] == {"key": "val_acc", "mode": "max"}
    (run,) = find_runs()
    assert best_of(run) == (1, None, None)
    assert run.best.value == 0.75
    assert run.summary.best_val_loss == 1


@pytest.mark.slow
@pytest.mark.parametrize("again", ["reporter.finish()", "pass"])
def test_a_report_after_the_finish_reaches_the_trackers_in_the_same_run(again):
    result = python(f"""
        from mlx_report import Reporter
        reporter = Reporter("tensorboard,wandb,swanlab")
        reporter.log({{"loss": 2}}, 1)
        reporter.finish("stopped", "enough")
        reporter.log({{"test_acc": 0.5}}, 1)
        {again}
    """)
    (run,) = find_runs()
    assert readback.journal(run) == {"loss": [(1, 2)], "test_acc": [(1, 0.5)]}
    assert run.status == "stopped"
    assert run.reason == "enough"
    assert "mlx-report" not in result.stderr
    readback.assert_trackers_match(run, ".")


@pytest.mark.parametrize(
    ("work", "afterwards", "status"),
    [
        ("reporter.log({'a': 1}, 1)", "pass", "failed"),
        ("reporter.log({'a': 1}, 1)", "reporter.finish()", "failed"),
        ("reporter.log({'a': 1}, 1)", "reporter.log({'a': 1}, 2)", "finished"),
        ("pass", "pass", "finished"),
    ],
    ids=["at exit", "at finish", "another thread trains on", "not the training thread"],
)
def test_a_run_fails_with_its_training_thread(work, afterwards, status):
    result = python(f"""
        import threading
        from mlx_report import Reporter
        reporter = Reporter().start()
        def work():
            {work}
            raise MemoryError("no room")
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        {afterwards}
    """)
    (run,) = find_runs()
    assert run.status == status
    assert run.reason == ("MemoryError: no room" if status == "failed" else None)
    assert "MemoryError: no room" in result.stderr


def test_a_live_run_cannot_be_resumed():
    with Reporter() as live, pytest.raises(ValueError, match="still writing"):
        Reporter().start(resume=live.path.name)


@pytest.mark.parametrize(
    "call",
    [
        lambda: Reporter(config=3),
        lambda: Reporter(object()),
        lambda: Reporter(finish_timeout=0),
        lambda: Reporter(monitor="score"),
        lambda: Reporter().log([1.0]),
        lambda: Reporter().log({"a": 1}, step=-1),
        lambda: Reporter().finish("done"),
    ],
)
def test_misuse_is_refused_before_a_run_starts(call):
    with pytest.raises((TypeError, ValueError)):
        call()
    assert find_runs() == []


def test_the_wait_around_a_report_after_the_finish_is_not_training(monkeypatch):
    real_time = time.time
    clock_offset = [0]
    monkeypatch.setattr(time, "time", lambda: real_time() + clock_offset[0])
    with Reporter(log_dir="out") as reporter:
        reporter.log({"train_loss": 1.0}, 1)
    for hours, key in {1: "train_loss", 2: "train_loss", 4: "test_loss", 6: "test_acc"}.items():
        clock_offset[0] = hours * 3600
        reporter.log({key: 0.9})
    clock_offset[0] = 9 * 3600
    reporter.finish()
    assert find_runs()[0].summary.seconds == pytest.approx(3600, abs=600)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("job_type", "x" * 65),
        ("notes", ["a"]),
        ("group", 3),
        ("mode", "offline"),
        ("wrapped_callback", [Reporter, Reporter]),
        ("wrapped_callback", print),
        ("wrapped_callback", Reporter),
    ],
)
def test_an_argument_in_another_librarys_style_is_refused_by_name(name, value):
    with pytest.raises(UsageError, match=name):
        Reporter(**{name: value})


def test_resume_takes_only_an_id():
    with pytest.raises(UsageError, match="resume"):
        Reporter().start(resume=True)


def test_an_exception_can_be_the_reason():
    Reporter().start().finish("failed", ValueError("no data"))
    assert find_runs()[0].reason == "no data"


@pytest.mark.parametrize(("trainings", "extra"), [(1, {}), (2, {"train_runtime": 3.0})])
def test_a_mean_of_the_whole_run_is_not_taken_for_the_loss_curve(trainings, extra):
    with Reporter() as reporter:
        for step in range(1, 11):
            reporter.log({"loss": 1 / step}, step)
            if step % (10 // trainings) == 0:
                reporter.log({"train_loss": 0.29, **extra}, step)
    (run,) = find_runs()
    assert run.summary.train_loss == 0.1
    assert select_default_metrics(run) == ["loss"]


def test_a_train_loss_curve_is_preferred_to_a_bare_loss():
    with Reporter() as reporter:
        for step in range(1, 4):
            reporter.log({"loss": 9.0, "train_loss": 1.0}, step)
    assert find_runs()[0].summary.train_loss == 1
