"""How good an output is: by one of our scorers, or by the user's own function."""

import contextlib
import functools
import inspect
import math
import re
import runpy
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import crc32c

from mlx_report.data.chats import parse_if_json
from mlx_report.data.held_out import Sample, TokenizedSample
from mlx_report.data.rows import Row, ToolCall, get_tool_calls
from mlx_report.evaluation.built_in_scorers import (
    BUILT_IN,
    VERSION,
    Score,
    ScoreFunction,
    choose_scorer,
)
from mlx_report.evaluation.outputs import ModelOutput
from mlx_report.runs.results import ScoredOutput
from mlx_report.utils.files import compute_checksum
from mlx_report.utils.messages import UsageError, describe_error
from mlx_report.utils.signatures import get_signature
from mlx_report.utils.training_config import REWARD_SCORER, TrainingConfig

AUTOMATIC, _TOOLS = "auto", "tools"
NAMES = (AUTOMATIC, *BUILT_IN, _TOOLS)
_TAGGED = re.compile(r"<answer>\s*(.*?)\s*</answer>", re.S)  # as reward training asks for it
_ARGUMENTS = ("answer", "expected", "prompt", "row")
_MAX_DEPTH = 4  # of functions within functions, which may also be recursive


def _turn_and_output(output: ModelOutput, question: Sample) -> Hashable:
    return question.id, question.line, len(question.row.turns), output.text, output.raw


