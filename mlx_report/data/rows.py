"""One form for chat, completion and text rows, and the hashes that identify a row.

Runs store these hashes and ids, so their inputs must never change.
"""

import functools
import hashlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from mlx_report.data.chat_markers import get_first_turn
from mlx_report.data.punctuation import strip_punctuation
from mlx_report.data.turn_tags import split_at_any_tags, split_at_role_labels, split_at_role_tags
from mlx_report.integrations.mlx_lm.data import RowFormat, SplitSource

Message = Mapping[str, Any]
_NON_ANSWER_ROLES = ("user", "system", "tool")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_BETWEEN_NUMBERS = re.compile(r"\s(?<=\d\s)\s*(?=\d)")  # "12 3" is not "1 23".
# A shorter exchange, such as "Thanks" and "You're welcome", can end any chat. In UTF-8 bytes.
_MIN_LAST_PROMPT_BYTES = 12
_MIN_LAST_EXCHANGE_BYTES = 30
TOO_SHORT = 0  # in place of the hash of such an exchange
REPLAY_KEY = "replay"


class RowIdentity(NamedTuple):
    """Hashes of a row that ignore case and spacing. Runs store them, in this order.

    Attributes:
        whole: All of the row.
        exact_prompt: Like `prompt`, but with punctuation, and without splitting text at its tags.
        exact_turns: The same variant of `turns`.
        exact_exchange: The same variant of `exchange`.
        answer: The answer. This and those above are all that runs stored up to 0.3.
        prompt: All that precedes the answer. This and those below also ignore punctuation.
        turns: The prompt without its system prompt.
        exchange: Those turns and the answer.
        content: All of the row.
        context: All that precedes the last turn of the prompt.
        last_prompt: That turn.
        last_exchange: That turn and the answer, or `TOO_SHORT`.
    """

    whole: int
    exact_prompt: int
    exact_turns: int
    exact_exchange: int
    answer: int
    prompt: int
    turns: int
    exchange: int
    content: int
    context: int
    last_prompt: int
    last_exchange: int


class ToolCall(NamedTuple):
    """The name and the arguments of a tool call in a message."""

    name: str
    arguments: Any


