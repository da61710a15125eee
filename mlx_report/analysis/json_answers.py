"""JSON as models and data sets write it: in a code block, or among other words."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

JSON_SCORER = "json"
_FENCE = re.compile(r"```\w*\s*(.*?)\s*```", re.S)
_JSON_START = re.compile(r"""\{\s*["'}]|\[\s*[{"'\]]""")
_BEFORE_ANOTHER = re.compile(r"[\s,]*(?:or\s+)?(?=[{\[])")


def looks_like_json(answer: str) -> bool:
    return answer.startswith(("{", "[", "```")) and bool(
        _JSON_START.match(strip_code_fence(answer))
    )


def parse_json_answer(answer: str) -> Any:
    """None if it is not JSON."""
    try:
        return json.loads(strip_code_fence(answer), strict=False)
    except (ValueError, RecursionError):
        return None


def strip_code_fence(answer: str) -> str:
    """Without the marks of a Markdown code block around it."""
    block = _FENCE.fullmatch(answer)
    return block[1] if block else answer


def extract_json(text: str) -> Any:
    """Return the first object or array, or None. Several in a row are returned as a list."""
    start = _JSON_START.search(text)
    if text.startswith(("{", "[")):
        position = 0
    elif start:
        position = start.start()
    else:
        return None
    decoder = json.JSONDecoder(strict=False, parse_float=_number)
    values = []
    with contextlib.suppress(ValueError, RecursionError):  # What is inside broken JSON is skipped.
        while True:
            value, position = decoder.raw_decode(text, position)
            values.append(value)
            gap = _BEFORE_ANOTHER.match(text, position)
            if gap is None:
                break
            position = gap.end()
    if len(values) > 1:
        return values
    return values[0] if values else None


def flatten_json(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Each value that is no object, nor a list of objects, by its path."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from flatten_json(item, f"{name}.{key}" if name else str(key))
    else:
        yield name or "the value", json.dumps(value, sort_keys=True)


def _number(text: str) -> float:
    """3.0 is 3."""
    return int(value) if (value := float(text)).is_integer() else value
