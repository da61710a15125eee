"""How far a tuned model has moved from its base, on prompts that it was not trained for.

The base answers each prompt. At each token of that answer, the two models' next-token
distributions are compared, over the base's likeliest tokens and all others taken as one. That is a
lower bound of their KL divergence, and needs only one model in memory at a time.
"""

import contextlib
import json
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_report.evaluation.models import LoadedMLXModel
from mlx_report.evaluation.tasks import Task
from mlx_report.runs.results import PromptDrift
from mlx_report.utils.messages import UsageError
from mlx_report.utils.text_files import TextLines

MOST_PROMPTS = 1000
_ANSWER_TOKENS = 48
_LIKELIEST = 20


@dataclass(frozen=True)
class Reference:
    """The base model's answer to a prompt, and its likeliest tokens at each place, best first."""

    prompt: str
    asked: list[int]
    answer: list[int]
    tokens: list[list[int]]
    log_probabilities: list[list[float]]


def read_prompts(file: str | None) -> list[str]:
    """One on each line, as text or as a row of training data. Raises UsageError."""
    if file is None:
        return resources.files(__package__).joinpath("everyday.txt").read_text("utf-8").splitlines()
    prompts: list[str] = []
    for number, line in TextLines(Path(file).expanduser()):
        if len(prompts) == MOST_PROMPTS:
            raise UsageError(
                f"{file} has more than the {MOST_PROMPTS:,} prompts that --drift takes"
            )
        if not isinstance(prompt := _prompt_in(line), str) or not prompt:
            raise UsageError(f"{file}, line {number}: it has no 'prompt', 'text' or user's message")
        prompts.append(prompt)
    if not prompts:
        raise UsageError(f"{file} has no prompts")
    return prompts


def _prompt_in(line: str) -> Any:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return line
    if not isinstance(row, dict):
        return row if isinstance(row, str) else line
    with contextlib.suppress(KeyError, StopIteration, TypeError):
        return next(each["content"] for each in row["messages"] if each["role"] == "user")
    return row.get("prompt") or row.get("text")


def references(base: LoadedMLXModel, prompts: list[str], task: Task) -> list[Reference]:
    def likeliest(batch: list[Any]) -> list[Any]:
        table = base.loaded.log_probabilities(*batch[0])
        tokens = mx.argsort(-table, axis=-1)[:, :_LIKELIEST]
        return [[tokens.tolist(), mx.take_along_axis(table, tokens, axis=-1).tolist()]]

    chats = ([{"role": "user", "content": prompt}] for prompt in prompts)
    template = task.dataset.template
    asked = [template.encode_prompt([*chat]) for chat in chats]
    answers = base.complete(
        asked, template.stop_tokens, _ANSWER_TOKENS, task.dataset.batching, "answers"
    )
    exchanges = list(zip(asked, answers, strict=True))
    tables = base.map("likeliest tokens", exchanges, lambda _: 1, likeliest, "likeliest tokens")
    return [
        Reference(prompt, *exchange, *table)
        for prompt, exchange, table in zip(prompts, exchanges, tables, strict=True)
    ]


def by_prompt(tuned: LoadedMLXModel, from_base: list[Reference]) -> list[PromptDrift]:
    def compare(batch: list[Any]) -> list[Any]:
        (base,) = batch
        table = tuned.loaded.log_probabilities(base.asked, base.answer)
        tokens = mx.array(base.tokens)
        own = mx.take_along_axis(table, tokens, axis=-1)
        changed = (own[:, 0] < table.max(axis=-1)).sum().item()
        before, after = (_with_the_rest(each) for each in (base.log_probabilities, own.tolist()))
        return [[max(float(np.sum(before * np.log(before / after))), 0.0), changed]]

    results = tuned.map("drift", from_base, lambda _: 1, compare, "drift")
    return [
        PromptDrift(base.prompt, divergence, len(base.tokens), changed)
        for base, (divergence, changed) in zip(from_base, results, strict=True)
    ]


def _with_the_rest(log_probabilities: Any) -> Any:
    """Probabilities above 0, with a last column for all other tokens."""
    listed = np.exp(np.array(log_probabilities, np.float64))
    rest = (1 - listed.sum(axis=1, keepdims=True)).clip(min=1e-6)
    return np.hstack([listed.clip(min=1e-300), rest])
