"""The steps at which reports are stored, when a loop restarts or repeats its count."""

import warnings

import mlx.nn as nn
import mlx.optimizers as optim
import pytest

from mlx_report import BestCheckpoint, PerExample, Protector, Reporter, Run, UsageError
from tests.support.runs import Recording

VAL_LOSSES = [0.9, 0.3, 0.8]
ignore_restart_warning = pytest.mark.filterwarnings("ignore:mlx-report. the step of")


def read_points(reporter, key):
    """Return a metric's stored values by step."""
    steps, values = Run(reporter.path).series(key)
    return dict(zip(steps.tolist(), values.tolist(), strict=True))


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("validated_by", ["batch", "epoch", "global step"])
def test_steps_that_restart_keep_every_epoch(first, validated_by):
    tracker = Recording()
    with pytest.warns(RuntimeWarning) as caught, Reporter(tracker) as reporter:
        for epoch, val_loss in enumerate(VAL_LOSSES):
            for batch in range(first, first + 10):
                reporter.log({"lr": 0.1}, batch)
                reporter.log({"loss": float(10 * epoch + batch)}, batch)
            step = {"batch": batch, "epoch": epoch, "global step": 10 * epoch + batch}[validated_by]
            reporter.log({"val_loss": val_loss}, step)
    val_steps = [0, 1, 2] if validated_by == "epoch" else [first + 9, first + 19, first + 29]
    assert read_points(reporter, "loss") == {step: step for step in range(first, first + 30)}
    assert list(read_points(reporter, "lr")) == list(range(first, first + 30))
    assert read_points(reporter, "val_loss") == dict(zip(val_steps, VAL_LOSSES, strict=True))
    assert [step for step, values in tracker.points if "val_loss" in values] == val_steps
    assert Run(reporter.path).best.value == 0.3
    assert len(caught) == 1


@ignore_restart_warning
def test_a_restart_is_seen_when_epochs_are_first_logged_at_different_batches():
    with Reporter() as reporter:
        for global_step in range(0, 40, 4):
            reporter.log({"loss": global_step}, global_step % 10)
    assert list(read_points(reporter, "loss").values()) == list(range(0, 40, 4))


@ignore_restart_warning
def test_media_examples_and_new_keys_follow_the_restarted_steps():
    with Reporter() as reporter:
        for correct in (10, 40, 20):
            for batch in range(1, 6):
                reporter.log({"loss": 1.0}, batch)
            reporter.log({"sample": str(correct)}, batch)
            reporter.log({"val_acc": PerExample([1] * correct + [0] * (40 - correct))}, batch)
        reporter.log({"test_acc": 0.5}, batch)
    run = Run(reporter.path)
    assert [step for step, _ in run.media("sample")] == [5, 10, 15]
    assert read_points(reporter, "test_acc") == {15: 0.5}
    assert run.verdict.outcome == "improved"


@ignore_restart_warning
@pytest.mark.parametrize("guard_is_outermost", [False, True])
def test_a_second_training_with_the_same_callback_follows_the_first(guard_is_outermost):
    if guard_is_outermost:
        reporter = Reporter()
        callback = BestCheckpoint(nn.Linear(1, 1), wrapped_callback=reporter)
    else:
        reporter = callback = Reporter(wrapped_callback=BestCheckpoint(nn.Linear(1, 1)))
    with reporter:
        for before, after in [(4, 3), (2, 1)]:
            callback.on_val_loss_report({"iteration": 0, "val_loss": before})
            callback.on_train_loss_report({"iteration": 10, "train_loss": before})
            callback.on_val_loss_report({"iteration": 19, "val_loss": after})
            callback.on_train_loss_report({"iteration": 20, "train_loss": after})
    best = Run(reporter.path).best
    assert read_points(reporter, "val_loss") == {0: 4, 19: 3, 20: 2, 39: 1}
    assert read_points(reporter, "train_loss") == {10: 4, 20: 3, 30: 2, 40: 1}
    assert best.step == 39
    assert best.path == reporter.path / "best"


@pytest.mark.filterwarnings("ignore:mlx-report")
@pytest.mark.parametrize("first", [0, 1])
def test_an_epochs_summary_with_a_training_key_is_no_restart(first):
    with Reporter() as reporter:
        for epoch, val_loss in enumerate(VAL_LOSSES):
            for step in range(10 * epoch + 1, 10 * epoch + 11):
                reporter.log({"loss": 1.0}, step)
            reporter.log({"loss": 1.0, "val_loss": val_loss}, first + epoch)
    assert read_points(reporter, "val_loss") == dict(enumerate(VAL_LOSSES, start=first))
    assert max(read_points(reporter, "loss")) == 30


