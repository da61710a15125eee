"""Chains of callbacks, and building them from names."""

import itertools
import sys
import threading

import mlx.core as mx
import pytest

import mlx_report
from mlx_report import (
    Reporter,
    SwanLabCallback,
    TensorBoardCallback,
    TrainingCallback,
    WandBCallback,
    find_runs,
    get_reporting_callbacks,
)
from mlx_report.utils.training_callback import iter_callbacks
from tests.support import readback
from tests.support.processes import forked
from tests.support.runs import Recording


class SpyCallback(TrainingCallback):
    def __init__(self):
        self.seen = []
        self.calls = []

    def on_train_loss_report(self, train_info):
        self.seen.append((train_info, threading.current_thread()))

    def flush(self):
        self.calls.append("flush")

    def finish(self):
        self.calls.append("finish")


def test_any_object_with_the_hooks_is_a_training_callback():
    from mlx_lm.tuner import callbacks

    assert isinstance(callbacks.TrainingCallback(), TrainingCallback)
    assert not isinstance(object(), TrainingCallback)
    assert TrainingCallback in Reporter.__mro__


def test_the_base_class_can_be_instantiated_and_mixed_in():
    class Counts(TrainingCallback, dict):
        pass

    with Reporter(wrapped_callback=TrainingCallback()) as reporter:
        reporter.on_train_loss_report({"iteration": 1, "train_loss": 2})
    assert find_runs()[0].status == "finished"
    assert Counts(a=1) == {"a": 1}


ORDERS = list(itertools.permutations([WandBCallback, SwanLabCallback, TensorBoardCallback]))


@pytest.mark.parametrize("order", ORDERS[::2])
def test_a_chain_makes_one_run_and_each_tracker_gets_each_record_once(order):
    callback = spy = SpyCallback()
    for callback_class in order:
        callback = callback_class("demo", "adapters", {"lr": 1}, callback)
    info = {"iteration": 1, "train_loss": mx.array(2.0)}
    callback.on_train_loss_report(info)
    callback.on_val_loss_report({"iteration": 1, "val_loss": 3.0})
    callback.flush()
    callback.finish()
    callback.finish()
    (run,) = find_runs()
    assert readback.journal(run) == {"train_loss": [(1, 2.0)], "val_loss": [(1, 3.0)]}
    readback.assert_trackers_match(run, "adapters")
    ((seen, thread),) = spy.seen
    assert seen is info
    assert thread is threading.current_thread()
    assert spy.calls == ["flush", "finish"]


def test_a_chain_through_a_callback_that_hides_and_adds_is_still_one_run():
    class HidingCallback(TrainingCallback):
        def __init__(self, inner):
            self.inner = inner

        def on_train_loss_report(self, train_info):
            self.inner.on_train_loss_report(train_info | {"extra": 7})

    outer = Recording()
    inner = Recording()
    with Reporter(outer, wrapped_callback=HidingCallback(Reporter(inner))) as reporter:
        reporter.on_train_loss_report({"iteration": 1, "train_loss": 2})
    assert outer.points == inner.points == [(1, {"train_loss": 2}), (1, {"extra": 7})]
    assert len(find_runs()) == 1
    assert inner.statuses == ["finished"]


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_subclass_that_overrides_log_sees_every_report(wrapped):
    class Doubling(Reporter):
        def log(self, values, step=None):
            super().log(values | {"twice": 2 * values["train_loss"]}, step)

    with Reporter(wrapped_callback=Doubling()) if wrapped else Doubling() as reporter:
        for step in range(30):
            reporter.on_train_loss_report({"iteration": step, "train_loss": step})
    assert readback.journal(find_runs()[0]) == {
        "train_loss": [(step, step) for step in range(30)],
        "twice": [(step, 2 * step) for step in range(30)],
    }


