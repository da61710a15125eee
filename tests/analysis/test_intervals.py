"""Seeded simulations, with skewed losses and unequal lengths."""

import numpy as np
import pytest

from mlx_report.analysis.intervals import Difference, t_quantile

TRIALS = 3000

TUNED = {  # loss per token, from the base model's
    "a large gain": lambda base, random: base * random.lognormal(-1, 0.5, base.shape),
    "a slight gain": lambda base, random: base * random.lognormal(-0.02, 0.15, base.shape),
    "a one-sided gain": lambda base, random: base - random.exponential(0.3, base.shape),
}


def draw(tuned, shape, random):
    """Summed differences and lengths."""
    lengths = np.ceil(random.lognormal(3.5, 0.8, shape))
    base = random.lognormal(0.4, 0.5, shape)
    return (tuned(base, random) - base) * lengths, lengths


@pytest.mark.parametrize("examples", [25, 100, 400])
@pytest.mark.parametrize("world", TUNED)
def test_the_interval_covers_the_truth_as_often_as_it_says(world, examples):
    random = np.random.default_rng(0)
    differences, lengths = draw(TUNED[world], 2_000_000, random)
    truth = differences.sum() / lengths.sum()
    samples = zip(*draw(TUNED[world], (TRIALS, examples), random), strict=True)
    intervals = [Difference.of(*sample).interval() for sample in samples]
    assert 0.93 <= np.mean([low <= truth <= high for low, high in intervals]) <= 0.97


@pytest.mark.parametrize(("gained", "lost"), [(0.3, 0.1), (0.15, 0.15), (0.6, 0.02)])
def test_so_does_that_of_right_or_wrong_answers(gained, lost):
    chances = [gained, lost, 1 - gained - lost]
    samples = np.random.default_rng(0).choice([1.0, -1.0, 0.0], (TRIALS, 50), p=chances)
    intervals = [Difference.of_right_or_wrong(sample).interval() for sample in samples]
    assert 0.93 <= np.mean([low <= gained - lost <= high for low, high in intervals]) <= 0.97


def test_no_right_answer_on_either_side_is_no_certainty():
    low, high = Difference.of_right_or_wrong(np.zeros(8)).interval()
    assert low < -0.1 and high > 0.1


@pytest.mark.parametrize("value", [0, 0.5, 1, -3e-4])
@pytest.mark.parametrize("count", [3, 30, 3000])
def test_examples_that_all_agree_still_give_an_interval(value, count):
    weights = np.arange(1.0, count + 1)
    rounding = (np.linspace(0.1, 0.9, count) + value) - np.linspace(0.1, 0.9, count)
    low, high = Difference.of(rounding * weights, weights).interval()
    assert low < value < high
    assert high - low > (abs(value) or 1) / count


def test_three_examples_that_agree_prove_no_gain_and_thirty_do():
    assert Difference.of(np.full(3, 0.5), np.ones(3)).interval().low < 0
    assert Difference.of(np.full(30, 0.5), np.ones(30)).interval().low > 0.4


def test_picking_the_best_checkpoint_divides_alpha():
    difference = Difference.of(np.random.default_rng(0).exponential(1, 40), np.ones(40))
    assert difference.interval(0.05, picked_from=10) == pytest.approx(difference.interval(0.005))


def test_as_many_examples_as_advised_settle_it_four_times_in_five():
    random = np.random.default_rng(0)
    noise = random.normal(size=40)
    tie = Difference.of(0.2 + (noise - noise.mean()) / noise.std(ddof=1), np.ones(40))
    assert tie.interval().low < 0
    more = random.normal(0.2, 1, (1000, tie.examples_to_settle()))
    settled = [Difference.of(each, np.ones(len(each))).interval().low > 0 for each in more]
    assert 0.74 < np.mean(settled) < 0.86


@pytest.mark.parametrize(
    ("probability", "degrees", "tabled"),
    [(0.975, 1, 12.706), (0.975, 5, 2.571), (0.995, 24, 2.797), (0.975, 10**6, 1.960)],
)
def test_students_quantiles(probability, degrees, tabled):
    assert t_quantile(probability, degrees) == pytest.approx(tabled, abs=1e-3)
