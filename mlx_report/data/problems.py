"""Turn inspected splits into a report, adding the problems that only a whole split shows."""

import unicodedata
from collections.abc import Sequence

import numpy as np

from mlx_report.analysis.findings.data_problems import PROBLEM_KINDS, DataProblem, DataReport
from mlx_report.data.inspection import SplitInspector
from mlx_report.data.leaks import (
    ANSWER,
    EXACT_PROMPT,
    INDEX,
    WHOLE,
    RowHashes,
    find_leaks,
    find_validation_overlap,
)
from mlx_report.data.template_faults import RowFault
from mlx_report.integrations.mlx_lm.data import SplitSource
from mlx_report.utils.formatting import format_count, format_names, format_percent, truncate_middle

FaultIndices = dict[RowFault, Sequence[int]]  # the indices of the rows that have each fault
_IMBALANCED_SHARE = 0.75
_NEARLY_ALL = 0.85


def build_report(
    splits: dict[str, SplitInspector], batch_size: int, other_problems: list[DataProblem]
) -> DataReport:
    """Gather the statistics and the problems of all splits, most severe first.

    Args:
        batch_size: A split with fewer rows is reported. 0 turns that check off.
        other_problems: Problems that were found elsewhere, to include in the report.
    """
    problems = list(other_problems)
    tables = {name: split.identities() for name, split in splits.items()}
    training = splits.get("train")
    training_hashes = None if training is None else training.training_hashes()
    for name, split in splits.items():
        faults = collect_row_faults(split) | _find_overlaps(name, tables, training_hashes)
        if name == "train":
            faults |= _find_training_faults(split, tables[name])
        problems += [
            _make_problem(split, fault, indices)
            for fault, indices in faults.items()
            if len(indices)
        ]
        problems += _check_file(split)
        if split.rows < batch_size and (split.rows or name == "train"):
            rows = format_count(split.rows, "row")
            description = f"{rows}, fewer than the batch size of {batch_size}"
            problems.append(make_file_problem("too_few_rows", split.source.name, description))
    without_template = [split for split in splits.values() if split.lacks_template]
    if without_template:
        problems.append(_make_problem(without_template[0], RowFault("no_chat_template"), []))

    stats = {name: split.compute_stats() for name, split in splits.items()}
    if training is None:
        return DataReport(stats, sort_by_severity(problems))
    problems += _check_label_balance(training)
    problems += _check_label_spelling(training)
    problems += _check_length_bias(training)
    answer_after = None
    if training.has_text_rows:
        answer_after = training.source.answer_after or None
    return DataReport(
        splits=stats,
        problems=sort_by_severity(problems),
        example=training.example,
        is_plain_text=training.has_text_rows,
        answer_after=answer_after,
    )


def collect_row_faults(split: SplitInspector) -> FaultIndices:
    """Return the faults of a split's own rows, whatever the other splits hold."""
    faults: FaultIndices = dict(split.faults)
    faults[RowFault("duplicate")] = split.find_duplicates()
    # Escapes in no more than half of the rows are LaTeX or code.
    if 2 * len(faults.get(RowFault("escaped_newlines"), ())) <= split.task_rows:
        faults.pop(RowFault("escaped_newlines"), None)
    # If most prompts are empty, the model is meant to generate without one.
    if 2 * len(faults.get(RowFault("empty_prompt"), ())) > split.task_rows:
        del faults[RowFault("empty_prompt")]
    # Invalid JSON matters only if most answers look like JSON.
    broken = faults.pop(RowFault("broken_json"), ())
    if 2 * (len(broken) + split.valid_json) > split.task_rows:
        kind = "broken_json" if split.valid_json > len(broken) else "not_json"
        faults[RowFault(kind)] = broken
    _resolve_undesirable(split, faults)
    return faults


def _resolve_undesirable(split: SplitInspector, faults: FaultIndices) -> None:
    """Update the faults by whether a label column marks unwanted answers or is a class."""
    zeros = faults.pop(RowFault("maybe_undesirable"), [])
    if split.labels.counts():
        faults[RowFault("maybe_undesirable")] = faults.pop(RowFault("undesirable"), [])
    elif (
        split.marked_desirable
        and len(zeros) + split.marked_desirable > _NEARLY_ALL * split.task_rows
    ):
        faults[RowFault("maybe_undesirable")] = zeros


def _find_overlaps(
    name: str, tables: dict[str, RowHashes], training: RowHashes | None
) -> FaultIndices:
    """Find the rows of a held-out split that are in training or, for test, in validation."""
    if name == "train" or training is None:
        return {}
    table = tables[name]
    faults: FaultIndices = {RowFault("leak"): table[find_leaks(table, training), INDEX].tolist()}
    if name == "test" and "valid" in tables:
        seen = find_validation_overlap(table, tables["valid"], training)
        faults[RowFault("test_is_validation")] = table[seen, INDEX].tolist()
    return faults


