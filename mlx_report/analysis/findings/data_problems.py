"""The kinds of problem that a check of the training data can find, and the check's report."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlx_report.utils.advice import Action, Advice
from mlx_report.utils.formatting import format_percent, format_ranges


class ProblemKind(NamedTuple):
    """What all data problems of one kind have in common.

    Attributes:
        description: What is wrong. It is empty if each problem has its own description.
        advice: What the user can do about it.
        harms: Whether it damages training. If not, it is only worth knowing.
        drops_rows: Whether the copy that `check --write` makes excludes the affected rows.
        copy_advice: What `check --write` would do about it. It is not shown once that was tried.
    """

    description: str = ""
    advice: str = ""
    harms: bool = True
    drops_rows: bool = False
    copy_advice: str = ""


def _make_bad_row_kind(description: str) -> ProblemKind:
    """Return a kind of problem that makes a row unusable, so that a copy drops the row."""
    return ProblemKind(
        description, "Fix those rows.", drops_rows=True, copy_advice=_COPY_DROPS_ROWS
    )


def _make_harmless_kind(description: str = "", advice: str = "") -> ProblemKind:
    return ProblemKind(description, advice, harms=False)


_WRITE_COMMAND = "`mlx_report check --write DIR`"
_COPY_DROPS_ROWS = f"{_WRITE_COMMAND} writes a copy without them."
_COPY_CONVERTS_ROWS = f"{_WRITE_COMMAND} writes a copy in the form that templates expect."
_COPY_HOLDS_OUT_ROWS = f"{_WRITE_COMMAND} does so in a copy."
# The most serious come first.
PROBLEM_KINDS = {
    "needs_conversion": ProblemKind(),
    "no_chat_template": ProblemKind(
        "chats and completions need a chat template, and the model's tokenizer has none",
        'Use an instruct model, or rows of the form {"text": ...}.',
    ),
    "too_few_rows": ProblemKind(advice="Add rows, or lower --batch-size."),
    "unreadable": _make_bad_row_kind(""),
    "empty_answer": _make_bad_row_kind("no answer, or an empty or null one"),
    "null_prompt": _make_bad_row_kind("the prompt is null"),
    "same_pair": _make_bad_row_kind("the chosen answer is the rejected one, so it teaches nothing"),
    "cut_pair": ProblemKind(
        "the two answers differ only after the cut to {limit:,} tokens, so it teaches nothing",
        "Raise --max-seq-length.",
        drops_rows=True,
    ),
    "unread_field": ProblemKind(
        advice="Put it into the row, or rename it if it is only metadata.",
        copy_advice=f"Unless the rows are chats, {_WRITE_COMMAND} puts it in.",
    ),
    "undesirable": ProblemKind(
        "its label is false, which marks an unwanted answer, and mlx-lm would learn that answer",
        "Remove those rows, or rename the label if it means something else.",
        drops_rows=True,
        copy_advice=_COPY_DROPS_ROWS,
    ),
    "maybe_undesirable": ProblemKind(
        "its label may mark an unwanted answer, and mlx-lm would learn that answer",
        "Remove those rows, or rename the label if it means something else.",
    ),
    "zero_weight": ProblemKind(
        "an assistant turn has the weight 0, and mlx-lm would learn it all the same",
        "With --mask-prompt, only the last turn of a row is learned.",
        drops_rows=True,
        copy_advice=_COPY_DROPS_ROWS,
    ),
    "dropped_message": ProblemKind(
        advice="A role that the template lacks, such as 'tool', needs another model.",
        copy_advice=_COPY_CONVERTS_ROWS,
    ),
    "python_text": ProblemKind(
        "a list or an object stands in place of a string, and is learned as Python text",
        copy_advice=_COPY_CONVERTS_ROWS,
    ),
    "dropped_tool_call": ProblemKind(
        "the chat template leaves out a tool call", "Use a model whose chat template has tools."
    ),
    "quoted_twice": ProblemKind(
        "a call's arguments are a string, which the chat template quotes again",
        copy_advice=_COPY_CONVERTS_ROWS,
    ),
    "already_templated": ProblemKind(
        "it has chat markers or an end token already, and the template adds its own",
        copy_advice=_COPY_CONVERTS_ROWS,
    ),
    "special_token": ProblemKind(
        "the text has one of the model's special tokens in it, which starts or ends a turn there",
        "Remove it, or spell it another way.",
    ),
    "dropped_reasoning": ProblemKind(
        "the chat template leaves out the answer's reasoning, so that is not learned",
        "Use a model whose template keeps it, or take it out of the rows.",
    ),
    "hidden_answer": ProblemKind(
        "the mask covers the start of the answer, since the template's prompt is longer than the "
        "row's",
        "Leave out --mask-prompt, or use a template whose rows begin with their prompt.",
    ),
    "other_prompt": ProblemKind(
        "the chat template will prompt the model with other text than these rows have",
        "Use a template whose rows begin with their prompt.",
    ),
    "no_target": ProblemKind(
        "no token is left to learn after masking and the cut to {limit:,} tokens",
        "Raise --max-seq-length, or shorten those prompts.",
        drops_rows=True,
    ),
    "truncated": ProblemKind(
        "longer than {limit:,} tokens, so the model never sees how the answer ends",
        "Raise --max-seq-length, or split the long examples.",
        drops_rows=True,
    ),
    "no_eos": ProblemKind(
        "no end-of-sequence token among those learned, so the model is not taught to stop",
        "Have the chat template end each answer with the tokenizer's eos_token.",
    ),
    "double_bos": ProblemKind(
        "the start token comes twice",
        "Take the start token out of the text; the tokenizer adds one.",
    ),
    "broken_json": _make_bad_row_kind("the answer is not valid JSON, as the others are"),
    "leak": ProblemKind(
        "also in the training set, so the scores on it will flatter the model",
        "Hold out other rows.",
        copy_advice=_COPY_HOLDS_OUT_ROWS,
    ),
    "test_is_validation": ProblemKind(
        "these test rows are validation rows, which choose the weights that they would test",
        "Hold out other rows.",
        copy_advice=_COPY_HOLDS_OUT_ROWS,
    ),
    "misnamed_file": ProblemKind(advice="Rename it."),
    "unread_split": ProblemKind(
        "mlx-lm reads only a split named 'valid', so this one goes unused",
        "Give valid_split under hf_dataset in a --config file.",
        copy_advice=f"{_WRITE_COMMAND} writes a copy that uses it.",
    ),
    "unfit_weights": ProblemKind(),
    "warmup": ProblemKind(advice="Shorten it."),
    "unlearned_turns": ProblemKind(
        harms=False, copy_advice=f"With --mask-prompt, {_WRITE_COMMAND} gives each turn a row."
    ),
    "conflicting_labels": ProblemKind(
        "one prompt has different labels", "If only one is right, mend the others.", harms=False
    ),
    "lopsided_label": ProblemKind(
        advice="A model that always says it will look good; add rows of the others.", harms=False
    ),
    "longer_chosen": ProblemKind(
        advice="A model can learn length alone; add pairs whose chosen answer is the shorter.",
        harms=False,
    ),
    "not_json": ProblemKind(
        "the answers look like JSON, and most do not parse",
        "If they are meant to be JSON, write them with json.dumps.",
        harms=False,
    ),
    "escaped_newlines": ProblemKind(
        "a backslash and an n, and no newline, so the model learns those two characters",
        "If newlines are meant, they were escaped twice.",
        harms=False,
    ),
    "no_separator": ProblemKind(
        advice="They count as text with no prompt; --answer-after TEXT names another.", harms=False
    ),
    "duplicate": ProblemKind(
        "the same as an earlier row",
        copy_advice=f"If that is not meant, {_WRITE_COMMAND} keeps one of each.",
        harms=False,
        drops_rows=True,
    ),
    "placeholder": _make_harmless_kind(
        "it seems to have an unfilled placeholder, such as {{name}} or [Your Name]",
        "Fill it in, unless the model should learn to write it.",
    ),
    "untrained_label": _make_harmless_kind(
        "this answer is in no training row of the copy, so the model cannot learn it",
        "Add rows with that label.",
    ),
    # What a copy skips or changes.
    "unread_file": _make_harmless_kind(advice="To use its rows, add them to the training file."),
    "unread_part": _make_harmless_kind(),
    "merged_lines": _make_harmless_kind(
        "a quoted cell spans these lines, which look like rows of their own",
        "If they are, a quote was left open. Enclose that cell in quotes, and double its own.",
    ),
    "unused_columns": _make_harmless_kind(
        advice="To put one into the prompt, give --prompt-column for each."
    ),
    "held_out_overlap": _make_harmless_kind(
        "left out of the copy, because another split has the same prompt"
    ),
    "moved_to_validation": _make_harmless_kind(
        "moved to the validation set, as they are less than a batch"
    ),
    "split_text": _make_harmless_kind("split into several rows that fit --max-seq-length"),
    "title": _make_harmless_kind(),
    "repeated_header": _make_harmless_kind("the header again, which the copy skips"),
    "short_row": _make_harmless_kind(
        "fewer cells than the header has, so the last columns are taken as empty"
    ),
    "spaced_delimiter": _make_harmless_kind(),
    "outer_spaces": _make_harmless_kind(
        "a cell begins or ends with whitespace, which the copy keeps"
    ),
    "line_endings": _make_harmless_kind(
        "a cell has carriage returns, which the copy writes as plain newlines"
    ),
    "formula_cell": _make_harmless_kind(
        "a cell has an error, or a formula with no saved result, and is taken as empty",
        "Recalculate the workbook in a spreadsheet program, and save it.",
    ),
    "formatted_cell": _make_harmless_kind(
        "a number or a date is copied as its value, without the cell's display format",
        "To copy what the sheet shows, save it as CSV.",
    ),
    "binary_cell": _make_harmless_kind(),
    "blank_line": ProblemKind(
        "blank, which stock mlx-lm cannot read", "mlx-report passes over them.", harms=False
    ),
    "encoding": ProblemKind(
        "not plain UTF-8, which stock mlx-lm cannot read",
        "Unicode is read all the same.",
        copy_advice=f"{_WRITE_COMMAND} writes UTF-8.",
        harms=False,
    ),
    "setting": ProblemKind(harms=False),
}


@dataclass(frozen=True)
class DataProblem:
    """One kind of problem in one data file, with the lines that have it.

    Attributes:
        kind: A key of `PROBLEM_KINDS`.
        file: A path, or a Hugging Face data set's name and split.
        lines: Counted from 1. For a Hugging Face data set they are rows, as `unit` says.
        action: A command that fixes the problem.
        offers_copy: Whether its advice may mention `check --write`.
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
        """Whether the problem damages training."""
        return PROBLEM_KINDS[self.kind].harms

    @property
    def advice(self) -> Advice:
        """What the user can do about the problem."""
        kind = PROBLEM_KINDS[self.kind]
        copy_advice = kind.copy_advice if self.offers_copy else None
        return Advice.combine(kind.advice, copy_advice, self.action)

    @property
    def location(self) -> str:
        """The file and the affected lines, as text."""
        if not self.lines:
            return self.file
        return f"{self.file}, {format_ranges(self.unit, self.lines)}"

    @property
    def message(self) -> str:
        """The location and the description, as a sentence."""
        full_stop = "" if self.description.endswith("?") else "."
        return f"{self.location}: {self.description}{full_stop}"


