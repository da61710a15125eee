"""`fine_tune` from Python, threads and notebooks, and `python -m mlx_report.lora`."""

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


class RecordingCallback(TrainingCallback):
    """Records the steps of its training reports, and can stop the training at one."""

    def __init__(self, stop_at=None, **options):
        self.steps = []
        self.stop_at = stop_at
        self.options = options

    def on_train_loss_report(self, train_info):
        self.steps.append(train_info["iteration"])
        if train_info["iteration"] == self.stop_at:
            raise StopTraining("seen enough")


def test_concurrent_calls_each_give_the_same_weights_as_mlx_lm(settings, tiny_args):
    stock_lora(*tiny_args, "--steps-per-eval", "200", "--adapter-path", "stock")
    callbacks = {"a": RecordingCallback(), "b": RecordingCallback()}
    with ThreadPoolExecutor(2) as pool:
        calls = [
            pool.submit(fine_tune, **settings, adapter_path=name, callback=callback)
            for name, callback in callbacks.items()
        ]
    for call, (name, callback) in zip(calls, callbacks.items(), strict=True):
        assert call.result().status == "finished"
        assert callback.steps == [5, 10, 15, 20]
        assert same_weights("stock", name)
        assert same_weights(call.result().best.path, f"{name}/best")


def test_callback_can_stop_training_and_resume_continues(settings):
    stopped = fine_tune(**settings, callback=RecordingCallback(stop_at=10))
    assert stopped.status == "stopped"
    assert stopped.reason == "seen enough"
    assert stopped.summary.step == 10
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
def test_errors_are_raised_instead_of_exiting(change, error, cause, settings):
    with pytest.raises(error, match=cause):
        fine_tune(**settings | change)


@pytest.mark.slow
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

    json_settings = json.loads(json.dumps(settings | {"iters": 100_000}, default=str))
    try:
        execute("import sys; sys.modules.update(torch=None, wandb=None, swanlab=None)")
        execute("from mlx_report import fine_tune")
        assert execute(f"fine_tune(**{json_settings})") == "KeyboardInterrupt"
        step = find_runs()[0].summary.step
        assert execute(f"fine_tune(**{json_settings | {'iters': step + 1}}, resume=True)") is None
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
        sys.modules.pop("ipykernel", None)  # Later tests would take this process for a notebook.
    (stored,) = find_runs()
    assert stored.status == "finished"
    assert stored.summary.step == step + 1


@pytest.mark.slow
def test_python_m_runs_the_launcher(tiny_args):
    code = "import runpy; runpy.run_module('mlx_report.lora', run_name='__main__')"
    python(code, *tiny_args, "--iters", "1")
    assert find_runs()[0].status == "finished"
    assert "--itters" in forked(code, "--itters", exit_code=2)


@pytest.mark.parametrize("table", ["ours", "mlx-lm's"])
def test_callback_registered_in_support_callback_can_be_named_in_report_to(
    table, settings, monkeypatch
):
    from mlx_lm.tuner import callbacks

    created = []

    def make_callback(**options):
        created.append(RecordingCallback(**options))
        return created[0]

    owner = mlx_report if table == "ours" else callbacks
    monkeypatch.setitem(owner.SUPPORT_CALLBACK, "mine", make_callback)
    stored = fine_tune(**settings, report_to="mine,tensorboard", project_name="p")
    assert created[0].steps == [5, 10, 15, 20]
    assert created[0].options["project_name"] == "p"
    assert "train_loss" in readback.tensorboard(stored.path)


def test_monitor_chooses_the_best(tiny_args):
    lora(*tiny_args, "--monitor", "val_perplexity", "--mode", "max")
    best = find_runs()[0].best
    assert best.key == "val_perplexity"
    assert best.step == 0
    assert best.val_loss is None
    assert same_weights(best.path, "adapters/best")


def test_a_monitor_that_is_never_reported_is_refused_before_there_is_a_run(settings):
    with pytest.raises(UsageError, match=r"val_acc is not logged.*val_token_accuracy"):
        fine_tune(**settings, monitor="val_acc")
    assert find_runs() == []


def test_early_stopping_callback_stops_training_and_saves_the_weights(settings, caplog):
    stopped = fine_tune(**settings, steps_per_eval=5, callback=mlx_report.EarlyStopping(1, 99))
    assert stopped.status == "stopped"
    assert stopped.summary.step == 4
    assert caplog.text == ""
    assert Path("adapters/adapters.safetensors").exists()


@pytest.mark.slow
def test_each_fine_tune_in_a_process_has_its_own_peak_memory(tiny):
    make_model("wide", width=256)
    code = f"""
        from mlx_report import fine_tune
        common = dict(data={str(tiny / "data")!r}, num_layers=1, iters=2)
        for number, model in enumerate([{str(tiny / "model")!r}, "wide", {str(tiny / "model")!r}]):
            fine_tune(model=model, adapter_path=str(number), **common)
    """
    forked(code, MLX_DISABLE_COMPILE="1")
    first, wide, again = (run.summary.peak_memory for run in find_runs())
    assert wide > 3 * first
    assert again == pytest.approx(first, rel=0.2)