class Row(NamedTuple):
    """A row of a data set as a list of messages that ends with the answer.

    Attributes:
        turns: The messages. A `text` row has one, or two if it holds a prompt.
        tools: The tool definitions that are passed to the chat template.
        text: The original string of a `text` row.
        rejected: The rejected answer of a preference pair.
        is_document: Whether the user has declared that the text holds no prompt.
    """

    turns: list[Message]
    tools: Any = None
    text: str | None = None
    rejected: Message | None = None
    is_document: bool = False

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any], answer_after: str | None = None) -> Self:
        """Build a row from a record that uses mlx-lm's default keys.

        Args:
            answer_after: The separator that precedes the answer in a `text` row.

        Raises:
            TypeError: The fields are not a valid row.
        """
        if "text" in fields:
            text = "" if is_null(fields["text"]) else fields["text"]
            return cls._from_text(text, answer_after)
        if "messages" not in fields:
            return cls(make_exchange(fields["prompt"], fields["completion"]), fields.get("tools"))
        chat = fields["messages"]
        if not (isinstance(chat, list) and chat and all(type(turn) is dict for turn in chat)):
            raise TypeError("it does not contain a list of messages")
        if not all("role" in turn for turn in chat):
            raise TypeError("it has a message with no 'role'")
        return cls(chat, fields.get("tools"), rejected=fields.get("rejected"))

    @classmethod
    def from_source(cls, source: SplitSource, index: int) -> Self:
        """Read the row at an index of a split. Raises KeyError or TypeError if it is invalid."""
        fields = RowFormat(source.rows).standardize(source.rows[index])
        return cls.from_fields(fields, source.answer_after)

    @classmethod
    def _from_text(cls, text: Any, answer_after: str | None) -> Self:
        if not isinstance(text, str):
            raise TypeError("it has a text that is not a string")
        end = find_prompt_end(text, answer_after) if answer_after else 0
        if not end:
            turns: list[Message] = [{"role": "assistant", "content": text}]
            return cls(turns, text=text, is_document=answer_after == "")
        answer = get_first_turn(text[end:])
        prompt = text[: text.find(answer, end)]
        return cls(make_exchange(prompt, answer), text=text)

    @property
    def prompt_turns(self) -> list[Message]:
        """All messages before the answer."""
        return self.turns[:-1]

    @property
    def rejected_row(self) -> "Row | None":
        """The prompt of a preference pair with its rejected answer, or None for other rows."""
        if not self.rejected:
            return None
        return Row([*self.prompt_turns, self.rejected], self.tools)

    @property
    def has_answer(self) -> bool:
        """Whether the last message is an answer that is not empty."""
        last = self.turns[-1]
        return last["role"] not in _NON_ANSWER_ROLES and not _is_empty(last)

    @property
    def has_null_prompt(self) -> bool:
        """Whether a user message has null or NaN as its content."""
        return any(
            turn["role"] == "user" and is_null(turn.get("content")) for turn in self.prompt_turns
        )

    @property
    def has_prompt_and_answer(self) -> bool:
        """Whether the row has a prompt to generate from and an answer to compare with."""
        return self.has_answer and len(self.turns) > 1

    @property
    def answer(self) -> str:
        """The text of the answer without its reasoning, or its tool calls as JSON."""
        last = self.turns[-1]
        calls = [call._asdict() for call in get_tool_calls(last)]
        if calls:
            return json.dumps(calls, ensure_ascii=False, default=str)
        return get_content_text(last)

    def split_at_answers(self) -> list[Self]:
        """Return the chat cut after each assistant turn that is to be learned, shortest first.

        The last item is always the whole row.
        """
        if len(self.turns) < 4:
            return [self]
        roles = [turn["role"] for turn in self.turns]
        first_prompt = roles.index("user") if "user" in roles else 0
        prefixes = []
        for end, turn in enumerate(self.turns[1:-1], 2):
            is_learned = turn["role"] == "assistant" and turn.get("weight") != 0
            if is_learned and not _is_empty(turn) and end > first_prompt:
                prefixes.append(self._replace(turns=self.turns[:end]))
        return [*prefixes, self]

    def identity(self) -> RowIdentity:
        """Hash the parts of the row by which leaks are found."""
        return RowIdentity(*self._exact_hashes(), *self._to_chat()._hashes_without_punctuation())

    def earlier_identities(self) -> list[RowIdentity]:
        """Hash the conversation up to each answer but the last."""
        return [row.identity() for row in self._to_chat().split_at_answers()[:-1]]

    def _to_chat(self) -> "Row":
        """Split a `text` row into the turns that it marks. Other rows are returned as they are."""
        if self.text is None or self.is_document:
            return self
        turns = split_at_role_tags(self.text)
        if turns:
            return Row([*turns])
        if self.prompt_turns:
            prompt_turns = (
                split_at_role_labels(self.prompt_turns[0]["content"]) or self.prompt_turns
            )
            return Row([*prompt_turns, self.turns[-1]])
        return Row([*(split_at_any_tags(self.text) or self.turns)])

    def _exact_hashes(self) -> tuple[int, ...]:
        """Compute the fields of `RowIdentity` from `whole` to `answer`."""
        answer = _normalize_message(self.turns[-1])
        if not self.prompt_turns:
            return (_hash(answer),) * 5
        system = "\1".join(
            _normalize_message(turn) for turn in self.prompt_turns if turn["role"] == "system"
        )
        turns = "\1".join(
            _normalize_message(turn) for turn in self.prompt_turns if turn["role"] != "system"
        )
        if self.text is None:
            rejected = [_normalize_message(self.rejected)] if self.rejected else []
            whole = _hash(system, turns, answer, _normalize(self.tools), *rejected)
        else:
            whole = _hash(_normalize(self.text))  # wherever its answer is taken to begin
        return whole, _hash(system, turns), _hash(turns), _hash(turns, answer), _hash(answer)

    def _hashes_without_punctuation(self) -> tuple[int, ...]:
        """Compute the fields of `RowIdentity` from `prompt` to `last_exchange`."""
        answer = _normalize_wording(self.turns[-1])
        if not self.prompt_turns:
            return (*[_hash(answer)] * 6, TOO_SHORT)
        system = "\1".join(
            _normalize_wording(turn) for turn in self.prompt_turns if turn["role"] == "system"
        )
        wordings = [
            _normalize_wording(turn) for turn in self.prompt_turns if turn["role"] != "system"
        ]
        turns = "\1".join(wordings)
        last_prompt = wordings[-1] if wordings else ""
        rejected = _normalize_wording(self.rejected) if self.rejected else ""
        return (
            _hash(system, turns),
            _hash(turns),
            _hash(turns, answer),
            _hash(system, turns, answer, _normalize(self.tools), rejected),
            _hash(system, *wordings[:-1]),
            _hash(last_prompt),
            _hash_last_exchange(last_prompt, answer),
        )

    def kind(self) -> int:
        """Hash the system prompt and the number of turns, which group comparable answers.

        They are all that is known about an answer without reading the user's prompt.
        """
        system = (
            _normalize_message(turn) for turn in self.prompt_turns if turn["role"] == "system"
        )
        return _hash(*system, str(len(self.turns))) % 2**31

    def content_id(self) -> str:
        """Return a hex hash of the row's exact content.

        It is the same in every process, and for a completion as for the chat that mlx-lm makes.
        """
        content: Any = [self.turns, self.tools] if self.text is None else self.text
        if self.rejected:
            content = [content, self.rejected]
        text = json.dumps(content, sort_keys=True, default=str)
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def make_exchange(prompt: Any, answer: Any) -> list[Message]:
    """Return a user message and the assistant's answer as a chat."""
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def find_prompt_end(text: str, separator: str) -> int:
    """Return the index just past the last separator, or 0 if no separator follows a prompt.

    If no answer follows the last separator, the one before it is used.
    """
    position = text.rfind(separator)
    if position <= 0:
        return 0
    if not get_first_turn(text[position + len(separator) :]):
        earlier = text.rfind(separator, 0, position)
        if earlier > 0:
            position = earlier
    return position + len(separator)


