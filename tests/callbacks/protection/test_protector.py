"""Hand-written loops under a `Protector`."""

import contextlib
import math
import os
import random
import signal
from collections import Counter, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlx_report import (
    AverageMeter,
    ProgressMeter,
    Protector,
    Reporter,
    RunningMeter,
    StopTraining,
    UsageError,
    find_runs,
    get_resume_checkpoint,
    set_seeds,
)
from tests.support import readback
from tests.support.runs import best_of


class CrashError(Exception):
    pass


def crash_at(crash_step):
    def after_step(step, protector):
        if step == crash_step:
            raise CrashError

    return after_step


def adam():
    return optim.Adam(1e-2)


def train(log_dir="out", total=12, after_step=None, optimizer=adam, seed=0, config=None, **options):
    """Run a compiled loop that uses every random generator and halves its learning rate."""
    set_seeds(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm(4), nn.Dropout(0.3), nn.Linear(4, 1))
    model.layers[0].freeze()
    optimizer = optimizer()
    optimizer.init(model.trainable_parameters())
    state = [model.state, optimizer.state, mx.random.state]

    def update(x):
        loss, gradients = nn.value_and_grad(model, lambda: model(x).square().mean())()
        optimizer.update(model, gradients)
        return loss

    update = mx.compile(update, state, state)
    reporter = Reporter(log_dir=log_dir, config=config, system_interval=None)
    options = {"resume": True, "save_every": 4} | options
    with Protector(model, optimizer, reporter, **options) as protector:
        generator = protector.state.setdefault("generator", np.random.default_rng(1))
        for step in protector.steps(total):
            x = np.random.rand(8, 3) * random.random() + generator.random((8, 3))
            reporter.log({"loss": update(mx.array(x, mx.float32))}, step)
            if step % 3 == 0:
                optimizer.learning_rate = optimizer.learning_rate / 2
                reporter.log({"val/loss": abs(step - 6)}, step)
            if after_step is not None:
                after_step(step, protector)
    return {name: array.tolist() for name, array in tree_flatten(model.parameters())}


def several_optimizers():
    return optim.MultiOptimizer([optim.SGD(0.1, 0.9), adam()], [lambda name, _: "bias" in name])


@pytest.mark.parametrize("optimizer", [adam, several_optimizers])
def test_a_compiled_loop_resumes_exactly(optimizer):
    uninterrupted = train("whole", optimizer=optimizer)
    with pytest.raises(CrashError):
        train(after_step=crash_at(7), optimizer=optimizer)
    assert train(optimizer=optimizer) == uninterrupted
    (run,) = find_runs("out")
    assert readback.journal(run) == readback.journal(find_runs("whole")[0])
    assert run.status == "finished"
    assert best_of(run) == (6, 0, run.path / "best")
    assert "layers.0.weight" not in mx.load(str(run.best.path / "adapters.safetensors"))


@pytest.mark.parametrize(("number", "raised"), [(2, KeyboardInterrupt), (15, SystemExit)])
def test_a_signal_finishes_the_step_saves_and_then_has_its_usual_effect(number, raised):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(raised):
        train(after_step=lambda step, _: step == 5 and os.kill(os.getpid(), number))
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert find_runs()[0].status == "interrupted"
    assert get_resume_checkpoint("out").name == "0000005"
    assert train() == train("whole")


def test_an_early_stop_stays_stopped_until_it_is_given_more_patience():
    for _ in range(2):
        train(total=99, early_stop=2)
        (run,) = find_runs()
        assert run.status == "stopped"
        assert run.summary.step == 12
    train(total=99, early_stop=3)
    assert find_runs()[0].summary.step == 15


def test_a_time_limit_and_a_request_stop_after_the_step():
    train(max_minutes=1e-9)
    assert find_runs()[0].status == "stopped"
    assert get_resume_checkpoint("out").name == "0000001"
    train(after_step=lambda step, protector: step == 3 and protector.stop("enough"))
    assert find_runs()[0].reason == "enough"
    assert get_resume_checkpoint("out").name == "0000003"


