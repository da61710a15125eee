"""Detect which columns of a record are the prompt and the answer, from their names."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlx_report.data.chat_markers import has_chat_markers
from mlx_report.data.rows import Row, get_message_text, is_null

# Common column names, as `_normalize_name` spells them.
_CHAT = ("messages", "conversations")
# These hold a chat, unless the record also has an answer column. Then they are its prompt.
_CHAT_OR_TEXT = ("conversation", "chat", "dialog", "dialogue", "contents")
_SYSTEM = ("system", "system prompt", "system message")
_TOOLS = ("tools", "functions")
_QUESTION = ("prompt", "question", "query", "problem")
_CONTEXT = ("input", "context", "passage")  # In a prompt, these follow the question.
_TEXT = (
    "text",
    "sentence",
    "message",
    "utterance",
    "comment",
    "review",
    "content",
    "input text",
    "article",
    "document",
    *_CHAT_OR_TEXT,
)
# These count only as a pair, since one of them alone could mean anything.
_NAME_PAIRS = (("user", "assistant"), ("human", "assistant"), ("q", "a"))
_ANSWERS_BY_RANK = (  # Two columns of the same rank are ambiguous.
    ("output", "response", "answer", "reply"),
    ("target", "solution", "summary", "translation", "sql", "target text", "output text"),
    ("label text", "label name"),
    ("label", "category", "intent", "class", "sentiment"),
)
_ANY_ANSWER = sum(_ANSWERS_BY_RANK, ("completion",))
_LABELS = (*_ANSWERS_BY_RANK[2], *_ANSWERS_BY_RANK[3], "target")
_DESIRABILITY = ("label", "kto tag", "desirable")  # false where an answer is not to be learned
_DESIRABILITY_WORDS = {
    **dict.fromkeys(("true", "desirable"), True),
    **dict.fromkeys(("false", "undesirable"), False),
    **dict.fromkeys(("1", "1.0", "good"), 1),
    **dict.fromkeys(("0", "0.0", "-1", "bad"), 0),
}
_METADATA_PREFIX = "original_"


@dataclass(frozen=True)
class ColumnOptions:
    """The columns that the user has named.

    Attributes:
        prompt: The values of `--prompt-column`.
        answer: The value of `--answer-column`.
        prompt_feature: The mlx-lm setting of that name, as are the other features.
    """

    prompt: Sequence[str] = ()
    answer: str | None = None
    prompt_feature: str | None = None
    completion_feature: str | None = None
    chat_feature: str | None = None
    text_feature: str | None = None

    @property
    def flag_columns(self) -> list[str]:
        """The columns that `--prompt-column` and `--answer-column` name."""
        columns = list(self.prompt)
        if self.answer:
            columns.append(self.answer)
        return columns

    def get_key(self, default: str) -> str:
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
        return {*defaults, *map(self.get_key, defaults), "tools", "_dataset"}


@dataclass(frozen=True)
class ColumnMapping:
    """The key of each part of a record: a `chat`, a `prompt` and an `answer`, or a `text`."""

    chat: str | None = None
    prompt: tuple[str, ...] = ()
    answer: str | None = None
    text: str | None = None
    system: str | None = None
    history: str | None = None
    tools: str | None = None

    @property
    def used_keys(self) -> set[str]:
        """All the keys that the mapping names."""
        optional = (self.chat, self.answer, self.text, self.system, self.history, self.tools)
        return {*self.prompt, *(key for key in optional if key)}


class _KeyIndex:
    """Looks up a record's keys by name, ignoring case, spaces, hyphens and underscores."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._by_name: dict[str, list[str]] = {}
        for key in keys:
            self._by_name.setdefault(_normalize_name(key), []).append(key)

    def find_all(self, *names: str | None) -> list[str]:
        """Return the keys that match any of the names, in the order of the names."""
        normalized = dict.fromkeys(_normalize_name(name) for name in names if name)
        return [key for name in normalized for key in self._by_name.get(name, ())]

    def find(self, *names: str | None) -> str | None:
        """Return the first matching key, preferring one spelled exactly like the first name."""
        matches = self.find_all(*names)
        if names[0] in matches:
            return names[0]
        return matches[0] if matches else None


