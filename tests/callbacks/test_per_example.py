"""`PerExample`: a verdict and a tested winner for any loop."""

import csv
import io
import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pandas as pd
import pytest
import torch

from mlx_report import EarlyStopping, PerExample, Protector, Reporter, Run, StopTraining, find_runs
from tests.support import readback


def random_scores(share, seed=0, count=200):
    """Return `count` booleans, of which about `share` are True."""
    return np.random.default_rng(seed).random(count) < share


def log_run(name, reports, key="val_acc", **options):
    with Reporter(name=name, **options) as reporter:
        for step, values in enumerate(reports):
            reporter.log({key: PerExample(values)}, step)
    return Run(reporter.path)


@pytest.mark.parametrize(
    "convert",
    [
        mx.array,
        torch.tensor,
        list,
        lambda values: mx.array(values, mx.bfloat16)[:, None],
        lambda values: [mx.array(values[:3]), mx.array(values[3:])],
        lambda values: {f"row {index}": mx.array(value) for index, value in enumerate(values)},
    ],
)
def test_trackers_get_the_weighted_mean(convert):
    with Reporter("tensorboard") as reporter:
        reporter.log({"val": {"acc": PerExample(convert([1, 0, 1, 1]), convert([1, 4, 1, 2]))}}, 3)
    assert readback.tensorboard(".") == readback.single_precision(
        readback.journal(Run(reporter.path))
    )
    assert Run(reporter.path).table() == [{"step": 3, "val/acc": 0.5}]


@pytest.mark.parametrize(
    "arguments",
    [
        ([[1, 2], [3, 4]],),
        (["a"],),
        ([1, 2], [1]),
        ([1], [-1]),
        ({1: 1, "1": 0},),
        ({"a": 1}, {"b": 1}),
    ],
)
def test_input_that_is_not_one_number_per_example_is_refused(arguments):
    with pytest.raises((TypeError, ValueError)):
        PerExample(*arguments)


@pytest.mark.parametrize(("share", "outcome"), [(0.8, "improved"), (0.5, "tie"), (0.2, "worse")])
def test_the_verdict_is_against_the_first_report(share, outcome, cli):
    reports = [random_scores(0.5), random_scores(share, 1), random_scores(share, 2)]
    verdict = log_run("a", reports).verdict
    assert verdict.outcome == outcome
    assert verdict.picked_from == 2
    assert verdict.base.value == reports[0].mean()
    assert verdict.base.tuned == max(map(np.mean, reports[1:]))
    assert json.loads(cli("show", "--json"))["verdict"]["outcome"] == outcome
    assert "First validation" in cli("show")
    assert cli("html", "--share")


@pytest.mark.parametrize("key", ["val_acc", "val_error"])
@pytest.mark.parametrize("convert", [list, mx.array, lambda labels: [f"class {n}" for n in labels]])
def test_targets_add_the_majority_class_as_a_baseline(key, convert, cli):
    labels = np.random.default_rng(0).choice(3, 300, p=[0.7, 0.2, 0.1]).tolist()
    guesses = np.random.default_rng(1).integers(0, 3, 300)
    verdicts = {}
    for name, predictions in {"constant": np.zeros(300), "learned": np.array(labels)}.items():
        with Reporter(log_dir=name) as reporter:
            for step, is_right in enumerate([guesses == labels, predictions == labels]):
                values = is_right if key == "val_acc" else ~is_right
                reporter.log({key: PerExample(values, targets=convert(labels))}, step)
        verdicts[name] = json.loads(cli("show", name, "--json"))["verdict"]
    share = labels.count(0) / 300
    majority = verdicts["constant"]["controls"][1]
    assert majority["value"] == pytest.approx(share if key == "val_acc" else 1 - share)
    assert verdicts["constant"]["outcome"] == "tie"
    assert verdicts["constant"]["conclusion"] == "format_only"
    assert verdicts["learned"]["outcome"] == "better"
    assert verdicts["learned"]["conclusion"] == "better"
    stored = b"".join(file.read_bytes() for file in Path().glob("*/runs/*/scores/*"))
    assert b"majority" in stored
    assert b"class" not in stored


