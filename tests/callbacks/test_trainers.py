"""The examples of docs/trainers.md, run on the real trainers and checked against their own logs."""

import json
import re
import sys
from pathlib import Path

import pytest

from mlx_report import evaluate, find_runs, ship
from tests.support.processes import ROOT, forked, python, run
from tests.support.readback import tensorboard
from tests.support.tiny import validation_loss

SAVE_HISTORY = """
import json
json.dump(trainer.state.log_history, open("history.json", "w"))
"""
# No score can improve by this much, so the guard stops the training at its second validation.
STOP_AT_ONCE = ("EarlyStopping(patience=3)", "EarlyStopping(patience=1, min_delta=100)")


@pytest.fixture
def example(tiny, monkeypatch):
    """Return a function that gives the code under a heading of the page."""
    monkeypatch.setenv("HF_DATASETS_CACHE", str(Path("datasets-cache").resolve()))

    def get_code(heading):
        page = (ROOT / "docs/trainers.md").read_text()
        code = re.search(rf"^## {heading}\n.*?^```python\n(.*?)^```", page, re.S | re.M)[1]
        return re.sub('"(MODEL|DATA)"', lambda match: repr(str(tiny / match[1].lower())), code)

    return get_code


def run_with_torch(code):
    Path("program.py").write_text(code)
    variables = {"UNSLOTH_ZOO_DISABLE_GPU_INIT": 1, "KERAS_BACKEND": "mlx", "KERAS_HOME": "keras"}
    return run(sys.executable, "program.py", **variables)


def curve(stored, key):
    steps, values = stored.series(key)
    return dict(zip(steps.tolist(), values.tolist(), strict=True))


def assert_matches_history(stored):
    """Check a run's journal and TensorBoard file against the trainer's `log_history`."""
    history = json.loads(Path("history.json").read_text())
    for ours, theirs in {"train_loss": "loss", "val_loss": "eval_loss"}.items():
        expected = {entry["step"]: entry[theirs] for entry in history if theirs in entry}
        assert len(expected) > 1
        assert curve(stored, ours) == expected
        assert dict(tensorboard(stored.path)[ours]) == pytest.approx(expected)


def test_plain_mlx_lm_reports_to_our_callbacks(example, tiny_args):
    output = forked(example("Plain mlx-lm"), *tiny_args, "--report-to", "tensorboard")
    (stored,) = find_runs()
    assert list(dict(tensorboard(stored.path)["train_loss"])) == [5, 10, 15, 20]
    assert f"{curve(stored, 'train_loss')[20]:.3f}" in output


def test_best_weights_under_mlx_lms_train_reproduce_their_loss(example, tiny):
    forked(example("mlx-lm's train"))
    (stored,) = find_runs()
    assert list(curve(stored, "val_loss")) == [0, 9, 19]
    assert validation_loss(tiny, stored.best.path) == pytest.approx(stored.best.value, abs=1e-5)


@pytest.mark.external
def test_mlx_tune_is_reported_and_stops_without_training_again(example, tiny):
    code = example("mlx-tune").replace(*STOP_AT_ONCE)
    output = run_with_torch(code).stdout
    (stored,) = find_runs()
    assert "subprocess" not in output
    assert stored.status == "stopped"
    assert stored.config["iters"] == 20
    assert stored.config["learning_rate"] == 1e-3  # the peak of its cosine schedule
    assert stored.config["lora_parameters"]["rank"] == 8
    assert list(curve(stored, "val_loss")) == [0, 19]
    assert list(curve(stored, "train_loss")) == [5, 10, 15]
    for loss in curve(stored, "train_loss").values():
        assert f"{loss:.3f}" in output
    # The stop came at the best validation, so the library's own adapter has the same weights.
    assert validation_loss(tiny, "out/adapters") == validation_loss(tiny, stored.best.path)


@pytest.mark.external
def test_unsloths_best_weights_can_be_evaluated_and_shipped(example, tiny):
    run_with_torch(example("Unsloth") + SAVE_HISTORY)
    (stored,) = find_runs()
    assert stored.status == "finished"
    assert stored.config["batch_size"] == 2
    assert_matches_history(stored)
    # The trainer's own folder names its base as PEFT does, and has the last weights.
    assert stored.best.step == 20
    figures = [
        evaluate(path, data=tiny / "data", generate=False).figures for path in ("out", "outputs")
    ]
    assert figures[0] == pytest.approx(figures[1])
    ship("out", output="exported", data=tiny / "data", max_tokens=4)
    assert validation_loss(tiny, "exported") == pytest.approx(stored.best.value, rel=0.1)


