"""`check --write` copies every row and cell unchanged, or reports it."""

import csv
import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import mlx_report
from mlx_report.data.conversion.clean_copy import all_or_nothing
from mlx_report.data.inspection import has_placeholder
from mlx_report.utils.messages import UsageError
from tests.support.checking import (
    all_rows,
    exchanges,
    list_problems,
    problem_kinds,
    read_splits,
    write_table,
)
from tests.support.tiny import chat, write_rows

PLAIN = [(f"question {n}?", f"answer {n}") for n in range(20)]
HEADER = ("question", "answer")
WRITE = ("--write", "clean")


@pytest.mark.parametrize("flags", [(), ("--mask-prompt",)])
@pytest.mark.parametrize(
    "text", ["Subject: offer {0}\nBody: text {0}", "Question: {0}?\nAnswer: yes", "{0} => b"]
)
def test_a_label_column_is_the_answer_whatever_headings_the_text_has(text, flags, check):
    rows = [(text.format(n), ("spam", "ham")[n % 2]) for n in range(20)]
    write_table("mail.csv", ("text", "label"), *rows)
    check(*flags, *WRITE, data="mail.csv")
    assert exchanges() == sorted(rows)


def test_a_formatted_example_keeps_its_category_as_metadata(check):
    rows = [{"text": f"Say {n}\n### Response:\n{n}!", "category": "qa"} for n in range(12)]
    write_rows(train=rows)
    assert list_problems(check(*WRITE)) == []
    assert sorted(all_rows(), key=str) == sorted(rows, key=str)


@pytest.mark.parametrize(
    ("pair", "kind"),
    [
        (("complete: def f(x):", "    return x + 1"), "outer_spaces"),
        (("Once upon a ", "time\t"), "outer_spaces"),
        (("Show a prompt", "Write [INST] hello [/INST] and then the reply"), None),
        (("Fix this: <|user|> hi <|assistant|> hello. Why does it loop?", "Add an end."), None),
        (("[INST] is whose marker?", "Mistral's"), None),
        (("Join the files", "one\n\ufefftwo"), None),
        (("Strike it", "<s>it</s>"), None),
        (("What ends a turn?", "The token <eos> ends it"), "special_token"),
        (("What is <eos>", "<eos>"), "special_token"),
    ],
)
def test_a_cell_is_copied_as_it_is(pair, kind, check):
    write_table("a.csv", HEADER, *PLAIN, pair)
    result = check("--mask-prompt", *WRITE, data="a.csv")
    assert exchanges() == sorted([*PLAIN, pair])
    assert list_problems(result) == ([(kind, "a", [22])] if kind else [])


def test_whitespace_in_an_unused_column_is_kept_without_a_note(check):
    write_table("a.csv", [*HEADER, "source"], *([*pair, " web "] for pair in PLAIN))
    result = check("--mask-prompt", *WRITE, data="a.csv")
    assert [problem[0] for problem in list_problems(result)] == ["unused_columns"]
    assert {row["source"] for row in all_rows()} == {" web "}


def test_rows_that_differ_in_case_or_indentation_are_all_kept(check):
    rows = [
        *PLAIN,
        ("echo abc", "abc"),
        ("echo ABC", "ABC"),
        ("Run:\nif x:\n  a\n  b", "if x:\n  a\n  b"),
        ("Run:\nif x:\n  a\nb", "if x:\n  a\nb"),
    ]
    write_table("a.csv", HEADER, *rows, rows[0])
    result = check("--mask-prompt", *WRITE, data="a.csv")
    assert exchanges() == sorted(rows)
    assert result.report["left_out"] == {"duplicate": 1}


def test_a_context_follows_the_text_and_does_not_replace_it(check):
    rows = [(f"reply {n}", f"thread {n}", ("rude", "kind")[n % 2]) for n in range(20)]
    write_table("a.csv", ("comment", "context", "label"), *rows)
    check("--mask-prompt", *WRITE, data="a.csv")
    assert exchanges() == sorted((f"{text}\n\n{context}", label) for text, context, label in rows)


@pytest.mark.parametrize("value", ["text", "chat"])
def test_a_cell_with_a_known_name_does_not_make_its_row_the_header(value, tiny):
    rows = [(f"ticket {n}", value if n == 5 else "phone", f"fix {n}") for n in range(20)]
    write_table("a.csv", ("ticket", "channel", "resolution"), *rows)
    with pytest.raises(UsageError, match="'ticket', 'channel'"):
        mlx_report.check(model=str(tiny / "model"), data="a.csv", write="clean")


