"""Our scorers: which one fits a task, and what each takes from an answer."""

import json

import pytest

from mlx_report.evaluation.built_in_scorers import BUILT_IN, fitting_scorer

INTENTS = ["card_arrival", "card_not_working", "top_up", "top_up_failed"]
CODES = ["Code: KY", "Code: IS", "Code: IN"]
PERSON = {"name": "Ann", "age": 3, "home": {"town": "Ayr"}, "pets": ["cat"]}


@pytest.mark.parametrize(
    ("answers", "name"),
    [
        (INTENTS * 5, "label"),
        ([f"She has {n} + 1 = {n + 1} eggs.\n#### {n + 1}" for n in range(20)], "number"),
        ([f"So it is $\\boxed{{{n}}}$." for n in range(20)], "number"),
        ([json.dumps({"intent": intent}) for intent in INTENTS * 5], "json"),
        ([f"SELECT a FROM t WHERE b = {n}" for n in range(20)], "sql"),
        (
            [f"Select item {n} in the menu, and then press key {n} again" for n in range(9)],
            "chrf",
        ),
        ([f"Code: K{letter}" for letter in "ABCDEFGH"], "text"),
        ([f"2020-01-{n}" for n in range(10, 30)], "text"),
        ([f"{month} {n}, 1992" for month in ("May", "June") for n in range(9)], "text"),
        ([f"{n}:30" for n in range(20)], "text"),
        ([f"{unit} {n}" for unit in ("EUR", "USD") for n in range(9)], "text"),
        ([f"It costs ${n}.50" for n in range(20)], "number"),
    ],
)
def test_the_scorer_follows_from_the_answers(answers, name):
    assert fitting_scorer(answers) == name


@pytest.mark.parametrize(
    ("name", "known", "answer", "expected", "score"),
    [
        ("label", INTENTS, "Sure! The intent is **Card arrival**.", "card_arrival", 1),
        ("label", INTENTS, "I'd say top_up_failed.", "top_up_failed", 1),
        ("label", INTENTS, "top_up_failed", "top_up", 0),
        ("label", INTENTS, "card_arrival_fee", "card_arrival", 0),
        ("label", INTENTS, " or ".join(INTENTS), "top_up", 0),
        ("label", list("ABCD"), "It is a hard one, but B.", "B", 1),
        ("label", ["It says moo.", "It says meow."], "Cows go moo!", "It says moo.", 1),
        ("label", ["1", "-1", "10"], "-1", "1", 0),
        ("number", [], "That makes 1,250.50 dollars.", "#### 1250.5", 1),
        ("number", [], "The answer is 18, as 9 * 2 shows", "9 + 9\n#### 18", 1),
        ("number", [], "18 is not it, so 19", "#### 18", 0),
        ("number", [], "#### -18", "#### 18", 0),
        ("number", [], "No idea", "#### 18", 0),
        ("json", [], f"Here:\n```json\n{json.dumps(PERSON, indent=4)}\n```", json.dumps(PERSON), 1),
        ("json", [], json.dumps(PERSON | {"age": 3.0}, sort_keys=True), json.dumps(PERSON), 1),
        ("json", [], json.dumps(PERSON | {"age": "3"}), json.dumps(PERSON), 0.75),
        ("json", [], json.dumps(PERSON | {"more": None}), json.dumps(PERSON), 0.8),
        ("json", [], json.dumps(PERSON)[:-1], json.dumps(PERSON), 0),
        (
            "sql",
            [],
            "To select it:\n```sql\nselect a\nfrom t where b=1;\n```",
            "SELECT a FROM t WHERE b = 1",
            1,
        ),
        (
            "sql",
            [],
            "We select so: SELECT a FROM t; Done",
            "SELECT a FROM t;\n\nExplanation: why",
            1,
        ),
        ("sql", [], "SELECT a FROM t WHERE b = 12", "SELECT a FROM t WHERE b = 1 2", 0),
        ("text", CODES, "The code of the Cayman Islands is KY. It is short.", "Code: KY", 1),
        ("text", CODES, "code:  ky", "Code: KY", 1),
        ("text", CODES, "It is in Asia.", "Code: IN", 0),
        ("text", CODES, "Code: KYG", "Code: KY", 0),
        ("text", ["Paris", "Rome"], "Paris Texas", "Paris", 0),
        ("text", ["C++", "C"], "C", "C++", 0),
        ("label", ["yes", "no"], "No, it is not.", "no", 1),
        ("label", ["yes", "no"], "NO!", "no", 1),
        ("label", ["yes", "no"], "I have no idea", "no", 0),
        ("label", ["spam", "ham"], "That is not spam", "spam", 0),
        ("label", ["spam", "ham"], "Not spam, but ham. Spam is worse.", "ham", 1),
        ("label", list("12345"), "4.5", "4", 0),
        ("label", list("ABCD"), "A good choice is C", "C", 1),
        ("label", ["red", "blue", "green"], "blue, green", "blue", 0),
        ("number", [], "The answer is 3 + 4 = 7", "7", 1),
        ("number", [], ".5", "1/2", 1),
        *(("number", [], other, "5", 0) for other in ("-$5", "\u22125", "5e3", "1/5")),
        ("sql", [], "SELECT a WHERE n='a;b'", "SELECT a WHERE n='a;c'", 0),
        ("text", ["Paris", "Rome"], "Paris!", "Paris", 1),
        ("text", ["Paris", "Rome"], 'It is not "Paris"', "Paris", 0),
        ("json", [], '{"a": [1.0]}', '{"a": [1]}', 1),
        ("exact", [], "Moo", "moo", 0),
    ],
)
def test_manners_cost_nothing_and_a_wrong_answer_says_why(name, known, answer, expected, score):
    mark = BUILT_IN[name](known)(answer, expected)
    assert (mark.value, bool(mark.why)) == (score, score < 1)
    assert BUILT_IN[name](known)(expected, expected).value == 1


def test_chrf_is_sacrebleus():
    import sacrebleu

    answer, expected = "The van is late today.", "The van for order 1 is late."
    reference = sacrebleu.sentence_chrf(answer, [expected]).score
    assert BUILT_IN["chrf"]([])(answer, expected).value == reference / 100 > 0