@pytest.mark.external
def test_unsloth_stops_early(example):
    run_with_torch(example("Unsloth").replace(*STOP_AT_ONCE) + SAVE_HISTORY)
    (stored,) = find_runs()
    assert stored.status == "stopped"
    assert stored.summary.step == 10
    assert_matches_history(stored)


@pytest.mark.external
def test_unsloth_continues_the_run_of_its_checkpoint(example):
    code = example("Unsloth").replace("max_steps=20,", "max_steps=15, save_steps=5,")
    resumed = code.replace("train()", 'train(resume_from_checkpoint="outputs/checkpoint-10")')
    run_with_torch(code + resumed + SAVE_HISTORY)
    (stored,) = find_runs()
    assert stored.config["lora_parameters"]["rank"] == 8
    assert stored.best.path.is_dir()
    assert_matches_history(stored)


@pytest.mark.slow
def test_transformers_stops_early_and_a_test_set_stays_out_of_the_curve(example):
    code = example("Transformers").replace(*STOP_AT_ONCE) + SAVE_HISTORY
    code += 'json.dump(trainer.evaluate(data["test"]), open("test.json", "w"))'
    run_with_torch(code)
    (stored,) = find_runs()
    assert stored.status == "stopped"
    assert stored.config["learning_rate"] == 1e-3
    assert stored.config["iters"] == 20
    assert_matches_history(stored)
    test_loss = json.loads(Path("test.json").read_text())["eval_loss"]
    assert curve(stored, "final_loss") == {10: test_loss}


@pytest.mark.external
def test_keras_on_mlx(example):
    code = example("Keras") + 'import json; json.dump(history.history, open("history.json", "w"))'
    run_with_torch(code)
    (stored,) = find_runs()
    history = json.loads(Path("history.json").read_text())
    for key in ("loss", "val_loss"):
        assert curve(stored, key) == pytest.approx(dict(enumerate(history[key], 1)))


def test_the_transformers_callback_imports_neither_transformers_nor_torch():
    code = """
        import sys
        from mlx_report import Reporter, TransformersCallback
        TransformersCallback(Reporter()).on_step_end(None, None, None)
        assert "transformers" not in sys.modules
    """
    assert python(code).returncode == 0  # The prelude makes `import torch` fail.


LIBRARY = """
    import json, pathlib
    import mlx.optimizers as optim
    from mlx_lm import load
    from mlx_lm.tuner import TrainingArgs, linear_to_lora_layers
    from mlx_lm.tuner.datasets import CacheDataset, load_local_dataset
    from mlx_lm.tuner.trainer import train as fit
    from mlx_report import DivergenceGuard, Reporter, StopTraining, patch_mlx_lm

    def library(folder, learning_rate, batch_size=4):
        model, tokenizer = load(folder + "/model")
        model.freeze()
        linear_to_lora_layers(model, 1, {"rank": 8, "scale": 20.0, "dropout": 0.0})
        rows, _, _ = load_local_dataset(pathlib.Path(folder, "data"), tokenizer, None)
        args = TrainingArgs(batch_size=batch_size, iters=4, steps_per_report=2)
        try:
            fit(model, optim.Adam(learning_rate), CacheDataset(rows), args=args)
        except Exception:
            pathlib.Path("caught").touch()
"""


def test_each_patched_call_is_a_run_with_its_own_settings_and_ending(tiny):
    code = f"""{LIBRARY}
    original = fit
    with patch_mlx_lm(Reporter()):
        library({str(tiny)!r}, 1e-4)
        library({str(tiny)!r}, 1e-3, batch_size=1000)
    assert fit is original
    library({str(tiny)!r}, 1e-2)
    """
    forked(code)
    statuses = {stored.config["learning_rate"]: stored.status for stored in find_runs()}
    assert statuses == {1e-4: "finished", 1e-3: "failed"}


def test_a_library_cannot_catch_a_divergence(tiny):
    code = f"""{LIBRARY}
    with patch_mlx_lm(Reporter(wrapped_callback=DivergenceGuard())):
        library({str(tiny)!r}, float("inf"))
    """
    assert "StopTraining" in forked(code, exit_code=1).splitlines()[-1]
    assert [stored.status for stored in find_runs()] == ["diverged"]
    assert not Path("caught").exists()
    assert not Path("adapters.safetensors").exists()