@pytest.mark.parametrize(("values", "targets"), [([1, 0], [1]), ([0.5, 1], [1, 2]), ([1], [{}])])
def test_targets_that_do_not_fit_the_values_are_refused(values, targets):
    with pytest.raises((TypeError, ValueError)):
        PerExample(values, targets=targets)


def test_the_best_of_many_random_reports_is_not_an_improvement():
    runs = [
        log_run(str(n), [random_scores(0.5, 50 * n + index) for index in range(30)])
        for n in range(20)
    ]
    assert sum(run.verdict.outcome == "improved" for run in runs) <= 1


def test_there_is_no_verdict_without_two_scores_of_the_same_examples():
    assert log_run("once", [random_scores(0.5)]).verdict is None
    assert log_run("longer", [random_scores(0.1), random_scores(0.9, count=201)]).verdict is None
    assert log_run("batches", [random_scores(0.1), random_scores(0.9)], "train_acc").verdict is None
    assert log_run("non-finite", [random_scores(0.1), [np.nan] * 200]).verdict is None


@pytest.mark.parametrize("key", ["val_loss", "val_error"])
def test_compare_tests_the_leader_on_the_ids_that_runs_share(key, cli):
    losses = np.random.default_rng(0).random(100)
    log_run("a", [dict(enumerate(losses + 1)), dict(enumerate(losses))], key)
    log_run(
        "b",
        [dict(enumerate(losses + 1)), dict(enumerate(losses[:80] + 0.1 * random_scores(0.5)[:80]))],
        key,
    )
    comparison = json.loads(cli("compare", "--json"))
    assert comparison["outcome"] == "win"
    assert comparison["examples"] == 80
    assert comparison["winner"]["name"] == "a"


def test_arrays_of_other_data_do_not_compare(cli):
    for name, share in {"easy": 0.9, "hard": 0.5}.items():
        log_run(name, [random_scores(0.1), random_scores(share)], config={"data": name})
    assert json.loads(cli("compare", "--json"))["outcome"] == "not_comparable"


def test_a_guard_gets_the_mean_from_a_callbacks_dict():
    with Reporter() as reporter:
        guard = EarlyStopping(1, wrapped_callback=reporter)
        with pytest.raises(StopTraining):
            for step, share in enumerate([0.3, 0.9, 0.5]):
                guard.on_val_loss_report(
                    {"iteration": step, "val_acc": PerExample(random_scores(share))}
                )
    assert Run(reporter.path).verdict.step == 1
    assert Run(reporter.path).verdict.outcome == "improved"


def test_a_resume_rolls_back_the_examples_after_its_checkpoint():
    def train(shares, *, dies):
        mx.random.seed(0)
        reporter = Reporter()
        with Protector(
            nn.Linear(1, 1), optim.SGD(1), reporter, resume=True, save_every=2
        ) as protector:
            for step in protector.steps(4):
                if step in shares:
                    reporter.log({"val_acc": PerExample(random_scores(shares[step]))}, step)
                if dies and step == 3:
                    raise MemoryError

    with pytest.raises(MemoryError):
        train({1: 0.3, 3: 1.0}, dies=True)
    train({4: 0.7}, dies=False)
    (run,) = find_runs()
    assert run.verdict.step == 4
    assert run.verdict.base.tuned == random_scores(0.7).mean()


def test_a_sweep_converts_to_a_data_frame_and_to_csv(cli):
    for rate, share in {0.1: 0.9, 0.2: 0.5}.items():
        log_run(
            "a",
            [random_scores(0.5), random_scores(share)],
            config={"optim": {"rate": rate}, "best": "=mine"},
        )
    frame = pd.DataFrame(find_runs().table())
    assert frame[["optim.rate", "best", "best_", "verdict"]].values.tolist() == [
        [0.1, random_scores(0.9).mean(), "=mine", "improved"],
        [0.2, random_scores(0.5).mean(), "=mine", "tie"],
    ]
    rows = list(csv.DictReader(io.StringIO(cli("export", "--runs"))))
    assert [(float(row["last/val_acc"]), row["best_"]) for row in rows] == [
        (best, "'=mine") for best in frame["best"]
    ]
