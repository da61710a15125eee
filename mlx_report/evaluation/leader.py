"""Which of the weights that were evaluated together leads."""

from collections.abc import Sequence

from ..judge.ranking import Ranking, by_evaluation
from .evaluate import Result


def ranking_of(results: Sequence[Result]) -> Ranking[Result]:
    """Of the tuned ones. Their losses compare only under one base, and their scores under any."""
    tuned = [each for each in results if each.adapter]
    ranking = by_evaluation([each.evaluation for each in tuned])
    order = [tuned[at] for at in ranking.order]
    if order[0].evaluation.task is None and len({each.base for each in tuned}) > 1:
        return Ranking("not_comparable", order)
    return Ranking(ranking.outcome, order)
