"""Loops over epochs and batches, and loops with several models, under a `Protector`."""

import contextlib
import io
import os
import random
import signal
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlx_report import (
    ProgressMeter,
    Protector,
    Reporter,
    UsageError,
    find_runs,
    get_resume_checkpoint,
    load_weights,
    set_seeds,
)
from tests.support.processes import ROOT, forked
from tests.support.runs import best_of
from tests.support.tiny import same_weights


class CrashError(Exception):
    pass


def crash(protector):
    raise CrashError


def terminate(protector):
    os.kill(os.getpid(), signal.SIGTERM)


def list_weights(model):
    return {name: array.tolist() for name, array in tree_flatten(model.parameters())}


def read_curves(log_dir):
    (run,) = find_runs(log_dir)
    return [part.tolist() for key in ("train_loss", "val_loss") for part in run.series(key)]


SHUFFLES = {
    "numpy": lambda generator: np.random.permutation(18),
    "mlx": lambda generator: np.array(mx.random.permutation(18)),
    "python": lambda generator: np.array(random.sample(range(18), 18)),
    "generator": lambda generator: generator.permutation(18),
}


def train(log_dir="out", *, epochs=3, events=None, shuffle=SHUFFLES["numpy"], frozen_key=False):
    """Train an autoencoder that draws noise inside its compiled step, five batches an epoch."""
    set_seeds(0)
    data = np.random.rand(18, 3).astype(np.float32)
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm(2), nn.Dropout(0.2), nn.Linear(2, 3))
    optimizer = optim.Adam(1e-2)
    state = [model.state, optimizer.state]
    if not frozen_key:
        state.append(mx.random.state)

    def compute_loss(x):
        return nn.losses.mse_loss(model(x + mx.random.normal(x.shape)), x)

    def update(x):
        loss, gradients = nn.value_and_grad(model, compute_loss)(x)
        optimizer.update(model, gradients)
        return loss

    def augment(order):
        for start in range(0, len(order), 4):
            yield mx.array(data[order[start : start + 4]] * np.random.rand())

    update = mx.compile(update, state, state)
    reporter = Reporter(log_dir=log_dir, system_interval=None)
    with Protector(model, optimizer, reporter, resume=True, save_every=2) as protector:
        generator = protector.state.setdefault("generator", np.random.default_rng(1))
        for _ in protector.epochs(epochs):
            # A resume in mid-epoch runs these again, and they must count only once.
            optimizer.learning_rate *= 0.9
            model.layers[0].bias = model.layers[0].bias / 2
            protector.state["scale"] = protector.state.get("scale", 1) + 1
            model.train()
            for step, batch in protector.batches(augment(shuffle(generator))):
                loss = update(batch * protector.state["scale"] + generator.random())
                reporter.log({"train_loss": loss}, step)
                if step in (events or {}):
                    events[step](protector)
            model.eval()
            reporter.log({"val_loss": compute_loss(mx.array(data))}, protector.step)
    return list_weights(model)


@pytest.fixture
def _uncompiled():
    """Skip compilation, which takes most of a test's time."""
    mx.disable_compile()
    yield
    mx.enable_compile()


def test_a_compiled_loop_resumes_exactly_after_each_kind_of_ending(caplog):
    uninterrupted = train("whole")
    with pytest.raises(SystemExit):
        train(events={3: terminate})
    assert get_resume_checkpoint("out").name == "0000003"
    with pytest.raises(CrashError):
        train(events={8: crash})
    assert train() == uninterrupted
    assert read_curves("out") == read_curves("whole")
    assert find_runs("out")[0].best.step == find_runs("whole")[0].best.step
    assert "not exact" not in caplog.text


@pytest.mark.slow
@pytest.mark.usefixtures("_uncompiled")
@pytest.mark.parametrize("shuffle", SHUFFLES.values(), ids=SHUFFLES)
def test_a_loop_that_is_stopped_after_every_batch_resumes_exactly(shuffle):
    for step in range(1, 11):
        with pytest.raises(SystemExit):
            train(epochs=2, events={step: terminate}, shuffle=shuffle)
    assert train(epochs=2, shuffle=shuffle) == train("whole", epochs=2, shuffle=shuffle)
    assert read_curves("out") == read_curves("whole")
    assert train(shuffle=shuffle) == train("whole", shuffle=shuffle)


