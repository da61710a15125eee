"""JSON as models and data sets write it: in a code block, or among other words."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

JSON_SCORER = "json"
_FENCE = re.compile(r"```\w*\s*(.*?)\s*```", re.S)
_JSON_START = re.compile(r"""\{\s*["'}]|\[\s*[{"'\]]""")


def looks_like_json(answer: str) -> bool:
    return answer.startswith(("{", "[", "```")) and bool(_JSON_START.match(unfenced(answer)))


def parsed(answer: str) -> Any:
    """None if it is not JSON."""
    try:
        return json.loads(unfenced(answer), strict=False)
    except (ValueError, RecursionError):
        return None


def unfenced(answer: str) -> str:
    """Without the marks of a Markdown code block around it."""
    block = _FENCE.fullmatch(answer)
    return block[1] if block else answer


def json_in(text: str) -> Any:
    """The first object or array."""
    decoder = json.JSONDecoder(strict=False, parse_float=_number)
    for start in re.finditer(r"[{\[]", text):
        if looks_like_json(text[start.start() :]) or not start.start():
            with contextlib.suppress(ValueError, RecursionError):
                return decoder.raw_decode(text, start.start())[0]
            break  # What is inside a broken one is no answer.
    return None


def fields_in(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Each value that is no object, nor a list of objects, by its path."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from fields_in(item, f"{name}.{key}" if name else str(key))
    else:
        yield name or "the value", json.dumps(value)


def _number(text: str) -> float:
    """3.0 is 3."""
    return int(value) if (value := float(text)).is_integer() else value
