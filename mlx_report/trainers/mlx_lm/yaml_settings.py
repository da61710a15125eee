"""Settings in a YAML file, as people really save them."""

import argparse
import re
from pathlib import Path
from typing import Any

from mlx_report.core.messages import UsageError
from mlx_report.core.text_files import decode, line_of
from mlx_report.trainers.mlx_lm import stock


def read_yaml(name: str) -> dict[str, Any]:
    """Raises UsageError if the file cannot be read, or holds no mapping."""
    import yaml

    try:
        text = decode(Path(name).read_bytes()).replace("\xa0", " ").rstrip("\x1a\0")
        settings = yaml.load(text, stock.yaml_loader()) or {}
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        place = f"{name}, line {line_of(error)}"
        raise UsageError(f"{place}: this is not Unicode text. Save the file as UTF-8") from error
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise UsageError(f"{name} is not valid YAML: {problem[:300]}") from error
    if not isinstance(settings, dict) or not all(isinstance(key, str) for key in settings):
        raise UsageError(f"{name} must hold lines of `key: value`")
    return settings


def with_numbers(value: Any) -> Any:
    """Read numbers that were saved in quotes."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"-?\d+(\.\d*)?([eE][-+]?\d+)?", value):
        return int(value) if value.isdecimal() else float(value)
    return value


def as_flag_would(action: argparse.Action, value: Any) -> Any:
    """Give a value the type that its flag would. Raises UsageError if the flag would refuse it."""
    if isinstance(action, argparse._AppendAction) or action.dest == "report_to":
        items = value if isinstance(value, list | tuple) else [value]
        return [str(item) for item in items if item is not False]
    problem = UsageError(f"{action.dest} cannot be {value!r}")
    if action.nargs == 0:
        if str(value).lower() not in ("true", "false", "1", "0"):
            raise problem
        return str(value).lower() in ("true", "1")
    if isinstance(value, dict | list | bool):
        raise problem
    if action.type is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        value = action.type(str(value)) if callable(action.type) else str(value)
    except (ValueError, argparse.ArgumentTypeError) as error:
        raise problem from error
    if action.choices and str(value).lower() not in action.choices:
        raise UsageError(f"{problem}; choose from {', '.join(action.choices)}")
    return value.lower() if action.choices else value
