import numpy as np
import pytest
from scipy import stats

from nnunetv2_transrender.evaluation.statistics import (
    Estimate,
    adjust_holm,
    compute_wilcoxon_p,
    estimate_icc,
    estimate_mean,
    estimate_rate,
)


@pytest.mark.parametrize("seed", range(5))
def test_large_sample_interval_matches_normal_approximation(seed):
    values = np.random.default_rng(seed).normal(0.7, 0.1, 200)
    estimate = estimate_mean(values, np.arange(200))
    error = values.std() / np.sqrt(200)
    expected = values.mean() - 1.96 * error, values.mean() + 1.96 * error
    assert (estimate.low, estimate.high) == pytest.approx(expected, abs=0.15 * error)


def test_duplicated_scans_change_neither_interval_nor_p_value():
    values, subjects = np.random.default_rng(0).normal(size=20), np.arange(20)
    repeated = np.tile(values, 4), np.tile(subjects, 4)
    assert estimate_mean(*repeated).low == pytest.approx(estimate_mean(values, subjects).low)
    assert compute_wilcoxon_p(*repeated) == pytest.approx(compute_wilcoxon_p(values, subjects))


@pytest.mark.parametrize("successes", [0, 4])
def test_rate_of_zero_or_one_has_the_exact_binomial_interval(successes):
    rate = estimate_rate(np.arange(5) < successes, np.array([1, 1, 1, 1, 0]), np.arange(5))
    assert (rate.low, rate.high) == pytest.approx(tuple(stats.binomtest(successes, 4).proportion_ci()))


@pytest.mark.parametrize(("rate", "concentration"), [(0.5, 1000), (0.9, 1000), (0.5, 1), (0.9, 1)])
def test_rate_interval_keeps_coverage_under_within_subject_correlation(rate, concentration):
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        trials = rng.geometric(0.3, 12)
        successes = rng.binomial(trials, rng.beta(rate * concentration, (1 - rate) * concentration, 12))
        estimate = estimate_rate(successes, trials, np.arange(12))
        covered.append(estimate.low <= rate <= estimate.high)
        assert estimate.high - estimate.low < 0.8
    assert np.mean(covered) > 0.9


def test_fewer_than_two_values_give_no_interval():
    assert estimate_mean(np.array([np.nan, 0.5]), np.arange(2)) == Estimate(0.5, None, None)
    assert estimate_mean(np.array([np.nan]), np.arange(1)) == Estimate(None, None, None)


@pytest.mark.parametrize(
    ("differences", "p"),
    [([1, 2, 3, 4, 5, 6], 2 / 64), ([0, 0, 1, 1, 1, np.nan], 2 / 8), ([0, 0], 1), ([1], 1), ([np.nan], None)],
)
def test_signed_rank_test_is_exact_for_small_samples(differences, p):
    assert compute_wilcoxon_p(np.array(differences, float), np.arange(len(differences))) == pytest.approx(p)


def test_holm_adjustment_is_monotonic_and_skips_none():
    assert adjust_holm([0.04, None, 0.01, 0.03, 0.9]) == pytest.approx([0.09, None, 0.04, 0.09, 0.9])


def test_icc_matches_two_way_anova():
    rng = np.random.default_rng(0)
    first = rng.lognormal(2, 1, 40)
    table = np.column_stack([first, 0.8 * first + rng.normal(1, 2, 40)])
    cases, raters = 2 * table.mean(axis=1).var(ddof=1), 40 * table.mean(axis=0).var(ddof=1)
    error = np.sum((table - table.mean(axis=0) - table.mean(axis=1, keepdims=True) + table.mean()) ** 2) / 39
    icc = estimate_icc(*table.T, np.arange(40))
    assert icc.value == pytest.approx((cases - error) / (cases + error + 2 * (raters - error) / 40))
    assert icc.low < icc.value < icc.high < 1
    assert estimate_icc(first, first + 100, np.arange(40)).value < 0.1  # although they correlate perfectly
    assert estimate_icc(first[:1], first[1:2], np.arange(1)) == Estimate(None)
