"""Deciding whether fine-tuning made a model better than its baselines.

There are three baselines, whose names are stored and documented:

- "base": the weights that training started from.
- "prompted": the base model with few-shot examples or an instruction.
- "blind": a baseline that ignores the input. It is the majority class for labels, a choice by
  length for preference pairs, and otherwise the fine-tuned model on shuffled prompts.
"""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal, Self

from msgspec import structs

from mlx_report.analysis.intervals import Interval
from mlx_report.analysis.measurement import Measurement, ModelVariant, restrict_to_shared_examples
from mlx_report.runs.results import BaselineSetup, Drift, Losses, TaskScores
from mlx_report.utils.metrics import (
    ANSWER_ACCURACY,
    ANSWER_BITS,
    ANSWER_LOSS,
    BITS_PER_BYTE,
    DETAILS,
    EVAL_METRICS,
    GROUNDING,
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
BaselineName = Literal["base", "prompted", "blind"]

_OUTCOMES_WORST_FIRST = ("worse", "tie", "better")
_BASELINES_BY_IMPORTANCE = ("base", "blind", "prompted")
# A base model already predicts an answer better after its own prompt than after another, and a
# little of that lead survives training on shuffled labels. So the fine-tuned model has to keep
# more than this share of the base model's lead.
_SHUFFLED_LABEL_RESIDUE = 0.2
_MIN_GROUNDING = 0.9  # as a share of the expected answers' own
# Two almost equal models differ in the same direction on every example, which is significant
# however small it is. A difference from the base within this share of the means is a tie.
NEGLIGIBLE_SHARE = 0.001
_SMALL_GAIN = 0.02  # as a share of the base model's mean
_INCONCLUSIVE_LEAD = 0.125  # as a share of the interval's width


class Conclusion(StrEnum):
    """What a verdict means. Where several apply, it is the one that is listed first."""

    TOO_FEW_EXAMPLES = "too_few_examples"
    WORSE_THAN_BASE = "worse_than_base"
    NO_BETTER_THAN_BASE = "no_better_than_base"
    BARELY_CHANGED = "barely_changed"
    LENGTH_ONLY = "length_only"  # It does no better than choosing answers by their length.
    FORMAT_ONLY = "format_only"  # It does no better than ignoring the input.
    STYLE_ONLY = "style_only"  # Its free text lacks the details that are particular to each row.
    WORSE_THAN_FEW_SHOT = "worse_than_few_shot"
    INPUT_USE_UNPROVEN = "input_use_unproven"  # The test against ignoring it was inconclusive.
    NO_BETTER_THAN_FEW_SHOT = "no_better_than_few_shot"
    INPUT_USE_UNTESTED = "input_use_untested"
    TASK_NOT_SCORED = "task_not_scored"  # Only the loss is known, which a style alone can lower.
    BETTER = "better"


@dataclass(frozen=True)
class BaselineResult:
    """The comparison of the fine-tuned model with one baseline, on the same examples.

    Attributes:
        value: The baseline's mean.
        tuned: The fine-tuned model's mean.
        interval: The confidence interval of `tuned - value`.
        examples: The number of independent examples.
        tuned_interval: The confidence interval of `tuned`.
        required_margin: The lead that the fine-tuned model needs in order to count as better.
        length_rule: For preference pairs, the answer that the baseline always chooses: "longer"
            or "shorter".
        uses_input: For the majority class, whether the model's per-class recall shows that it uses
            its input. With imbalanced labels, it can do so without a higher accuracy.
        base_gain: For the loss on shuffled prompts, the base model's `gain` in the same test.
    """

    name: BaselineName
    metric: Metric
    value: float
    tuned: float
    interval: Interval
    examples: int
    tuned_interval: Interval
    required_margin: float = 0.0
    length_rule: str = ""
    uses_input: bool = False
    base_gain: float | None = None

    @classmethod
    def from_measurements(
        cls, name: BaselineName, baseline: Measurement, tuned: Measurement, picked_from: int = 1
    ) -> Self | None:
        """Compare two measurements on their shared examples. Return None if they share none.

        Args:
            picked_from: The number of checkpoints that `tuned` was the best of.
        """
        baseline, tuned = restrict_to_shared_examples([baseline, tuned])
        if not baseline:
            return None
        baseline = baseline.with_weights_from(tuned)
        change = tuned.mean - baseline.mean
        if math.isfinite(change):
            interval = tuned.subtract(baseline).interval(picked_from=picked_from)
        else:
            # Non-finite weights have an infinite loss and no spread, so the interval is a point.
            interval = Interval(change, change)
        return cls(
            name=name,
            metric=tuned.metric,
            value=baseline.mean,
            tuned=tuned.mean,
            interval=interval,
            examples=tuned.examples,
            tuned_interval=tuned.interval(),
        )

    @classmethod
    def from_majority_class(
        cls, majority: Measurement, tuned: Measurement, picked_from: int
    ) -> Self | None:
        """Compare a model with always giving the most common answer."""
        result = cls.from_measurements("blind", majority, tuned, picked_from)
        return result and replace(result, uses_input=_has_recall_above_chance(majority, tuned))

    @property
    def gain(self) -> float:
        """The improvement on the baseline. It is positive if the fine-tuned model is ahead."""
        return -self.metric.cost(self.tuned - self.value)

    @property
    def outcome(self) -> Outcome:
        """Whether the fine-tuned model is significantly better, significantly worse, or tied."""
        costs = [self.metric.cost(end) for end in self.interval]
        negligible = 0.0
        if self.name == "base":
            negligible = NEGLIGIBLE_SHARE * min(abs(self.value), abs(self.tuned))
        if max(costs) < -max(self.required_margin, negligible):
            return "better"
        return "worse" if min(costs) > negligible else "tie"

    @property
    def has_too_few_examples(self) -> bool:
        """Whether there are too few examples for the interval to be trusted."""
        return self.examples < MIN_EXAMPLES

    @property
    def is_inconclusive(self) -> bool:
        """Whether a tie may hide a gain, as with few examples or an insignificant lead."""
        if self.outcome != "tie":
            return False
        width = self.interval.high - self.interval.low
        is_at_ceiling = self.metric.mode == "max" and self.value == self.tuned == 1
        has_some_lead = self.gain - self.required_margin > _INCONCLUSIVE_LEAD * width
        return self.has_too_few_examples or is_at_ceiling or has_some_lead or self.uses_input


@dataclass(frozen=True)
class Verdict:
    """The comparison of a fine-tuned model with each of its baselines.

    Attributes:
        controls: The result against each baseline, with the base model first.
        leaked: The number of rows that are excluded because they were trained on.
        step: The training step of the weights.
        picked_from: The number of checkpoints that they were the best of. The intervals allow
            for that choice.
        setup: How the baselines were set up. None for a loop's per-example values, and for old
            results, whose only baseline was the base model.
        first_step: For a loop's per-example values, the step of the report that stands in for
            the base model.
        has_lowered_both_answers: For preference pairs, both the chosen and the rejected answers
            have become less likely.
        unscored: The number of rows that are excluded because the scorer failed on them.
        missing_content: For free text, the test of its content that it fails, if any.
        needs_task_score: The rows have prompts and open answers, but only their loss is known.
    """

    controls: tuple[BaselineResult, ...]
    leaked: int = 0
    step: int | None = None
    picked_from: int = 1
    setup: BaselineSetup | None = None
    first_step: int | None = None
    has_lowered_both_answers: bool = False
    unscored: int = 0
    missing_content: BaselineResult | None = None
    needs_task_score: bool = False

    @property
    def base(self) -> BaselineResult:
        """The result against the starting weights, which every verdict has."""
        return self.controls[0]

    @property
    def training_mode(self) -> TrainingMode:
        """What the model was trained on: answers, preference pairs, rewards or images."""
        return self.setup.goal if self.setup else "answers"

    @property
    def rests_on_loss(self) -> bool:
        """Whether the verdict comes from the loss alone, with no generated answer scored."""
        return self.base.metric.kind == "loss" and self.training_mode != "pairs"

    def get_baseline(self, name: BaselineName) -> BaselineResult | None:
        """Return the result against a baseline, or None if that baseline was not measured."""
        return next((baseline for baseline in self.controls if baseline.name == name), None)

    @property
    def against(self) -> BaselineResult:
        """The result that is least favourable to the fine-tuned model."""
        return min(
            self.controls,
            key=lambda baseline: (
                _OUTCOMES_WORST_FIRST.index(baseline.outcome),
                _BASELINES_BY_IMPORTANCE.index(baseline.name),
            ),
        )

    @property
    def awaits_baselines(self) -> bool:
        """Whether a baseline is missing that is measured when training ends."""
        if self.setup is None:
            return False
        measured = {baseline.name for baseline in self.controls}
        return not measured | self.setup.left_out.keys() >= {"prompted", "blind"}

    @property
    def outcome(self) -> Outcome | None:
        """The worst outcome against any baseline.

        `better` needs the baseline that ignores the input. While that is still to be measured, this
        is None instead. It is `improved` for a custom loop that logs no targets, and for free text
        of which only the loss is known.
        """
        if self.conclusion is Conclusion.TASK_NOT_SCORED:
            return "improved"
        if self.conclusion is Conclusion.STYLE_ONLY:
            return "tie"
        if self.conclusion is Conclusion.INPUT_USE_UNTESTED:
            if self.first_step is not None:
                return "improved"
            if self.awaits_baselines:
                return None
        return self.against.outcome

    @property
    def conclusion(self) -> Conclusion:
        """What the results against all the baselines mean together."""
        if self.base.outcome == "worse":
            return Conclusion.WORSE_THAN_BASE
        if self.base.outcome == "tie":
            is_unbounded = math.isinf(self.base.interval.high)
            return Conclusion.TOO_FEW_EXAMPLES if is_unbounded else Conclusion.NO_BETTER_THAN_BASE
        is_small_gain = self.base.gain < _SMALL_GAIN * abs(self.base.value)
        if self.against.outcome != "better" and is_small_gain:
            return Conclusion.BARELY_CHANGED
        return self._conclude_from_other_baselines()

    def _conclude_from_other_baselines(self) -> Conclusion:
        """Return the conclusion for a model that is better than the base model."""
        few_shot = self.get_baseline("prompted")
        no_input = self.get_baseline("blind")
        if no_input and no_input.outcome != "better":
            if no_input.length_rule:
                return Conclusion.LENGTH_ONLY
            if not no_input.is_inconclusive and not no_input.uses_input:
                return Conclusion.FORMAT_ONLY
        elif self.missing_content is not None:
            return Conclusion.STYLE_ONLY
        if few_shot and few_shot.outcome == "worse":
            return Conclusion.WORSE_THAN_FEW_SHOT
        if no_input and no_input.outcome != "better":
            return Conclusion.INPUT_USE_UNPROVEN
        if few_shot and few_shot.outcome == "tie":
            return Conclusion.NO_BETTER_THAN_FEW_SHOT
        if self.awaits_baselines or (no_input is None and self.setup is None):
            return Conclusion.INPUT_USE_UNTESTED
        return Conclusion.TASK_NOT_SCORED if self.needs_task_score else Conclusion.BETTER

    @property
    def is_worth_shipping(self) -> bool:
        """Whether the model beats every baseline except few-shot prompting, which it need not."""
        if self.awaits_baselines or self.conclusion is Conclusion.STYLE_ONLY:
            return False
        required = [baseline for baseline in self.controls if baseline.name != "prompted"]
        return all(baseline.outcome == "better" for baseline in required)


@dataclass(frozen=True)
class Evaluation:
    """The per-example results of one set of weights, and of their baselines.

    Attributes:
        step: The training step of the weights, if it is known.
        losses: The losses on the held-out rows.
        task: The generated answers and their scores.
        drift: How far the model has moved from the base model on other prompts.
        general: Its answers to the built-in general questions, beside the base model's.
        regression: Its results on the user's regression rows, beside the base model's.
    """

    step: int | None
    losses: Losses | None
    task: TaskScores | None = None
    drift: Drift | None = None
    general: Losses | None = None
    regression: Losses | None = None

    def as_best_of(self, count: int) -> Self:
        """Return a copy whose intervals allow for picking the best of `count` checkpoints."""
        losses = structs.replace(self.losses, picked_from=count) if self.losses else None
        task = structs.replace(self.task, picked_from=count) if self.task else None
        return replace(self, losses=losses, task=task)

    def get_results(self, kind: str) -> Losses | TaskScores | Drift | None:
        """Return the results of one kind: "loss", "task" or "drift"."""
        results_by_kind: dict[str, Losses | TaskScores | Drift | None] = {
            "loss": self.losses,
            "task": self.task,
            "drift": self.drift,
        }
        return results_by_kind[kind]

    def measure(self, metric: Metric, variant: ModelVariant = "tuned") -> Measurement:
        """Return a metric's per-example values, for the fine-tuned model or for a baseline."""
        return Measurement.from_results(metric, self.get_results(metric.kind), variant)

    def metric_means(self) -> dict[Metric, float]:
        """Return the fine-tuned model's mean of each metric that was measured."""
        measurements = [self.measure(metric) for metric in EVAL_METRICS.values()]
        return {measurement.metric: measurement.mean for measurement in measurements if measurement}

    @property
    def verdict(self) -> Verdict | None:
        """The verdict by task score if answers were scored, which matters most, or else by loss."""
        return self.task_verdict or self.loss_verdict

    @property
    def task_verdict(self) -> Verdict | None:
        """The verdict by the scores of generated answers."""
        if self.task is None:
            return None
        no_input = _compare_with_baseline("blind", SCORE, self.task)
        verdict = self._make_verdict(SCORE, self.task, no_input)
        return verdict and replace(verdict, missing_content=_find_missing_content(self.task))

    @property
    def nll_interval(self) -> Interval | None:
        """The interval of the fine-tuned loss minus the base model's, on all trained tokens."""
        if self.losses is None:
            return None
        result = _compare_with_baseline("base", NLL, self.losses)
        return result.interval if result else None

    @property
    def exact_match_verdict(self) -> Verdict | None:
        """The verdict by how many greedy answers would match exactly, which the losses record."""
        losses = self.losses
        if losses is None or losses.goal != "answers" or not losses.has_same_tokenization:
            return None
        return self._make_verdict(ANSWER_ACCURACY, losses, _compare_with_majority_class(losses))

    @property
    def loss_verdict(self) -> Verdict | None:
        """The verdict by held-out loss or, for preference pairs, by preference accuracy.

        It is None for training with rewards. Such a model reasons before it answers, so the loss
        on the bare answer says nothing.
        """
        losses = self.losses
        if losses is None or losses.goal == "reward":
            return None
        if losses.goal == "pairs":
            return self._make_preference_verdict(losses)
        metric = _pick_loss_metric(losses)
        if losses.controls and losses.controls.has_labels:
            return self._make_verdict(metric, losses, _compare_with_majority_class(losses))
        no_input = _compare_with_shuffled_prompts(metric, losses)
        verdict = self._make_verdict(metric, losses, no_input)
        return verdict and replace(verdict, needs_task_score=not losses.is_plain_text)

    def _make_preference_verdict(self, losses: Losses) -> Verdict | None:
        """Compare how often the chosen answer is preferred, and note if both got less likely."""
        verdict = self._make_verdict(PREFERRED, losses, _compare_with_length_rule(losses))
        if verdict is None:
            return None
        results = (
            _compare_with_baseline("base", metric, losses)
            for metric in (ANSWER_LOSS, REJECTED_LOSS)
        )
        are_both_worse = all(result and result.outcome == "worse" for result in results)
        return replace(verdict, has_lowered_both_answers=are_both_worse)

    def _make_verdict(
        self, metric: Metric, results: Losses | TaskScores, no_input: BaselineResult | None
    ) -> Verdict | None:
        """Combine the base, few-shot and `no_input` results. Return None without the base's."""
        base = _compare_with_baseline("base", metric, results)
        if base is None:
            return None
        few_shot = _compare_with_baseline("prompted", metric, results)
        return Verdict(
            controls=tuple(result for result in (base, few_shot, no_input) if result is not None),
            leaked=self.measure(metric).leaked,
            step=self.step,
            picked_from=results.picked_from,
            setup=results.controls,
            unscored=results.unscored if isinstance(results, TaskScores) else 0,
        )


def _pick_loss_metric(losses: Losses) -> Metric:
    """Return the loss to compare: per token, or per byte if the models' tokens differ.

    It is the loss on the answers, except for results that do not record which tokens those are.
    """
    has_answers = any(loss.answer for loss in losses.base)
    if losses.has_same_tokenization:
        return ANSWER_LOSS if has_answers else NLL
    return ANSWER_BITS if has_answers else BITS_PER_BYTE


def _compare_with_baseline(
    name: BaselineName, metric: Metric, results: Losses | TaskScores
) -> BaselineResult | None:
    """Compare the fine-tuned model with a baseline whose results are stored with its own."""
    if isinstance(results, TaskScores):  # A baseline may lack some turns of a row.
        shared = [sample for sample in results.questions if getattr(sample, name)]
        results = structs.replace(results, questions=shared)
    baseline = Measurement.from_results(metric, results, name)
    tuned = Measurement.from_results(metric, results)
    is_constant = isinstance(results, TaskScores) and results.is_blind_constant
    if name == "blind" and metric is SCORE and is_constant:
        return BaselineResult.from_majority_class(baseline, tuned, results.picked_from)
    return BaselineResult.from_measurements(name, baseline, tuned, results.picked_from)


def _find_missing_content(task: TaskScores) -> BaselineResult | None:
    """Return the test of details or of grounding that free text fails, if there is one."""
    details = _compare_content(task, DETAILS)
    if details is not None and details.outcome != "better":
        return details
    grounding = _compare_content(task, GROUNDING)
    if grounding is None or grounding.outcome != "worse":
        return None
    return grounding if grounding.tuned < _MIN_GROUNDING * grounding.value else None


def _compare_content(task: TaskScores, metric: Metric) -> BaselineResult | None:
    """Compare the model's value with the reference, in each sample's field of that name."""
    samples = []
    for sample in task.questions:
        values = getattr(sample, metric.heading)
        if values is not None:
            tuned, reference = (structs.replace(sample.tuned, score=value) for value in values)
            samples.append(structs.replace(sample, tuned=tuned, blind=reference))
    results = structs.replace(task, questions=samples, picked_from=1)
    return _compare_with_baseline("blind", metric, results)


def _compare_with_shuffled_prompts(metric: Metric, losses: Losses) -> BaselineResult | None:
    """Compare the model's loss after the right prompts with its loss after other rows' prompts."""
    result = _compare_with_baseline("blind", metric, losses)
    base_result = BaselineResult.from_measurements(
        "blind",
        baseline=Measurement.from_results(metric, losses, "base_blind"),
        tuned=Measurement.from_results(metric, losses, "base"),
    )
    if result is None or base_result is None:
        return result
    margin = _SHUFFLED_LABEL_RESIDUE * max(base_result.gain, 0)
    return replace(result, required_margin=margin, base_gain=base_result.gain)


def _compare_with_majority_class(losses: Losses) -> BaselineResult | None:
    """Compare the model's accuracy with always giving the most common label of each kind of row.

    No other way of ignoring the input gets more labels right.
    """
    tuned = Measurement.from_results(ANSWER_ACCURACY, losses)
    if not tuned or (losses.controls and "blind" in losses.controls.left_out):
        return None
    row_kinds = {loss.id: loss.answer.kind for loss in losses.tuned if loss.answer}
    ids = list(tuned.parts)
    majority_scores = {}
    for indices in group_indices([row_kinds[example_id] for example_id in ids]):
        scores = {ids[index]: tuned.parts[ids[index]] for index in indices}
        # `scored_as` is a checksum of the answer's tokens, so it identifies the label.
        majority_label = Counter(score.scored_as for score in scores.values()).most_common(1)[0][0]
        for example_id, score in scores.items():
            majority_scores[example_id] = score._replace(total=score.scored_as == majority_label)
    majority = replace(tuned, parts=majority_scores)
    return BaselineResult.from_majority_class(majority, tuned, losses.picked_from)


def _has_recall_above_chance(majority: Measurement, tuned: Measurement) -> bool:
    """Return whether the recalls on the majority class and on the other rows sum to clearly over 1.

    A model that ignores its input can raise one of them only by lowering the other.
    """
    majority, tuned = restrict_to_shared_examples([majority, tuned])
    right = 1 if tuned.metric.mode == "max" else 0  # A loop may log errors.
    on_majority: list[bool] = []
    on_others: list[bool] = []
    for example_id, score in tuned.parts.items():
        group = on_majority if majority.parts[example_id].total == right else on_others
        group.append(score.total == right)
    if not on_majority or not on_others:
        return False
    total = 0.0
    variance = 0.0
    for group in (on_majority, on_others):
        recall = (sum(group) + 1) / (len(group) + 2)  # Agresti and Caffo's, for small groups
        total += recall
        variance += recall * (1 - recall) / (len(group) + 2)
    return total > 1 + 2 * math.sqrt(variance)


def _compare_with_length_rule(losses: Losses) -> BaselineResult | None:
    """Compare the model's preferences with always choosing the longer, or the shorter, answer.

    Of those two rules, the one that is right more often is used.
    """
    tuned = Measurement.from_results(PREFERRED, losses)
    length_gaps = {
        pair.id: pair.answer.size - pair.rejected.size
        for pair in losses.tuned
        if pair.answer and pair.rejected and pair.id in tuned.parts
    }
    longer_count = sum(gap > 0 for gap in length_gaps.values())
    shorter_count = sum(gap < 0 for gap in length_gaps.values())
    prefers_longer = longer_count >= shorter_count
    # Where both answers have the same length, the rule is right every other time.
    tie_breaks = itertools.cycle((1, -1))
    rule_scores = {}
    for example_id, score in tuned.parts.items():
        is_chosen_longer = (length_gaps[example_id] or next(tie_breaks)) > 0
        rule_scores[example_id] = score._replace(total=is_chosen_longer == prefers_longer)
    rule = replace(tuned, parts=rule_scores)
    result = BaselineResult.from_measurements("blind", rule, tuned, losses.picked_from)
    if result is None:
        return None
    return replace(result, length_rule="longer" if prefers_longer else "shorter")
