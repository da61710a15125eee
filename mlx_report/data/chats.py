"""Messages as people store them, put in the one form that chat templates expect."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from mlx_report.data.chat_markers import ROLES
from mlx_report.data.rows import is_null

Turn = dict[str, Any]
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from", "speaker"), ("content", "value", "text", "parts")
_CALLS = ("function_call", "tool_call", "tool_use")
_TEXT_PART_KEYS = {"type", "text", "value", "annotations", "cache_control", "citations"}


def parse_if_json(value: Any) -> Any:
    """What a string holds as JSON, as a table's cell would, or else the value itself."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def is_a_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(each, dict) and _has_a_known_role(each) for each in value)
        and all(_key_among(each, (*_CONTENT_KEYS, "tool_calls")) for each in value)
    )


def _has_a_known_role(message: Turn) -> bool:
    return str(message.get(_key_among(message, _ROLE_KEYS) or "")).lower() in (*ROLES, *_CALLS)


def as_chat(value: Any) -> list[Turn]:
    """Raises TypeError if it is none."""
    if not (isinstance(value, list) and value and all(isinstance(each, dict) for each in value)):
        raise TypeError("it does not hold a list of messages")
    return [turn for message in value for turn in _turns_of(message)]


def as_words(value: Any) -> str | None:
    """Anything but text, such as an object or a number, as JSON."""
    if is_null(value):
        return None
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_tools(value: Any) -> list[Any]:
    tools = parse_if_json(value) or []
    if not (isinstance(tools, list) and all(isinstance(each, dict) for each in tools)):
        raise TypeError("it has tools that are not a list of objects")
    return [
        {"type": "function", "function": each} if "parameters" in each else each for each in tools
    ]


def _turns_of(message: Turn) -> Iterator[Turn]:
    role_key = _key_among(message, _ROLE_KEYS)
    if role_key is None:
        if not (message and all(key.lower() in ROLES for key in message)):
            raise TypeError("it has a message with no 'role'")
        for name, content in message.items():
            yield from _turns_of({"role": name, "content": content})
        return
    name, content_key = str(message[role_key]).strip().lower(), _key_among(message, _CONTENT_KEYS)
    own = {role_key, content_key, "tool_calls", "function_call"}
    rest = {key: value for key, value in message.items() if key not in own and value is not None}
    content = message[content_key] if content_key else None
    calls = parse_if_json(message.get("tool_calls") or message.get("function_call")) or []
    calls = calls if isinstance(calls, list) else [calls]
    if name in _CALLS:
        name, content = "assistant", [{"type": name, "value": content}]
    if content_key == "parts" and isinstance(content, list):
        content = [{"text": part} if isinstance(part, str) else part for part in content]
    if _is_in_parts(content, are_untyped=content_key == "parts" or ROLES.get(name) != "assistant"):
        content, calls_in_parts = _joined(content)
        calls = [*calls, *calls_in_parts]
    turn: Turn = {"role": ROLES.get(name, message[role_key]), "content": as_words(content)}
    if calls:
        turn |= {"content": turn["content"] or "", "tool_calls": list(map(_as_call, calls))}
    yield turn | rest


def _is_in_parts(content: Any, *, are_untyped: bool) -> bool:
    """As opposed to a list that is itself the answer."""
    if not (isinstance(content, list) and content and all(type(each) is dict for each in content)):
        return False
    kinds = ("text", "reasoning", "thinking", "image", "image_url", "input_text", "output_text")
    if not are_untyped and any(map(_has_data_fields, content)):
        return False
    is_plain = are_untyped or len(content) == 1
    return all(
        part.get("type") in (*kinds, *_CALLS) or (is_plain and list(part) == ["text"])
        for part in content
    )


def _has_data_fields(part: Turn) -> bool:
    """Tell an object such as a page's text with its position from a message's text part."""
    filled = {key for key, value in part.items() if value is not None}
    return part.get("type") == "text" and not filled <= _TEXT_PART_KEYS


def _joined(parts: list[Turn]) -> tuple[str, list[Any]]:
    texts, calls = list[str](), list[Any]()
    for part in parts:
        kind = part.get("type", "text")
        value = part.get(_key_among(part, ("text", "value", kind)) or "")
        if kind in _CALLS:
            called = parse_if_json(value) or part
            calls += called if isinstance(called, list) else [called]
        elif kind.startswith("image") or not isinstance(value, str):
            raise TypeError(f"it has a part of the type {kind!r} that is no text")
        elif kind in ("reasoning", "thinking"):
            texts.append(f"<think>\n{value.strip()}\n</think>\n")
        else:
            texts.append(value)
    return "\n".join(texts), calls


def _as_call(call: Any) -> Turn:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and "name" in function):
        raise TypeError("it has a tool call with no name")
    key = _key_among(function, ("arguments", "parameters", "args", "input"))
    if key is None and function.keys() - {"name", "id", "type", "description"}:
        raise TypeError("it has a tool call with no 'arguments'")
    arguments = (parse_if_json(function[key]) if key else None) or {}
    if not isinstance(arguments, dict):
        raise TypeError("it has a tool call whose arguments are no JSON object")
    own = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return ({"id": call["id"]} if call.get("id") else {}) | own


def _key_among(record: Turn, keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in record), None)