@pytest.mark.parametrize(
    "marks",
    [
        {"label": "travel", "kto_tag": False},
        {"label": 1, "desirable": "false"},
        {"label": "Undesirable"},
    ],
)
def test_any_mark_can_make_an_answer_undesirable(marks, check):
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in PLAIN]
    write_rows(train=[*rows, {"prompt": "Help?", "completion": "Go away.", **marks}])
    check(*WRITE)
    assert sorted(all_rows(), key=str) == sorted(rows, key=str)


def test_an_answer_of_objects_with_the_type_text_stays_json(check):
    answer = [{"type": "text", "text": "Total", "box": [0, 0, 9, 9]}]
    write_rows(train=[{"instruction": f"page {n}", "output": answer} for n in range(20)])
    check(*WRITE)
    assert {text for _, text in exchanges()} == {json.dumps(answer)}


@pytest.mark.parametrize("delimiter", ",;\t")
def test_random_cells_survive(delimiter, check):
    rng = random.Random(0)
    parts = [" ", "  ", "\n", '"', ",", ";", "\t", "é", "[INST]", "<|user|>", "A:", "0", "null"]

    def cell(n):
        before, after = ("".join(rng.choices(parts, k=3)) for _ in range(2))
        return f"{before}w{n}{after}"

    rows = [(cell(n), cell(n)) for n in range(100)]
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([HEADER, *rows])
    check(*WRITE, data="a.csv")
    assert exchanges() == sorted(rows)


def test_removed_markers_are_reported_and_indentation_stays(check):
    write_table("a.csv", HEADER, *PLAIN, ("[INST] Go on [/INST]", "    pass</s>"))
    result = check(*WRITE, data="a.csv")
    assert list_problems(result) == [("already_templated", "a", [22]), ("outer_spaces", "a", [22])]
    assert ("Go on", "    pass") in exchanges()


def test_a_text_row_that_becomes_a_chat_keeps_its_whole_answer(check):
    answer = "    x = '[INST]'\n    return x"
    write_rows(train=[{"text": f"Task {n}\n### Response:\n{answer}"} for n in range(12)])
    assert check("--mask-prompt", *WRITE).report["answer_after"] == "### Response:"
    assert {row[1] for row in exchanges()} == {answer}


def test_a_templated_text_is_not_cut_at_markers_that_it_quotes(check):
    form = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>"
    pairs = [(f"Is [INST] {q} [/INST] right?", a) for q, a in PLAIN]
    write_rows(train=[{"text": form.format(*pair)} for pair in pairs])
    check("--mask-prompt", *WRITE)
    assert exchanges() == sorted(pairs)


def test_a_text_that_contains_its_answer_column_stays_text(check):
    rows = [{"text": f"Q: {n} + 1?\nA: It is {n + 1}.", "answer": n + 1} for n in range(12)]
    write_rows(train=rows)
    assert list_problems(check(*WRITE)) == []
    assert sorted(all_rows(), key=str) == sorted(rows, key=str)


@pytest.mark.parametrize("token", ["<|endoftext|>", "<|fin|>"])
def test_another_end_token_is_reported_and_removed(token, tiny, check):
    from tokenizers import Tokenizer

    shutil.copytree(tiny / "model", "model")
    tokenizer = Tokenizer.from_file("model/tokenizer.json")
    tokenizer.add_special_tokens([token])
    tokenizer.save("model/tokenizer.json")
    write_rows(train=[{"prompt": q, "completion": a + token} for q, a in PLAIN])
    assert problem_kinds(check(*WRITE, model="model")) == {"already_templated"}
    assert exchanges() == sorted(PLAIN)


def test_an_input_is_kept_though_its_prompt_contains_it(check):
    words = ["the", "word", "or", *(f"w{n}" for n in range(9))]
    rows = [("Translate the word.", word, "x") for word in words]
    write_table("a.csv", ("prompt", "input", "output"), *rows)
    check(*WRITE, data="a.csv")
    assert exchanges() == sorted((f"Translate the word.\n\n{word}", "x") for word in words)


