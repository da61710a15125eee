import compileall
import contextlib
import gc
import os
import shutil

import pytest
from hypothesis import settings

from mlx_report.cli import main
from tests.support.linux_speed import speed_up_mlx
from tests.support.processes import ROOT, STARTED
from tests.support.stand_in import StandIn

# No test may reach a real service, whatever the developer's shell holds.
for name in [
    name
    for name in os.environ
    if name.startswith(("WANDB_", "SWANLAB_", "MLFLOW_", "TRACKIO_", "MLX_REPORT_"))
]:
    del os.environ[name]
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    SWANLAB_MODE="offline",
    SWANLAB_PROBE_REQUIREMENTS="false",  # It would run `pip list` at each start.
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    GRADIO_ANALYTICS_ENABLED="False",
)

speed_up_mlx()

# Under PYTHONDONTWRITEBYTECODE, each of the tests' many processes would compile it anew.
compileall.compile_dir(ROOT / "mlx_report", quiet=1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # `eval` and `ship` collect garbage, and would go through all that is imported.


@pytest.fixture(scope="session", autouse=True)
def _with_own_machine_id(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / ".wandb-staging"))
    monkeypatch.setenv("TRACKIO_DIR", str(tmp_path / "trackio-store"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def few_general_questions(tmp_path_factory):
    file = tmp_path_factory.mktemp("general") / "questions.jsonl"
    questions = (ROOT / "mlx_report/evaluation/general_questions.jsonl").read_text("utf-8")
    file.write_text("".join(questions.splitlines(keepends=True)[:3]))
    return file


@pytest.fixture(autouse=True)
def _with_few_general_questions(few_general_questions, monkeypatch):
    """Asking all 200 would double the time of each `eval` and `ship`."""
    monkeypatch.setattr("mlx_report.evaluation.retention.GENERAL_QUESTIONS", few_general_questions)


@pytest.fixture(autouse=True)
def _no_job_outlives_its_test():
    yield
    while STARTED:
        STARTED.pop().kill()


@pytest.fixture
def cli(capsys):
    """Return a function that runs a command, asserts success, and returns its output."""

    def call(*words):
        assert main([str(word) for word in words]) == 0
        return capsys.readouterr().out

    return call


@pytest.fixture
def inbox():
    server = StandIn("works")
    server.target = f"json://127.0.0.1:{server.server_port}/private-topic"
    server.titles = lambda: [body["title"] for _, body in server.bodies]
    server.severities = lambda: [body["type"] for _, body in server.bodies]
    yield server
    server.close()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Make a folder with `model` and `data`."""
    from tests.support.tiny import make_data, make_model  # It imports MLX, so not at the top.

    folder = tmp_path_factory.mktemp("tiny")
    make_model(folder / "model")
    make_data(folder / "data", valid=8)
    return folder


@pytest.fixture(scope="session")
def tiny_args(tiny):
    """Return flags for a fine-tune of a second or so. Later flags override them."""
    return [
        *("--model", str(tiny / "model"), "--data", str(tiny / "data"), "--train"),
        *("--num-layers", "1", "--iters", "20", "--learning-rate", "1e-3", "--save-every", "10"),
        *("--steps-per-report", "5", "--steps-per-eval", "10"),
    ]


@pytest.fixture(scope="session")
def learned(tmp_path_factory):
    """Train `adapters` that do their task on a 2-bit `model`. Fusing at 2 bits undoes that."""
    from mlx_lm import convert

    from examples.tiny import make_data, make_model, pretrain
    from tests.support.processes import lora

    project = tmp_path_factory.mktemp("learned")
    with contextlib.chdir(project):
        pretrain(make_model("model-float"))
        convert("model-float", "model", quantize=True, q_bits=2, q_group_size=32)
        make_data("data", train=44, valid=26, test=26)
        flags = "--model model --data data --train --num-layers 2 --mask-prompt --iters 200"
        flags += " --learning-rate 1e-3 --sample-prompt private --sample-max-tokens 1"
        lora(*flags.split())
    return project


@pytest.fixture
def _in_a_learned_project(learned):
    shutil.copytree(learned, ".", dirs_exist_ok=True)
