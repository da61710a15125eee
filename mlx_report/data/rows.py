"""A row as a prompt and an answer, whichever form it has, and what makes two rows the same."""

import functools
import hashlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from mlx_report.data.chat_markers import get_first_turn
from mlx_report.data.punctuation import without_punctuation
from mlx_report.data.turn_tags import turns_by_any_tags, turns_by_label, turns_by_role_tags
from mlx_report.integrations.mlx_lm.data import RowFormat, SplitSource

Message = Mapping[str, Any]
_NOT_ANSWERS = ("user", "system", "tool")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_BETWEEN_NUMBERS = re.compile(r"\s(?<=\d\s)\s*(?=\d)")  # "12 3" is not "1 23".
# A shorter exchange, such as "Thanks" and "You're welcome", can end any chat. In UTF-8 bytes.
_MIN_LAST_PROMPT = 12
_MIN_LAST_EXCHANGE = 30
TOO_SHORT = 0  # in place of the hash of such an exchange


class Identity(NamedTuple):
    """Hashes of a row that ignore case and spacing. Runs store them, in this order.

    Attributes:
        whole: All of the row.
        exact_prompt: Like `prompt`, with punctuation and by the row's `turns` alone.
        exact_turns: The same for `turns`.
        exact_exchange: The same for `exchange`.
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
    """A call of a tool."""

    name: str
    arguments: Any


class Row(NamedTuple):
    """`turns` end with the answer. A `text` row has one turn, or two if it holds a prompt."""

    turns: list[Message]
    tools: Any = None
    text: str | None = None
    rejected: Message | None = None  # the other answer of a pair
    is_document: bool = False  # The user has said that its text holds no prompt.

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any], answer_after: str | None = None) -> Self:
        """`fields` are under mlx-lm's default keys. Raises TypeError if they are no row."""
        if "text" in fields:
            return cls._of_text("" if is_null(fields["text"]) else fields["text"], answer_after)
        if "messages" not in fields:
            return cls(exchange(fields["prompt"], fields["completion"]), fields.get("tools"))
        chat = fields["messages"]
        if not (isinstance(chat, list) and chat and all(type(each) is dict for each in chat)):
            raise TypeError("it does not hold a list of messages")
        if not all("role" in each for each in chat):
            raise TypeError("it has a message with no 'role'")
        return cls(chat, fields.get("tools"), rejected=fields.get("rejected"))

    @classmethod
    def from_source(cls, source: SplitSource, index: int) -> Self:
        """Raises KeyError or TypeError if it is no row."""
        return cls.from_fields(
            RowFormat(source.rows).standardize(source.rows[index]), source.answer_after
        )

    @classmethod
    def _of_text(cls, text: Any, answer_after: str | None) -> Self:
        if not isinstance(text, str):
            raise TypeError("it has a text that is no string")
        end = prompt_end(text, answer_after) if answer_after else 0
        if not end:
            turns: list[Message] = [{"role": "assistant", "content": text}]
            return cls(turns, text=text, is_document=answer_after == "")
        answer = get_first_turn(text[end:])
        return cls(exchange(text[: text.find(answer, end)], answer), text=text)

    @property
    def prompt_turns(self) -> list[Message]:
        return self.turns[:-1]

    @property
    def rival(self) -> "Row | None":
        """A pair's prompt with its rejected answer."""
        return Row([*self.prompt_turns, self.rejected], self.tools) if self.rejected else None

    @property
    def has_answer(self) -> bool:
        last = self.turns[-1]
        return last["role"] not in _NOT_ANSWERS and not _is_empty(last)

    @property
    def has_null_prompt(self) -> bool:
        return any(
            each["role"] == "user" and is_null(each.get("content")) for each in self.prompt_turns
        )

    @property
    def has_prompt_and_answer(self) -> bool:
        """Whether it has a prompt, and an answer to expect."""
        return self.has_answer and len(self.turns) > 1

    @property
    def answer(self) -> str:
        """Without any reasoning, and with any tool calls as JSON."""
        last = self.turns[-1]
        calls = [call._asdict() for call in get_tool_calls(last)]
        return json.dumps(calls, ensure_ascii=False, default=str) if calls else words_of(last)

    def split_at_answers(self) -> list[Self]:
        """A row for each turn of the assistant's that is meant to be learned, and itself last."""
        if len(self.turns) < 4:
            return [self]
        ends = (
            end
            for end, turn in enumerate(self.turns[1:-1], 2)
            if turn["role"] == "assistant" and turn.get("weight") != 0 and not _is_empty(turn)
        )
        asks = [each["role"] for each in self.turns]
        first_prompt = asks.index("user") if "user" in asks else 0
        return [*(self._replace(turns=self.turns[:e]) for e in ends if e > first_prompt), self]

    def identity(self) -> Identity:
        """Hash the parts of the row by which leaks are found."""
        return Identity(*self._exact_hashes(), *self._as_chat()._hashes_without_punctuation())

    def earlier_identities(self) -> list[Identity]:
        """Hash the conversation up to each answer but the last."""
        return [row.identity() for row in self._as_chat().split_at_answers()[:-1]]

    def _as_chat(self) -> "Row":
        """Split a `text` row into the turns that it marks. Other rows are returned as they are."""
        if self.text is None or self.is_document:
            return self
        if turns := turns_by_role_tags(self.text):
            return Row([*turns])
        if self.prompt_turns:
            asked = turns_by_label(self.prompt_turns[0]["content"]) or self.prompt_turns
            return Row([*asked, self.turns[-1]])
        return Row([*(turns_by_any_tags(self.text) or self.turns)])

    def _exact_hashes(self) -> tuple[int, ...]:
        answer = _said(self.turns[-1])
        if not self.prompt_turns:
            return (_hash(answer),) * 5
        system = "\1".join(_said(turn) for turn in self.prompt_turns if turn["role"] == "system")
        turns = "\1".join(_said(turn) for turn in self.prompt_turns if turn["role"] != "system")
        if self.text is None:
            rejected = [_said(self.rejected)] if self.rejected else []
            whole = _hash(system, turns, answer, _plain(self.tools), *rejected)
        else:
            whole = _hash(_plain(self.text))  # wherever its answer is taken to begin
        return whole, _hash(system, turns), _hash(turns), _hash(turns, answer), _hash(answer)

    def _hashes_without_punctuation(self) -> tuple[int, ...]:
        answer = _wording(self.turns[-1])
        if not self.prompt_turns:
            return (*[_hash(answer)] * 6, TOO_SHORT)
        system = "\1".join(_wording(turn) for turn in self.prompt_turns if turn["role"] == "system")
        wordings = [_wording(turn) for turn in self.prompt_turns if turn["role"] != "system"]
        turns = "\1".join(wordings)
        last_prompt = wordings[-1] if wordings else ""
        rejected = _wording(self.rejected) if self.rejected else ""
        return (
            _hash(system, turns),
            _hash(turns),
            _hash(turns, answer),
            _hash(system, turns, answer, _plain(self.tools), rejected),
            _hash(system, *wordings[:-1]),
            _hash(last_prompt),
            _hash_last_exchange(last_prompt, answer),
        )

    def kind(self) -> int:
        """What is known of an answer without its question: the system prompt, and its turn."""
        system = (_said(each) for each in self.prompt_turns if each["role"] == "system")
        return _hash(*system, str(len(self.turns))) % 2**31

    def content_id(self) -> str:
        """The same in every process, and for a completion as for the chat that mlx-lm makes."""
        content: Any = [self.turns, self.tools] if self.text is None else self.text
        content = [content, self.rejected] if self.rejected else content
        text = json.dumps(content, sort_keys=True, default=str)
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def exchange(prompt: Any, answer: Any) -> list[Message]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def prompt_end(text: str, separator: str) -> int:
    """Just past the last separator that has words after it, if one has. 0 if there is none."""
    last = text.rfind(separator)
    if last > 0 and not get_first_turn(text[last + len(separator) :]):
        earlier = text.rfind(separator, 0, last)
        last = earlier if earlier > 0 else last
    return last + len(separator) if last > 0 else 0


