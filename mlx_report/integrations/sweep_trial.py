"""Apply the settings that a W&B sweep agent has chosen to a trainer's own settings.

An agent writes them to a file that the environment names. `wandb agent` also passes them as
arguments, in a form that no trainer accepts: `--mask_prompt=False --lora_parameters.rank=8`.
"""

import argparse
import ast
import copy
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mlx_report.integrations.flags import SECTIONS, describe_unknown_section_keys, parse_switch
from mlx_report.integrations.trackers.wandb import read_sweep_trial
from mlx_report.utils.config import flatten_config
from mlx_report.utils.messages import warn
from mlx_report.utils.training_config import to_flag, to_setting_name


class SweepTrial:
    """The settings of a sweep's trial, which override flags, keywords and YAML.

    First pass the arguments through `rewrite_arguments` or `rewrite_keywords`. Once the trainer has
    added its YAML and defaults, apply the result of `get_changes`.

    Args:
        parser: The trainer's parser, with our flags.
        sections: The nested settings that the trainer has, such as `lora_parameters`.
        is_resuming: A stored run is being resumed. It keeps its settings, so no file is read.
    """

    def __init__(
        self,
        parser: argparse.ArgumentParser,
        *,
        sections: Collection[str] = SECTIONS,
        is_resuming: bool = False,
    ) -> None:
        self._actions = parser._option_string_actions
        self._sections = sections
        self._values: dict[str, Any] = {}
        self._unknown_names: list[str] = []
        chosen = {} if is_resuming else read_sweep_trial()
        for name, value in chosen.items():
            if self._is_setting(name):
                self._values[to_setting_name(name)] = value
            else:
                self._unknown_names.append(name)

    def rewrite_arguments(self, argv: Sequence[str]) -> list[str]:
        """Return a command line that the trainer's parser accepts, with the trial's flags last.

        Raises:
            UsageError: A switch has a value other than true or false.
        """
        arguments = []
        for argument in argv:
            flag, equals, text = argument.partition("=")
            name = to_setting_name(flag)
            if not flag.startswith("--") or not self._is_setting(name):
                arguments.append(argument)
            elif not equals:
                arguments.append(to_flag(name) if name in self._values else argument)
            elif name in self._values:  # The agent's file has the same value, with its type.
                continue
            elif self._is_nested(name):
                self._values[name] = _parse_literal(text)
            elif self._is_switch(name):
                self._values[name] = text
            else:
                arguments.append(f"{to_flag(name)}={text}")
        for name, value in self._get_flag_values().items():
            arguments += self._format_flag(to_flag(name), value)
        return arguments

    def rewrite_keywords(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keywords of `fine_tune`, with the trial's values in place of the caller's."""
        return {**keywords, **self._get_flag_values()}

    def get_changes(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return what no flag can express: switches that are off, and nested settings.

        It also warns about each of the trial's settings that the trainer does not have.

        Args:
            settings: The trainer's complete settings. A section keeps its other keys.
        """
        for name in self._unknown_names:
            warn(
                f"the sweep's {name!r} is not a setting. It applies only if your code passes it on"
            )
        changes: dict[str, Any] = {
            name: False
            for name, value in self._get_flag_values().items()
            if value is False and name in settings
        }
        nested = {name: value for name, value in self._values.items() if self._is_nested(name)}
        for name, value in flatten_config(nested).items():
            path = name.split(".")
            section = path[0]
            changes.setdefault(section, copy.deepcopy(settings.get(section)))
            _set_nested(changes, path, value)
            if len(path) > 1:
                for problem in describe_unknown_section_keys(section, {path[1]: value}):
                    warn(f"in the sweep, {problem}")
        return changes

    def _format_flag(self, flag: str, value: Any) -> list[str]:
        """Return the arguments that give a flag a value, in the form that the flag takes."""
        action = self._actions[flag]
        if action.nargs == 0:
            return [flag] if value else []
        if isinstance(value, list) and isinstance(action, argparse._AppendAction):
            return [f"{flag}={item}" for item in value]
        if isinstance(value, list) and action.nargs is not None:
            return [flag, *map(str, value)]
        if isinstance(value, list | dict):
            return [f"{flag}={json.dumps(value)}"]
        return [f"{flag}={value}"]  # With `=`, a value may begin with a dash.

    def _get_flag_values(self) -> dict[str, Any]:
        """Return the trial's settings that have a flag and a value."""
        return {
            name: parse_switch(name, value) if self._is_switch(name) else value
            for name, value in self._values.items()
            if value is not None and not self._is_nested(name)
        }

    def _is_setting(self, name: str) -> bool:
        return to_flag(name) in self._actions or self._is_nested(name)

    def _is_nested(self, name: str) -> bool:
        return name.partition(".")[0] in self._sections

    def _is_switch(self, name: str) -> bool:
        return self._actions[to_flag(name)].nargs == 0


def _parse_literal(text: str) -> Any:
    """Parse a value as an agent prints it, which is as Python, but with no quotes around text."""
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text


def _set_nested(settings: dict[str, Any], path: list[str], value: Any) -> None:
    """Set a value at a path of keys, and create the dicts on the way."""
    *parents, leaf = path
    for parent in parents:
        if not isinstance(settings.get(parent), dict):
            settings[parent] = {}
        settings = settings[parent]
    settings[leaf] = value
