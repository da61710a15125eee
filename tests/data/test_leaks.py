"""Which held-out rows count as leaked, and which only look alike."""

import json
from pathlib import Path

import numpy as np
import pytest

from mlx_report import evaluate, find_runs
from mlx_report.data.leaks import find_leaked_indices, hash_rows
from mlx_report.data.rows import Row
from tests.support.checking import list_problems
from tests.support.processes import lora
from tests.support.tiny import write_rows


def chat(*texts):
    roles = ("user", "assistant") * len(texts)
    return {"messages": [{"role": roles[n], "content": text} for n, text in enumerate(texts)]}


def hash_records(records, answer_after=None):
    return hash_rows(Row.from_fields(record, answer_after) for record in records)


def find_leaked(held_out, training, answer_after=None):
    return find_leaked_indices(
        hash_records(held_out, answer_after), [hash_records(training, answer_after)]
    )


def make_ferry_chat(number, *opening):
    question = f"When does ferry {number} leave the north pier?"
    return chat(*opening, question, f"Ferry {number} leaves at {number + 5}:15.")


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        ("Who won the Super Bowl?", "who won the super-bowl"),
        ("Who won the superbowl?", "Who won the super\u2011bowl!"),
        ("Is COVID-19 a 3-day e-mail?", "Is covid 19 a 3 day email"),
        ('What\'s "this", then?', "What\u2019s “this” then…"),
        ("Wait - why (and how)?", "Wait\u2014why and how"),
        ("[Urgent] tea and/or milk", "Urgent: tea and or milk"),
        ("Is it **really** *so* far?", "Is it really so far"),
        ("Who won (2019)?", "Who won, 2019"),
        ("Book it - 2 nights", "Book it, 2 nights"),
        ("Where is order 5?", "Where is order 5!"),
        ("The U.S. capital", "The US capital."),
        ("¿Dónde está?", "Do\u0301nde esta\u0301"),
        ("你好\uff0c世界。", "你好世界\uff1f"),
        ("Sort 1, 2, 3.", "Sort 1 2 3"),
        ("What is 2+3?", "What is 2 + 3"),
        ("Fix this, please:\nx = f(a, b)", "Fix this please\nx = f(a,b)"),
    ],
)
def test_punctuation_does_not_hide_a_leak(trained, held_out):
    assert find_leaked([chat(held_out, "new")], [chat(trained, "old")]) == {0}


@pytest.mark.parametrize(
    "prompts",
    [
        ["2+3", "2-3", "23", "2*3", "2/3", "2.3", "2:3", "2 3", "-23", ".23", "23%", "$23"],
        ["Is 1.5 big?", "Is 15 big?", "Is -15 big?", "Is 1,5 big?", "Is 1-5 big?"],
        ["Simplify x-y", "Simplify xy", "Simplify x+y", "Simplify x-1", "Simplify x1"],
        ["(2+3)*4", "2+3*4", "2 - (3 - 4)", "2 - 3 - 4"],
        ["What is 5!?", "What is 5?"],
        ["f(a, b)", "f(ab)", "f(a.b)", "f[a, b]", "f('a', b)", "f'(a, b)"],
        ["x != y", "x = y", "x == y", "x = !y", 'x = "y"', "x = y;"],
        ["ls -l", "ls l", "ls --l", "i--", "i++", "i"],
        ["Fix:\n```\nif ok:\n```", "Fix:\n```\nif ok\n```"],
        ["Solve x/y", "Solve x y", "Take ten - 2", "Take ten 2", "ab*cd*ef", "ab cd ef"],
        ["Learn C", "Learn C++", "Learn C#"],
        ["Oh well :)", "Oh well :(", "Oh well"],
        ["?", "!", "..."],
        ["2²", "22"],
    ],
)
def test_prompts_that_differ_in_meaningful_punctuation_are_not_leaked(prompts):
    rows = [chat(prompt, "same") for prompt in prompts]
    for index, row in enumerate(rows):
        assert find_leaked(rows, [row]) == {index}


def test_rows_that_differ_in_punctuation_are_not_duplicates():
    first = Row.from_fields(chat("Really?", "yes")).identity()
    second = Row.from_fields(chat("Really!", "yes")).identity()
    assert first.whole != second.whole


@pytest.mark.parametrize("openings", [1, 5])
def test_a_last_exchange_is_leaked_after_any_opening(openings):
    training = [
        make_ferry_chat(n, f"Hello {k}", "Hello.") for n in range(16) for k in range(openings)
    ]
    held_out = [
        make_ferry_chat(0, "Good day.", "And to you."),
        make_ferry_chat(1),
        make_ferry_chat(99, "Hello 0", "Hello."),
    ]
    assert find_leaked(held_out, training) == {0, 1}


