"""Tests of the bounds, point masses and discrete values of `DiffusionKDE`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from mdnreg import DiffusionKDE
from mdnreg._data.bounds import infer_bounds
from mdnreg._margins.column import Column

parametrize_adaptive = pytest.mark.parametrize("adaptive", [False, True])
NORMAL = np.random.default_rng(0).normal(size=2000)


@parametrize_adaptive
def test_inferred_bound_removes_the_bias_at_an_edge(adaptive):
    kde = DiffusionKDE(adaptive=adaptive).fit(stats.expon.rvs(size=2000, random_state=0))
    held_out = stats.expon.ppf(np.arange(0.5, 5000) / 5000)
    assert stats.expon.logpdf(held_out).mean() - kde.score(held_out) < 0.015
    assert_array_equal(np.ravel(kde.support()), [0, np.inf])
    assert -50 < kde.score_samples([-0.1])[0] < -20


def test_bounds_may_be_absent_or_given():
    x = np.abs(NORMAL)
    assert DiffusionKDE(bounds=None).fit(x).cdf([0.0])[0] > 0.005
    kde = DiffusionKDE(bounds=(0, None)).fit(np.r_[0, x])
    assert_array_equal(kde.logpdf([-0.1]), [-np.inf])
    # The single value on the bound is not a point mass.
    assert_allclose(kde.pdf([0.0]), stats.halfnorm.pdf(0), rtol=0.1)


@parametrize_adaptive
@pytest.mark.parametrize("bounds", ["auto", None])
@pytest.mark.parametrize("point_mass", [-9999.0, -4.5, 0.0, 6.0])
def test_point_mass_is_exact_and_leaves_the_density_intact(adaptive, bounds, point_mass):
    kde = DiffusionKDE(bounds, adaptive).fit(np.r_[NORMAL, np.full(6000, point_mass)])
    assert_allclose(kde.pmf([point_mass, 0.5]), [0.75, 0], atol=1e-9)
    assert_allclose(kde.score_samples([point_mass]), np.log(0.75), atol=1e-9)
    assert np.mean(kde.sample(20_000, rng=0) == point_mass) == pytest.approx(0.75, abs=0.01)
    held_out = stats.norm.ppf(np.arange(0.5, 2000) / 2000)
    assert abs(stats.norm.logpdf(held_out).mean() + np.log(0.25) - kde.score(held_out)) < 0.01


@parametrize_adaptive
def test_clipped_values_have_point_masses_on_both_bounds(adaptive):
    x = np.clip(NORMAL, -0.5, 1.0)
    kde = DiffusionKDE(adaptive=adaptive).fit(x)
    assert_allclose(kde.pmf([-0.5, 1.0]), [np.mean(x == -0.5), np.mean(x == 1)])
    assert_allclose(kde.mean(), x.mean(), atol=0.005)
    assert_allclose(kde.tail_mean(0.9), 1.0)


@parametrize_adaptive
@pytest.mark.parametrize(
    "distribution",
    [stats.bernoulli(0.1), stats.poisson(0.07), stats.poisson(4), stats.nbinom(2, 0.02)],
    ids=["binary", "rare counts", "counts", "many counts"],
)
def test_discrete_probabilities_are_close_to_the_true_ones(adaptive, distribution):
    kde = DiffusionKDE(adaptive=adaptive).fit(distribution.rvs(3000, random_state=0))
    values = np.arange(distribution.ppf(1 - 1e-6) + 1)
    divergence = distribution.pmf(values) @ (distribution.logpmf(values) - kde.logpdf(values))
    assert 0 < divergence < 0.015
    draws = kde.sample(5000, rng=0)
    assert_array_equal(draws, np.abs(np.rint(draws)))


@parametrize_adaptive
def test_irregular_frequencies_are_not_smoothed_away(adaptive):
    counts = np.array([900, 30, 400, 10, 0, 700, 20, 300])
    kde = DiffusionKDE(adaptive=adaptive).fit(np.arange(8.0), sample_weight=counts)
    assert_allclose(kde.pmf(np.arange(8.0)), counts / counts.sum(), atol=0.003)


@parametrize_adaptive
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floating_point_error_in_sums_creates_no_point_masses(adaptive, dtype):
    rng = np.random.default_rng(0)
    parts = (rng.gamma(0.5, 8, (3, 2500)) * (rng.random(2500) < 0.7)).round(1).astype(dtype)
    x = parts.astype(float).sum(axis=0)
    kde, expected = (DiffusionKDE(adaptive=adaptive).fit(values) for values in (x, x.round(1)))
    grid = np.linspace(0, 40, 200)
    assert_allclose(kde.pmf(np.unique(x)).sum(), np.mean(x == 0))
    assert_allclose(kde.cdf(grid), expected.cdf(grid), atol=0.005)


def test_discrete_option_overrides_the_inference():
    counts = stats.poisson.rvs(9, size=500, random_state=0)
    assert_array_equal(DiffusionKDE(discrete=False).fit(counts).pmf([9.0]), [0])
    assert_array_equal(DiffusionKDE(discrete=True).fit(counts).logpdf([9.5]), [-np.inf])
    assert np.isfinite(DiffusionKDE().fit(counts).logpdf([9.5])).all()
    with pytest.raises(ValueError, match=r"contains 2\.37, which is not a multiple"):
        DiffusionKDE(discrete=True).fit(np.r_[counts, 2.37])


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(
    "distribution", [stats.norm(), stats.uniform(3, 4), stats.lognorm(1), stats.expon(-2)]
)
def test_large_sample_gives_the_bounds_of_a_full_sort(distribution, is_sorted):
    x = distribution.rvs(100_003, random_state=0)
    values, counts = Column(np.sort(x) if is_sorted else x, None).untied_sample
    assert len(values) < 5000
    assert counts.sum() == pytest.approx(len(x))
    expected = infer_bounds(np.sort(x), np.ones(len(x)), np.empty(0), 0.0, False)
    assert_allclose(infer_bounds(values, counts, np.empty(0), 0.0, False), expected, rtol=1e-12)


@parametrize_adaptive
def test_outlier_beyond_an_inferred_bound_is_left_out(adaptive):
    x = np.maximum(NORMAL, 0)
    kde, expected = (DiffusionKDE(adaptive=adaptive).fit(data) for data in (np.r_[x, -9999], x))
    assert_allclose(kde.score_samples(x), expected.score_samples(x))
    assert np.isfinite(kde.score_samples([-9999.0])).all()


def test_rare_ties_at_an_extreme_are_found_in_a_large_sample():
    x = stats.expon.rvs(size=100_000, random_state=0)
    x[[7, 5007, 90_007]] = 0
    assert_allclose(DiffusionKDE().fit(x).pmf([0.0]), 3e-5)
