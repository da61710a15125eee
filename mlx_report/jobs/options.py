"""The settings that every launcher adds to its trainer's own."""

import argparse
import dataclasses
import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any, NoReturn, Self

from ..core.messages import UsageError
from ..core.objective import MODES, Mode
from ..system.secrets import MASK
from .setting_names import MEANT

Flags = dict[str, dict[str, Any]]  # `add_argument`'s keywords, by flag

FLAGS: Flags = {
    "--report-to": {
        "metavar": "NAMES",
        "help": "Any of tensorboard, wandb, swanlab, mlflow and trackio, by commas.",
    },
    "--project-name": {"metavar": "NAME", "help": "The project in the trackers."},
    "--run-name": {"metavar": "NAME", "help": "By default, the name of the adapter's folder."},
    "--tag": {"action": "append", "help": "A word to find the run by. Repeatable."},
    "--notify": {
        "action": "append",
        "metavar": "TARGET",
        "help": "Say when the run ends, dies or stalls: desktop, or an apprise URL. Repeatable.",
    },
    "--no-system-metrics": {"action": "store_true", "help": "Do not sample the machine's state."},
    "--resume": {
        "action": "store_true",
        "help": "Continue the run whose weights are in the adapter's folder.",
    },
    "--monitor": {
        "metavar": "KEY",
        "help": "The metric that decides the best (default: val_loss).",
    },
    "--mode": {"choices": MODES, "help": "Whether a low or a high value of it is better."},
    "--no-keep-best": {"action": "store_true", "help": "Do not keep the best weights."},
    "--no-checkpoints": {
        "action": "store_true",
        "help": "Save no optimizer state. It saves disk, and rules out --resume.",
    },
    "--early-stop": {
        "type": int,
        "metavar": "N",
        "help": "Stop after N validations without improvement.",
    },
    "--max-minutes": {"type": float, "metavar": "M", "help": "Stop after M minutes of training."},
    "--allow-sleep": {"action": "store_true", "help": "Do not keep a Mac awake while training."},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    """Each field is the flag of the same name in `FLAGS`. None is a flag that was not given."""

    report_to: Any = None
    project_name: str | None = None
    run_name: str | None = None
    tag: list[str] | None = None
    notify: list[str] | None = None
    no_system_metrics: bool | None = None
    resume: bool | None = None
    monitor: str | None = None
    mode: Mode | None = None
    no_keep_best: bool | None = None
    no_checkpoints: bool | None = None
    early_stop: int | None = None
    max_minutes: float | None = None
    allow_sleep: bool | None = None

    def __post_init__(self) -> None:
        for name in ("early_stop", "max_minutes"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise UsageError(f"{flag_of(name)} must be above 0, not {value}")

    @classmethod
    def among(cls, settings: Mapping[str, Any]) -> Self:
        """From settings that may hold others too."""
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in settings.items() if name in names})

    def protections_asked_for(self) -> list[str]:
        """The flags that plain reporting cannot honour."""
        return [flag_of(n) for n in ("resume", "early_stop", "max_minutes") if getattr(self, n)]


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def name_of(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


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
