"""Build an mlx-lm fine-tune's config from flags or keywords, then YAML, then mlx-lm's defaults.

A YAML file may have a byte order mark, be in UTF-16, or have quoted numbers.
"""

import argparse
import dataclasses
import os
import re
from pathlib import Path
from typing import Any, Self

from mlx_report.analysis.findings.data_problems import DataProblem
from mlx_report.integrations.flags import (
    SECTIONS,
    add_flags,
    describe_unknown_section_keys,
    describe_unknown_setting,
    get_launcher_flags,
    parse_switch,
)
from mlx_report.integrations.mlx_lm import hooks
from mlx_report.utils.messages import UsageError
from mlx_report.utils.text_files import decode_text, find_error_line
from mlx_report.utils.training_config import Role, TrainingConfig, to_setting_name

EXAMPLE = "mlx_report.lora --model MODEL --train --data DIR --report-to tensorboard --early-stop 3"

# `--rank` only changes `lora_parameters`, and is not a YAML key. Plain mlx-lm would ignore such a
# key, so the same file would give it different weights.
FLAGS = get_launcher_flags("lora") | {
    "--rank": {
        "type": int,
        "metavar": "N",
        "help": "LoRA rank, as in lora_parameters (default: 8).",
    }
}

# The settings that we add to mlx-lm's. It has the other two flags itself.
_ADDED_SETTINGS = {to_setting_name(flag) for flag in FLAGS} - {"report_to", "project_name"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoraTrainingConfig(TrainingConfig):
    """The config of an mlx-lm fine-tune, with mlx-lm's defaults filled in.

    Attributes:
        problems: Warnings about settings in the YAML file that will not have the intended effect.
    """

    problems: list[DataProblem] = dataclasses.field(default_factory=list)

    @property
    def known_steps(self) -> int:
        return self.iters

    def with_changes(self, **changes: Any) -> Self:
        """Return a copy with some settings changed, and the same problems."""
        return dataclasses.replace(super().with_changes(**changes), problems=self.problems)

    def to_mlx_lm_args(self) -> dict[str, Any]:
        """Return only mlx-lm's own settings, since it saves them all in `adapter_config.json`."""
        args = {name: value for name, value in self.values.items() if name not in _ADDED_SETTINGS}
        if isinstance(self.report_to, list | tuple):
            args["report_to"] = ",".join(name for name in self.report_to if isinstance(name, str))
        elif not isinstance(self.report_to, str):
            args["report_to"] = None
        return args


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `mlx_lm.lora`, with our flags added."""
    parser = hooks.build_parser()
    _add_defaults_to_help(parser)
    add_flags(parser, FLAGS, EXAMPLE)
    return parser


def list_numeric_settings() -> list[str]:
    """Return the names of the settings whose flag takes one number."""
    return [action.dest for action in build_parser()._actions if action.type in (int, float)]


def _add_defaults_to_help(parser: argparse.ArgumentParser) -> None:
    """Add each default to its help line. mlx-lm keeps them outside its parser."""
    # `check` shares this parser, and has no default model or data.
    defaults = hooks.get_defaults() | {"model": None, "data": None}
    for action in parser._actions:
        default = defaults.get(action.dest)
        if default is None or isinstance(default, bool) or not action.help:
            continue
        if "default" not in action.help.lower():
            action.help = f"{action.help.removesuffix('.')} (default: {default})."


def config_from_flags(argv: list[str], stored: dict[str, Any] | None = None) -> LoraTrainingConfig:
    """Build the config from a command line.

    Args:
        stored: The settings of a run that is being resumed. Flags override them.
    """
    parser = build_parser()
    # Either --iters or --epochs overrides both of the stored values.
    defaults = (stored or {}) | {"iters": None, "epochs": None}
    parser.set_defaults(**defaults)
    arguments = vars(parser.parse_args(argv))
    if stored and arguments["iters"] is None and arguments["epochs"] is None:
        arguments["iters"] = stored["iters"]
    return _complete_config(arguments, parser)


def config_from_keywords(keywords: dict[str, Any]) -> LoraTrainingConfig:
    """Build the config from the keyword arguments of `fine_tune`. `train` defaults to True."""
    parser = build_parser()
    arguments = vars(parser.parse_args([]))
    actions = _get_actions(parser) | {"rank": parser._option_string_actions["--rank"]}
    known_names = [*_list_known_settings(parser), "rank"]
    for name, value in keywords.items():
        if name not in known_names:
            raise UsageError(describe_unknown_setting(name, known_names))
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if name in actions and name != "report_to" and value is not None:
            value = _convert_like_flag(actions[name], value)
        arguments[name] = value
    if arguments["train"] is None:
        arguments["train"] = True
    return _complete_config(arguments, parser)


def read_yaml(name: str) -> dict[str, Any]:
    """Read the settings in a YAML file.

    Raises:
        UsageError: The file cannot be read, or does not hold a mapping.
    """
    import yaml

    try:
        text = decode_text(Path(name).read_bytes()).replace("\xa0", " ").rstrip("\x1a\0")
        settings = yaml.load(text, hooks.get_yaml_loader()) or {}
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        place = f"{name}, line {find_error_line(error)}"
        raise UsageError(f"{place}: this is not Unicode text. Save the file as UTF-8") from error
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise UsageError(f"{name} is not valid YAML: {problem[:300]}") from error
    if not isinstance(settings, dict) or not all(isinstance(key, str) for key in settings):
        raise UsageError(f"{name} must contain `key: value` lines")
    return settings


def _complete_config(
    arguments: dict[str, Any], parser: argparse.ArgumentParser
) -> LoraTrainingConfig:
    """Fill in the arguments that are None from the YAML file, and then from mlx-lm's defaults.

    Raises:
        UsageError: A value cannot be used.
    """
    if arguments["iters"] is not None and arguments["epochs"] is not None:
        raise UsageError("pass --iters or --epochs, not both")
    rank = arguments.pop("rank")
    yaml_file = arguments["config"]
    yaml_values = read_yaml(yaml_file) if yaml_file else {}
    yaml_values = {key: value for key, value in yaml_values.items() if arguments.get(key) is None}
    values = arguments | yaml_values
    warnings = []
    if yaml_values.get("epochs") and values["iters"] is not None:
        values["epochs"] = None
        yaml_values["epochs"] = None
        warnings.append("epochs has no effect, since iters is set")
    for name, default in hooks.get_defaults().items():
        if values.get(name) is None:
            values[name] = default
    for name, value in yaml_values.items():
        if value is not None:
            values[name] = _convert_yaml_setting(name, values, parser, warnings)

    _set_rank(values, rank)

    problems = [make_setting_problem(yaml_file, warning) for warning in warnings]
    for section in SECTIONS:
        for warning in describe_unknown_section_keys(section, values[section]):
            problems.append(make_setting_problem(yaml_file or section, warning))
    if values["adapter_path"].startswith("~"):  # No shell has expanded it, if it came from YAML.
        values["adapter_path"] = str(Path(values["adapter_path"]).expanduser())
    return dataclasses.replace(LoraTrainingConfig.from_values(values), problems=problems)


def _set_rank(values: dict[str, Any], rank: int | None) -> None:
    """Put the value of `--rank`, if it was given, where mlx-lm reads it."""
    if rank is None:
        return
    if rank < 1:
        raise UsageError(f"--rank must be greater than 0, not {rank}")
    if values["fine_tune_type"] == "full":
        raise UsageError("--rank has no effect on a full fine-tune")
    if isinstance(values["lora_parameters"], dict):  # Anything else is refused later.
        values["lora_parameters"] = values["lora_parameters"] | {"rank": rank}


def make_setting_problem(origin: str, message: str, kind: str = "setting") -> DataProblem:
    """Return a warning about a setting. `origin` is its file, or else its name."""
    return DataProblem(kind=kind, file=origin, lines=[], description=message)


def _convert_yaml_setting(
    name: str, values: dict[str, Any], parser: argparse.ArgumentParser, warnings: list[str]
) -> Any:
    """Return a YAML setting's value with the right type, and append to `warnings` if it is odd.

    A value that mlx-lm would ignore causes only a warning. Other bad values raise UsageError.
    """
    value = values[name]
    known_names = _list_known_settings(parser)
    if name not in known_names:
        warnings.append(describe_unknown_setting(name, known_names))
    action = _get_actions(parser).get(name)
    if action is None:
        return _parse_quoted_numbers(value) if name in SECTIONS else value
    if action.nargs == 0 and name not in _ADDED_SETTINGS:
        if value and str(value).lower() in ("false", "no", "off", "0", "none"):
            warnings.append(
                f'{name}: "{value}" is read as true because it is in quotes, both by plain '
                "mlx-lm and by this run. Remove the quotes to turn it off"
            )
        return bool(value)
    if name in _ADDED_SETTINGS and not value:
        return None
    try:
        return _convert_like_flag(action, value)
    except UsageError as error:
        if name not in _ADDED_SETTINGS and _is_used_by_mlx_lm(name, values):
            raise UsageError(f"{values['config']}: {error}") from error
        warnings.append(f"{error}, so it has no effect")
        return hooks.get_defaults().get(name)


def _parse_quoted_numbers(value: Any) -> Any:
    """Convert the strings that hold numbers, anywhere in nested lists and dicts, to numbers."""
    if isinstance(value, dict):
        return {key: _parse_quoted_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_parse_quoted_numbers(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"-?\d+(\.\d*)?([eE][-+]?\d+)?", value):
        return int(value) if value.isdecimal() else float(value)
    return value


def _convert_like_flag(action: argparse.Action, value: Any) -> Any:
    """Convert a value as its flag would, or raise UsageError if the flag would reject it."""
    if isinstance(action, argparse._AppendAction) or action.dest == "report_to":
        items = value if isinstance(value, list | tuple) else [value]
        return [str(item) for item in items if item is not False]
    if action.nargs == 0:
        return parse_switch(action.dest, value)
    problem = f"{action.dest} cannot be {value!r}"
    if isinstance(value, dict | list | bool):
        raise UsageError(problem)
    if action.type is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        value = action.type(str(value)) if callable(action.type) else str(value)
    except (ValueError, argparse.ArgumentTypeError) as error:
        raise UsageError(problem) from error
    if not action.choices:
        return value
    if str(value).lower() not in action.choices:
        raise UsageError(f"{problem}; choose from {', '.join(action.choices)}")
    return value.lower()


def _is_used_by_mlx_lm(name: str, values: dict[str, Any]) -> bool:
    """Return whether mlx-lm would use a setting, given the other settings."""
    conditions = {
        "test_batches": values["test"],
        "data": not values.get("hf_dataset"),
        "learning_rate": not values["lr_schedule"],
        "project_name": values["report_to"],
        "clear_cache_threshold": False,
    }
    return bool(conditions.get(name, True))


def _get_actions(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """Return the parser's actions by setting name."""
    return {
        action.dest: action for action in parser._actions if action.dest not in ("help", "rank")
    }


def _list_known_settings(parser: argparse.ArgumentParser) -> list[str]:
    """Return the names of all settings, including those that have no flag."""
    return [
        *_get_actions(parser),
        *hooks.get_defaults(),
        *TrainingConfig.names_with_role(Role.EXAMPLES),
    ]
