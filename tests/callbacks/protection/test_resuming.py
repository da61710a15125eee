"""Which run `Protector(resume=True)` continues."""

import contextlib
import functools
import threading

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

from mlx_report import Protector, Reporter, StopTraining, find_runs
from mlx_report.utils.config import to_json_config
from tests.support.processes import python


def run_trial(config, total=4, ending=None, learning_rate=0.1, name=None, resume=True, during=None):
    """Return the steps that were trained. `ending` is raised in the third."""
    reporter = Reporter(config=config, name=name, system_interval=None)
    protector = Protector(
        nn.Linear(1, 1), optim.SGD(learning_rate), reporter, resume=resume, save_every=2
    )
    trained = []
    with contextlib.suppress(StopTraining, KeyboardInterrupt, OSError), protector:
        for step in protector.steps(total):
            if step == 3 and ending is not None:
                raise ending
            if step == 3 and during is not None:
                during()
            reporter.log({"val_loss": 1 / step}, step)
            trained.append(step)
    return trained


@pytest.mark.parametrize(
    "ending", [None, StopTraining("NaN", "diverged"), KeyboardInterrupt(), OSError()], ids=repr
)
def test_a_trial_never_continues_one_with_another_config_however_that_ended(ending):
    run_trial({"lr": 1}, ending=ending)
    assert run_trial({"lr": 2}) == [1, 2, 3, 4]
    assert [run.config for run in find_runs()] == [{"lr": 1}, {"lr": 2}]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"lr": 1, "momentum": 0.9}, {"lr": 1}),
        ({"lr": 1}, {"lr": 1, "momentum": 0.9}),
        ({"lr": 1}, None),
        ({"warmup": {"steps": 4}}, {"warmup": {"steps": 8}}),
        ({"num_steps": 50}, {"num_steps": 1000}),
        ({"epochs": 2}, {"epochs": 1}),
        ({"activation": nn.ReLU()}, {"activation": nn.GELU()}),
    ],
    ids=str,
)
def test_a_different_config_is_a_different_run(first, second):
    run_trial(first)
    assert run_trial(second) == [1, 2, 3, 4]
    assert run_trial(first) == []
    assert len(find_runs()) == 2


def test_a_raised_length_continues_the_run():
    run_trial({"max_steps": 4, "resume": False})
    assert run_trial({"max_steps": 6, "resume": True}, total=6) == [5, 6]


def test_a_raised_length_is_a_new_run_when_it_may_stretch_a_schedule():
    run_trial({"steps": 4}, learning_rate=optim.cosine_decay(0.1, 4))
    assert run_trial({"steps": 5}, total=5, learning_rate=optim.cosine_decay(0.1, 5)) == [
        1,
        2,
        3,
        4,
        5,
    ]


def train_with_own_schedule(total):
    """Return the learning rate of each step that was trained."""
    optimizer = optim.SGD(1.0)
    learning_rates = []
    reporter = Reporter(config={"steps": total}, system_interval=None)
    with Protector(nn.Linear(1, 1), optimizer, reporter, resume=True) as protector:
        for step in protector.steps(total):
            optimizer.learning_rate = 1 - step / total
            learning_rates.append(optimizer.learning_rate.item())
    return learning_rates


def test_a_raised_length_is_a_new_run_when_the_loop_sets_the_learning_rate():
    train_with_own_schedule(2)
    assert train_with_own_schedule(4) == [0.75, 0.5, 0.25, 0]
    assert train_with_own_schedule(2) == []


def test_a_raised_length_is_a_new_run_when_the_learning_rate_depends_on_it(caplog):
    run_trial({"steps": 2}, total=2, learning_rate=1 / 2)
    shorter_id = find_runs()[0].id
    run_trial({"steps": 2, "seed": 1}, total=2)
    caplog.clear()
    assert run_trial({"steps": 4}, total=4, learning_rate=1 / 4) == [1, 2, 3, 4]
    assert f"resume={shorter_id!r}" in caplog.text
    assert run_trial({"steps": 4}, total=4, learning_rate=1 / 4, resume=shorter_id) == [3, 4]


