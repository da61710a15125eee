"""Apply a tokenizer's chat template, and find its markers and the tokens of a row's answer."""

import contextlib
import functools
import re
from typing import Any, NamedTuple

from mlx_report.data.chat_markers import (
    is_templated,
    split_turns,
    strip_answer_marker,
    strip_end_tokens,
)
from mlx_report.data.rows import Message, Row, get_message_text, get_tool_calls, make_exchange
from mlx_report.utils.sequences import common_prefix_length

# No template contains these words.
_DUMMY_PROMPT = "Zqx"
_DUMMY_ANSWER = "Xqz"


class TemplateFrame(NamedTuple):
    """The text that a template adds before a prompt, between it and its answer, and after."""

    before: str = ""
    between: str = ""
    after: str = ""


class ChatTemplate:
    """A tokenizer's chat template."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def render(self, turns: list[Message], tools: Any = None, **options: Any) -> str:
        """Apply the template to a chat and return the text."""
        return str(
            self.tokenizer.apply_chat_template(turns, tools=tools, tokenize=False, **options)
        )

    @functools.cached_property
    def frame(self) -> TemplateFrame:
        """The text that the template adds around one exchange, or nothing if it fails."""
        try:
            text = self.render(make_exchange(_DUMMY_PROMPT, _DUMMY_ANSWER))
        except Exception:  # There is no template, or it requires other turns.
            return TemplateFrame()
        before, _, rest = text.partition(_DUMMY_PROMPT)
        between, _, after = rest.partition(_DUMMY_ANSWER)
        return TemplateFrame(before, between, after)

    @functools.cached_property
    def markers(self) -> list[str]:
        """The special tokens around turns, without the thinking tokens, which are in answers."""
        thinking = (self.tokenizer.think_start, self.tokenizer.think_end)
        text = "".join(self.frame)
        return [
            token
            for token in self.tokenizer.get_added_vocab()
            if token in text and token.strip() and token not in thinking
        ]

    @functools.cached_property
    def answer_marker(self) -> str | None:
        """The text that opens an assistant turn, or None unless it has a special token."""
        between = self.frame.between
        if not between:
            return None
        user_turn = make_exchange(_DUMMY_PROMPT, _DUMMY_ANSWER)[:1]
        prompt = self.render(user_turn, add_generation_prompt=True)
        generation_prompt = prompt.partition(_DUMMY_PROMPT)[2]
        opening = between[: common_prefix_length(generation_prompt, between)].strip()
        return opening if any(marker in opening for marker in self.markers) else None

    @functools.cached_property
    def _marker_or_eos_pattern(self) -> re.Pattern[str]:
        return _compile_alternatives([*self.markers, self.tokenizer.eos_token])

    @functools.cached_property
    def _non_thinking_special_pattern(self) -> re.Pattern[str]:
        thinking = (self.tokenizer.think_start, self.tokenizer.think_end)
        added = self.tokenizer.added_tokens_decoder.values()
        special = [token.content for token in added if token.special]
        return _compile_alternatives([token for token in special if token not in thinking])

    def has_special_token(self, text: str) -> bool:
        """Return whether a text has a token that starts or ends this model's turns."""
        return bool(self._marker_or_eos_pattern.search(text))

    def strip_template(self, turn: Message) -> list[Message]:
        """Remove the chat markers that enclose a message. Markers within its text stay.

        A prompt that is a whole templated chat becomes that chat's turns.
        """
        content = turn.get("content")
        if not isinstance(content, str):
            return [turn]
        if turn["role"] == "assistant":
            answer = self.strip_end_tokens(strip_answer_marker(content))
            return [{**turn, "content": answer}] if answer.strip() else [turn]
        if is_templated(content):
            return [*split_turns(content, turn["role"])] or [turn]
        if turn["role"] == "user":
            return [{**turn, "content": self.strip_frame(content)}]
        return [turn]

    def strip_frame(self, prompt: str) -> str:
        """Remove this template's own text from around a prompt."""
        before = self.frame.before.strip()
        between = self.frame.between.strip()
        if before and between and prompt.startswith(before) and prompt.rstrip().endswith(between):
            return prompt.rstrip().removeprefix(before).removesuffix(between).strip()
        return prompt

    def strip_end_tokens(self, answer: str) -> str:
        """Remove the end tokens after an answer, whichever model they belong to."""
        while True:
            shorter = self._strip_last_token(strip_end_tokens(answer))
            if shorter == answer:
                return answer
            answer = shorter.rstrip()

    def _strip_last_token(self, answer: str) -> str:
        trimmed = answer.rstrip()
        markers = list(self._marker_or_eos_pattern.finditer(trimmed))
        if markers and markers[-1].end() == len(trimmed):
            return trimmed[: markers[-1].start()]
        # After other special tokens it is part of a syntax, as in <|box_start|>...<|box_end|>.
        special = self._non_thinking_special_pattern.search(trimmed)
        if special and special.end() == len(trimmed):
            return trimmed[: special.start()]
        return answer

    @functools.cached_property
    def stop_tokens(self) -> frozenset[int]:
        """The ids of the EOS tokens and of the end-of-turn token, which some models omit."""
        token_ids = self.tokenizer.get_added_vocab()
        after_answer = self.frame.after.lstrip()
        end_of_turn = [
            token_ids[marker] for marker in self.markers if after_answer.startswith(marker)
        ]
        return frozenset([*self.tokenizer.eos_token_ids, *end_of_turn])

    def tokenize(self, row: Row) -> list[int]:
        """Tokenize a row as mlx-lm does for training."""
        if row.text is None:
            return list(self.tokenizer.apply_chat_template(row.turns, tools=row.tools))
        tokens = list(self.tokenizer.encode(row.text))
        if tokens[-1] != self.tokenizer.eos_token_id:
            tokens.append(self.tokenizer.eos_token_id)
        return tokens

    def encode_prompt(self, turns: list[Message], tools: Any = None, **options: Any) -> list[int]:
        """Tokenize a chat for generation. With no template, the last turn is text to continue."""
        if not self.tokenizer.has_chat_template:
            return list(self.tokenizer.encode(turns[-1]["content"]))
        options |= {"tools": tools, "add_generation_prompt": True}
        return list(self.tokenizer.apply_chat_template(turns, **options))

    def answer_range(self, row: Row, tokens: list[int]) -> tuple[int, int]:
        """Return the start and end of the answer in a row's tokens, with reasoning and end token.

        The answer starts where the tokens would differ if the row had another answer. So an empty
        thinking block or a channel header, which every training row has, belongs to the prompt.
        """
        if row.text is None:
            others = self._tokenize_with_other_answers(row)
        else:
            others = [self.tokenizer.encode(row.prompt_turns[0]["content"].rstrip(" "))]
        start = max(min(common_prefix_length(tokens, other) for other in others), 1)
        ends = (
            index + 1 for index in range(start, len(tokens)) if tokens[index] in self.stop_tokens
        )
        return start, next(ends, len(tokens))

    def _tokenize_with_other_answers(self, row: Row) -> list[list[int]]:
        """Tokenize the row's prompt with dummy answers that start differently from its own."""

        def tokenize_with(answer: Message) -> list[int]:
            return self.tokenize(
                row._replace(turns=[*row.prompt_turns, {"role": "assistant", **answer}])
            )

        dummy_text = (
            _DUMMY_PROMPT
            if get_message_text(row.turns[-1]).lstrip().startswith(_DUMMY_ANSWER[0])
            else _DUMMY_ANSWER
        )
        others = [tokenize_with({"content": dummy_text})]
        # Whether to call a tool is part of the answer.
        if row.tools and not get_tool_calls(row.turns[-1]):
            call = {"type": "function", "function": {"name": dummy_text, "arguments": {}}}
            with contextlib.suppress(Exception):  # A chat template can raise anything.
                others.append(tokenize_with({"content": "", "tool_calls": [call]}))
        return others


def _compile_alternatives(tokens: list[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of the tokens, or nothing if there are none."""
    longest_first = sorted((token for token in tokens if token), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
