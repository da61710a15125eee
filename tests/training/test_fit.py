"""`check --fit` compared with real runs, and the memory warning during a run."""

import json
from pathlib import Path

import pytest

from mlx_report import find_runs
from mlx_report.cli import main
from mlx_report.training.fit.estimates import CostCurve
from tests.support.processes import after_step, lora, start_lora, wait_for
from tests.support.tiny import chat, make_model, same_weights, write_rows

FLAGS = ["--model", "model", "--data", "data", "--num-layers", "2", "--iters", "15"]


@pytest.fixture(autouse=True)
def _model_and_data_with_one_long_row(monkeypatch):
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")  # Each width would take a second.
    make_model("model", 64)
    rows = [chat(f"{n}?", "a" * (500 if n == 16 else 20 + n)) for n in range(68)]
    write_rows(train=rows[:60], valid=rows[60:])


@pytest.fixture
def check_fit(capsys):
    def call(*flags, code=0):
        assert main(["check", *FLAGS, "--fit", "--json", *map(str, flags)]) == code
        return json.loads(capsys.readouterr().out)["fit"]

    return call


def measure_real_peak(*flags):
    folder = f"run-{len(flags)}"
    lora(*FLAGS, "--train", "--adapter-path", folder, *flags)
    return find_runs(folder)[0].summary.peak_memory


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["", "--fine-tune-type full --grad-accumulation-steps 3", "--iters 3 --seed 1"]
)
def test_estimated_peak_matches_a_real_run(flags, check_fit):
    report = check_fit(*flags.split())
    assert report["fits"]
    assert report["measured_to"] == report["widest_batch"]
    assert (report["widest_batch"] == 513) == ("--iters" not in flags)
    assert not Path("adapters").exists()
    assert report["peak_memory"] == pytest.approx(measure_real_peak(*flags.split()), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("fraction", "flag"), [(0.6, "--batch-size"), (0.1, "--max-seq-length")])
def test_over_the_limit_the_peak_is_extrapolated_and_suggested_flags_fit(fraction, flag, check_fit):
    real_peak = measure_real_peak()
    report = check_fit("--memory-limit", fraction * real_peak, code=1)
    assert not report["fits"]
    assert report["measured_to"] < 513
    assert fraction * real_peak < report["peak_memory"] < 1.1 * real_peak
    remedy = report["remedy"]
    dropped_lines = [17] if flag == "--max-seq-length" else []
    assert flag in remedy["flags"]
    assert remedy["lines"] == dropped_lines
    assert measure_real_peak(*remedy["flags"]) <= fraction * real_peak


@pytest.mark.parametrize("outlier", range(3))
def test_one_outlier_is_not_mistaken_for_a_steep_curve(outlier):
    def cost(width):
        return 700 + 63 * width + 0.1 * width**2

    points = [(width, cost(width)) for width in (9, 17, 33, 47)]
    assert CostCurve(700, points).estimate(513) == pytest.approx(cost(513))
    points[outlier] = (points[outlier][0], 0.98 * points[outlier][1])
    assert 0.6 * cost(513) < CostCurve(700, points).estimate(513) < 1.01 * cost(513)


@pytest.mark.slow
def test_a_model_that_is_too_large_is_not_loaded(check_fit):
    size = Path("model/model.safetensors").stat().st_size / 1e9
    report = check_fit("--memory-limit", size / 2, code=1)
    assert report["measured_to"] == 0
    assert report["remedy"] is None
    assert report["peak_memory"] == pytest.approx(size, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("fraction", "expects_warning"), [(0.4, True), (1.05, False)])
def test_run_warns_of_the_step_that_will_not_fit_without_changing_the_weights(
    fraction, expects_warning, cli, inbox
):
    flags = [*FLAGS, "--train", "--steps-per-report", "1", "--seed", "1"]
    lora(*flags, "--adapter-path", "plain")
    steps, peaks = find_runs("plain")[0].series("peak_memory")
    setup = f"""
        import mlx_report.training.lora.memory_watch as watch
        import mlx_report.utils.system.memory as memory
        watch.get_memory_limit = lambda: memory.MemoryLimit({fraction * peaks[-1] * 1e9}, "ours")
    """ + after_step(5, "[time.sleep(0.05) for _ in iter(lambda: os.path.exists('go'), True)]")
    job = start_lora(*flags, "--notify", inbox.target, setup=setup)
    wait_for(lambda: inbox.titles() or not expects_warning)
    Path("go").touch()
    output = job.wait().output
    assert (f"batch for step {steps[peaks.argmax()]} has 513 tokens" in output) == expects_warning
    assert any("will run out" in title for title in inbox.titles()) == expects_warning
    assert same_weights("plain", "adapters")
    assert ("will need" in cli("show", "adapters")) == expects_warning