def test_a_wrapped_callbacks_exception_propagates_after_the_report_is_kept():
    class Raising(TrainingCallback):
        def on_val_loss_report(self, val_info):
            raise LookupError

    with pytest.raises(LookupError), Reporter(wrapped_callback=Raising()) as reporter:
        reporter.on_val_loss_report({"iteration": 4, "val_loss": 1.0})
    assert find_runs()[0].best.step == 4
    assert find_runs()[0].best.val_loss == 1.0


@pytest.mark.parametrize("names", [" WandB ,tensorboard,, wandb", ["wandb", "TensorBoard "]])
def test_tracker_names_ignore_case_and_spacing(names):
    kinds = [
        type(callback)
        for callback in iter_callbacks(get_reporting_callbacks(names, "p", "adapters", {}))
    ]
    assert kinds == [TensorBoardCallback, WandBCallback]


@pytest.mark.parametrize("names", [None, "", "none", " None ", []])
def test_no_tracker_name_gives_no_callback(names):
    assert get_reporting_callbacks(names) is None


def test_every_name_and_package_is_checked_before_anything_starts(monkeypatch):
    monkeypatch.setitem(mlx_report.SUPPORT_CALLBACK, "mine", lambda **_: pytest.fail("started"))
    with pytest.raises(ValueError, match=r"'wanbd'; choose from mine, mlflow, swanlab"):
        get_reporting_callbacks("mine,wanbd")
    monkeypatch.setitem(sys.modules, "swanlab", None)
    with pytest.raises(ImportError, match="pip install swanlab"):
        get_reporting_callbacks("mine,swanlab")


def test_a_tracker_can_be_published_as_an_entry_point(tmp_path, monkeypatch):
    info = tmp_path / "plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[mlx_report.trackers]\nmemo = tests.support.runs:Recording\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with get_reporting_callbacks("Memo") as reporter:
        reporter.log({"a": 1}, 1)
    assert reporter.chain_link.settings.trackers["memo"].points == [(1, {"a": 1})]


def test_register_makes_plain_mlx_lm_use_our_callbacks(tiny_args):
    forked(
        "import mlx_report, mlx_lm.lora; mlx_report.register(); mlx_lm.lora.main()",
        *tiny_args,
        *("--report-to", "tensorboard,wandb,swanlab"),
    )
    (run,) = find_runs()
    assert run.status == "finished"
    assert run.series("val_loss")[0].tolist() == [0, 9, 19]
    readback.assert_trackers_match(run, "adapters")


def test_our_callbacks_and_those_of_mlx_lm_can_wrap_each_other():
    forked("""
        from mlx_lm.tuner import callbacks as theirs
        import mlx_report as ours
        inner = ours.SwanLabCallback("demo", "adapters", {})
        chain = ours.TensorBoardCallback("demo", "adapters", {}, theirs.WandBCallback("demo", "adapters", {}, inner))
        for step in (1, 2):
            chain.on_train_loss_report({"iteration": step, "train_loss": 1 / step})
    """)  # noqa: E501
    (run,) = find_runs()
    readback.assert_trackers_match(run, "adapters")


def test_a_reporter_that_wraps_a_started_one_adds_its_settings():
    inner = Reporter(log_dir="a", config={"seed": 1}).start()
    config = {"lr": 2, "api_key": "sesame-1234", "about": "uses sesame-1234"}
    with Reporter(config=config, monitor="val_bleu", tags="x", wrapped_callback=inner) as outer:
        for step in (1, 2):
            outer.on_val_loss_report({"iteration": step, "val_loss": step, "val_bleu": step})
        outer.finish("failed", "refused for sesame-1234")
    (run,) = find_runs()
    assert run.config["seed"] == 1
    assert run.config["lr"] == 2
    assert run.tags == ["x"]
    assert run.best.step == 2
    assert run.status == "failed"
    stored = "".join(path.read_text() for path in run.path.glob("*.json*"))
    assert "refused for" in stored
    assert "sesame" not in stored
