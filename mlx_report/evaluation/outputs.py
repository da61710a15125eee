"""What a model's output says, apart from its thinking and its template's markers."""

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
_FINAL_CHANNEL, _OTHER_CHANNEL = "<|channel|>final<|message|>", "<|channel|>"
_ADDRESSED = re.compile(r"to=functions\.([\w.-]+).*?<\|message\|>(.*)", re.S)


class ModelOutput(NamedTuple):
    """An answer that is not yet scored.

    Attributes:
        text: The answer without reasoning and template markers. Tool calls are given as JSON.
        raw: All that the model wrote.
    """

    text: str
    stopped: bool = True
    calls: tuple[ToolCall, ...] = ()
    raw: str = ""

    @classmethod
    def of_calls(cls, calls: list[ToolCall], *, stopped: bool = True, raw: str = "") -> Self:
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
    opening, closing = tokenizer.think_start or "<think>", tokenizer.think_end or "</think>"
    _, has_thought, text = raw.rpartition(closing)
    if not has_thought and (prompt_end.rstrip().endswith(opening) or opening in raw):
        return ModelOutput("", stopped, raw=raw)  # It never got to its answer.
    if calls := _calls_in(text, tokenizer, tools):
        return ModelOutput.of_calls(calls, stopped=stopped, raw=raw)
    if _OTHER_CHANNEL in text:
        text = text.partition(_FINAL_CHANNEL)[2]
    text = get_first_turn(text)
    for marker in template.markers:
        text = text.partition(marker)[0]
    return ModelOutput(text.strip(), stopped, raw=raw)


def _calls_in(text: str, tokenizer: Any, tools: Any) -> list[ToolCall]:
    found: list[Any] = []
    if tokenizer.has_tool_calling:
        for part in text.split(tokenizer.tool_call_start)[1:]:
            call = part.partition(tokenizer.tool_call_end or "\0")[0]
            with contextlib.suppress(Exception):  # Each family's parser fails in its own way.
                read = tokenizer.tool_parser(call.strip(), tools)
                found += read if isinstance(read, list) else [read]
    elif addressed := _ADDRESSED.search(text):
        found = [{"name": addressed[1], "arguments": get_first_turn(addressed[2])}]
    elif isinstance(bare := parse_json_answer(text.strip()), dict) and bare.keys() == {
        "name",
        "parameters",
    }:
        found = (
            [{"name": bare["name"], "arguments": bare["parameters"]}] if tools else []
        )  # Llama's
    return [
        ToolCall(str(each["name"]), parse_if_json(each.get("arguments")))
        for each in found
        if isinstance(each, dict) and "name" in each
    ]
