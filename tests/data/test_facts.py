"""The note on facts that appear once, and `check --no-hold-out`."""

import json
from pathlib import Path

import pytest

from examples.tiny import KINDS, SOUNDS
from tests.support.checking import exchanges, read_splits, write_table

NAMES = [f"{kind} {animal}" for kind in KINDS[:5] for animal in SOUNDS]
FACTS = [(f"Where is the {name}?", f"It is in room {n}.") for n, name in enumerate(NAMES, 10)]
OTHER_TASKS = {
    "labels": [(f"Is the {name} a bird?", "yes" if "owl" in name else "no") for name in NAMES],
    "paraphrases": [(start + question, fact) for question, fact in FACTS for start in ("", "So ")],
    "extraction": [(f"I saw a {name}. What did I see?", f"You saw a {name}.") for name in NAMES],
    "arithmetic": [(f"What is {n} + {n + 7}?", str(2 * n + 7)) for n in range(30)],
    "translation": [(f"Is it a {name}?", f"Ist es ein {name[::-1]}?") for name in NAMES],
    "sql": [(question, f"SELECT room FROM t{n}") for n, (question, _) in enumerate(FACTS)],
    "writing": [(f"Write about a {name}.", f"Once upon a {name[::-1]}.") for name in NAMES],
    "reading": [("Some context. " * 20 + question, fact) for question, fact in FACTS],
}


def test_held_out_facts_are_noted(check):
    write_table("faq.csv", ("question", "answer"), *FACTS)
    assert check("--write", "data", data="faq.csv").report["single_facts"]
    assert check().report["single_facts"]


@pytest.mark.parametrize("task", OTHER_TASKS)
def test_tasks_that_generalize_get_no_note(check, task):
    write_table("rows.csv", ("question", "answer"), *OTHER_TASKS[task])
    assert not check("--write", "data", data="rows.csv").report["single_facts"]


def test_no_hold_out_merges_the_splits_into_whole_batches(check):
    write_table("faq.csv", ("question", "answer"), *FACTS)
    check("--write", "data", data="faq.csv")
    rows = [{"prompt": question, "completion": fact} for question, fact in [FACTS[0], ("A?", "B")]]
    test_rows = [
        [turn["content"] for turn in row["messages"]] for row in read_splits("data")["test"]
    ]
    rows += [{"prompt": question, "completion": fact} for question, fact in test_rows]
    Path("data/test.jsonl").write_text("\n".join(map(json.dumps, rows)))

    report = check("--no-hold-out", "--write", "clean").report
    assert report["written"] == {"train": 32}
    assert len(read_splits()["train"]) == 32
    assert set(exchanges()) == {*FACTS, ("A?", "B")}
    assert not report["single_facts"]