@dataclass(frozen=True)
class Scorer:
    """Scores a model's output to a question. It is asked once for each distinct answer.

    Attributes:
        version: Changes whenever the scorer would give other scores.
        max_tokens: A limit for generating, where the expected answers do not give one.
        key: Returns all that a score depends on.
    """

    name: str
    mark: Callable[[ModelOutput, Any], Score]
    version: int = 0
    max_tokens: int | None = None
    key: Callable[[ModelOutput, Sample], Hashable] = _turn_and_output
    _marks: dict[Hashable, Score | str] = field(default_factory=dict, repr=False)

    @classmethod
    def ours(
        cls, name: str, training: Sequence[Row], held_out: Sequence[Row], decode: Callable[..., str]
    ) -> Self:
        """`auto` goes by the training rows' answers or, with none at hand, by those held out."""
        rows = training or held_out
        texts = [row.answer for row in rows if not get_tool_calls(row.turns[-1])]
        for_texts = choose_scorer(texts) if name in (AUTOMATIC, _TOOLS) else name
        known = [row.answer for row in (*training, *held_out) if not get_tool_calls(row.turns[-1])]
        judge = BUILT_IN[for_texts](known)
        if name == AUTOMATIC:
            name = _TOOLS if len(texts) < 0.9 * len(rows) else for_texts
        return cls(
            name, lambda output, question: _with_calls(judge, output, question, decode), VERSION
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
            raise UsageError(f"{file} cannot be run: {describe_error(error)}") from error
        if not callable(function):
            raise UsageError(f"{file} has no function named {name!r}")
        return cls._of_user(f"{path.name}:{name}", function, compute_checksum(path))

    @classmethod
    def of_function(cls, function: Callable[..., Any]) -> Self:
        """Wrap a user's function. Raises UsageError if it takes the wrong arguments."""
        version = crc32c.crc32c(_describe_function(function).encode(errors="replace"))
        return cls._of_user(getattr(function, "__name__", "your scorer"), function, version)

    @classmethod
    def _of_user(cls, name: str, function: Callable[..., Any], version: int) -> Self:
        """The function takes (answer, expected), or any of our arguments by their names."""
        signature = get_signature(function)
        required = {
            parameter.name
            for parameter in signature.parameters.values()
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }
        names = []
        if required and required <= set(_ARGUMENTS):
            names = [name for name in signature.parameters if name in _ARGUMENTS]
        try:
            signature.bind(**dict.fromkeys(names)) if names else signature.bind("", "")
        except TypeError as error:
            raise UsageError(
                f"{name} must take (answer, expected), or any of {', '.join(_ARGUMENTS)} by those "
                "names"
            ) from error

        def mark(output: ModelOutput, question: Sample) -> Score:
            values = (output.text, question.expected, question.prompt, question.record)
            arguments = dict(zip(_ARGUMENTS, values, strict=True))
            result = (
                function(**{n: arguments[n] for n in names}) if names else function(*values[:2])
            )
            if not hasattr(result, "__float__") or not math.isfinite(result):
                raise UsageError(f"it gave {result!r:.60}, which is no number")
            return Score(float(result))

        def key(output: ModelOutput, question: Sample) -> Hashable:
            prompt = question.prompt if "prompt" in names else None
            return (
                output.text,
                question.expected,
                prompt,
                question.place if "row" in names else None,
            )

        return cls(name, mark, version, key=key)

    @classmethod
    def by_rewards(cls, training_config: TrainingConfig) -> Self:
        """A training's own reward functions. Raises UsageError."""
        from mlx_report.integrations.mlx_lm_lora.rewards import RewardFunctions

        rewards = RewardFunctions(training_config)

        def mark(output: ModelOutput, question: Sample) -> Score:
            return Score(
                rewards.compute(
                    output.raw or output.text, question.prompt, question.expected, question.record
                )
            )

        return cls(REWARD_SCORER, mark, rewards.version, rewards.max_tokens)

    def score(self, output: ModelOutput, question: Sample) -> ScoredOutput | str:
        """Return the scored answer, or the error's message if the scorer fails on it."""
        key = self.key(output, question)
        if key not in self._marks:
            try:
                self._marks[key] = self.mark(output, question)
            except Exception as error:  # The user's own code can raise anything.
                self._marks[key] = (
                    str(error) if isinstance(error, UsageError) else describe_error(error)
                )
        mark = self._marks[key]
        if isinstance(mark, str):
            return mark
        value, extracted, why = mark
        return ScoredOutput(output.text, output.stopped, float(value), extracted, why)


def _with_calls(
    judge: ScoreFunction, output: ModelOutput, question: TokenizedSample, decode: Callable[..., str]
) -> Score:
    wanted = get_tool_calls(question.row.turns[-1])
    if not wanted:
        if output.calls:
            return Score(0, output.text, "it calls a tool")
        tagged = None if _TAGGED.search(question.expected) else _TAGGED.search(output.text)
        return judge(tagged[1] if tagged else output.text, question.expected)
    if not output.calls:  # A template may have a syntax that no parser knows.
        is_as_trained = output.raw.split() == decode(question.answer_tokens[:-1]).split()
        return Score(1, output.text) if is_as_trained else Score(0, None, "it has no valid call")
    found, right = (sorted(map(_plain_call, each), key=_name) for each in (output.calls, wanted))
    if list(map(_name, found)) != list(map(_name, right)):
        return Score(0, output.text, "it calls another tool")
    if any(found.count(call) != right.count(call) for call in right):
        return Score(0, output.text, "its arguments differ")
    return Score(1, output.text)


def _plain_call(call: ToolCall) -> ToolCall:
    return ToolCall(call.name, parse_if_json(call.arguments) or {})


def _name(call: ToolCall) -> str:
    return call.name


def _describe_function(value: Any, depth: int = 0) -> str:
    """Return a function's source with the values that it is bound to, which tell closures apart."""
    if depth > _MAX_DEPTH or not callable(value) or inspect.isclass(value):
        return repr(value)
    if isinstance(value, functools.partial):
        source = ""
        bound = [value.func, *value.args, *sorted(value.keywords.items())]
    elif inspect.ismethod(value):
        source = ""
        bound = [value.__func__, getattr(value.__self__, "__dict__", value.__self__)]
    elif inspect.isfunction(value):
        code = value.__code__
        source = ""
        with contextlib.suppress(OSError):
            source = inspect.getsource(value)
        bound = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        with contextlib.suppress(ValueError):  # A cell may be empty.
            bound += [cell.cell_contents for cell in value.__closure__ or ()]
        used = (value.__globals__.get(name) for name in code.co_names)
        bound += [setting for setting in used if isinstance(setting, str | int | float)]
        if not source or code.co_name == "<lambda>":  # Several lambdas can share a line.
            bound += [code.co_code, code.co_names, code.co_consts]
    else:
        call = type(value).__call__
        source = "" if inspect.isfunction(call) else repr(value)
        bound = [call, getattr(value, "__dict__", None)] if inspect.isfunction(call) else []
    return source + "".join(_describe_function(item, depth + 1) for item in bound)
