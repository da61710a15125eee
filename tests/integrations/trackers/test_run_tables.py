"""What the real SDKs get besides curves: a summary, labels, the user's config and weights."""

import contextlib
import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_report import BestCheckpoint, PerExample, Reporter, WandBCallback, find_runs
from mlx_report.runs.liveness import wait_for_companion
from tests.support import readback
from tests.support.processes import forked, lora
from tests.support.stand_in import StandIn

TRACKERS = "tensorboard,wandb,swanlab"


def read_summaries():
    """Return the summary that each of the three trackers has, under the same keys."""
    config = readback.swanlab_config(".")
    return [
        readback.wandb_summary("."),
        readback.tensorboard_hparams("."),
        {key.removeprefix("summary/"): value for key, value in config.items()},
    ]


def assert_summaries_have(expected):
    for summary in read_summaries():
        assert {key: summary.get(key) for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("route", ["in process", "companion", "sync"])
def test_run_tables_get_the_best_value_and_not_the_last(route, cli):
    report_to = None if route == "sync" else TRACKERS
    with Reporter(report_to, config={"lr": 0.5}, companion=route == "companion") as reporter:
        for step, correct in [(0, 25), (10, 75), (20, 50)]:
            reporter.log({"val_acc": PerExample([row < correct for row in range(100)])}, step)
        reporter.finish("stopped")
    if route == "sync":
        cli("sync", "--report-to", TRACKERS)
    expected = {
        "best/val_acc": 0.75,
        "best/step": 10,
        "verdict": "improved",
        "run_status": "stopped",
    }
    assert_summaries_have(expected)


@pytest.mark.slow
@pytest.mark.parametrize("companion", [False, True], ids=["threads", "companion"])
def test_trackers_get_the_settings_that_a_run_gains_after_its_start(companion):
    with Reporter(f"{TRACKERS},mlflow,trackio", config={"lr": 0.5}, companion=companion) as inner:
        inner.flush()
        Reporter(config={"rank": 4}, wrapped_callback=inner).log({"loss": 1.0}, 1)
    for name, config in readback.configs(".").items():
        assert float(config["lr"]) == 0.5, name
        assert float(config["rank"]) == 4, name


def test_a_later_best_replaces_the_summary():
    reporter = Reporter(TRACKERS)
    for step, loss in [(1, 2.0), (2, 1.0)]:
        reporter.log({"val_loss": loss}, step)
        reporter.finish()
    assert_summaries_have({"best/val_loss": 1.0, "best/step": 2})


def test_the_summary_replaces_no_key_of_the_users():
    with Reporter("wandb") as reporter:
        reporter.log({"val_loss": 1.0, "best/step": 99}, 1)
    assert readback.wandb_summary(".")["best/step"] == 99


def test_the_summary_arrives_before_the_users_own_finish():
    forked("""
        import swanlab, wandb
        from mlx_report import Reporter
        wandb.init()
        swanlab.init(project="p")
        reporter = Reporter("tensorboard,wandb,swanlab")
        reporter.log({"val_loss": 1.0}, 1)
        reporter.log({"val_loss": 2.0}, 2)
        wandb.finish()
        swanlab.finish()
        reporter.finish()
    """)
    assert_summaries_have({"best/val_loss": 1.0, "best/step": 1})


def test_a_launcher_sends_its_labels_verdict_and_best_weights(tiny_args):
    labels = ["--group", "ablation", "--job-type", "train", "--entity", "team", "--notes", "Why"]
    lora(*tiny_args, "--report-to", TRACKERS, *labels, WANDB_LOG_MODEL="end")
    (run,) = find_runs()
    assert (run.group, run.job_type, run.entity, run.note) == ("ablation", "train", "team", "Why")
    assert readback.wandb_records(".", "run")[0].run_group == "ablation"
    best = run.best
    assert_summaries_have(
        {f"best/{best.key}": best.value, "best/step": best.step, "verdict": run.verdict.outcome}
    )
    (artifact,) = readback.wandb_records(".", "artifact")
    files = {entry.path: Path(entry.local_path) for entry in artifact.manifest.contents}
    assert sorted(files) == ["adapter_config.json", "adapters.safetensors"]
    for name, path in files.items():
        assert path.read_bytes() == (best.path / name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("route", ["live", "sync"])
def test_every_tracker_gets_the_group(route, cli):
    names = f"{TRACKERS},mlflow,trackio"
    forked(f"""
        from mlx_report import Reporter
        from mlx_report.cli import main
        labels = dict(group="ablation", job_type="train", entity="team", notes="Why")
        with Reporter({names if route == "live" else None!r}, **labels) as reporter:
            reporter.log({{"loss": 1.0}}, 1)
        assert main(["sync", "--report-to", {names!r}]) == 0
    """)
    expected = ("ablation", "train", "team", "Why")
    wandb = readback.wandb_records(".", "run")[0]
    assert (wandb.run_group, wandb.job_type, wandb.entity, wandb.notes) == expected
    swanlab = readback.swanlab_records(".", "start")[0]
    assert (swanlab.group, swanlab.job_type, swanlab.workspace, swanlab.description) == expected
    assert readback.tensorboard_hparams(".")["run/group"] == "ablation"
    assert dict(readback._query("mlflow.db", "select key, value from tags"))["group"] == "ablation"
    (store,) = Path("trackio-store").glob("*.db")
    ((config,),) = readback._query(store, "select config from configs")
    assert json.loads(config)["_Group"] == "ablation"


def test_labels_survive_a_resume_and_label_replaces_the_notes(cli):
    with WandBCallback("demo", ".", {}, group="ablation", notes="Why") as first:
        first.log({"loss": 1.0}, 1)
    Reporter().start(resume=first.path.name).finish()
    assert (find_runs()[0].group, find_runs()[0].note) == ("ablation", "Why")
    cli("label", first.path, "--note", "")
    assert find_runs()[0].note is None


@pytest.mark.parametrize("sdk", ["wandb", "swanlab"])
def test_the_config_of_the_users_own_run_is_recorded(sdk):
    forked(f"""
        import {sdk} as sdk
        from mlx_report import Reporter
        sdk.init(project="p", config={{"lr": 0.5, "hf_token": "secret-value"}})
        for config in ({{"lr": 0.1, "fold": 1, "first": True}}, {{"fold": 2}}):
            with Reporter("{sdk}", config=config) as reporter:
                reporter.log({{"val_loss": 1.0}}, config["fold"])
    """)
    users = {"lr": 0.5, "hf_token": "***"}
    configs = [run.config for run in find_runs()]
    assert configs == [users | {"fold": 1, "first": True}, users | {"fold": 2}]


def test_wandb_config_can_be_the_config():
    forked("""
        import wandb
        from mlx_report import Reporter
        wandb.init(config={"lr": 0.5})
        Reporter(config=wandb.config).log({"loss": 1.0}, 1)
    """)
    assert find_runs()[0].config == {"lr": 0.5}


@pytest.mark.parametrize(
    ("value", "steps"),
    [(None, []), ("false", []), ("typo", []), ("end", [2]), ("true", [2]), ("checkpoint", [1, 2])],
)
def test_wandb_log_model_decides_which_weights_are_uploaded(value, steps, monkeypatch, caplog):
    monkeypatch.delenv("WANDB_LOG_MODEL", raising=False)
    if value is not None:
        monkeypatch.setenv("WANDB_LOG_MODEL", value)
    model = nn.Linear(1, 1)
    with Reporter("wandb") as reporter:
        callback = BestCheckpoint(model, "kept", wrapped_callback=reporter)
        for step, loss in [(1, 2.0), (2, 1.0), (3, 3.0)]:
            model.bias = mx.array([float(step)])
            callback.on_val_loss_report({"iteration": step, "val_loss": loss})
            Path("kept/private.txt").write_text("not a weight")
            reporter.flush()
    uploaded = []
    for artifact in readback.wandb_records(".", "artifact"):
        files = {entry.path: entry.local_path for entry in artifact.manifest.contents}
        assert "private.txt" not in files
        uploaded.append(mx.load(files["adapters.safetensors"], "safetensors")["bias"].item())
    assert uploaded == steps
    assert ("WANDB_LOG_MODEL" in caplog.text) == (value == "typo")


@pytest.mark.slow
def test_without_best_weights_the_last_weights_are_uploaded(tiny_args):
    flags = ["--report-to", "wandb", "--no-keep-best"]
    lora(*tiny_args, *flags, WANDB_LOG_MODEL="end")
    (artifact,) = readback.wandb_records(".", "artifact")
    files = {entry.path: Path(entry.local_path) for entry in artifact.manifest.contents}
    last = Path("adapters/adapters.safetensors")
    assert files["adapters.safetensors"].read_bytes() == last.read_bytes()


def test_a_failed_upload_gives_a_warning_and_the_summary_still_arrives(tmp_path):
    code = """
        import mlx.nn as nn
        from mlx_report import BestCheckpoint, Reporter
        with Reporter("wandb", finish_timeout=10) as reporter:
            callback = BestCheckpoint(nn.Linear(1, 1), "kept", wrapped_callback=reporter)
            callback.on_val_loss_report({"iteration": 1, "val_loss": 2.0})
    """
    with contextlib.closing(StandIn("works")) as server:  # It has no store for artifacts.
        output = forked(code, WANDB_LOG_MODEL="end", **server.variables(str(tmp_path)))
    assert "mlx_report sync" in output
    uploads = [body.get("files") or {} for path, body in server.bodies if "file_stream" in path]
    summaries = [files["wandb-summary.json"] for files in uploads if "wandb-summary.json" in files]
    assert json.loads(summaries[-1]["content"][-1])["best/val_loss"] == 2.0


@pytest.mark.slow
def test_the_companion_writes_the_summary_of_a_killed_run():
    code = f"""
        import os
        from mlx_report import Reporter
        reporter = Reporter({TRACKERS!r}, companion=True)
        reporter.log({{"val_loss": 1.0}}, 1)
        reporter.log({{"val_loss": 2.0}}, 2)
        os.kill(os.getpid(), 9)
    """
    forked(code, exit_code=-9)
    wait_for_companion(find_runs()[0].path)
    assert_summaries_have({"best/val_loss": 1.0, "run_status": "crashed"})
