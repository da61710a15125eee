"""The answers of a task that fell short."""

from mlx_report.store.results import Question, TaskScores


def worst_first(task: TaskScores) -> list[Question]:
    """Among equally bad answers, those come first that the base model did better."""
    return sorted(task.questions, key=lambda q: (q.tuned.score, -q.base.score, q.line))


def wrong_answers(task: TaskScores) -> list[Question]:
    """The worst first. Under a user's scorer, those below the best score that any answer got."""
    best = max((q.tuned.score for q in task.questions), default=1)
    full_marks = 1 if task.has_our_scorer or best <= 0 else best
    return [each for each in worst_first(task) if each.tuned.score < full_marks and not each.leaked]
