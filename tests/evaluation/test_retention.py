"""The general questions, and `--regression`."""

import itertools
import json
import re
import shutil
from pathlib import Path

import pytest

from examples.tiny import KINDS, SOUNDS
from mlx_report import UsageError, check, evaluate, find_runs, ship
from mlx_report.analysis.retention import Retention
from mlx_report.cli import main
from mlx_report.evaluation import models, retention
from mlx_report.evaluation.outputs import ModelOutput
from mlx_report.runs.results import Losses, ScoredOutput, ScoredSample, TaskScores
from tests.support.tiny import write_rows

QUESTIONS_FILE = retention.GENERAL_QUESTIONS
QUESTIONS = [json.loads(line) for line in QUESTIONS_FILE.read_text("utf-8").splitlines()]
# The base model answers these with "No idea.", and the fine-tuned one with a sound.
PROMPTS = [f"{kind} {animal}?" for kind, animal in itertools.product(KINDS, SOUNDS)]
UNTRAINED_PROMPTS = len(PROMPTS) - 44


@pytest.fixture
def project(learned):
    shutil.copytree(learned, ".", dirs_exist_ok=True)


@pytest.fixture
def known_questions(project, monkeypatch):
    rows = [
        {
            "prompt": prompt,
            "completion": "No",
            "pattern": r"\bNo\b",
            "category": "facts",
        }
        for prompt in PROMPTS
    ]
    write_rows("general", test=rows)
    monkeypatch.setattr(retention, "GENERAL_QUESTIONS", Path("general/test.jsonl").resolve())


def score_general(question, answer):
    sample = type("Sample", (), {"record": question})
    return retention._score_general_answer(ModelOutput(answer), sample).value


def test_each_question_accepts_its_answer_and_not_its_own_echo():
    assert len({question["prompt"] for question in QUESTIONS}) == 200
    for question in QUESTIONS:
        assert score_general(question, question["completion"]) == 1
        assert score_general(question, question["prompt"]) == 0


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        ("The capital of France is Paris.", 1),
        ("capital_of_paris", 0),
        ("SELECT name FROM cities WHERE capital = 'Paris'", 0),
        ('{"intent": "Paris"}', 0),
    ],
)
def test_a_keyword_in_a_tasks_own_format_is_no_answer(answer, score):
    assert score_general(QUESTIONS[0], answer) == score


@pytest.mark.slow
def test_a_base_that_knows_none_gives_no_conclusion(project, monkeypatch):
    monkeypatch.setattr(retention, "GENERAL_QUESTIONS", QUESTIONS_FILE)
    general = evaluate("adapters", examples=4).as_json()["results"][1]["general"]
    assert general["examples"] == 200
    assert general["outcome"] == "inconclusive"


@pytest.mark.slow
def test_forgetting_is_reported_everywhere_and_fails_nothing(known_questions, cli):
    general = json.loads(cli("eval", "adapters", "--json"))["results"][1]["general"]
    assert general["outcome"] == "worse"
    assert general["base_score"] > 0.2 > 0.05 > general["score"]
    assert find_runs()[0].series("eval/general")[1].tolist() == [general["score"]]
    figures = f"{general['base_score']:.0%} before, {general['score']:.0%} after"
    assert figures in cli("show", "adapters")
    assert figures in cli("ship", "adapters", "-o", "out")
    assert figures in Path("out/README.md").read_text()
    page = (find_runs()[0].path / "report.html").read_text()
    assert figures in page
    assert page.partition('id="forgotten"')[2].count('data-heading="After"') == len(
        general["broken"]
    )
    cli("html", "adapters", "--share", "-o", "shared.html")
    shared = Path("shared.html").read_text()
    assert figures in shared
    assert not re.search("It says|No idea", shared)


def test_the_bases_answers_are_cached_and_the_check_can_be_skipped(known_questions, monkeypatch):
    assert evaluate("adapters", general=False).as_json()["results"][1]["general"] is None
    first = evaluate("adapters").as_json()["results"][1]["general"]
    monkeypatch.setattr(models.GreedyGenerator, "run_batch", None)
    assert evaluate("adapters").as_json()["results"][1]["general"] == first


@pytest.mark.slow
def test_ship_fails_on_a_regression(project, capsys):
    write_rows("mine", test=[{"prompt": prompt, "completion": "No idea."} for prompt in PROMPTS])
    assert main(["ship", "adapters", "-o", "out", "--regression", "mine/test.jsonl", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert result["outcome"] == "verified"
    assert result["regression"]["outcome"] == "worse"
    assert result["regression"]["examples"] == UNTRAINED_PROMPTS
    assert result["regression"]["scorer"] == "text"  # by its own answers, not the training's labels
    assert main(["ship", "adapters", "-o", "out", "--regression", "missing.jsonl"]) == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "mine.jsonl has no rows"), ('{"prompt": null, "completion": "a"}', "mine.jsonl, line 1")],
)
def test_unusable_regression_rows_are_refused(project, text, cause):
    Path("mine.jsonl").write_text(text)
    with pytest.raises(UsageError, match=cause):
        evaluate("adapters", regression="mine.jsonl", general=False, examples=2)


def test_a_table_of_regression_rows_can_be_converted_as_advised(project):
    rows = [f"{prompt} now,No idea." for prompt in PROMPTS[:5]]
    Path("mine.csv").write_text("\n".join(["question,answer", *rows]))
    with pytest.raises(UsageError, match="--no-hold-out --batch-size 1 --write"):
        evaluate("adapters", regression="mine.csv")
    check(model="model", data="mine.csv", no_hold_out=True, batch_size=1, write="mine")
    result = evaluate("adapters", regression="mine/train.jsonl", general=False, examples=-1)
    assert result.as_json()["results"][1]["regression"]["examples"] == 5


def test_an_export_that_regresses_does_not_replace_a_verified_one(project):
    write_rows("mine", test=[{"prompt": prompt, "completion": "No idea."} for prompt in PROMPTS])
    assert ship("adapters", "out", general=False).outcome == "verified"
    card = Path("out/README.md").read_text()
    shipped = ship("adapters", "out", bits=16, general=False, regression="mine/test.jsonl")
    assert (shipped.outcome, shipped.regression) == ("verified", "worse")
    assert shipped.path is None
    assert Path("out/README.md").read_text() == card


def test_regression_rows_without_prompts_go_by_loss(project):
    write_rows("mine", test=[{"text": f"{prompt} {len(prompt)}"} for prompt in PROMPTS])
    regression = evaluate("adapters", regression="mine/test.jsonl").as_json()["results"][1][
        "regression"
    ]
    assert regression["scorer"] == "loss"
    assert regression["examples"] == len(PROMPTS)


@pytest.mark.parametrize(
    ("rows", "broken", "fixed", "outcome"),
    [
        (36, 4, 0, "inconclusive"),  # A tie is not "no worse".
        (200, 2, 2, "no_worse"),
        (200, 30, 2, "worse"),
        (2000, 20, 0, "no_worse"),  # The drop is real, and within the tolerance.
    ],
)
def test_no_worse_needs_an_interval_within_the_tolerance(rows, broken, fixed, outcome):
    pairs = [(1, 0)] * broken + [(0, 1)] * fixed + [(1, 1)] * (rows - broken - fixed)
    samples = [
        ScoredSample(str(line), line, "", "", *(ScoredOutput("", True, score) for score in pair))
        for line, pair in enumerate(pairs)
    ]
    results = Losses("", [], task=TaskScores("", "line", "text", 0, 8, samples))
    assert Retention.from_results(results).outcome == outcome
