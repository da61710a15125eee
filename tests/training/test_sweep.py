"""`sweep`, `--stop-at` and `--rank`."""

import json
import shutil
import signal
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from mlx_report import UsageError, compare, find_runs, sweep
from mlx_report.analysis.findings.comparison import compare_runs
from mlx_report.training.sweep import runner
from mlx_report.training.sweep.plan import make_plan, plan_rounds
from mlx_report.training.sweep.runner import SETTINGS_FILE, write_settings
from mlx_report.views.sweep import format_plan
from tests.support.processes import Job, after_step, lora, stock_lora, wait_for
from tests.support.readback import wandb_records
from tests.support.tiny import same_weights


@pytest.fixture
def settings(tiny):
    return {
        "model": tiny / "model",
        "data": tiny / "data",
        "num_layers": 1,
        "adapter_path": "sweep",
    }


@pytest.fixture
def flags(tiny):
    return ["--model", tiny / "model", "--data", tiny / "data", "--num-layers", 1, "--iters", 40]


@pytest.mark.parametrize("count", [2, 3, 5, 9, 30, 100])
def test_rounds_begin_with_all_trials_and_end_with_one(count):
    rounds = plan_rounds(count)
    assert rounds[0].trials == count
    assert rounds[0].share >= Fraction(1, 8)
    assert rounds[-1] == (1, 1)


def test_with_no_list_five_learning_rates_take_two_fifths_of_a_grid(settings):
    plan = make_plan(settings)
    assert plan.grid == {"learning_rate": [1e-5, 3e-5, 1e-4, 3e-4, 1e-3]}
    assert plan.share_of_grid == Fraction(2, 5)
    assert max(make_plan(settings | {"fine_tune_type": "full"}).grid["learning_rate"]) == 1e-4


def test_the_plan_counts_whole_steps(settings):
    plan = make_plan(settings | {"iters": 2})
    assert plan.rounds == [(5, Fraction(1, 2)), (1, 1)]
    assert plan.share_of_grid == Fraction(6, 10)


@pytest.mark.parametrize(("batches", "warns"), [(6, True), (7, False), (-1, False)])
def test_the_plan_warns_of_too_few_validation_batches(settings, batches, warns):
    lines = format_plan(make_plan(settings | {"val_batches": batches}))
    assert ("--val-batches" in lines[-1]) == warns


def test_a_range_or_an_array_is_a_list(settings):
    plan = make_plan(settings | {"rank": range(2, 4), "learning_rate": np.array([1e-4, 1e-3])})
    assert plan.grid == {"rank": [2, 3], "learning_rate": [1e-4, 1e-3]}


def test_a_misspelled_setting_in_the_yaml_file_is_shown(settings, caplog):
    Path("typo.yaml").write_text("mask_promt: true")
    make_plan(settings | {"config": "typo.yaml"})
    assert "mask_promt" in caplog.text


def test_a_schedule_gets_each_rate_and_no_trial_stops_in_its_warm_up(settings):
    schedule = {"name": "cosine_decay", "arguments": [1e-5, 1000, 1e-7], "warmup": 200}
    plan = make_plan(settings | {"lr_schedule": schedule})
    assert plan.trials[-1].config.lr_schedule["arguments"] == [1e-3, 1000, 1e-7]
    assert plan.trials[0].get_stop_step(plan.rounds[0].share) == 300


@pytest.mark.parametrize(
    "change",
    [
        {"iters": [10, 20]},
        {"iters": 0},
        {"val_batches": 0},
        {"rank": []},
        {"rank": ["x", 2]},
        {"resume": True},
        {"scorer": "lable"},
        {"monitor": "val_los"},
    ],
)
def test_what_cannot_be_ranked_is_refused_before_training(change, settings):
    with pytest.raises(UsageError):
        sweep(**settings | change)
    assert not Path("sweep").exists()


@pytest.mark.slow
def test_an_interrupted_sweep_ends_with_the_weights_of_plain_mlx_lm(flags, inbox):
    command = ["sweep", *flags, "--learning-rate", "1e-5,1e-4,3e-3", "--rank", 4, "--json"]
    command += ["--adapter-path", "sweep", "--report-to", "wandb", "--notify", inbox.target]
    job = Job("mlx_report.cli", command)
    wait_for(lambda: list(Path("sweep").glob("*=0.0001/runs/*")))
    job.signal(signal.SIGINT)
    job.wait(130)
    output = Job("mlx_report.cli", command).wait().output
    result = json.loads(output[output.index("{\n") :])

    assert [run["step"] for run in result["runs"]] == [40, 20, 10]
    assert [run["status"] for run in result["runs"]] == ["finished", "stopped", "stopped"]
    assert result["steps_trained"] == 70
    assert len(result["warnings"]) == 1  # The winner is at the edge.
    assert len(inbox.bodies) == 1
    assert {record.run_group for record in wandb_records("sweep", "run")} == {"sweep"}
    Path("rank.yaml").write_text("lora_parameters: {rank: 4, scale: 20.0, dropout: 0.0}")
    stock_lora(*flags, "--train", "--learning-rate", "3e-3", "-c", "rank.yaml")
    assert same_weights("adapters", "sweep/learning_rate=0.003")
    assert compare("sweep").as_json()["interval"] == result["interval"]

    changed = Job("mlx_report.cli", [*command, "--iters", 80]).wait(2)
    assert "iters" in changed.output


