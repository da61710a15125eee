"""No SDK stores a secret, or contacts a service that the user has not named."""

from pathlib import Path

import pytest

from tests.support import readback
from tests.support.processes import forked, python


@pytest.mark.slow
@pytest.mark.parametrize("companion", [False, True], ids=["threads", "companion"])
def test_no_tracker_stores_the_secrets_of_a_command_line(companion, inbox):
    code = f"""
        import argparse
        from mlx_report import Reporter
        parser = argparse.ArgumentParser()
        for flag in ("--notify", "--db-pwd", "--data"):
            parser.add_argument(flag)
        args = parser.parse_args()
        names = "tensorboard,wandb,swanlab,mlflow,trackio"
        options = dict(notify=args.notify, companion={companion}, finish_timeout=120)
        with Reporter(names, config=args, **options) as reporter:
            reporter.log({{"loss": 1.0}}, 1)
    """
    flags = f"--notify {inbox.target}/CANARY --db-pwd CANARYpwd --data s3://b/x?sig=CANARY"
    python(code, *flags.split())
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert readback.trackio(".")["loss"] == [(1, 1)]
    assert [path for path in files if b"CANARY" in path.read_bytes()] == []


def test_a_local_trackio_store_does_not_call_the_hub(inbox, tmp_path):
    code = """
        from mlx_report import Reporter
        with Reporter("trackio", finish_timeout=120) as reporter:
            reporter.log({"loss": 1.0}, 1)
    """
    hub = {"HF_ENDPOINT": inbox.url, "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
    python(code, HF_TOKEN="hf_madeup", HF_HOME=tmp_path / "hf", **hub)
    assert readback.trackio(".")["loss"] == [(1, 1)]
    assert inbox.bodies == []


def test_telemetry_is_off_by_default():
    code = """
        import os
        from mlx_report import Reporter
        Reporter("mlflow,wandb")
        assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
        assert os.environ["WANDB_ERROR_REPORTING"] == "false"
    """
    forked(code, MLFLOW_DISABLE_TELEMETRY=None, WANDB_ERROR_REPORTING=None)


@pytest.mark.parametrize("companion", [False, True], ids=["threads", "companion"])
def test_an_sdk_that_the_program_has_disabled_stays_disabled(companion):
    forked(f"""
        import swanlab, wandb
        from mlx_report import Reporter
        wandb.setup(wandb.Settings(mode="disabled"))
        swanlab.merge_settings({{"mode": "disabled"}})
        with Reporter("wandb,swanlab", companion={companion}) as reporter:
            reporter.log({{"loss": 1.0}}, 1)
    """)
    assert readback.wandb(".") == {}
    assert readback.swanlab(".") == {}


@pytest.mark.slow
def test_the_companion_uses_the_mlflow_store_that_the_program_has_set(tmp_path):
    Path("chosen").mkdir()
    forked(f"""
        import mlflow
        from mlx_report import Reporter
        mlflow.set_tracking_uri("sqlite:///{tmp_path}/chosen/mlflow.db")
        with Reporter("mlflow", companion=True, finish_timeout=120) as reporter:
            reporter.log({{"loss": 1.0}}, 1)
    """)
    assert readback.mlflow("chosen") == {"loss": [(1, 1)]}
