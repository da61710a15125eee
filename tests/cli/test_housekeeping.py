"""Finding a run a week later."""

import csv
import io
import json
import shutil

import pytest

from mlx_report import Reporter, Run, find_runs
from mlx_report.cli import main
from tests.support import readback
from tests.support.processes import Job, lora
from tests.support.runs import store


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    settings = [(1e-5, 8, "org/Qwen-4bit"), (1e-4, 8, "org/Qwen-4bit"), (1e-4, 16, "org/Llama")]
    configs = [{"learning_rate": r, "lora": {"rank": k}, "model": m} for r, k, m in settings]
    return [store(config=config, val_loss=[3, loss]) for loss, config in enumerate(configs)]


def listed(cli, *flags):
    return [run["id"] for run in json.loads(cli("runs", "--json", *flags))]


def test_labels_are_set_changed_and_taken_back(sweep, cli):
    run = sweep[1]
    cli("label", run.id[-6:], "--name", "keeper", "--tag", "a,b", "--tag", "c", "--note", "for v2")
    cli("label", run.path, "--untag", "b")
    shown = json.loads(cli("show", run.id, "--json"))
    assert (shown["name"], shown["tags"], shown["note"]) == ("keeper", ["a", "c"], "for v2")
    assert listed(cli, "--tag", "a", "--tag", "c") == [run.id]
    assert not listed(cli, "--tag", "b")
    assert "a, c" in cli("runs")
    assert "Note: for v2" in cli("show", run.id)
    assert "Name: adapters\nTags: a, c\nNote: -" in cli("label", run.id, "--name", "", "--note", "")


def test_labels_that_are_set_at_once_are_all_kept(sweep):
    slow_disk = """
        import os, time
        stock = os.fsync
        os.fsync = lambda descriptor: (time.sleep(0.1), stock(descriptor))
    """
    run = sweep[0]
    tags = [f"tag{number}" for number in range(6)]
    jobs = [Job("mlx_report.cli", ["label", run.path, "--tag", tag], slow_disk) for tag in tags]
    for job in jobs:
        job.wait()
    assert sorted(Run(run.path).tags) == tags


@pytest.mark.slow
def test_tags_reach_the_trackers_at_launch_and_later(tiny_args, cli):
    lora(*tiny_args, "--iters", "2", "--tag", "night", "--report-to", "wandb,swanlab")
    assert readback.tags("adapters") == {"wandb": ["night"], "swanlab": ["night"]}
    assert "wandb received the run's labels" in cli("label", "adapters", "--tag", "keep")
    assert readback.tags("adapters") == {"wandb": ["night", "keep"], "swanlab": ["night", "keep"]}
    lora(*tiny_args, "--iters", "3", "--resume")
    assert find_runs()[0].tags == ["night", "keep"]


def test_trackers_are_told_from_the_same_machine_whatever_its_name(cli, monkeypatch):
    with Reporter("tensorboard") as reporter:
        reporter.log({"loss": 1}, 1)
    with monkeypatch.context() as patch:
        patch.setattr("platform.node", lambda: "on-another-network")
        assert "tensorboard received" in cli("label", ".", "--tag", "a")
    monkeypatch.setenv("XDG_STATE_HOME", "of another machine")
    shown = cli("label", ".", "--tag", "b")
    assert "tensorboard received" not in shown
    assert "mlx_report sync" in shown


def test_runs_by_their_settings(sweep, cli, capsys):
    ids = [run.id for run in sweep]
    assert listed(cli, "--setting", "learning-rate=0.0001") == ids[1:]
    assert listed(cli, "--setting", "model=qwen", "--setting", "learning_rate=1e-4") == ids[1:2]
    assert listed(cli, "--setting", "rank") == ids
    header, *_, last = cli("runs", "--setting", "rank").splitlines()
    assert "lora.rank" in header
    assert " 16 " in last
    size = sum(path.stat().st_size for path in sweep[0].path.iterdir())
    assert json.loads(cli("runs", "--json"))[0]["bytes"] == size
    assert main(["runs", "--setting", "lerning_rate"]) == 2
    assert "learning_rate" in capsys.readouterr().err


def test_runs_with_one_name_are_told_apart_by_what_differs(sweep, cli):
    again = store(config=sweep[0].config, val_loss=[3, 2.5])
    shown = cli("runs")
    assert "adapters learning_rate=0.0001 rank=16 " in shown
    assert f"adapters learning_rate=1e-05 rank=8 {again.id[-6:]}" in shown


def test_an_id_that_fits_two_runs_or_none_is_refused(sweep, capsys):
    shutil.copytree("adapters", "copy")
    assert main(["show", sweep[0].id]) == main(["show", "0123abcd"]) == 2
    errors = capsys.readouterr().err
    assert "the ids of 2 runs end with" in errors
    assert "no run id under this folder" in errors


def test_a_launch_that_failed_before_a_step_is_not_compared(sweep, cli):
    store(status="failed", config={"typo": 1}, val_loss={0: -1})
    compared = json.loads(cli("compare", "--json"))
    assert len(compared["runs"]) == 3
    assert "typo" not in compared["differences"]
    assert "Excluded 1 run" in compared["warnings"][-1]


def test_export_takes_all_runs_on_request_and_says_when_it_does_not(sweep, cli, caplog):
    assert len(cli("export").splitlines()) == 3
    assert "newest of 3 runs" in caplog.text
    rows = list(csv.DictReader(io.StringIO(cli("export", "--all"))))
    assert [(row["run_id"], row["step"]) for row in rows] == [
        (run.id, step) for run in sweep for step in ("10", "20")
    ]
