"""Confidence intervals, checked by seeded simulations with skewed losses and unequal lengths."""

import numpy as np
import pytest

from mlx_report.analysis.intervals import Difference, t_quantile

TRIALS = 3000

TUNED_LOSSES = {  # The fine-tuned loss per token, as a function of the base model's.
    "a large gain": lambda base, rng: base * rng.lognormal(-1, 0.5, base.shape),
    "a slight gain": lambda base, rng: base * rng.lognormal(-0.02, 0.15, base.shape),
    "a one-sided gain": lambda base, rng: base - rng.exponential(0.3, base.shape),
}


def draw_differences(tuned, shape, rng):
    """Return random examples' summed loss differences, and their lengths in tokens."""
    lengths = np.ceil(rng.lognormal(3.5, 0.8, shape))
    base = rng.lognormal(0.4, 0.5, shape)
    return (tuned(base, rng) - base) * lengths, lengths


@pytest.mark.slow
@pytest.mark.parametrize("examples", [25, 100, 400])
@pytest.mark.parametrize("scenario", TUNED_LOSSES)
def test_interval_has_95_percent_coverage(scenario, examples):
    rng = np.random.default_rng(0)
    differences, lengths = draw_differences(TUNED_LOSSES[scenario], 2_000_000, rng)
    truth = differences.sum() / lengths.sum()
    samples = zip(*draw_differences(TUNED_LOSSES[scenario], (TRIALS, examples), rng), strict=True)
    intervals = [Difference.from_sums(*sample).interval() for sample in samples]
    assert 0.93 <= np.mean([low <= truth <= high for low, high in intervals]) <= 0.97


@pytest.mark.parametrize(("gained", "lost"), [(0.3, 0.1), (0.15, 0.15), (0.6, 0.02)])
def test_accuracy_interval_has_95_percent_coverage(gained, lost):
    chances = [gained, lost, 1 - gained - lost]
    samples = np.random.default_rng(0).choice([1.0, -1.0, 0.0], (TRIALS, 50), p=chances)
    intervals = [Difference.from_binary(sample).interval() for sample in samples]
    assert 0.93 <= np.mean([low <= gained - lost <= high for low, high in intervals]) <= 0.97


def test_accuracy_interval_is_wide_when_no_answer_differs():
    low, high = Difference.from_binary(np.zeros(8)).interval()
    assert low < -0.1
    assert high > 0.1


@pytest.mark.parametrize("value", [0, 0.5, 1, -3e-4])
@pytest.mark.parametrize("count", [3, 30, 3000])
def test_identical_differences_give_a_nonzero_interval(value, count):
    weights = np.arange(1.0, count + 1)
    rounding = (np.linspace(0.1, 0.9, count) + value) - np.linspace(0.1, 0.9, count)
    low, high = Difference.from_sums(rounding * weights, weights).interval()
    assert low < value < high
    assert high - low > (abs(value) or 1) / count


def test_identical_gains_are_significant_on_thirty_examples_but_not_on_three():
    assert Difference.from_sums(np.full(3, 0.5), np.ones(3)).interval().low < 0
    assert Difference.from_sums(np.full(30, 0.5), np.ones(30)).interval().low > 0.4


def test_picking_the_best_checkpoint_divides_alpha():
    difference = Difference.from_sums(np.random.default_rng(0).exponential(1, 40), np.ones(40))
    assert difference.interval(0.05, picked_from=10) == pytest.approx(difference.interval(0.005))


def test_advised_sample_size_has_80_percent_power():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=40)
    tie = Difference.from_sums(0.2 + (noise - noise.mean()) / noise.std(ddof=1), np.ones(40))
    assert tie.interval().low < 0
    larger_samples = rng.normal(0.2, 1, (1000, tie.examples_to_settle()))
    settled = [
        Difference.from_sums(sample, np.ones(len(sample))).interval().low > 0
        for sample in larger_samples
    ]
    assert 0.74 < np.mean(settled) < 0.86


@pytest.mark.parametrize(
    ("probability", "degrees", "expected"),
    [(0.975, 1, 12.706), (0.975, 5, 2.571), (0.995, 24, 2.797), (0.975, 10**6, 1.960)],
)
def test_t_quantile_matches_published_tables(probability, degrees, expected):
    assert t_quantile(probability, degrees) == pytest.approx(expected, abs=1e-3)
