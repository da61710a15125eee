"""What the page shows of each run's answers."""

from dataclasses import dataclass

from mlx_report.analysis.answers import Confusion, Field, fields_of, wrong_answers
from mlx_report.analysis.stored import evaluation, validated
from mlx_report.analysis.verdict import Verdict
from mlx_report.runs.results import Question, TaskScores
from mlx_report.runs.run import Run

_WRONG_OF_THE_FIRST, _WRONG_IN_ALL, _FEWEST_WRONG = 30, 120, 3


@dataclass(frozen=True)
class Answers:
    """`run` is an index among the ranked runs. `shown` are the worst of the `wrong`."""

    run: int
    task: TaskScores
    verdict: Verdict
    wrong: int
    shown: list[Question]
    confusion: Confusion | None
    fields: list[Field]


def collect_answers(runs: list[Run]) -> list[Answers]:
    """By `eval` or, failing that, by a scorer that the training had."""
    found: list[Answers] = []
    for index, run in enumerate(runs):
        scored = evaluation(run)
        if scored is None or scored.task is None:
            scored = validated(run)
        if scored and (task := scored.task) and (verdict := scored.by_task):
            most = max(_WRONG_IN_ALL // len(runs), _FEWEST_WRONG) if found else _WRONG_OF_THE_FIRST
            wrong = wrong_answers(task)
            shown = wrong[: min(most, _WRONG_OF_THE_FIRST)]
            found.append(
                Answers(
                    index, task, verdict, len(wrong), shown, Confusion.of(task), fields_of(task)
                )
            )
    return found
