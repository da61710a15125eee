"""Chats of several turns: `check`, a launch and `eval` agree on them."""

import pytest

from mlx_report import check, evaluate, find_runs
from tests.support.checking import read_splits
from tests.support.processes import lora
from tests.support.tiny import write_rows


def make_chat(number, turns):
    speakers = [("user", "q"), ("assistant", "a")] * turns
    return {
        "messages": [
            {"role": role, "content": f"{word}{number}.{index}"}
            for index, (role, word) in enumerate(speakers)
        ]
    }


def test_a_first_turn_that_was_trained_on_is_a_leak_and_the_copy_drops_it(tiny):
    held_out = [make_chat(number, 1) for number in range(18, 24)]
    test = [make_chat(number, 1) for number in range(30, 36)]
    write_rows(train=[make_chat(n, 3) for n in range(20)], valid=held_out, test=test)
    problems = check(model=tiny / "model", data="data", write="clean").problems
    assert [(problem.kind, problem.lines) for problem in problems] == [("leak", [1, 2])]
    assert read_splits()["valid"] == held_out[2:]


@pytest.mark.slow
def test_turns_are_not_taken_for_labels_and_each_is_evaluated_once(tiny_args):
    prefixes = [make_chat(number, turns) for number in (200, 201) for turns in (1, 2, 3)]
    valid = [make_chat(number, 4) for number in range(100, 104)]
    write_rows(train=[make_chat(n, 4) for n in range(40)], valid=valid, test=prefixes)
    lora(*tiny_args, "--data", "data", "--iters", "2")
    assert not find_runs()[0].verdict.setup.has_labels
    answers = evaluate("adapters", max_tokens=2).as_json()["results"][-1]["answers"]
    assert sorted(answer["expected"] for answer in answers) == sorted(
        row["messages"][-1]["content"] for row in prefixes
    )
