"""`mlx_report check`, on data with known faults."""

import json
import shutil
from pathlib import Path

import pytest

from mlx_report.cli import main
from tests.support.checking import list_problems, problem_kinds, read_splits
from tests.support.tiny import chat, write_rows

VALID_ROWS = [chat(f"{n} plus 1", f"is {n + 1}") for n in range(12)]
HELD_OUT = [chat(f"{n} plus 2", f"is {n + 2}") for n in range(4)]


def test_clean_data_has_no_problems_and_correct_statistics(tiny, check, cli):
    write_rows(train=[chat("a" * n, "bb") for n in range(1, 11)])
    code, result = check("--mask-prompt")
    assert code == 0
    assert result["problems"] == []
    train = result["splits"]["train"]  # "Q: ", the prompt, "\nA: ", "bb" and the end
    assert train["lengths"]["median"] == 16
    assert train["lengths"]["max"] == 20
    assert result["fitting_length"] == 20
    assert train["learned_share"] == 30 / sum(range(11, 21))
    output = cli("check", "--model", tiny / "model", "--data", "data", "--mask-prompt")
    assert "Q: a\nA: ⟦bb<eos>⟧" in output
    assert output.endswith("No problems.\n")


def test_the_learned_tokens_are_coloured_on_a_terminal(tiny, cli, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    write_rows(train=[chat("\x1b[2J", "[red]b"), *VALID_ROWS])
    output = cli("check", "--model", tiny / "model", "--data", "data", "--mask-prompt")
    assert "Q: \\x1b[2J\nA: \x1b[1;32m⟦[red]b<eos>⟧" in output


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        *[(bad, "unreadable") for bad in ('{"messages": [', "[1]", '"text"', {"Messages": []})],
        *[({"messages": bad}, "unreadable") for bad in ([], "hi", [{"content": "no role"}])],
        *[(chat("why", empty), "empty_answer") for empty in ("", " \n", None, float("nan"))],
        ({"messages": [{"role": "user", "content": "alone"}]}, "empty_answer"),
        (chat("q" * 41, "a"), "no_target"),
        (chat("q" * 40, "a"), "truncated"),
        (chat("3 plus 1", "is 4"), "duplicate"),
    ],
)
def test_a_bad_row_is_reported_with_its_line_number(row, kind, check):
    write_rows(train=[*VALID_ROWS[:6], row, *VALID_ROWS[6:]], valid=HELD_OUT)
    result = check("--mask-prompt", "--max-seq-length", "48")
    assert list_problems(result) == [(kind, "train", [7])]
    assert result.exit_code == int(kind != "duplicate")


def test_a_tool_call_is_an_answer_if_the_template_shows_it(tiny, check):
    call = chat("weather?", None)
    call["messages"][1]["tool_calls"] = [{"function": {"name": "look", "arguments": "{}"}}]
    write_rows(train=[*VALID_ROWS, call | {"tools": [{"name": "look"}]}])
    assert list_problems(check()) == [("dropped_tool_call", "train", [13])]
    config = shutil.copytree(tiny / "model", Path("model")) / "tokenizer_config.json"
    config.write_text(config.read_text().replace("m.content", "m.content or m.tool_calls"))
    assert list_problems(check(model="model")) == []


def test_a_new_system_prompt_is_no_leak_but_a_trained_prompt_with_a_new_answer_is(check):
    odd = [chat("Go", str(n % 2), system=f"Is {n} odd?") for n in range(24)]
    phrasings = [chat("Capital of Peru?", "Lima" + "!" * n) for n in range(4)]
    numbers = [chat(f"Max of {pair}", "many") for pair in ("12 3", "1 23")]
    write_rows(
        train=[*odd[4:], *phrasings[1:], numbers[0]], valid=[*odd[:4], phrasings[0], numbers[1]]
    )
    assert list_problems(check()) == [("leak", "valid", [5])]


def test_a_copy_that_would_be_empty_still_gives_the_reason(check, caplog):
    write_rows(train=[{"text": str(n)} for n in range(9)])
    code, result = check("--mask-prompt", "--write", "clean")
    assert code == 1
    assert "Remove --mask-prompt" in result["problems"][0]["message"]
    assert "no copy was written" in caplog.text
    assert not Path("clean").exists()