def detect_columns(names: Iterable[str], column_options: ColumnOptions) -> ColumnMapping | None:
    """Decide from a record's column names which hold the chat, the prompt and answer, or the text.

    Returns:
        The mapping, or None if the names are ambiguous or lack a column that a flag names.
    """
    keys = _KeyIndex(names)
    if not all(map(keys.find, column_options.flag_columns)):
        return None
    if not column_options.flag_columns:
        chat_columns = _detect_chat_columns(keys, column_options)
        if chat_columns:
            return chat_columns

    prompt = [key for key in map(keys.find, column_options.prompt) if key]
    answers = _find_answer_candidates(keys, column_options, prompt)
    if len(answers) > 1:
        return None
    if not answers or not answers[0]:
        return _detect_text_column(keys, column_options)
    answer = answers[0]
    if not prompt:
        other_keys = _KeyIndex(key for key in keys.find_all(*names) if key != answer)
        prompt = _find_default_prompt(other_keys, column_options)
    if not prompt:
        return None
    system = keys.find(*_SYSTEM)
    return ColumnMapping(
        prompt=tuple(prompt),
        answer=answer,
        system=None if system in prompt else system,
        history=keys.find("history"),
        tools=keys.find(*_TOOLS),
    )


def find_missing_columns(names: Iterable[str], column_options: ColumnOptions) -> list[str]:
    """Return the columns that a flag names but that are not among `names`."""
    keys = _KeyIndex(names)
    return [column for column in column_options.flag_columns if not keys.find(column)]


def _detect_chat_columns(keys: _KeyIndex, column_options: ColumnOptions) -> ColumnMapping | None:
    """Find a column of messages, or a pair of columns such as "user" and "assistant"."""
    system = keys.find(*_SYSTEM)
    tools = keys.find(*_TOOLS)
    chat_names = _CHAT if keys.find_all(*_ANY_ANSWER) else (*_CHAT, *_CHAT_OR_TEXT)
    chat = keys.find(column_options.chat_feature, *chat_names)
    if chat:
        return ColumnMapping(chat=chat, system=system, tools=tools)
    for names in _NAME_PAIRS:
        pair = keys.find_all(*names)
        if len(pair) == 2:
            return ColumnMapping(prompt=(pair[0],), answer=pair[1], system=system, tools=tools)
    return None


def _find_answer_candidates(
    keys: _KeyIndex, column_options: ColumnOptions, prompt: list[str]
) -> list[str]:
    """Return the answer column that the user named, or else the best-ranked ones."""
    completion = keys.find(column_options.completion_feature, "completion")
    answer = keys.find(column_options.answer) or completion
    if answer is not None:
        return [answer]
    for names in _ANSWERS_BY_RANK:
        candidates = [key for key in keys.find_all(*names) if key not in prompt]
        if candidates:
            return candidates
    return []


def _detect_text_column(keys: _KeyIndex, column_options: ColumnOptions) -> ColumnMapping | None:
    """Find the text of a record that has no answer column, unless it has a prompt column."""
    if column_options.flag_columns or keys.find_all("instruction", *_QUESTION):
        return None
    text = keys.find(column_options.text_feature, "text")
    return ColumnMapping(text=text) if text else None


def _find_default_prompt(keys: _KeyIndex, column_options: ColumnOptions) -> list[str]:
    """Return the columns that make up the prompt when no flag names them, in order."""
    question = keys.find(column_options.prompt_feature, *_QUESTION)
    prompt_keys = keys.find_all("instruction", question, *_CONTEXT)
    texts = keys.find_all(column_options.text_feature, *_TEXT)
    # A context only adds to a text. Beside any other prompt, a text is often the formatted row.
    if len(texts) == 1 and prompt_keys == keys.find_all("context"):
        return texts + prompt_keys
    return prompt_keys


