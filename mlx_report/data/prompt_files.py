"""Read a user's file of prompts, for `--drift` and `--replay-prompts`."""

import contextlib
import json
from pathlib import Path
from typing import Any

from mlx_report.data.chats import normalize_chat
from mlx_report.data.rows import get_content_text
from mlx_report.utils.messages import UsageError
from mlx_report.utils.text_files import TextLines

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_EXPECTED_FORMAT = "Give one prompt on each line, as plain text or as a training row"


def read_prompts(file: str | Path) -> list[str]:
    """Read one prompt per line, as plain text or as a training row.

    Raises:
        UsageError: The file is a table, has no prompts, or has a row without one.
    """
    path = Path(file).expanduser()
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise UsageError(f"{file} is a table. {_EXPECTED_FORMAT}")
    is_json = path.suffix.lower() in _JSON_SUFFIXES
    prompts = []
    for number, line in TextLines(path):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if isinstance(row, dict):
            prompt = _get_prompt(row)
        elif isinstance(row, str):
            prompt = row
        elif is_json:
            raise UsageError(f"{file}, line {number}: it is not a JSON object. {_EXPECTED_FORMAT}")
        else:
            prompt = line
        if not isinstance(prompt, str) or not prompt.strip():
            raise UsageError(f"{file}, line {number}: it has no 'prompt', 'text' or user message")
        prompts.append(prompt)
    if not prompts:
        raise UsageError(f"{file} has no prompts")
    return prompts


def _get_prompt(row: dict[str, Any]) -> Any:
    with contextlib.suppress(KeyError, StopIteration, TypeError):
        turns = normalize_chat(row["messages"])
        return next(get_content_text(turn) for turn in turns if turn["role"] == "user")
    return row.get("prompt") or row.get("text")
