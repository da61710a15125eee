"""What a verdict concludes when the model ties with some of its baselines."""

import numpy as np
import pytest

from mlx_report import PerExample, Reporter, Run
from mlx_report.analysis.findings.rules import diagnose_evaluation
from mlx_report.analysis.intervals import Interval
from mlx_report.analysis.verdict import BaselineResult, Evaluation, Verdict
from mlx_report.runs.results import BaselineSetup, ScoredOutput, ScoredSample, TaskScores
from mlx_report.utils.metrics import SCORE
from mlx_report.views.verdicts import describe_verdict, list_remarks


def make_verdict(few_shot, majority):
    """Return the verdict on a model that scores 0.9, with intervals of 0.2 on either side."""
    baselines = [
        BaselineResult(
            name=name,
            metric=SCORE,
            value=value,
            tuned=0.9,
            interval=Interval(0.7 - value, 1.1 - value),
            examples=100,
            tuned_interval=Interval(0.8, 1),
        )
        for name, value in {"base": 0, "prompted": few_shot, "blind": majority}.items()
    ]
    return Verdict(tuple(baselines), setup=BaselineSetup(shots=8, has_labels=True))


def test_few_shot_prompting_is_not_recommended_if_the_majority_class_also_ties():
    verdict = make_verdict(few_shot=0.75, majority=0.75)
    assert verdict.conclusion == "input_use_unproven"
    assert not any("Few-shot" in remark for remark in list_remarks(verdict))


@pytest.mark.parametrize(("few_shot", "phrase"), [(0.75, "not clearly better"), (0.9, "no better")])
def test_a_lead_over_few_shot_prompting_is_not_described_as_none(few_shot, phrase):
    verdict = make_verdict(few_shot=few_shot, majority=0.3)
    assert verdict.conclusion == "no_better_than_few_shot"
    assert f"{phrase} than few-shot" in describe_verdict(verdict)


def evaluate_spam_filter(labels, predictions):
    """Return the evaluation of a classifier whose base model gets nothing right."""

    def score(answer, label):
        return ScoredOutput(answer, stopped=True, score=float(answer == label))

    samples = [
        ScoredSample(
            id=str(line),
            line=line,
            prompt=f"message {line}",
            expected=label,
            base=score("Hello", label),
            tuned=score(prediction, label),
            blind=score("ham", label),
        )
        for line, (label, prediction) in enumerate(zip(labels, predictions, strict=True))
    ]
    setup = BaselineSetup(has_labels=True, left_out={"prompted": "--shots is 0"})
    task = TaskScores(
        file="test.jsonl",
        unit="line",
        scorer="label",
        scorer_version=1,
        max_tokens=8,
        questions=samples,
        controls=setup,
        is_blind_constant=True,
    )
    return Evaluation(step=1, losses=None, task=task)


@pytest.mark.parametrize(
    ("ham", "spam", "false_alarms", "outcome"), [(38, 4, 3, "tie"), (380, 20, 60, "worse")]
)
def test_a_model_that_finds_the_rare_label_is_not_said_to_ignore_its_input(
    ham, spam, false_alarms, outcome
):
    labels = ["ham"] * ham + ["spam"] * spam
    predictions = ["spam"] * false_alarms + labels[false_alarms:]
    evaluation = evaluate_spam_filter(labels, predictions)
    verdict = evaluation.verdict
    assert (verdict.conclusion, verdict.outcome) == ("input_use_unproven", outcome)
    assert not verdict.is_worth_shipping
    assert diagnose_evaluation(evaluation, None) == []


@pytest.mark.parametrize("share_of_spam", [0, 0.1, 0.5, 0.9])
@pytest.mark.parametrize(("ham", "spam"), [(38, 4), (20, 20), (54, 6)])
def test_guessing_is_rarely_said_to_use_the_input(ham, spam, share_of_spam):
    rng = np.random.default_rng(0)
    labels = ["ham"] * ham + ["spam"] * spam
    guesses = np.where(rng.random((400, len(labels))) < share_of_spam, "spam", "ham").tolist()
    verdicts = [evaluate_spam_filter(labels, predictions).verdict for predictions in guesses]
    assert sum(verdict.get_baseline("blind").uses_input for verdict in verdicts) <= 20  # 5%


@pytest.mark.parametrize("key", ["val_acc", "val_error"])
@pytest.mark.parametrize(
    ("finds_spam", "conclusion"), [(True, "input_use_unproven"), (False, "format_only")]
)
def test_a_loop_that_finds_the_rare_label_uses_its_input(key, finds_spam, conclusion):
    labels = np.arange(200) < 20
    predictions = np.arange(200) < (40 if finds_spam else 0)
    with Reporter(log_dir="out") as reporter:
        for step, is_correct in enumerate([labels, predictions == labels]):
            values = is_correct if key == "val_acc" else ~is_correct
            reporter.log({key: PerExample(values, targets=labels)}, step)
    assert Run(reporter.path).verdict.conclusion == conclusion
