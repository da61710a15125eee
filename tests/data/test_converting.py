"""`check --data FILE --write DIR`: from a file as people have it, to a folder that trains."""

import csv
import io
import json
import random
from pathlib import Path

import pytest

from mlx_report.cli import main
from mlx_report.data.conversion import data_file
from tests.support.checking import all_rows, exchanges, list_problems, problem_kinds, read_splits
from tests.support.processes import lora
from tests.support.tiny import chat, write_rows

PAIRS = [(f'Is "{n}", or;\t{n}\ncafé?', f"00{n}") for n in range(20)]


def to_csv(rows, delimiter=",", header=("Question", "Answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header, *rows] if header else rows)
    return text.getvalue()


def to_jsonl(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def map_pairs(make):
    return [make(*pair) for pair in PAIRS]


def make_sharegpt_row(q, a):
    return {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]}


def make_row_with_parts(q, a):
    turns = {"Human": q, "model": a}
    parts = [{"role": r, "content": [{"type": "text", "text": t}]} for r, t in turns.items()]
    return {"messages": parts}


ALPACA = map_pairs(lambda q, a: {"instruction": q, "input": "", "output": a})
FILES = {
    "plain.csv": to_csv(PAIRS).encode(),
    "excel.csv": to_csv(PAIRS, ";").encode("utf-8-sig"),
    "hint.csv": ("sep=;\r\n" + to_csv(PAIRS, ";")).encode(),
    "unicode.txt": to_csv(PAIRS, "\t").encode("utf-16"),
    "old-mac.tsv": to_csv(PAIRS, "\t").replace("\r\n", "\r").encode(),
    "padded.csv": to_csv(
        [("", "", ""), *((*p, "") for p in PAIRS)], ",", (" Q ", "A", "")
    ).encode(),
    "joined.csv": (to_csv(PAIRS[:9]) + "\ufeff" + to_csv(PAIRS[9:])).encode(),
    "array.json": json.dumps(ALPACA, indent=2).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ALPACA}).encode(),
    "array.jsonl": json.dumps(ALPACA).encode(),
    "commas.jsonl": to_jsonl(ALPACA).replace("}\n", "},\n").encode(),
    "lines.json": to_jsonl(ALPACA).encode(),
    "alpaca.jsonl": to_jsonl(ALPACA).encode(),
    "sharegpt.jsonl": to_jsonl(map_pairs(make_sharegpt_row)).encode(),
    "pandas.json": json.dumps(
        {key: {n: pair[index] for n, pair in enumerate(PAIRS)} for index, key in enumerate("qa")}
    ).encode(),
    "chats.jsonl": to_jsonl(map_pairs(lambda q, a: chat(q, a)["messages"])).encode(),
    "gemini.jsonl": to_jsonl(
        map_pairs(
            lambda q, a: {
                "contents": [
                    {"role": "user", "parts": [q]},
                    {"role": "model", "parts": [{"text": a}]},
                ]
            }
        )
    ).encode(),
    "parts.json": json.dumps(map_pairs(make_row_with_parts)).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_the_suggested_command_converts_each_format(name, check, monkeypatch):
    monkeypatch.setattr(data_file, "_CHUNK_SIZE", 50)
    Path(name).write_bytes(FILES[name])
    code, result = check(data=name)
    (problem,) = result["problems"]
    assert code == 1
    assert problem["kind"] == "needs_conversion"
    assert main(problem["actions"][0][1:]) == 0
    assert exchanges() == sorted(PAIRS)
    assert read_splits().keys() == {"train", "valid", "test"}
    assert list_problems(check(data="clean")) == []


def test_the_copy_trains_and_the_launcher_converts_nothing(check, tiny_args):
    Path("rows.csv").write_text(to_csv(PAIRS))
    assert "check --write DIR" in lora(*tiny_args, "--data", "rows.csv", code=2).output
    check("--write", "clean", data="rows.csv")
    assert "Verdict" in lora(*tiny_args, "--data", "clean").output


@pytest.mark.parametrize(
    ("record", "contents"),
    [
        ({"instruction": "Sum {}", "input": "1 2", "output": 3}, ("Sum 0\n\n1 2", "3")),
        ({"system": "Be kind", "prompt": "{}", "response": "ok"}, ("Be kind", "0", "ok")),
        ({"input": "{}", "output": {"é": [1, None]}}, ("0", '{"é": [1, null]}')),
        (
            {"instruction": "Translate {}", "input": "late", "output": "b"},
            ("Translate 0\n\nlate", "b"),
        ),
        (
            {"q": "{}", "a": [{"speaker": "Bo", "text": "hi"}]},
            ("0", '[{"speaker": "Bo", "text": "hi"}]'),
        ),
        ({"q": "{}", "a": [{"text": "Bo"}]}, ("0", '[{"text": "Bo"}]')),
        ({"dialogue": "Bo: {}", "summary": "b"}, ("Bo: 0", "b")),
        (
            {"prompt": chat("q", "")["messages"][:1], "context": "{}", "output": "b"},
            ("q\n\n0", "b"),
        ),
        ({"system": [{"text": "Hi"}], "q": "{}", "a": "b"}, ("Hi", "0", "b")),
        ({"text": "note {}", "label": 7}, ("note 0", "7")),
        ({"instruction": "{}", "output": "b", "history": [["q", "a"]]}, ("q", "a", "0", "b")),
    ],
)
def test_every_part_of_a_record_reaches_its_row(record, contents, check):
    def make_record(n):
        return {k: v.format(n) if isinstance(v, str) else v for k, v in record.items()}

    write_rows(train=map(make_record, range(10)))
    assert "unused_columns" not in problem_kinds(check("--write", "clean"))
    assert exchanges()[0] == contents


def test_a_feature_name_in_the_yaml_does_not_lose_the_input(check):
    Path("c.yaml").write_text("prompt_feature: instruction\ncompletion_feature: output")
    write_rows(train=[{"instruction": "Cut", "input": f"{n}", "output": "x"} for n in range(12)])
    assert "unread_field" in problem_kinds(check("-c", "c.yaml", "--write", "clean"))
    assert exchanges()[0] == ("Cut\n\n0", "x")
    assert len(exchanges()) == 12
    assert list_problems(check("-c", "c.yaml", data="clean")) == []


def test_unknown_columns_are_listed_and_an_unused_one_is_reported(tiny, check, capsys):
    rows = [(n, f"land {n}", "east", f"L{n}") for n in range(12)]
    Path("codes.csv").write_text(
        "Codes of 2020,,,\n" + to_csv(rows, ",", "id name side code".split())
    )
    (problem,) = check(data="codes.csv").report["problems"]
    assert "'id', 'name', 'side', 'code'" in problem["message"]
    command = ["check", "--model", str(tiny / "model"), "--data", "codes.csv", "--write", "clean"]
    for flags in ([], ["--prompt-column", "nam", "--answer-column", "code"]):
        assert main([*command, *flags]) == 2
        assert "'side'" in capsys.readouterr().err
    flags = "--prompt-column name --prompt-column Side --answer-column code --write clean".split()
    unused, title = check(*flags, data="codes.csv").report["problems"]
    assert unused["message"].endswith("'id'.")
    assert "line 1," in title["message"]
    assert exchanges()[0] == ("land 0\n\neast", "L0")


def test_the_error_names_the_selected_column_that_is_missing(check):
    Path("rows.csv").write_text(to_csv(PAIRS, ",", ("v1", "v2")))
    result = check("--prompt-column", "V1", "--answer-column", "v3", data="rows.csv")
    (problem,) = result.report["problems"]
    assert "no column 'v3';" in problem["message"]


@pytest.mark.parametrize(("prompt", "answer"), [("IN", "OUT"), ("1", "2")])
def test_a_file_with_no_delimiter_is_not_offered_a_choice_of_columns(prompt, answer, check):
    Path("rows.txt").write_text("".join(f"IN: walk {n} OUT: WALK {n}\n" for n in range(20)))
    result = check("--prompt-column", prompt, "--answer-column", answer, data="rows.txt")
    (problem,) = result.report["problems"]
    assert "only one column" in problem["message"]


def test_a_table_with_no_header_and_stray_quotes_loses_no_row(check):
    texts = ['"Hi, she said', '"so" what', *(f"note {n}" for n in range(10))]
    Path("sms.tsv").write_text("".join(f"{n}\t{text}\n" for n, text in enumerate(texts)))
    check("--prompt-column", "2", "--answer-column", "1", "--write", "clean", data="sms.tsv")
    assert exchanges() == sorted((text, str(n)) for n, text in enumerate(texts))


def test_bad_rows_are_reported_with_their_lines_in_the_original_file(check):
    Path("rows.csv").write_text(to_csv([*PAIRS, ("a", "b", "c"), ("why", ""), ("", "so")]))
    result = check("--write", "clean", data="rows.csv")
    kinds_by_line = {"unreadable": 42, "empty_answer": 43, "null_prompt": 44}
    assert list_problems(result) == [(kind, "rows", [line]) for kind, line in kinds_by_line.items()]
    assert result.report["left_out"] == dict.fromkeys(kinds_by_line, 1)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", 'q,a\n1,2\n"open,3\n4,5\n', "line 3: a quote"),
        ("a.json", '[\n{"q": 1, "a": 2},\n{"q": }]', "line 3: it is not valid JSON"),
        ("a.json", '[{"q": 1, "a": 2},', "truncated"),
        ("a.xls", "PK", "Save it as CSV"),
        ("a.csv", "", "no rows"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(name, text, cause, tiny, capsys):
    Path(name).write_text(text)
    assert main(["check", "--model", str(tiny / "model"), "--data", name, "--write", "clean"]) == 2
    assert cause in capsys.readouterr().err
    assert not Path("clean").exists()


def test_an_existing_test_file_is_kept_and_a_sorted_table_is_shuffled(check):
    sizes = {"common": 150, "usual": 40, "rare": 3}
    rows = [(f"{label} {n}", label) for label, size in sizes.items() for n in range(size)]
    Path("data").mkdir()
    Path("data/train.csv").write_text(to_csv(rows, header=("text", "category")))
    check("--write", "one", data="data/train.csv")
    labels = {k: [r["messages"][1]["content"] for r in v] for k, v in read_splits("one").items()}
    assert {*labels["train"]} == {*sizes}
    assert 10 <= len(labels["valid"]) <= 29
    assert 10 <= len(labels["test"]) <= 29
    assert labels["train"] != sorted(labels["train"], key=list(sizes).index)
    Path("data/test.csv").write_text(to_csv(PAIRS, header=("text", "category")))
    check("--write", "two")
    assert read_splits("two")["test"] == [chat(*pair) for pair in PAIRS]


@pytest.mark.parametrize("seed", range(30))
def test_repeated_prompts_give_a_copy_without_leaks_that_is_mostly_training_rows(seed, check):
    rng = random.Random(seed)
    count = rng.choice([60, 120])
    prompts = rng.choice([1, 2, 4, 6, 10, 30, 500])
    systems = rng.choice([[None], ["Be brief.", "Be kind."]])
    rows = [
        chat(f"ask {rng.randrange(prompts)}", f"say {rng.randrange(99)}", rng.choice(systems))
        for _ in range(count)
    ]
    write_rows(train=rows)
    sizes = check("--write", "clean").report["written"]
    assert list_problems(check(data="clean")) == []
    assert sum(sizes.values()) == len({json.dumps(row) for row in rows})
    assert sizes["train"] >= 0.6 * sum(sizes.values())
    assert sizes["valid"]
    assert sizes["test"]
    if prompts >= 30:
        prompts_by_split = [
            {str(row["messages"][:-1]) for row in split} for split in read_splits().values()
        ]
        assert sum(map(len, prompts_by_split)) == len(set().union(*prompts_by_split))


def test_chats_with_the_same_opening_stay_in_one_split(check):
    openings = [chat(f"Hello {n % 20}", "Hi")["messages"] for n in range(60)]
    write_rows(
        train=[{"messages": o + chat(f"{n}", f"b{n}")["messages"]} for n, o in enumerate(openings)]
    )
    check("--mask-prompt", "--write", "clean")
    openings_by_split = [
        {row["messages"][0]["content"] for row in split} for split in read_splits().values()
    ]
    assert sum(map(len, openings_by_split)) == 20
    assert list_problems(check("--mask-prompt", data="clean")) == []


@pytest.mark.parametrize(
    ("name", "line", "pair"),
    [
        ("a.csv", "Kostet {0}?;{0},50 Euro", ("Kostet 0?", "0,50 Euro")),
        ("a.csv", '{0},"    y = {0}\n    return y\n"', ("0", "    y = 0\n    return y\n")),
        ("a.tsv", '{0}\t"Song {0}"', ("0", '"Song 0"')),
        ("a.tsv", '{0}\t"a, {0}"', ("0", "a, 0")),
        ("a.tsv", '0{0}\t"Hello\n1{0}\t6 foot 2"', ("00", '"Hello')),
    ],
)
def test_delimiters_and_quotes_in_cells_are_read_correctly(name, line, pair, check):
    Path(name).write_text("".join(f"{line.format(n)}\n" for n in range(10)))
    check("--prompt-column", "1", "--answer-column", "2", "--write", "clean", data=name)
    assert exchanges()[0] == pair


@pytest.mark.parametrize(
    ("header", "taken"), [("question,A,B,correct", None), ("user,text,id,label", ("1", "3"))]
)
def test_an_ambiguous_column_name_is_not_chosen(header, taken, check):
    Path("a.csv").write_text(f"{header}\n" + "".join(f"0{n},1{n},2{n},3{n}\n" for n in range(10)))
    actions = check(data="a.csv").report["problems"][0]["actions"]
    if taken is None:
        assert not actions
        return
    assert actions
    check("--write", "clean", data="a.csv")
    assert tuple(text[0] for text in exchanges()[0]) == taken


def test_tool_call_arguments_under_another_key_are_kept(check):
    calls = [{"name": "stock", "args": {"item": n}} for n in range(10)]
    turns = [{"role": "assistant", "tool_calls": [call]} for call in calls]
    write_rows(
        train=[{"conversations": [{"role": "user", "content": "a"}, turn]} for turn in turns]
    )
    check("--write", "clean")
    written = [row["messages"][1]["tool_calls"][0]["function"] for row in all_rows()]
    assert sorted(call["arguments"]["item"] for call in written) == list(range(10))


def test_chats_that_all_open_with_one_greeting_are_held_out_too(check):
    opening = chat("hi", "Hello!")["messages"]
    write_rows(train=[{"messages": opening + chat(f"{n}", f"b{n}")["messages"]} for n in range(60)])
    assert check("--mask-prompt", "--write", "clean").report["written"] == {
        "train": 53,
        "valid": 4,
        "test": 4,
    }
    assert list_problems(check("--mask-prompt", data="clean")) == []
