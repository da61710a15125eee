"""Evaluating a model behind an OpenAI-compatible server, and checking that it is the fine-tune."""

import contextlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlx_report.analysis.exports import (
    DEFAULT_KEEP,
    RetainedGain,
    compute_retained_gain,
    compute_stop_ratio,
)
from mlx_report.analysis.verdict import Evaluation
from mlx_report.data.chats import parse_if_json
from mlx_report.data.held_out import TokenizedSample
from mlx_report.data.rows import ToolCall, get_tool_calls
from mlx_report.evaluation.batching import Progress, one_at_a_time
from mlx_report.evaluation.built_in_scorers import make_chrf_scorer
from mlx_report.evaluation.cache import ResultCache
from mlx_report.evaluation.models import compute_sample_losses
from mlx_report.evaluation.outputs import ModelOutput, parse_output
from mlx_report.evaluation.pipeline import predict, score
from mlx_report.evaluation.tasks import Task
from mlx_report.evaluation.usage import infer_template_options
from mlx_report.integrations.llama_cpp import compute_answer_stats, is_unparsable_output
from mlx_report.integrations.mlx_lm.losses import EncodedRow, RowStats, TokenStats
from mlx_report.integrations.openai_server import Endpoint, ServerResponseError
from mlx_report.runs.results import ExampleLoss, ScoredSample
from mlx_report.utils.config import hash_json
from mlx_report.utils.formatting import escape_surrogates
from mlx_report.utils.messages import UsageError

_MIN_PROGRESS = 0.25  # of the way from the base's answers to the adapter's
_MAX_LOSS_TOKENS = 5000  # A loss takes a request for each token, so only some rows are scored.
_MIN_LOSS_ROWS = 8


class PromptSizes(NamedTuple):
    """The tokens of one prompt, as the server counts them and as they were in training."""

    served: int
    trained: int


class EndpointModel:
    """A model behind a server with OpenAI's interface. It answers, but gives no losses.

    Attributes:
        other_template: Set if most prompts had another number of tokens than in training.
    """

    def __init__(self, endpoint: Endpoint, served_name: str | None = None) -> None:
        self.endpoint = endpoint
        self.other_template: PromptSizes | None = None
        self._served_name = served_name
        self._takes_reasoning_effort = True

    def loss(self, samples: Sequence[TokenizedSample], task: Task, label: str) -> list[ExampleLoss]:
        return []

    def generate(
        self,
        samples: Sequence[TokenizedSample],
        task: Task,
        label: str,
        losses: Sequence[ExampleLoss] = (),
    ) -> list[ModelOutput]:
        responses = self._send_all([_build_request(sample, task) for sample in samples], label)
        answered = list(zip(samples, responses, strict=True))
        sizes = [
            PromptSizes(response["tokens"], len(_encode_prompt_as_trained(sample, task)))
            for sample, response in answered
            if response["tokens"]
        ]
        differing = [size for size in sizes if size.served != size.trained]
        self.other_template = differing[0] if 2 * len(differing) > len(sizes) else None
        return [_parse_response(sample, response, task) for sample, response in answered]

    def _send_all(self, requests: list[dict[str, Any]], label: str) -> list[Any]:
        """Send each request. Responses are cached only until all are in, as a server can change."""
        cache = ResultCache([self.endpoint.name, self._served_name])
        keys = [hash_json(request) for request in requests]
        cached = [pair for pair in zip(keys, requests, strict=True) if pair[0] in cache.results]
        if any(self._send(request) != cache.results[key] for key, request in cached[-2:]):
            cache.discard()
        responses = cache.map(
            keys,
            requests,
            one_at_a_time,
            lambda batch: [self._send(*batch)],
            Progress(f"served: {label}"),
        )
        cache.discard()
        return responses

    def _send(self, request: dict[str, Any]) -> dict[str, Any]:
        """Send a request. Return the `text`, the `calls`, `stopped` and the prompt's `tokens`."""
        try:
            response = self._post(request)
        except ServerResponseError as error:
            if is_unparsable_output(error):  # That is a wrong answer, and not a broken server.
                return {"text": "", "calls": [], "stopped": False, "tokens": 0}
            raise UsageError(f"{error}{self._list_served_models()}") from None
        try:
            choice = response["choices"][0]
            message = choice.get("message") or {"content": choice["text"]}
            return {
                "text": escape_surrogates(str(message.get("content") or "")),
                "calls": [list(call) for call in get_tool_calls(message)],
                "stopped": choice.get("finish_reason") != "length",
                "tokens": int((response.get("usage") or {}).get("prompt_tokens") or 0),
            }
        except (AttributeError, LookupError, TypeError, ValueError):
            raise UsageError(
                f"{self.endpoint.name} did not return an OpenAI-compatible response"
            ) from None

    def _post(self, request: dict[str, Any]) -> Any:
        route = "chat/completions" if "messages" in request else "completions"
        path = f"{self.endpoint.root}/{route}"
        if self._served_name:
            request = request | {"model": self._served_name}
        is_thinking_off = request.get("chat_template_kwargs", {}).get("enable_thinking") is False
        if is_thinking_off and self._takes_reasoning_effort:
            try:  # Ollama ignores `chat_template_kwargs`, and some other servers refuse this.
                return self.endpoint.request_json(path, request | {"reasoning_effort": "none"})
            except ServerResponseError as error:
                if error.status not in (400, 422):
                    raise
                self._takes_reasoning_effort = False
        return self.endpoint.request_json(path, request)

    def _list_served_models(self) -> str:
        """Return a hint that names the server's models, or "" if the given name is one of them."""
        with contextlib.suppress(LookupError, TypeError, UsageError):
            models = self.endpoint.request_json(f"{self.endpoint.root}/models")["data"]
            names = [str(model["id"]) for model in models]
            if names and self._served_name not in names:
                return f". Set --served-model to one of: {', '.join(names[:20])}"
        return ""