def test_completions_whose_prompts_hold_their_context_are_not_changed(check):
    rows = [
        {"prompt": f"Doc {n}. Why?", "context": f"Doc {n}.", "completion": "x"} for n in "abcde"
    ]
    write_rows(train=rows)
    check(*WRITE)
    assert sorted(all_rows(), key=str) == rows


def test_other_columns_are_metadata_that_plain_mlx_lm_ignores(tiny, check):
    from mlx_lm.tuner.datasets import load_local_dataset
    from mlx_lm.utils import load_tokenizer

    header = ("ask", "say", "topic", "prompt", "completion", "context", "original_prompt")
    write_table("a.csv", header, *((q, a, q[-2].strip("3"), "p", "c", "x", "o") for q, a in PLAIN))
    result = check("--prompt-column", "ask", "--answer-column", "say", *WRITE, data="a.csv")
    assert problem_kinds(result) == {"unused_columns"}
    assert result.report["copy_problems"] == []
    row = next(row for row in all_rows() if row["messages"] == chat(*PLAIN[3])["messages"])
    assert row == chat(*PLAIN[3]) | {
        "topic": None,
        "original_original_prompt": "p",
        "original_completion": "c",
        "original_context": "x",
        "original_prompt": "o",
    }
    tokenizer = load_tokenizer(tiny / "model")
    train, _, _ = load_local_dataset(Path("clean"), tokenizer, SimpleNamespace(mask_prompt=True))
    tokens, masked = train.process(train[0])
    assert tokenizer.decode(tokens[masked:]).startswith("answer ")


def test_rows_from_the_hub_keep_their_other_columns(check, monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    write_rows("hub", train=[{"x": q, "y": a, "answer": "other"} for q, a in PLAIN])
    Path("c.yaml").write_text("hf_dataset: {path: hub, prompt_feature: x, completion_feature: y}")
    check("-c", "c.yaml", *WRITE)
    assert {"prompt": "question 0?", "completion": "answer 0", "answer": "other"} in all_rows()


def test_each_file_is_read_or_reported(check):
    for name in ("train", "train2", "dev", "val", "more/train"):
        write_table(f"raw/{name}.csv", HEADER, *((f"{name} {q}", a) for q, a in PLAIN))
    result = check(*WRITE, data="raw")
    assert {row[0].split()[0] for row in exchanges()} == {"train", "dev"}
    assert list_problems(result) == [
        ("unread_file", name, []) for name in ("more", "train2", "val")
    ]


def test_lines_that_a_stray_quote_joins_are_reported(check):
    rows = [HEADER, *PLAIN[:5], ('"Open', "x"), *PLAIN[5:9], ('a disk of 5"', "y"), *PLAIN[9:]]
    Path("a.csv").write_text("".join(f"{q},{a}\n" for q, a in rows))
    assert list_problems(check(*WRITE, data="a.csv")) == [("merged_lines", "a", list(range(7, 13)))]


@pytest.mark.parametrize(
    ("line", "kind", "pair"),
    [
        ("question,answer,id", "repeated_header", None),
        ("so,short", "short_row", ("so", "short")),
        ('"two\r\nlines",b,', "line_endings", ("two\nlines", "b")),
    ],
)
def test_changes_made_while_reading_a_table_are_reported(line, kind, pair, check):
    text = "question,answer,id\n" + "".join(f"{q},{a},\n" for q, a in PLAIN) + line
    Path("a.csv").write_bytes(text.encode())
    assert list_problems(check(*WRITE, data="a.csv")) == [(kind, "a", [22])]
    expected = [*PLAIN, pair] if pair else PLAIN
    assert exchanges() == sorted(expected)


def test_spaces_after_each_comma_belong_to_the_delimiter(check):
    Path("a.csv").write_text("".join(f'{q}, "{a}"\n' for q, a in [HEADER, *PLAIN]))
    assert problem_kinds(check(*WRITE, data="a.csv")) == {"spaced_delimiter"}
    assert exchanges() == sorted(PLAIN)


def test_a_row_that_becomes_too_long_when_converted_is_reported(check):
    rows = [{"prompt": q, "completion": a, "input": "!"} for q, a in PLAIN]
    write_rows(train=[*rows, {"prompt": "p", "completion": "c", "input": "long " * 20}])
    assert ("no_target", "train", [21]) in list_problems(
        check("--mask-prompt", "--max-seq-length", "48", *WRITE)
    )


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [("label", True, False), ("label", "TRUE", "False"), ("kto_tag", 1, False)],
)
def test_answers_marked_undesirable_are_reported_and_dropped(key, good, bad, check):
    rows = [chat(*pair) | {key: good} for pair in PLAIN]
    write_rows(train=[*rows, chat("Hi", "Go away.") | {key: bad}])
    assert list_problems(check(*WRITE)) == [("undesirable", "train", [21])]
    assert exchanges() == sorted(PLAIN)


