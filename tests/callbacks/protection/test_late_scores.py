"""Best weights are saved only for a score that is logged before training moves on."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

from mlx_report import BestCheckpoint, Protector, Reporter, find_runs


def train(report, total=40):
    """Set the weight to the step number, and call `report(log, step)`, at each step."""
    model = nn.Linear(1, 1, bias=False)
    reporter = Reporter(system_interval=None)
    with Protector(model, optim.SGD(0.1), reporter, resume=True) as protector:
        for step in protector.steps(total):
            model.weight = mx.array([[float(step)]])
            report(reporter.log, step)


def read_best_weight():
    path = find_runs()[0].path / "best/adapters.safetensors"
    return mx.load(str(path))["weight"].item() if path.exists() else None


def call_on_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function, *arguments).result()


@pytest.mark.parametrize("first", [0, 10])
@pytest.mark.parametrize(
    ("delay", "train_every", "threaded"),
    [(7, 1, False), (1, 1, False), (7, 10, False), (7, 99, False), (1, 99, True), (7, 1, True)],
)
def test_a_late_score_saves_no_weights(delay, train_every, threaded, first, caplog):
    def report(log, step):
        if step % train_every == 0:
            log({"loss": 1.0}, step)
        scored_step = step - delay
        if scored_step >= first and scored_step % 10 == 0:
            values = {"val_loss": abs(scored_step - first)}
            if threaded:
                call_on_another_thread(log, values, scored_step)
            else:
                log(values, scored_step)

    train(report)
    assert read_best_weight() is None
    assert find_runs()[0].best.step == first
    assert caplog.text.count("no best weights are saved") == 1


def test_a_late_score_leaves_the_weights_of_a_timely_one():
    def report(log, step):
        if step in (5, 20):
            log({"val_loss": 3 / step}, step)
        if step == 30:
            log({"val_loss": 0.0}, 25)

    train(report)
    assert read_best_weight() == 20
    assert find_runs()[0].best.path is None


@pytest.mark.parametrize(
    ("train_step", "val_step"),
    [
        pytest.param(lambda n: n, lambda n: n, id="steps"),
        pytest.param(lambda n: n - 1, lambda n: n - 1, id="steps from 0"),
        pytest.param(lambda n: n // 4, lambda n: n // 4, id="updates"),
        pytest.param(lambda n: n * 512, lambda n: n * 512, id="tokens"),
        pytest.param(lambda n: n, lambda n: n // 10, id="validation by epoch"),
        pytest.param(lambda n: n, lambda n: n // 10 - 1, id="by epoch from 0"),
        pytest.param(lambda n: n * 50, lambda n: n, id="a loop over epochs"),
        pytest.param(lambda n: None, lambda n: None, id="no steps"),
    ],
)
@pytest.mark.parametrize("best", [10, 30])
def test_a_timely_score_is_saved_however_steps_are_counted(train_step, val_step, best, caplog):
    def report(log, step):
        log({"loss": 1.0}, train_step(step))
        if step % 10 == 0:
            log({"val_loss": abs(step - best)}, val_step(step))

    train(report)
    assert read_best_weight() == best
    assert "no best weights" not in caplog.text


EPOCHS = pytest.mark.parametrize(
    ("length", "every", "first"),
    [(2, 1, 1), (3, 1, 0), (4, 2, 1), (6, 2, 1), (6, 10, 1), (6, 10, 0)],
)


@EPOCHS
@pytest.mark.parametrize("best", [1, 3])
def test_short_epochs_and_rare_validations_are_timely(length, every, first, best, caplog):
    interval = length * every

    def report(log, step):
        log({"loss": 1.0}, step)
        if step % interval == 0:
            log({"val_loss": abs(step - best * interval)}, step // length - 1 + first)

    train(report, total=4 * interval)
    assert read_best_weight() == best * interval
    assert "no best weights" not in caplog.text


@EPOCHS
def test_a_guard_saves_short_epochs_and_rare_validations(length, every, first):
    model = nn.Linear(1, 1, bias=False)
    with Reporter(wrapped_callback=BestCheckpoint(model)) as reporter:
        for epoch in range(1, 3 * every + 1):
            reporter.on_train_loss_report({"iteration": epoch * length, "train_loss": 1.0})
            model.weight = mx.array([[float(epoch)]])
            if epoch % every == 0:
                reporter.on_val_loss_report({"iteration": epoch - 1 + first, "val_loss": epoch})
    assert read_best_weight() == every


def test_scores_that_are_one_validation_late_save_no_weights():
    def report(log, step):
        log({"loss": 1.0}, step)
        if step % 10 == 0 and step > 10:
            log({"val_loss": step}, step - 10)

    train(report)
    assert read_best_weight() is None


def test_validation_by_epoch_is_still_timely_after_a_resume():
    def report(log, step):
        log({"loss": 1.0}, step)
        if step % 10 == 0:
            log({"val_loss": abs(step - 30)}, step // 10)

    train(report, total=20)
    train(report, total=40)
    assert read_best_weight() == 30


@pytest.mark.parametrize("delay", [1, 2])
def test_a_late_score_in_a_loop_over_epochs_saves_no_weights(delay):
    def report(log, epoch):
        log({"loss": 1.0}, 100 * epoch)
        if epoch > delay:
            log({"val_loss": epoch}, epoch - delay)

    train(report, total=8)
    assert read_best_weight() is None


def test_a_thread_that_the_step_waits_for_is_not_late():
    train(lambda log, step: call_on_another_thread(log, {"val_loss": abs(step - 3)}, step), total=5)
    assert read_best_weight() == 3


@pytest.mark.parametrize(("delay", "kept"), [(0, 20), (7, None)])
def test_a_guard_saves_no_weights_for_a_late_score_either(delay, kept):
    model = nn.Linear(1, 1, bias=False)
    with Reporter(wrapped_callback=BestCheckpoint(model)) as reporter:
        for step in range(1, 40):
            model.weight = mx.array([[float(step)]])
            reporter.on_train_loss_report({"iteration": step, "train_loss": 1.0})
            scored_step = step - delay
            if scored_step in (10, 20, 30):
                reporter.on_val_loss_report(
                    {"iteration": scored_step, "val_loss": abs(scored_step - 20)}
                )
    assert read_best_weight() == kept


@pytest.mark.filterwarnings("ignore:mlx-report")
def test_a_guard_saves_by_epoch_when_the_batches_are_counted_anew_in_each():
    model = nn.Linear(1, 1, bias=False)
    with Reporter(wrapped_callback=BestCheckpoint(model)) as reporter:
        for epoch in range(1, 5):
            for batch in range(20):
                reporter.on_train_loss_report({"iteration": batch, "train_loss": 1.0})
            model.weight = mx.array([[float(epoch)]])
            reporter.on_val_loss_report({"iteration": epoch, "val_loss": abs(epoch - 3)})
    assert read_best_weight() == 3
