"""Tests of the public interface of DiffusionKDE. test_estimate.py covers the estimates further."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

from mdnreg import DiffusionKDE

parametrize_adaptive = pytest.mark.parametrize("adaptive", [False, True])
X = np.random.default_rng(0).normal(size=500)


@pytest.mark.parametrize("n", [10**4, 10**6])
def test_bandwidth_is_near_optimal_on_normal_data(n):
    x = np.random.default_rng(0).normal(5, 3, n)
    assert_allclose(DiffusionKDE().fit(x).bandwidth_, 3 * (4 / 3 / n) ** 0.2, rtol=0.06)


def test_bandwidth_is_near_optimal_on_cauchy_data():
    """The squared second derivative of the Cauchy density integrates to 3 / (4 pi)."""
    x = np.random.default_rng(0).standard_cauchy(10**5)
    optimal = (2 * np.pi**0.5 * len(x) * 3 / (4 * np.pi)) ** -0.2
    assert_allclose(DiffusionKDE().fit(x).bandwidth_, optimal, rtol=0.1)


@pytest.mark.parametrize("x", [X, np.r_[X, X[:50] + 1e7]], ids=["dense", "sparse"])
def test_estimate_matches_sum_of_gaussian_kernels(x):
    kde, points = DiffusionKDE().fit(x), x + 0.1
    kernels = stats.norm(x, kde.bandwidth_)
    # The tolerances are those of binning at a quarter of the bandwidth.
    assert_allclose(kde.pdf(points), kernels.pdf(points[:, None]).mean(axis=1), rtol=6e-3)
    assert_allclose(kde.cdf(points), kernels.cdf(points[:, None]).mean(axis=1), atol=1e-4)
    assert_allclose(kde.variance(), x.var() + kde.bandwidth_**2, rtol=2e-3)


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize("x", [abs(X), abs(np.r_[X, 1e7])], ids=["dense", "sparse"])
def test_kernels_reflect_at_a_bound(x, side):
    kde = DiffusionKDE(bounds=(0, None)[::side]).fit(side * x)
    points = np.r_[0, np.geomspace(1e-9, 2, 200)]
    expected = stats.norm(np.r_[x, -x], kde.bandwidth_).pdf(points[:, None]).sum(axis=1) / len(x)
    assert_allclose(kde.pdf(side * points), expected, rtol=5e-3)
    assert kde.pdf(-side * 1e-9) == 0


def test_table_size_is_bounded_for_scattered_values():
    kde = DiffusionKDE().fit(np.random.default_rng(0).lognormal(0, 8, 100_000))
    assert len(pickle.dumps(kde)) < 30e6


@parametrize_adaptive
def test_fit_succeeds_on_ten_values(adaptive):
    for x in np.random.default_rng(0).normal(size=(100, 10)):
        kde = DiffusionKDE(adaptive=adaptive).fit(x)
        assert 0.01 < kde.bandwidth_ < 3
        assert kde.score(X) > -8


@pytest.mark.parametrize("shapes", [(0.3, 3), (3, 0.3), (0.5, 0.5)])
def test_bandwidth_does_not_collapse_if_density_diverges_at_bound(shapes):
    distribution = stats.beta(*shapes)
    train, test = distribution.rvs((2, 3000), random_state=0)
    assert DiffusionKDE().fit(train).score(test) > distribution.logpdf(test).mean() - 0.6


@parametrize_adaptive
def test_old_faithful_has_two_modes(data, adaptive):
    waiting = pd.read_csv(data / "conditional" / "geyser.csv.gz")["waiting"]
    modes = DiffusionKDE(adaptive=adaptive).fit(waiting).modes()
    assert_allclose(modes.locations, [[80, 53]], atol=4)


@parametrize_adaptive
def test_distribution_methods_are_consistent_after_pickling(adaptive):
    kde = pickle.loads(pickle.dumps(DiffusionKDE(adaptive=adaptive).fit(X)))
    assert_array_equal(kde.score_samples(X[:, None]), kde.distribution_.logpdf(X))
    assert_allclose(kde.score(X), kde.logpdf(X).mean())
    assert_allclose(kde.score(X[:2], sample_weight=[0, 2]), kde.logpdf(X[1]))
    assert_allclose(kde.icdf(kde.cdf(X)), X, atol=1e-9)
    assert_allclose([kde.mean(), kde.mode(), kde.standard_deviation() - 1], 0, atol=0.3)
    assert_allclose(kde.hdr(0.9), [[[-1.64, 1.64]]], atol=0.2)
    draws = kde.sample(2000, rng=0)
    assert draws.shape == (2000,)
    assert stats.kstest(draws, kde.cdf).pvalue > 0.01


def test_zero_weight_value_is_ignored():
    kde = DiffusionKDE(bounds=(-9, 9)).fit(np.r_[X, 50], sample_weight=np.r_[np.ones(500), 0])
    assert kde.bandwidth_ == DiffusionKDE(bounds=(-9, 9)).fit(X).bandwidth_


def test_estimator_follows_scikit_learn_conventions():
    search = GridSearchCV(DiffusionKDE(), {"adaptive": [False, True]}, cv=2).fit(np.exp(2 * X))
    assert search.best_params_ == {"adaptive": True}
    for call in lambda kde: kde.pdf(0), lambda kde: kde.score(X), lambda kde: kde.sample():
        with pytest.raises(NotFittedError):
            call(clone(search.best_estimator_))
    kde = DiffusionKDE().fit(pd.DataFrame({"a": X}))
    with pytest.raises(ValueError, match="feature names"):
        kde.score(pd.DataFrame({"b": X}))
    assert not hasattr(kde.fit(X), "feature_names_in_")


@pytest.mark.parametrize(
    ("parameters", "x", "weights", "message"),
    [
        ({}, pd.DataFrame({"a": [1, 2, np.nan]}), None, "X column 'a' contains NaN"),
        ({}, [1, 2, np.inf], None, "infinity"),
        ({}, [np.inf] * 3, None, "infinity"),
        ({}, [-1e308, 0, 1e308], None, "spread"),
        ({}, np.eye(3), None, r"shape \(n,\) or \(n, 1\)"),
        ({"bounds": (2, None)}, [1, 2, 3], None, "outside bounds"),
        ({"bounds": (3, 1)}, [1, 2, 3], None, "low below high"),
        ({"bounds": (0, np.nan)}, [1, 2, 3], None, "low below high"),
        ({"bounds": 0}, [1, 2, 3], None, "bounds must be"),
        ({"adaptive": "yes"}, [1, 2, 3], None, "adaptive must be"),
    ],
)
def test_invalid_input_raises_and_preserves_previous_fit(parameters, x, weights, message):
    kde = DiffusionKDE().fit(X)
    expected = kde.logpdf(X)
    with pytest.raises((TypeError, ValueError), match=message):
        kde.set_params(**parameters).fit(x, sample_weight=weights)
    assert_array_equal(kde.logpdf(X), expected)
