"""Error analysis of scored outputs: wrong answers, confusion matrices and JSON field accuracy."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from mlx_report.analysis.intervals import Difference
from mlx_report.analysis.json_answers import JSON_SCORER, extract_json, flatten_json
from mlx_report.runs.results import ScoredSample, TaskScores
from mlx_report.utils.metrics import MIN_EXAMPLES

LABEL_SCORER = "label"
CHRF_SCORER = "chrf"
NO_LABEL_REASON = "it is none of the labels"


def list_scored_samples(task: TaskScores) -> list[ScoredSample]:
    """Return the samples that count for a task's score, which are those that did not leak."""
    return [sample for sample in task.questions if not sample.leaked]


def is_right_or_wrong(task: TaskScores) -> bool:
    """Return whether every answer of the model and of its baselines scored either 0 or 1."""
    if task.scorer == CHRF_SCORER:
        return False
    return all(
        output is None or output.score in (0, 1)
        for sample in task.questions
        for output in (sample.tuned, sample.base, sample.prompted, sample.blind)
    )


def sort_worst_first(task: TaskScores) -> list[ScoredSample]:
    """Sort a task's samples by the fine-tuned model's score, lowest first.

    Among equal scores, the samples on which the base model did better come first.
    """
    return sorted(
        task.questions, key=lambda sample: (sample.tuned.score, -sample.base.score, sample.line)
    )


def find_wrong_answers(task: TaskScores) -> list[ScoredSample]:
    """Return the samples that scored below the maximum, worst first, without leaked ones.

    A user's scorer has no known maximum, so the best score of any answer is used instead.
    """
    best_score = max((sample.tuned.score for sample in task.questions), default=1)
    max_score = 1 if task.has_built_in_scorer or best_score <= 0 else best_score
    return [
        sample
        for sample in sort_worst_first(task)
        if sample.tuned.score < max_score and not sample.leaked
    ]


@dataclass(frozen=True)
class ConfusionMatrix:
    """The predicted labels of a classification task against the expected ones.

    The field names are JSON keys.

    Attributes:
        table: For each expected label, how often each answer was predicted.
        recall: For each expected label, the share of its samples that were predicted correctly.
        invented: How often each answer that is not a valid label was predicted.
    """

    table: dict[str, dict[str, int]]
    recall: dict[str, float]
    invented: dict[str, int]

    @classmethod
    def from_task(cls, task: TaskScores | None) -> Self | None:
        """Build the matrix. Return None unless the task was scored by label and has its texts."""
        if task is None or task.scorer != LABEL_SCORER:
            return None
        samples = [sample for sample in task.questions if sample.expected and not sample.leaked]
        if not samples:
            return None
        table: dict[str, Counter[str]] = {}
        invented = Counter[str]()
        for sample in sorted(samples, key=lambda sample: sample.expected):
            output = sample.tuned
            predicted = sample.expected if output.score else (output.extracted or "")
            table.setdefault(sample.expected, Counter())[predicted] += 1
            invented[predicted] += int(output.why == NO_LABEL_REASON)
        return cls(
            table={label: dict(row.most_common()) for label, row in table.items()},
            recall={label: row[label] / row.total() for label, row in table.items()},
            invented={answer: count for answer, count in invented.most_common() if count},
        )


class FieldAccuracy(NamedTuple):
    """How often one field of a JSON answer is correct. The attribute names are JSON keys.

    Attributes:
        name: The field's dotted path.
        answers: The number of samples whose expected answer has the field.
        right: The model's accuracy on those samples.
        commonest: The accuracy of always giving the field's most common value.
        is_guessed: The field varies, and the model is not shown to beat its most common value.
    """

    name: str
    answers: int
    right: float
    commonest: float
    is_guessed: bool


def compute_field_accuracies(task: TaskScores | None) -> list[FieldAccuracy]:
    """Return the accuracy of each field of the JSON answers, lowest first.

    The list is empty unless the task was scored as JSON and has its texts.
    """
    if task is None or task.scorer != JSON_SCORER:
        return []
    pairs_by_field: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
    for sample in task.questions:
        if sample.leaked:
            continue
        expected = extract_json(sample.expected)
        if expected is None:
            continue
        predicted = dict(flatten_json(extract_json(sample.tuned.text)))
        for name, value in flatten_json(expected):
            pairs_by_field[name].append((value, predicted.get(name)))
    accuracies = [_score_field(name, pairs) for name, pairs in pairs_by_field.items()]
    return sorted(accuracies, key=lambda accuracy: accuracy.right)


def _score_field(name: str, pairs: list[tuple[str, str | None]]) -> FieldAccuracy:
    """Compute one field's accuracy from its (expected, predicted) values."""
    majority_value = Counter(expected for expected, _ in pairs).most_common(1)[0][0]
    model_scores = np.array([expected == predicted for expected, predicted in pairs], float)
    majority_scores = np.array([expected == majority_value for expected, _ in pairs], float)
    lead = Difference.from_binary(model_scores - majority_scores).interval()
    is_guessed = len(pairs) >= MIN_EXAMPLES and lead.low <= 0 and model_scores.mean() < 1
    return FieldAccuracy(
        name=name,
        answers=len(pairs),
        right=float(model_scores.mean()),
        commonest=float(majority_scores.mean()),
        is_guessed=bool(is_guessed),
    )
