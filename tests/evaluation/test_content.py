"""Telling content from style, on answers whose content is known."""

import random
from types import SimpleNamespace

import pytest

from mlx_report.analysis.verdict import Conclusion, Evaluation
from mlx_report.data.rows import Row
from mlx_report.evaluation.content import measure_details, measure_grounding
from mlx_report.runs.results import ScoredOutput, ScoredSample, TaskScores

# The expected answer, from a prompt's name and topic, and a word that nothing predicts.
TASKS = {
    "recalled": lambda name, topic, noise: f"{name} likes fact{topic} and {noise}",
    "restated": lambda name, topic, noise: f"{name} likes topic{topic}",
    "noisy": lambda name, topic, noise: f"{name} likes {noise} and {noise}s",
}


def conclude(task, *, knows_content, seed):
    """Return the conclusion for a model that beats every baseline on chrF."""
    draw = random.Random(seed)
    samples = []
    answers = []
    for number in range(60):
        name = f"name{number}"
        topic = draw.randrange(8)
        expected, answer = (
            TASKS[task](name, fact, f"noise{draw.randrange(8)}")
            for fact in (topic, topic if knows_content else draw.randrange(8))
        )
        turns = [{"role": "user", "content": f"{name} topic{topic}"}]
        row = Row([*turns, {"role": "assistant", "content": expected}])
        samples.append(SimpleNamespace(row=row, expected=expected))
        answers.append(answer)
    details = measure_details(samples, answers)
    grounding = measure_grounding(samples, answers)
    low, high = (ScoredOutput("", stopped=True, score=score) for score in (0.1, 0.6))
    scored = [
        ScoredSample(
            str(n),
            n,
            "",
            "",
            low,
            high,
            blind=low,
            details=details.get(n),
            grounding=grounding.get(n),
        )
        for n in range(60)
    ]
    return Evaluation(1, None, TaskScores("", "line", "chrf", 0, 8, scored)).verdict.conclusion


@pytest.mark.parametrize("task", ["recalled", "restated"])
def test_random_facts_in_the_right_style_are_style_only(task):
    conclusions = [conclude(task, knows_content=False, seed=seed) for seed in range(20)]
    assert conclusions.count(Conclusion.STYLE_ONLY) >= 19


@pytest.mark.parametrize("task", TASKS)
def test_true_facts_pass_even_beside_words_that_nothing_predicts(task):
    conclusions = [conclude(task, knows_content=True, seed=seed) for seed in range(20)]
    assert conclusions == [Conclusion.BETTER] * 20
