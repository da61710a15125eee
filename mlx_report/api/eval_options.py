"""The keywords that `evaluate` and `ship` share."""

import json
import os
from collections.abc import Callable
from typing import Any, Literal, TypedDict

from mlx_report.api.results import PathLike
from mlx_report.evaluation.datasets import Selection
from mlx_report.evaluation.evaluator import EvalOptions
from mlx_report.evaluation.scorers import Scorer
from mlx_report.utils.messages import UsageError
from mlx_report.utils.training_config import to_cli_args

_SETTINGS = ("model", "mask_prompt", "answer_after", "shots", "instruction", "chat_template_config")
_FLAGS = ("data", "split", "scorer", "max_tokens", *(n for n in _SETTINGS if n != "mask_prompt"))


class Examining(TypedDict, total=False):
    """Each is the flag of the same name. A `scorer` may also be a function."""

    model: PathLike
    data: PathLike
    split: Literal["valid", "test"]
    examples: int
    generate: bool
    scorer: str | Callable[..., float]
    max_tokens: int
    shots: int
    instruction: str
    chat_template_config: str | dict[str, Any]
    answer_after: str
    mask_prompt: bool
    trust_remote_code: bool


def options_from(eval_options: Examining) -> EvalOptions:
    """Raises UsageError for what cannot be used, before any model loads."""
    given = _plain(eval_options)
    scorer, examples = given.get("scorer"), given.get("examples", Selection.examples)
    if scorer and given.get("generate") is False:
        raise UsageError("--scorer scores answers, and --no-generate asks for none")
    if examples < 1 and examples != -1:
        raise UsageError(f"--examples must be above 0, or -1 for all; not {examples}")
    return EvalOptions(
        settings={name: value for name, value in given.items() if name in _SETTINGS},
        rows=Selection(data=given.get("data"), split=given.get("split"), examples=examples),
        generates=given.get("generate"),
        scorer=Scorer.from_function(scorer) if callable(scorer) else scorer,
        max_tokens=given.get("max_tokens"),
        trust_remote_code=given.get("trust_remote_code", False),
    )


def flags_from(eval_options: Examining) -> list[str]:
    """Those that make a command score in the same way."""
    given = _plain(eval_options)
    if callable(function := given.get("scorer")):
        given["scorer"] = f"FILE.py:{getattr(function, '__name__', 'FUNCTION')}"
    flags = to_cli_args({name: given.get(name) for name in (*_FLAGS, "trust_remote_code")})
    return [*flags, "--no-generate"] if given.get("generate") is False else flags


def _plain(eval_options: Examining) -> dict[str, Any]:
    if unknown := eval_options.keys() - Examining.__annotations__.keys():
        raise TypeError(f"unexpected keyword {unknown.pop()!r}")
    given: dict[str, Any] = {
        name: value for name, value in eval_options.items() if value is not None
    }
    given |= {k: os.fspath(value) for k, value in given.items() if isinstance(value, os.PathLike)}
    return given | {k: json.dumps(value) for k, value in given.items() if isinstance(value, dict)}
