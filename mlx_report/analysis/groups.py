"""Task scores by group: by label, or by a column of the data."""

import math
import statistics
from collections import Counter, defaultdict
from typing import NamedTuple

from mlx_report.analysis.answers import (
    LABEL_SCORER,
    NO_LABEL_REASON,
    is_right_or_wrong,
    list_scored_samples,
)
from mlx_report.analysis.intervals import ALPHA, t_quantile
from mlx_report.runs.results import ScoredSample, TaskScores

_MIN_GROUP_SIZE = 4  # A smaller group is never called weak.


class GroupScore(NamedTuple):
    """The fine-tuned model's score on one group of samples. The field names are JSON keys.

    Attributes:
        correct: The number of right answers, if each answer is either right or wrong.
        is_weak: It scores below the other samples, by more than chance among so many groups.
    """

    name: str
    examples: int
    score: float
    correct: int | None
    is_weak: bool


class MissedLabel(NamedTuple):
    """A label that the model never gets right, and the answer that it most often gives instead.

    Attributes:
        is_confused: That answer is another valid label.
    """

    label: str
    examples: int
    answer: str
    answer_count: int
    is_confused: bool


def get_group_column(task: TaskScores) -> str | None:
    """Return what a task's samples are grouped by, or None if they have no groups."""
    return task.group_by or ("label" if task.scorer == LABEL_SCORER else None)


def get_group(task: TaskScores, sample: ScoredSample) -> str | None:
    """Return the name of a sample's group. It has none if its text was redacted."""
    if task.group_by:
        return sample.group
    return (sample.expected or None) if task.scorer == LABEL_SCORER else None


def score_groups(task: TaskScores | None) -> list[GroupScore]:
    """Return the score of each group, the weakest first."""
    if task is None:
        return []
    scores_by_group = defaultdict(list)
    for sample in list_scored_samples(task):
        name = get_group(task, sample)
        if name is not None:
            scores_by_group[name].append(sample.tuned.score)
    return _score_groups(scores_by_group, is_binary=is_right_or_wrong(task))


def _score_groups(scores_by_group: dict[str, list[float]], *, is_binary: bool) -> list[GroupScore]:
    all_scores = [score for scores in scores_by_group.values() for score in scores]
    total = sum(all_scores)
    spread = statistics.pstdev(all_scores) if all_scores else 0.0
    alpha = ALPHA / max(len(scores_by_group), 1)
    groups = []
    for name, scores in scores_by_group.items():
        count = len(scores)
        other_count = len(all_scores) - count
        mean = statistics.fmean(scores)
        if min(count, other_count) < _MIN_GROUP_SIZE:
            is_weak = False
        elif is_binary:
            is_weak = (
                _chance_of_so_few(round(sum(scores)), count, round(total), len(all_scores)) < alpha
            )
        else:
            gap = (total - sum(scores)) / other_count - mean
            error = spread * math.sqrt(1 / count + 1 / other_count)
            is_weak = gap > error * t_quantile(1 - alpha, count - 1)
        correct = round(sum(scores)) if is_binary else None
        groups.append(GroupScore(name, count, mean, correct, is_weak))
    return sorted(groups, key=lambda group: (group.score, -group.examples, group.name))


def _chance_of_so_few(correct: int, count: int, all_correct: int, all_count: int) -> float:
    """Return the chance that `count` random samples have at most `correct` right, by Fisher."""
    all_wrong = all_count - all_correct
    ways = sum(
        math.comb(all_correct, right) * math.comb(all_wrong, count - right)
        for right in range(correct + 1)
    )
    return ways / math.comb(all_count, count)


def find_missed_labels(task: TaskScores | None) -> list[MissedLabel]:
    """Return the labels that the model never gets right, on enough samples to rule out chance."""
    if task is None or task.scorer != LABEL_SCORER:
        return []
    samples_by_label = defaultdict(list)
    for sample in list_scored_samples(task):
        if sample.expected:
            samples_by_label[sample.expected].append(sample)
    scores = {
        label: [sample.tuned.score for sample in samples]
        for label, samples in samples_by_label.items()
    }
    missed = []
    for group in _score_groups(scores, is_binary=True):
        if group.is_weak and not group.correct:
            outputs = [sample.tuned for sample in samples_by_label[group.name]]
            answers = Counter(output.extracted or output.text for output in outputs)
            ((answer, count),) = answers.most_common(1)
            is_confused = any(
                output.extracted == answer and output.why != NO_LABEL_REASON for output in outputs
            )
            missed.append(MissedLabel(group.name, group.examples, answer, count, is_confused))
    return missed
