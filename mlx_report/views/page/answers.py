"""The answers on the HTML page: of each run, between two runs, and to the general questions."""

from dataclasses import dataclass
from typing import NamedTuple

from mlx_report.analysis.answers import (
    ConfusionMatrix,
    FieldAccuracy,
    compute_field_accuracies,
    find_wrong_answers,
    is_right_or_wrong,
    list_scored_samples,
)
from mlx_report.analysis.changes import Changes
from mlx_report.analysis.groups import GroupScore, get_group, get_group_column, score_groups
from mlx_report.analysis.retention import Retention
from mlx_report.analysis.stored_results import read_best_evidence, read_retention
from mlx_report.analysis.verdict import Verdict
from mlx_report.runs.results import ScoredSample, TaskScores
from mlx_report.runs.run import StoredRun
from mlx_report.utils.metrics import SCORE
from mlx_report.views.answer_tables import describe_changes
from mlx_report.views.verdicts import ScoreFormat

# The first run lists the maximum number of answers. The others share a budget.
_MAX_ANSWERS_PER_RUN = 500
_MIN_ANSWERS_PER_RUN = 4
_ANSWER_BUDGET = 400


class ListedAnswer(NamedTuple):
    """A row of a table of answers, with what the reader can filter it by."""

    sample: ScoredSample
    group: str | None
    is_wrong: bool


@dataclass(frozen=True, kw_only=True)
class AnswerSummary:
    """One run's results on its task.

    Attributes:
        run_index: The run's position among the ranked runs.
        is_binary: Each answer is either right or wrong.
        wrong_count: The number of answers that did not get a full score.
        listed: The answers that fit in the page, the worst first.
    """

    run_index: int
    task: TaskScores
    verdict: Verdict
    score_format: ScoreFormat
    is_binary: bool
    count: int
    wrong_count: int
    listed: list[ListedAnswer]
    group_column: str | None
    groups: list[GroupScore]
    confusion: ConfusionMatrix | None
    fields: list[FieldAccuracy]


class RunChanges(NamedTuple):
    """What changed from an earlier run's answers to a later run's."""

    before: AnswerSummary
    after: AnswerSummary
    changes: Changes
    description: str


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
        limit = _MAX_ANSWERS_PER_RUN
        if summaries:
            limit = max(_ANSWER_BUDGET // (len(runs) - 1), _MIN_ANSWERS_PER_RUN)
        task = evaluation.task
        wrong = find_wrong_answers(task)
        summaries.append(
            AnswerSummary(
                run_index=index,
                task=task,
                verdict=verdict,
                score_format=ScoreFormat.for_metric(SCORE, task),
                is_binary=is_right_or_wrong(task),
                count=len(list_scored_samples(task)),
                wrong_count=len(wrong),
                listed=_list_answers(task, wrong, limit),
                group_column=get_group_column(task),
                groups=score_groups(task),
                confusion=ConfusionMatrix.from_task(task),
                fields=compute_field_accuracies(task),
            )
        )
    return summaries


def _list_answers(task: TaskScores, wrong: list[ScoredSample], limit: int) -> list[ListedAnswer]:
    """List up to `limit` answers. Wrong ones come first, but leave a quarter for right ones."""
    wrong_samples = set(wrong)
    right = [sample for sample in list_scored_samples(task) if sample not in wrong_samples]
    listed = wrong[: limit - min(len(right), limit // 4)]
    listed += right[: limit - len(listed)]
    return [
        ListedAnswer(sample, get_group(task, sample), sample in wrong_samples) for sample in listed
    ]


def compare_best_two(runs: list[StoredRun], summaries: list[AnswerSummary]) -> RunChanges | None:
    """Compare the best run's answers with those of the next that was scored on the same rows.

    The older of the two is taken as the one before.
    """
    for other in summaries[1:]:
        before, after = sorted(
            (summaries[0], other), key=lambda summary: runs[summary.run_index].started
        )
        changes = Changes.between(before.task, after.task)
        if changes is not None:
            return RunChanges(before, after, changes, describe_changes(changes, after.task))
    return None


def collect_forgotten(run: StoredRun, verdict: Verdict | None) -> dict[str, Retention]:
    """Return the general questions and regression rows by their title, where an answer broke."""
    if verdict is None:
        return {}
    evaluation = read_retention(run, verdict.step)
    retentions = {
        "General questions": Retention.from_results(evaluation.general),
        "Regression rows": Retention.from_results(evaluation.regression),
    }
    return {title: result for title, result in retentions.items() if result and result.broken}
