"""Scoring a model's outputs, with a built-in scorer or the user's own function.

To add a built-in scorer, see `built_in_scorers.py`.
"""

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

AUTOMATIC = "auto"
_TOOLS = "tools"
SCORER_NAMES = (AUTOMATIC, *BUILT_IN, _TOOLS)
_ANSWER_TAG = re.compile(r"<answer>\s*(.*?)\s*</answer>", re.S)  # as reward training asks for it
_ARGUMENTS = ("answer", "expected", "prompt", "row")
_MAX_DEPTH = 4  # of functions within functions, which may also be recursive


def _default_cache_key(output: ModelOutput, sample: Sample) -> Hashable:
    return sample.id, sample.line, len(sample.row.turns), output.text, output.raw


@dataclass(frozen=True, kw_only=True)
class Scorer:
    """Scores a model's output for a sample. Each distinct answer is scored once.

    Attributes:
        function: Computes one score.
        version: Changes whenever the scorer would give other scores.
        max_tokens: A limit for generating, where the expected answers do not give one.
        cache_key: Returns all that a score depends on.
    """

    name: str
    function: Callable[[ModelOutput, Any], Score]
    version: int = 0
    max_tokens: int | None = None
    cache_key: Callable[[ModelOutput, Sample], Hashable] = _default_cache_key
    _results: dict[Hashable, Score | str] = field(default_factory=dict, repr=False)

    @classmethod
    def from_built_in(
        cls, name: str, training: Sequence[Row], held_out: Sequence[Row], decode: Callable[..., str]
    ) -> Self:
        """Set up the built-in scorer of this name from a task's known answers.

        `auto` chooses one by the training rows' answers or, without any, by the held-out ones.
        """
        rows = training or held_out
        text_answers = _get_text_answers(rows)
        text_scorer = choose_scorer(text_answers) if name in (AUTOMATIC, _TOOLS) else name
        score_text = BUILT_IN[text_scorer](_get_text_answers([*training, *held_out]))
        if name == AUTOMATIC:
            name = _TOOLS if len(text_answers) < 0.9 * len(rows) else text_scorer

        def score(output: ModelOutput, sample: TokenizedSample) -> Score:
            if get_tool_calls(sample.row.turns[-1]):
                return _score_tool_calls(output, sample, decode)
            return _score_text_answer(output, sample.expected, score_text)

        return cls(name=name, function=score, version=VERSION)

    @classmethod
    def from_file(cls, target: str) -> Self:
        """Load a user's scorer that is named as `file.py:function`.

        Raises:
            UsageError: The file cannot be run, or has no suitable function of that name.
        """
        file, _, name = target.rpartition(":")
        path = Path(file).expanduser()
        if not file or not path.is_file():
            raise UsageError(
                f"unknown scorer {file or name}. --scorer must be one of "
                f"{', '.join(SCORER_NAMES)} or FILE.py:FUNCTION"
            )
        sys.path.insert(0, str(path.parent))  # It can then import its neighbours, as a script can.
        try:
            function = runpy.run_path(str(path)).get(name)
        except (Exception, SystemExit) as error:
            raise UsageError(f"cannot run {file}: {describe_error(error)}") from error
        if not callable(function):
            raise UsageError(f"{file} has no function named {name!r}")
        return cls._wrap_user_function(f"{path.name}:{name}", function, compute_checksum(path))

    @classmethod
    def from_function(cls, function: Callable[..., Any]) -> Self:
        """Wrap a user's function. Raises UsageError if it takes the wrong arguments."""
        name = getattr(function, "__name__", "your scorer")
        version = crc32c.crc32c(_describe_function(function).encode(errors="replace"))
        return cls._wrap_user_function(name, function, version)

    @classmethod
    def _wrap_user_function(cls, name: str, function: Callable[..., Any], version: int) -> Self:
        keywords = _find_scorer_keywords(name, function)

        def score(output: ModelOutput, sample: Sample) -> Score:
            if keywords:
                values = (output.text, sample.expected, sample.prompt, sample.record)
                arguments = dict(zip(_ARGUMENTS, values, strict=True))
                result = function(**{keyword: arguments[keyword] for keyword in keywords})
            else:
                result = function(output.text, sample.expected)
            if not hasattr(result, "__float__") or not math.isfinite(result):
                raise UsageError(f"it returned {result!r:.60}, which is not a number")
            return Score(float(result))

        def cache_key(output: ModelOutput, sample: Sample) -> Hashable:
            prompt = sample.prompt if "prompt" in keywords else None
            row = sample.place if "row" in keywords else None
            return output.text, sample.expected, prompt, row

        return cls(name=name, function=score, version=version, cache_key=cache_key)

    @classmethod
    def from_rewards(cls, training_config: TrainingConfig) -> Self:
        """Score with a GRPO training's reward functions. Raises UsageError if they cannot load."""
        from mlx_report.integrations.mlx_lm_lora.rewards import RewardFunctions

        rewards = RewardFunctions(training_config)

        def score(output: ModelOutput, sample: Sample) -> Score:
            completion = output.raw or output.text
            return Score(rewards.compute(completion, sample.prompt, sample.expected, sample.record))

        return cls(
            name=REWARD_SCORER,
            function=score,
            version=rewards.version,
            max_tokens=rewards.max_tokens,
        )

    def score(self, output: ModelOutput, sample: Sample) -> ScoredOutput | str:
        """Return the scored output, or the error's message if the scorer fails on it."""
        key = self.cache_key(output, sample)
        if key not in self._results:
            try:
                self._results[key] = self.function(output, sample)
            except UsageError as error:
                self._results[key] = str(error)
            except Exception as error:  # The user's own code can raise anything.
                self._results[key] = describe_error(error)
        result = self._results[key]
        if isinstance(result, str):
            return result
        return ScoredOutput(
            text=output.text,
            stopped=output.stopped,
            score=float(result.value),
            extracted=result.extracted,
            why=result.why,
        )


