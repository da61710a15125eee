"""Whether training made a model better than its controls: pure functions of measurements."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal, Self

from msgspec import structs

from mlx_report.analysis.intervals import Interval
from mlx_report.analysis.measurement import Measurement, Part, Side, on_shared_examples
from mlx_report.runs.results import BaselineSetup, Drift, Losses, TaskScores
from mlx_report.utils.metrics import (
    ANSWER_ACCURACY,
    ANSWER_BITS,
    ANSWER_LOSS,
    BITS_PER_BYTE,
    EVAL_METRICS,
    MIN_EXAMPLES,
    NLL,
    PREFERRED,
    REJECTED_LOSS,
    SCORE,
    Metric,
    TrainingMode,
)
from mlx_report.utils.sequences import group_indices

Outcome = Literal["better", "improved", "tie", "worse"]
ControlName = Literal["base", "prompted", "blind"]
_LEAST_FAVOURABLE_FIRST = ("worse", "tie", "better")
_MOST_TELLING_FIRST = ("base", "blind", "prompted")
# A base's own knowledge ties answers to their prompts, and a little of that outlasts a training on
# shuffled answers. So the tuned model has to keep more than this share of it.
_LEFT_BY_A_PLACEBO = 0.2


class Conclusion(StrEnum):
    """What a verdict means. The first of these that applies is the one."""

    TOO_FEW_EXAMPLES = "too_few_examples"
    WORSE_THAN_BASE = "worse_than_base"
    NO_BETTER_THAN_BASE = "no_better_than_base"
    BARELY_CHANGED = "barely_changed"
    LENGTH_ONLY = "length_only"  # It does no better than choosing answers by their length.
    FORMAT_ONLY = "format_only"  # It does no better than ignoring the input.
    WORSE_THAN_FEW_SHOT = "worse_than_few_shot"
    NO_BETTER_THAN_FEW_SHOT = "no_better_than_few_shot"
    INPUT_USE_UNPROVEN = "input_use_unproven"  # The test against ignoring it was inconclusive.
    INPUT_USE_UNTESTED = "input_use_untested"
    BETTER = "better"


@dataclass(frozen=True)
class BaselineResult:
    """Tuned weights against one rival, on the same examples. `interval` is of `tuned - value`."""

    name: ControlName
    metric: Metric
    value: float
    tuned: float
    interval: Interval
    examples: int
    tuned_interval: Interval
    required_margin: float = 0.0  # by which they have to lead
    length_rule: str = ""  # for pairs, the answer that the blind control chooses

    @classmethod
    def of(
        cls, name: ControlName, rival: Measurement, tuned: Measurement, picked_from: int = 1
    ) -> Self | None:
        """None if the two have no example in common."""
        rival, tuned = on_shared_examples([rival, tuned])
        if not rival:
            return None
        rival = rival.weighed_as(tuned)
        change = tuned.mean - rival.mean
        # Spoiled weights have an infinite loss and no spread, so their interval is a point.
        interval = Interval(change, change)
        if math.isfinite(change):
            interval = tuned.minus(rival).interval(picked_from=picked_from)
        own = tuned.interval()
        return cls(name, tuned.metric, rival.mean, tuned.mean, interval, tuned.examples, own)

    @property
    def gain(self) -> float:
        """Above 0 where the tuned weights are ahead."""
        return -self.metric.cost(self.tuned - self.value)

    @property
    def outcome(self) -> Outcome:
        costs = [self.metric.cost(end) for end in self.interval]
        if max(costs) < -self.required_margin:
            return "better"
        return "worse" if min(costs) > 0 else "tie"

    @property
    def has_too_few_examples(self) -> bool:
        return self.examples < MIN_EXAMPLES

    @property
    def is_inconclusive(self) -> bool:
        """A tie that says little: of few examples, at full marks, or with some lead."""
        width = self.interval.high - self.interval.low
        has_no_room = self.metric.mode == "max" and self.value == self.tuned == 1
        has_a_lead = self.gain - self.required_margin > width / 8
        return self.outcome == "tie" and (self.has_too_few_examples or has_no_room or has_a_lead)


@dataclass(frozen=True)
class Verdict:
    """Tuned weights against each of their controls, the base first.

    Attributes:
        leaked: How many rows are left out, because they were trained on.
        picked_from: The number of weights that these were the best of. The intervals allow for it.
        setup: None for results from before there were other controls than the base.
        first_step: For a loop's own examples, that of the report which stands for the base.
    """

    controls: tuple[BaselineResult, ...]
    leaked: int = 0
    step: int | None = None
    picked_from: int = 1
    setup: BaselineSetup | None = None
    first_step: int | None = None
    has_lowered_both_answers: bool = False  # Both answers of the pairs have become less likely.

    @property
    def base(self) -> BaselineResult:
        """The control that every verdict has: the starting weights."""
        return self.controls[0]

    @property
    def training_mode(self) -> TrainingMode:
        """What the training was for."""
        return self.setup.goal if self.setup else "answers"

    @property
    def rests_on_loss(self) -> bool:
        """Whether no answer was generated and scored for it."""
        return self.base.metric.kind == "loss" and self.training_mode != "pairs"

    def get_baseline(self, name: ControlName) -> BaselineResult | None:
        """None if that one was left out."""
        return next((each for each in self.controls if each.name == name), None)

    @property
    def against(self) -> BaselineResult:
        """The one with the least favourable outcome."""
        return min(
            self.controls,
            key=lambda each: (
                _LEAST_FAVOURABLE_FIRST.index(each.outcome),
                _MOST_TELLING_FIRST.index(each.name),
            ),
        )

    @property
    def awaits_shuffled_baseline(self) -> bool:
        """It is measured when a training ends, which this one has not."""
        is_wanted = self.setup is not None and "blind" not in self.setup.left_out
        return is_wanted and self.get_baseline("blind") is None

    @property
    def outcome(self) -> Outcome | None:
        """The least favourable outcome, if no baseline that could deny `better` is missing.

        It is None while that is still to be measured, and `improved` for a loop that has none.
        """
        if self.conclusion is Conclusion.INPUT_USE_UNTESTED:
            if self.first_step is not None:
                return "improved"
            if self.awaits_shuffled_baseline:
                return None
        return self.against.outcome

    @property
    def conclusion(self) -> Conclusion:
        """What the baselines say together."""
        few_shot = self.get_baseline("prompted")
        blind = self.get_baseline("blind")
        if self.base.outcome == "worse":
            return Conclusion.WORSE_THAN_BASE
        if self.base.outcome == "tie":
            is_unknown = math.isinf(self.base.interval.high)
            return Conclusion.TOO_FEW_EXAMPLES if is_unknown else Conclusion.NO_BETTER_THAN_BASE
        if self.against.outcome != "better" and self.base.gain < 0.02 * abs(self.base.value):
            return Conclusion.BARELY_CHANGED
        if blind and blind.outcome != "better" and (blind.length_rule or not blind.is_inconclusive):
            return Conclusion.LENGTH_ONLY if blind.length_rule else Conclusion.FORMAT_ONLY
        if few_shot and few_shot.outcome == "worse":
            return Conclusion.WORSE_THAN_FEW_SHOT
        if few_shot and few_shot.outcome == "tie":
            return Conclusion.NO_BETTER_THAN_FEW_SHOT
        if blind and blind.outcome != "better":
            return Conclusion.INPUT_USE_UNPROVEN
        if self.awaits_shuffled_baseline or (blind is None and self.setup is None):
            return Conclusion.INPUT_USE_UNTESTED
        return Conclusion.BETTER

    @property
    def is_worth_shipping(self) -> bool:
        """It beats the base and the blind control, though a prompt may do as well."""
        others = (each for each in self.controls if each.name != "prompted")
        return (
            all(each.outcome == "better" for each in others) and not self.awaits_shuffled_baseline
        )


@dataclass(frozen=True)
class Evaluation:
    """What was measured of one set of weights, and of their controls."""

    step: int | None
    losses: Losses | None
    task: TaskScores | None = None
    drift: Drift | None = None

    def as_best_of(self, count: int) -> "Evaluation":
        """Return the same, with intervals that allow for it being the best of so many."""
        losses = self.losses and structs.replace(self.losses, picked_from=count)
        task = self.task and structs.replace(self.task, picked_from=count)
        return replace(self, losses=losses, task=task)

    def get_results(self, kind: str) -> Losses | TaskScores | Drift | None:
        by_kind: dict[str, Losses | TaskScores | Drift | None]
        by_kind = {"loss": self.losses, "task": self.task, "drift": self.drift}
        return by_kind[kind]

    def measure(self, metric: Metric, side: Side = "tuned") -> Measurement:
        return Measurement.from_results(metric, self.get_results(metric.kind), side)

    def metric_means(self) -> dict[Metric, float]:
        """The mean of each metric that was measured."""
        measurements = map(self.measure, EVAL_METRICS.values())
        return {each.metric: each.mean for each in measurements if each}

    @property
    def verdict(self) -> Verdict | None:
        """By the task where it was scored, since that is what counts."""
        return self.task_verdict or self.loss_verdict

    @property
    def task_verdict(self) -> Verdict | None:
        if self.task is None:
            return None
        blind = self._control("blind", SCORE, self.task)
        return self._verdict(SCORE, self.task, blind)

    @property
    def nll_interval(self) -> Interval | None:
        """Of the tuned weights' loss on all that is learned, minus the base's."""
        found = self._control("base", NLL, self.losses) if self.losses else None
        return found.interval if found else None

    @property
    def by_exact_answers(self) -> Verdict | None:
        """By the answers that would be right to the letter, which the losses tell."""
        if (
            (losses := self.losses) is None
            or losses.goal != "answers"
            or not losses.has_same_tokenization
        ):
            return None
        return self._verdict(ANSWER_ACCURACY, losses, self._against_the_commonest(losses))

    @property
    def loss_verdict(self) -> Verdict | None:
        """Under rewards an answer is worked out first, so the loss on the bare one says nothing."""
        if (losses := self.losses) is None or losses.goal == "reward":
            return None
        if losses.goal == "pairs":
            found = self._verdict(PREFERRED, losses, self._against_length(losses))
            both = (self._control("base", each, losses) for each in (ANSWER_LOSS, REJECTED_LOSS))
            have_fallen = all(each and each.outcome == "worse" for each in both)
            return found and replace(found, has_lowered_both_answers=have_fallen)
        metric = self._loss_metric(losses)
        if losses.controls and losses.controls.has_labels:
            return self._verdict(metric, losses, self._against_the_commonest(losses))
        blind = self._control("blind", metric, losses)
        unread, read = self.measure(metric, "base_blind"), self.measure(metric, "base")
        of_the_base = BaselineResult.of("blind", unread, read)
        if blind and of_the_base:
            blind = replace(blind, required_margin=_LEFT_BY_A_PLACEBO * max(of_the_base.gain, 0))
        return self._verdict(metric, losses, blind)

    def _loss_metric(self, losses: Losses) -> Metric:
        """By byte if the two models have different tokens. Older results know no answers."""
        has_answers = any(each.answer for each in losses.base)
        if losses.has_same_tokenization:
            return ANSWER_LOSS if has_answers else NLL
        return ANSWER_BITS if has_answers else BITS_PER_BYTE

    def _verdict(
        self, metric: Metric, results: Losses | TaskScores, blind: BaselineResult | None
    ) -> Verdict | None:
        if (base := self._control("base", metric, results)) is None:
            return None
        controls = filter(None, (base, self._control("prompted", metric, results), blind))
        leaked = self.measure(metric).leaked
        return Verdict(tuple(controls), leaked, self.step, results.picked_from, results.controls)

    def _control(
        self, name: ControlName, metric: Metric, results: Losses | TaskScores
    ) -> BaselineResult | None:
        if isinstance(results, TaskScores):  # A baseline may lack some turns of a row.
            shared = [question for question in results.questions if getattr(question, name)]
            results = structs.replace(results, questions=shared)
        rival = Measurement.from_results(metric, results, name)
        return BaselineResult.of(
            name, rival, Measurement.from_results(metric, results), results.picked_from
        )

    def _against_the_commonest(self, losses: Losses) -> BaselineResult | None:
        """No way to ignore the question gets more labels right than the commonest one does."""
        tuned = self.measure(ANSWER_ACCURACY)
        if not tuned or "blind" in (losses.controls or BaselineSetup()).left_out:
            return None
        kinds = {each.id: each.answer.kind for each in losses.tuned if each.answer}
        ids, constant = list(tuned.parts), dict[str, Part]()
        for group in group_indices([kinds[each] for each in ids]):
            parts = {ids[at]: tuned.parts[ids[at]] for at in group}
            ((commonest, _),) = Counter(part.scored_as for part in parts.values()).most_common(1)
            constant |= {k: p._replace(total=p.scored_as == commonest) for k, p in parts.items()}
        return BaselineResult.of("blind", replace(tuned, parts=constant), tuned, losses.picked_from)

    def _against_length(self, losses: Losses) -> BaselineResult | None:
        """Always the longer answer or, if that does better, always the shorter."""
        tuned, in_turn = self.measure(PREFERRED), itertools.cycle((1, -1))
        pairs = ((each.id, each.answer, each.rejected) for each in losses.tuned)
        leads = {row: a.size - b.size for row, a, b in pairs if a and b and row in tuned.parts}
        is_longer = 2 * sum(lead > 0 for lead in leads.values()) >= sum(map(bool, leads.values()))
        parts = {
            row: part._replace(total=((leads[row] or next(in_turn)) > 0) == is_longer)
            for row, part in tuned.parts.items()
        }
        found = BaselineResult.of("blind", replace(tuned, parts=parts), tuned, losses.picked_from)
        return found and replace(found, length_rule="longer" if is_longer else "shorter")
