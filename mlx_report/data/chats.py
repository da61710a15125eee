"""Normalize ShareGPT, OpenAI, Gemini and similar chats to what chat templates expect."""

import contextlib
import json
from typing import Any

from mlx_report.data.chat_markers import ROLES
from mlx_report.data.rows import is_null

Turn = dict[str, Any]
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_PART_TYPES = ("text", "reasoning", "thinking", "image", "image_url", "input_text", "output_text")
_TOOL_CALL_TYPES = ("function_call", "tool_call", "tool_use")
_TEXT_PART_KEYS = {"type", "text", "value", "annotations", "cache_control", "citations"}


def parse_if_json(value: Any) -> Any:
    """Parse a string that holds a JSON array or object. Return any other value unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def is_chat(value: Any) -> bool:
    """Return whether a value is a list of messages that all have a known role and content."""
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(message, dict) and _has_known_role(message) for message in value)
        and all(_find_key(message, (*_CONTENT_KEYS, "tool_calls")) for message in value)
    )


def _has_known_role(message: Turn) -> bool:
    role = message.get(_find_key(message, _ROLE_KEYS) or "")
    return str(role).lower() in (*ROLES, *_TOOL_CALL_TYPES)


def normalize_chat(value: Any) -> list[Turn]:
    """Convert messages to turns with a standard `role` and text as their `content`.

    Raises:
        TypeError: The value is not a list of messages, or a message cannot be converted.
    """
    if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
        raise TypeError("it does not contain a list of messages")
    return [turn for message in value for turn in _normalize_message(message)]


def to_text(value: Any) -> str | None:
    """Return a string as it is, a missing value as None, and anything else as JSON."""
    if is_null(value):
        return None
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def normalize_tools(value: Any) -> list[Any]:
    """Convert tool definitions to OpenAI's format. Raises TypeError unless they are objects."""
    tools = parse_if_json(value) or []
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise TypeError("it has tools that are not a list of objects")
    return [
        {"type": "function", "function": tool} if "parameters" in tool else tool for tool in tools
    ]


def _normalize_message(message: Turn) -> list[Turn]:
    """Convert a message to one turn, or to several if it is like {"user": …, "assistant": …}."""
    role_key = _find_key(message, _ROLE_KEYS)
    if role_key is not None:
        return [_make_turn(message, role_key)]
    if not (message and all(key.lower() in ROLES for key in message)):
        raise TypeError("it has a message with no 'role'")
    return [
        _make_turn({"role": role, "content": content}, "role") for role, content in message.items()
    ]


def _make_turn(message: Turn, role_key: str) -> Turn:
    """Standardize a message's role, content and tool calls, and keep its other non-null keys."""
    role = str(message[role_key]).strip().lower()
    content_key = _find_key(message, _CONTENT_KEYS)
    content: Any = message[content_key] if content_key else None
    calls = parse_if_json(message.get("tool_calls") or message.get("function_call")) or []
    if not isinstance(calls, list):
        calls = [calls]
    if role in _TOOL_CALL_TYPES:
        content = [{"type": role, "value": content}]
        role = "assistant"
    if content_key == "parts" and isinstance(content, list):
        content = [{"text": part} if isinstance(part, str) else part for part in content]
    allow_untyped = content_key == "parts" or ROLES.get(role) != "assistant"
    if _is_list_of_parts(content, allow_untyped=allow_untyped):
        content, calls_in_parts = _join_parts(content)
        calls = [*calls, *calls_in_parts]

    turn: Turn = {"role": ROLES.get(role, message[role_key]), "content": to_text(content)}
    if calls:
        turn["content"] = turn["content"] or ""
        turn["tool_calls"] = [_normalize_tool_call(call) for call in calls]
    used_keys = {role_key, content_key, "tool_calls", "function_call"}
    extras = {
        key: value for key, value in message.items() if key not in used_keys and value is not None
    }
    return turn | extras


def _is_list_of_parts(content: Any, *, allow_untyped: bool) -> bool:
    """Return whether content is a list of message parts, and not a list that is itself the answer.

    Args:
        allow_untyped: Whether several parts like {"text": …}, with no `type`, count too.
    """
    if not (isinstance(content, list) and content and all(type(part) is dict for part in content)):
        return False
    if not allow_untyped and any(map(_has_data_fields, content)):
        return False
    type_is_optional = allow_untyped or len(content) == 1
    return all(
        part.get("type") in (*_PART_TYPES, *_TOOL_CALL_TYPES)
        or (type_is_optional and list(part) == ["text"])
        for part in content
    )


def _has_data_fields(part: Turn) -> bool:
    """Return whether a "text" object has fields that no message part has, such as a position."""
    filled = {key for key, value in part.items() if value is not None}
    return part.get("type") == "text" and not filled <= _TEXT_PART_KEYS


def _join_parts(parts: list[Turn]) -> tuple[str, list[Any]]:
    """Return a message's parts as one text, and the tool calls among them."""
    texts: list[str] = []
    calls: list[Any] = []
    for part in parts:
        kind = part.get("type", "text")
        value = part.get(_find_key(part, ("text", "value", kind)) or "")
        if kind in _TOOL_CALL_TYPES:
            called = parse_if_json(value) or part
            calls += called if isinstance(called, list) else [called]
        elif kind.startswith("image") or not isinstance(value, str):
            raise TypeError(f"it has a content part of type {kind!r}, which is not text")
        elif kind in ("reasoning", "thinking"):
            texts.append(f"<think>\n{value.strip()}\n</think>\n")
        else:
            texts.append(value)
    return "\n".join(texts), calls


def _normalize_tool_call(call: Any) -> Turn:
    """Convert a tool call to OpenAI's format, with its arguments as an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and "name" in function):
        raise TypeError("it has a tool call with no name")
    key = _find_key(function, ("arguments", "parameters", "args", "input"))
    if key is None and function.keys() - {"name", "id", "type", "description"}:
        raise TypeError("it has a tool call with no 'arguments'")
    arguments = (parse_if_json(function[key]) if key else None) or {}
    if not isinstance(arguments, dict):
        raise TypeError("it has a tool call whose arguments are not a JSON object")
    normalized = {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }
    if call.get("id"):
        return {"id": call["id"], **normalized}
    return normalized


def _find_key(record: Turn, keys: tuple[str, ...]) -> str | None:
    """Return the first of the keys that the record has."""
    return next((key for key in keys if key in record), None)