@pytest.mark.parametrize(
    ("answer", "label", "expected"),
    [
        (str, lambda n: n % 2, {"maybe_undesirable"}),
        (lambda n: "ny"[n % 2], lambda n: bool(n % 2), {"maybe_undesirable"}),
        (lambda n: "ny"[n % 2], lambda n: n % 2, set()),
        (str, lambda n: n % 5, set()),
    ],
)
def test_a_label_that_may_be_a_class_drops_no_row(answer, label, expected, check):
    write_rows(train=[chat(f"case {n}", answer(n)) | {"label": label(n)} for n in range(20)])
    assert problem_kinds(check(*WRITE)) == expected
    assert len(all_rows()) == 20


def test_a_turn_of_weight_zero_is_never_learned(check):
    turns = [*chat("Hi", "Go away.")["messages"], *chat("Please", "Sorry.")["messages"]]
    turns[1]["weight"] = 0
    write_rows(train=[*(chat(*pair) for pair in PLAIN), {"messages": turns}])
    assert list_problems(check(*WRITE)) == [("zero_weight", "train", [21])]
    assert exchanges() == sorted(PLAIN)
    assert list_problems(check("--mask-prompt", "--write", "masked")) == []


def make_message(role, text):
    return {"from": role, "value": text}


@pytest.mark.parametrize("flags", [(), ("--train-mode", "dpo")])
@pytest.mark.parametrize(
    "pair",
    [
        lambda q, a: {
            "conversations": [make_message("human", q)],
            "chosen": make_message("gpt", a),
            "rejected": make_message("gpt", "no, not at all"),
        },
        lambda q, a: {"question": q, "chosen": a, "rejected": "no, not at all"},
        lambda q, a: {
            "chosen": chat(q, a)["messages"],
            "rejected": chat(q, "no, not at all")["messages"],
        },
    ],
)
def test_preference_pairs_in_other_formats_are_converted(pair, flags, check):
    write_rows(train=[pair(q, a) | {"id": q} for q, a in PLAIN])
    assert check(*flags, *WRITE).exit_code == 0
    expected = [{"prompt": q, "chosen": a, "rejected": "no, not at all", "id": q} for q, a in PLAIN]
    assert sorted(all_rows(), key=str) == sorted(expected, key=str)


def test_pairs_of_several_turns_are_refused_and_not_cut(check):
    start = chat("Hi", "Hello")["messages"]
    rows = [
        {"conversations": [*start, make_message("human", q)], "chosen": a, "rejected": "no"}
        for q, a in PLAIN
    ]
    write_rows(train=rows)
    code, result = check(*WRITE)
    assert code == 1
    assert result["written"] is None
    assert any("multi-turn" in problem["message"] for problem in result["problems"])
    assert "--write" not in json.dumps(result)


def test_the_problems_reported_for_the_copy_match_a_check_of_it(tiny, check, capsys):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": {}}}]}
    rows = [{"messages": [{"role": "user", "content": q}, call]} for q, _ in PLAIN]
    write_rows(train=[row | {"tools": json.dumps([{"name": "tide"}])} for row in rows])
    checked = mlx_report.check(model=tiny / "model", data="data", write="clean")
    checked.show()
    assert "copy: 1 problem would harm" in capsys.readouterr().out
    copy = check(data="clean")
    assert problem_kinds(copy) == {"dropped_tool_call"}
    assert checked.as_json()["copy_problems"] == copy.report["problems"]


@pytest.mark.parametrize(
    "text",
    [
        "I am {{bot_name}}.",
        "Hi {{ Order Number }}",
        "Dear {name},",
        "Hi ${USER}",
        "Dear [Your Name],",
        "From <COMPANY_NAME>",
        "Hi %FIRST_NAME%",
        "Hi %(name)s",
        "See [insert link]",
        "Hi <<name>>",
        "Hi [NAME]",
    ],
)
def test_a_placeholder_is_found(text):
    assert has_placeholder(text)