def test_a_leak_is_the_same_prompt_and_not_a_shared_template(check):
    poems = [chat("Write a poem", f"poem {n}") for n in range(5)]
    briefed = [chat(question, "yes", system="Be brief.") for question in ("one?", "two?")]
    in_system = [chat("Summarise it", f"about {n}", system=f"Story {n}") for n in range(2)]
    write_rows(
        train=[*VALID_ROWS, *poems[:4], briefed[0], in_system[0]],
        valid=[poems[4], briefed[1], in_system[1], chat(" 3 Plus\t1", "four"), poems[0]],
        test=[*HELD_OUT, VALID_ROWS[0]],
    )
    assert list_problems(check()) == [("leak", "valid", [4, 5]), ("leak", "test", [5])]


@pytest.mark.parametrize(
    ("change", "kind", "lines"),
    [
        ({"chat_template": None}, "no_chat_template", []),
        (
            {"chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"},
            "no_eos",
            [1, 2, 3, 4],
        ),
    ],
)
def test_a_missing_template_or_end_token_is_reported(change, kind, lines, tiny, check):
    config = shutil.copytree(tiny / "model", Path("model")) / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    Path("model/model.safetensors").unlink()  # No weights are needed.
    write_rows(train=VALID_ROWS[:4])
    assert list_problems(check(model="model")) == [(kind, "train", lines)]


def test_a_doubled_start_token_is_reported(tiny, check):
    from tokenizers import Tokenizer, processors

    config = shutil.copytree(tiny / "model", Path("model")) / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"bos_token": "<s>"}))
    tokenizer = Tokenizer.from_file("model/tokenizer.json")
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 257)])
    tokenizer.save("model/tokenizer.json")
    write_rows(train=[{"text": text} for text in ("one", "<s>two", "three", "four")])
    assert list_problems(check(model="model")) == [("double_bos", "train", [2])]


def test_feature_names_are_read_from_the_yaml_and_unused_keys_are_reported(check):
    Path("c.yaml").write_text("prompt_feature: q\ncompletion_feature: a\nlr: 1")
    write_rows(train=[{"q": str(n), "a": "yes" if n != 2 else None} for n in range(5)])
    assert list_problems(check("-c", "c.yaml")) == [
        ("empty_answer", "train", [3]),
        ("setting", "c", []),
    ]


def test_hugging_face_data_is_reported_by_row_and_can_be_copied(check, monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    write_rows("hub", train=[{"q": str(n), "a": "yes" if n != 2 else ""} for n in range(40)])
    Path("c.yaml").write_text("hf_dataset: {path: hub, prompt_feature: q, completion_feature: a}")
    (problem,) = check("-c", "c.yaml", "--write", "clean").report["problems"]
    assert problem["message"].startswith("hub (train), row 3: ")
    assert check(data="clean").report["splits"]["train"]["rows"] == 27


def test_a_misnamed_file_gets_a_suggestion(check):
    write_rows(train=VALID_ROWS, val=HELD_OUT)
    assert "did you mean valid.jsonl?" in check("--write", "clean").report["problems"][0]["message"]
    assert Path("clean/valid.jsonl").read_text() == Path("data/val.jsonl").read_text()


@pytest.mark.parametrize("valid", [None, "a copy of train"])
def test_the_copy_has_no_problems_gets_a_validation_set_and_keeps_every_valid_row(valid, check):
    valid_rows = [
        *VALID_ROWS,
        chat("0 plus 1", "is one"),
        *(chat(f"猫 {n}", "yes") for n in range(40)),
    ]
    rows = ["{", *valid_rows, chat("why", ""), VALID_ROWS[0], chat("q" * 99, "a")]
    splits = {"train": rows}
    if valid:
        splits["valid"] = rows
    write_rows(**splits)
    before = {path: path.read_bytes() for path in Path("data").iterdir()}
    assert check("--max-seq-length", "48", "--write", "clean").exit_code == 1
    assert {path: path.read_bytes() for path in Path("data").iterdir()} == before
    assert check("--max-seq-length", "48", data="clean").report["problems"] == []
    lines = {path.stem: path.read_text().splitlines() for path in Path("clean").iterdir()}
    assert len(lines["valid"]) >= 5
    assert sorted(lines["train"] + lines["valid"] + lines["test"]) == sorted(
        map(json.dumps, valid_rows)
    )


@pytest.mark.parametrize("target", ["data", "data/train.jsonl"])
def test_the_copy_overwrites_nothing(target, tiny, capsys):
    write_rows(train=VALID_ROWS)
    assert main(["check", "--model", str(tiny / "model"), "--data", "data", "--write", target]) == 2
    assert "not an empty folder" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["", "-c empty.yaml", "--data data", "-c empty.yaml --model m"])
