"""The task section of the HTML page: each run's score and its worst answers."""

from dataclasses import dataclass

from mlx_report.analysis.answers import (
    ConfusionMatrix,
    FieldAccuracy,
    compute_field_accuracies,
    find_wrong_answers,
)
from mlx_report.analysis.stored_results import read_best_evidence
from mlx_report.analysis.verdict import Verdict
from mlx_report.runs.results import ScoredSample, TaskScores
from mlx_report.runs.run import StoredRun

# The first run shows the maximum number of wrong answers. The others share a budget.
_MAX_WRONG_PER_RUN = 30
_MIN_WRONG_PER_RUN = 3
_WRONG_ANSWER_BUDGET = 120


@dataclass(frozen=True, kw_only=True)
class AnswerSummary:
    """One run's results on its task.

    Attributes:
        run_index: The run's position among the ranked runs.
        wrong_count: The number of answers that did not get a full score.
        worst: The lowest-scoring of those answers, which the page shows.
    """

    run_index: int
    task: TaskScores
    verdict: Verdict
    wrong_count: int
    worst: list[ScoredSample]
    confusion: ConfusionMatrix | None
    fields: list[FieldAccuracy]


def collect_answers(runs: list[StoredRun]) -> list[AnswerSummary]:
    """Summarize each run's scored answers, from `eval` or else from its best validation."""
    summaries: list[AnswerSummary] = []
    for index, run in enumerate(runs):
        evaluation = read_best_evidence(run)
        if evaluation is None or evaluation.task is None:
            continue
        verdict = evaluation.task_verdict
        if verdict is None:
            continue
        limit = _MAX_WRONG_PER_RUN
        if summaries:
            limit = min(limit, max(_WRONG_ANSWER_BUDGET // len(runs), _MIN_WRONG_PER_RUN))
        task = evaluation.task
        wrong = find_wrong_answers(task)
        summaries.append(
            AnswerSummary(
                run_index=index,
                task=task,
                verdict=verdict,
                wrong_count=len(wrong),
                worst=wrong[:limit],
                confusion=ConfusionMatrix.from_task(task),
                fields=compute_field_accuracies(task),
            )
        )
    return summaries
