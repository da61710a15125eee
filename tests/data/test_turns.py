"""Chats of several turns: `check`, a launch and `eval` agree on them."""

from mlx_report import check, evaluate, find_runs
from tests.support.checking import written
from tests.support.processes import lora
from tests.support.tiny import write_rows


def talk(number, turns):
    said = [("user", "q"), ("assistant", "a")] * turns
    return {
        "messages": [
            {"role": role, "content": f"{word}{number}.{at}"}
            for at, (role, word) in enumerate(said)
        ]
    }


def test_a_first_turn_that_was_trained_on_is_a_leak_and_the_copy_leaves_it_out(tiny):
    held_out, test = ([talk(number, 1) for number in range(at, at + 6)] for at in (18, 30))
    write_rows(train=[talk(n, 3) for n in range(20)], valid=held_out, test=test)
    found = check(model=tiny / "model", data="data", write="clean").problems
    assert [(each.kind, each.lines) for each in found] == [("leak", [1, 2])]
    assert written()["valid"] == held_out[2:]


def test_turns_are_no_labels_and_each_is_asked_once(tiny_args):
    each_turn = [talk(number, turns) for number in (200, 201) for turns in (1, 2, 3)]
    valid = [talk(number, 4) for number in range(100, 104)]
    write_rows(train=[talk(n, 4) for n in range(40)], valid=valid, test=each_turn)
    lora(*tiny_args, "--data", "data", "--iters", "2")
    assert not find_runs()[0].verdict.setup.has_labels
    answers = evaluate("adapters", max_tokens=2).as_json()["results"][-1]["answers"]
    assert sorted(each["expected"] for each in answers) == sorted(
        row["messages"][-1]["content"] for row in each_turn
    )
