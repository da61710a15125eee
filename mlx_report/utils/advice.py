"""Advice for the user, with its suggested commands kept apart from its text.

Local paths may appear only in the commands, so that the text is safe to share.
"""

import shlex
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Action:
    """A command that the user can run.

    Attributes:
        lead: The phrase that introduces the command.
        arguments: The command line, one word in each item.
    """

    lead: str
    arguments: tuple[str, ...]

    @classmethod
    def from_arguments(cls, lead: str, *arguments: object) -> Self:
        """Create an action, converting each argument to a string."""
        return cls(lead, tuple(map(str, arguments)))

    @property
    def command(self) -> str:
        """The command line, quoted for a shell."""
        return shlex.join(self.arguments)

    @property
    def is_whole_command(self) -> bool:
        """False for a lone path, and for flags that the user has to add to another command."""
        return len(self.arguments) > 1 and not self.arguments[0].startswith("-")

    def __str__(self) -> str:
        return f"{self.lead}: {self.command}"


@dataclass(frozen=True)
class Advice:
    """A recommendation, and the commands that carry it out.

    Attributes:
        words: The text. It must make sense without the actions, which a shared page omits.
        actions: The suggested commands.
    """

    words: str = ""
    actions: tuple[Action, ...] = ()

    @classmethod
    def combine(cls, *parts: "str | Action | Advice | None") -> Self:
        """Merge sentences, actions and other advice in order, skipping empty parts."""
        sentences: list[str] = []
        actions: list[Action] = []
        for part in parts:
            if isinstance(part, Advice):
                sentences.append(part.words)
                actions += part.actions
            elif isinstance(part, Action):
                actions.append(part)
            elif part:
                sentences.append(part)
        text = " ".join(sentence for sentence in sentences if sentence)
        return cls(text, tuple(actions))

    def __bool__(self) -> bool:
        return bool(self.words or self.actions)

    def __str__(self) -> str:
        parts = [self.words, *map(str, self.actions)]
        return " ".join(part for part in parts if part)
