"""The tiny model under the real chat templates of other families."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

CHATML = ["<|im_start|>", "<|im_end|>"]
THINKING = ["<think>", "</think>"]
CALLING = ["<tool_call>", "</tool_call>"]
HARMONY = ["<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|call|>", "<|return|>"]
FAMILIES = {  # the template's file, its special tokens, and those of them that end an answer
    "Qwen2.5": ("qwen2_5", [*CHATML, *CALLING], ["<|im_end|>"]),
    "Qwen3": ("qwen3", [*CHATML, *THINKING, *CALLING], ["<|im_end|>"]),
    "Qwen3.5": ("qwen3_5_think", [*CHATML, *THINKING, *CALLING], ["<|im_end|>"]),
    "Llama 3.2": (
        "llama3_2",
        ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
        ["<|eot_id|>"],
    ),
    "Gemma 3": ("gemma3", ["<start_of_turn>", "<end_of_turn>"], ["<end_of_turn>"]),
    "Phi-3.5": (
        "phi3_5",
        ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>", "<|endoftext|>"],
        ["<|endoftext|>"],
    ),
    "gpt-oss": ("gptoss", HARMONY, ["<|return|>", "<|call|>"]),
}
WITH_TOOLS = ["Qwen2.5", "Qwen3", "Qwen3.5", "Llama 3.2", "gpt-oss"]


def model_of(family, folder="model"):
    """Random weights, and a tokenizer of bytes with the family's special tokens."""
    from examples.tiny import make_model

    file, special, ends = FAMILIES[family]
    folder = make_model(folder, special=special, ends=ends)
    templates = Path(find_spec("trl").origin).parent / "chat_templates"
    shutil.copy(templates / f"{file}.jinja", folder / "chat_template.jinja")
    return folder


def with_template(model, template, folder="model"):
    config = shutil.copytree(model, Path(folder)) / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": template}))
    return Path(folder)


STOCK = {
    "type": "function",
    "function": {
        "name": "stock",
        "description": "Counts",
        "parameters": {"type": "object", "properties": {"item": {"type": "integer"}}},
    },
}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(n, arguments=None):
    function = {"name": "stock", "arguments": arguments or {"item": n}}
    return turn("assistant", "", tool_calls=[{"type": "function", "function": function}])
