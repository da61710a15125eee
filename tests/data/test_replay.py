"""`check --replay`, on a tiny model that ends some answers and not others."""

import json
from importlib import resources
from pathlib import Path

import mlx_lm
import pytest

from examples.tiny import KINDS, SOUNDS, make_model, pretrain
from mlx_report.cli import main
from mlx_report.data.prompt_files import read_prompts
from mlx_report.data.replay import read_built_in_prompts
from mlx_report.data.rows import Row, is_replayed, make_exchange
from mlx_report.data.splits import read_split, sample_training_rows
from mlx_report.evaluation import drift
from mlx_report.utils.messages import UsageError
from mlx_report.utils.training_config import TrainingConfig
from tests.support.checking import problem_kinds, read_splits

PROMPTS = [f"{kind} {animal}?" for kind, animal in zip(KINDS, SOUNDS, strict=False)]
REPLAY = ("--replay", "4", "--replay-prompts", "prompts.txt")
FORMATS = {
    "chat": lambda prompt, answer: {"messages": make_exchange(prompt, answer)},
    "completion": lambda prompt, answer: {"prompt": prompt, "completion": answer},
    "renamed": lambda prompt, answer: {"ticket": prompt, "team": answer},
    "text": lambda prompt, answer: {"text": f"{prompt}\n### Response: {answer}"},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("base"))
    pretrain(folder)
    return folder


@pytest.fixture(autouse=True)
def _with_prompts(_in_own_folder):
    Path("prompts.txt").write_text("\n".join(PROMPTS))


def write_data(row_format="chat", answers=("billing", "sales"), extra_rows=()):
    rows = [FORMATS[row_format](f"ticket {n}", answers[n % len(answers)]) for n in range(40)]
    Path("data").mkdir()
    Path("data/train.jsonl").write_text("\n".join(map(json.dumps, [*rows, *extra_rows])))


def list_replayed(folder):
    return [row for row in read_splits(folder)["train"] if is_replayed(row)]


@pytest.mark.slow
@pytest.mark.parametrize("row_format", FORMATS)
def test_replay_adds_rows_that_mlx_lm_reads_and_changes_no_others(check, base, row_format):
    from mlx_lm.tuner.datasets import load_local_dataset

    write_data(row_format)
    config = {"prompt_feature": "ticket", "completion_feature": "team"}
    config = config if row_format == "renamed" else {"seed": 0}
    Path("config.yaml").write_text(json.dumps(config))
    check("-c", "config.yaml", "--write", "plain", model=base)
    code, report = check("-c", "config.yaml", *REPLAY, "--write", "mixed", model=base)
    assert code == 0
    assert report["copy_problems"] == []

    plain = read_splits("plain")
    mixed = read_splits("mixed")
    positions = [index for index, row in enumerate(mixed["train"]) if is_replayed(row)]
    assert len(positions) == 4
    assert 0 < positions[0] < len(mixed["train"]) / 2 < positions[-1]
    assert report["written"]["train"] == len(mixed["train"])
    assert mixed | {"train": [row for row in mixed["train"] if not is_replayed(row)]} == plain

    model, tokenizer = mlx_lm.load(str(base))
    for is_masked in {False, row_format != "text"}:
        settings = type("Settings", (), config | {"mask_prompt": is_masked})
        training = load_local_dataset(Path("mixed"), tokenizer, settings)[0]
        for position, prompt in zip(positions, PROMPTS, strict=False):
            answer = mlx_lm.generate(model, tokenizer, f"Q: {prompt}\nA: ")
            tokens, _ = training.process(training[position])
            assert tokenizer.decode(tokens) == f"Q: {prompt}\nA: {answer}<eos>"


@pytest.mark.parametrize("row_format", ["chat", "text"])
def test_replaying_again_adds_only_the_missing_rows(check, base, row_format):
    write_data(row_format)
    check(*REPLAY, "--write", "first", model=base)
    _, report = check(*REPLAY, "--write", "same", data="first", model=base)
    assert report["problems"] == []
    assert read_splits("same") == read_splits("first")
    _, report = check(*REPLAY, "--replay", "6", "--write", "more", data="first", model=base)
    assert report["replay"]["added"] == 2
    assert len(list_replayed("more")) == 6


