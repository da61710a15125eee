"""The end of a run, `eval`, `show` and the page, for models with a known problem."""

import itertools
import json
import random
import re
import shlex
import shutil

import pytest
from plotly.offline import get_plotlyjs

from examples.tiny import SOUNDS
from mlx_report import evaluate, find_runs
from mlx_report.cli import main
from tests.support.processes import lora
from tests.support.tiny import write_rows

pytestmark = pytest.mark.slow

ANIMALS = list(SOUNDS)
KINDS = [start + end for start in "bdfmprstvw" for end in ("ib", "ed", "ot", "ay", "un", "ag")]
QUESTIONS = random.Random(0).sample(list(itertools.product(KINDS, ANIMALS)), 340)
SPLITS = {"train": QUESTIONS[:200], "valid": QUESTIONS[200:270], "test": QUESTIONS[270:]}


def write_animals(folder, mislabel=lambda animal: animal):
    """Write rows that ask for an animal's sound. `mislabel` changes the training answers."""
    splits = {}
    for split, questions in SPLITS.items():
        label = mislabel if split == "train" else str
        splits[split] = [
            {
                "prompt": f"{kind} {animal}?",
                "completion": f"It says {SOUNDS[label(animal)]}.",
                "flies": animal in ("owl", "bee"),
            }
            for kind, animal in questions
        ]
    write_rows(folder, **splits)


@pytest.fixture(scope="module")
def project(learned, tmp_path_factory):
    """Train on clean, shuffled, noisy and partly wrong labels. Each run's output is in a file."""
    folder = tmp_path_factory.mktemp("report")
    draw = random.Random(0)
    mislabels = {
        "good": lambda animal: animal,
        "dead": lambda animal: "cow" if animal == "owl" else animal,
        "noisy": lambda animal: draw.choice(ANIMALS) if draw.random() < 0.35 else animal,
        "shuffled": lambda animal: draw.choice(ANIMALS),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        shutil.copytree(learned / "model-float", "model")
        for name, mislabel in mislabels.items():
            write_animals(f"{name}-data", mislabel)
            flags = f"--model model --data {name}-data --adapter-path {name} --train --mask-prompt"
            flags += " --num-layers 2 --iters 150 --steps-per-eval 150 --learning-rate 1e-3"
            (folder / f"{name}.log").write_text(lora(*flags.split(), "--shots", 1).output)
    return folder


@pytest.fixture(autouse=True)
def _in_the_project(project, tmp_path):
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)


def alarms(cli, name):
    findings = json.loads(cli("show", name, "--json"))["findings"]
    return {finding["kind"]: finding["message"] for finding in findings if finding["alarm"]}


def test_a_run_ends_with_the_count_that_eval_gives_on_the_same_rows(cli, project):
    verdict = find_runs("dead")[0].verdict
    answers = evaluate("dead", split="valid").as_json()["results"][1]["answers"]
    correct = sum(answer["answer"] == answer["expected"] for answer in answers)
    assert 35 < correct < 70
    assert verdict.base.tuned == pytest.approx(correct / 70)
    assert f"{correct} of 70" in (project / "dead.log").read_text()


def test_each_problem_is_named_and_a_good_run_has_none(cli):
    assert alarms(cli, "good") == {}
    assert list(alarms(cli, "noisy")) == ["suspect_labels"]
    assert list(alarms(cli, "shuffled")) == ["format_only"]
    (message,) = alarms(cli, "dead").values()
    owls = sum(animal == "owl" for _, animal in SPLITS["valid"])
    assert f"0 of {owls}" in message
    assert message.index("hoot") < message.index("moo")


def test_show_has_one_verdict_which_is_that_of_eval(cli):
    evaluated = evaluate("good")
    assert find_runs("good")[0].final_verdict == evaluated.verdict
    output = cli("show", "good")
    assert output.count("Verdict") == 1
    assert "test.jsonl" in output
    assert main(shlex.split(output.splitlines()[-1])[2:]) == 0  # The next step ships it.


def test_show_does_not_suggest_shipping_after_a_regression(cli):
    rows = [
        {"prompt": f"{kind} {animal}?", "completion": "No idea."} for kind, animal in SPLITS["test"]
    ]
    write_rows("mine", test=rows)
    result = evaluate("good", regression="mine/test.jsonl").as_json()["results"][1]
    assert result["outcome"] == "better"
    assert result["regression"]["outcome"] == "worse"
    assert "mlx_report ship" not in cli("show", "good")


def test_compare_and_export_show_the_results_of_eval(cli, tmp_path):
    (tmp_path / "flat.py").write_text("def score(answer): return 0.4321")
    evaluate("good", "dead", scorer="flat.py:score")
    table_rows = [line for line in cli("compare", "good", "dead").splitlines() if "0.4321" in line]
    assert {line.split()[0] for line in table_rows} >= {"good", "dead"}
    exported = json.loads(cli("export", "good", "--runs", "--format", "jsonl"))
    assert exported["verdict"] == "better"
    assert exported["final_verdict"] == "tie"


def test_groups_are_counted_by_label_or_by_a_column(cli):
    def count_groups(**options):
        result = evaluate("dead", **options).as_json()["results"][1]
        return result["groups"], result["answers"]

    groups, _ = count_groups()
    owls = sum(animal == "owl" for _, animal in SPLITS["test"])
    assert groups[0] == {
        "name": "It says hoot.",
        "examples": owls,
        "score": 0,
        "correct": 0,
        "is_weak": True,
    }
    assert sum(group["examples"] for group in groups) == 70

    groups, answers = count_groups(group_by="flies")
    flying = [answer["score"] for answer in answers if answer["prompt"][-4:-1] in ("owl", "bee")]
    assert [group["name"] for group in groups] == ["true", "false"]
    assert (groups[0]["examples"], groups[0]["correct"]) == (len(flying), sum(flying))
    assert main(["eval", "dead", "--group-by", "legs"]) == 2


