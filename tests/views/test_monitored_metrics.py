"""`show`, `compare`, `runs` and `html` on runs with custom metric names."""

import json
import math
from pathlib import Path

import pytest

from mlx_report import Reporter, Run
from mlx_report.cli import main
from tests.support.runs import store


@pytest.fixture
def classifiers():
    store("a", loss=[2, 1], test_acc=[0.7, 0.6], sharpness=[3, 1])
    store("b", loss=[2, 1.5], test_acc=[0.5, 0.9], sharpness=[5, 2])


def run_json(cli, *arguments):
    return json.loads(cli(*arguments, "--json"))


def test_standard_metric_ranks_runs_that_monitored_none(classifiers, cli):
    best = run_json(cli, "compare")["winner"]["best"]
    assert best == {"key": "test_acc", "value": 0.9, "step": 20, "val_loss": None, "path": None}
    assert "Winner: b, test_acc 0.9 at step 20" in cli("compare", "--metric", "test_acc")
    assert "best test_acc" in cli("runs")


@pytest.mark.parametrize(("mode", "winner", "value"), [("max", "b", 5), ("min", "a", 1)])
def test_monitor_and_mode_rank_by_any_key(mode, winner, value, classifiers, cli):
    flags = ["--monitor", "sharpness", "--mode", mode]
    assert run_json(cli, "compare", *flags)["winner"]["name"] == winner
    assert run_json(cli, "show", winner, *flags)["best"]["value"] == value
    cli("html", *flags)
    assert f">{winner}, sharpness {value} at step" in Path("report.html").read_text()


def test_runs_command_sorts_by_any_key(classifiers, cli):
    def sorted_names(*flags):
        return [run["name"] for run in run_json(cli, "runs", "--sort", *flags)]

    assert sorted_names("test_acc") == sorted_names("best") == ["b", "a"]
    assert sorted_names("sharpness", "--mode", "max") == ["b", "a"]
    assert sorted_names("sharpness", "--mode", "min") == ["a", "b"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("compare --monitor sharpness", "Pass --mode min or --mode max"),
        ("runs --sort sharpness", "Pass --mode min or --mode max"),
        ("show --monitor tset_acc", "choose from loss, test_acc"),
    ],
)
def test_unknown_metric_or_direction_is_a_usage_error(arguments, cause, classifiers, capsys):
    assert main(arguments.split()) == 2
    assert cause in capsys.readouterr().err


def test_following_the_advice_for_an_unknown_direction_gives_a_winner(cli):
    store("a", **{"val/score": [1, 2]})
    assert "give --monitor val/score --mode min or max" in cli("compare")
    assert "val/score 2 at step 20" in cli("compare", "--monitor", "val/score", "--mode", "max")


def test_last_and_best_values_of_other_metrics_are_shown(classifiers, cli):
    expected = {"last": 0.6, "last_step": 20, "mode": "max", "best": 0.7, "best_step": 10}
    assert run_json(cli, "show", "a")["metrics"]["test_acc"] == expected
    rows = [line.split() for line in cli("show", "a").splitlines()]
    assert ["test_acc", "0.6", "0.7", "10"] in rows
    assert ["sharpness", "1", "-", "-"] in rows
    assert "0.6 (0.7)" in cli("compare", "--monitor", "loss")
    cli("html")
    assert "0.6 (0.7)" in Path("report.html").read_text()


def test_findings_recognize_other_names_for_the_losses(cli):
    store(**{"train/loss": [2, math.nan], "eval/loss": [1.5, 2]})
    report = run_json(cli, "show")
    assert [finding["kind"] for finding in report["findings"]] == ["divergence"]
    assert (report["train_loss"], report["best"]["val_loss"]) == ("NaN", 1.5)


def test_runs_that_monitored_different_metrics_are_ranked_by_one(cli):
    store("a", val_loss=[2], val_acc=[0.1])
    store("b", val_loss=[1])
    store("c", val_acc=[0.5])
    result = run_json(cli, "compare")
    assert [run["best"]["value"] for run in result["runs"][:2]] == [1, 2]
    assert [run["best"] for run in result["runs"][2:]] == [None]
    assert "monitored val_acc" in result["warnings"][0]
    assert "val_acc 0.5" in cli("runs")


def test_single_test_result_is_not_a_best_value_but_ranks_runs(cli):
    assert store("a", test_acc=[0.1]).best is None
    store("b", test_acc=[0.2])
    assert run_json(cli, "compare")["winner"]["name"] == "b"


def test_summary_stored_by_version_0_1_does_not_hide_custom_metric_names():
    journal = store(loss=[2, 1], val_acc=[0.5, 0.25]).path / "journal-0.jsonl"
    *lines, end = journal.read_text().splitlines()
    end = json.dumps(json.loads(end) | {"summary": {"step": 20, "seconds": 1.0}})
    journal.write_text("\n".join([*lines, end]))
    run = Run(journal.parent)
    assert (run.best.key, run.best.value, run.summary.train_loss) == ("val_acc", 0.5, 1)


@pytest.mark.parametrize("flags", [[], ["--monitor", "val_loss"]])
def test_validation_loss_is_one_metric_under_any_spelling(flags, cli):
    store("a", **{"eval/loss": [2]})
    store("b", val_loss=[3])
    with Reporter(log_dir="c", monitor="val_acc") as reporter:
        reporter.log({"val_loss": 1, "val_acc": 1})
    assert [run["best"]["value"] for run in run_json(cli, "compare", *flags)["runs"]] == [1, 2, 3]


def test_mode_without_monitor_applies_to_the_charted_metric(classifiers, cli):
    assert "Winner: a, sharpness 1" in cli("compare", "--metric", "sharpness", "--mode", "min")
