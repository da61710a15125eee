"""What the page shows of each run's answers."""

from dataclasses import dataclass

from mlx_report.analysis.answers import (
    ConfusionMatrix,
    FieldAccuracy,
    compute_field_accuracies,
    find_wrong_answers,
)
from mlx_report.analysis.stored import read_best_validation, read_evaluation
from mlx_report.analysis.verdict import Verdict
from mlx_report.runs.results import ScoredSample, TaskScores
from mlx_report.runs.run import StoredRun

_WRONG_OF_THE_FIRST, _WRONG_IN_ALL, _FEWEST_WRONG = 30, 120, 3


@dataclass(frozen=True)
class Answers:
    """`run` is an index among the ranked runs. `shown` are the worst of the `wrong`."""

    run: int
    task: TaskScores
    verdict: Verdict
    wrong: int
    shown: list[ScoredSample]
    confusion: ConfusionMatrix | None
    fields: list[FieldAccuracy]


def collect_answers(runs: list[StoredRun]) -> list[Answers]:
    """By `eval` or, failing that, by a scorer that the training had."""
    found: list[Answers] = []
    for index, run in enumerate(runs):
        scored = read_evaluation(run)
        if scored is None or scored.task is None:
            scored = read_best_validation(run)
        if scored and (task := scored.task) and (verdict := scored.task_verdict):
            most = max(_WRONG_IN_ALL // len(runs), _FEWEST_WRONG) if found else _WRONG_OF_THE_FIRST
            wrong = find_wrong_answers(task)
            shown = wrong[: min(most, _WRONG_OF_THE_FIRST)]
            found.append(
                Answers(
                    index,
                    task,
                    verdict,
                    len(wrong),
                    shown,
                    ConfusionMatrix.from_task(task),
                    compute_field_accuracies(task),
                )
            )
    return found