def is_null(value: Any) -> bool:
    """NaN is how pandas writes a missing value."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def get_message_text(message: Message) -> str:
    """What a message says, with anything but text as JSON."""
    parts = (part for part in (message.get("content"), message.get("tool_calls")) if part)
    return "".join(map(_as_text, parts))


def words_of(message: Message) -> str:
    """Its content, after any reasoning."""
    content = message.get("content")
    if is_null(content):
        return ""
    if isinstance(content, list) and all(_is_a_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    return _as_text(content).rpartition("</think>")[2].strip()


def reasoning_of(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, str) and "</think>" in content:
        return content.rpartition("</think>")[0].rpartition("<think>")[2].strip()
    return next((str(message[key]).strip() for key in _REASONING_KEYS if message.get(key)), "")


def get_tool_calls(message: Message) -> list[ToolCall]:
    calls = message.get("tool_calls")
    if not isinstance(calls, list):
        return []
    functions = (each.get("function", each) for each in calls if isinstance(each, dict))
    return [
        ToolCall(str(each["name"]), each.get("arguments"))
        for each in functions
        if isinstance(each, dict) and "name" in each
    ]


def _is_a_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _is_empty(message: Message) -> bool:
    content = message.get("content")
    if isinstance(content, str) and content and not content.isspace():
        return False
    return not _said(message)


def _hash(*texts: str) -> int:
    """The same in every process, since runs store it."""
    data = "\0".join(texts).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)


def _hash_last_exchange(prompt: str, answer: str) -> int:
    prompt_size = len(prompt.encode(errors="replace"))
    answer_size = len(answer.encode(errors="replace"))
    if prompt_size < _MIN_LAST_PROMPT or prompt_size + answer_size < _MIN_LAST_EXCHANGE:
        return TOO_SHORT
    return _hash(prompt, answer)


def _wording(message: Message) -> str:
    """Return what a message says, without case, spacing and punctuation."""
    content = message.get("content")
    if isinstance(content, list) and all(_is_a_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    wording = _text_wording(content) if isinstance(content, str) else _plain(content)
    return wording + _plain(get_tool_calls(message)) if message.get("tool_calls") else wording


@functools.lru_cache(maxsize=256)  # System prompts and a chat's earlier turns come again and again.
def _text_wording(text: str) -> str:
    return _plain(without_punctuation(text))


def _said(message: Message) -> str:
    said = _plain(message.get("content"))
    return said + _plain(get_tool_calls(message)) if message.get("tool_calls") else said


def _plain(value: Any) -> str:
    if not isinstance(value, str):
        if is_null(value) or value in ([], {}):
            return ""
        value = json.dumps(value, sort_keys=True, default=str)
    return "".join(_BETWEEN_NUMBERS.sub(",", value.casefold()).split())
