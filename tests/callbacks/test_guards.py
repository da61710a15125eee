"""`EarlyStopping`, `DivergenceGuard` and `BestCheckpoint`."""

import contextlib
import math
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

from mlx_report import (
    BestCheckpoint,
    DivergenceGuard,
    EarlyStopping,
    Reporter,
    StopTraining,
    find_runs,
    get_resume_checkpoint,
)
from tests.support.runs import best_of
from tests.support.tiny import validation_loss


def test_a_hand_written_loop_stops_early_and_keeps_its_best():
    model = nn.Linear(1, 1)
    guards = BestCheckpoint(model, config={"a": 1}, wrapped_callback=EarlyStopping(2))
    with Reporter(wrapped_callback=guards) as reporter:
        for step, loss in enumerate([3, 4, 1, math.nan, 1, 0]):
            model.weight = mx.full((1, 1), float(step))
            reporter.on_val_loss_report({"iteration": step, "val_loss": mx.array(loss)})
    (run,) = find_runs()
    assert run.status == "stopped"
    assert run.summary.step == 4
    assert best_of(run) == (2, 1, run.path / "best")
    assert mx.load(str(run.best.path / "adapters.safetensors"))["weight"].item() == 2


def test_an_iteration_of_none_counts_as_missing():
    guard = EarlyStopping(1)
    guard.on_val_loss_report({"iteration": None, "val_loss": 1.0})
    with pytest.raises(StopTraining):
        guard.on_val_loss_report({"iteration": None, "val_loss": 2.0})


def test_non_finite_weights_never_replace_the_best(tmp_path):
    model = nn.Linear(1, 1)
    best = BestCheckpoint(model, tmp_path)
    best.on_val_loss_report({"iteration": 1, "val_loss": 2.0})
    model.bias = mx.array([math.inf])
    best.on_val_loss_report({"iteration": 2, "val_loss": 1.0})
    assert mx.load(str(tmp_path / "adapters.safetensors"), return_metadata=True)[1]["step"] == "1"


@pytest.mark.parametrize(("loss", "bias", "cause"), [(math.nan, 0, "loss"), (1, math.inf, "bias")])
def test_divergence_is_raised_after_the_report_is_passed_on(loss, bias, cause):
    model = nn.Linear(1, 1)
    reporter = Reporter()
    model.bias = mx.array([bias])
    with pytest.raises(StopTraining, match=f"{cause}.* at step 7"), reporter:
        guard = DivergenceGuard(model, wrapped_callback=reporter)
        guard.on_train_loss_report({"iteration": 7, "train_loss": loss})
    (run,) = find_runs()
    assert run.status == "diverged"
    assert run.summary.step == 7


def test_a_missing_folder_has_no_resume_checkpoint():
    assert get_resume_checkpoint("nowhere") is None


def report_validations(callback, values, key="val_loss", first_step=0, model=None):
    """Report each value as a validation. The model's weight is set to the step."""
    for step, value in enumerate(values, first_step):
        if model is not None:
            model.weight = mx.full((1, 1), float(step))
        callback.on_val_loss_report({"iteration": step, key: value})


def read_saved_weight(folder):
    return mx.load(f"{folder}/adapters.safetensors")["weight"].item()


@pytest.mark.parametrize("where", ["reporter", "guards", "nowhere"])
def test_the_guards_follow_the_monitored_metric_wherever_it_is_named(where):
    model = nn.Linear(1, 1)
    options = {where: {"monitor": "val_acc"}}
    patience = EarlyStopping(2, **options.get("guards", {}))
    best = BestCheckpoint(model, wrapped_callback=patience, **options.get("guards", {}))
    with Reporter(wrapped_callback=best, **options.get("reporter", {})) as reporter:
        report_validations(reporter, [0.2, 0.8, 0.5, 0.8, 0.9], "val_acc", model=model)
    (run,) = find_runs()
    assert run.status == "stopped"
    assert run.summary.step == 3
    assert run.best.value == 0.8
    assert read_saved_weight(run.best.path) == 1
    assert best.value == 0.8
    assert best.val_loss == math.inf


