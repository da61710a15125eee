"""Reading what `check` found and wrote."""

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


def exchanges(folder="clean"):
    """Of all splits, sorted: each row's contents."""
    rows = (row for split in written(folder).values() for row in split)
    return sorted(tuple(turn["content"] for turn in row["messages"]) for row in rows)
