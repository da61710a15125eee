"""What a check of the training data has found.

The kinds of problem that a check of the data finds.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlx_report.utils.advice import Action, Advice
from mlx_report.utils.formatting import format_percent, format_ranges


class _Kind(NamedTuple):
    """What all problems of one kind have in common.

    Attributes:
        drops_rows: Whether a copy leaves out the rows that have it.
        by_copy: What `--write` would do about it. It is not said once that has been tried.
    """

    description: str
    advice: str
    harms: bool = True
    drops_rows: bool = False
    by_copy: str = ""


def _bad_rows(what: str) -> _Kind:
    return _Kind(what, "Fix those rows.", drops_rows=True, by_copy=_DROP)


def _note(what: str = "", advice: str = "") -> _Kind:
    return _Kind(what, advice, harms=False)


_COPY = "`mlx_report check --write DIR`"
_DROP = f"{_COPY} writes a copy without them."
_CONVERT = f"{_COPY} writes a copy in the form that templates expect."
_HOLD_OUT = f"{_COPY} does so in a copy."
PROBLEM_KINDS = {  # gravest first
    "needs_conversion": _Kind("", ""),
    "no_chat_template": _Kind(
        "chats and completions need a chat template, and the model's tokenizer has none",
        'Use an instruct model, or rows of the form {"text": ...}.',
    ),
    "too_few_rows": _Kind("", "Add rows, or lower --batch-size."),
    "unreadable": _bad_rows(""),
    "empty_answer": _bad_rows("no answer, or an empty or null one"),
    "null_prompt": _bad_rows("the prompt is null"),
    "same_pair": _bad_rows("the chosen answer is the rejected one, so it teaches nothing"),
    "cut_pair": _Kind(
        "the two answers differ only after the cut to {limit:,} tokens, so it teaches nothing",
        "Raise --max-seq-length.",
        drops_rows=True,
    ),
    "unread_field": _Kind(
        "",
        "Put it into the row, or rename it if it is only metadata.",
        by_copy=f"Unless the rows are chats, {_COPY} puts it in.",
    ),
    "undesirable": _Kind(
        "its label is false, which marks an unwanted answer, and mlx-lm would learn that answer",
        "Remove those rows, or rename the label if it means something else.",
        drops_rows=True,
        by_copy=_DROP,
    ),
    "maybe_undesirable": _Kind(
        "its label may mark an unwanted answer, and mlx-lm would learn that answer",
        "Remove those rows, or rename the label if it means something else.",
    ),
    "zero_weight": _Kind(
        "an assistant turn has the weight 0, and mlx-lm would learn it all the same",
        "With --mask-prompt, only the last turn of a row is learned.",
        drops_rows=True,
        by_copy=_DROP,
    ),
    "dropped_message": _Kind(
        "", "A role that the template lacks, such as 'tool', needs another model.", by_copy=_CONVERT
    ),
    "python_text": _Kind(
        "a list or an object stands in place of a string, and is learned as Python text",
        "",
        by_copy=_CONVERT,
    ),
    "dropped_tool_call": _Kind(
        "the chat template leaves out a tool call", "Use a model whose chat template has tools."
    ),
    "quoted_twice": _Kind(
        "a call's arguments are a string, which the chat template quotes again",
        "",
        by_copy=_CONVERT,
    ),
    "already_templated": _Kind(
        "it has chat markers or an end token already, and the template adds its own",
        "",
        by_copy=_CONVERT,
    ),
    "special_token": _Kind(
        "the text has one of the model's special tokens in it, which starts or ends a turn there",
        "Remove it, or spell it another way.",
    ),
    "dropped_reasoning": _Kind(
        "the chat template leaves out the answer's reasoning, so that is not learned",
        "Use a model whose template keeps it, or take it out of the rows.",
    ),
    "hidden_answer": _Kind(
        "the mask covers the start of the answer, since the template's prompt is longer than the "
        "row's",
        "Leave out --mask-prompt, or use a template whose rows begin with their prompt.",
    ),
    "other_prompt": _Kind(
        "the chat template will prompt the model with other text than these rows have",
        "Use a template whose rows begin with their prompt.",
    ),
    "no_target": _Kind(
        "no token is left to learn after masking and the cut to {limit:,} tokens",
        "Raise --max-seq-length, or shorten those prompts.",
        drops_rows=True,
    ),
    "truncated": _Kind(
        "longer than {limit:,} tokens, so the model never sees how the answer ends",
        "Raise --max-seq-length, or split the long examples.",
        drops_rows=True,
    ),
    "no_eos": _Kind(
        "no end-of-sequence token among those learned, so the model is not taught to stop",
        "Have the chat template end each answer with the tokenizer's eos_token.",
    ),
    "double_bos": _Kind(
        "the start token comes twice",
        "Take the start token out of the text; the tokenizer adds one.",
    ),
    "broken_json": _bad_rows("the answer is not valid JSON, as the others are"),
    "leak": _Kind(
        "also in the training set, so the scores on it will flatter the model",
        "Hold out other rows.",
        by_copy=_HOLD_OUT,
    ),
    "test_is_validation": _Kind(
        "these test rows are validation rows, which choose the weights that they would test",
        "Hold out other rows.",
        by_copy=_HOLD_OUT,
    ),
    "misnamed_file": _Kind("", "Rename it."),
    "unread_split": _Kind(
        "mlx-lm reads only a split named 'valid', so this one goes unused",
        "Give valid_split under hf_dataset in a --config file.",
        by_copy=f"{_COPY} writes a copy that uses it.",
    ),
    "unfit_weights": _Kind("", ""),
    "warmup": _Kind("", "Shorten it."),
    "unlearned_turns": _Kind(
        "", "", harms=False, by_copy=f"With --mask-prompt, {_COPY} gives each turn a row."
    ),
    "conflicting_labels": _Kind(
        "one prompt has different labels", "If only one is right, mend the others.", harms=False
    ),
    "lopsided_label": _Kind(
        "", "A model that always says it will look good; add rows of the others.", harms=False
    ),
    "longer_chosen": _Kind(
        "",
        "A model can learn length alone; add pairs whose chosen answer is the shorter.",
        harms=False,
    ),
    "not_json": _Kind(
        "the answers look like JSON, and most do not parse",
        "If they are meant to be JSON, write them with json.dumps.",
        harms=False,
    ),
    "escaped_newlines": _Kind(
        "a backslash and an n, and no newline, so the model learns those two characters",
        "If newlines are meant, they were escaped twice.",
        harms=False,
    ),
    "no_separator": _Kind(
        "", "They count as text with no prompt; --answer-after TEXT names another.", harms=False
    ),
    "duplicate": _Kind(
        "the same as an earlier row",
        "",
        by_copy=f"If that is not meant, {_COPY} keeps one of each.",
        harms=False,
        drops_rows=True,
    ),
    "placeholder": _note(
        "it seems to have an unfilled placeholder, such as {{name}} or [Your Name]",
        "Fill it in, unless the model should learn to write it.",
    ),
    "untrained_label": _note(
        "this answer is in no training row of the copy, so the model cannot learn it",
        "Add rows with that label.",
    ),
    # What a copy skips or changes.
    "unread_file": _note(advice="To use its rows, add them to the training file."),
    "unread_part": _note(),
    "merged_lines": _note(
        "a quoted cell spans these lines, which look like rows of their own",
        "If they are, a quote was left open. Enclose that cell in quotes, and double its own.",
    ),
    "unused_columns": _note(advice="To put one into the prompt, give --prompt-column for each."),
    "held_out_overlap": _note("left out of the copy, because another split has the same prompt"),
    "moved_to_validation": _note("moved to the validation set, as they are less than a batch"),
    "split_text": _note("split into several rows that fit --max-seq-length"),
    "title": _note(),
    "repeated_header": _note("the header again, which the copy skips"),
    "short_row": _note("fewer cells than the header has, so the last columns are taken as empty"),
    "spaced_delimiter": _note(),
    "outer_spaces": _note("a cell begins or ends with whitespace, which the copy keeps"),
    "line_endings": _note("a cell has carriage returns, which the copy writes as plain newlines"),
    "formula_cell": _note(
        "a cell has an error, or a formula with no saved result, and is taken as empty",
        "Recalculate the workbook in a spreadsheet program, and save it.",
    ),
    "formatted_cell": _note(
        "a number or a date is copied as its value, without the cell's display format",
        "To copy what the sheet shows, save it as CSV.",
    ),
    "binary_cell": _note(),
    "blank_line": _Kind(
        "blank, which stock mlx-lm cannot read", "mlx-report passes over them.", harms=False
    ),
    "encoding": _Kind(
        "not plain UTF-8, which stock mlx-lm cannot read",
        "Unicode is read all the same.",
        by_copy=f"{_COPY} writes UTF-8.",
        harms=False,
    ),
    "setting": _Kind("", "", harms=False),
}


@dataclass(frozen=True)
class DataProblem:
    """One kind of trouble in one file.

    Args:
        file: A path, or a Hugging Face data set's name and split.
        lines: From 1. For a Hugging Face data set they are rows, as `unit` says.
        offers_copy: Whether its advice may mention `--write`.
    """

    kind: str
    file: str
    lines: list[int]
    description: str
    unit: str = "line"
    action: Action | None = None
    offers_copy: bool = True

    @property
    def harms(self) -> bool:
        return PROBLEM_KINDS[self.kind].harms

    @property
    def advice(self) -> Advice:
        kind = PROBLEM_KINDS[self.kind]
        return Advice.combine(kind.advice, kind.by_copy if self.offers_copy else None, self.action)

    @property
    def where(self) -> str:
        return f"{self.file}, {format_ranges(self.unit, self.lines)}" if self.lines else self.file

    @property
    def message(self) -> str:
        return f"{self.where}: {self.description}{'' if self.description.endswith('?') else '.'}"


def merge_problems(problems: Iterable[DataProblem]) -> list[DataProblem]:
    """One for each thing that is wrong, however many files have it."""
    alike: dict[tuple[str, str], list[DataProblem]] = {}
    for problem in problems:
        alike.setdefault((problem.kind, problem.description), []).append(problem)
    return [
        replace(same[0], file="; ".join(each.where for each in same), lines=[])
        for same in alike.values()
    ]


@dataclass(frozen=True)
class SplitStats:
    """Lengths are in tokens, before any are cut off, and over the `checked` rows."""

    file: str
    rows: int
    checked: int
    truncated: int
    lengths: dict[str, int]  # percentiles, by name
    learned_share: float | None  # of the tokens that the model is given
    prompt_share: float | None  # of the text that it learns


@dataclass(frozen=True)
class RowPreview:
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
        answer_after: What the answers follow, if the rows `is_plain_text` and have any.
    """

    splits: dict[str, SplitStats]
    problems: list[DataProblem]
    example: RowPreview | None = None
    is_plain_text: bool = False
    answer_after: str | None = None

    @property
    def max_row_tokens(self) -> int | None:
        """The `--max-seq-length` that would cut nothing off."""
        return max(
            (each.lengths["max"] for each in self.splits.values() if each.lengths), default=None
        )

    @property
    def prompt_share_warning(self) -> str | None:
        """Words for a training in which the answers are the lesser part of what is learned."""
        share = self.splits["train"].prompt_share if "train" in self.splits else None
        if share is None or share <= 0.5:
            return None
        way = "--mask-prompt learns the answers alone"
        if self.is_plain_text:
            way = "`check --mask-prompt --write DIR` writes chats, whose prompts can be masked"
        return f"The prompts are {format_percent(share)} of the text that is learned. {way}"