class Quantiser(nn.Module):
    """A frozen base, BatchNorm, and a frozen array that the forward pass moves."""

    def __init__(self):
        super().__init__()
        mx.random.seed(0)
        self.base = nn.Linear(4, 4)
        self.norm = nn.BatchNorm(4)
        self.centre = mx.zeros(4)
        self.base.freeze()
        self.freeze(keys="centre", recurse=False)

    def __call__(self, x):
        if self.training:
            self.centre = (self.centre + x.mean(0)) / 2
        return self.norm(self.base(x - self.centre))


def test_the_best_weights_reload_to_the_same_outputs_without_the_frozen_base():
    model = Quantiser()
    x = mx.random.normal((8, 4)) + 3
    best = BestCheckpoint(model, "best")
    model(x)
    report_validations(best, [1.0])
    assert not [name for name in mx.load("best/adapters.safetensors") if name.startswith("base")]
    fresh = Quantiser().load_weights("best/adapters.safetensors", strict=False)
    assert mx.array_equal(fresh.eval()(x), model.eval()(x))


@pytest.mark.parametrize("guard", [EarlyStopping(1), DivergenceGuard()], ids=["patience", "NaN"])
def test_a_guard_that_is_never_called_warns_once_and_early(guard, caplog):
    with Reporter(wrapped_callback=guard) as reporter:
        for step in range(3):
            reporter.log({"train_loss": 1, "val_loss": 1}, step)
        assert f"{type(guard).__name__} has received no reports" in caplog.text
    assert caplog.text.count("mlx-report") == 1


def test_only_the_guard_that_got_no_reports_warns_at_the_end(caplog):
    with Reporter(
        wrapped_callback=EarlyStopping(1, wrapped_callback=DivergenceGuard())
    ) as reporter:
        for step in range(3):
            reporter.on_train_loss_report({"iteration": step, "loss": 1})
        assert caplog.text == ""
    assert "EarlyStopping has received no reports" in caplog.text
    assert "Divergence" not in caplog.text


def test_a_guard_that_lacks_its_key_names_those_that_it_saw(caplog):
    report_validations(EarlyStopping(1, monitor="val_acc"), [1, 2, 3], "accuracy")
    DivergenceGuard().on_train_loss_report({"iteration": 1, "cost": math.nan})
    assert caplog.text.count("monitors 'val_acc', but the reports contain only: accuracy") == 1
    assert "monitors 'train_loss', but the reports contain only: cost" in caplog.text


@pytest.mark.parametrize("steps", [[1], [1, 2]])
def test_a_guard_warns_of_its_key_after_a_whole_step_without_it(caplog, steps):
    with Reporter(wrapped_callback=EarlyStopping(1, monitor="val_acc")) as reporter:
        for step in steps:
            reporter.on_val_loss_report({"iteration": step, "val_a": 1})
            reporter.on_val_loss_report({"iteration": step, "val_b": 1})
        assert ("monitors 'val_acc'" in caplog.text) == (len(steps) > 1)
    assert caplog.text.count("only: val_a, val_b") == 1


@pytest.mark.parametrize("arrangement", ["wrapped", "wrapping", "no reporter"])
def test_reused_guards_are_reset_for_each_run(arrangement):
    model = nn.Linear(1, 1)
    reporter = Reporter()
    inner = reporter if arrangement == "wrapping" else None
    outermost = BestCheckpoint(
        model, "kept", wrapped_callback=EarlyStopping(2, wrapped_callback=inner)
    )
    if arrangement == "wrapped":
        outermost = reporter = Reporter(wrapped_callback=outermost)
    for losses in ([3, 1, 2], [9, 8, 7]):
        with contextlib.nullcontext() if arrangement == "no reporter" else reporter:
            report_validations(outermost, losses, model=model)
    assert read_saved_weight("kept") == 2
    if arrangement != "no reporter":
        first, second = find_runs()
        assert first.best.path is None
        assert second.best.path == Path("kept").resolve()
        assert second.status == "finished"


