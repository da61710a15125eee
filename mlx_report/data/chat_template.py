"""A chat template: its markers, and where it puts a row's answer."""

import contextlib
import functools
import re
from typing import Any, NamedTuple

from mlx_report.data.chat_markers import (
    is_templated,
    split_turns,
    without_answer_marker,
    without_end_tokens,
)
from mlx_report.data.rows import Message, Row, exchange, get_message_text, get_tool_calls
from mlx_report.utils.sequences import common_prefix_length

_PROMPT, _ANSWER = "Zqx", "Xqz"  # No template has these words.


class Frame(NamedTuple):
    """A template's own text: before a prompt, between that and its answer, and after."""

    before: str = ""
    between: str = ""
    after: str = ""


class ChatTemplate:
    """A tokenizer's chat template."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def render(self, turns: list[Message], tools: Any = None, **options: Any) -> str:
        return str(
            self.tokenizer.apply_chat_template(turns, tools=tools, tokenize=False, **options)
        )

    @functools.cached_property
    def frame(self) -> Frame:
        try:
            before, _, rest = self.render(exchange(_PROMPT, _ANSWER)).partition(_PROMPT)
        except Exception:  # There is no template, or it wants other turns.
            return Frame()
        return Frame(before, *rest.partition(_ANSWER)[::2])

    @functools.cached_property
    def markers(self) -> list[str]:
        """The special tokens that it puts around turns. Those of thinking belong in an answer."""
        thinking = (self.tokenizer.think_start, self.tokenizer.think_end)
        text = "".join(self.frame)
        return [
            t
            for t in self.tokenizer.get_added_vocab()
            if t in text and t.strip() and t not in thinking
        ]

    @functools.cached_property
    def answer_marker(self) -> str | None:
        """What opens an answer, if that has a special token."""
        if not self.frame.between:
            return None
        asking = self.render(exchange(_PROMPT, _ANSWER)[:1], add_generation_prompt=True)
        between = self.frame.between
        shared = between[: common_prefix_length(asking.partition(_PROMPT)[2], between)].strip()
        return shared if any(marker in shared for marker in self.markers) else None

    @functools.cached_property
    def _marker_pattern(self) -> re.Pattern[str]:
        return _any_of([*self.markers, self.tokenizer.eos_token])

    @functools.cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        thinking = (self.tokenizer.think_start, self.tokenizer.think_end)
        added = self.tokenizer.added_tokens_decoder.values()
        special = [token.content for token in added if token.special]
        return _any_of([token for token in special if token not in thinking])

    def has_special_token(self, text: str) -> bool:
        """Tell whether a text has a token that starts or ends this model's turns."""
        return bool(self._marker_pattern.search(text))

    def untemplated(self, turn: Message) -> list[Message]:
        """Remove the chat markers that enclose a message. Markers within its text stay.

        A prompt that is a whole templated chat becomes that chat's turns.
        """
        content = turn.get("content")
        if not isinstance(content, str):
            return [turn]
        if turn["role"] == "assistant":
            answer = self.without_end_tokens(without_answer_marker(content))
            return [{**turn, "content": answer}] if answer.strip() else [turn]
        if is_templated(content):
            return [*split_turns(content, turn["role"])] or [turn]
        if turn["role"] == "user":
            return [{**turn, "content": self.without_frame(content)}]
        return [turn]

    def without_frame(self, prompt: str) -> str:
        """Remove this template's own text from around a prompt."""
        before = self.frame.before.strip()
        between = self.frame.between.strip()
        if before and between and prompt.startswith(before) and prompt.rstrip().endswith(between):
            return prompt.rstrip().removeprefix(before).removesuffix(between).strip()
        return prompt

    def without_end_tokens(self, answer: str) -> str:
        """Remove the end tokens after an answer, whichever model they belong to."""
        while True:
            shorter = self._without_last_token(without_end_tokens(answer))
            if shorter == answer:
                return answer
            answer = shorter.rstrip()

    def _without_last_token(self, answer: str) -> str:
        trimmed = answer.rstrip()
        markers = list(self._marker_pattern.finditer(trimmed))
        if markers and markers[-1].end() == len(trimmed):
            return trimmed[: markers[-1].start()]
        # After other special tokens it is part of a syntax, as in <|box_start|>...<|box_end|>.
        special = self._special_pattern.search(trimmed)
        if special and special.end() == len(trimmed):
            return trimmed[: special.start()]
        return answer

    @functools.cached_property
    def stop_tokens(self) -> frozenset[int]:
        """The end tokens, and that of the template's turns, which some models leave out."""
        special, after = self.tokenizer.get_added_vocab(), self.frame.after.lstrip()
        own = [special[marker] for marker in self.markers if after.startswith(marker)]
        return frozenset([*self.tokenizer.eos_token_ids, *own])

    def tokens(self, row: Row) -> list[int]:
        """As mlx-lm makes them."""
        if row.text is None:
            return list(self.tokenizer.apply_chat_template(row.turns, tools=row.tools))
        tokens, end = list(self.tokenizer.encode(row.text)), self.tokenizer.eos_token_id
        return tokens if tokens[-1] == end else [*tokens, end]

    def encode_prompt(self, turns: list[Message], tools: Any = None, **options: Any) -> list[int]:
        """A chat, ready to be answered. With no template, its last turn is text to continue."""
        if not self.tokenizer.has_chat_template:
            return list(self.tokenizer.encode(turns[-1]["content"]))
        options |= {"tools": tools, "add_generation_prompt": True}
        return list(self.tokenizer.apply_chat_template(turns, **options))

    def answer_range(self, row: Row, tokens: list[int]) -> tuple[int, int]:
        """Where among its tokens a question's answer is, with any reasoning and the end token.

        It starts where the row would differ if it had another answer. So an empty thinking block
        or a channel's header belongs to the prompt, as they do to each row of the training.
        """
        if row.text is None:
            others = self._with_other_answers(row)
        else:
            others = [self.tokenizer.encode(row.prompt_turns[0]["content"].rstrip(" "))]
        start = max(min(common_prefix_length(tokens, other) for other in others), 1)
        ends = (at + 1 for at in range(start, len(tokens)) if tokens[at] in self.stop_tokens)
        return start, next(ends, len(tokens))

    def _with_other_answers(self, row: Row) -> list[list[int]]:
        def tokens_with(answer: Message) -> list[int]:
            return self.tokens(
                row._replace(turns=[*row.prompt_turns, {"role": "assistant", **answer}])
            )

        words = (
            _PROMPT if get_message_text(row.turns[-1]).lstrip().startswith(_ANSWER[0]) else _ANSWER
        )
        others = [tokens_with({"content": words})]
        if row.tools and not get_tool_calls(
            row.turns[-1]
        ):  # Whether to call one is part of the answer.
            call = {"type": "function", "function": {"name": words, "arguments": {}}}
            with contextlib.suppress(Exception):  # A chat template can raise anything.
                others.append(tokens_with({"content": "", "tool_calls": [call]}))
        return others


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
