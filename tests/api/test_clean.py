"""Disk: the same bytes once, and `mlx_report clean`."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

from mlx_report import Protector, Reporter, find_runs, get_resume_checkpoint
from mlx_report.cli import main
from mlx_report.training.adapter_folder import lock_adapter_folder
from mlx_report.utils.files import get_disk_usage
from tests.support.processes import lora, stock_lora
from tests.support.tiny import make_data, same_weights


@pytest.fixture(scope="module")
def full(tiny_args, tmp_path_factory):
    """On this data the best weights are the last."""
    flags = [*tiny_args, "--data", make_data(tmp_path_factory.mktemp("data")), "--num-layers", "2"]
    return [*flags, "--fine-tune-type", "full", "--iters", "30"]


@pytest.fixture(scope="module")
def trained(full, tmp_path_factory):
    folder = tmp_path_factory.mktemp("full") / "adapters"
    lora(*full, "--adapter-path", folder)
    return folder


@pytest.fixture
def run(trained):
    shutil.copytree(trained, "adapters")
    return find_runs()[0]


def files():
    return {path for path in Path().rglob("*") if path.is_file()}


def test_bytes_are_shared_only_where_stock_cannot_reach_what_matters(full, cli):
    lora(*full)
    (run,) = find_runs()
    size = Path("adapters/adapters.safetensors").stat().st_size
    weights = {p.stat().st_ino: p.stat().st_size for p in files() if p.suffix == ".safetensors"}
    assert sum(weights.values()) < 11.5 * size  # Clones, which this cannot see, save more.
    shutil.copytree(run.best.path, "best before")
    for folder in ("adapters", "adapters/best"):
        stock_lora(*full, "--adapter-path", folder, "--seed", "1")
    assert same_weights("best before", run.best.path)
    assert get_resume_checkpoint("adapters").name == "0000030"
    before = get_disk_usage(Path())
    assert json.loads(cli("clean", "--yes", "--json"))["bytes"] == before - get_disk_usage(Path())


def test_clean_deletes_only_when_told_and_only_what_it_listed(run, cli):
    shutil.copytree(run.best.path, run.path / "best-rolled-back-7")
    foreign = run.path / "checkpoints/0000030/notes.txt"
    foreign.write_text("mine")
    Path("adapters/0000020_adapters.safetensors").write_text("another program's")
    before = files()
    assert "Add --yes" in cli("clean")
    assert files() == before
    items = json.loads(cli("clean", "--numbered", "--json"))["items"]
    assert [i["kind"] for i in items] == ["checkpoints", "rolled-back bests", "numbered files"]
    cli("clean", "--numbered", "--yes")
    assert before - files() == {Path(path) for item in items for path in item["files"]}
    assert foreign.exists()
    assert Path("adapters/0000020_adapters.safetensors").exists()
    assert not Path("adapters/0000010_adapters.safetensors").exists()
    assert find_runs()[0].best == run.best
    assert "Nothing to delete" in cli("clean", "--numbered")


def test_the_only_trained_weights_stay(run, cli):
    shutil.rmtree(run.path / "best")
    Path("adapters/adapters.safetensors").write_text("another program's")
    cli("clean", "--yes")
    assert list((run.path / "checkpoints").iterdir()) == [get_resume_checkpoint(run.path)]
    shutil.rmtree(run.path / "checkpoints")
    cli("clean", "--yes", "--numbered")
    assert [path.name[:7] for path in Path("adapters").glob("0*")] == ["0000030"]


def test_a_loops_final_weights_stay_where_its_best_are_earlier(cli):
    model = nn.Linear(1, 1)
    optimizer = optim.SGD(0.1)
    reporter = Reporter(log_dir="out")
    with Protector(model, optimizer, reporter) as protector:
        for step in protector.steps(190):
            model.weight = mx.array([[float(step)]])
            if step % 100 == 0:
                reporter.log({"val_loss": 1.0}, step)
    assert json.loads(cli("clean", "--yes", "--json"))["bytes"] > 0
    kept = {mx.load(str(path))["weight"].item() for path in Path().rglob("adapters.safetensors")}
    assert kept == {100, 190}
    assert get_resume_checkpoint("out").name == "0000190"


@pytest.mark.parametrize(("counted", "logged"), [(1, 10), (10, 1)])
def test_the_final_and_winning_weights_stay_where_reports_count_other_steps(counted, logged, cli):
    model = nn.Linear(1, 1)
    optimizer = optim.SGD(0.1)
    reporter = Reporter(log_dir="out")
    with Protector(model, optimizer, reporter, save_every=counted) as loop:
        for step in loop.steps(5 * counted):
            epoch = step / counted
            model.weight = mx.array([[epoch]])
            if epoch.is_integer():
                results = {"val_loss": abs(epoch - 2), "val_acc": -abs(epoch - 4)}
                reporter.log(results, int(epoch) * logged)
    cli("clean", "--yes")
    kept = {mx.load(str(path))["weight"].item() for path in Path().rglob("adapters.safetensors")}
    assert kept == {2, 4, 5}


@pytest.mark.slow
def test_the_final_weights_stay_once_a_later_run_has_the_folder(tiny_args, cli):
    lora(*tiny_args, "--monitor", "val_loss", "--mode", "max")
    shutil.copytree("adapters", "first")
    lora(*tiny_args, "--seed", "1")
    cli("clean", "adapters", "--yes", "--numbered")
    assert same_weights("first", get_resume_checkpoint(find_runs("adapters")[0].path))


@pytest.mark.slow
@pytest.mark.parametrize("named", ["both", "the second", "the second, to go"])
def test_a_save_that_two_runs_wrote_stays_if_either_needs_it(named, tiny_args, cli):
    flags = [*tiny_args, "--monitor", "val_loss", "--mode", "max"]
    lora(*flags, "--iters", "20")
    shutil.copytree("adapters", "first", ignore=shutil.ignore_patterns("runs"))
    cli("clean", "--yes")
    lora(*flags, "--iters", "30")
    second = max(find_runs("adapters"), key=lambda run: run.started).id
    words = {"both": ["adapters"], "the second": [second], "the second, to go": ["--run", second]}
    items = json.loads(cli("clean", *words[named], "--numbered", "--yes", "--json"))["items"]
    listed = [Path(path).name for item in items for path in item["files"]]
    assert listed.count("0000010_adapters.safetensors") == 1
    final = mx.load("first/adapters.safetensors")
    saved = mx.load("adapters/0000020_adapters.safetensors")
    assert len(saved) == len(final) > 0
    assert all(mx.array_equal(final[name], saved[name]) for name in final)


def test_the_save_that_wins_at_the_task_stays(run, cli):
    Path("early.py").write_text(
        "calls = []\ndef score(answer):\n    calls.append(1)\n    return 16 < len(calls) <= 24"
    )
    cli("eval", "adapters", "--numbered", "--scorer", "early.py:score", "--max-tokens", "1")
    assert "adapters/0000010_adapters.safetensors" in cli("compare", "--monitor", "eval/score")
    cli("clean", "--numbered", "--yes")
    assert [path.name[:7] for path in Path("adapters").glob("0*")] == ["0000010"]


@pytest.mark.slow
def test_rolled_back_weights_that_nothing_has_beaten_stay(tiny_args, cli):
    lora(*tiny_args, "--iters", "40")
    (run,) = find_runs()
    shutil.rmtree(run.path / "checkpoints/0000040")
    lora(*tiny_args, "--iters", "31", "--resume")
    cli("clean", "--yes")
    assert (run.path / "best-rolled-back-40/adapters.safetensors").exists()


def test_nothing_goes_while_the_run_or_its_folder_is_in_use(run, cli, capsys):
    checkpoints = set((run.path / "checkpoints").rglob("*"))
    with lock_adapter_folder(Path("adapters")):
        assert "Nothing was deleted" in cli("clean", "--yes")
    reporter = Reporter(log_dir="adapters").start(resume=run.id)
    assert "Nothing was deleted" in cli("clean", "--yes", "--numbered")
    assert main(["clean", "--run", run.id, "--yes"]) == 2
    reporter.finish("interrupted")
    cli("clean", "--yes")
    assert set((run.path / "checkpoints").rglob("*")) == checkpoints


def test_a_whole_run_goes_by_name_alone(run, cli, trained):
    shutil.copytree(trained, "other")
    assert main(["clean", "--run", ".", "--yes"]) == 2
    before = files()
    cli("clean", "--run", "adapters", "--yes")
    assert not run.path.exists()
    assert files() == {path for path in before if not path.is_relative_to(run.path)}


def test_deleting_a_run_leaves_none_of_its_files(run, full, cli):
    start = run.best.path / "adapters.safetensors"
    lora(*full, "--iters", "1", "--adapter-path", "second", "--resume-adapter-file", start)
    reporter = Reporter(log_dir="loop", config={"rate": 1})
    with Protector(nn.Linear(1, 1), optim.SGD(1), reporter, save_every=1) as protector:
        for step in protector.steps(2):
            reporter.log({"train_loss": 1}, step)
    for doomed in (*find_runs("second"), *find_runs("loop")):
        cli("clean", "--run", doomed.path, "--yes")
        assert not doomed.path.exists()
