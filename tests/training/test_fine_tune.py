"""The fine-tune from Python, and the other ways in."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import mlx_report
from mlx_report import StopTraining, TrainingCallback, UsageError, find_runs, fine_tune
from tests.support import readback
from tests.support.processes import forked, lora, python, stock_lora
from tests.support.tiny import make_model, same_weights


@pytest.fixture
def settings(tiny):
    paths = {"model": tiny / "model", "data": tiny / "data"}
    return paths | {"num_layers": 1, "iters": 20, "learning_rate": 1e-3, "steps_per_report": 5}


class Mine(TrainingCallback):
    def __init__(self, stop_at=None, **given):
        self.steps, self.stop_at, self.given = [], stop_at, given

    def on_train_loss_report(self, train_info):
        self.steps.append(train_info["iteration"])
        if train_info["iteration"] == self.stop_at:
            raise StopTraining("seen enough")


def test_threads_take_turns_and_each_gets_stocks_weights(settings, tiny_args):
    stock_lora(*tiny_args, "--steps-per-eval", "200", "--adapter-path", "stock")
    callbacks = {"a": Mine(), "b": Mine()}
    with ThreadPoolExecutor(2) as pool:
        calls = [
            pool.submit(fine_tune, **settings, adapter_path=name, callback=mine)
            for name, mine in callbacks.items()
        ]
    for call, (name, mine) in zip(calls, callbacks.items(), strict=True):
        assert (call.result().status, mine.steps) == ("finished", [5, 10, 15, 20])
        assert same_weights("stock", name) and same_weights(call.result().best.path, f"{name}/best")


def test_a_callback_can_stop_it_and_resume_continues(settings):
    stopped = fine_tune(**settings, callback=Mine(stop_at=10))
    assert (stopped.status, stopped.reason, stopped.summary.step) == ("stopped", "seen enough", 10)
    assert fine_tune(**settings, resume=True).id == stopped.id
    fine_tune(**settings, adapter_path="whole")
    assert same_weights("whole", "adapters")


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"itres": 1}, UsageError, "did you mean 'iters'"),
        ({"iters": "many"}, UsageError, "iters cannot be 'many'"),
        ({"data": "./nowhere"}, UsageError, "does not exist"),
        ({"learning_rate": 1e38}, StopTraining, "not finite"),
    ],
)
def test_it_raises_and_does_not_exit(change, error, cause, settings):
    with pytest.raises(error, match=cause):
        fine_tune(**settings | change)


def test_in_a_jupyter_kernel_an_interrupt_saves_and_the_kernel_lives_on(settings):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(cwd=str(Path.cwd()))

    interrupted = []

    def execute(code):
        def interrupt_once_training(message):
            if "loss: " in str(message["content"].get("data")) and not interrupted:
                interrupted.append(True)
                manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=interrupt_once_training, timeout=300)
        return reply["content"].get("ename")

    plain = json.loads(json.dumps(settings | {"iters": 100_000}, default=str))
    try:
        execute("import sys; sys.modules.update(torch=None, wandb=None, swanlab=None)")
        execute("from mlx_report import fine_tune")
        assert execute(f"fine_tune(**{plain})") == "KeyboardInterrupt"
        step = find_runs()[0].summary.step
        assert execute(f"fine_tune(**{plain | {'iters': step + 1}}, resume=True)") is None
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
        sys.modules.pop("ipykernel", None)  # Later tests would take this process for a notebook.
    (stored,) = find_runs()
    assert (stored.status, stored.summary.step) == ("finished", step + 1)


def test_python_m_runs_the_launcher(tiny_args):
    code = "import runpy; runpy.run_module('mlx_report.lora', run_name='__main__')"
    python(code, *tiny_args, "--iters", "1")
    assert find_runs()[0].status == "finished"
    assert "--itters" in forked(code, "--itters", exit_code=2)


@pytest.mark.parametrize("table", ["ours", "mlx-lm's"])
def test_a_name_that_was_added_to_the_table_works(table, settings, monkeypatch):
    from mlx_lm.tuner import callbacks

    made = []
    owner = mlx_report if table == "ours" else callbacks
    monkeypatch.setitem(
        owner.SUPPORT_CALLBACK, "mine", lambda **o: made.append(Mine(**o)) or made[0]
    )
    stored = fine_tune(**settings, report_to="mine,tensorboard", project_name="p")
    assert (made[0].steps, made[0].given["project_name"]) == ([5, 10, 15, 20], "p")
    assert "train_loss" in readback.tensorboard(stored.path)


def test_monitor_chooses_the_best(tiny_args):
    lora(*tiny_args, "--monitor", "val_perplexity", "--mode", "max")
    best = find_runs()[0].best
    assert (best.key, best.step, best.val_loss) == ("val_perplexity", 0, None)
    assert same_weights(best.path, "adapters/best")


def test_a_monitor_that_is_never_reported_is_refused_before_there_is_a_run(settings):
    with pytest.raises(UsageError, match=r"val_acc is not reported.*val_token_accuracy"):
        fine_tune(**settings, monitor="val_acc")
    assert find_runs() == []


def test_a_guard_as_the_callback_stops_it_with_the_weights_saved(settings, caplog):
    stopped = fine_tune(**settings, steps_per_eval=5, callback=mlx_report.EarlyStopping(1, 99))
    assert (stopped.status, stopped.summary.step, caplog.text) == ("stopped", 4, "")
    assert Path("adapters/adapters.safetensors").exists()


def test_each_fine_tune_in_a_process_has_its_own_peak_memory(tiny):
    make_model("wide", width=256)
    code = f"""
        from mlx_report import fine_tune
        usual = dict(data={str(tiny / "data")!r}, num_layers=1, iters=2)
        for number, model in enumerate([{str(tiny / "model")!r}, "wide", {str(tiny / "model")!r}]):
            fine_tune(model=model, adapter_path=str(number), **usual)
    """
    forked(code, MLX_DISABLE_COMPILE="1")
    first, wide, again = (run.summary.peak_memory for run in find_runs())
    assert wide > 3 * first and again == pytest.approx(first, rel=0.2)
