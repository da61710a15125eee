"""A row as a prompt and an answer, whichever form it has, and what makes two rows the same."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from ..trainers.mlx_lm.data import RowFormat, Source
from .markup import first_turn

Message = Mapping[str, Any]
_NOT_ANSWERS = ("user", "system", "tool")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_BETWEEN_NUMBERS = re.compile(r"\s(?<=\d\s)\s*(?=\d)")  # "12 3" is not "1 23".


class Identity(NamedTuple):
    """Hashes of a row that pass over case and spacing."""

    whole: int
    prompt: int  # with any system prompt, which may be what holds the question
    turns: int  # the prompt without it
    exchange: int  # the turns and the answer
    answer: int


class Call(NamedTuple):
    """A call of a tool."""

    name: str
    arguments: Any


class Row(NamedTuple):
    """`turns` end with the answer. A `text` row has one turn, or two if it holds a prompt."""

    turns: list[Message]
    tools: Any = None
    text: str | None = None
    rejected: Message | None = None  # the other answer of a pair

    @classmethod
    def of(cls, fields: Mapping[str, Any], answer_after: str | None = None) -> Self:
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
    def at(cls, source: Source, index: int) -> Self:
        """Raises KeyError or TypeError if it is no row."""
        return cls.of(RowFormat(source.rows).standard(source.rows[index]), source.answer_after)

    @classmethod
    def _of_text(cls, text: Any, answer_after: str | None) -> Self:
        if not isinstance(text, str):
            raise TypeError("it has a text that is no string")
        end = prompt_end(text, answer_after) if answer_after else 0
        if not end:
            return cls([{"role": "assistant", "content": text}], text=text)
        answer = first_turn(text[end:])
        return cls(exchange(text[: text.find(answer, end)], answer), text=text)

    @property
    def asked(self) -> list[Message]:
        return self.turns[:-1]

    @property
    def rival(self) -> "Row | None":
        """A pair's prompt with its rejected answer."""
        return Row([*self.asked, self.rejected], self.tools) if self.rejected else None

    @property
    def has_answer(self) -> bool:
        last = self.turns[-1]
        return last["role"] not in _NOT_ANSWERS and not _is_empty(last)

    @property
    def has_null_prompt(self) -> bool:
        return any(each["role"] == "user" and is_null(each.get("content")) for each in self.asked)

    @property
    def is_question(self) -> bool:
        """Whether it has a prompt, and an answer to expect."""
        return self.has_answer and len(self.turns) > 1

    @property
    def answer(self) -> str:
        """Without any reasoning, and with any tool calls as JSON."""
        last = self.turns[-1]
        calls = [call._asdict() for call in calls_of(last)]
        return json.dumps(calls, ensure_ascii=False, default=str) if calls else words_of(last)

    def up_to_each_answer(self) -> list[Self]:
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
        if not self.asked:
            return Identity(*[_hash(_said(self.turns[0]))] * 5)
        system = "\1".join(_said(each) for each in self.asked if each["role"] == "system")
        turns = "\1".join(_said(each) for each in self.asked if each["role"] != "system")
        said = _said(self.turns[-1])
        if self.text is None:
            others = [_said(self.rejected)] if self.rejected else []
            whole = _hash(system, turns, said, _plain(self.tools), *others)
        else:
            whole = _hash(_plain(self.text))  # wherever its answer is taken to begin
        return Identity(whole, _hash(system, turns), _hash(turns), _hash(turns, said), _hash(said))

    def kind(self) -> int:
        """What is known of an answer without its question: the system prompt, and its turn."""
        system = (_said(each) for each in self.asked if each["role"] == "system")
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
    if last > 0 and not first_turn(text[last + len(separator) :]):
        earlier = text.rfind(separator, 0, last)
        last = earlier if earlier > 0 else last
    return last + len(separator) if last > 0 else 0


def is_null(value: Any) -> bool:
    """NaN is how pandas writes a missing value."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def text_of(message: Message) -> str:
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


def calls_of(message: Message) -> list[Call]:
    calls = message.get("tool_calls")
    if not isinstance(calls, list):
        return []
    functions = (each.get("function", each) for each in calls if isinstance(each, dict))
    return [
        Call(str(each["name"]), each.get("arguments"))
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


def _said(message: Message) -> str:
    said = _plain(message.get("content"))
    return said + _plain(calls_of(message)) if message.get("tool_calls") else said


def _plain(value: Any) -> str:
    if not isinstance(value, str):
        if is_null(value) or value in ([], {}):
            return ""
        value = json.dumps(value, sort_keys=True, default=str)
    return "".join(_BETWEEN_NUMBERS.sub(",", value.casefold()).split())
