"""A run's later records go to the MLflow store and experiment that have its first ones."""

import json
import sqlite3
from pathlib import Path

import pytest

from mlx_report import Reporter
from mlx_report.cli import main
from tests.support import readback


def reported():
    with Reporter("mlflow", log_dir="out", finish_timeout=120) as reporter:
        reporter.log({"loss": 1.0}, 1)
    return reporter.path


def log_more(run):
    with Reporter(log_dir=run.parent.parent).start(resume=run.name) as reporter:
        reporter.log({"loss": 0.5}, 2)


def edit_receipt(run, **fields):
    path = run / "delivered/mlflow-0.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("how", ["default", "relative", "of version 0.2"])
def test_another_working_directory_starts_no_second_store(how, cli, monkeypatch, tmp_path):
    if how == "relative":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db")
    log_more(run := reported())
    if how == "of version 0.2":
        edit_receipt(run, store=None)
    monkeypatch.chdir("out")
    cli("label", ".", "--tag", "a")
    assert list(tmp_path.rglob("mlflow.db")) == [tmp_path / "mlflow.db"]
    assert readback.mlflow(tmp_path) == {"loss": [(1, 1.0), (2, 0.5)]}


def test_each_store_gets_all_that_it_lacks(cli, monkeypatch):
    log_more(reported())
    Path("other").mkdir()
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path.cwd()}/other/mlflow.db")
        cli("sync", "--report-to", "mlflow")
    cli("sync", "--report-to", "mlflow")
    assert readback.mlflow(".") == readback.mlflow("other") == {"loss": [(1, 1.0), (2, 0.5)]}


def test_a_server_has_to_be_named_again(capsys):
    log_more(run := reported())
    edit_receipt(run, store="http://127.0.0.1:1")
    assert main(["sync", "--report-to", "mlflow"]) == 1
    assert "MLFLOW_TRACKING_URI" in capsys.readouterr().out
    assert readback.mlflow(".") == {"loss": [(1, 1.0)]}


def test_the_experiment_by_its_id_and_later_without_it(cli, monkeypatch):
    import mlflow

    experiment = mlflow.MlflowClient().create_experiment("mine")
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_EXPERIMENT_ID", experiment)
        reported()
    cli("label", "out", "--tag", "a")
    found = sqlite3.connect("mlflow.db").execute("select experiment_id from runs").fetchall()
    assert found == [(int(experiment),)]
