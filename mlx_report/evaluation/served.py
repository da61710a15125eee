"""`eval --endpoint`: whether what a server answers is the fine-tune."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.digest import digest
from ..core.messages import UsageError
from ..data.chats import from_json
from ..data.examples import Example
from ..data.rows import Call, calls_of
from ..judge.shipment import USUAL_KEEP, Kept, gain_kept
from ..judge.verdict import Evaluation
from ..store.results import Task
from .built_in_scorers import by_chrf
from .cache import ResultCache
from .endpoint import Endpoint, Refused
from .exam import Exam, Rivals
from .replies import Reply, read_reply, reply_of
from .usage import options_as_trained

_PART_OF_THE_WAY = 0.25


class PromptSizes(NamedTuple):
    """The tokens of one prompt, as the server counts them and as they were in training."""

    served: int
    trained: int


@dataclass(frozen=True)
class Served:
    """A server's answers to the questions that an adapter was asked.

    Attributes:
        same: How many of them are the adapter's.
        is_nearer: They are more like the adapter's than like the base's. None if those agree.
        other_template: Set if most prompts have another number of tokens than in training.
    """

    name: str
    evaluation: Evaluation
    kept: Kept | None
    same: int
    is_nearer: bool | None
    other_template: PromptSizes | None

    @property
    def has_arrived(self) -> bool | None:
        """By the task if the adapter has a gain at it, and otherwise by the answers' likeness."""
        return self.is_nearer if self.kept is None else self.kept.share >= USUAL_KEEP


def examine(endpoint: Endpoint, model: str | None, exam: Exam, adapter: Evaluation) -> Served:
    """`model` is its name on the server. Raises UsageError if the server fails."""
    if adapter.task is None:
        raise UsageError(f"--endpoint needs prompts and answers, and {exam.source.name} has none")
    asking = _Asking(endpoint, model, exam)
    responses = asking.all_of(exam.questions)
    rivals = [Rivals(each.base, each.prompted) for each in adapter.task.questions]
    task = exam.task(list(map(asking.reply, exam.questions, responses)), rivals)
    evaluation = Evaluation(adapter.step, None, task)
    pairs = zip(task.questions, adapter.task.questions, strict=True)
    sizes = list(filter(None, map(asking.sizes, exam.questions, responses)))
    others = [each for each in sizes if each.served != each.trained]
    return Served(
        endpoint.name,
        evaluation,
        gain_kept(adapter.by_task, adapter, evaluation),
        sum(served.tuned.text == own.tuned.text for served, own in pairs),
        _is_nearer(task, adapter.task),
        others[0] if 2 * len(others) > len(sizes) else None,
    )


def _is_nearer(served: Task, adapter: Task) -> bool | None:
    """By a good part of the way from the base's answers, since any text has a little of each."""
    likeness, leads, distances = by_chrf([]), [], []
    for one, own in zip(served.questions, adapter.questions, strict=True):
        if own.tuned.text != own.base.text:
            of_the_base = likeness(own.base.text, own.tuned.text).value
            leads.append(likeness(one.tuned.text, own.tuned.text).value - of_the_base)
            distances.append(1 - of_the_base)
    return sum(leads) > _PART_OF_THE_WAY * sum(distances) if leads else None


class _Asking:
    """Puts an exam's questions to a server, greedily."""

    def __init__(self, endpoint: Endpoint, model: str | None, exam: Exam) -> None:
        self._endpoint, self._model, self._exam = endpoint, model, exam
        tokenizer = exam.template.tokenizer
        extra = exam.template.stops - set(tokenizer.eos_token_ids)
        self._stops = [tokenizer.decode([token]) for token in sorted(extra)]

    def all_of(self, questions: list[Example]) -> list[Any]:
        """Responses are kept only until all are in, since a server may have changed by tomorrow."""
        cache = ResultCache({"endpoint": self._endpoint.name, "model": self._model})
        keys = [digest(self._request(each)) for each in questions]
        kept = [
            (key, each) for key, each in zip(keys, questions, strict=True) if key in cache.results
        ]
        if any(self._response(each) != cache.results[key] for key, each in kept[-2:]):
            cache.discard()

        def respond(batch: list[Example]) -> list[Any]:
            return list(map(self._response, batch))

        responses = cache.filled(keys, questions, lambda _: 1, respond, "served: answers ")
        cache.discard()
        return responses

    def _options(self, question: Example) -> dict[str, Any]:
        given = self._exam.method.template_options
        return (options_as_trained(question, self._exam.template) or {}) if given is None else given

    def _request(self, question: Example) -> dict[str, Any]:
        row = question.row
        request: dict[str, Any] = {"temperature": 0, "max_tokens": self._exam.max_tokens}
        if row.text is None:
            request |= {"messages": list(map(_for_a_server, row.asked)), "tools": row.tools}
            request["chat_template_kwargs"] = self._options(question)
        else:
            request["prompt"] = question.prompt.rstrip(" ")
        request["stop"] = self._stops
        return {name: value for name, value in request.items() if value or value == 0}

    def _response(self, question: Example) -> dict[str, Any]:
        """Its `text`, `calls`, whether it `stopped`, and the prompt's `tokens`."""
        path = f"{self._endpoint.root}/{'chat/' if question.row.text is None else ''}completions"
        named = {"model": self._model} if self._model else {}
        try:
            response = self._endpoint.ask(path, self._request(question) | named)
        except Refused as error:
            if self._endpoint.is_ours and error.status == 500:  # It cannot parse what was written.
                return {"text": "", "calls": [], "stopped": False, "tokens": 0}
            raise UsageError(f"{error}{self._models_to_name()}") from None
        try:
            choice = response["choices"][0]
            message = choice.get("message") or {"content": choice["text"]}
            return {
                "text": str(message.get("content") or ""),
                "calls": [list(call) for call in calls_of(message)],
                "stopped": choice.get("finish_reason") != "length",
                "tokens": int((response.get("usage") or {}).get("prompt_tokens") or 0),
            }
        except (AttributeError, LookupError, TypeError, ValueError):
            raise UsageError(
                f"{self._endpoint.name} does not answer as OpenAI's interface does"
            ) from None

    def _models_to_name(self) -> str:
        with contextlib.suppress(LookupError, TypeError, UsageError):
            models = self._endpoint.ask(f"{self._endpoint.root}/models")["data"]
            names = [str(each["id"]) for each in models]
            if names and self._model not in names:
                return f". --served-model takes {', '.join(names[:20])}"
        return ""

    def reply(self, question: Example, response: dict[str, Any]) -> Reply:
        if calls := [Call(name, from_json(arguments)) for name, arguments in response["calls"]]:
            return reply_of("", calls, response["stopped"])
        template, tools = self._exam.template, question.row.tools
        return read_reply(response["text"], response["stopped"], template, tools=tools)

    def sizes(self, question: Example, response: dict[str, Any]) -> PromptSizes | None:
        row, trained = question.row, question.prompt_tokens
        if row.text is None:
            trained = self._exam.template.asking(row.asked, row.tools, **self._options(question))
        return PromptSizes(response["tokens"], len(trained)) if response["tokens"] else None


def _for_a_server(turn: Any) -> Any:
    """The interface has a call's arguments as a string."""
    calls = [
        {
            "id": f"call{number}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(from_json(arguments))},
        }
        for number, (name, arguments) in enumerate(calls_of(turn))
    ]
    return {**turn, "tool_calls": calls} if calls else turn
