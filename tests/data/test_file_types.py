"""`check --write` on Parquet, xlsx, plain text and Markdown."""

import datetime
import decimal
import random
import sys
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

import mlx_report
from mlx_report.data.conversion.documents import TextSplitter
from mlx_report.integrations.mlx_lm.data import load_tokenizer
from mlx_report.utils.messages import UsageError
from tests.support.checking import all_rows, exchanges, list_problems, problem_kinds, read_splits
from tests.support.tiny import chat, write_rows

PAIRS = [(f"question {n}?", f"00{n}") for n in range(20)]
WRITE = ("--write", "clean")


def write_parquet(path, rows):
    Path(path).parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def write_xlsx(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)


def test_parquet_keeps_chats_and_typed_metadata(check):
    others = {"day": datetime.date(2020, 1, 2), "cost": decimal.Decimal("1.10"), "png": b"\x89"}
    write_parquet("a.parquet", [chat(*pair) | others for pair in PAIRS])
    assert problem_kinds(check(data="a.parquet")) == {"needs_conversion"}
    assert problem_kinds(check(*WRITE, data="a.parquet")) == {"unused_columns", "binary_cell"}
    assert exchanges() == sorted(PAIRS)
    assert chat(*PAIRS[0]) | {"day": "2020-01-02", "cost": "1.10", "png": None} in all_rows()


def test_every_shard_is_read_and_a_bad_row_is_reported_with_its_shard(check):
    rows = [{"question": q, "answer": a} for q, a in PAIRS]
    write_parquet("data/train-00000-of-00002.parquet", rows[:8])
    write_parquet("data/train-00001-of-00002.parquet", [*rows[8:16], {"question": "why"}])
    write_parquet("data/validation-00000-of-00001.parquet", rows[16:])
    assert list_problems(check(*WRITE)) == [("empty_answer", "train-00001-of-00002", [9])]
    assert exchanges() == sorted(PAIRS)
    assert read_splits()["valid"] == [chat(*pair) for pair in PAIRS[16:]]


def test_xlsx_is_read_from_the_sheet_with_the_rows_and_the_rest_is_reported(check):
    odd = [("sum", 3), ("day", datetime.date(2020, 1, 2)), ("calc", "=1+1"), ("bad", "#N/A")]
    rows = [("Our rows",), (), ("Question", "Answer"), *PAIRS, *odd]
    write_xlsx("a.xlsx", About=[("Made by", "us")], Rows=rows)
    result = check(*WRITE, data="a.xlsx")
    assert exchanges() == sorted([*PAIRS, ("sum", "3"), ("day", "2020-01-02")])
    assert {kind: lines for kind, _, lines in list_problems(result)} == {
        "empty_answer": [26, 27],
        "formula_cell": [26, 27],
        "formatted_cell": [25],
        "unread_part": [],
        "title": [],
    }


@pytest.mark.parametrize(
    ("name", "module"), [("a.xlsx", "openpyxl"), ("a.parquet", "pyarrow.parquet")]
)
def test_a_damaged_file_or_a_missing_library_is_reported(name, module, tiny, monkeypatch):
    Path(name).write_text("PK")
    with pytest.raises(UsageError, match=f"cannot read {name}"):
        mlx_report.check(model=tiny / "model", data=name, write="clean")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match="pip install"):
        mlx_report.check(model=tiny / "model", data=name, write="clean")


def join_copied_rows(text):
    """Join the copy's rows in the order that they have in the text."""
    return "".join(sorted((row["text"] for row in all_rows()), key=text.index))


@pytest.mark.parametrize("name", ["notes.txt", "notes.md", "notes"])
@pytest.mark.parametrize(
    "paragraph",
    [
        "Bed {0} was dug in spring, and gave beans.\nThe soil of bed {0} is heavy.\n\n",
        "Bed {0} was dug in spring, and gave beans.\n",
        "\tBed {0} was dug.\n",
        "Bed {0} was dug. " * 3 + "That was {0}, then. ",
    ],
)
def test_prose_becomes_text_rows_and_none_is_lost(name, paragraph, check):
    text = "".join(paragraph.format(n) for n in range(30))
    Path(name).write_text(text)
    result = check("--max-seq-length", "128", *WRITE, data=name)
    assert result.exit_code == 0
    assert result.report["copy_problems"] == []
    assert join_copied_rows(text) == text
    assert read_splits().keys() == {"train", "valid", "test"}


def test_markdown_keeps_code_whole_and_headings_with_their_text(check):
    sections = [f"# Part {n}\n\n```\na = {n}\n\n    b = {n}\n```\n\n" for n in range(20)]
    Path("docs/more").mkdir(parents=True)
    Path("docs/one.md").write_text("".join(sections[:10]))
    Path("docs/more/two.md").write_text("".join(sections[10:]))
    Path("docs/logo.png").write_bytes(b"\x89")
    assert list_problems(check(*WRITE, data="docs")) == [("unread_file", "logo", [])]
    assert sorted(row["text"] for row in all_rows()) == sorted(sections)


def test_a_document_has_no_prompt_to_mask(tiny):
    Path("notes.md").write_text("Some words.")
    with pytest.raises(UsageError, match="Remove --mask-prompt"):
        mlx_report.check(model=tiny / "model", data="notes.md", write="clean", mask_prompt=True)


def test_long_text_rows_are_split_and_keep_their_metadata(check):
    texts = ["".join(f"Line {n} of book {book}. " for n in range(60)) for book in range(2)]
    write_rows(train=[{"text": text, "book": book} for book, text in enumerate(texts)])
    result = check("--max-seq-length", "64", *WRITE)
    assert ("split_text", "train", [1, 2]) in list_problems(result)
    assert result.report["left_out"] == {}
    assert result.report["copy_problems"] == []
    for book, text in enumerate(texts):
        pieces = [row["text"] for row in all_rows() if row["book"] == book]
        assert "".join(sorted(pieces, key=text.index)) == text
    assert read_splits().keys() == {"train", "valid", "test"}


def test_any_text_splits_into_pieces_that_fit_and_join_up_again(tiny):
    tokenizer = load_tokenizer(str(tiny / "model"), trust_remote_code=False)
    rng = random.Random(0)
    parts = [
        "word ",
        "end. ",
        "\n",
        "\n\n",
        "猫" * 30,
        "x" * 90,
        "```\n",
        "# Title\n",
        "    ",
        "。",
    ]
    for _ in range(100):
        text = "".join(rng.choices(parts, k=rng.randrange(1, 60)))
        limit = rng.randrange(8, 100)
        splitter = TextSplitter(tokenizer, limit)
        for pieces in (splitter.split(text), splitter.split_document(text, 10)):
            assert "".join(pieces) == text
            assert max(len(tokenizer.encode(piece)) for piece in pieces) < limit
