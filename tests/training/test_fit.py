"""`check --fit` against the runs that it foretells, and a launch's own warning."""

import json
from pathlib import Path

import pytest

from mlx_report import find_runs
from mlx_report.cli import main
from mlx_report.training.fit.estimates import Growth
from tests.support.processes import after_step, lora, start_lora, wait_for
from tests.support.tiny import chat, make_model, same_weights, write_rows

FLAGS = ["--model", "model", "--data", "data", "--num-layers", "2", "--iters", "15"]


@pytest.fixture(autouse=True)
def _with_one_long_row(monkeypatch):
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")  # Each width would take a second.
    make_model("model", 64)
    rows = [chat(f"{n}?", "a" * (500 if n == 16 else 20 + n)) for n in range(68)]
    write_rows(train=rows[:60], valid=rows[60:])


@pytest.fixture
def fit(capsys):
    def call(*flags, code=0):
        assert main(["check", *FLAGS, "--fit", "--json", *map(str, flags)]) == code
        return json.loads(capsys.readouterr().out)["fit"]

    return call


def peak_of_a_run(*flags):
    folder = f"run-{len(flags)}"
    lora(*FLAGS, "--train", "--adapter-path", folder, *flags)
    return find_runs(folder)[0].summary.peak_memory


@pytest.mark.parametrize(
    "flags", ["", "--fine-tune-type full --grad-accumulation-steps 3", "--iters 3 --seed 1"]
)
def test_the_peak_is_the_real_runs(flags, fit):
    found = fit(*flags.split())
    assert found["fits"] and found["measured_to"] == found["widest_batch"]
    assert (found["widest_batch"] == 513) == ("--iters" not in flags) and not Path(
        "adapters"
    ).exists()
    assert found["peak_memory"] == pytest.approx(peak_of_a_run(*flags.split()), rel=0.1)


@pytest.mark.parametrize(("share", "flag"), [(0.6, "--batch-size"), (0.1, "--max-seq-length")])
def test_past_the_limit_it_extrapolates_and_finds_flags_that_fit(share, flag, fit):
    whole = peak_of_a_run()
    found = fit("--memory-limit", share * whole, code=1)
    assert not found["fits"] and found["measured_to"] < 513
    assert share * whole < found["peak_memory"] < 1.1 * whole
    remedy = found["remedy"]
    assert flag in remedy["flags"] and remedy["lines"] == [17] * (flag == "--max-seq-length")
    assert peak_of_a_run(*remedy["flags"]) <= share * whole


@pytest.mark.parametrize("stray", range(3))
def test_one_stray_peak_is_not_taken_for_a_steep_curve(stray):
    def cost(width):
        return 700 + 63 * width + 0.1 * width**2

    points = [(width, cost(width)) for width in (9, 17, 33, 47)]
    assert Growth(700, points).at(513) == pytest.approx(cost(513))
    points[stray] = (points[stray][0], 0.98 * points[stray][1])
    assert 0.6 * cost(513) < Growth(700, points).at(513) < 1.01 * cost(513)


def test_a_model_that_is_too_large_is_not_loaded(fit):
    size = Path("model/model.safetensors").stat().st_size / 1e9
    found = fit("--memory-limit", size / 2, code=1)
    assert (found["measured_to"], found["remedy"]) == (0, None)
    assert found["peak_memory"] == pytest.approx(size, rel=0.05)


@pytest.mark.parametrize(("share", "is_told"), [(0.4, True), (1.05, False)])
def test_a_launch_foretells_the_step_and_changes_nothing(share, is_told, cli, inbox):
    flags = [*FLAGS, "--train", "--steps-per-report", "1", "--seed", "1"]
    lora(*flags, "--adapter-path", "plain")
    steps, peaks = find_runs("plain")[0].series("peak_memory")
    setup = f"""
        import mlx_report.training.lora.memory_watch as watch
        import mlx_report.utils.system.memory as memory
        watch.memory_limit = lambda: memory.MemoryLimit({share * peaks[-1] * 1e9}, "ours")
    """ + after_step(5, "[time.sleep(0.05) for _ in iter(lambda: os.path.exists('go'), True)]")
    job = start_lora(*flags, "--notify", inbox.target, setup=setup)
    wait_for(lambda: inbox.titles() or not is_told)
    Path("go").touch()
    output = job.wait().output
    assert (f"batch of step {steps[peaks.argmax()]} has 513 tokens" in output) == is_told
    assert any("will run out" in title for title in inbox.titles()) == is_told
    assert same_weights("plain", "adapters") and ("will need" in cli("show", "adapters")) == is_told
