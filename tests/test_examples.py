import sys

from mlx_report import find_runs
from tests.support.processes import ROOT, run


def example(name):
    output = run(sys.executable, ROOT / "examples" / f"{name}.py").stdout
    (stored,) = find_runs()
    return stored, output


def test_quickstart():
    stored, output = example("quickstart")
    assert stored.best.val_loss < 1 < stored.series("val_loss")[1][0]
    assert output.endswith(f"{(stored.path / 'report.html').resolve()}\n")


def test_own_loop():
    stored, _ = example("own_loop")
    losses = stored.series("loss")[1]
    assert losses[-1] < losses[0] / 2
    assert stored.media_keys() == ["painting"]


def test_torch_loader():
    assert example("torch_loader")[0].series("loss")[1][-1] < 0.1


def test_chained_callbacks():
    stored, output = example("chained_callbacks")
    assert stored.status == "stopped" and stored.best.path is not None
    assert "The tracker saw the run end as stopped" in output
