"""Which fields of a record are the prompt and the answer."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .rows import Row, is_null, text_of

_CHAT = ("messages", "conversations")
_CHAT_OR_TEXT = (
    "conversation",
    "chat",
    "dialog",
    "dialogue",
    "contents",
)  # by any answer beside it
_SYSTEM = ("system", "system prompt", "system message")
_ASKS = ("prompt", "question", "query", "problem")
_GIVES = ("input", "context", "passage")  # A prompt has these after what it asks.
_TEXTS: tuple[str, ...] = (
    "text",
    "sentence",
    "message",
    "utterance",
    "comment",
    "review",
    "content",
    "input text",
)
_TEXTS += ("article", "document", *_CHAT_OR_TEXT)
_PAIRS = (("user", "assistant"), ("human", "assistant"), ("q", "a"))  # Alone, each is anything.
_ANSWERS = (  # Two of one rank leave it open.
    ("output", "response", "answer", "reply"),
    ("target", "solution", "summary", "translation", "sql", "target text", "output text"),
    ("label text", "label name"),
    ("label", "category", "intent", "class", "sentiment"),
)
_ANY_ANSWER = sum(_ANSWERS, ("completion",))


@dataclass(frozen=True)
class Named:
    """The columns that the user has named: with flags, or as mlx-lm's features."""

    prompt: Sequence[str] = ()
    answer: str | None = None
    prompt_feature: str | None = None
    completion_feature: str | None = None
    chat_feature: str | None = None
    text_feature: str | None = None

    @property
    def flags(self) -> list[str]:
        return [*self.prompt, *filter(None, [self.answer])]


@dataclass(frozen=True)
class Columns:
    """A record has a `chat`, a `prompt` and an `answer`, or a `text`."""

    chat: str | None = None
    prompt: tuple[str, ...] = ()
    answer: str | None = None
    text: str | None = None
    system: str | None = None
    history: str | None = None
    tools: str | None = None

    @property
    def used(self) -> set[str]:
        single = (self.chat, self.answer, self.text, self.system, self.history, self.tools)
        return {*self.prompt, *filter(None, single)}


class _Keys:
    """A record's keys, found whatever their case and spacing."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._by_name: dict[str, list[str]] = {}
        for key in keys:
            self._by_name.setdefault(_plain(key), []).append(key)

    def all(self, *names: str | None) -> list[str]:
        wanted = dict.fromkeys(_plain(name) for name in names if name)
        return [key for name in wanted for key in self._by_name.get(name, ())]

    def first(self, *names: str | None) -> str | None:
        found = self.all(*names)
        return names[0] if names[0] in found else next(iter(found), None)


def columns_in(names: Iterable[str], named: Named) -> Columns | None:
    """None if the names do not tell, or one that a flag gives is not among them."""
    keys = _Keys(names)
    if not all(map(keys.first, named.flags)):
        return None
    system, tools = keys.first(*_SYSTEM), keys.first("tools", "functions")
    if not named.flags:
        chats = _CHAT if keys.all(*_ANY_ANSWER) else (*_CHAT, *_CHAT_OR_TEXT)
        if chat := keys.first(named.chat_feature, *chats):
            return Columns(chat=chat, system=system, tools=tools)
        pairs = (keys.all(*each) for each in _PAIRS)
        if pair := next((each for each in pairs if len(each) == 2), None):
            return Columns(prompt=(pair[0],), answer=pair[1], system=system, tools=tools)
    answer = keys.first(named.answer) or keys.first(named.completion_feature, "completion")
    prompt = [key for name in named.prompt if (key := keys.first(name))]
    if answer is None:
        ranks = ([key for key in keys.all(*rank) if key not in prompt] for rank in _ANSWERS)
        answer, *rivals = next(filter(None, ranks), [""])
        if rivals:
            return None
    if not answer:
        text = None if named.flags else keys.first(named.text_feature, "text")
        return Columns(text=text) if text and not keys.all("instruction", *_ASKS) else None
    prompt = prompt or _usual_prompt(_Keys(key for key in keys.all(*names) if key != answer), named)
    if not prompt:
        return None
    system = None if system in prompt else system
    return Columns(None, tuple(prompt), answer, None, system, keys.first("history"), tools)


def _usual_prompt(keys: _Keys, named: Named) -> list[str]:
    asking = keys.all("instruction", keys.first(named.prompt_feature, *_ASKS), *_GIVES)
    texts = keys.all(named.text_feature, *_TEXTS)
    return asking or (texts if len(texts) == 1 else [])


def unread_fields(record: Mapping[str, Any], row: Row) -> list[str]:
    """Those that look like a part of the task by their names, and that the row lacks."""
    filled = _Keys(key for key, value in record.items() if not is_null(value))
    if row.text is not None and not row.is_question and (answers := filled.all(*_ANY_ANSWER)):
        return answers
    parts = filled.all(*_SYSTEM, "instruction", *_GIVES)
    said = "".join(map(text_of, row.turns)) if parts else ""
    return [key for key in parts if text_of({"content": record[key]}).strip() not in said]


@functools.lru_cache(1024)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()
