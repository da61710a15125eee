"""A fine-tune's settings: flags or keywords, then YAML, then mlx-lm's defaults."""

import argparse
import dataclasses
import os
from pathlib import Path
from typing import Any, Self

from mlx_report.core.messages import UsageError
from mlx_report.core.recipe import Recipe
from mlx_report.core.settings import Role, name_of
from mlx_report.findings.data_report import Problem
from mlx_report.trainers.flags import add_flags, flags_of
from mlx_report.trainers.mlx_lm import stock
from mlx_report.trainers.mlx_lm.yaml_settings import as_flag_would, read_yaml, with_numbers
from mlx_report.trainers.setting_names import SECTIONS, unknown_in_section, unknown_name

EXAMPLE = "mlx_report.lora --model MODEL --train --data DIR --report-to tensorboard --early-stop 3"

FLAGS = flags_of("lora")

_OURS = {name_of(flag) for flag in FLAGS} - {"report_to", "project_name"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoraRecipe(Recipe):
    """With mlx-lm's defaults filled in.

    Attributes:
        problems: What in the YAML file will not do what was meant.
    """

    problems: list[Problem] = dataclasses.field(default_factory=list)

    @property
    def known_steps(self) -> int:
        return self.iters

    def changed(self, **changes: Any) -> Self:
        return dataclasses.replace(super().changed(**changes), problems=self.problems)

    def for_mlx_lm(self) -> dict[str, Any]:
        """Without ours, since mlx-lm writes all that it is given into `adapter_config.json`."""
        theirs = {name: value for name, value in self.values.items() if name not in _OURS}
        if isinstance(self.report_to, list | tuple):
            theirs["report_to"] = ",".join(n for n in self.report_to if isinstance(n, str))
        elif not isinstance(self.report_to, str):
            theirs["report_to"] = None
        return theirs


def build_parser() -> argparse.ArgumentParser:
    parser = stock.build_parser()
    add_flags(parser, FLAGS, EXAMPLE)
    return parser


def from_flags(argv: list[str], stored: dict[str, Any] | None = None) -> LoraRecipe:
    """`stored` are the settings of a run that is being resumed, which flags override."""
    parser = build_parser()
    lengths = {"iters": None, "epochs": None}  # Either flag overrides both of the stored ones.
    parser.set_defaults(**(stored or {}) | lengths)
    given = vars(parser.parse_args(argv))
    if stored and given["iters"] is None and given["epochs"] is None:
        given["iters"] = stored["iters"]
    return completed(given, parser)


def from_keywords(keywords: dict[str, Any]) -> LoraRecipe:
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


def completed(given: dict[str, Any], parser: argparse.ArgumentParser) -> LoraRecipe:
    """Fill in what was not given. Raises UsageError for a value that cannot be used."""
    if given["iters"] is not None and given["epochs"] is not None:
        raise UsageError("give --iters or --epochs, not both")
    from_file = read_yaml(given["config"]) if given["config"] else {}
    from_file = {name: value for name, value in from_file.items() if given.get(name) is None}
    values, warnings = given | from_file, []
    if from_file.get("epochs") and values["iters"] is not None:
        values["epochs"] = from_file["epochs"] = None
        warnings.append("epochs has no effect, since iters is set")
    values |= {name: v for name, v in stock.defaults().items() if values.get(name) is None}
    for name in [name for name, value in from_file.items() if value is not None]:
        values[name] = _from_yaml(name, values, parser, warnings)
    problems = [Problem("setting", given["config"], [], warning) for warning in warnings]
    problems += [
        Problem("setting", given["config"] or section, [], warning)
        for section in SECTIONS
        for warning in unknown_in_section(section, values[section])
    ]
    if values["adapter_path"].startswith("~"):  # No shell has seen it, if it came from YAML.
        values["adapter_path"] = str(Path(values["adapter_path"]).expanduser())
    return dataclasses.replace(LoraRecipe.of(values), problems=problems)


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
        return stock.defaults().get(name)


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
    return [*_actions(parser), *stock.defaults(), *Recipe.names(Role.EXAMPLES)]
