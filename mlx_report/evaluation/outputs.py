"""Parsing a model's raw output into its answer or tool calls, without reasoning or markers."""

import contextlib
import json
import re
from typing import Any, NamedTuple, Self

from mlx_report.analysis.json_answers import parse_json_answer
from mlx_report.data.chat_markers import get_first_turn
from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.chats import parse_if_json
from mlx_report.data.rows import ToolCall

# gpt-oss writes to channels, and calls a tool by addressing it.
_FINAL_CHANNEL = "<|channel|>final<|message|>"
_ANY_CHANNEL = "<|channel|>"
_GPT_OSS_CALL = re.compile(r"to=functions\.([\w.-]+).*?<\|message\|>(.*)", re.S)


class ModelOutput(NamedTuple):
    """An answer that is not yet scored.

    Attributes:
        text: The answer without reasoning and template markers. Tool calls are given as JSON.
        stopped: Whether the model stopped by itself, before the token limit.
        raw: All that the model wrote.
    """

    text: str
    stopped: bool = True
    calls: tuple[ToolCall, ...] = ()
    raw: str = ""

    @classmethod
    def from_calls(cls, calls: list[ToolCall], *, stopped: bool = True, raw: str = "") -> Self:
        """Make the output of a model that calls tools."""
        text = json.dumps([call._asdict() for call in calls], ensure_ascii=False, default=str)
        return cls(text, stopped, tuple(calls), raw)


def parse_output(
    raw: str, template: ChatTemplate, *, stopped: bool, prompt_end: str = "", tools: Any = None
) -> ModelOutput:
    """Take the answer or the tool calls out of what a model wrote.

    Args:
        prompt_end: The end of the prompt, which may have opened a thinking block.
        tools: The tools that the row offers.
    """
    tokenizer = template.tokenizer
    opening = tokenizer.think_start or "<think>"
    closing = tokenizer.think_end or "</think>"
    _, has_thought, text = raw.rpartition(closing)
    if not has_thought and (prompt_end.rstrip().endswith(opening) or opening in raw):
        return ModelOutput("", stopped, raw=raw)  # It never got to its answer.
    calls = _parse_tool_calls(text, tokenizer, tools)
    if calls:
        return ModelOutput.from_calls(calls, stopped=stopped, raw=raw)
    if _ANY_CHANNEL in text:
        text = text.partition(_FINAL_CHANNEL)[2]
    text = get_first_turn(text)
    for marker in template.markers:
        text = text.partition(marker)[0]
    return ModelOutput(text.strip(), stopped, raw=raw)


def _parse_tool_calls(text: str, tokenizer: Any, tools: Any) -> list[ToolCall]:
    """Parse tool calls with mlx-lm's parser, or else in the syntax of gpt-oss or Llama."""
    if tokenizer.has_tool_calling:
        return _parse_with_tokenizer(text, tokenizer, tools)
    match = _GPT_OSS_CALL.search(text)
    if match:
        return [ToolCall(match[1], parse_if_json(get_first_turn(match[2])))]
    call = parse_json_answer(text.strip())
    if tools and isinstance(call, dict) and call.keys() == {"name", "parameters"}:
        return [ToolCall(str(call["name"]), parse_if_json(call["parameters"]))]
    return []


def _parse_with_tokenizer(text: str, tokenizer: Any, tools: Any) -> list[ToolCall]:
    calls: list[Any] = []
    for block in text.split(tokenizer.tool_call_start)[1:]:
        body = block.partition(tokenizer.tool_call_end or "\0")[0]
        with contextlib.suppress(Exception):  # Each family's parser fails in its own way.
            parsed = tokenizer.tool_parser(body.strip(), tools)
            calls += parsed if isinstance(parsed, list) else [parsed]
    return [
        ToolCall(str(call["name"]), parse_if_json(call.get("arguments")))
        for call in calls
        if isinstance(call, dict) and "name" in call
    ]
