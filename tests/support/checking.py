"""Reading what `check` found and wrote."""

import csv
import json
from pathlib import Path


def found(result):
    return [
        (each["kind"], Path(each["file"]).stem, each["lines"]) for each in result[1]["problems"]
    ]


def kinds(result):
    return {each["kind"] for each in result[1]["problems"]}


def written(folder="clean"):
    """Each split's rows."""
    files = Path(folder).glob("*.jsonl")
    return {file.stem: list(map(json.loads, file.read_bytes().splitlines())) for file in files}


def all_rows(folder="clean"):
    return [row for split in written(folder).values() for row in split]


def write_table(path, *rows):
    Path(path).parent.mkdir(exist_ok=True)
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def exchanges(folder="clean"):
    """Of all splits, sorted: each row's contents."""
    rows = all_rows(folder)
    return sorted(tuple(turn["content"] for turn in row["messages"]) for row in rows)
