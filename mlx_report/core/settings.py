"""How a setting is declared: as a field of a recipe, with its flag, its help and its roles."""

import dataclasses
import enum
import types
import typing
from collections.abc import Mapping
from typing import Any


class Role(enum.Flag):
    """What a setting means for the commands that read a run."""

    NONE = 0
    LABEL = enum.auto()  # It names or places a run, and is no difference between two.
    WATCHES = enum.auto()  # It changes what is seen and kept of a training, and not the weights.
    FIXED = enum.auto()  # With another value, a checkpoint would mean something else.
    VALIDATES = enum.auto()  # Fixed too, unless the trainer can score its best weights again.
    FIRST_START = enum.auto()  # A resume has no use for it.
    EXAMPLES = enum.auto()  # It decides the held-out rows or their tokens.
    PATH = enum.auto()  # It may be relative to the folder where the run began.
    LOADS = enum.auto()  # A shipped adapter needs it, to be loaded or to be scored.
    PUBLIC = enum.auto()  # It goes on a model card, and its words on a shared page.
    PROTECTS = enum.auto()  # A trainer that runs on its own cannot honour it.


@dataclasses.dataclass(frozen=True)
class Setting:
    """One field of a recipe. Only those with `help` are flags of ours; the rest are a trainer's.

    Attributes:
        launcher: The only one that has the flag, if not all do.
        keys: Those that a section of settings may have.
        tokens: If it decides which tokens a loss is of, what two runs then have different.
    """

    roles: Role = Role.NONE
    help: str | None = None
    metavar: str | None = None
    launcher: str | None = None
    keys: tuple[str, ...] = ()
    tokens: str | None = None
    name: str = ""
    type: Any = Any

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    def argument(self) -> dict[str, Any]:
        """The keywords of `add_argument`, by the field's type."""
        kind = self.type
        if typing.get_origin(kind) in (types.UnionType, typing.Union):
            kind = typing.get_args(kind)[0]
        if kind is bool:
            return {"action": "store_true", "help": self.help}
        keywords: dict[str, Any] = {"metavar": self.metavar, "help": self.help}
        if typing.get_origin(kind) is list:
            keywords["action"] = "append"
        elif typing.get_origin(kind) is typing.Literal:
            keywords["choices"] = typing.get_args(kind)
        elif kind in (int, float):
            keywords["type"] = kind
        return keywords


def setting(default: Any, roles: Role = Role.NONE, **declared: Any) -> Any:
    """A field of a recipe. `default` stands for a setting that was not given."""
    return dataclasses.field(default=default, metadata={"setting": Setting(roles, **declared)})


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def flags_for(values: Mapping[str, Any]) -> list[str]:
    """The words of a command line that gives these. A list repeats its flag."""
    words: list[str] = []
    for name, value in values.items():
        for each in value if isinstance(value, list) else [value]:
            if each is not None and each is not False:
                words += [flag_of(name)] if each is True else [flag_of(name), str(each)]
    return words


def name_of(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")