@ignore_restart_warning
def test_validation_batches_that_restart_leave_the_other_keys_steps():
    with Reporter() as reporter:
        for step in range(1, 31):
            reporter.log({"loss": 1.0}, step)
            if step % 10 == 0:
                for batch in range(3):
                    reporter.log({"val/batch_loss": 1.0}, batch)
                    reporter.log({"val/batch_acc": 1.0}, batch)
                reporter.log({"loss": 2.0}, step)
        reporter.log({"test_acc": 0.5}, 30)
    assert list(read_points(reporter, "loss")) == list(range(1, 31))
    assert read_points(reporter, "test_acc") == {30: 0.5}
    assert len(read_points(reporter, "val/batch_acc")) == 9


@ignore_restart_warning
def test_restarting_steps_continue_after_a_resume():
    run_id = None
    for val_loss in VAL_LOSSES:
        with Reporter().start(resume=run_id) as reporter:
            for batch in range(1, 11):
                reporter.log({"loss": 1.0}, batch)
            reporter.log({"val_loss": val_loss}, batch)
        run_id = reporter.path.name
    assert read_points(reporter, "val_loss") == {10: 0.9, 20: 0.3, 30: 0.8}


@ignore_restart_warning
@pytest.mark.parametrize("stopped_after", [5, 11, 20, 25])
def test_a_protector_resumes_restarting_steps_within_an_epoch(stopped_after):
    for total in (stopped_after, 40):
        reporter = Reporter(system_interval=None)
        with Protector(nn.Linear(1, 1), optim.SGD(0.1), reporter, resume=True) as protector:
            for step in protector.steps(total):
                batch = (step - 1) % 10 + 1
                reporter.log({"loss": step}, batch)
                if batch == 10:
                    reporter.log({"val_loss": abs(step - 30)}, batch)
    assert read_points(reporter, "loss") == {step: step for step in range(1, 41)}
    assert read_points(reporter, "val_loss") == {10: 20, 20: 10, 30: 0, 40: 10}
    assert Run(reporter.path).best.path == reporter.path / "best"


@pytest.mark.parametrize(
    ("key", "steps", "expected"),
    [
        ("loss", [1, 2, 3, 4, 3, 4], {1: 0, 2: 1, 3: 4, 4: 5}),
        ("val_loss", [10, 20, 10, 20], {10: 2, 20: 3}),
        ("val_loss", [10, 10], {10: 1}),
    ],
    ids=["a rewind", "checkpoints evaluated again", "a constant step"],
)
def test_other_repeated_steps_overwrite_with_one_warning(key, steps, expected):
    with pytest.warns(RuntimeWarning, match=key) as caught, Reporter() as reporter:
        for value, step in enumerate(steps):
            reporter.log({key: value}, step)
    assert read_points(reporter, key) == expected
    assert len(caught) == 1


def test_harmless_repeats_do_not_warn():
    with warnings.catch_warnings(record=True) as caught, Reporter() as reporter:
        warnings.simplefilter("always")
        for micro_batch in range(8):
            reporter.log({"loss": micro_batch}, micro_batch // 2)
        for _ in range(2):
            reporter.log({"val_loss": 1.0}, 3)
    assert read_points(reporter, "loss") == {0: 1, 1: 3, 2: 5, 3: 7}
    assert caught == []


def test_a_report_without_a_step_follows_the_highest_step():
    with Reporter() as reporter:
        for epoch in range(2):
            for batch in range(3):
                reporter.log({"loss": 3 * epoch + batch})
            reporter.log({"val_loss": 1.0}, epoch)
    assert read_points(reporter, "loss") == {step: step for step in range(6)}


@pytest.mark.parametrize("is_open", [False, True])
def test_a_new_run_can_start_at_a_step(is_open):
    reporter = Reporter()
    if is_open:
        reporter.start()
    with reporter.start(step=500):
        reporter.log({"loss": 1.0})
    assert read_points(reporter, "loss") == {501: 1}


def test_an_open_run_is_rolled_back_only_with_its_id():
    with Reporter() as reporter:
        for step in range(1, 6):
            reporter.log({"loss": 1.0}, step)
        with pytest.raises(UsageError, match="resume="):
            reporter.start(step=2)
        reporter.start(resume=reporter.path.name, step=2)
        reporter.log({"loss": 2.0})
    assert read_points(reporter, "loss") == {1: 1, 2: 1, 3: 2}