def is_replayed(record: Any) -> bool:
    """Return whether a record holds the base model's own answer, and so is not a task row."""
    return isinstance(record, Mapping) and record.get(REPLAY_KEY) is True


def is_null(value: Any) -> bool:
    """Return whether a value is None or NaN, which is how pandas writes a missing value."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def get_message_text(message: Message) -> str:
    """Return a message's content and tool calls as one string, with non-text values as JSON."""
    parts = (part for part in (message.get("content"), message.get("tool_calls")) if part)
    return "".join(map(_to_text, parts))


def get_content_text(message: Message) -> str:
    """Return a message's content as text, without any leading `<think>` block."""
    content = message.get("content")
    if is_null(content):
        return ""
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    return _to_text(content).rpartition("</think>")[2].strip()


def get_reasoning(message: Message) -> str:
    """Return a message's reasoning, from its `<think>` block or from a key such as `thinking`."""
    content = message.get("content")
    if isinstance(content, str) and "</think>" in content:
        return content.rpartition("</think>")[0].rpartition("<think>")[2].strip()
    for key in _REASONING_KEYS:
        if message.get(key):
            return str(message[key]).strip()
    return ""


def get_tool_calls(message: Message) -> list[ToolCall]:
    """Return a message's tool calls, skipping any that are malformed."""
    calls = message.get("tool_calls")
    if not isinstance(calls, list):
        return []
    functions = (call.get("function", call) for call in calls if isinstance(call, dict))
    return [
        ToolCall(str(function["name"]), function.get("arguments"))
        for function in functions
        if isinstance(function, dict) and "name" in function
    ]


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _to_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _is_empty(message: Message) -> bool:
    content = message.get("content")
    if isinstance(content, str) and content and not content.isspace():
        return False
    return not _normalize_message(message)


def _hash(*texts: str) -> int:
    """Hash texts to a signed 64-bit number that is the same in every process."""
    data = "\0".join(texts).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)


def _hash_last_exchange(prompt: str, answer: str) -> int:
    """Hash a prompt and its answer, or return `TOO_SHORT` if any chat could end with them."""
    prompt_size = len(prompt.encode(errors="replace"))
    answer_size = len(answer.encode(errors="replace"))
    if prompt_size < _MIN_LAST_PROMPT_BYTES or prompt_size + answer_size < _MIN_LAST_EXCHANGE_BYTES:
        return TOO_SHORT
    return _hash(prompt, answer)


def _normalize_wording(message: Message) -> str:
    """Return a message's content and tool calls without case, spacing and punctuation."""
    content = message.get("content")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    wording = _normalize_prose(content) if isinstance(content, str) else _normalize(content)
    if message.get("tool_calls"):
        wording += _normalize(get_tool_calls(message))
    return wording


@functools.lru_cache(maxsize=256)  # System prompts and a chat's earlier turns come again and again.
def _normalize_prose(text: str) -> str:
    return _normalize(strip_punctuation(text))


def _normalize_message(message: Message) -> str:
    """Return a message's content and tool calls without case and spacing."""
    text = _normalize(message.get("content"))
    if message.get("tool_calls"):
        text += _normalize(get_tool_calls(message))
    return text


def _normalize(value: Any) -> str:
    """Return a value as case-folded text without whitespace. Non-text values become JSON."""
    if not isinstance(value, str):
        if is_null(value) or value in ([], {}):
            return ""
        value = json.dumps(value, sort_keys=True, default=str)
    return "".join(_BETWEEN_NUMBERS.sub(",", value.casefold()).split())
