"""Our scorers: which one fits a task, and what each takes from an answer."""

import json
import random
import string

import pytest

from mlx_report.evaluation.built_in_scorers import BUILT_IN, choose_scorer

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
        ([f"{n} + 4 = {n + 4}" for n in range(20)], "number"),
        ([f"She has {n} eggs x 2 = {n * 2}" for n in range(20)], "number"),
        ([f"x = {n}, y = {n % 7}" for n in range(20)], "text"),
        ([f"{n} + 1 = {n + 1}, {n} + 2 = {n + 2}" for n in range(20)], "text"),
        ([f"https://shop.example/catalogue/kitchen/a{n}?page={n}" for n in range(20)], "text"),
        ([f"SELECT Seen by: FROM t WHERE b = {n}" for n in range(20)], "sql"),
        ([f"{n:05}" for n in range(20)], "text"),
        ([" ".join(map(str, range(n, n + 30))) for n in range(20)], "text"),
        ([*map(str, range(20)), "3 or 5"], "text"),
        ([*(f"We add up all of the {n} eggs.\n#### {n}" for n in range(20)), "Unknown"], "text"),
        ([*(f"SELECT a FROM t WHERE b = {n}" for n in range(20)), "No such table"], "exact"),
        ([f"create a list of the {n} things that you need on day {n}" for n in range(20)], "chrf"),
        ([f"那天我在商店买了{n}个新鲜的水果然后回家做了晚饭。" for n in range(20)], "chrf"),
        ([f"きのう駅の近くの店でりんごを{n}個買いました。" for n in range(20)], "chrf"),
        ([f"เมื่อวานฉันไปซื้อผลไม้ที่ตลาด{n}ครั้ง" for n in range(20)], "chrf"),
        (["北京", "上海", "乌鲁木齐", "呼和浩特"], "text"),
    ],
)
def test_the_scorer_follows_from_the_answers(answers, name):
    assert choose_scorer(answers) == name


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

    answer = "The van is late today."
    expected = "The van for order 1 is late."
    reference = sacrebleu.sentence_chrf(answer, [expected]).score
    assert BUILT_IN["chrf"]([])(answer, expected).value == reference / 100 > 0


