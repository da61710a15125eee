"""Converting the keywords of `evaluate()` and `ship()` to options, and back to flags."""

import json
import os
import shlex
from pathlib import Path
from typing import Any

from mlx_report.api.eval_flags import EVAL_FLAGS, EvalKeywords
from mlx_report.data.prompt_files import TABLE_SUFFIXES
from mlx_report.evaluation.datasets import Selection
from mlx_report.evaluation.evaluator import EvalOptions
from mlx_report.evaluation.scorers import Scorer
from mlx_report.utils.messages import UsageError
from mlx_report.utils.training_config import to_cli_args, to_flag


def parse_eval_options(keywords: EvalKeywords) -> EvalOptions:
    """Check the keywords before any model loads, and return them as options.

    Raises:
        TypeError: A keyword is unknown.
        UsageError: A value cannot be used.
    """
    values = _check_and_normalize(keywords)
    scorer = values.get("scorer")
    examples = values.get("examples", -1 if values.get("split") == "train" else Selection.examples)
    for name in ("scorer", "group_by", "regression"):
        if values.get(name) and values.get("generate") is False:
            raise UsageError(f"{to_flag(name)} needs generated answers. Remove --no-generate")
    if examples < 1 and examples != -1:
        raise UsageError(f"--examples must be greater than 0, or -1 for all rows, not {examples}")
    regression = values.get("regression")
    if regression is not None:
        _check_regression_file(regression)
    return EvalOptions(
        settings={name: values[name] for name in values if EVAL_FLAGS[name].overrides_training},
        rows=Selection(data=values.get("data"), split=values.get("split"), examples=examples),
        generates=values.get("generate"),
        scorer=Scorer.from_function(scorer) if callable(scorer) else scorer,
        max_tokens=values.get("max_tokens"),
        group_by=values.get("group_by"),
        general=values.get("general", True),
        regression=regression,
        trust_remote_code=values.get("trust_remote_code", False),
    )


def _check_regression_file(file: str) -> None:
    """Raise UsageError if the file of `--regression` does not exist, or is a table."""
    path = Path(file)
    if not path.is_file():
        raise UsageError(f"--regression takes a JSONL file of rows, and {file} is not a file")
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise UsageError(
            f"--regression takes a JSONL file of rows, and {file} is a table. Convert it with "
            f"`mlx_report check --model MODEL --data {shlex.quote(file)} --no-hold-out "
            "--batch-size 1 --write DIR`, and pass DIR/train.jsonl"
        )


def format_eval_flags(keywords: EvalKeywords) -> list[str]:
    """Return the flags that make a suggested command score in the same way.

    A scorer that is a function has no file, so it is shown as the placeholder `FILE.py:name`.
    """
    values = _check_and_normalize(keywords)
    scorer = values.get("scorer")
    if callable(scorer):
        values["scorer"] = f"FILE.py:{getattr(scorer, '__name__', 'FUNCTION')}"
    flags = to_cli_args(
        {name: values.get(name) for name, flag in EVAL_FLAGS.items() if flag.is_repeated}
    )
    return flags + [f"--no-{name}" for name in ("generate", "general") if values.get(name) is False]


def _check_and_normalize(keywords: EvalKeywords) -> dict[str, Any]:
    """Refuse unknown keywords, drop those that are None, and turn paths and dicts into text."""
    values: dict[str, Any] = {}
    for name, value in keywords.items():
        if name not in EVAL_FLAGS:
            raise TypeError(f"unexpected keyword {name!r}")
        if isinstance(value, os.PathLike):
            values[name] = os.fspath(value)
        elif isinstance(value, dict):
            values[name] = json.dumps(value)
        elif value is not None:
            values[name] = value
    return values