@pytest.mark.parametrize(
    "text",
    [
        '{"name": {"a": 1}}',
        'print(f"{name}")',
        r"\frac{abc}{2}",
        "See [1] and [link](a)",
        "<name>Bo</name>",
        "[ERROR] disk",
        "the set {a, b}",
        "def __init__",
        "5% of 20%",
    ],
)
def test_code_and_citations_are_no_placeholders(text):
    assert not has_placeholder(text)


def test_rows_with_placeholders_are_reported_and_kept(check):
    write_rows(train=[*(chat(*pair) for pair in PLAIN), chat("Who?", "I am {{bot}}.")])
    assert list_problems(check(*WRITE)) == [("placeholder", "train", [21])]
    assert len(all_rows()) == 21


def test_a_path_through_a_missing_folder_overwrites_nothing(tiny):
    write_rows(train=[chat(*pair) for pair in PLAIN])
    write_rows("keep", train=["precious"])
    with pytest.raises(UsageError, match="not an empty folder"):
        mlx_report.check(model=tiny / "model", data="data", write="missing/../keep")
    assert Path("keep/train.jsonl").read_text() == "precious\n"
    assert mlx_report.check(model=tiny / "model", data="data", write="missing/../clean").ok
    assert read_splits()["train"]
    assert not Path("missing").exists()


def test_the_later_of_two_writers_is_refused_and_removes_nothing():
    with pytest.raises(UsageError, match="not an empty folder"), all_or_nothing(Path("a")) as slow:
        write_rows(slow, train=["slow"], valid=["slow"])
        with all_or_nothing(Path("a")) as fast:
            write_rows(fast, train=["fast"])
    assert {path.name: path.read_text() for path in Path("a").iterdir()} == {
        "train.jsonl": "fast\n"
    }


def map_openings_to_splits(folder):
    return {
        json.dumps(row["messages"][:2] if "system" in str(row) else row["messages"][0]): name
        for name, rows in read_splits(folder).items()
        for row in rows
    }


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--mask-prompt",)])
@pytest.mark.parametrize(
    "row",
    [
        lambda n, answer: chat(f"case {n}", answer),
        lambda n, answer: chat("Classify it", answer, system=f"case {n}"),
        lambda n, answer: {
            "messages": chat(f"case {n}", answer)["messages"] + chat("Sure?", "Yes")["messages"]
        },
    ],
)
def test_a_prompt_stays_in_its_split(row, flags, check):
    rng = random.Random(0)
    write_rows("v1", train=[row(n, rng.choice("abc")) for n in range(150)])
    later = [row(n, rng.choice(["a", "b", "d", f"rare {n}"])) for n in range(20, 260)]
    write_rows("v2", train=rng.sample(later, len(later)))
    for version in ("v1", "v2"):
        check(*flags, "--write", f"{version}-copy", data=version)
    before = map_openings_to_splits("v1-copy")
    after = map_openings_to_splits("v2-copy")
    shared = before.keys() & after.keys()
    assert {before[prompt] for prompt in shared} == {"train", "valid", "test"}
    assert [prompt for prompt in shared if before[prompt] != after[prompt]] == []


def test_a_label_that_is_only_held_out_is_reported(check):
    rows = [chat(f"case {n}", "ab"[n % 2]) for n in range(100)]
    write_rows(train=rows)
    check("--write", "first")
    line = rows.index(read_splits("first")["test"][0]) + 1
    rows[line - 1]["messages"][1]["content"] = "rare"
    write_rows(train=rows)
    assert list_problems(check(*WRITE)) == [("untrained_label", "train", [line])]


def test_chats_with_the_same_last_exchange_stay_in_one_split(check):
    endings = [chat(f"What does plan {n} cost?", f"It costs {n} dollars.") for n in range(50)]
    openings = [chat(f"Hello from {n}", "Hi") for n in range(100)]
    chats = [
        opening["messages"] + endings[n // 2]["messages"] for n, opening in enumerate(openings)
    ]
    write_rows(train=[{"messages": turns} for turns in chats])
    assert check(*WRITE).report["copy_problems"] == []
    prompts_by_split = [
        {row["messages"][2]["content"] for row in rows} for rows in read_splits().values()
    ]
    assert len(prompts_by_split) == 3
    assert sum(map(len, prompts_by_split)) == 50