NUMBERS = [str(n) for n in range(60)]
CITIES = ["Paris", "Rome"]
QUERY = "SELECT a FROM t WHERE n = 'Oak'"
# The scorer, the known answers, the expected answer, right answers and wrong answers.
# fmt: off
CASES = [
    ("number", NUMBERS, "5",
     ["5.0", "**5**", "It is 5, not 6.", "x = 5", "5 apples", "5kg", "答案是5。", "$5$", "10/2",
      "The answer is **5**. It took 2 steps.", "#### 5 apples", "2 + 3 = 5", r"So \boxed{5}."],
     ["\u20135", "3,5", "5 million", "3 or 5", "3-5", "2^5", "5^2", "5x", "5k", "sqrt(5)", "5²",
      "minus 5", "It is not 5", "more than 5", "1:5", "1.2.5", "A5", "3, 4, 5", r"5\pi", "5万",
      r"\sqrt{5}", r"\frac{x}{5}", "x + 5", "5 + x", r"\boxed{4} or \boxed{5}", "5 is wrong"]),
    ("number", NUMBERS, "5", ["5 out of 7", "5\n\nQ: 3 + 4?\nA: 7", "It is 7. No, it is 5."],
     ["3 out of 5", "7\n\nQ: 2 + 3?\nA: 5", "The answer is 5. Actually it is 7.", "never 5",
      "It is 5. No wait, seven.", "I don't think it is 5", "3, or maybe 5"]),
    ("number", ["1 kg", "2 kg"], "5 kg", [], ["5 kg/m", "5 °C"]),
    ("label", list("12345"), "5", ["5 out of 5"], ["3 out of 5"]),
    ("label", ["spam", "ham"], "spam", ["It looks like spam. So it is spam."],
     ["It might be spam. It is ham.", "It is barely spam"]),
    ("sql", [], QUERY, [], [f"{QUERY}\n\nOffset 5", f"{QUERY}\n\nExcept {QUERY}"]),
    ("text", CITIES, "Paris", ["Let me see. The answer is Paris."], ["Paris. My answer is Rome."]),
    ("text", CITIES, "ls -r /tmp", ["`ls  -r /tmp`"], ["ls -R /tmp", "ls -r / tmp", "ls - r /tmp"]),
    ("text", CITIES, "git add .", [], ["git add", "git add .."]),
    ("text", ["ls -a", "ls -l"], "ls -r", [], ["ls -R"]),
    ("text", CITIES, "git add", [], ["git add ."]),
    ("number", NUMBERS, "1000", ["1e+3", "1 000", "1,000", "1 thousand"], ["1.000", "1000 000"]),
    ("number", NUMBERS, "1/2", ["0.5", r"\boxed{\dfrac{1}{2}}"], ["3 1/2", r"3\frac{1}{2}", "2"]),
    ("number", NUMBERS, "$5", ["5", "$5.00"], ["5%", "€5"]),
    ("number", ["1 kg", "2 kg"], "5 kg", ["5", "5kg", "It weighs 5 kg, I think"], ["5 g", "5g"]),
    ("number", NUMBERS, r"So \boxed{2\sqrt{5}}", [r"\boxed{2 \sqrt{5}}"],
     [r"\boxed{2\sqrt{3}}", r"\boxed{2}", "5"]),
    ("number", NUMBERS, "x = 3, y = 5", ["x=3, y=5"], ["x = 9, y = 5", "5"]),
    ("label", ["spam", "not spam"], "spam",
     ["Spam.", "This is spam, no doubt.", "It is spam because it is not signed.", "Yes, spam"],
     ["This isn't spam", "This is not a spam", "I don't think that this is spam", "Spam? No.",
      "Spam: no", "Spam. Actually, it is fine.", "spam or ham", "It is far from spam"]),
    ("label", ["spam", "not spam"], "not spam", ["This isn't spam", "not_spam"], ["It is spam"]),
    ("label", ["spam", "ham"], "spam", ["Not ham but spam"],
     ["It isn't spam. Spam has links.", "Neither ham nor spam", "spam\nham", "spam/ham"]),
    ("label", ["toxic", "non-toxic"], "toxic", ["Toxic!"], ["non toxic", "nontoxic"]),
    ("label", ["mW", "MW"], "mW", ["It is mW."], ["MW", "mw", "It is MW."]),
    ("label", ["Good", "good.", "bad"], "Good", ["good", "GOOD"], ["bad"]),
    ("label", ["billing", "bug"], "billing", ["Sure, billing"],
     ["billing, refund", "refund, billing", "Tags: billing and refund"]),
    ("label", ["billing", "bug", "billing, bug"], "billing, bug",
     ["bug, billing", "The tags are billing and bug."], ["bug", "billing, bug, refund"]),
    ("label", ["a, b", "b, a"], "a, b", ["a, b."], ["b, a"]),
    ("label", ["yes", "no"], "no", ["No because it is false", "No it is not", "No, never."],
     ["Yes, no problem", "yes or no"]),
    ("label", ["正面", "负面"], "正面", ["这是正面的", "非常正面。"], ["这不是正面的", "负面"]),
    ("label", list("12345"), "5", ["I give it 5 stars"], ["\u20135", "3,5", "5 million"]),
    ("label", ["C", "C++", "C#"], "C", ["It is C."], ["It is C++.", "It is C#"]),
    ("sql", [], QUERY,
     ["select A from T\n\nwhere n='Oak';", f"The query is {QUERY}", f"Use `{QUERY}` here.",
      f"```sql\n-- trees\n{QUERY};\n```\nIt gives:\n```\n3\n```", f"Select them so:\n{QUERY}"],
     [QUERY.lower(), QUERY.replace("Oak", " Oak"), f"{QUERY}; DROP TABLE t", f"EXPLAIN {QUERY}",
      f"{QUERY}; Delete from t", f"INSERT OR REPLACE INTO u {QUERY}", f"{QUERY}\n\nLimit 1"]),
    ("sql", [], "BEGIN; UPDATE a SET x=1; COMMIT;", [], ["BEGIN; UPDATE a SET x=1; ROLLBACK;"]),
    ("text", CITIES, "Paris", ["**Paris** is the capital.", 'It is "Paris".', "Answer: paris"],
     ["I don't think it is Paris", "Rome or **Paris**", "Paris\nRome", "Paris. No, it is Rome."]),
    ("text", CITIES, "30", [], ["12:30", "hour: 12, minute: 30", "-30"]),
    ("text", CITIES, "11 2 3", ["11  2 3."], ["1 12 3"]),
    ("text", CITIES, "user_name", ["`user_name`"], ["username", "user name"]),
    ("text", CITIES, "userName", [], ["username"]),
    ("text", ["MB", "Mb", "kB"], "MB", ["MB."], ["Mb"]),
    ("text", ["a: 1", "2"], "2", [], ["b: 2"]),
    ("text", CITIES, "北京", ["北京。", "答案是北京。"], ["北京大学"]),
    ("text", CITIES, "We add them.\n#### 7", ["3 and 4.\n#### 7"], ["We add them.\n#### 8"]),
    ("json", [], '{"a": {"b": 1}}', [], ['{"a.b": 1}', '{"a": {"b": 1}} or {"a": {"b": 2}}']),
    ("json", [], '{"a": 1}\n{"a": 2}', [], ['{"a": 1}', '{"a": 1}\n{"a": 3}']),
]
# fmt: on