def test_a_trial_starts_while_another_is_running():
    trained = []
    run_trial({"lr": 1}, during=lambda: trained.extend(run_trial({"lr": 2})))
    assert trained == [1, 2, 3, 4]


def test_a_named_trial_is_not_continued_by_an_unnamed_one():
    run_trial({"lr": 1}, name="baseline")
    assert run_trial({"lr": 1}) == [1, 2, 3, 4]
    assert run_trial({"lr": 1}, name="baseline") == []


def test_the_advised_id_continues_the_run_and_so_does_its_new_config(caplog):
    run_trial({"lr": 1, "momentum": 0.9})
    run_id = find_runs()[0].id
    run_trial({"lr": 2}, total=0)
    assert f"resume={run_id!r}" in caplog.text
    assert run_trial({"lr": 2}, total=5, resume=run_id) == [5]
    assert run_trial({"lr": 2}, total=6) == [6]


def test_a_checkpoint_with_no_trial_file_is_matched_by_the_runs_config(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("mlx_report.callbacks.protection.checkpoints.TRIAL_FILE", "other.json")
        run_trial({"lr": 1})
    assert run_trial({"lr": 2}) == [1, 2, 3, 4]
    assert run_trial({"lr": 1}, total=5) == [5]


def test_functions_objects_and_sets_in_a_config_resume_in_a_new_process():
    program = """
        import functools, threading
        import mlx.nn as nn, mlx.optimizers as optim
        from mlx_report import Protector, Reporter
        class Augment:
            def __init__(self):
                self.lock, self.kinds, self.me = threading.Lock(), {"flip", "crop", "blur"}, self
        model = nn.Linear(2, 1)
        config = {
            "schedule": optim.join_schedules([optim.cosine_decay(1e-3, 9)] * 2, [5]),
            "loss": functools.partial(nn.losses.huber_loss, delta=2),
            "predict": lambda x: model(x) if x in {"a", "b", "c"} else None,
            "targets": {"q", "k", "v", "o"},
            "others": [nn.gelu, Augment(), optim.Adam(1e-3), model],
        }
        with Protector(model, optim.SGD(0.1), Reporter(config=config), resume=True) as protector:
            for step in protector.steps(9):
                protector.stop()
        print(protector.step)
    """
    steps = [python(program, PYTHONHASHSEED=seed).stdout.strip() for seed in (1, 2)]
    assert steps == ["1", "2"]


class Holder:
    def __init__(self, value):
        self.value = value
        self.lock = threading.Lock()

    def get(self):
        return self.value


def make_schedule_with_global(value):
    return eval("lambda step: rate * step", {"rate": value})


def test_functions_and_objects_that_differ_are_stored_differently():
    factories = [
        lambda value: optim.cosine_decay(value, 100),
        lambda value: optim.join_schedules([optim.linear_schedule(0, value, 9)], []),
        lambda value: functools.partial(nn.losses.huber_loss, delta=value),
        lambda value: lambda step, learning_rate=value: learning_rate,
        lambda value: eval(f"lambda step: step * {value}"),
        lambda value: Holder(np.full(3, value)),
        lambda value: Holder(value).get,
        lambda value: Holder(mx.float16 if value == 1 else mx.bfloat16),
        lambda value: nn.relu if value == 1 else nn.gelu,
        make_schedule_with_global,
        optim.Adam,
        Holder,
    ]
    texts = [to_json_config({"a": make(value)})["a"] for make in factories for value in (1, 2)]
    assert len(set(texts)) == len(texts)


def test_what_an_object_holds_is_not_stored():
    assert "hunter2" not in str(to_json_config({"client": Holder("hunter2")}))


def test_text_that_mentions_an_address_is_stored_as_it_is():
    config = {"note": "crashed at 0x7faf81f74220"}
    assert to_json_config(config) == config
