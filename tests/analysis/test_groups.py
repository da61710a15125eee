import random

import pytest

from mlx_report.analysis.groups import find_missed_labels, score_groups
from mlx_report.runs.results import ScoredOutput, ScoredSample, TaskScores


def make_task(scores_by_label):
    samples = []
    for label, scores in scores_by_label.items():
        for score in scores:
            output = ScoredOutput("other", stopped=True, score=score)
            line = len(samples)
            samples.append(ScoredSample(str(line), line, "", label, base=output, tuned=output))
    return TaskScores("", "line", "label", 0, 8, samples)


@pytest.mark.parametrize(("misses", "is_reported"), [(1, False), (3, False), (4, True), (19, True)])
def test_a_label_that_is_never_right_needs_enough_rows(misses, is_reported):
    task = make_task({"rare": [0] * misses, "common": [1] * 90 + [0] * 10})
    assert bool(find_missed_labels(task)) == is_reported


@pytest.mark.parametrize("accuracy", [0.3, 0.9])
@pytest.mark.parametrize("is_binary", [True, False])
def test_equal_groups_are_rarely_called_weak(accuracy, is_binary):
    draw = random.Random(0)

    def score():
        return float(draw.random() < accuracy) if is_binary else draw.gauss(accuracy, 0.1)

    tasks = [make_task({str(n): [score() for _ in range(5)] for n in range(20)}) for _ in range(60)]
    assert sum(any(group.is_weak for group in score_groups(task)) for task in tasks) <= 3