def merge_problems(problems: Iterable[DataProblem]) -> list[DataProblem]:
    """Merge the problems that differ only in their location into one that lists all locations."""
    groups: dict[tuple[str, str], list[DataProblem]] = {}
    for problem in problems:
        groups.setdefault((problem.kind, problem.description), []).append(problem)
    return [
        replace(group[0], file="; ".join(problem.location for problem in group), lines=[])
        for group in groups.values()
    ]


@dataclass(frozen=True)
class SplitStats:
    """Row counts and token lengths of one data split. The field names are JSON keys.

    Attributes:
        checked: The number of rows that were inspected, which the other statistics cover.
        truncated: The number of rows that are longer than the maximum sequence length.
        lengths: Percentiles of the rows' lengths by name, in tokens and before truncation.
        learned_share: The share of the model's input tokens that count in the loss.
        prompt_share: The share of the trained text that is prompt rather than answer.
    """

    file: str
    rows: int
    checked: int
    truncated: int
    lengths: dict[str, int]
    learned_share: float | None
    prompt_share: float | None


@dataclass(frozen=True)
class RowPreview:
    """One training row as the model sees it, in three parts. The field names are JSON keys.

    Attributes:
        given: The text that the model reads but is not trained on.
        learned: The text that counts in the loss.
        cut_off: The text beyond the maximum sequence length.
        answer: For a `text` row, the part that is taken as its answer.
    """

    file: str
    line: int
    unit: str
    given: str
    learned: str
    cut_off: str
    answer: str | None = None