def test_model_and_data_are_required(flags, capsys):
    write_rows(train=VALID_ROWS)
    Path("empty.yaml").touch()
    assert main(["check", *flags.split()]) == 2
    assert "needs --model and --data" in capsys.readouterr().err


def make_labelled_rows(labels):
    return [chat(f"case {n}", label) for n, label in enumerate(labels)]


def make_json_rows(count, start=0):
    return [chat(f"case {n}", json.dumps({"n": n})) for n in range(start, start + count)]


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ([*VALID_ROWS, chat(None, "a")], ("null_prompt", [13])),
        ([*VALID_ROWS, chat(float("nan"), "a")], ("null_prompt", [13])),
        ([*make_labelled_rows("ab" * 6), chat("Case 0", "b")], ("conflicting_labels", [1, 13])),
        (make_labelled_rows(["ham"] * 17 + ["spam"] * 3), ("lopsided_label", [])),
        ([*make_json_rows(9), chat("cut", '{"n": ')], ("broken_json", [10])),
        ([chat(str(n), str({"n": n})) for n in range(4)], ("not_json", [1, 2, 3, 4])),
        ([chat(f"{n}\\nb", "a") for n in range(4)], ("escaped_newlines", [1, 2, 3, 4])),
        ([row | {"input": "more"} for row in VALID_ROWS[:4]], ("unread_field", [1, 2, 3, 4])),
        ([{"text": f"note {n}", "label": 7} for n in range(4)], ("unread_field", [1, 2, 3, 4])),
        (make_labelled_rows(["ham", "spam"] * 9 + ["Spam"]), ("label_spelling", [])),
        (make_labelled_rows(["ham", "spam"] * 9 + ["ham."]), ("label_spelling", [])),
        ([*VALID_ROWS, chat(" ", "a")], ("empty_prompt", [13])),
        # These only resemble a problem.
        (make_labelled_rows(["C", "C#", "C++"] * 5), None),
        ([chat("", f"poem {n}") for n in range(4)], None),
        ([*make_labelled_rows("ab" * 6)], None),
        ([chat(f"{n}", json.dumps({"body": f"Hi\n{n}"})) for n in range(4)], None),
        ([chat(f"{n}", f"$x \\neq {n}$") for n in range(4)], None),
        ([*VALID_ROWS, chat("0 plus 1", "one")], None),
        ([*VALID_ROWS, chat("LaTeX", "a \\neq b"), chat("code", '{"a": b}')], None),
        ([row | {"id": 7, "source": "web", "input": "plus"} for row in VALID_ROWS], None),
    ],
)
def test_problems_that_depend_on_the_whole_file_are_reported(rows, problem, check):
    write_rows(train=rows)
    assert [(kind, lines) for kind, _, lines in list_problems(check())] == (
        [problem] if problem else []
    )


def test_test_rows_that_repeat_validation_rows_are_reported_and_replaced(check):
    write_rows(train=VALID_ROWS, valid=HELD_OUT, test=HELD_OUT)
    assert list_problems(check("--write", "clean")) == [
        ("test_is_validation", "test", [1, 2, 3, 4])
    ]
    result = check(data="clean")
    assert list_problems(result) == []
    assert len(result.report["splits"]) == 3


def test_the_share_of_learned_text_that_is_prompt_is_reported(tiny, check, cli):
    write_rows(train=[chat(f"{n}" * 9, f"{n}") for n in range(4)])
    assert check().report["splits"]["train"]["prompt_share"] == 0.9
    command = ("check", "--model", tiny / "model", "--data", "data")
    assert "90%" in cli(*command).partition("longest")[2]
    assert "prompts are" not in cli(*command, "--mask-prompt")


def test_a_problem_in_several_files_is_printed_on_one_line(tiny, cli):
    write_rows(train=[*VALID_ROWS, VALID_ROWS[0]], valid=[*HELD_OUT, HELD_OUT[0]])
    output = cli("check", "--model", tiny / "model", "--data", "data")
    assert "data/train.jsonl, line 13; data/valid.jsonl, line 5: a duplicate" in output


def test_a_hub_validation_split_that_mlx_lm_skips_is_reported_and_copied(check, monkeypatch):
    from datasets import Dataset, DatasetDict

    splits = {"train": Dataset.from_list(VALID_ROWS), "validation": Dataset.from_list(HELD_OUT)}
    monkeypatch.setattr("datasets.load_dataset", lambda name: DatasetDict(splits))
    result = check("--write", "clean", data="owner/sums")
    assert result.exit_code == 1
    assert problem_kinds(result) == {"unread_split"}
    assert read_splits()["valid"] == HELD_OUT