def _find_scorer_keywords(name: str, function: Callable[..., Any]) -> list[str]:
    """Return the arguments that a scorer takes by name. With none, it takes (answer, expected).

    Raises:
        UsageError: The function cannot be called in either way.
    """
    signature = get_signature(function)
    required = {
        parameter.name
        for parameter in signature.parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    keywords = []
    if required and required <= set(_ARGUMENTS):
        keywords = [keyword for keyword in signature.parameters if keyword in _ARGUMENTS]
    try:
        if keywords:
            signature.bind(**dict.fromkeys(keywords))
        else:
            signature.bind("", "")
    except TypeError as error:
        raise UsageError(
            f"{name} must accept (answer, expected), or parameters with any of these names: "
            f"{', '.join(_ARGUMENTS)}"
        ) from error
    return keywords


def _get_text_answers(rows: Sequence[Row]) -> list[str]:
    """Return the answers of the rows that do not end in a tool call."""
    return [row.answer for row in rows if not get_tool_calls(row.turns[-1])]


def _score_text_answer(output: ModelOutput, expected: str, score_text: ScoreFunction) -> Score:
    """Score an output for a sample that expects words. A tool call is then wrong."""
    if output.calls:
        return Score(0, output.text, "it calls a tool")
    tag = _ANSWER_TAG.search(output.text)
    if tag and not _ANSWER_TAG.search(expected):
        return score_text(tag[1], expected)
    return score_text(output.text, expected)


def _score_tool_calls(
    output: ModelOutput, sample: TokenizedSample, decode: Callable[..., str]
) -> Score:
    """Score 1 if the output has the expected calls with the expected arguments, in any order."""
    if not output.calls:  # A template may have a syntax that no parser knows.
        if output.raw.split() == decode(sample.answer_tokens[:-1]).split():
            return Score(1, output.text)
        return Score(0, None, "it has no valid tool call")
    actual = _normalize_calls(output.calls)
    expected = _normalize_calls(get_tool_calls(sample.row.turns[-1]))
    if [call.name for call in actual] != [call.name for call in expected]:
        return Score(0, output.text, "it calls a different tool")
    if any(actual.count(call) != expected.count(call) for call in expected):
        return Score(0, output.text, "its arguments differ")
    return Score(1, output.text)


def _normalize_calls(calls: Sequence[ToolCall]) -> list[ToolCall]:
    """Parse each call's arguments, and sort the calls by name."""
    parsed = [ToolCall(call.name, parse_if_json(call.arguments) or {}) for call in calls]
    return sorted(parsed, key=lambda call: call.name)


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
