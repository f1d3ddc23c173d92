"""Tests of the margins that involve no smoothing: SciPy's families and ranks."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import ndtri

from mdnreg._margins import RankMargin, ScipyMargin
from mdnreg.distributions._warp import compute_margin_logpdf

X = stats.gamma(3, 1, 2).rvs(400, random_state=0)
ONES = np.ones(len(X))


def test_pickled_margin_handles_non_finite_values():
    margin = ScipyMargin.from_distribution(stats.t(5), X, ONES)
    margin, special = pickle.loads(pickle.dumps(margin)), np.array([[-np.inf, np.nan, np.inf]])
    z, log_derivative = margin.forward(special)
    assert_array_equal(z, special, strict=True)
    assert_array_equal(log_derivative, [[-np.inf, np.nan, -np.inf]])
    assert_array_equal(margin.inverse(special), special, strict=True)
    assert (np.diff(margin.knots) > 0).all()


def test_frozen_distribution_is_unchanged_and_accurate_in_both_tails():
    margin = ScipyMargin.from_distribution(stats.lognorm(0.5, scale=3), X, ONES)
    assert (margin.name, margin.parameters.tolist()) == ("lognorm", [0.5, 0, 3])
    z = np.linspace(-35, 35, 15)
    x = 3 * np.exp(0.5 * z)
    assert_allclose(margin.forward(x), [z, np.log(2 / x)], atol=1e-9)
    assert_allclose(margin.inverse(z), x)
    assert_array_equal(margin.forward(np.array(-1.0)), [-np.inf, -np.inf])
    assert margin.inverse(np.zeros(1)) == 3


def test_density_is_accurate_when_tail_probability_underflows():
    margin, x = ScipyMargin.from_distribution(stats.gamma(3), X, ONES), np.array([2000.0])
    assert_allclose(compute_margin_logpdf(*margin.forward(x)), stats.gamma(3).logpdf(x))


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_family_fit_is_equivariant_to_scale(scale):
    fitted = ScipyMargin.from_distribution(stats.gamma, X * scale, ONES).parameters / [
        1,
        scale,
        scale,
    ]
    assert_allclose(fitted, stats.gamma.fit(X), rtol=1e-3)


@pytest.mark.parametrize("weights", [np.arange(400) % 3 + 1.0, X / 7])
def test_family_fit_uses_sample_weight(weights):
    mean = np.average(X, weights=weights)
    expected = mean, np.average((X - mean) ** 2, weights=weights) ** 0.5
    assert_allclose(
        ScipyMargin.from_distribution(stats.norm, X, weights).parameters, expected, rtol=1e-4
    )


@pytest.mark.parametrize("family", [stats.uniform, stats.expon, stats.pareto])
@pytest.mark.parametrize("offset", [0, -0.3, 1e9])
def test_normal_scores_are_finite_at_ends_of_fitted_support(family, offset):
    z, log_derivative = ScipyMargin.from_distribution(family, X + offset, ONES).forward(X + offset)
    assert np.isfinite(z + log_derivative).all()


@pytest.mark.parametrize(
    ("distribution", "error", "message"),
    [
        (stats.poisson, TypeError, "poisson is discrete"),
        (stats.poisson(3), TypeError, "poisson is discrete"),
        (stats.Binomial(n=9, p=0.5), TypeError, "Binomial is discrete"),
        ("gamma", TypeError, "family or distribution of SciPy"),
        (stats.Normal, TypeError, "family or distribution of SciPy"),
        (stats.Normal(mu=[0, 1]), ValueError, "scalars"),
        (stats.Normal(sigma=-1), ValueError, "does not allow"),
        (stats.beta(2, 2), ValueError, "outside the support"),
        (stats.gamma(-1), ValueError, "does not allow"),
        (stats.norm([0, 1]), ValueError, "scalars"),
    ],
)
def test_invalid_distribution_raises(distribution, error, message):
    with pytest.raises(error, match=message):
        ScipyMargin.from_distribution(distribution, X, ONES)


def test_rank_margin_matches_rankdata():
    x, counts = np.rint(X), np.arange(400) % 3 + 1
    margin, repeated = RankMargin.fit(x, counts.astype(float)), x.repeat(counts)
    z, log_derivative = margin.forward(repeated)
    assert_allclose(z, ndtri(stats.rankdata(repeated) / (len(repeated) + 1)))
    assert np.isnan(log_derivative).all()
    assert_allclose(margin.inverse(z), repeated)
    non_finite = np.array([-np.inf, np.nan, np.inf])
    assert_array_equal(margin.forward(non_finite)[0], [z.min(), np.nan, z.max()])
    assert_array_equal(margin.inverse(non_finite), [x.min(), np.nan, x.max()])
    assert (np.diff(margin.forward(np.array([5.0, 5.5, 6.0]))[0]) > 0).all()
