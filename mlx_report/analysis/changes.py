"""What changed between two models on the same samples: the answers fixed, and those broken."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, Self

from mlx_report.analysis.answers import CHRF_SCORER, is_right_or_wrong
from mlx_report.analysis.groups import get_group
from mlx_report.analysis.measurement import Measurement
from mlx_report.analysis.verdict import BaselineResult
from mlx_report.runs.results import ScoredSample, TaskScores
from mlx_report.utils.metrics import SCORE

# Where no answer is simply right, a change counts if it is this share of the range of the scores.
_NOTABLE_CHANGE = 0.1


class ChangedAnswer(NamedTuple):
    """One sample, as each of the two models answered it."""

    before: ScoredSample
    after: ScoredSample


class GroupChange(NamedTuple):
    """How many answers of one group were fixed and broken. The field names are JSON keys."""

    name: str
    fixed: int
    broken: int


@dataclass(frozen=True, kw_only=True)
class Changes:
    """The differences between an earlier model's answers and a later one's.

    Attributes:
        difference: The paired comparison, with the earlier model as the baseline.
        groups: The groups in which an answer changed, those that lost the most first.
        is_graded: The scores have no value that means correct, so "fixed" means a clear rise.
    """

    fixed: list[ChangedAnswer]
    broken: list[ChangedAnswer]
    difference: BaselineResult
    groups: list[GroupChange]
    is_graded: bool

    @classmethod
    def between(cls, before: TaskScores | None, after: TaskScores | None) -> Self | None:
        """Compare two models' scores. Return None unless they share a scorer and some samples."""
        if before is None or after is None:
            return None
        if (before.scorer, before.scorer_version) != (after.scorer, after.scorer_version):
            return None
        difference = BaselineResult.from_measurements(
            "base", Measurement.from_results(SCORE, before), Measurement.from_results(SCORE, after)
        )
        if difference is None:
            return None
        earlier = before.by_turn()
        pairs = [
            ChangedAnswer(earlier[key], sample)
            for key, sample in after.by_turn().items()
            if key in earlier and not (sample.leaked or earlier[key].leaked)
        ]
        is_binary = is_right_or_wrong(before) and is_right_or_wrong(after)
        is_graded = after.scorer == CHRF_SCORER or not (is_binary or after.has_built_in_scorer)
        threshold = None
        if is_graded:
            scores = [sample.tuned.score for pair in pairs for sample in pair]
            threshold = _NOTABLE_CHANGE * (max(scores) - min(scores))
        pairs.sort(key=lambda pair: (_get_change(pair), pair.after.line))
        fixed = [pair for pair in pairs if _get_direction(pair, threshold) > 0]
        broken = [pair for pair in pairs if _get_direction(pair, threshold) < 0]
        return cls(
            fixed=sorted(fixed, key=lambda pair: (-_get_change(pair), pair.after.line)),
            broken=broken,
            difference=difference,
            groups=_count_by_group(after, fixed, broken),
            is_graded=is_graded,
        )


def _get_change(pair: ChangedAnswer) -> float:
    return pair.after.tuned.score - pair.before.tuned.score


def _get_direction(pair: ChangedAnswer, threshold: float | None) -> int:
    """Return 1 for a fixed answer, -1 for a broken one, and otherwise 0."""
    if threshold is None:
        return (pair.after.tuned.score == 1) - (pair.before.tuned.score == 1)
    change = _get_change(pair)
    return (change > threshold) - (change < -threshold)


def _count_by_group(
    task: TaskScores, fixed: list[ChangedAnswer], broken: list[ChangedAnswer]
) -> list[GroupChange]:
    fixed_counts = Counter(get_group(task, pair.after) for pair in fixed)
    broken_counts = Counter(get_group(task, pair.after) for pair in broken)
    groups = [
        GroupChange(name, fixed_counts[name], broken_counts[name])
        for name in fixed_counts.keys() | broken_counts.keys()
        if name is not None
    ]
    return sorted(groups, key=lambda group: (group.fixed - group.broken, -group.broken, group.name))
