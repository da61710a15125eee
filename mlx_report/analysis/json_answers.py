"""Reading JSON from an answer, where it may be in a code block or among other words."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

JSON_SCORER = "json"
_CODE_BLOCK = re.compile(r"```\w*\s*(.*?)\s*```", re.S)
_JSON_START = re.compile(r"""\{\s*["'}]|\[\s*[{"'\]]""")
_GAP_BETWEEN_VALUES = re.compile(r"[\s,]*(?:or\s+)?(?=[{\[])")


def looks_like_json(answer: str) -> bool:
    """Return whether an answer begins like a JSON object or array, even if it is not valid."""
    return answer.startswith(("{", "[", "```")) and bool(
        _JSON_START.match(strip_code_fence(answer))
    )


def parse_json_answer(answer: str) -> Any:
    """Parse a whole answer as JSON, in a code block or not. Return None if it is not JSON."""
    try:
        return json.loads(strip_code_fence(answer), strict=False)
    except (ValueError, RecursionError):
        return None


def strip_code_fence(answer: str) -> str:
    """Remove the Markdown code fence around an answer, if it has one."""
    block = _CODE_BLOCK.fullmatch(answer)
    return block[1] if block else answer


def extract_json(text: str) -> Any:
    """Return the first JSON object or array in a text, or None.

    Several values in a row are returned as a list.
    """
    start = _JSON_START.search(text)
    if text.startswith(("{", "[")):
        position = 0
    elif start:
        position = start.start()
    else:
        return None
    decoder = json.JSONDecoder(strict=False, parse_float=_parse_number)
    values = []
    with contextlib.suppress(ValueError, RecursionError):  # What is inside broken JSON is skipped.
        while True:
            value, position = decoder.raw_decode(text, position)
            values.append(value)
            gap = _GAP_BETWEEN_VALUES.match(text, position)
            if gap is None:
                break
            position = gap.end()
    if len(values) > 1:
        return values
    return values[0] if values else None


def flatten_json(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted path and the JSON text of each leaf of a value.

    A list that has no objects in it counts as one leaf.
    """
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from flatten_json(item, f"{name}.{key}" if name else str(key))
    else:
        yield name or "the value", json.dumps(value, sort_keys=True)


def _parse_number(text: str) -> float:
    """Parse a float, as an int if it is whole, so that 3.0 and 3 have the same JSON text."""
    value = float(text)
    return int(value) if value.is_integer() else value
