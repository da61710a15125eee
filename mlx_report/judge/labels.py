"""Where a classifier goes wrong."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

from mlx_report.store.results import TaskScores

LABEL_SCORER, NO_LABEL = "label", "it is none of the labels"


@dataclass(frozen=True)
class Confusion:
    """`table` has how often each label was answered, by the expected one.

    Attributes:
        invented: How often each answer came that is no label.
    """

    table: dict[str, dict[str, int]]
    recall: dict[str, float]
    invented: dict[str, int]

    @classmethod
    def of(cls, task: TaskScores | None) -> Self | None:
        """None unless it was scored by label, and has its texts."""
        if task is None or task.scorer != LABEL_SCORER:
            return None
        questions = [each for each in task.questions if each.expected and not each.leaked]
        table: dict[str, Counter[str]] = {}
        invented = Counter[str]()
        for each in sorted(questions, key=lambda each: each.expected):
            answered = each.expected if each.tuned.score else each.tuned.extracted or ""
            table.setdefault(each.expected, Counter())[answered] += 1
            invented[answered] += each.tuned.why == NO_LABEL
        recall = {label: row[label] / row.total() for label, row in table.items()}
        rows = {label: dict(row.most_common()) for label, row in table.items()}
        return cls(rows, recall, dict((+invented).most_common())) if table else None
