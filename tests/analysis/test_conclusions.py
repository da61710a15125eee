"""What a verdict concludes when the model ties with some of its baselines."""

import pytest

from mlx_report.analysis.intervals import Interval
from mlx_report.analysis.verdict import BaselineResult, Verdict
from mlx_report.runs.results import BaselineSetup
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
