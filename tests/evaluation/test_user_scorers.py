"""How a user's scorer is called: after the model is gone, once an answer, and through failures."""

import functools
import json
import threading
import weakref
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from mlx_report import UsageError, evaluate, find_runs
from mlx_report.evaluation.scorers import Scorer
from mlx_report.integrations.mlx_lm import models
from tests.support.processes import ROOT, lora

pytestmark = pytest.mark.usefixtures("_in_a_learned_project")

FLAGS = "--model model --data data --train --num-layers 2 --mask-prompt".split()


def test_each_distinct_answer_is_scored_once_with_no_model_in_memory(monkeypatch):
    load = models.utils.load
    networks = []
    calls = []

    def load_and_watch(*args, **kwargs):
        loaded = load(*args, **kwargs)
        networks.append(weakref.ref(loaded[0]))
        return loaded

    def scorer(answer, expected):
        calls.append((answer, expected, any(network() for network in networks)))
        return answer == expected

    monkeypatch.setattr(models.utils, "load", load_and_watch)
    assert evaluate("adapters", scorer=scorer).verdict.base.examples == 26
    assert len(calls) == len(set(calls))
    assert networks
    assert {is_loaded for _, _, is_loaded in calls} == {False}


@pytest.mark.parametrize("fails_on_the_base", [False, True])
def test_a_failed_score_is_counted_and_left_out_on_both_sides(fails_on_the_base):
    def exact(answer, expected):
        return answer == expected

    def fragile(prompt, answer, expected):
        if "cow" in prompt and answer.startswith("It says") != fails_on_the_base:
            raise TimeoutError
        return answer == expected

    all_answers = evaluate("adapters", scorer=exact).as_json()["results"][1]["answers"]
    kept = [answer["score"] for answer in all_answers if "cow" not in answer["prompt"]]
    result = evaluate("adapters", scorer=fragile).as_json()["results"][1]
    assert result["unscored"] == 26 - len(kept) > 0
    assert result["score"] == pytest.approx(sum(kept) / len(kept))
    assert result["controls"][0]["examples"] == len(kept)


def test_a_scorer_that_always_fails_is_an_error():
    with pytest.raises(UsageError, match="not a number"):
        evaluate("adapters", scorer=lambda answer: None)


def test_an_adapter_whose_answers_mostly_fail_the_scorer_is_not_ranked(caplog):
    lora(*FLAGS, "--iters", "1", "--learning-rate", "1e-9", "--adapter-path", "untrained")

    def fails_on_trained_answers(prompt, answer, expected):
        if answer.startswith("It says") and "cow" not in prompt:
            raise KeyError(answer)
        return answer == expected

    evaluated = evaluate("adapters", "untrained", scorer=fails_on_trained_answers)
    assert [result["name"] for result in evaluated.as_json()["results"]] == ["base", "untrained"]
    assert "adapters is not ranked" in caplog.text
    with pytest.raises(UsageError, match="KeyError"):
        evaluate("adapters", scorer=fails_on_trained_answers)


def test_a_training_with_a_scorer_reports_its_baselines_and_unscored_rows(cli):
    Path("my.py").write_text(
        "def score(prompt, answer): return len(answer) / ('cow' not in prompt)"
    )
    scoring = ["--scorer", "my.py:score", "--shots", "2"]
    lora(*FLAGS, *scoring, "--iters", "2", "--adapter-path", "scored")
    (run,) = find_runs("scored")
    assert run.verdict.base.metric.kind != "loss"
    assert run.verdict.setup.shots == 2
    rows_with_cows = Path("data/valid.jsonl").read_text().count("cow")
    assert json.loads(cli("show", "scored", "--json"))["verdict"]["unscored"] == rows_with_cows > 0


def longer_than(limit):
    def scorer(answer):
        return len(answer) > limit

    return scorer


def with_limit(answer, limit=0):
    return len(answer) > limit


class LongerThan:
    def __init__(self, limit):
        self.limit = limit

    def __call__(self, answer):
        return len(answer) > self.limit

    def method(self, answer):
        return len(answer) > self.limit


@pytest.mark.parametrize(
    "make",
    [
        longer_than,
        LongerThan,
        lambda limit: LongerThan(limit).method,
        lambda limit: functools.partial(with_limit, limit=limit),
        lambda limit: lambda answer, limit=limit: len(answer) > limit,
        lambda limit: [lambda answer: len(answer) > 1, lambda answer: len(answer) > 2][limit - 1],
    ],
)
def test_scorers_that_differ_only_in_what_they_are_bound_to_have_other_versions(make):
    first, same, other = (Scorer.from_function(make(limit)).version for limit in (1, 1, 2))
    assert first == same
    assert first != other


def test_two_closures_keep_their_own_results(cli):
    for limit in (0, 99):
        evaluate("adapters", scorer=longer_than(limit))
    stored = json.loads(cli("show", "adapters", "--json"))["evaluations"]
    assert sorted(result["task"]["best"] for result in stored if result["task"]) == [0, 1]


def test_the_llm_judge_example(monkeypatch):
    messages = []

    class Judge(BaseHTTPRequestHandler):
        """Grades by equality, and has no opinion on cows."""

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            message = body["messages"][0]["content"]
            messages.append(message)
            reference, answer = message.split("Reference: ")[1].split("\nAnswer: ")
            grade = "Correct." if answer.startswith(f"{reference}\n") else "incorrect"
            reply = {"choices": [{"message": {"content": "Hm" if "cow" in message else grade}}]}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("JUDGE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        evaluated = evaluate("adapters", scorer=f"{ROOT}/examples/llm_judge.py:judge")
        server.shutdown()
    result = evaluated.as_json()["results"][1]
    assert result["unscored"] + len(result["answers"]) == 26
    assert result["unscored"] > 0
    for answer in result["answers"]:
        assert answer["score"] == (answer["answer"] == answer["expected"])
    assert evaluated.verdict.base.outcome == "better"
    assert len(messages) == len(set(messages))