def train_with_losses(losses, nan_weights_at=None):
    model = nn.Linear(1, 1)
    reporter = Reporter()
    with Protector(model, optim.SGD(0.1), reporter, save_every=2) as protector:
        for step in protector.steps(len(losses)):
            if step == nan_weights_at:
                model.bias = mx.array([math.nan])
            reporter.log({"train/loss": losses[step - 1], "val_acc": step}, step)


@pytest.mark.parametrize(
    ("losses", "nan_weights_at", "cause", "last_saved"),
    [
        ([1, 1, math.nan, 1, 1], 3, "bias are not finite at step 3", 2),
        ([1] * 5, 3, "bias are not finite at step 4", 2),
        ([1] + [math.inf] * 20, None, "loss is inf at step 11", 10),
    ],
    ids=["with a NaN loss", "found before a save", "a loss that stays"],
)
def test_divergence_is_raised_and_no_non_finite_weights_are_saved(
    losses, nan_weights_at, cause, last_saved
):
    with pytest.raises(StopTraining, match=cause):
        train_with_losses(losses, nan_weights_at)
    (run,) = find_runs()
    assert run.status == "diverged"
    assert int(get_resume_checkpoint(".").name) == last_saved
    saved = list(run.path.rglob("adapters.safetensors"))
    assert run.path / "best/adapters.safetensors" in saved
    for path in saved:
        assert mx.isfinite(mx.load(str(path))["bias"])


def test_an_occasional_nan_loss_is_recorded_and_training_continues():
    train_with_losses([1, math.nan, 1] * 12)
    (run,) = find_runs()
    assert run.status == "finished"
    assert np.isnan(run.series("train/loss")[1]).sum() == 12


def test_user_state_is_restored_and_only_an_unsavable_entry_is_skipped(caplog):
    kept = {
        "plain": {1: (2**100, math.inf, None, "猫"), "set": {1, 2}},
        "collections": [defaultdict(list, a=[1]), Counter("aab"), deque([1], 3)],
        "numpy": [np.arange(3.0), np.float16(0.5)],
    }
    extra = {"mlx": mx.ones(2, mx.bfloat16), "odd": object()}
    train(total=4, after_step=lambda _, protector: protector.state.update(kept | extra))
    restored = {}
    train(total=5, after_step=lambda _, protector: restored.update(protector.state))
    assert repr({key: restored[key] for key in kept}) == repr(kept)
    assert restored["mlx"].dtype == mx.bfloat16
    assert "odd" not in restored
    assert "state['odd'] is not saved" in caplog.text
    assert "may not be exact" in caplog.text


def test_another_frozen_base_is_refused_and_the_run_is_untouched():
    train(total=4)
    before = (find_runs()[0].path / "journal-0.jsonl").read_bytes()
    with pytest.raises(UsageError, match=r"base model has changed \(its layers.0"):
        train(seed=1)
    assert (find_runs()[0].path / "journal-0.jsonl").read_bytes() == before


def test_a_new_learning_rate_applies_after_a_resume():
    before = train(total=4)
    after = train(total=5, optimizer=lambda: optim.Adam(0.0))
    assert after["layers.3.weight"] == before["layers.3.weight"]


def test_runs_that_share_a_folder_each_resume_their_own(caplog):
    for lr in (1, 2):
        train(total=2, config={"lr": lr, "steps": 2})  # It ends before the learning rate changes.
    train(total=6, config={"lr": 1, "steps": 6})
    assert [run.summary.step for run in find_runs()] == [6, 2]
    train(total=8, config={"lr": 3}, resume=find_runs()[1].id)
    assert [run.summary.step for run in find_runs()] == [6, 8]
    assert "with changed lr (2 -> 3)" in caplog.text


