"""Which fields of a record are the prompt and the answer."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlx_report.data.chat_markers import has_markers
from mlx_report.data.rows import Row, get_message_text, is_null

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
_LABELS = (*_ANSWERS[2], *_ANSWERS[3], "target")
_MARKS = ("label", "kto tag", "desirable")  # false where an answer is not to be learned
_MARK_WORDS = {
    **dict.fromkeys(("true", "desirable"), True),
    **dict.fromkeys(("false", "undesirable"), False),
    **dict.fromkeys(("1", "1.0", "good"), 1),
    **dict.fromkeys(("0", "0.0", "-1", "bad"), 0),
}
_METADATA_PREFIX = "original_"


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

    def feature(self, default: str) -> str:
        """Return the key that mlx-lm reads in place of one of its default keys."""
        features = {
            "prompt": self.prompt_feature,
            "completion": self.completion_feature,
            "messages": self.chat_feature,
            "text": self.text_feature,
        }
        return features[default] or default

    @property
    def trainer_keys(self) -> set[str]:
        """The keys that mlx-lm gives a meaning, with or without the user's features."""
        defaults = ("prompt", "completion", "messages", "text")
        return {*defaults, *map(self.feature, defaults), "tools", "_dataset"}


@dataclass(frozen=True)
class ColumnMapping:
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


def columns_in(names: Iterable[str], named: Named) -> ColumnMapping | None:
    """None if the names do not tell, or one that a flag gives is not among them."""
    keys = _Keys(names)
    if not all(map(keys.first, named.flags)):
        return None
    system, tools = keys.first(*_SYSTEM), keys.first("tools", "functions")
    if not named.flags:
        chats = _CHAT if keys.all(*_ANY_ANSWER) else (*_CHAT, *_CHAT_OR_TEXT)
        if chat := keys.first(named.chat_feature, *chats):
            return ColumnMapping(chat=chat, system=system, tools=tools)
        pairs = (keys.all(*each) for each in _PAIRS)
        if pair := next((each for each in pairs if len(each) == 2), None):
            return ColumnMapping(prompt=(pair[0],), answer=pair[1], system=system, tools=tools)
    answer = keys.first(named.answer) or keys.first(named.completion_feature, "completion")
    prompt = [key for name in named.prompt if (key := keys.first(name))]
    if answer is None:
        ranks = ([key for key in keys.all(*rank) if key not in prompt] for rank in _ANSWERS)
        answer, *rivals = next(filter(None, ranks), [""])
        if rivals:
            return None
    if not answer:
        text = None if named.flags else keys.first(named.text_feature, "text")
        return ColumnMapping(text=text) if text and not keys.all("instruction", *_ASKS) else None
    prompt = prompt or _usual_prompt(_Keys(key for key in keys.all(*names) if key != answer), named)
    if not prompt:
        return None
    system = None if system in prompt else system
    return ColumnMapping(None, tuple(prompt), answer, None, system, keys.first("history"), tools)


def _usual_prompt(keys: _Keys, named: Named) -> list[str]:
    asking = keys.all("instruction", keys.first(named.prompt_feature, *_ASKS), *_GIVES)
    texts = keys.all(named.text_feature, *_TEXTS)
    # A context only adds to a text. Beside any other prompt, a text is often the formatted row.
    if len(texts) == 1 and asking == keys.all("context"):
        return texts + asking
    return asking


def unread_fields(record: Mapping[str, Any], row: Row) -> list[str]:
    """List the fields that are named like a part of the task, and that the row lacks."""
    filled = _Keys(key for key, value in record.items() if not is_null(value))
    if row.text is not None:
        answers = filled.all(*_ANY_ANSWER)
        if answers and not _holds_its_answer(row, {key: record[key] for key in answers}):
            return answers
    parts = filled.all(*_SYSTEM, "instruction", *_GIVES)
    said = "".join(map(get_message_text, row.turns)) if parts else ""
    return [key for key in parts if get_message_text({"content": record[key]}).strip() not in said]


def _holds_its_answer(row: Row, answers: dict[str, Any]) -> bool:
    """Tell whether a `text` row is a whole example, though it has columns named like answers."""
    if not row.has_prompt_and_answer:
        return False
    ending = get_message_text(row.turns[-1]).strip()
    for key, value in answers.items():
        answer = get_message_text({"content": value}).strip()
        is_label = _plain(key) in _LABELS  # It is short, and may be in the text by chance.
        if answer == ending or (answer and answer in ending and not is_label):
            return True
    # Formatted examples often come with a topic. Headings alone do not make a text one.
    text = row.text or ""
    is_formatted = has_markers(text) or "### Response" in text or "### Assistant" in text
    return is_formatted and not any(_plain(key).startswith("label") for key in answers)


def desirability(record: Mapping[str, Any]) -> Any:
    """Return the value that marks an answer as wanted or not, as in KTO data, or None.

    False is certain, while 0 and -1 may be a class. Of several marks, the least favourable counts.
    """
    marks = []
    for key in _Keys(record).all(*_MARKS):
        value = record[key]
        if isinstance(value, str):
            value = _MARK_WORDS.get(value.strip().lower())
        if value in (-1, 0, 1):
            marks.append(value)
    return min(marks, key=lambda mark: (mark is not False, mark), default=None)


def is_task_field(key: str, *, in_text_row: bool) -> bool:
    """Tell whether `unread_fields` would take a key for a part of the task."""
    name = _plain(key)
    return name in (*_SYSTEM, "instruction", *_GIVES) or (in_text_row and name in _ANY_ANSWER)


def with_metadata(
    row: dict[str, Any], metadata: Mapping[str, Any], is_reserved: Callable[[str], bool]
) -> dict[str, Any]:
    """Add other columns to a row. One whose name is reserved gets a prefix.

    Nulls are kept, because mlx-lm sorts rows into batches by their number of keys.
    """
    row = dict(row)
    for key, value in metadata.items():
        name = key
        while name in row or is_reserved(name) or (name != key and name in metadata):
            name = _METADATA_PREFIX + name
        row[name] = value
    return row


def prompt_columns_in(names: Iterable[str], named: Named) -> ColumnMapping:
    """Find the prompt of a record whose answers have fixed names, as a pair's do."""
    keys = _Keys(names)
    system = keys.first(*_SYSTEM)
    if named.prompt:
        prompt = keys.all(*named.prompt)
        if len(prompt) < len(named.prompt):
            return ColumnMapping()
        return ColumnMapping(prompt=tuple(prompt), system=None if system in prompt else system)
    if keys.first(named.feature("prompt")):
        return ColumnMapping(prompt=tuple(keys.all(named.feature("prompt"))[:1]), system=system)
    chat = keys.first(named.chat_feature, *_CHAT)
    if chat:
        return ColumnMapping(chat=chat, system=system)
    prompt = _usual_prompt(keys, named)
    return ColumnMapping(prompt=tuple(prompt), system=system, history=keys.first("history"))


@functools.lru_cache(1024)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()
