"""A run's later records go to the MLflow store and experiment that have its first ones."""

import json
import sqlite3
from pathlib import Path

import pytest

from mlx_report import Reporter
from mlx_report.cli import main
from tests.support import readback


def report_one_step():
    with Reporter("mlflow", log_dir="out", finish_timeout=120) as reporter:
        reporter.log({"loss": 1.0}, 1)
    return reporter.path


def log_second_step(run):
    with Reporter(log_dir=run.parent.parent).start(resume=run.name) as reporter:
        reporter.log({"loss": 0.5}, 2)


def edit_sync_offset(run, **fields):
    path = run / "delivered/mlflow-0.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.slow
@pytest.mark.parametrize("store_setting", ["default", "relative", "of version 0.2"])
def test_another_working_directory_starts_no_second_store(
    store_setting, cli, monkeypatch, tmp_path
):
    if store_setting == "relative":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db")
    run = report_one_step()
    log_second_step(run)
    if store_setting == "of version 0.2":
        edit_sync_offset(run, store=None)
    monkeypatch.chdir("out")
    cli("label", ".", "--tag", "a")
    assert list(tmp_path.rglob("mlflow.db")) == [tmp_path / "mlflow.db"]
    assert readback.mlflow(tmp_path) == {"loss": [(1, 1.0), (2, 0.5)]}


@pytest.mark.slow
def test_each_store_gets_all_that_it_lacks(cli, monkeypatch):
    log_second_step(report_one_step())
    Path("other").mkdir()
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path.cwd()}/other/mlflow.db")
        cli("sync", "--report-to", "mlflow")
    cli("sync", "--report-to", "mlflow")
    assert readback.mlflow(".") == readback.mlflow("other") == {"loss": [(1, 1.0), (2, 0.5)]}


def test_sync_to_a_server_needs_the_tracking_uri_again(capsys):
    run = report_one_step()
    log_second_step(run)
    edit_sync_offset(run, store="http://127.0.0.1:1")
    assert main(["sync", "--report-to", "mlflow"]) == 1
    assert "MLFLOW_TRACKING_URI" in capsys.readouterr().out
    assert readback.mlflow(".") == {"loss": [(1, 1.0)]}


def test_a_run_stays_in_its_experiment_after_the_variable_is_unset(cli, monkeypatch):
    import mlflow

    experiment = mlflow.MlflowClient().create_experiment("mine")
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_EXPERIMENT_ID", experiment)
        report_one_step()
    cli("label", "out", "--tag", "a")
    experiment_ids = (
        sqlite3.connect("mlflow.db").execute("select experiment_id from runs").fetchall()
    )
    assert experiment_ids == [(int(experiment),)]
