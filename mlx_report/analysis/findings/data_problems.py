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
_COPY_CONVERTS_ROWS = f"{_WRITE_COMMAND} writes a copy in the format that templates expect."
_COPY_HOLDS_OUT_ROWS = f"{_WRITE_COMMAND} writes a copy with new splits."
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
    "same_pair": _make_bad_row_kind("the chosen and rejected answers are identical"),
    "cut_pair": ProblemKind(
        "the two answers are identical after truncation to {limit:,} tokens",
        "Raise --max-seq-length.",
        drops_rows=True,
    ),
    "unread_field": ProblemKind(
        advice="Move it into the prompt or the answer, or rename it if it is only metadata.",
        copy_advice=f"Unless the rows are chats, {_WRITE_COMMAND} includes it.",
    ),
    "undesirable": ProblemKind(
        "its label is false, which marks an unwanted answer, but mlx-lm would train on it",
        "Remove those rows, or rename the label if it means something else.",
        drops_rows=True,
        copy_advice=_COPY_DROPS_ROWS,
    ),
    "maybe_undesirable": ProblemKind(
        "its label may mark an unwanted answer, but mlx-lm would train on it",
        "Remove those rows, or rename the label if it means something else.",
    ),
    "zero_weight": ProblemKind(
        "an assistant turn has weight 0, but mlx-lm would still train on it",
        "With --mask-prompt, only the last turn of a row is trained on.",
        drops_rows=True,
        copy_advice=_COPY_DROPS_ROWS,
    ),
    "dropped_message": ProblemKind(
        advice="For a role such as 'tool', use a model whose chat template supports it.",
        copy_advice=_COPY_CONVERTS_ROWS,
    ),
    "python_text": ProblemKind(
        "a list or object is used instead of a string, so its Python repr is trained on",
        copy_advice=_COPY_CONVERTS_ROWS,
    ),
    "dropped_tool_call": ProblemKind(
        "the chat template drops a tool call", "Use a model whose chat template supports tools."
    ),
    "quoted_twice": ProblemKind(
        "a tool call's arguments are a string, which the chat template quotes again",
        copy_advice=_COPY_CONVERTS_ROWS,
    ),
    "already_templated": ProblemKind(
        "the text already has chat markers or an end token, and the template adds its own",
        copy_advice=_COPY_CONVERTS_ROWS,
    ),
    "special_token": ProblemKind(
        "the text contains one of the model's special tokens, which starts or ends a turn",
        "Remove or replace the token.",
    ),
    "dropped_reasoning": ProblemKind(
        "the chat template drops the answer's reasoning, so it is not trained on",
        "Use a model whose template keeps it, or remove it from the rows.",
    ),
    "hidden_answer": ProblemKind(
        "the start of the answer is masked, because the template's generation prompt is longer "
        "than the row's prompt",
        "Train without --mask-prompt, or use a template whose rows begin with their prompt.",
    ),
    "other_prompt": ProblemKind(
        "the chat template's prompt at inference differs from the prompt in these rows",
        "Use a template whose rows begin with their prompt.",
    ),
    "no_target": ProblemKind(
        "no target token is left after masking and truncation to {limit:,} tokens",
        "Raise --max-seq-length, or shorten those prompts.",
        drops_rows=True,
    ),
    "truncated": ProblemKind(
        "longer than {limit:,} tokens, so the model never sees how the answer ends",
        "Raise --max-seq-length, or split the long examples.",
        drops_rows=True,
    ),
    "no_eos": ProblemKind(
        "no end-of-sequence token is trained on, so the model will not learn to stop",
        "Make the chat template end each answer with the tokenizer's eos_token.",
    ),
    "double_bos": ProblemKind(
        "the start (BOS) token appears twice",
        "Remove the start token from the text; the tokenizer adds one.",
    ),
    "broken_json": _make_bad_row_kind("the answer is not valid JSON, unlike the others"),
    "leak": ProblemKind(
        "also in the training set, so scores on these rows will be too optimistic",
        "Hold out other rows.",
        copy_advice=_COPY_HOLDS_OUT_ROWS,
    ),
    "test_is_validation": ProblemKind(
        "these test rows are also validation rows, which are used to select the best weights",
        "Hold out other rows.",
        copy_advice=_COPY_HOLDS_OUT_ROWS,
    ),
    "misnamed_file": ProblemKind(advice="Rename it."),
    "unread_split": ProblemKind(
        "mlx-lm reads only a split named 'valid', so this one goes unused",
        "Set valid_split under hf_dataset in a --config file.",
        copy_advice=f"{_WRITE_COMMAND} writes a copy that uses it.",
    ),
    "unfit_weights": ProblemKind(),
    "warmup": ProblemKind(advice="Shorten it."),
    "unlearned_turns": ProblemKind(
        harms=False, copy_advice=f"With --mask-prompt, {_WRITE_COMMAND} gives each turn a row."
    ),
    "conflicting_labels": ProblemKind(
        "one prompt has different labels", "If only one is right, correct the others.", harms=False
    ),
    "lopsided_label": ProblemKind(
        advice="Always predicting it would score well. Add rows with the other labels.", harms=False
    ),
    "label_spelling": _make_harmless_kind(advice="Use one spelling for each label."),
    "empty_prompt": _make_harmless_kind("the prompt is empty", "Fill it in, or remove the row."),
    "longer_chosen": ProblemKind(
        advice="The model may learn only length. Add pairs whose chosen answer is shorter.",
        harms=False,
    ),
    "not_json": ProblemKind(
        "the answers look like JSON, but most do not parse",
        "If they are meant to be JSON, write them with json.dumps.",
        harms=False,
    ),
    "escaped_newlines": ProblemKind(
        "the text has a literal backslash-n and no newline, so the model learns those characters",
        "If you meant newlines, remove the double escaping.",
        harms=False,
    ),
    "no_separator": ProblemKind(
        advice="They are treated as having no prompt. Set the separator with --answer-after TEXT.",
        harms=False,
    ),
    "duplicate": ProblemKind(
        "a duplicate of an earlier row",
        copy_advice=f"If that is unintended, {_WRITE_COMMAND} keeps one of each.",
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
        advice="To use a column in the prompt, add --prompt-column NAME."
    ),
    "held_out_overlap": _make_harmless_kind(
        "excluded from the copy, because another split has the same prompt"
    ),
    "moved_to_validation": _make_harmless_kind(
        "moved to the validation set, because they do not fill a batch"
    ),
    "split_text": _make_harmless_kind("split into several rows that fit --max-seq-length"),
    "title": _make_harmless_kind(),
    "repeated_header": _make_harmless_kind("a repeated header, which the copy skips"),
    "short_row": _make_harmless_kind(
        "fewer cells than the header has, so the last columns are treated as empty"
    ),
    "spaced_delimiter": _make_harmless_kind(),
    "outer_spaces": _make_harmless_kind(
        "a cell begins or ends with whitespace, which the copy keeps"
    ),
    "line_endings": _make_harmless_kind(
        "a cell has carriage returns, which the copy writes as plain newlines"
    ),
    "formula_cell": _make_harmless_kind(
        "a cell has an error, or a formula with no saved result, and is treated as empty",
        "Recalculate the workbook in a spreadsheet program, and save it.",
    ),
    "formatted_cell": _make_harmless_kind(
        "a number or a date is copied as its value, without the cell's display format",
        "To copy what the sheet shows, save it as CSV.",
    ),
    "binary_cell": _make_harmless_kind(),
    "blank_line": ProblemKind(
        "blank, which plain mlx-lm cannot read", "mlx-report skips them.", harms=False
    ),
    "encoding": ProblemKind(
        "not plain UTF-8, which plain mlx-lm cannot read",
        "mlx-report can read it.",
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
            remedy = "Use --mask-prompt to train only on the answers"
        return f"The prompts are {format_percent(share)} of the trained text. {remedy}"
