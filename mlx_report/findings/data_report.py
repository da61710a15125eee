"""What a check of the training data has found."""

from dataclasses import dataclass
from typing import NamedTuple

from ..core.formatting import places


class _Kind(NamedTuple):
    """What all problems of one kind have in common."""

    harms: bool
    advice: str


_COPY = "`mlx_report check --write DIR`"
_DROP = f"Mend those rows, or let {_COPY} write a copy without them."
KINDS = {  # gravest first
    "no_chat_template": _Kind(True, 'Use an instruct model, or rows of the form {"text": ...}.'),
    "too_few_rows": _Kind(True, "Add rows, or lower --batch-size."),
    "unreadable": _Kind(True, _DROP),
    "empty_answer": _Kind(True, _DROP),
    "dropped_tool_call": _Kind(True, "Use a model whose chat template has tools."),
    "no_target": _Kind(True, "Raise --max-seq-length, or shorten those prompts."),
    "truncated": _Kind(True, "Raise --max-seq-length, or split the long examples."),
    "no_eos": _Kind(True, "Have the chat template end each answer with the tokenizer's eos_token."),
    "double_bos": _Kind(True, "Take the start token out of the text; the tokenizer adds one."),
    "leak": _Kind(True, f"Hold out other rows, or let {_COPY} do so in a copy."),
    "misnamed_file": _Kind(True, "Rename it."),
    "unfit_weights": _Kind(True, ""),
    "warmup": _Kind(True, "Shorten it."),
    "duplicate": _Kind(False, f"If that is not meant, {_COPY} keeps one of each."),
    "blank_line": _Kind(False, "mlx-report passes over them."),
    "encoding": _Kind(False, f"Unicode is read all the same, and {_COPY} writes UTF-8."),
    "setting": _Kind(False, ""),
}
# The other kinds come from the template or the settings, and dropping rows would not mend them.
DROPPED_IN_A_COPY = ("unreadable", "empty_answer", "no_target", "truncated", "duplicate", "leak")
MENDED_IN_A_COPY = (*DROPPED_IN_A_COPY, "misnamed_file", "blank_line", "encoding")


@dataclass(frozen=True)
class Problem:
    """One kind of trouble in one file.

    Args:
        file: A path, or a Hugging Face data set's name and split.
        lines: From 1. For a Hugging Face data set they are rows, as `unit` says.
    """

    kind: str
    file: str
    lines: list[int]
    what: str
    unit: str = "line"

    @property
    def harms(self) -> bool:
        return KINDS[self.kind].harms

    @property
    def advice(self) -> str:
        return KINDS[self.kind].advice

    @property
    def message(self) -> str:
        where = f"{self.file}, {places(self.unit, self.lines)}" if self.lines else self.file
        return f"{where}: {self.what}{'?' if 'did you mean' in self.what else '.'}"


@dataclass(frozen=True)
class SplitFigures:
    """Lengths are in tokens, before any are cut off, and over the `checked` rows."""

    file: str
    rows: int
    checked: int
    truncated: int
    lengths: dict[str, int]  # percentiles, by name
    learned_share: float | None  # of the tokens that the model is given


@dataclass(frozen=True)
class Preview:
    """A row as the model sees it, in three parts."""

    file: str
    line: int
    unit: str
    given: str
    learned: str
    cut_off: str


@dataclass(frozen=True)
class DataReport:
    """The splits by name, their problems gravest first, and one training row to look at."""

    splits: dict[str, SplitFigures]
    problems: list[Problem]
    example: Preview | None

    @property
    def fitting_length(self) -> int | None:
        """The `--max-seq-length` that would cut nothing off."""
        return max(
            (each.lengths["max"] for each in self.splits.values() if each.lengths), default=None
        )
