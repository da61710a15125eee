"""A fine-tune's settings: flags or keywords, then YAML, then mlx-lm's defaults.

Settings in a YAML file, as people really save them.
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
    flags_of,
    unknown_in_section,
    unknown_name,
)
from mlx_report.integrations.mlx_lm import hooks
from mlx_report.utils.messages import UsageError
from mlx_report.utils.text_files import decode_text, find_error_line
from mlx_report.utils.training_config import Role, TrainingConfig, to_setting_name

EXAMPLE = "mlx_report.lora --model MODEL --train --data DIR --report-to tensorboard --early-stop 3"

FLAGS = flags_of("lora")

_OURS = {to_setting_name(flag) for flag in FLAGS} - {"report_to", "project_name"}


def read_yaml(name: str) -> dict[str, Any]:
    """Raises UsageError if the file cannot be read, or holds no mapping."""
    import yaml

    try:
        text = decode_text(Path(name).read_bytes()).replace("\xa0", " ").rstrip("\x1a\0")
        settings = yaml.load(text, hooks.yaml_loader()) or {}
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        place = f"{name}, line {find_error_line(error)}"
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoraTrainingConfig(TrainingConfig):
    """With mlx-lm's defaults filled in.

    Attributes:
        problems: What in the YAML file will not do what was meant.
    """

    problems: list[DataProblem] = dataclasses.field(default_factory=list)

    @property
    def known_steps(self) -> int:
        return self.iters

    def with_changes(self, **changes: Any) -> Self:
        return dataclasses.replace(super().with_changes(**changes), problems=self.problems)

    def to_mlx_lm_args(self) -> dict[str, Any]:
        """Without ours, since mlx-lm writes all that it is given into `adapter_config.json`."""
        theirs = {name: value for name, value in self.values.items() if name not in _OURS}
        if isinstance(self.report_to, list | tuple):
            theirs["report_to"] = ",".join(n for n in self.report_to if isinstance(n, str))
        elif not isinstance(self.report_to, str):
            theirs["report_to"] = None
        return theirs


def build_parser() -> argparse.ArgumentParser:
    parser = hooks.build_parser()
    add_flags(parser, FLAGS, EXAMPLE)
    return parser


def config_from_flags(argv: list[str], stored: dict[str, Any] | None = None) -> LoraTrainingConfig:
    """`stored` are the settings of a run that is being resumed, which flags override."""
    parser = build_parser()
    lengths = {"iters": None, "epochs": None}  # Either flag overrides both of the stored ones.
    parser.set_defaults(**(stored or {}) | lengths)
    given = vars(parser.parse_args(argv))
    if stored and given["iters"] is None and given["epochs"] is None:
        given["iters"] = stored["iters"]
    return completed(given, parser)


def config_from_keywords(keywords: dict[str, Any]) -> LoraTrainingConfig:
    """As `fine_tune` takes them. It trains unless it is told only to test."""
    parser = build_parser()
    values, actions = vars(parser.parse_args([])), _actions(parser)
    for name, value in keywords.items():
        if name not in _known(parser):
            raise UsageError(unknown_name(name, _known(parser)))
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        is_plain = name in actions and name != "report_to" and value is not None
        values[name] = as_flag_would(actions[name], value) if is_plain else value
    if values["train"] is None:
        values["train"] = True
    return completed(values, parser)


def completed(given: dict[str, Any], parser: argparse.ArgumentParser) -> LoraTrainingConfig:
    """Fill in what was not given. Raises UsageError for a value that cannot be used."""
    if given["iters"] is not None and given["epochs"] is not None:
        raise UsageError("give --iters or --epochs, not both")
    from_file = read_yaml(given["config"]) if given["config"] else {}
    from_file = {name: value for name, value in from_file.items() if given.get(name) is None}
    values, warnings = given | from_file, []
    if from_file.get("epochs") and values["iters"] is not None:
        values["epochs"] = from_file["epochs"] = None
        warnings.append("epochs has no effect, since iters is set")
    values |= {name: v for name, v in hooks.defaults().items() if values.get(name) is None}
    for name in [name for name, value in from_file.items() if value is not None]:
        values[name] = _from_yaml(name, values, parser, warnings)
    problems = [DataProblem("setting", given["config"], [], warning) for warning in warnings]
    problems += [
        DataProblem("setting", given["config"] or section, [], warning)
        for section in SECTIONS
        for warning in unknown_in_section(section, values[section])
    ]
    if values["adapter_path"].startswith("~"):  # No shell has seen it, if it came from YAML.
        values["adapter_path"] = str(Path(values["adapter_path"]).expanduser())
    return dataclasses.replace(LoraTrainingConfig.from_values(values), problems=problems)


def _from_yaml(
    name: str, values: dict[str, Any], parser: argparse.ArgumentParser, warnings: list[str]
) -> Any:
    """Whatever mlx-lm would pass over costs a warning at most."""
    value, action = values[name], _actions(parser).get(name)
    if name not in _known(parser):
        warnings.append(unknown_name(name, _known(parser)))
    if action is None:
        return with_numbers(value) if name in SECTIONS else value
    if action.nargs == 0 and name not in _OURS:
        if value and str(value).lower() in ("false", "no", "off", "0", "none"):
            warnings.append(
                f'stock mlx-lm reads {name}: "{value}" as true, since it is in quotes, and so does '
                "this run. Remove the quotes to turn it off"
            )
        return bool(value)
    if name in _OURS and not value:
        return None
    try:
        return as_flag_would(action, value)
    except UsageError as error:
        if name not in _OURS and _is_used(name, values):
            raise UsageError(f"{values['config']}: {error}") from error
        warnings.append(f"{error}, so it has no effect")
        return hooks.defaults().get(name)


def _is_used(name: str, values: dict[str, Any]) -> bool:
    used = {
        "test_batches": values["test"],
        "data": not values.get("hf_dataset"),
        "learning_rate": not values["lr_schedule"],
        "project_name": values["report_to"],
        "clear_cache_threshold": False,
    }
    return bool(used.get(name, True))


def _actions(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    return {action.dest: action for action in parser._actions if action.dest != "help"}


def _known(parser: argparse.ArgumentParser) -> list[str]:
    return [*_actions(parser), *hooks.defaults(), *TrainingConfig.names_with_role(Role.EXAMPLES)]
