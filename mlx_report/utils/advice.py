"""Advice, with its commands as data. Paths of this machine go only into those."""

import shlex
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Action:
    """Something to type, and the words that lead up to it."""

    lead: str
    arguments: tuple[str, ...]

    @classmethod
    def from_arguments(cls, lead: str, *arguments: object) -> Self:
        return cls(lead, tuple(map(str, arguments)))

    @property
    def command(self) -> str:
        return shlex.join(self.arguments)

    def __str__(self) -> str:
        return f"{self.lead}: {self.command}"


@dataclass(frozen=True)
class Advice:
    """`words` make sense without the actions, which a shared page leaves out."""

    words: str = ""
    actions: tuple[Action, ...] = ()

    @classmethod
    def combine(cls, *parts: "str | Action | Advice | None") -> Self:
        words: list[str] = []
        actions: list[Action] = []
        for part in filter(None, parts):
            if isinstance(part, Advice):
                words.append(part.words)
                actions += part.actions
            elif isinstance(part, Action):
                actions.append(part)
            else:
                words.append(part)
        return cls(" ".join(filter(None, words)), tuple(actions))

    def __bool__(self) -> bool:
        return bool(self.words or self.actions)

    def __str__(self) -> str:
        return " ".join(filter(None, [self.words, *map(str, self.actions)]))
