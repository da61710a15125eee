"""Detect what a chat template drops from a row, or garbles.

Each message that matters must survive the template, the generation prompt must be the start of
the row, and the learned tokens must hold the answer.
"""

import json
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.rows import (
    Message,
    Row,
    get_content_text,
    get_reasoning,
    get_tool_calls,
    is_null,
)

_THINKING_OFF = {"enable_thinking": False}


class RowFault(NamedTuple):
    """A kind of problem that a row has, with a description if the default one is too vague."""

    kind: str
    description: str = ""


class TemplateChecker:
    """Checks that chats survive one chat template."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._is_prefix_by_shape: dict[Hashable, bool] = {}

    def find_faults(self, row: Row, tokens: list[int], num_masked: int) -> Iterator[RowFault]:
        """Yield a chat's faults, given its tokens and how many of them the prompt mask hides."""
        rendered = _RenderedRow(self._template.tokenizer, tokens)
        for turn in row.prompt_turns:
            yield from self._check_turn(turn, rendered, is_answer=False)
        rendered.start_answer()
        yield from self._check_turn(row.turns[-1], rendered, is_answer=True)
        if num_masked and not rendered.contains_answer(tokens[num_masked:]):
            yield RowFault("hidden_answer")
        elif row.prompt_turns and not self._starts_with_generation_prompt(row):
            yield RowFault("other_prompt")

    def _check_turn(
        self, turn: Message, rendered: "_RenderedRow", *, is_answer: bool
    ) -> Iterator[RowFault]:
        """Look for a turn's reasoning, content and tool calls in the rendered row, in order."""
        content = turn.get("content")
        calls = get_tool_calls(turn)
        # Templates drop the reasoning of earlier turns by design.
        if is_answer and not rendered.advance_past(get_reasoning(turn)):
            yield RowFault("dropped_reasoning")
        if isinstance(content, list | dict) and content and rendered.advance_past(repr(content)):
            if turn["role"] != "tool":
                yield RowFault("python_text")
        elif not is_null(content) and (is_answer or not calls):
            yield from self._check_content(turn, rendered)
        for name, arguments in calls:
            if not rendered.advance_past(name):
                yield RowFault("dropped_tool_call")
            elif isinstance(arguments, str) and rendered.has_quoted(arguments):
                yield RowFault("quoted_twice")

    def _check_content(self, turn: Message, rendered: "_RenderedRow") -> Iterator[RowFault]:
        """Check that a turn's text is rendered, and has no chat markers of its own."""
        if not (rendered.advance_past(get_content_text(turn)) or _is_structured_tool_result(turn)):
            yield RowFault("dropped_message", _describe_dropped_turn(turn))
        if not isinstance(turn["content"], str):
            return
        if self._template.strip_template(turn) != [turn]:
            yield RowFault("already_templated")
        elif self._template.has_special_token(turn["content"]):
            yield RowFault("special_token")

    def _starts_with_generation_prompt(self, row: Row) -> bool:
        """Return whether the row starts with its generation prompt, with thinking on or off.

        This depends only on the row's shape, so each shape is rendered once.
        """
        last = row.turns[-1]
        roles = tuple(turn["role"] for turn in row.turns[-3:])
        shape = (roles, bool(row.tools), bool(get_reasoning(last)), bool(get_tool_calls(last)))
        if shape not in self._is_prefix_by_shape:
            render = self._template.render
            full_text = render(row.turns, row.tools)
            prompts = (
                render(row.prompt_turns, row.tools, add_generation_prompt=True, **options)
                for options in ({}, _THINKING_OFF)
            )
            self._is_prefix_by_shape[shape] = last["role"] != "assistant" or any(
                full_text.startswith(prompt.rstrip()) for prompt in prompts
            )
        return self._is_prefix_by_shape[shape]


class _RenderedRow:
    """A cursor on a rendered row. It only advances, so that no text matches an earlier turn."""

    def __init__(self, tokenizer: Any, tokens: list[int]) -> None:
        self._tokenizer = tokenizer
        self._text = tokenizer.decode(tokens)
        self._position = 0
        self._matched: list[str] = []

    def advance_past(self, text: str) -> bool:
        """Move past the next occurrence of a text, and return whether there is one."""
        for spelling in self._iter_spellings(text):
            start = self._text.find(spelling, self._position)
            if start >= 0:
                self._position = start + len(spelling)
                self._matched.append(spelling)
                return True
        return False

    def has_quoted(self, text: str) -> bool:
        """Return whether the row has the text encoded as a JSON string."""
        return json.dumps(text, ensure_ascii=False) in self._text

    def start_answer(self) -> None:
        """Treat everything that is matched from now on as the answer."""
        self._matched.clear()

    def contains_answer(self, learned: list[int]) -> bool:
        """Return whether the learned tokens hold all that was matched since `start_answer`."""
        text = self._tokenizer.decode(learned)
        return all(spelling in text for spelling in self._matched)

    def _iter_spellings(self, text: str) -> Iterator[str]:
        """Yield the text as it is, and as a tokenizer or a template's JSON filter may write it."""
        yield text
        for variant in (text, json.dumps(text, ensure_ascii=False)[1:-1]):
            tokens = self._tokenizer.encode(variant, add_special_tokens=False)
            yield self._tokenizer.decode(tokens).strip()


def _is_structured_tool_result(turn: Message) -> bool:
    """Return whether a turn is a non-text tool result, which each template writes differently."""
    return turn["role"] == "tool" and not isinstance(turn["content"], str)


def _describe_dropped_turn(turn: Message) -> str:
    if isinstance(turn["content"], str):
        return f"the chat template drops turns with the role {turn['role']!r:.30}"
    return "the chat template drops content that is not a string"
