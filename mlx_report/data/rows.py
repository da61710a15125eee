"""What can be wrong with one row, and what makes two rows the same."""

import contextlib
import hashlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

_NOT_ANSWERS = ("user", "system", "tool")
_BETWEEN_NUMBERS = re.compile(r"\s(?<=\d\s)\s*(?=\d)")  # "12 3" is not "1 23".


class Identity(NamedTuple):
    """Hashes of a row that pass over case and spacing."""

    whole: int
    prompt: int  # with any system prompt, which may be what holds the question
    turns: int  # the prompt without it
    exchange: int  # the turns and the answer


def identity(fields: dict[str, Any]) -> Identity:
    """`fields` are a row under mlx-lm's default keys."""
    if "text" in fields:
        return Identity(*[_hash(_plain(fields["text"]))] * 4)
    *before, answer = messages(fields)
    system = "\1".join(_said(each) for each in before if each.get("role") == "system")
    turns = "\1".join(_said(each) for each in before if each.get("role") != "system")
    said = _said(answer)
    whole = _hash(system, turns, said, _plain(fields.get("tools")))
    return Identity(whole, _hash(system, turns), _hash(turns), _hash(turns, said))


def _hash(*texts: str) -> int:
    """The same in every process, since runs store it."""
    data = "\0".join(texts).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)


def content_id(fields: dict[str, Any]) -> str:
    """The same in every process, and for a completion as for the chat that mlx-lm makes of it."""
    content = fields["text"] if "text" in fields else [messages(fields), fields.get("tools")]
    text = json.dumps(content, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def text_of(message: Mapping[str, Any]) -> str:
    """What a message says, with any tool calls as JSON."""
    parts = (part for part in (message.get("content"), message.get("tool_calls")) if part)
    return "".join(
        part if isinstance(part, str) else json.dumps(part, ensure_ascii=False, default=str)
        for part in parts
    )


def tool_called(fields: dict[str, Any]) -> str | None:
    """The name of the function that a row's answer calls, if it calls one."""
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        call = fields["messages"][-1]["tool_calls"][0]
        return str(call.get("function", call)["name"])
    return None


def has_answer(fields: dict[str, Any]) -> bool:
    if "text" in fields:
        return bool(_plain(fields["text"]))
    last = messages(fields)[-1]
    return last.get("role") not in _NOT_ANSWERS and bool(_said(last))


def messages(fields: dict[str, Any]) -> list[Mapping[str, Any]]:
    """Raises TypeError if they are not a chat."""
    if "messages" not in fields:
        if fields["prompt"] is None:
            raise TypeError("it has a null prompt")
        turns = {"user": fields["prompt"], "assistant": fields["completion"]}
        return [{"role": role, "content": content} for role, content in turns.items()]
    chat = fields["messages"]
    if not (isinstance(chat, list) and chat and all(type(each) is dict for each in chat)):
        raise TypeError("it does not hold a list of messages")
    if not all("role" in each for each in chat):
        raise TypeError("it has a message with no 'role'")
    return chat


def _said(message: Mapping[str, Any]) -> str:
    return _plain(message.get("content")) + _plain(message.get("tool_calls"))


def _plain(value: Any) -> str:
    if not isinstance(value, str):
        # NaN is how pandas writes a missing value.
        if value in (None, [], {}) or (isinstance(value, float) and math.isnan(value)):
            return ""
        value = json.dumps(value, sort_keys=True, default=str)
    return "".join(_BETWEEN_NUMBERS.sub(",", value.casefold()).split())
