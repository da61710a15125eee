import csv
import io
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mlx_report import Reporter
from mlx_report.cli import main
from mlx_report.utils.curves import Curve, downsample
from tests.support.processes import environment, python, script
from tests.support.runs import store

HOSTILE = "[red]x[/] :cat: \x1b[2J"


@pytest.fixture
def sweep():
    same = {"model": "m", "data": "d", "seed": 0}
    return [
        store("sweep/a", config=same | {"lr": 1}, train_loss=[3, 2], val_loss=[3, 2.5]),
        store("sweep/b", config=same | {"lr": 2}, train_loss=[3, 1], val_loss=[1.5, 2]),
        store("sweep/c", "diverged", config=same | {"lr": 9}, train_loss=[3, math.nan]),
    ]


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_runs_sorts_and_filters(sweep, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")

    def names(*flags):
        return "".join(run["name"] for run in strict(cli("runs", "--json", *flags)))

    assert (names(), names("--sort", "best"), names("--sort", "best", "--reverse")) == (
        "abc",
        "bac",
        "abc",
    )
    assert (names("--status", "diverged"), names("--name", "[ab]")) == ("c", "ab")
    name, status, _, *figures, _ = cli("runs").splitlines()[3].split()
    assert (name, status, figures[:4]) == ("c", "diverged", ["20", "-", "-", "-"])


def test_show_takes_the_newest_run(sweep, cli):
    shown = strict(cli("show", "sweep", "--json"))
    assert (shown["status"], shown["best"], shown["train_loss"]) == ("diverged", None, "NaN")
    assert [(finding["kind"], finding["step"]) for finding in shown["findings"]] == [
        ("divergence", 20)
    ]
    assert strict(cli("show", "sweep/b", "--json"))["best"] == {
        "step": 10,
        "val_loss": 1.5,
        "path": None,
        "key": "val_loss",
        "value": 1.5,
    }
    text = cli("show", "sweep/b")
    assert "·· train_loss  xx val_loss" in text
    assert "validation loss 1.5 at step 10" in text
    assert "train_loss" not in cli("show", "sweep/b", "--metric", "val_loss")


def test_compare_ranks_and_shows_only_what_differs(sweep, cli):
    result = strict(cli("compare", "sweep", "sweep/a", "--json"))
    assert (result["winner"]["name"], result["differences"], result["warnings"]) == (
        "b",
        {"lr": [2, 1, 9]},
        [],
    )
    assert "Winner: b, validation loss 1.5 at step 10" in cli("compare", "sweep")


@pytest.mark.parametrize(
    ("other", "warning"),
    [
        ({"config": {"data": "e"}}, "different validation data"),
        ({"config": {"model": "n", "mask_prompt": True}}, "models and prompt masking"),
        ({"samples": {0: {"on_battery": 1}}}, "b on battery"),
    ],
)
def test_compare_warns_of_what_is_not_comparable(other, warning, cli):
    config = {"data": "d", "model": "m", "mask_prompt": False}
    store("a", config=config, val_loss=[1], samples={0: {"on_battery": 0}})
    store("b", val_loss=[2], **other)
    assert warning in " ".join(cli("compare").split())


@pytest.mark.parametrize("values", [[], [1], [1, 1], [math.nan], [1e308, -1e308], [1e-300, 2e-300]])
def test_odd_curves_can_be_shown(values, cli):
    store(train_loss=values * 5, val_loss=values, tokens_per_second=values * 5)
    for command in ("show", "compare", "runs", "watch"):
        assert "finished" in cli(command)


def test_names_stay_text_in_the_terminal(cli):
    for value in (1, 2):
        with Reporter(name=HOSTILE, config={HOSTILE: HOSTILE * value}) as reporter:
            reporter.log({HOSTILE: 1, "val_loss": value}, 1)
    for command in (["runs"], ["show", "--metric", HOSTILE], ["compare"], ["watch"]):
        output = cli(*command)
        assert "[red]x[/] :cat: \\x1b[2J" in output
        assert "\x1b" not in output


def test_export_is_exact_and_safe_in_a_spreadsheet(cli):
    with Reporter() as reporter:
        reporter.log({"a": 0.1 + 0.2, "=cmd": -1, "step": 2**62 + 1}, 5)
        reporter.log({"a": math.nan, "text": '=1+1,"x"\n'}, 2)
    assert list(csv.reader(io.StringIO(cli("export", "--format", "csv")))) == [
        ["step", "a", "'=cmd", "step_", "text"],
        ["2", "NaN", "", "", '\'=1+1,"x"\n'],
        ["5", "0.30000000000000004", "-1", str(2**62 + 1), ""],
    ]
    cli("export", "-o", "rows.jsonl")
    assert [*map(strict, Path("rows.jsonl").read_text().splitlines())] == [
        {"step": 2, "a": "NaN", "text": '=1+1,"x"\n'},
        {"step": 5, "a": 0.1 + 0.2, "=cmd": -1, "step_": 2**62 + 1},
    ]
    assert cli("export", "--system").startswith("seconds,system/")


@pytest.mark.parametrize("command", ["runs", "show", "compare", "watch", "html", "export"])
@pytest.mark.parametrize(("path", "cause"), [("nowhere", "does not exist"), (".", "no runs in")])
def test_a_missing_path_or_an_empty_folder_is_one_line(command, path, cause, capsys):
    assert main([command, path]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err


def start(*words, **pipes):
    command = [sys.executable, "-m", "mlx_report", *words]
    return subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True, **pipes)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["export", "show", "runs"])
def test_a_closed_pipe_gives_no_traceback(command):
    store(train_loss=range(20_000))
    with start(command, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == ""


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [("pass", "finished"), ("os.abort()", "crashed")])
def test_watch_follows_a_run_to_its_end(ending, status):
    code = f"""
        import os, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        from mlx_report import Reporter
        reporter = Reporter()
        for step in (1, 2):
            reporter.log({{"loss": step}}, step)
            input("\\n")
        {ending}
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, script(code)], env=environment(), **pipes) as writer:
        writer.stdout.readline()
        with start("watch", "--interval", "0.05") as watcher:
            for step in (1, 2):
                assert watcher.stdout.readline() == f"[{step}] loss: {step}\n"
                writer.stdin.write(b"\n")
            assert status in watcher.stdout.read()


def test_stored_runs_open_without_mlx(sweep):
    python("""
        sys.modules.update(mlx=None, mlx_lm=None, wandb=None, swanlab=None)
        from mlx_report.cli import main
        for command in "runs,show,compare,html,export,sync --report-to tensorboard".split(","):
            assert main(command.split()) == 0
    """)


def test_thinning_keeps_spikes_gaps_and_ends():
    values = np.random.default_rng(0).random(100_003)
    values[[123, 50_000, 77_777]] = 9, np.nan, -9
    thinned = downsample(Curve(np.arange(len(values)), values, values), 300)
    assert len(thinned.steps) <= 300
    assert {0, 123, 50_000, 77_777, 100_002} <= set(thinned.steps.tolist())


@pytest.mark.parametrize(("key", "is_a_loss"), [("val_loss", True), ("reward", False)])
def test_only_a_run_without_any_loss_is_said_to_lack_one(cli, key, is_a_loss):
    store(**{key: {0: 3}})
    assert ("no metric is named like" not in cli("show")) == is_a_loss