def find_unread_fields(record: Mapping[str, Any], row: Row) -> list[str]:
    """List the fields, such as `input`, that seem part of the task but are not in the row."""
    filled_keys = _KeyIndex(key for key, value in record.items() if not is_null(value))
    if row.text is not None:
        answers = filled_keys.find_all(*_ANY_ANSWER)
        if answers and not _is_complete_example(row, {key: record[key] for key in answers}):
            return answers
    parts = filled_keys.find_all(*_SYSTEM, "instruction", *_CONTEXT)
    row_text = "".join(map(get_message_text, row.turns)) if parts else ""
    return [
        key for key in parts if get_message_text({"content": record[key]}).strip() not in row_text
    ]


def _is_complete_example(row: Row, answers: dict[str, Any]) -> bool:
    """Return whether a `text` row holds its own answer, despite columns named like answers."""
    if not row.has_prompt_and_answer:
        return False
    ending = get_message_text(row.turns[-1]).strip()
    for key, value in answers.items():
        answer = get_message_text({"content": value}).strip()
        is_label = _normalize_name(key) in _LABELS  # It is short, and may be in the text by chance.
        if answer == ending or (answer and answer in ending and not is_label):
            return True
    # Formatted examples often come with a topic. Headings alone do not make a text one.
    text = row.text or ""
    is_formatted = has_chat_markers(text) or "### Response" in text or "### Assistant" in text
    return is_formatted and not any(_normalize_name(key).startswith("label") for key in answers)


def get_desirability(record: Mapping[str, Any]) -> Any:
    """Return the value that marks an answer as wanted or not, as in KTO data, or None.

    False is certain, while 0 and -1 may be a class. Of several, the least favourable counts.
    """
    flags = []
    for key in _KeyIndex(record).find_all(*_DESIRABILITY):
        value = record[key]
        if isinstance(value, str):
            value = _DESIRABILITY_WORDS.get(value.strip().lower())
        if value in (-1, 0, 1):
            flags.append(value)
    return min(flags, key=lambda flag: (flag is not False, flag), default=None)


def is_task_field(key: str, *, in_text_row: bool) -> bool:
    """Return whether `find_unread_fields` would take a key for a part of the task."""
    name = _normalize_name(key)
    return name in (*_SYSTEM, "instruction", *_CONTEXT) or (in_text_row and name in _ANY_ANSWER)


def add_metadata(
    row: dict[str, Any], metadata: Mapping[str, Any], is_reserved: Callable[[str], bool]
) -> dict[str, Any]:
    """Return a copy of a row with extra columns, adding a prefix to any name that is reserved.

    Nulls are kept, because mlx-lm sorts rows into batches by their number of keys.
    """
    row = dict(row)
    for key, value in metadata.items():
        name = key
        while name in row or is_reserved(name) or (name != key and name in metadata):
            name = _METADATA_PREFIX + name
        row[name] = value
    return row


def detect_prompt_columns(names: Iterable[str], column_options: ColumnOptions) -> ColumnMapping:
    """Find the prompt columns of a preference or reward record, whose answers have fixed names."""
    keys = _KeyIndex(names)
    system = keys.find(*_SYSTEM)
    if column_options.prompt:
        prompt = keys.find_all(*column_options.prompt)
        if len(prompt) < len(column_options.prompt):
            return ColumnMapping()
        return ColumnMapping(prompt=tuple(prompt), system=None if system in prompt else system)
    prompt_keys = keys.find_all(column_options.get_key("prompt"))
    if prompt_keys:
        return ColumnMapping(prompt=(prompt_keys[0],), system=system)
    chat = keys.find(column_options.chat_feature, *_CHAT)
    if chat:
        return ColumnMapping(chat=chat, system=system)
    prompt = _find_default_prompt(keys, column_options)
    return ColumnMapping(prompt=tuple(prompt), system=system, history=keys.find("history"))


@functools.lru_cache(1024)
def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()
