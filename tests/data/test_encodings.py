"""Text that is not Unicode is refused, or converted from the encoding that the user names."""

import json
from pathlib import Path

import pytest

from mlx_report.cli import main
from mlx_report.utils.text_files import TextDecodeError, TextLines
from tests.support.processes import lora
from tests.support.tiny import chat

WORDS = {
    "shift_jis": "猫の声",
    "gbk": "猫叫",
    "cp1251": "кошка",
    "mac_roman": "café",
    "cp1252": "café",
}


def make_jsonl(word, numbers):
    return "".join(json.dumps(chat(f"{word} {n}", "a"), ensure_ascii=False) + "\n" for n in numbers)


def write_data(encoding, word):
    """Write a training file whose last lines are in the encoding, and a UTF-8 validation file."""
    Path("data").mkdir()
    splits = {"train": make_jsonl("cat", range(200)) + make_jsonl(word, range(4))}
    splits["valid"] = make_jsonl(word, range(4, 8))
    Path("data/train.jsonl").write_bytes(splits["train"].encode(encoding))
    Path("data/valid.jsonl").write_bytes(splits["valid"].encode())
    return splits


def read_copied_lines():
    return sorted("".join(f.read_bytes().decode() for f in Path("clean").iterdir()).splitlines())


@pytest.fixture
def check(tiny):
    return lambda *flags: main(["check", "--model", str(tiny / "model"), "--data", "data", *flags])


@pytest.mark.parametrize("encoding", WORDS)
def test_a_legacy_encoding_is_refused_and_the_suggested_flag_converts_it(encoding, check, capsys):
    splits = write_data(encoding, WORDS[encoding])
    assert check("--write", "clean") == 2
    assert not Path("clean").exists()
    error = capsys.readouterr().err
    assert "data/train.jsonl, line 201: " in error
    assert "check --encoding NAME --write DIR" in error
    assert check("--encoding", encoding, "--write", "clean") == 0
    assert read_copied_lines() == sorted("".join(splits.values()).splitlines())


def test_an_encoding_of_seven_bits_is_not_taken_for_unicode(check):
    splits = write_data("iso2022_jp", "猫の声")
    Path("data/valid.jsonl").write_bytes(splits["valid"].encode("iso2022_jp"))
    assert check("--encoding", "iso2022_jp", "--write", "clean") == 0
    assert read_copied_lines() == sorted("".join(splits.values()).splitlines())


def test_training_refuses_a_legacy_encoding(tiny_args):
    write_data("cp1251", "кошка")
    output = lora(*tiny_args, "--data", "data", code=2).output
    assert output.splitlines()[-1].startswith("mlx_report: data/train.jsonl, line 201: this is")
    assert not list(Path().rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--encoding klingon --write clean", "unknown --encoding klingon"),
        ("--encoding base64 --write clean", "unknown --encoding base64"),
        ("--encoding gbk", "needs --write"),
        ("--encoding ascii --write clean", "line 201: this is not ascii"),
    ],
)
def test_an_unusable_encoding_flag_is_refused(flags, cause, check, capsys):
    write_data("gbk", "猫")
    assert check(*flags.split()) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "data", [b"a\rb\r\nc\xff", b"\xef\xbb\xbfa\nb\n\xff", "a\nb\nc".encode("utf-16")[:-1]]
)
def test_undecodable_bytes_are_reported_with_their_line(data):
    Path("file").write_bytes(data)
    with pytest.raises(TextDecodeError, match="file, line 3: "):
        list(TextLines(Path("file")))
