"""`mlx_report sync`: which records count as delivered, and to which destination."""

import json
import sqlite3
from pathlib import Path

import pytest

from mlx_report import Reporter, UsageError, find_runs
from mlx_report.callbacks.delivery.sync import _build_run_info
from mlx_report.cli import main
from mlx_report.integrations.trackers.destinations import (
    RunDestination,
    check_server,
    choose_destination,
)
from tests.support import readback
from tests.support.processes import Job, forked, python
from tests.support.runs import store
from tests.support.stand_in import StandIn

POINTS = {"loss": [(10, 3), (20, 2), (30, 1)]}
HOSTED = ["wandb", "swanlab"]
PROJECT_VARIABLES = {"wandb": "WANDB_PROJECT", "swanlab": "SWANLAB_PROJ_NAME"}


@pytest.fixture
def service():
    server = StandIn("works")
    yield server
    server.close()


def run_sync(name, *flags, code=0, **variables):
    """Run `mlx_report sync` in a new process, since W&B reads its variables only once."""
    Job("mlx_report.cli", ["sync", "--report-to", name, *flags], **variables).wait(code)


def read_projects(name):
    """Return the project of each offline start."""
    kind = "run" if name == "wandb" else "start"
    records = getattr(readback, f"{name}_records")
    folders = {path.resolve().parent for path in Path().rglob(f"run-*.{name}")}
    return sorted(records(folder, kind)[0].project for folder in folders)


def log_more(run):
    with Reporter(log_dir=run.path.parent.parent).start(resume=run.id) as reporter:
        reporter.log({"loss": 0.5}, 40)


@pytest.mark.parametrize("name", HOSTED)
def test_each_project_gets_the_run_once(name):
    store(loss=[3, 2, 1])
    for project in ("a", "b", "a"):
        run_sync(name, **{PROJECT_VARIABLES[name]: project})
    assert read_projects(name) == ["a", "b"]
    assert sorted(getattr(readback, name)(".")["loss"]) == sorted(POINTS["loss"] * 2)


@pytest.mark.parametrize("name", HOSTED)
def test_later_records_follow_the_first_without_the_variable(name):
    run = store(loss=[3, 2, 1])
    run_sync(name, **{PROJECT_VARIABLES[name]: "a"})
    log_more(run)
    run_sync(name)
    assert read_projects(name) == ["a", "a"]
    assert sorted(getattr(readback, name)(".")["loss"]) == [*POINTS["loss"], (40, 0.5)]


@pytest.mark.parametrize("name", HOSTED)
def test_a_sync_offset_of_version_0_3_prevents_duplicates(name):
    run = store(loss=[3, 2, 1])
    size = (run.path / "journal-0.jsonl").stat().st_size
    sync_offset = {"offset": size, "open": False, "labels": None, "offline": True, "store": None}
    (run.path / "delivered").mkdir()
    (run.path / f"delivered/{name}-0.json").write_text(json.dumps(sync_offset))
    log_more(run)
    run_sync(name, **{PROJECT_VARIABLES[name]: "a"})
    assert getattr(readback, name)(".") == {"loss": [(40, 0.5)]}


def test_a_run_that_the_user_opened_is_not_copied_to_another_project():
    forked("""
        import swanlab, wandb
        from mlx_report import Reporter
        wandb.init(project="theirs")
        swanlab.init(project="theirs")
        with Reporter("wandb,swanlab", project_name="ours") as reporter:
            reporter.log({"loss": 1.0}, 1)
    """)
    run_sync("wandb,swanlab")
    assert read_projects("wandb") == ["theirs"]
    assert read_projects("swanlab") == ["theirs"]


def test_a_private_server_is_not_replaced_by_the_default_one():
    info = _build_run_info(store(loss=[1]), 0)
    first = RunDestination(server="http://private", project="p", run_id="r")
    default = RunDestination(server="http://public")
    chosen = choose_destination(info, RunDestination(), default, first.encode())
    assert chosen == first
    with pytest.raises(UsageError, match="SERVER_VARIABLE"):
        check_server(chosen, default.server, "SERVER_VARIABLE")


def test_nothing_counts_as_sent_while_disabled():
    disabled = {"WANDB_MODE": "disabled", "SWANLAB_MODE": "disabled"}
    code = """
        from mlx_report import Reporter
        with Reporter("wandb,swanlab") as reporter:
            reporter.log({"loss": 1.0}, 1)
    """
    assert "mlx-report:" not in forked(code, **disabled)
    run_sync("wandb,swanlab", code=1, **disabled)
    run_sync("wandb,swanlab")
    assert readback.wandb(".") == {"loss": [(1, 1)]}
    assert readback.swanlab(".") == {"loss": [(1, 1)]}


