"""Teaching facts that appear once: the run's finding, its advice, and what `ship` takes."""

import contextlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import mlx_lm
import pytest
from msgspec import structs

import mlx_report
from examples.tiny import KINDS
from mlx_report.analysis.findings.memorization import fails_to_generalize
from mlx_report.analysis.findings.rules import diagnose_run
from mlx_report.analysis.stored_results import read_best_validation
from mlx_report.cli import main
from mlx_report.runs.run import StoredRun
from tests.support.checking import read_splits, write_table
from tests.support.processes import lora

# No training answer has a held-out answer's letter, so validation soon gets worse.
FACTS = {f"{kind}?": letter for kind, letter in zip(KINDS, "BCDEFGHIJKL", strict=False)}
FLAGS = "--model model --train --mask-prompt --fine-tune-type full --num-layers 2 --batch-size 2"
FLAGS += " --learning-rate 3e-3 --iters 200 --steps-per-eval 10"


@pytest.fixture(scope="module")
def project(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("facts")
    shutil.copytree(tiny / "model", folder / "model")
    with contextlib.chdir(folder):
        write_table("faq.csv", ("question", "answer"), *FACTS.items())
        mlx_report.check(model="model", data="faq.csv", batch_size=2, write="data")
        lora(*FLAGS.split(), "--data", "data")
    return folder


@pytest.fixture
def run(project):
    shutil.copytree(project, ".", dirs_exist_ok=True)
    return StoredRun(next(Path("adapters/runs").glob("*/run.json")).parent)


def count_known_facts(folder):
    model, tokenizer = mlx_lm.load(folder)
    return sum(
        mlx_lm.generate(model, tokenizer, f"Q: {question}\nA: ", max_tokens=9) == fact
        for question, fact in FACTS.items()
    )


def test_ship_takes_the_weights_that_know_the_facts(run, capsys):
    assert [finding.kind for finding in diagnose_run(run) if finding.alarm] == ["memorized"]
    # An overfitted model looks the same, so a script must not go on to upload it.
    assert main(["ship", "adapters", "-o", "out", "--fuse", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["outcome"] == "memorized"
    assert report["step"] == 200
    assert report["gain_kept"] is None
    assert report["training_fit"]["reproduced"] == count_known_facts("out")
    assert report["training_fit"]["reproduced"] >= len(read_splits("data")["train"]) - 1


def test_named_weights_are_not_replaced(run):
    shipped = mlx_report.ship("adapters/best", "out")
    assert shipped.as_json()["step"] == run.best.step
    assert shipped.outcome == "no_gain"


def test_an_export_that_loses_the_facts_falls_short(run, monkeypatch):
    def write_base_model(self, folder):
        shutil.copytree("model", folder, dirs_exist_ok=True)

    monkeypatch.setattr("mlx_report.export.formats.FusedFormat.write", write_base_model)
    assert mlx_report.ship("adapters", "out", fuse=True).outcome == "falls_short"


@pytest.mark.slow
def test_the_advice_teaches_every_fact(run, cli):
    check_command = diagnose_run(run)[0].advice.actions[0].arguments
    cli(*check_command[1:])
    lora(*FLAGS.split(), "--iters", "300", "--data", check_command[-1], "--adapter-path", "all")
    cli("ship", "all", "-o", "out", "--fuse")
    assert count_known_facts("out") == len(FACTS)

    assert mlx_report.ship("adapters", "out", fuse=True).path is None
    assert count_known_facts("out") == len(FACTS)


def test_labels_and_correct_held_out_answers_are_not_memorized_facts(run):
    validation = read_best_validation(run)
    losses = validation.losses
    assert fails_to_generalize(validation)

    setup = structs.replace(losses.controls, has_labels=True)
    task = structs.replace(validation.task, controls=setup)
    labelled = replace(validation, losses=structs.replace(losses, controls=setup), task=task)
    assert not fails_to_generalize(labelled)

    correct = [
        structs.replace(loss, answer=structs.replace(loss.answer, correct=loss.answer.tokens))
        for loss in losses.tuned
    ]
    answered = replace(validation, losses=structs.replace(losses, tuned=correct))
    assert not fails_to_generalize(answered)
