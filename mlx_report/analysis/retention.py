"""Whether a model can still do what its base could: general questions, and regression rows."""

from dataclasses import dataclass
from typing import Literal, Self

from mlx_report.analysis.answers import is_right_or_wrong, list_scored_samples
from mlx_report.analysis.verdict import BaselineResult, Evaluation
from mlx_report.runs.results import Losses, ScoredSample, TaskScores
from mlx_report.utils.metrics import MIN_EXAMPLES

RetentionOutcome = Literal["worse", "no_worse", "inconclusive"]

# A drop is tolerated up to this: in points of a built-in score, or else as a share of the base's.
TOLERANCE = 0.05


@dataclass(frozen=True, kw_only=True)
class Retention:
    """The comparison of a fine-tuned model with its base, on rows where it must be no worse.

    Attributes:
        result: The comparison by score or, for rows without prompts, by loss.
        task: The scored answers, if the rows have prompts.
    """

    file: str
    result: BaselineResult
    task: TaskScores | None

    @classmethod
    def from_results(cls, results: Losses | None) -> Self | None:
        """Compare the two models' stored results. Return None if there are none."""
        verdict = Evaluation(None, results, results.task).verdict if results else None
        if results is None or verdict is None:
            return None
        return cls(file=results.file, result=verdict.base, task=results.task)

    @property
    def is_base_too_weak(self) -> bool:
        """Whether the base model gets so few right that a loss of ability would not show."""
        if self.task is None or not is_right_or_wrong(self.task):
            return False
        samples = list_scored_samples(self.task)
        correct = sum(sample.base.score for sample in samples)
        return correct < min(MIN_EXAMPLES, len(samples) / 8)

    @property
    def outcome(self) -> RetentionOutcome:
        """`no_worse` if the interval rules out a drop beyond the tolerance. A tie may not."""
        result = self.result
        has_unit_range = self.task is not None and (
            self.task.has_built_in_scorer or is_right_or_wrong(self.task)
        )
        tolerance = TOLERANCE * (1 if has_unit_range else abs(result.value))
        largest_drop = max(map(result.metric.cost, result.interval))
        if largest_drop <= tolerance and not self.is_base_too_weak:
            return "no_worse"
        return "worse" if result.outcome == "worse" and largest_drop > tolerance else "inconclusive"

    @property
    def broken(self) -> list[ScoredSample]:
        """The samples that the base model answered better, the largest drop first."""
        samples = list_scored_samples(self.task) if self.task else []
        broken = [sample for sample in samples if sample.tuned.score < sample.base.score]
        return sorted(
            broken, key=lambda sample: (sample.tuned.score - sample.base.score, sample.line)
        )