def test_a_damaged_checkpoint_falls_back_to_the_older_one_and_then_to_an_error(caplog):
    def corrupt(folder):
        path = folder / "optimizer.safetensors"
        path.write_bytes(path.read_bytes()[:-8] + bytes(8))

    train(total=8)
    corrupt(get_resume_checkpoint("out"))
    assert train() == train("whole")
    assert "0000008 is damaged" in caplog.text
    for folder in find_runs("out")[0].path.glob("checkpoints/*"):
        corrupt(folder)
    with pytest.raises(UsageError, match="every checkpoint is damaged"):
        train()


def test_a_monitored_key_that_is_never_logged_gives_a_warning(caplog):
    reporter = Reporter(monitor="val_acc")
    with Protector(nn.Linear(1, 1), adam(), reporter) as protector:
        for step in protector.steps(2):
            reporter.log({"accuracy": 1}, step)
    assert "'val_acc' was not logged" in caplog.text
    assert "one of: accuracy" in caplog.text


def test_a_protector_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(train).result() == train("whole")


def test_misuse_raises_a_clear_error():
    parts = (nn.Linear(1, 1), adam(), Reporter())
    with pytest.raises(UsageError, match="save_every must be"):
        Protector(*parts, save_every=0)
    with pytest.raises(UsageError, match="enter the protector first"):
        next(Protector(*parts).steps(1))


def test_a_folder_that_was_renamed_resumes():
    train(total=4)
    Path("out").rename("elsewhere")
    assert train("elsewhere") == train("whole")
    assert len(find_runs("elsewhere")) == 1


def test_another_kind_of_optimizer_is_refused():
    train(total=4)
    with pytest.raises(UsageError, match=r"optimizer \(Adam -> SGD\)"):
        train(optimizer=lambda: optim.SGD(0.1))


def test_a_loop_over_epochs_keeps_the_reports_of_its_batches():
    for epochs in (2, 3):
        reporter = Reporter()
        with Protector(nn.Linear(1, 1), adam(), reporter, resume=True) as protector:
            for epoch in protector.steps(epochs):
                reporter.log({"val_loss": epoch}, 10 * epoch)
    (run,) = find_runs()
    assert run.series("val_loss")[0].tolist() == [10, 20, 30]
    assert best_of(run) == (10, 1, run.path / "best")


def test_without_a_monitor_the_best_candidate_metric_takes_over():
    reporter = Reporter()
    with Protector(nn.Linear(1, 1), adam(), reporter, early_stop=2) as protector:
        reporter.log({"test_acc": 0.5}, 0)
        for step in protector.steps(9):
            reporter.log({"val_acc": step}, step)
            reporter.log({"val_loss": step}, step)
    (run,) = find_runs()
    assert run.summary.step == 3
    assert run.best.key == "val_loss"
    assert best_of(run) == (1, 1, run.path / "best")


@pytest.mark.parametrize(
    ("steps", "warning"),
    [
        (lambda protector: range(2), "never iterated over"),
        (lambda protector: zip(range(2), protector.steps(2), strict=False), "exited during step 2"),
        (
            lambda protector: protector.steps(2),
            "nothing to monitor",
        ),
    ],
)
def test_an_unprotected_loop_gives_a_warning(steps, warning, caplog):
    with Protector(nn.Linear(1, 1), adam(), Reporter()) as protector:
        list(steps(protector))
    assert warning in caplog.text


def test_a_frozen_array_whose_rows_change_places_is_saved():
    model = nn.Sequential(nn.Linear(2, 2).freeze(), nn.Linear(2, 1))
    with Protector(model, optim.SGD(0.1), Reporter()) as protector:
        for _ in protector.steps(1):
            model.layers[0].weight = model.layers[0].weight[::-1]
    saved = mx.load(str(get_resume_checkpoint(".") / "adapters.safetensors"))
    assert mx.array_equal(saved["layers.0.weight"], model.layers[0].weight)


def train_gan(log_dir, total, group):
    set_seeds(0)
    models = [nn.Linear(2, 2), nn.Linear(2, 1)]
    optimizers = [adam(), optim.SGD(0.1, 0.9)]
    reporter = Reporter(log_dir=log_dir)
    with Protector(group(models), group(optimizers), reporter, resume=True) as protector:
        for _ in protector.steps(total):
            for model, optimizer in zip(models, optimizers, strict=True):
                loss = nn.value_and_grad(model, lambda model, x: model(x).square().mean())
                optimizer.update(model, loss(model, mx.random.normal((4, 2)))[1])
    return [model.weight.tolist() for model in models]


