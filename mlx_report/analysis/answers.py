"""How often each field of a JSON answer is right.

Where a classifier goes wrong.

The answers of a task that fell short.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from mlx_report.analysis.intervals import Difference
from mlx_report.analysis.json_answers import JSON_SCORER, extract_json, flatten_json
from mlx_report.runs.results import ScoredSample, TaskScores
from mlx_report.utils.metrics import MIN_EXAMPLES

LABEL_SCORER, NO_LABEL_REASON = "label", "it is none of the labels"


def sort_worst_first(task: TaskScores) -> list[ScoredSample]:
    """Among equally bad answers, those come first that the base model did better."""
    return sorted(task.questions, key=lambda q: (q.tuned.score, -q.base.score, q.line))


def find_wrong_answers(task: TaskScores) -> list[ScoredSample]:
    """The worst first. Under a user's scorer, those below the best score that any answer got."""
    best = max((q.tuned.score for q in task.questions), default=1)
    full_marks = 1 if task.has_built_in_scorer or best <= 0 else best
    return [
        each for each in sort_worst_first(task) if each.tuned.score < full_marks and not each.leaked
    ]


@dataclass(frozen=True)
class ConfusionMatrix:
    """`table` has how often each label was answered, by the expected one.

    Attributes:
        invented: How often each answer came that is no label.
    """

    table: dict[str, dict[str, int]]
    recall: dict[str, float]
    invented: dict[str, int]

    @classmethod
    def from_task(cls, task: TaskScores | None) -> Self | None:
        """None unless it was scored by label, and has its texts."""
        if task is None or task.scorer != LABEL_SCORER:
            return None
        questions = [each for each in task.questions if each.expected and not each.leaked]
        table: dict[str, Counter[str]] = {}
        invented = Counter[str]()
        for each in sorted(questions, key=lambda each: each.expected):
            answered = each.expected if each.tuned.score else each.tuned.extracted or ""
            table.setdefault(each.expected, Counter())[answered] += 1
            invented[answered] += each.tuned.why == NO_LABEL_REASON
        recall = {label: row[label] / row.total() for label, row in table.items()}
        rows = {label: dict(row.most_common()) for label, row in table.items()}
        return cls(rows, recall, dict((+invented).most_common())) if table else None


class FieldAccuracy(NamedTuple):
    """`right` and `commonest` are shares of the `answers` that expect it."""

    name: str
    answers: int
    right: float
    commonest: float
    is_guessed: bool  # It varies, and the model is not shown to do better than that value.


def compute_field_accuracies(task: TaskScores | None) -> list[FieldAccuracy]:
    """The worst first. It is empty unless the task was scored as JSON, and has its texts."""
    pairs: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
    for each in task.questions if task and task.scorer == JSON_SCORER else ():
        if not each.leaked and (expected := extract_json(each.expected)) is not None:
            given = dict(flatten_json(extract_json(each.tuned.text)))
            for name, value in flatten_json(expected):
                pairs[name].append((value, given.get(name)))
    return sorted((_field(*each) for each in pairs.items()), key=lambda each: each.right)


def _field(name: str, pairs: list[tuple[str, str | None]]) -> FieldAccuracy:
    ((commonest, _),) = Counter(expected for expected, _ in pairs).most_common(1)
    right, constant = np.array([(e == given, e == commonest) for e, given in pairs], float).T
    lead = Difference.of_right_or_wrong(right - constant).interval()
    is_guessed = len(pairs) >= MIN_EXAMPLES and lead.low <= 0 and right.mean() < 1
    return FieldAccuracy(
        name, len(pairs), float(right.mean()), float(constant.mean()), bool(is_guessed)
    )
