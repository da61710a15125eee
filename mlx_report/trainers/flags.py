"""Our flags on a trainer's parser."""

import argparse
import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from mlx_report.core.messages import UsageError
from mlx_report.core.recipe import Recipe
from mlx_report.core.settings import flag_of, name_of
from mlx_report.system.secrets import MASK
from mlx_report.trainers.setting_names import MEANT

Flags = dict[str, dict[str, Any]]  # `add_argument`'s keywords, by flag


def flags_of(launcher: str) -> Flags:
    return {declared.flag: declared.argument() for declared in Recipe.flags(launcher)}


def _hint(unknown: str, flags: Collection[str], other_names: Mapping[str, str]) -> str:
    meant = other_names.get(name_of(unknown), "")
    section, _, leaf = meant.rpartition(".")
    if section:
        return f"; did you mean {leaf!r} under {section}, in a --config file?"
    if flag_of(meant) in flags:
        return f"; did you mean {flag_of(meant)}?"
    # Without the dashes, which would make any two short flags alike.
    near = difflib.get_close_matches(name_of(unknown), [name_of(flag) for flag in flags], 1)
    return f"; did you mean {flag_of(near[0])}?" if near else ""


def add_flags(
    parser: argparse.ArgumentParser,
    flags: Flags,
    example: str,
    other_names: Mapping[str, str] = MEANT,
) -> None:
    """Make a trainer's parser ours: our flags, our name, and errors of one line.

    `other_names` has the trainer's settings by what people call them elsewhere.
    """

    def fail(message: str) -> NoReturn:
        # A second URL after --notify is no flag's value, and yet a secret.
        message = re.sub(r"(?<=://)\S+", MASK, message)
        if unknown := re.match(r"unrecognized arguments: (--[\w-]+)", message):
            known = [flag for flag in parser._option_string_actions if flag.startswith("--")]
            message += _hint(unknown[1], known, other_names)
        raise UsageError(message)

    parser.error = fail  # type: ignore[method-assign]
    parser.prog = example.partition(" --")[0]
    parser.epilog = f"example:\n  {example}"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    group = parser.add_argument_group("mlx-report")
    group.conflict_handler = "resolve"  # mlx-lm has two of the flags already.
    for flag, keywords in flags.items():
        group.add_argument(flag, default=None, **keywords)
