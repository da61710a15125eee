import re
import sys
from pathlib import Path

import pytest

from mlx_report import find_runs
from tests.support import readback
from tests.support.processes import ROOT, Job, run
from tests.support.tiny import same_weights


def example(name):
    output = Job(ROOT / "examples" / f"{name}.py").wait().output
    (stored,) = find_runs()
    return stored, output


@pytest.mark.slow
def test_the_demos_real_run_passes_and_its_shuffled_label_run_fails():
    output = Job(ROOT / "examples/quickstart.py").wait().output
    real, shuffled = find_runs()
    assert "samples/1: No idea." in output
    assert real.series("eval/score")[1][0] > 0.8
    assert (real.verdict.outcome, Path("demo/shipped/model.safetensors").exists()) == (
        "better",
        True,
    )
    assert (shuffled.verdict.base.outcome, shuffled.verdict.against.name) == ("better", "blind")
    assert shuffled.verdict.outcome != "better"
    assert output.endswith(f"{(real.path / 'report.html').resolve()}\n")


def test_own_loop():
    stored, _ = example("own_loop")
    losses = stored.series("loss")[1]
    assert losses[-1] < losses[0] / 2
    assert stored.media_keys() == ["painting"]


def test_torch_loader():
    run(sys.executable, ROOT / "examples/torch_loader.py")  # A forked `Job` has no torch.
    assert find_runs()[0].series("loss")[1][-1] < 0.1


def test_chained_callbacks():
    stored, output = example("chained_callbacks")
    assert stored.status == "stopped"
    assert stored.best.path is not None
    assert "The tracker saw the run end as stopped" in output


@pytest.mark.slow
def test_the_classifier_is_killed_and_resumes_bit_for_bit():
    whole, output = example("classifier")
    accuracy, reloaded = re.findall(r"\d\.\d{3}", output)
    assert whole.verdict.outcome == "better"
    assert accuracy == reloaded
    assert float(accuracy) > 0.9
    Path("demo").rename("whole")
    killed = """
        import os
        from mlx_report import Reporter
        log = Reporter.log
        Reporter.log = lambda *call: os.kill(os.getpid(), 9) if call[2] == 377 else log(*call)
    """
    Job(ROOT / "examples/classifier.py", setup=killed).wait(-9)
    notice, *result = Job(ROOT / "examples/classifier.py").wait().output.splitlines()
    assert notice.endswith("from step 300")
    assert result == output.splitlines()[-2:]
    (whole,) = find_runs("whole")
    (resumed,) = find_runs("demo")
    assert readback.journal(resumed) == readback.journal(whole)
    for folder in ("best", "checkpoints/0000600"):
        assert same_weights(whole.path / folder, resumed.path / folder)