@pytest.mark.slow
def test_a_killed_sweep_stops_its_trial_at_a_checkpoint(flags, settings):
    job = Job("mlx_report.cli", ["sweep", *flags, "--iters", 10**6, "--adapter-path", "sweep"])
    trial = make_plan(settings).trials[0]
    wait_for(lambda: trial.find_run() and trial.find_run().summary.step)
    with pytest.raises(UsageError, match="in use"):
        sweep(**settings, iters=10**6)
    job.signal(signal.SIGKILL)
    wait_for(lambda: trial.find_run().status != "running")
    assert trial.find_run().status == "interrupted"


def launch_trial(plan, index, *flags, **options):
    """Train a trial as a sweep would, but in a process that starts sooner."""
    write_settings(plan)
    lora("--config", plan.trials[index].folder / SETTINGS_FILE, *flags, **options)


def test_a_longer_list_begins_at_a_step_where_the_earlier_trials_were_validated(settings):
    settings |= {"iters": 16, "learning_rate": [1e-5, 1e-4, 1e-3]}
    launch_trial(make_plan(settings), 0, "--stop-at", 4)
    plan = make_plan(settings | {"learning_rate": [1e-5, 1e-4, 1e-3, 3e-3, 1e-2]})
    assert [plan.trials[0].get_stop_step(current.share) for current in plan.rounds] == [4, 8, 16]
    assert plan.rounds[0].trials == 5


def test_trials_of_data_that_has_changed_are_refused(settings):
    shutil.copytree(settings["data"], "data")
    settings |= {"data": "data", "iters": 8}
    launch_trial(make_plan(settings), 0, "--stop-at", 1)
    shutil.copy("data/test.jsonl", "data/valid.jsonl")
    with pytest.raises(UsageError, match="has changed"):
        sweep(**settings)


def test_a_trial_that_cannot_resume_gives_the_cause_and_not_its_old_status(
    settings, monkeypatch, capsys
):
    settings |= {"iters": 8, "learning_rate": [1e-4, 1e-3]}
    plan = make_plan(settings)
    launch_trial(plan, 0, "--stop-at", 4)
    launch_trial(plan, 1, setup=after_step(2, "os.kill(os.getpid(), signal.SIGINT)"), code=130)
    Path("sitecustomize.py").write_text("import os\nos.write(2, b'no model')\nos._exit(2)")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    with pytest.raises(UsageError, match="no model"):
        sweep(**settings)
    assert "learning_rate=0.001: no model" in capsys.readouterr().err


@pytest.mark.slow
def test_a_trial_that_diverges_or_is_killed_ends_only_itself(settings, monkeypatch, capsys):
    Path("fault").mkdir()
    Path("fault/sitecustomize.py").write_text(
        "import os, sys\nsys.modules['torch'] = None\n"
        "if '=0.002/' in ' '.join(sys.orig_argv): os.kill(os.getpid(), 9)"
    )
    monkeypatch.setenv("PYTHONPATH", f"{Path('fault').resolve()}:{Path(__file__).parents[2]}")
    result = sweep(**settings, iters=8, learning_rate=[1e30, 2e-3, 1e-3])
    assert result.winner.config["learning_rate"] == 1e-3
    assert result.winner.status == "finished"
    assert result.winner.verdict is not None
    assert len(result.runs) == 2
    capsys.readouterr()
    result.show()
    assert "learning_rate=0.002" in capsys.readouterr().out


def test_a_stopped_run_is_compared_only_up_to_its_last_step(tiny_args):
    lora(*tiny_args, "--adapter-path", "whole", "--steps-per-eval", 6)
    lora(*tiny_args, "--adapter-path", "paused", "--steps-per-eval", 6, "--stop-at", 5, "--seed", 1)
    whole, paused = find_runs("whole")[0], find_runs("paused")[0]
    assert paused.summary.step == 5
    gap_at_5 = whole.series("val_answer_loss")[1][1] - paused.best.value
    result = compare("whole", "paused").as_json()
    assert result["compared_at_step"] == 5
    assert result["interval"][0] < gap_at_5 < result["interval"][1]
    assert whole.best.value - paused.best.value < result["interval"][0]
    # They differ only in their seed, but a mean of the two would mix steps 5 and 20.
    groups = compare_runs([whole, paused]).ranking.seed_groups
    assert [len(group.runs) for group in groups] == [1, 1]


def test_a_paused_run_that_is_already_better_leads_at_equal_steps(tiny_args):
    lora(*tiny_args, "--adapter-path", "slow", "--learning-rate", "1e-6")
    lora(*tiny_args, "--adapter-path", "paused", "--iters", 200, "--stop-at", 10)
    result = compare("slow", "paused").as_json()
    assert [run["step"] for run in result["runs"]] == [10, 20]
    assert result["outcome"] == "win"
    assert result["compared_at_step"] == 10


def test_a_long_evaluation_is_announced_until_it_ends(monkeypatch):
    process = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    messages = []

    def end_after_three(message):
        messages.append(message)
        if len(messages) == 3:
            process.communicate(b"\n")

    monkeypatch.setattr(runner, "warn", end_after_three)
    monkeypatch.setattr(runner, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr(runner, "_SECONDS_BETWEEN_MESSAGES", 0.01)
    runner._wait_for_exit(process, "evaluating")
    assert (len(messages), process.returncode) == (3, 0)
