"""Reading what `check` found and wrote."""

import csv
import json
from pathlib import Path


def list_problems(result):
    """Return each problem's kind, split and lines."""
    return [
        (problem["kind"], Path(problem["file"]).stem, problem["lines"])
        for problem in result[1]["problems"]
    ]


def problem_kinds(result):
    """Return the kinds of problem that were found."""
    return {problem["kind"] for problem in result[1]["problems"]}


def read_splits(folder="clean"):
    """Read each split's rows."""
    files = Path(folder).glob("*.jsonl")
    return {file.stem: list(map(json.loads, file.read_bytes().splitlines())) for file in files}


def all_rows(folder="clean"):
    """Read the rows of all splits."""
    return [row for split in read_splits(folder).values() for row in split]


def write_table(path, *rows):
    Path(path).parent.mkdir(exist_ok=True)
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def exchanges(folder="clean"):
    """Return each row's message contents, from all splits, sorted."""
    rows = all_rows(folder)
    return sorted(tuple(turn["content"] for turn in row["messages"]) for row in rows)