@pytest.mark.parametrize(("name", "known", "expected", "right", "wrong"), CASES)
def test_only_right_answers_get_full_marks(name, known, expected, right, wrong):
    judge = BUILT_IN[name](known)
    answers = [expected, *right, *wrong]
    scoring = [answer for answer in answers if judge(answer, expected).value == 1]
    assert scoring == [expected, *right]


FORMS = [
    "{n}",
    "-{n}.{m}",
    "{n} {m} {n}",
    "{n}:{m}",
    "{n}/{m}/2020",
    "x = {n}, y = {m}",
    "{word} = {n}",
    "{word}{m} = {n}",
    "{word}({m}) = {n}",
    "set {word} {m} = {n}",
    "{n} {word}",
    "{word}_{other}",
    "{word}: {other}",
    "{word}\n{other}",
    "{word}. {other} is here",
    "https://shop.example/{word}?page={n}",
    "#### {n}, {m}",
    r"So \boxed{{\frac{{{n}}}{{x + {m}}}}}",
    r"So \boxed{{{n}\sqrt{{{m}}}}}",
    "<answer>{word} {n}</answer>",
    "SELECT {word} FROM t WHERE a = '{other}'; DELETE FROM t WHERE b = {n}",
    '{{"{word}": [{n}, "{other}"], "b": {{"c": {m}}}}}',
    "We saw {n} of the {word} near the old {other} on that day.",
]


def random_fields(generator):
    return {
        "n": generator.randrange(1, 999),
        "m": generator.randrange(10, 99),
        "word": "".join(generator.choices(string.ascii_lowercase, k=6)),
        "other": "".join(generator.choices(string.ascii_lowercase, k=6)),
    }


@pytest.mark.parametrize("distinct", [5, 40])  # A few distinct answers are taken for labels.
@pytest.mark.parametrize("form", FORMS)
def test_changing_any_part_of_an_answer_loses_its_score(form, distinct):
    generator = random.Random(0)
    rows = [random_fields(generator) for _ in range(distinct)]
    known = [form.format(**fields) for fields in rows] * (40 // distinct)
    judge = BUILT_IN[choose_scorer(known)](known)
    for fields in rows:
        expected = form.format(**fields)
        assert judge(expected, expected).value == 1
        for name, value in random_fields(generator).items():
            changed = form.format(**fields | {name: value})
            if changed != expected:
                assert judge(changed, expected).value < 1, changed


@pytest.mark.parametrize("name", ["label", "number", "text"])
def test_denying_an_answer_or_hedging_it_loses_its_score(name):
    generator = random.Random(0)
    field = "n" if name == "number" else "word"
    known = [str(random_fields(generator)[field]) for _ in range(30)]
    judge = BUILT_IN[name](known)
    for expected in known:
        other = generator.choice([answer for answer in known if answer != expected])
        for form in ("It is {0}.", "**{0}**", "Answer: {0}"):
            assert judge(form.format(expected), expected).value == 1
        for form in (
            "It is not {0}.",
            "It isn't **{0}**",
            "{0} or {1}",
            "{1}, {0}",
            "{1}, not {0}",
        ):
            assert judge(form.format(expected, other), expected).value == 0, form


@pytest.mark.parametrize("name", BUILT_IN)
def test_any_text_can_be_scored_and_equals_itself(name):
    generator = random.Random(0)
    pieces = [
        *"015 .,:-/$%*`'\"\n{}[]();\\",
        "not ",
        "####",
        r"\boxed{",
        "answer is ",
        "SELECT ",
        "是",
    ]
    texts = ["a" + "".join(generator.choices(pieces, k=8)) + "1" for _ in range(300)]
    judge = BUILT_IN[name](texts[:20])
    for answer, expected in zip(texts, reversed(texts), strict=True):
        assert 0 <= judge(answer, expected).value <= 1
        assert judge(expected, expected).value == 1, expected