def _find_training_faults(split: SplitInspector, table: RowHashes) -> FaultIndices:
    """Find assistant turns that the mask hides, and prompts that have conflicting labels."""
    faults: FaultIndices = {}
    if split.is_masked:
        earlier = split.earlier_turn_hashes()
        unlearned = earlier[~np.isin(earlier[:, WHOLE], table[:, WHOLE]), INDEX].tolist()
        turns = f"{len(unlearned):,} of {len(unlearned) + len(table):,} assistant turns"
        description = (
            f"--mask-prompt trains only on a row's last turn, so {turns} are never learned"
        )
        faults[RowFault("unlearned_turns", description)] = unlearned
    if split.labels.counts():
        pairs = np.unique(table[:, [EXACT_PROMPT, ANSWER]], axis=0)
        prompts, label_counts = np.unique(pairs[:, 0], return_counts=True)
        if len(prompts) > 1:
            conflicts = np.isin(table[:, EXACT_PROMPT], prompts[label_counts > 1])
            faults[RowFault("conflicting_labels")] = table[conflicts, INDEX].tolist()
    return faults


def _check_label_balance(training: SplitInspector) -> list[DataProblem]:
    """Report a label that most of the training rows have."""
    counts = training.labels.counts()
    if not counts:
        return []
    label, count = next(iter(counts.items()))
    share = count / training.labels.rows
    if share < _IMBALANCED_SHARE:
        return []
    description = f"{format_percent(share)} of the answers are {truncate_middle(label, 40)!r}"
    return [make_file_problem("lopsided_label", training.source.name, description)]


def _check_label_spelling(training: SplitInspector) -> list[DataProblem]:
    """Report labels that differ only in case, in character width or in a final period."""
    spellings: dict[str, list[str]] = {}
    for label in training.labels.counts():
        normalized = unicodedata.normalize("NFKC", label).casefold().removesuffix(".")
        spellings.setdefault(normalized, []).append(label)
    similar = [label for labels in spellings.values() if len(labels) > 1 for label in labels]
    if not similar:
        return []
    description = f"some labels seem to have several spellings: {format_names(similar)}"
    return [make_file_problem("label_spelling", training.source.name, description)]


def _check_length_bias(training: SplitInspector) -> list[DataProblem]:
    """Report preference pairs whose chosen answer is nearly always the longer one."""
    if training.longer_chosen < max(_NEARLY_ALL * training.rows, 10):
        return []
    share = training.longer_chosen / training.rows
    description = (
        f"the chosen answer is longer than the rejected one in {format_percent(share)} of the pairs"
    )
    return [make_file_problem("longer_chosen", training.source.name, description)]


def check_unread_split(valid: SplitSource) -> list[DataProblem]:
    """Report a validation split on the Hub that mlx-lm skips because of its name."""
    if not len(valid.unread):
        return []
    description = PROBLEM_KINDS["unread_split"].description
    return [make_file_problem("unread_split", valid.name, description)]


def _check_file(split: SplitInspector) -> list[DataProblem]:
    """Report blank lines and an encoding other than UTF-8."""
    file = split.source.file
    if file is None:
        return []
    lines_by_kind = {"blank_line": file.blank_lines}
    if file.encoding != "utf-8":
        lines_by_kind["encoding"] = [1]
    return [
        DataProblem(
            kind=kind,
            file=split.source.name,
            lines=lines,
            description=PROBLEM_KINDS[kind].description,
        )
        for kind, lines in lines_by_kind.items()
        if lines
    ]


def _make_problem(split: SplitInspector, fault: RowFault, indices: Sequence[int]) -> DataProblem:
    source = split.source
    description = fault.description or PROBLEM_KINDS[fault.kind].description.format(
        limit=split.limit
    )
    lines = sorted(set(map(source.row_number, indices)))
    return DataProblem(
        kind=fault.kind, file=source.name, lines=lines, description=description, unit=source.unit
    )


def make_file_problem(kind: str, file: str, description: str) -> DataProblem:
    """Build a problem that concerns a whole file, and so has no line numbers."""
    return DataProblem(kind=kind, file=file, lines=[], description=description)


def sort_by_severity(problems: list[DataProblem]) -> list[DataProblem]:
    """Return the problems with the most severe kind first."""
    return sorted(problems, key=lambda problem: list(PROBLEM_KINDS).index(problem.kind))
