"""What a check of the training data has found."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from mlx_report.core.advice import Action, Advice
from mlx_report.core.formatting import percent, places
from mlx_report.findings.problem_kinds import KINDS


@dataclass(frozen=True)
class Problem:
    """One kind of trouble in one file.

    Args:
        file: A path, or a Hugging Face data set's name and split.
        lines: From 1. For a Hugging Face data set they are rows, as `unit` says.
        offers_copy: Whether its advice may mention `--write`.
    """

    kind: str
    file: str
    lines: list[int]
    what: str
    unit: str = "line"
    action: Action | None = None
    offers_copy: bool = True

    @property
    def harms(self) -> bool:
        return KINDS[self.kind].harms

    @property
    def advice(self) -> Advice:
        kind = KINDS[self.kind]
        return Advice.of(kind.advice, kind.by_copy if self.offers_copy else None, self.action)

    @property
    def where(self) -> str:
        return f"{self.file}, {places(self.unit, self.lines)}" if self.lines else self.file

    @property
    def message(self) -> str:
        return f"{self.where}: {self.what}{'' if self.what.endswith('?') else '.'}"


def joined(problems: Iterable[Problem]) -> list[Problem]:
    """One for each thing that is wrong, however many files have it."""
    alike: dict[tuple[str, str], list[Problem]] = {}
    for problem in problems:
        alike.setdefault((problem.kind, problem.what), []).append(problem)
    return [
        replace(same[0], file="; ".join(each.where for each in same), lines=[])
        for same in alike.values()
    ]


@dataclass(frozen=True)
class SplitFigures:
    """Lengths are in tokens, before any are cut off, and over the `checked` rows."""

    file: str
    rows: int
    checked: int
    truncated: int
    lengths: dict[str, int]  # percentiles, by name
    learned_share: float | None  # of the tokens that the model is given
    prompt_share: float | None  # of the text that it learns


@dataclass(frozen=True)
class Preview:
    """A row as the model sees it, in three parts. `answer` is that of a `text` row."""

    file: str
    line: int
    unit: str
    given: str
    learned: str
    cut_off: str
    answer: str | None = None


@dataclass(frozen=True)
class DataReport:
    """The splits by name, their problems gravest first, and one training row to look at.

    Attributes:
        answer_after: What the answers follow, if the rows `are_text` and have any.
    """

    splits: dict[str, SplitFigures]
    problems: list[Problem]
    example: Preview | None = None
    are_text: bool = False
    answer_after: str | None = None

    @property
    def fitting_length(self) -> int | None:
        """The `--max-seq-length` that would cut nothing off."""
        return max(
            (each.lengths["max"] for each in self.splits.values() if each.lengths), default=None
        )

    @property
    def mostly_prompt(self) -> str | None:
        """Words for a training in which the answers are the lesser part of what is learned."""
        share = self.splits["train"].prompt_share if "train" in self.splits else None
        if share is None or share <= 0.5:
            return None
        way = "--mask-prompt learns the answers alone"
        if self.are_text:
            way = "`check --mask-prompt --write DIR` writes chats, whose prompts can be masked"
        return f"The prompts are {percent(share)} of the text that is learned. {way}"