class LlamaCppModel(EndpointModel):
    """A GGUF file in our own `llama-server`, which can also give the losses of answers."""

    def loss(self, samples: Sequence[TokenizedSample], task: Task, label: str) -> list[ExampleLoss]:
        def compute_stats(rows: list[EncodedRow]) -> list[RowStats]:
            return [
                RowStats(TokenStats(0, 0, 0), compute_answer_stats(self.endpoint, row))
                for row in rows
            ]

        by_content = sorted(samples, key=lambda sample: sample.id)
        totals = itertools.accumulate(len(sample.answer_tokens) for sample in by_content)
        count = max(sum(total <= _MAX_LOSS_TOKENS for total in totals), _MIN_LOSS_ROWS)
        return compute_sample_losses(by_content[:count], compute_stats)


@dataclass(frozen=True, kw_only=True)
class EndpointResult:
    """A server's answers to the questions that an adapter was asked.

    Attributes:
        kept: The share of the adapter's gain that the answers retain.
        same: How many of the answers equal the adapter's.
        is_nearer: They are more like the adapter's than like the base's. None if those agree.
        stops: How many of them stopped, as a share of the adapter's that did.
    """

    name: str
    evaluation: Evaluation
    kept: RetainedGain | None
    same: int
    is_nearer: bool | None
    stops: float
    other_template: PromptSizes | None

    @property
    def serves_fine_tune(self) -> bool | None:
        """Whether the server serves the fine-tune. None if these rows cannot show it.

        It has to keep the adapter's gain in score or, without a gain, answer as the adapter does.
        """
        if self.stops < DEFAULT_KEEP:
            return False
        if self.kept is None:
            return self.is_nearer
        return self.kept.share >= DEFAULT_KEEP


def compare_served(model: EndpointModel, task: Task, adapter: Evaluation) -> EndpointResult:
    """Score a server's answers to a task, and compare them with the adapter's.

    Raises:
        UsageError: The task has no text prompts, or the server fails.
    """
    if adapter.task is None:
        name = task.dataset.source.name
        raise UsageError(f"--endpoint needs prompts and answers, and {name} has none")
    if task.dataset.training_mode == "pictures":
        raise UsageError("--endpoint does not support vision adapters, because it sends no images")
    evaluation = score(task, predict(task, model), adapter, name=model.endpoint.name)
    assert evaluation.task is not None
    expected = adapter.task.by_turn()
    pairs = [(served, expected[key]) for key, served in evaluation.task.by_turn().items()]
    return EndpointResult(
        name=model.endpoint.name,
        evaluation=evaluation,
        kept=compute_retained_gain(adapter.task_verdict, adapter, evaluation),
        same=sum(served.tuned.text == question.tuned.text for served, question in pairs),
        is_nearer=_is_nearer_to_adapter(pairs),
        stops=compute_stop_ratio(adapter, evaluation),
        other_template=model.other_template,
    )


def _is_nearer_to_adapter(pairs: list[tuple[ScoredSample, ScoredSample]]) -> bool | None:
    """Return whether the served answers have moved from the base's toward the adapter's.

    Any text overlaps a little with both, so a small move does not count. Returns None if the
    adapter and the base model give the same answers.
    """
    chrf = make_chrf_scorer([])
    gains = []
    distances = []
    for served, adapter in pairs:
        if adapter.tuned.text != adapter.base.text:
            base_similarity = chrf(adapter.base.text, adapter.tuned.text).value
            gains.append(chrf(served.tuned.text, adapter.tuned.text).value - base_similarity)
            distances.append(1 - base_similarity)
    return sum(gains) > _MIN_PROGRESS * sum(distances) if gains else None


def _get_template_options(sample: TokenizedSample, task: Task) -> dict[str, Any]:
    if task.scoring.template_options is not None:
        return task.scoring.template_options
    return infer_template_options(sample, task.dataset.template) or {}


def _build_request(sample: TokenizedSample, task: Task) -> dict[str, Any]:
    row = sample.row
    request: dict[str, Any] = {"temperature": 0, "max_tokens": task.max_tokens}
    if row.text is None:
        request |= {"messages": list(map(_to_openai_message, row.prompt_turns)), "tools": row.tools}
        request["chat_template_kwargs"] = _get_template_options(sample, task)
    else:
        request["prompt"] = sample.prompt.rstrip(" ")
    request["stop"] = task.dataset.usage.extra_stops
    return {name: value for name, value in request.items() if value or value == 0}


def _encode_prompt_as_trained(sample: TokenizedSample, task: Task) -> list[int]:
    row = sample.row
    if row.text is not None:
        return sample.prompt_tokens
    return task.dataset.template.encode_prompt(
        row.prompt_turns, row.tools, **_get_template_options(sample, task)
    )


def _parse_response(sample: TokenizedSample, response: dict[str, Any], task: Task) -> ModelOutput:
    stopped = response["stopped"]
    if response["calls"]:
        calls = [ToolCall(name, parse_if_json(arguments)) for name, arguments in response["calls"]]
        return ModelOutput.from_calls(calls, stopped=stopped)
    template = task.dataset.template
    return parse_output(response["text"], template, stopped=stopped, tools=sample.row.tools)


def _to_openai_message(turn: Any) -> Any:
    """Convert a turn to OpenAI's format, in which a tool call's arguments are a string."""
    calls = [
        {
            "id": f"call{number}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(parse_if_json(arguments))},
        }
        for number, (name, arguments) in enumerate(get_tool_calls(turn))
    ]
    return {**turn, "tool_calls": calls} if calls else turn