# The journal stays under the limit on the size of files, and the SDK's own files do not.
FULL_DISK = """
    import resource, time
    from mlx_report import Reporter
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    name, limit = sys.argv[1], int(sys.argv[2])
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    if name == "wandb":  # Its service process inherits the limit.
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
    with Reporter(name, log_dir="out", finish_timeout=120, system_interval=None) as reporter:
        for first in (1, 101, 201):
            is_full = first == 101 or (name == "swanlab" and first == 201)
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit if is_full else soft, hard))
            for step in range(first, first + 100):
                reporter.log({key: step for key in "abcd"}, step)
            reporter.flush()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "limit"),
    [("wandb", 36_000), ("swanlab", 36_000), ("trackio", 24_000), ("mlflow", 24_000)],
)
def test_sync_fills_what_a_full_disk_lost(name, limit):
    python(FULL_DISK, name, limit)
    expected = [(step, step) for step in range(1, 301)]
    read = getattr(readback, name)
    assert len(read(".").get("a", [])) < len(expected)
    run_sync(name)
    points = read(".")["a"]
    if name in HOSTED:  # The incomplete offline folder is still there.
        points = set(points)
    assert sorted(points) == expected


def test_sync_sends_what_the_servers_refused(service, tmp_path):
    store(loss=[3, 2, 1])
    variables = service.variables(tmp_path)
    service.refused_paths = ("file_stream", "/metrics")
    for name in HOSTED:
        run_sync(name, code=1, **variables)
    service.refused_paths = ()
    run_sync("wandb,swanlab", **variables)
    assert [(row["iteration"], row["loss"]) for row in service.wandb_rows()] == POINTS["loss"]
    batches = [body["metrics"] for path, body in service.bodies if path.endswith("/metrics")]
    losses = [point for batch in batches for point in batch if point.get("key") == "loss"]
    assert [(point["index"], point["data"]) for point in losses] == POINTS["loss"]


def test_a_row_that_wandb_lost_is_sent_although_it_has_later_ones(service, tmp_path):
    last = list(store(loss=[3, 2, 1]).records())[-1]
    lose_a_row = """
        import wandb
        log = wandb.Run.log
        wandb.Run.log = lambda run, row, *rest: 1 / 0 if row["loss"] == 2 else log(run, row, *rest)
    """
    run_sync("wandb", code=1, setup=lose_a_row, **service.variables(tmp_path))
    service.earlier_summary = {"_timestamp": last.time, "_step": 1, "iteration": 30}
    run_sync("wandb", **service.variables(tmp_path))
    assert {row["iteration"] for row in service.wandb_rows()} == {10, 20, 30}


def test_an_image_that_swanlab_could_not_write_is_sent_later():
    forked("""
        import numpy, swanlab
        from mlx_report import Image, Reporter
        swanlab.Image.transform = lambda *_, **__: 1 / 0
        with Reporter("swanlab") as reporter:
            reporter.log({"image": Image(numpy.ones((2, 2)))}, 1)
    """)
    assert readback.swanlab_records(".", "media") == []
    run_sync("swanlab")
    assert [record.key for record in readback.swanlab_records(".", "media")] == ["image"]


def test_nothing_counts_as_sent_to_a_trackio_server_that_is_down(service):
    store(loss=[3, 2, 1])
    run_sync("trackio")
    service.mode = "rejects"
    run_sync("trackio", code=1, TRACKIO_SERVER_URL=f"{service.url}?write_token=CANARY")
    sync_offsets = [json.loads(path.read_text()) for path in Path().rglob("trackio%40*.json")]
    assert [(sync_offset["store"], sync_offset["offset"]) for sync_offset in sync_offsets] == [
        (service.url, 0)
    ]


@pytest.mark.parametrize("remote", [False, True], ids=["folder", "server"])
def test_a_trackio_sync_offset_of_version_0_3_prevents_duplicates(remote, service):
    run = store(loss=[3, 2, 1])
    size = (run.path / "journal-0.jsonl").stat().st_size
    sync_offset = {"offset": size, "store": str(Path("trackio-store").resolve())}
    (run.path / "delivered").mkdir()
    (run.path / "delivered/trackio-0.json").write_text(json.dumps(sync_offset))
    run_sync("trackio", TRACKIO_SERVER_URL=f"{service.url}?write_token=t" if remote else None)
    assert service.bodies == []
    assert list(Path().rglob("*.db")) == []


def test_trackio_gets_no_row_twice():
    store(loss=[3, 2, 1])
    run_sync("trackio")
    run_sync("trackio", "--again")
    assert readback.trackio(".")["loss"] == POINTS["loss"]
    (path,) = Path("trackio-store").glob("*.db")
    assert sqlite3.connect(path).execute("select count(*) from configs").fetchone() == (1,)


def list_runs_with_events():
    return [run.name for run in find_runs() if (run.path / "tensorboard").exists()]


def test_a_folder_sends_all_its_runs_and_no_path_only_the_latest(cli):
    for name in "abc":
        store(f"sweep/{name}", loss=[1])
    cli("sync", "--report-to", "tensorboard")
    assert list_runs_with_events() == ["c"]
    cli("sync", "sweep", "--report-to", "tensorboard")
    assert list_runs_with_events() == ["a", "b", "c"]


def test_the_total_does_not_count_a_run_that_failed_to_send(capsys):
    for name in "abc":
        store(f"sweep/{name}", loss=[1])
    (next(Path("sweep/b/runs").iterdir()) / "tensorboard").touch()  # It cannot become a folder.
    assert main(["sync", "sweep", "--report-to", "tensorboard"]) == 1
    assert "2 of 3 runs" in capsys.readouterr().out


def test_several_runs_are_not_merged_under_one_id(monkeypatch):
    for name in "ab":
        store(f"sweep/{name}", loss=[1])
    monkeypatch.setenv("WANDB_RUN_ID", "one")
    assert main(["sync", "sweep", "--report-to", "wandb"]) == 2
    assert readback.wandb(".") == {}