@pytest.mark.usefixtures("_uncompiled")
def test_a_stop_in_mid_epoch_ends_both_loops_and_resumes_exactly():
    train(events={7: Protector.stop})
    assert find_runs("out")[0].status == "stopped"
    assert read_curves("out")[2] == [5, 7]
    assert train() == train("whole")


@pytest.mark.usefixtures("_uncompiled")
def test_a_shuffle_that_cannot_be_repeated_gives_a_warning(caplog):
    train(events={2: Protector.stop}, shuffle=lambda _: np.arange(18))
    train(shuffle=lambda _: np.arange(18)[::-1])
    assert "not exact" in caplog.text


@pytest.mark.usefixtures("_uncompiled")
def test_a_loader_that_has_become_too_short_is_refused():
    train(events={4: Protector.stop})
    with pytest.raises(UsageError, match="only 2"):
        train(shuffle=lambda _: np.arange(8))
    assert train() == train("whole")


@pytest.mark.external
def test_a_compiled_step_without_the_random_state_gives_a_warning(caplog):
    train(epochs=1, frozen_key=True, shuffle=lambda _: np.arange(20) % 18)
    assert caplog.text.count("Add mx.random.state") == 1


def protect(**options):
    return Protector(nn.Linear(1, 1), optim.SGD(0.1), Reporter(), resume=True, **options)


def test_early_stopping_ends_the_epochs_and_stays_stopped():
    seen = []
    for _ in range(2):
        reporter = Reporter()
        protector = Protector(nn.Linear(1, 1), optim.SGD(0.1), reporter, resume=True, early_stop=2)
        with protector:
            for epoch in protector.epochs(9):
                seen += [step for step, _ in protector.batches("ab")]
                reporter.log({"val_loss": epoch}, protector.step)
    assert seen == [1, 2, 3, 4, 5, 6]


def test_a_break_ends_only_the_epoch():
    seen = []
    with protect() as protector:
        for _ in protector.epochs(2):
            for step, batch in protector.batches("abc"):
                seen.append((step, batch))
                if batch == "b":
                    break
    assert seen == [(1, "a"), (2, "b"), (3, "a"), (4, "b")]
    assert get_resume_checkpoint(".").name == "0000004"


def test_tracked_bars_continue_from_the_checkpoint():
    pipe = io.StringIO()
    for _ in range(2):
        with protect() as protector:
            for _ in ProgressMeter.track(protector.epochs(2), "epoch", file=pipe):
                for step, _ in ProgressMeter.track(protector.batches("abc"), file=pipe):
                    if step == 4:
                        protector.stop()
    counts = [line.partition("[")[2][:3] for line in pipe.getvalue().splitlines()]
    assert counts[:2] == ["3/3", "1/3"]
    assert counts[3:] == ["3/3", "2/2"]


def test_misuse_of_epochs_and_batches_is_refused():
    with protect() as protector:
        with pytest.raises(UsageError, match="once in each epoch"):
            protector.batches("ab")
        with pytest.raises(UsageError, match="did not loop"):
            list(protector.epochs(2))
        list(protector.steps(2))
    with protect() as protector, pytest.raises(UsageError, match="so it has no epoch"):
        list(protector.epochs(3))


def build_agent():
    models = {"actor": nn.Linear(2, 2), "critic": nn.Linear(2, 1), "target": nn.Linear(2, 1)}
    models["target"].freeze()
    return models