@pytest.mark.parametrize("group", [list, tuple, lambda pair: dict(zip("gd", pair, strict=True))])
def test_several_models_and_optimizers_resume_exactly(group):
    train_gan("out", 3, group)
    assert train_gan("out", 6, group) == train_gan("whole", 6, group)
    assert len(find_runs("out")) == 1


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("model", None),
        ("model", {"weight": mx.ones(2)}),
        ("model", {0: nn.Linear(1, 1)}),
        ("model", adam()),
        ("optimizer", None),
        ("optimizer", [adam(), "sgd"]),
        ("optimizer", nn.Linear(1, 1)),
        ("save_every", "epoch"),
        ("resume", Path("out")),
    ],
)
def test_an_argument_of_the_wrong_type_is_refused_by_name(argument, value):
    arguments = {"model": nn.Linear(1, 1), "optimizer": adam(), "reporter": Reporter()}
    with pytest.raises(UsageError, match=argument):
        Protector(**arguments | {argument: value})


def test_steps_refuses_a_loader():
    protector = Protector(nn.Linear(1, 1), adam(), Reporter())
    with protector, pytest.raises(UsageError, match="number of steps"):
        next(protector.steps(["batch"]))


def list_checkpoints_seen(total, reports_in_step=1, **options):
    """Return the steps at which a kill would have left a checkpoint."""
    reporter = Reporter()
    seen = set()
    with Protector(nn.Linear(1, 1), adam(), reporter, **options) as protector:
        for step in protector.steps(total):
            for batch in range(reports_in_step):
                reporter.log({"loss": 1.0}, step * reports_in_step + batch)
            seen.update(int(path.name) for path in reporter.path.glob("checkpoints/*"))
    return sorted(seen)


@pytest.mark.parametrize(("reports", "expected"), [(200, [1, 2, 3, 4]), (50, [2, 4]), (3, [])])
def test_a_loop_over_epochs_is_saved_by_its_reports(reports, expected):
    assert list_checkpoints_seen(5, reports) == expected


@pytest.mark.parametrize(("save_every", "expected"), [(100, [1, 2]), (None, [])])
def test_slow_steps_are_saved_by_time(save_every, expected, monkeypatch):
    monkeypatch.setattr("mlx_report.callbacks.protection.protection.SAVE_SECONDS", 0)
    assert list_checkpoints_seen(3, save_every=save_every) == expected


@pytest.mark.parametrize("meter", [AverageMeter, RunningMeter])
@pytest.mark.parametrize(("bad_steps", "status"), [([7], "finished"), (range(7, 99), "diverged")])
def test_one_nan_in_a_meter_is_not_divergence(meter, bad_steps, status):
    reporter = Reporter()
    progress = ProgressMeter(40, [meter("loss")], reporter=reporter)
    protector = Protector(nn.Linear(1, 1), adam(), reporter)
    with contextlib.suppress(StopTraining), protector:
        for step in protector.steps(40):
            progress.update(loss=math.nan if step in bad_steps else 1.0)
            progress.display(step)
    assert find_runs()[0].status == status
    assert np.isnan(find_runs()[0].series("loss")[1][6])


@pytest.mark.parametrize(("trains_until", "status"), [(40, "finished"), (15, "diverged")])
def test_a_nan_loss_is_divergence_only_once_the_weights_stop_changing(trains_until, status):
    model = nn.Linear(1, 1)
    reporter = Reporter()
    with contextlib.suppress(StopTraining), Protector(model, adam(), reporter) as protector:
        for step in protector.steps(40):
            if step <= trains_until:
                model.weight = model.weight + 1
            reporter.log({"loss": math.nan}, step)
    assert find_runs()[0].status == status