def test_replayed_text_becomes_a_chat_with_the_other_rows(check, base):
    write_data("text")
    check(*REPLAY, "--write", "text", model=base)
    check("--mask-prompt", "--write", "chats", data="text", model=base)
    prompts = [row["messages"][0]["content"] for row in list_replayed("chats")]
    assert sorted(prompts) == sorted(PROMPTS[:4])


def test_replayed_rows_are_no_part_of_the_task(check):
    replayed = [FORMATS["chat"](f"why {n}", f"Because {n}.") | {"replay": True} for n in range(60)]
    write_data(answers=["billing"] * 9 + ["sales"], extra_rows=replayed)
    assert problem_kinds(check()) == {"lopsided_label"}
    training = read_split(TrainingConfig(values={}).with_changes(data="data"), "train", None)
    assert {row.answer for row in sample_training_rows(training)} == {"billing", "sales"}

    check("--write", "mixed")
    assert list_replayed("mixed") == replayed
    lines = Path("data/train.jsonl").read_text().splitlines()
    Path("data/train.jsonl").write_text("\n".join(lines[:40]))
    check("--write", "plain")
    assert read_splits("mixed") | {"train": []} == read_splits("plain") | {"train": []}


def test_a_prompt_of_the_data_is_not_replayed(check, base):
    write_data(extra_rows=[FORMATS["chat"](PROMPTS[0], "sales")])
    _, report = check(*REPLAY, "--write", "mixed", model=base)
    assert report["replay"]["repeated"] == 1
    assert [row["messages"][0]["content"] for row in list_replayed("mixed")] == PROMPTS[1:5]


def test_rows_that_would_be_cut_off_are_skipped(check, base):
    write_data(answers="ab")
    limit = len("Q: big cat?\nA: No idea.") + 1
    Path("prompts.txt").write_text("tiny dog?\nbig cat?\ncalm cow?\nred owl?")
    _, report = check(*REPLAY, "--max-seq-length", str(limit), "--write", "mixed", model=base)
    assert report["replay"]["too_long"] == 2
    assert len(list_replayed("mixed")) == 2


def test_answers_that_do_not_end_are_skipped(base, cli, monkeypatch):
    monkeypatch.setattr("mlx_report.api.check._MAX_CUSTOM_REPLAY_TOKENS", len("No idea"))
    write_data()
    output = cli("check", "--model", base, "--data", "data", *REPLAY, "--write", "mixed")
    assert list_replayed("mixed") == []
    assert "0 of the 4" in output


@pytest.mark.parametrize(
    "flags",
    [
        "--replay 2",
        "--replay 0 --write out",
        "--replay 5000 --write out",
        "--replay 7 --replay-prompts prompts.txt --write out",
        "--replay-prompts prompts.txt --write out",
        "--replay 2 --train-mode grpo --write out",
    ],
)
def test_bad_flags_write_nothing(tiny, capsys, flags):
    write_data()
    assert main(["check", "--model", str(tiny / "model"), "--data", "data", *flags.split()]) == 2
    assert "--replay" in capsys.readouterr().err
    assert not Path("out").exists()


def test_built_in_prompts_are_distinct_and_measure_nothing():
    def hash_prompts(prompts):
        return {Row(make_exchange(prompt, "-")).identity().turns for prompt in prompts}

    prompts = read_built_in_prompts()
    assert len(hash_prompts(prompts)) == len(prompts) >= 450
    measured = drift.read_prompts(None)
    for file in resources.files("mlx_report.evaluation").glob("*.jsonl"):
        measured += read_prompts(file)
    assert hash_prompts(prompts).isdisjoint(hash_prompts(measured))


@pytest.mark.parametrize("role", ["user", "User", " user ", "human"])
def test_a_prompt_is_read_from_a_chat_with_any_name_for_the_user(role):
    turns = [{"role": "system", "content": "Be brief."}, {"role": role, "content": "Hi"}]
    Path("chats.jsonl").write_text(json.dumps({"messages": turns}))
    assert read_prompts("chats.jsonl") == ["Hi"]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "id,prompt\n1,Hi"), ("a.json", '[\n"Hi",\n"Ho"\n]'), ("a.jsonl", '{"prompt": "Hi')],
)
def test_a_file_in_another_format_is_not_read_as_prompts(name, text):
    Path(name).write_text(text)
    with pytest.raises(UsageError, match=name):
        read_prompts(name)
