"""What a chat template does to a row.

One rule: each message that matters survives it, the prompt is the start of the row, and the
learned tokens hold the answer.
"""

import json
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.rows import Message, Row, get_tool_calls, is_null, reasoning_of, words_of

_THINKING_OFF = {"enable_thinking": False}


class Fault(NamedTuple):
    """A kind of problem, with words of its own where those of the kind would say too little."""

    kind: str
    what: str = ""


class TemplateFaults:
    """Follows chats through one template."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._prompt_fits = template, dict[Hashable, bool]()

    def of(self, row: Row, tokens: list[int], masked: int) -> Iterator[Fault]:
        """`tokens` are the chat's, of which the first `masked` are not learned."""
        reading = _Reading(self._template.tokenizer, tokens)
        for turn in row.prompt_turns:
            yield from self._faults_of(turn, reading, is_the_answer=False)
        reading.begin_the_answer()
        yield from self._faults_of(row.turns[-1], reading, is_the_answer=True)
        if masked and not reading.holds_the_answer(tokens[masked:]):
            yield Fault("hidden_answer")
        elif row.prompt_turns and not self._begins_with_its_prompt(row):
            yield Fault("other_prompt")

    def _faults_of(
        self, turn: Message, reading: "_Reading", *, is_the_answer: bool
    ) -> Iterator[Fault]:
        content, calls = turn.get("content"), get_tool_calls(turn)
        # Templates leave out the reasoning of earlier turns by design.
        if is_the_answer and not reading.passes(reasoning_of(turn)):
            yield Fault("dropped_reasoning")
        if isinstance(content, list | dict) and content and reading.passes(repr(content)):
            if turn["role"] != "tool":
                yield Fault("python_text")
        elif not is_null(content) and (is_the_answer or not calls):
            if not (reading.passes(words_of(turn)) or _is_data_from_a_tool(turn)):
                yield Fault("dropped_message", _what_is_dropped(turn))
            if isinstance(content, str):
                if self._template.untemplated(turn) != [turn]:
                    yield Fault("already_templated")
                elif self._template.has_special_token(content):
                    yield Fault("special_token")
        for name, arguments in calls:
            if not reading.passes(name):
                yield Fault("dropped_tool_call")
            elif isinstance(arguments, str) and reading.has_quoted(arguments):
                yield Fault("quoted_twice")

    def _begins_with_its_prompt(self, row: Row) -> bool:
        """With thinking on or off. It depends on a row's shape alone, so each is rendered once."""
        last = row.turns[-1]
        roles = tuple(each["role"] for each in row.turns[-3:])
        shape = roles, bool(row.tools), bool(reasoning_of(last)), bool(get_tool_calls(last))
        if shape not in self._prompt_fits:
            whole = self._template.render(row.turns, row.tools)
            self._prompt_fits[shape] = last["role"] != "assistant" or any(
                whole.startswith(
                    self._template.render(
                        row.prompt_turns, row.tools, add_generation_prompt=True, **each
                    ).rstrip()
                )
                for each in ({}, _THINKING_OFF)
            )
        return self._prompt_fits[shape]


class _Reading:
    """Goes through a rendered row from its start, so that a short text is not found elsewhere."""

    def __init__(self, tokenizer: Any, tokens: list[int]) -> None:
        self._tokenizer, self._text, self._at = tokenizer, tokenizer.decode(tokens), 0
        self._found: list[str] = []

    def passes(self, words: str) -> bool:
        """Whether they come next, as they are or as a template or a tokenizer may spell them."""
        for spelling in self._spellings(words):
            if (at := self._text.find(spelling, self._at)) >= 0:
                self._at = at + len(spelling)
                self._found.append(spelling)
                return True
        return False

    def has_quoted(self, text: str) -> bool:
        return json.dumps(text, ensure_ascii=False) in self._text

    def begin_the_answer(self) -> None:
        self._found.clear()

    def holds_the_answer(self, learned: list[int]) -> bool:
        text = self._tokenizer.decode(learned)
        return all(spelling in text for spelling in self._found)

    def _spellings(self, words: str) -> Iterator[str]:
        yield words
        for each in (words, json.dumps(words, ensure_ascii=False)[1:-1]):
            tokens = self._tokenizer.encode(each, add_special_tokens=False)
            yield self._tokenizer.decode(tokens).strip()


def _is_data_from_a_tool(turn: Message) -> bool:
    """Each template has its own way to write that."""
    return turn["role"] == "tool" and not isinstance(turn["content"], str)


def _what_is_dropped(turn: Message) -> str:
    if isinstance(turn["content"], str):
        return f"the chat template leaves out the turns of the role {turn['role']!r:.30}"
    return "the chat template leaves out content that is not a string"
