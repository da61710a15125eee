"""How good a reply is: by one of our scorers, or by the user's own function."""

import contextlib
import inspect
import math
import re
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import crc32c

from ..core.messages import UsageError, describe
from ..core.recipe import REWARD_SCORER, Recipe
from ..core.signatures import signature_of
from ..data.chats import from_json
from ..data.examples import Example
from ..data.rows import Call, Row, calls_of
from ..store.files import checksum
from ..store.results import Answer
from .built_in_scorers import BUILT_IN, VERSION, Judge, Mark, fitting_scorer
from .replies import Reply

AUTOMATIC, _TOOLS = "auto", "tools"
NAMES = (AUTOMATIC, *BUILT_IN, _TOOLS)
_TAGGED = re.compile(r"<answer>\s*(.*?)\s*</answer>", re.S)  # as reward training asks for it
_ARGUMENTS = ("answer", "expected", "prompt", "row")


@dataclass(frozen=True)
class Scorer:
    """Gives a reply to a question its mark. `version` changes with the user's file."""

    name: str
    mark: Callable[[Reply, Example], Mark]
    version: int = 0
    max_tokens: int | None = None  # where the expected answers do not tell

    @classmethod
    def ours(
        cls, name: str, training: Sequence[Row], held_out: Sequence[Row], decode: Callable[..., str]
    ) -> Self:
        """`auto` goes by the training rows' answers or, with none at hand, by those held out."""
        rows = training or held_out
        texts = [row.answer for row in rows if not calls_of(row.turns[-1])]
        for_texts = fitting_scorer(texts) if name in (AUTOMATIC, _TOOLS) else name
        known = [row.answer for row in (*training, *held_out) if not calls_of(row.turns[-1])]
        judge = BUILT_IN[for_texts](known)
        if name == AUTOMATIC:
            name = _TOOLS if len(texts) < 0.9 * len(rows) else for_texts
        return cls(
            name, lambda reply, question: _with_calls(judge, reply, question, decode), VERSION
        )

    @classmethod
    def in_file(cls, target: str) -> Self:
        """`file.py:function`. Raises UsageError."""
        file, _, name = target.rpartition(":")
        if not file or not (path := Path(file).expanduser()).is_file():
            raise UsageError(
                f"--scorer takes {', '.join(NAMES)} or FILE.py:FUNCTION, and {file or name} is "
                "none of them"
            )
        sys.path.insert(0, str(path.parent))  # for the files beside it, as in a script
        try:
            function = runpy.run_path(str(path)).get(name)
        except (Exception, SystemExit) as error:
            raise UsageError(f"{file} cannot be run: {describe(error)}") from error
        if not callable(function):
            raise UsageError(f"{file} has no function named {name!r}")
        own = _UsersFunction(f"{path.name}:{name}", function)
        return cls(own.name, own, checksum(path))

    @classmethod
    def of_function(cls, function: Callable[..., Any]) -> Self:
        """Its version follows its source, where that can be had."""
        own, source = (
            _UsersFunction(getattr(function, "__name__", "your scorer"), function),
            repr(function),
        )
        with contextlib.suppress(OSError, TypeError):
            source = inspect.getsource(function)
        return cls(own.name, own, crc32c.crc32c(source.encode()))

    @classmethod
    def by_rewards(cls, recipe: Recipe) -> Self:
        """A training's own reward functions. Raises UsageError."""
        from ..trainers.lm_lora_rewards import Rewards

        rewards = Rewards(recipe)

        def mark(reply: Reply, question: Example) -> Mark:
            return Mark(
                rewards.of(
                    reply.output or reply.text, question.prompt, question.expected, question.record
                )
            )

        return cls(REWARD_SCORER, mark, rewards.version, rewards.max_tokens)

    def scored(self, reply: Reply, question: Example) -> Answer:
        """Raises UsageError, which names the row on which the user's function failed."""
        value, extracted, why = self.mark(reply, question)
        return Answer(reply.text, reply.stopped, float(value), extracted, why)


def _with_calls(judge: Judge, reply: Reply, question: Example, decode: Callable[..., str]) -> Mark:
    wanted = calls_of(question.row.turns[-1])
    if not wanted:
        if reply.calls:
            return Mark(0, reply.text, "it calls a tool")
        tagged = None if _TAGGED.search(question.expected) else _TAGGED.search(reply.text)
        return judge(tagged[1] if tagged else reply.text, question.expected)
    if not reply.calls:  # A template may have a syntax that no parser knows.
        is_as_trained = reply.output.split() == decode(question.answer_tokens[:-1]).split()
        return Mark(1, reply.text) if is_as_trained else Mark(0, None, "it has no valid call")
    found, right = (sorted(map(_plain_call, each), key=_name) for each in (reply.calls, wanted))
    if list(map(_name, found)) != list(map(_name, right)):
        return Mark(0, reply.text, "it calls another tool")
    if any(found.count(call) != right.count(call) for call in right):
        return Mark(0, reply.text, "its arguments differ")
    return Mark(1, reply.text)


def _plain_call(call: Call) -> Call:
    return Call(call.name, from_json(call.arguments) or {})


def _name(call: Call) -> str:
    return call.name


class _UsersFunction:
    """It takes (answer, expected), or any of our arguments by their names."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function
        try:
            given, named = self._arguments(dict.fromkeys(_ARGUMENTS))
            signature_of(function).bind(*given, **named)
        except TypeError as error:
            raise UsageError(
                f"{name} must take (answer, expected), or any of {', '.join(_ARGUMENTS)} by those "
                "names"
            ) from error

    def __call__(self, reply: Reply, question: Example) -> Mark:
        values = reply.text, question.expected, question.prompt, question.record
        given, named = self._arguments(dict(zip(_ARGUMENTS, values, strict=True)))
        try:
            result = self.function(*given, **named)
        except Exception as error:
            raise UsageError(
                f"{self.name} failed on {question.place}: {describe(error)}"
            ) from error
        if not hasattr(result, "__float__") or not math.isfinite(result):
            where = question.place
            raise UsageError(f"{self.name} gave {result!r:.60} for {where}, which is no number")
        return Mark(float(result))

    def _arguments(self, available: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        parameters = signature_of(self.function).parameters
        plain = (p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        needed = {each.name for each in plain if each.default is each.empty}
        if needed and needed <= available.keys():
            return [], {name: available[name] for name in parameters if name in available}
        return [available["answer"], available["expected"]], {}
