"""From inspected splits to their problems, with those that only whole splits show."""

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
    leaks,
    seen_in_validation,
)
from mlx_report.data.template_faults import Fault
from mlx_report.integrations.mlx_lm.data import SplitSource
from mlx_report.utils.formatting import format_count, format_percent, truncate_middle

Faults = dict[Fault, Sequence[int]]  # the indices of the rows that have each
_LOPSIDED_SHARE, _NEARLY_ALL = 0.75, 0.85


def build_report(
    splits: dict[str, SplitInspector], batch_size: int, others: list[DataProblem]
) -> DataReport:
    problems, tables = list(others), {name: split.identities() for name, split in splits.items()}
    trained = splits["train"].training_hashes() if "train" in splits else None
    for name, split in splits.items():
        faults = faults_of(split) | _between_splits(name, tables, trained)
        if name == "train":
            faults |= _of_training(split, tables[name])
        problems += [_problem(split, *each) for each in faults.items() if len(each[1])]
        problems += _of_the_file(split)
        if split.rows < batch_size and (split.rows or name == "train"):
            what = f"{format_count(split.rows, 'row')}, fewer than the batch size of {batch_size}"
            problems.append(DataProblem("too_few_rows", split.source.name, [], what))
    if lacking := next((split for split in splits.values() if split.lacks_template), None):
        problems.append(_problem(lacking, Fault("no_chat_template"), []))
    figures = {name: split.figures() for name, split in splits.items()}
    if (training := splits.get("train")) is None:
        return DataReport(figures, gravest_first(problems))
    problems = gravest_first([*problems, *_lopsided(training), *_by_length(training)])
    answer_after = (training.source.answer_after or None) if training.holds_text else None
    return DataReport(figures, problems, training.example, training.holds_text, answer_after)


def faults_of(split: SplitInspector) -> Faults:
    """Those of its own rows, whatever the other splits hold."""
    faults: Faults = dict(split.faults)
    faults[Fault("duplicate")] = split.duplicates()
    if 2 * len(faults.get(Fault("escaped_newlines"), ())) <= split.rows:  # It is LaTeX, or code.
        faults.pop(Fault("escaped_newlines"), None)
    broken = faults.pop(Fault("broken_json"), ())
    if 2 * (len(broken) + split.valid_json) > split.rows:
        faults[Fault("broken_json" if split.valid_json > len(broken) else "not_json")] = broken
    _resolve_undesirable(split, faults)
    return faults


def _resolve_undesirable(split: SplitInspector, faults: Faults) -> None:
    """Tell a label that marks unwanted answers from one that is the class of its row."""
    zeros = faults.pop(Fault("maybe_undesirable"), [])
    if split.labels.counts():
        faults[Fault("maybe_undesirable")] = faults.pop(Fault("undesirable"), [])
    elif split.marked_desirable and len(zeros) + split.marked_desirable > _NEARLY_ALL * split.rows:
        faults[Fault("maybe_undesirable")] = zeros


def _between_splits(name: str, tables: dict[str, RowHashes], training: RowHashes | None) -> Faults:
    if name == "train" or training is None:
        return {}
    table = tables[name]
    faults: Faults = {Fault("leak"): table[leaks(table, training), INDEX].tolist()}
    if name == "test" and "valid" in tables:
        seen = seen_in_validation(table, tables["valid"], training)
        faults[Fault("test_is_validation")] = table[seen, INDEX].tolist()
    return faults


def _of_training(split: SplitInspector, table: RowHashes) -> Faults:
    earlier = split.earlier_turns()
    unlearned = earlier[~np.isin(earlier[:, WHOLE], table[:, WHOLE]), INDEX].tolist()
    turns = f"{len(unlearned):,} of {len(unlearned) + len(table):,} assistant turns"
    what = f"--mask-prompt learns only a row's last turn, so {turns} are never learned"
    faults: Faults = {Fault("unlearned_turns", what): unlearned if split.is_masked else []}
    if split.labels.counts():
        pairs = np.unique(table[:, [EXACT_PROMPT, ANSWER]], axis=0)
        prompts, labels = np.unique(pairs[:, 0], return_counts=True)
        if len(prompts) > 1:
            conflicts = np.isin(table[:, EXACT_PROMPT], prompts[labels > 1])
            faults[Fault("conflicting_labels")] = table[conflicts, INDEX].tolist()
    return faults


def _lopsided(training: SplitInspector) -> list[DataProblem]:
    label, count = next(iter(training.labels.counts().items()), ("", 0))
    if not count or (share := count / training.labels.rows) < _LOPSIDED_SHARE:
        return []
    what = f"{format_percent(share)} of the answers are {truncate_middle(label, 40)!r}"
    return [DataProblem("lopsided_label", training.source.name, [], what)]


def _by_length(training: SplitInspector) -> list[DataProblem]:
    if training.longer_chosen < max(_NEARLY_ALL * training.rows, 10):
        return []
    share = training.longer_chosen / training.rows
    what = f"the chosen answer is the longer in {format_percent(share)} of the pairs"
    return [DataProblem("longer_chosen", training.source.name, [], what)]


def check_unread_split(valid: SplitSource) -> list[DataProblem]:
    if not len(valid.unread):
        return []
    return [DataProblem("unread_split", valid.name, [], PROBLEM_KINDS["unread_split"].description)]


def _of_the_file(split: SplitInspector) -> list[DataProblem]:
    file = split.source.file
    if file is None:
        return []
    lines = {"blank_line": file.blank_lines, "encoding": [] if file.encoding == "utf-8" else [1]}
    return [
        DataProblem(kind, split.source.name, numbers, PROBLEM_KINDS[kind].description)
        for kind, numbers in lines.items()
        if numbers
    ]


def _problem(split: SplitInspector, fault: Fault, indices: Sequence[int]) -> DataProblem:
    source = split.source
    what = fault.what or PROBLEM_KINDS[fault.kind].description.format(limit=split.limit)
    lines = sorted(set(map(source.row_number, indices)))
    return DataProblem(fault.kind, source.name, lines, what, source.unit)


def gravest_first(problems: list[DataProblem]) -> list[DataProblem]:
    return sorted(problems, key=lambda problem: list(PROBLEM_KINDS).index(problem.kind))