@pytest.mark.parametrize(
    ("ending", "chats"),
    [
        (("Thanks", "You're welcome"), 1),
        (("yes", "Your booking is confirmed. Have a good trip."), 1),
        (("Is it even?", "yes"), 1),
        (("Thank you so much for your help!", "You're welcome, have a nice day."), 3),
    ],
)
def test_an_ending_that_any_chat_can_have_is_not_leaked(ending, chats):
    training = [chat(f"Question {n}", f"Answer {n}", *ending) for n in range(chats)]
    training += [make_ferry_chat(n) for n in range(200)]
    assert find_leaked([chat("Something new", "Indeed", *ending)], training) == set()


def test_the_same_questions_about_another_document_are_not_leaked():
    def rows(documents):
        return [
            chat(f"Report {n}", "Read.", f"Does the report above mention topic {k}?", str(n % 2))
            for n in documents
            for k in range(10)
        ]

    assert find_leaked(rows([20, 21]), rows(range(15))) == set()


TAGGED = [
    "<user>{q}</user><assistant>{a}</assistant>",
    "Be brief. [USER] {q} [BOT] {a} [END]",
    "<|prompter|>{q}<|endoftext|><|reply|>{a}<|endoftext|>",
    "<system>Be brief. Rules: none</system><start_of_question>{q}<start_of_answer>{a}",
    "<frage>{q}</frage>\n<antwort>{a}</antwort>",
    "<s><<PATIENT>> {q} <<DOCTOR>> {a}</s>",
    "{q} <|sep|> {a}",
]


@pytest.mark.parametrize("form", TAGGED)
def test_text_rows_with_their_own_tags_leak_by_the_prompt(form, check):
    write_rows(
        train=[{"text": form.format(q=f"Where is {n}?", a=f"shelf {n}")} for n in range(12)],
        valid=[{"text": form.format(q=f"Where is {n}", a=f"row {n}")} for n in range(10, 14)],
    )
    assert ("leak", "valid", [1, 2]) in list_problems(check())
    assert ("leak", "valid", [1, 2]) not in list_problems(check("--answer-after", ""))


@pytest.mark.parametrize(
    "form",
    [
        "<user>{}</user><bot>{}</bot>",
        "<kunde>{}<berater>{}",
        "User: {}\nAssistant: {}\n",
        "<|im_start|>user\n{}<|im_end|><|im_start|>assistant\n{}<|im_end|>",
    ],
)
def test_every_exchange_of_a_text_row_counts(form, check):
    def row(number, before, after=""):
        exchange = form.format(*(turn["content"] for turn in make_ferry_chat(number)["messages"]))
        return {"text": form.format(before, "Hello.") + exchange + after}

    write_rows(
        train=[row(n, "Hi.", form.format("Thanks", "Bye")) for n in range(12)],
        valid=[row(n, "Good day.") for n in range(10, 14)],
    )
    assert ("leak", "valid", [1, 2]) in list_problems(check())


@pytest.mark.parametrize(
    "form", ["<h1>News</h1><p>Story {}</p>", "He said [sic] that {}", "[INFO] up [INFO] job {}"]
)
def test_documents_that_begin_alike_are_not_leaked(form):
    assert find_leaked([{"text": form.format(1)}], [{"text": form.format(2)}]) == set()


def test_ids_and_stored_hashes_are_those_of_release_0_3():
    row = Row.from_fields(chat("Who won the Super-Bowl?", "The Eagles."))
    assert row.content_id() == "792e201f4ec93ddf"
    assert row.identity()[:5] == (
        8759753731289835645,
        -8062370986270614086,
        8304467280825715648,
        -6135433510041358781,
        6937691712755854242,
    )


@pytest.mark.slow
def test_check_training_and_eval_agree_and_an_older_record_still_works(tiny_args, check):
    training = [make_ferry_chat(n, "Hello.", "Hi.") for n in range(4)]
    training += [chat(f"Who is in guest room {n}?", f"guest {n}") for n in range(8)]
    valid = [
        training[4],
        make_ferry_chat(0, "Good day.", "Yes?"),
        chat("Who is in guest-room 1", "nobody"),
    ]
    valid += [chat(f"Who is in guest room {n}?", f"guest {n}") for n in range(8, 12)]
    write_rows(train=training, valid=valid)

    def leaked_in_eval():
        return evaluate("adapters", generate=False).as_json()["results"][-1]["leaked"]

    assert list_problems(check()) == [("leak", "valid", [1, 2, 3])]
    lora(*tiny_args, "--data", "data", "--iters", "2")
    run = find_runs()[0]
    assert run.verdict.leaked == 3
    assert leaked_in_eval() == 3

    record = Path(run.path, "trained-rows.npz")
    with np.load(record) as stored:
        first_five_hashes = stored["arr_0"][:, :6]
    np.savez(record, first_five_hashes, is_on_record=True)
    assert leaked_in_eval() == 3
    Path("data/train.jsonl").write_text(json.dumps(chat("Another", "file")) + "\n")
    assert leaked_in_eval() == 1