@dataclass(frozen=True)
class DataReport:
    """The result of checking a data set.

    Attributes:
        splits: The statistics of each split, by its name.
        problems: The problems, with the most serious first.
        example: One training row to look at.
        is_plain_text: Whether the rows are `text` rows rather than chats or completions.
        answer_after: The separator that the answers follow, if `text` rows have answers.
    """

    splits: dict[str, SplitStats]
    problems: list[DataProblem]
    example: RowPreview | None = None
    is_plain_text: bool = False
    answer_after: str | None = None

    @property
    def max_row_tokens(self) -> int | None:
        """The length of the longest row, which is the `--max-seq-length` that cuts nothing off."""
        lengths = [split.lengths["max"] for split in self.splits.values() if split.lengths]
        return max(lengths, default=None)

    @property
    def prompt_share_warning(self) -> str | None:
        """A warning if more than half of the trained text is prompts rather than answers."""
        share = self.splits["train"].prompt_share if "train" in self.splits else None
        if share is None or share <= 0.5:
            return None
        if self.is_plain_text:
            remedy = "`check --mask-prompt --write DIR` writes chats, whose prompts can be masked"
        else:
            remedy = "--mask-prompt learns the answers alone"
        return f"The prompts are {format_percent(share)} of the text that is learned. {remedy}"