def test_early_stopping_keeps_its_count_after_a_resume():
    with Reporter(wrapped_callback=EarlyStopping(3)) as first:
        report_validations(first, [1, 2, 3])
    with Reporter(wrapped_callback=EarlyStopping(3)).start(resume=first.path.name) as second:
        report_validations(second, [4, 5], first_step=3)
    assert find_runs()[0].status == "stopped"
    assert find_runs()[0].summary.step == 3


@pytest.mark.parametrize("path", [None, "kept"])
@pytest.mark.parametrize(("kept_step", "best_step"), [(None, 2), (2, 2), (1, 2.5)])
def test_after_a_resume_the_best_weights_exclude_rolled_back_steps(path, kept_step, best_step):
    model = nn.Linear(1, 1)
    with Reporter(wrapped_callback=BestCheckpoint(model, path)) as first:
        report_validations(first, [5, 4, 1], model=model)
    best = BestCheckpoint(model, path)
    with Reporter(wrapped_callback=best).start(resume=first.path.name, step=kept_step) as second:
        model.weight = mx.full((1, 1), 2.5)
        report_validations(second, [3], first_step=3)
    assert read_saved_weight(find_runs()[0].best.path) == best_step
    if kept_step == 1:
        assert read_saved_weight(f"{best.path}-rolled-back-2") == 2


def test_an_early_stop_under_mlx_lms_train_says_where_the_weights_are(tiny, caplog):
    from mlx_lm import load
    from mlx_lm.tuner.datasets import CacheDataset, load_local_dataset
    from mlx_lm.tuner.trainer import TrainingArgs, train
    from mlx_lm.tuner.utils import linear_to_lora_layers

    config = {"num_layers": 1, "lora_parameters": {"rank": 2, "scale": 1.0, "dropout": 0.0}}
    model, tokenizer = load(str(tiny / "model"))
    linear_to_lora_layers(model.freeze(), *config.values())
    data = map(CacheDataset, load_local_dataset(tiny / "data", tokenizer, SimpleNamespace())[:2])
    arguments = (model, optim.SGD(0), *data, TrainingArgs(steps_per_eval=2, val_batches=-1))
    with pytest.raises(StopTraining):
        train(*arguments, training_callback=EarlyStopping(1, 0.1))
    assert "only in memory" in caplog.text
    guards = EarlyStopping(1, 0.1, wrapped_callback=BestCheckpoint(model))
    with Reporter(config=config, wrapped_callback=guards) as reporter:
        train(*arguments, training_callback=reporter)
    best = find_runs()[0].best
    assert f"The best weights are in {reporter.path / 'best'}" in caplog.text
    assert validation_loss(tiny, best.path) == pytest.approx(best.val_loss)


@pytest.mark.parametrize("guard", [EarlyStopping(1), DivergenceGuard()], ids=["patience", "NaN"])
def test_a_stop_that_the_trainer_ignores_is_recorded(guard, caplog):
    with Reporter(wrapped_callback=guard) as reporter:
        for step in range(6):
            with contextlib.suppress(Exception):
                loss = math.nan if step == 1 else 1.0
                reporter.on_train_loss_report({"iteration": step, "train_loss": loss})
                reporter.on_val_loss_report({"iteration": step, "val_loss": 1.0 + step})
    (run,) = find_runs()
    assert run.status == "finished"
    assert f"{type(guard).__name__} raised StopTraining at step 1" in run.reason
    assert caplog.text.count(run.reason) == 1


def test_a_stop_that_is_caught_and_obeyed_reads_as_stopped():
    with Reporter(wrapped_callback=EarlyStopping(1)) as reporter:
        with contextlib.suppress(StopTraining):
            report_validations(reporter, [1, 2, 3])
        reporter.log({"test_loss": 1.0})
    assert find_runs()[0].status == "stopped"
