"""The real SDKs, online, against a loopback service that misbehaves."""

import re

import pytest

from mlx_report import find_runs
from tests.support import readback
from tests.support.processes import Job, forked, python
from tests.support.runs import store
from tests.support.stand_in import StandIn

TRAINING = """
    import urllib.request
    from mlx_report import Reporter
    import os, swanlab, wandb  # A time limit must not have to cover these.
    names, limit = "wandb,swanlab,tensorboard", float(os.environ["LIMIT"])
    with Reporter(names, project_name="demo", finish_timeout=limit) as reporter:
        for step in range(1, 7):
            reporter.log({"loss": 1 / step}, step)
            if step == 3 and sys.argv[1:]:
                reporter.flush()
                urllib.request.urlopen(sys.argv[1])
"""
POINTS = {"loss": [(step, 1 / step) for step in range(1, 7)]}


@pytest.fixture
def service(request):
    server = StandIn(request.param)
    yield server
    server.close()


def train(service, tmp_path, *arguments, **options):
    """Train. The time limit is short only where the service will never answer."""
    limit = 5 if arguments or service.mode in ("refuses", "hangs") else 250
    variables = service.variables(tmp_path, **options)
    variables |= {} if limit == 5 else {"WANDB_INIT_TIMEOUT": limit}
    if service.mode == "hangs":  # The interpreter has to exit beside the SDKs' stuck threads.
        output = python(TRAINING, LIMIT=limit, **variables).stderr
    else:
        output = forked(TRAINING, *arguments, LIMIT=limit, **variables)
    (run,) = find_runs()
    assert (run.status, readback.journal(run)) == ("finished", POINTS)
    assert readback.tensorboard(".") == readback.single_precision(POINTS)
    return [line for line in output.splitlines() if "mlx-report:" in line]


@pytest.mark.parametrize("service", ["works"], indirect=True)
def test_a_working_service_gets_the_numbers(service, tmp_path):
    assert train(service, tmp_path) == []
    rows = [row for row in service.wandb_rows() if "loss" in row]
    assert [(row["iteration"], row["loss"]) for row in rows] == POINTS["loss"]
    metrics = (body["metrics"] for path, body in service.bodies if path.endswith("/metrics"))
    losses = [point for batch in metrics for point in batch if point.get("key") == "loss"]
    assert [(point["index"], point["data"]) for point in losses] == POINTS["loss"]
    assert [body["state"] for path, body in service.bodies if path.endswith("/state")] == [
        "FINISHED"
    ]


@pytest.mark.parametrize("service", ["works"], indirect=True)
def test_with_no_login_it_logs_offline_and_says_how_to_upload(service, tmp_path):
    messages = train(service, tmp_path, key=None)
    for name in ("wandb", "swanlab"):
        (message,) = [line for line in messages if f"{name} is not logged in" in line]
        assert f"{name} sync /" in message
    assert readback.wandb(".") == readback.swanlab(".") == POINTS


@pytest.mark.slow
@pytest.mark.parametrize("service", ["refuses", "rejects", "hangs"], indirect=True)
def test_a_service_that_fails_from_the_start_is_named_once(service, tmp_path):
    messages = train(service, tmp_path)
    for name in ("wandb", "swanlab"):
        # On a busy machine an SDK can go offline and then also miss our limit. Each is said once.
        went_offline = ["logs offline" in line for line in messages if f"report: {name} " in line]
        assert sorted(went_offline) in ([True], [False], [False, True]), messages
    if service.mode == "rejects":
        assert len(messages) == 2, messages
        assert readback.wandb(".") == readback.swanlab(".") == POINTS


@pytest.mark.slow
@pytest.mark.parametrize("service", ["works"], indirect=True)
def test_a_service_that_vanishes_is_named_once(service, tmp_path):
    messages = train(service, tmp_path, f"{service.url}/vanish")
    for name in ("wandb", "swanlab"):
        assert len([line for line in messages if f"mlx-report: {name} " in line]) == 1, messages


def sync(service, tmp_path, *flags, code=0, **options):
    variables = service.variables(tmp_path, **options)
    return Job("mlx_report.cli", ["sync", "--report-to", *flags], **variables).wait(code).output


@pytest.mark.parametrize("service", ["works"], indirect=True)
def test_rows_that_wandb_got_before_a_crash_are_sent_again_only_on_request(service, tmp_path):
    run = store(status="crashed", loss=[3, 2, 1])
    journal = run.path / "journal-0.jsonl"  # One time for all, as in an imported run.
    journal.write_text(re.sub(r'"time":[\d.]+', '"time":5.5', journal.read_text()))
    service.earlier_summary = {"_timestamp": 5.5, "_step": 1, "iteration": 20, "loss": 2}
    assert "received 1 record\n" in sync(service, tmp_path, "wandb")
    assert [row["iteration"] for row in service.wandb_rows()] == [30]
    assert "received 3 records" in sync(service, tmp_path, "wandb", "--again")
    assert [row["iteration"] for row in service.wandb_rows()] == [30, 10, 20, 30]


@pytest.mark.slow
@pytest.mark.parametrize("service", ["works"], indirect=True)
def test_a_sync_while_logged_out_does_not_count(service, tmp_path):
    store(loss=[3, 2, 1])
    logged_out = sync(service, tmp_path, "wandb,swanlab", code=1, key=None)
    assert logged_out.count("only in its offline files") == 2
    assert sync(service, tmp_path, "wandb,swanlab").count("received 3 records\n") == 2
    assert [row["iteration"] for row in service.wandb_rows()] == [10, 20, 30]
    assert sync(service, tmp_path, "wandb,swanlab").count("already has") == 2