def test_changes_list_the_rows_fixed_and_broken(cli):
    _, good, dead = evaluate("good", "dead").as_json()["results"]
    right = [
        {answer["line"] for answer in result["answers"] if answer["score"]}
        for result in (good, dead)
    ]
    assert good["changes"] is None
    assert dead["changes"]["broken"] == sorted(right[0] - right[1])
    assert dead["changes"]["fixed"] == sorted(right[1] - right[0])
    assert dead["changes"]["outcome"] == "worse"
    assert dead["changes"]["groups"][0]["name"] == "It says hoot."
    assert "owl?" in cli("eval", "good", "dead")  # The loser's broken answers are shown.


def test_a_corrected_test_row_is_matched_by_its_prompt(tmp_path):
    file = tmp_path / "dead-data/test.jsonl"
    file.write_text(file.read_text().replace("hoot", "moo"))
    result = evaluate("dead", "good").as_json()
    owls = [line for line, (_, animal) in enumerate(SPLITS["test"], 1) if animal == "owl"]
    assert result["data"] == "good-data/test.jsonl"
    assert set(owls) <= set(result["results"][2]["changes"]["fixed"])


def test_a_shared_page_reports_a_missed_label_without_naming_it(cli, tmp_path):
    cli("html", "dead", "--share")
    page = (tmp_path / "report.html").read_text().replace(get_plotlyjs(), "")
    owls = sum(animal == "owl" for _, animal in SPLITS["valid"])
    assert f"(0 of {owls})" in page
    assert "hoot" not in page
    assert "It says" not in page


def read_column(page, selector, heading):
    return page.locator(f"{selector} td[data-heading={heading!r}]:visible").all_inner_texts()


@pytest.mark.external
def test_the_page_of_shuffled_labels_has_nothing_green(open_page):
    find_colors = "all('h1 *, #verdict, #verdict *').map(e => getComputedStyle(e).color)"
    green = "rgb(24, 122, 60)"
    assert green in open_page("good").evaluate(find_colors)
    page = open_page("shuffled")
    assert green not in page.evaluate(find_colors)
    assert page.locator(".conclusion .bad, .conclusion .plain").count() == 1
    assert page.locator("#alarms").bounding_box()["y"] < 600


@pytest.mark.external
def test_the_page_filters_answers_and_lists_changes_and_suspects_unless_shared(open_page, tmp_path):
    _, good, dead = evaluate("good", "dead", group_by="flies").as_json()["results"]
    suspects = evaluate("noisy", split="train").suspects
    page = open_page("dead", "good", "noisy")
    assert read_column(page, "#suspects", "Line") == [str(row.line) for row in suspects[:100]]

    page = open_page("dead", "good")
    for name in ("fixed", "broken"):
        assert sorted(map(int, read_column(page, f"#{name}", "Line"))) == dead["changes"][name]
    page.click("#task-1 > summary")
    assert page.locator("#task-1 .groups td:first-child").all_inner_texts() == ["true", "false"]
    wrong = [answer["line"] for answer in dead["answers"] if not answer["score"]]
    assert list(map(int, read_column(page, "#task-1", "Line"))) == wrong
    page.select_option("#task-0 [name=result]", "right")
    page.select_option("#task-0 [name=group]", label="true")
    flying = [answer for answer in good["answers"] if answer["prompt"][-4:-1] in ("owl", "bee")]
    right = sorted(answer["line"] for answer in flying if answer["score"])
    assert sorted(map(int, read_column(page, "#task-0", "Line"))) == right

    assert main(["html", "dead", "good", "noisy", "--share"]) == 0
    shared = (tmp_path / "report.html").read_text().replace(get_plotlyjs(), "")
    assert 'id="changes"' in shared
    private = ["It says", "hoot", "flies", ">true<", *(row.prompt for row in suspects)]
    private += [answer["prompt"] for answer in good["answers"]]
    assert [text for text in private if text in shared] == []


@pytest.mark.external
def test_answers_of_other_weights_than_the_best_say_so(open_page):
    run = find_runs("good")[0]
    page = open_page("good", "--monitor", "train_loss", "--mode", "max")
    steps = re.findall(r"step (\d+)", page.inner_text("#task-0 > summary"))
    assert list(map(int, steps)) == [run.best.step, run.judged_by("train_loss", "max").best.step]


def test_the_planted_errors_are_the_suspects(cli, tmp_path):
    rows = map(json.loads, (tmp_path / "noisy-data/train.jsonl").read_text().splitlines())
    planted = {
        line
        for line, row in enumerate(rows, 1)
        if SOUNDS[row["prompt"][-4:-1]] not in row["completion"]
    }
    verdict = find_runs("noisy")[0].final_verdict
    next_step = shlex.split(cli("show", "noisy").splitlines()[-1])
    result = json.loads(cli(*next_step[2:], "--json"))
    top = result["suspects"][: len(planted)]
    assert sum(suspect["line"] in planted for suspect in top) >= 0.9 * len(planted)
    assert SOUNDS[top[0]["prompt"][-4:-1]] in top[0]["answer"]
    assert result["examples"] == 200
    assert find_runs("noisy")[0].final_verdict == verdict
    assert 'id="suspects"' in (find_runs("noisy")[0].path / "report.html").read_text()
    assert main(["ship", "noisy", "-o", "out", "--split", "train"]) == 2


def test_clean_training_rows_are_reproduced_and_none_is_a_suspect():
    result = evaluate("good", split="train")
    assert result.suspects == []
    assert result.as_json()["reproduced"] >= 195