def train_agent(log_dir, crash_step=None, actor_rate=1e-2):
    """Train an actor, a critic with two optimizers, and a target network with none."""
    set_seeds(0)
    models = build_agent()
    actor, critic, target = models.values()
    optimizers = {"actor": optim.Adam(actor_rate), "critic": optim.Adam(1e-2), "target": None}
    optimizers["decay"] = optim.SGD(0.1, momentum=0.9)
    state = [models, [one.state for one in optimizers.values() if one], mx.random.state]

    def update():
        x = mx.random.normal((4, 2))
        _, gradients = nn.value_and_grad(critic, lambda: (critic(x) - target(x)).square().sum())()
        optimizers["critic"].update(critic, gradients)
        optimizers["decay"].update(critic, critic.parameters())
        _, gradients = nn.value_and_grad(actor, lambda: critic(actor(x)).sum())()
        optimizers["actor"].update(actor, gradients)
        target.weight = (target.weight + critic.weight) / 2

    update = mx.compile(update, state, state)
    reporter = Reporter(log_dir=log_dir, system_interval=None)
    history = {}
    protector = Protector(models, optimizers, reporter, resume=True, save_every=2)
    with contextlib.suppress(CrashError), protector:
        for step in protector.steps(6):
            update()
            optimizers["decay"].learning_rate /= 2
            history[step] = {name: list_weights(model) for name, model in models.items()}
            reporter.log({"val_loss": abs(step - 3)}, step)
            if step == crash_step:
                raise CrashError
    return history


def test_an_agent_resumes_exactly_and_its_best_weights_load_by_name():
    whole = train_agent("whole")
    train_agent("out", crash_step=5)
    assert train_agent("out") == {5: whole[5], 6: whole[6]}
    best_folder = find_runs("out")[0].best.path
    set_seeds(0)
    models = build_agent()
    load_weights(models, best_folder)
    assert {name: list_weights(model) for name, model in models.items()} == whole[3]
    actor = nn.Linear(2, 2)
    load_weights({"actor": actor}, best_folder)
    assert list_weights(actor) == whole[3]["actor"]


@pytest.mark.usefixtures("_uncompiled")
def test_a_new_learning_rate_for_one_optimizer_keeps_those_of_the_others():
    whole = train_agent("whole")
    train_agent("out", crash_step=5)
    resumed = train_agent("out", actor_rate=0.0)
    assert resumed[6]["actor"] == whole[4]["actor"]
    assert resumed[6]["critic"] == whole[6]["critic"]


@pytest.mark.usefixtures("_uncompiled")
def test_weights_that_do_not_fit_are_refused():
    train_agent("out")
    folder = get_resume_checkpoint("out")
    for model, cause in [
        (nn.Linear(2, 2), "actor, critic, target"),
        ({"policy": nn.Linear(2, 2)}, "policy"),
        ({"actor": nn.Linear(2, 3)}, "shape"),
        ({"target": nn.Linear(2, 1)}, "target.bias"),
    ]:
        with pytest.raises(UsageError, match=cause):
            load_weights(model, folder)
    with pytest.raises(UsageError, match="no saved weights"):
        load_weights(nn.Linear(2, 2), "out")


def test_the_manuals_loop_over_epochs_is_killed_and_resumes_bit_for_bit():
    page = (ROOT / "docs/own-loop.md").read_text().partition("### Epochs and batches")[2]
    code = page.partition("```python\n")[2].partition("```")[0]
    update = "progress.update(loss=loss)"
    kill = "step == {} and __import__('os').kill(__import__('os').getpid(), {})"
    forked(code)
    Path("autoencoder").rename("whole")
    forked(code.replace(update, kill.format(21, 15)), exit_code=143)
    forked(code.replace(update, kill.format(40, 9)), exit_code=-9)
    assert "from step 21" in forked(code)
    assert read_curves("autoencoder") == read_curves("whole")
    assert same_weights(get_resume_checkpoint("autoencoder"), get_resume_checkpoint("whole"))


def test_best_weights_from_the_validation_after_a_stop_survive_the_resume():
    for _ in range(2):
        reporter = Reporter()
        with Protector(nn.Linear(1, 1), optim.SGD(0.1), reporter, resume=True) as protector:
            for _ in protector.epochs(2):
                for step, _ in protector.batches("abc"):
                    if step == 4:
                        protector.stop()
                reporter.log({"val_loss": abs(protector.step - 4)}, protector.step)
    (run,) = find_runs()
    assert best_of(run) == (4, 0, run.path / "best")
