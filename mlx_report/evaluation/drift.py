"""How far a fine-tuned model has moved from its base, on prompts that it was not trained for.

The base answers each prompt. At each token of that answer, the two models' next-token
distributions are compared, over the base's top-k tokens and all others taken as one. That is a
lower bound of their KL divergence, and needs only one model in memory at a time.
"""

from dataclasses import dataclass
from importlib import resources
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_report.data import prompt_files
from mlx_report.evaluation.batching import one_at_a_time
from mlx_report.evaluation.models import LoadedMLXModel
from mlx_report.evaluation.tasks import Task
from mlx_report.runs.results import PromptDrift
from mlx_report.utils.messages import UsageError

MAX_PROMPTS = 1000
_ANSWER_TOKENS = 48
_TOP_K = 20


@dataclass(frozen=True, kw_only=True)
class DriftReference:
    """The base model's answer to a prompt.

    Attributes:
        top_tokens: For each position in the answer, the top-k tokens, most probable first.
        log_probabilities: Those of `top_tokens`.
    """

    prompt: str
    prompt_tokens: list[int]
    answer_tokens: list[int]
    top_tokens: list[list[int]]
    log_probabilities: list[list[float]]


def read_prompts(file: str | None) -> list[str]:
    """Read one prompt per line, as plain text or as a training row. None reads the built-in set.

    Raises:
        UsageError: The file has no prompts, too many, or a row without one.
    """
    if file is None:
        return resources.files(__package__).joinpath("everyday.txt").read_text("utf-8").splitlines()
    prompts = prompt_files.read_prompts(file)
    if len(prompts) > MAX_PROMPTS:
        raise UsageError(f"{file} has more than the {MAX_PROMPTS:,} prompts that --drift takes")
    return prompts


def record_references(base: LoadedMLXModel, prompts: list[str], task: Task) -> list[DriftReference]:
    """Have the base model answer each prompt, and record its top-k tokens along the answer."""

    def find_top_k(batch: list[Any]) -> list[Any]:
        log_probabilities = base.loaded.log_probabilities(*batch[0])
        tokens = mx.argsort(-log_probabilities, axis=-1)[:, :_TOP_K]
        values = mx.take_along_axis(log_probabilities, tokens, axis=-1)
        return [[tokens.tolist(), values.tolist()]]

    template = task.dataset.template
    encoded = [template.encode_prompt([{"role": "user", "content": text}]) for text in prompts]
    answers = base.complete(encoded, template.stop_tokens, _ANSWER_TOKENS, "answers")
    exchanges = list(zip(encoded, answers, strict=True))
    top_k = base.map("top-k", exchanges, one_at_a_time, find_top_k, base.track("top-k tokens"))
    return [
        DriftReference(
            prompt=prompt,
            prompt_tokens=prompt_tokens,
            answer_tokens=answer_tokens,
            top_tokens=tokens,
            log_probabilities=values,
        )
        for prompt, (prompt_tokens, answer_tokens), (tokens, values) in zip(
            prompts, exchanges, top_k, strict=True
        )
    ]


def measure_drift(tuned: LoadedMLXModel, references: list[DriftReference]) -> list[PromptDrift]:
    """Compute each prompt's KL divergence from the base, and how many argmax tokens changed."""

    def compare(batch: list[DriftReference]) -> list[Any]:
        (base,) = batch
        all_values = tuned.loaded.log_probabilities(base.prompt_tokens, base.answer_tokens)
        top_values = mx.take_along_axis(all_values, mx.array(base.top_tokens), axis=-1)
        changed = (top_values[:, 0] < all_values.max(axis=-1)).sum().item()
        before = _to_distribution(base.log_probabilities)
        after = _to_distribution(top_values.tolist())
        divergence = float(np.sum(before * np.log(before / after)))
        return [[max(divergence, 0.0), changed]]

    results = tuned.map("drift", references, one_at_a_time, compare, tuned.track("drift"))
    return [
        PromptDrift(base.prompt, divergence, len(base.top_tokens), changed)
        for base, (divergence, changed) in zip(references, results, strict=True)
    ]


def _to_distribution(log_probabilities: Any) -> Any:
    """Return positive probabilities, with a last column for all tokens outside the top k."""
    listed = np.exp(np.array(log_probabilities, np.float64))
    rest = (1 - listed.sum(axis=1, keepdims=True)).clip(min=1e-6)
    return np.hstack([listed.clip(min=1e-300), rest])
