"""How often each field of a JSON answer is right."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from mlx_report.core.json_answers import JSON_SCORER, fields_in, json_in
from mlx_report.core.metrics import ENOUGH_EXAMPLES
from mlx_report.judge.intervals import Difference
from mlx_report.store.results import TaskScores


class Field(NamedTuple):
    """`right` and `commonest` are shares of the `answers` that expect it."""

    name: str
    answers: int
    right: float
    commonest: float
    is_guessed: bool  # It varies, and the model is not shown to do better than that value.


def fields_of(task: TaskScores | None) -> list[Field]:
    """The worst first. It is empty unless the task was scored as JSON, and has its texts."""
    pairs: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
    for each in task.questions if task and task.scorer == JSON_SCORER else ():
        if not each.leaked and (expected := json_in(each.expected)) is not None:
            given = dict(fields_in(json_in(each.tuned.text)))
            for name, value in fields_in(expected):
                pairs[name].append((value, given.get(name)))
    return sorted((_field(*each) for each in pairs.items()), key=lambda each: each.right)


def _field(name: str, pairs: list[tuple[str, str | None]]) -> Field:
    ((commonest, _),) = Counter(expected for expected, _ in pairs).most_common(1)
    right, constant = np.array([(e == given, e == commonest) for e, given in pairs], float).T
    lead = Difference.of_right_or_wrong(right - constant).interval()
    is_guessed = len(pairs) >= ENOUGH_EXAMPLES and lead.low <= 0 and right.mean() < 1
    return Field(name, len(pairs), float(right.mean()), float(constant.mean()), bool(is_guessed))
