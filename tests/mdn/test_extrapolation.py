"""Densities beyond the training data and from few rows, against the generating distributions."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from mdnreg import GMCM, MDN, FixedKernelMDN
from mdnreg._mdn.extrapolation import Extrapolation

NETWORKS = MDN, FixedKernelMDN
NOISE = 0.2
CURVES = {"line": lambda x: 2 * x, "parabola": lambda x: x**2 / 5}


def fit_model(estimator, X, y, **parameters):
    if estimator is MDN:
        parameters["n_networks"] = 2
    model = estimator(random_state=0, n_threads=1, **parameters)
    return model.fit(np.c_[X, y]) if estimator is GMCM else model.fit(X, y)


def predict_distribution(model, X):
    if isinstance(model, GMCM):
        return model.conditional(np.c_[X, np.zeros(len(X))], model.n_features_in_ - 1)
    return model.predict_distribution(X)


def compute_coverage(distribution, truth):
    """Return each row's probability that truth + noise is in its 90% interval."""
    return np.diff(stats.norm.cdf(distribution.interval(0.9), truth, NOISE), axis=0)[0]


@cache
def fit_curve(estimator, name):
    """With 1,000 rows, the ends of the target's range are inferred to be bounds."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 1000)
    return fit_model(
        estimator, x[:, None], CURVES[name](x) + NOISE * rng.normal(size=1000)
    ), x.max()


def test_projection_follows_the_documented_formula():
    edges = np.array([[[-1, 2, 5], [1, 2, 5]]] * 2 + [[[-0.5, 1, 9], [0.5, 1, 9]]], float)
    continuations = np.tile([3.0, 1, 2, 4], (3, 2, 1, 1))
    direction = np.array([[0.6, -0.8]])
    extrapolation = Extrapolation(
        np.array([0, 2]), np.zeros(2), np.ones(2), direction, edges, continuations
    )
    X = np.array([[0, 7, 0], [2, 7, np.nan], [np.nan, 7, -1e308], [0.6, 7, -0.8]])
    projected, (shifts,), (variances,) = extrapolation.project_rows(X)
    assert_allclose(projected, [[0, 7, 0], [1, 7, np.nan], [np.nan, 7, -1], [0.3, 7, -0.4]])
    t = np.array([0, 0.5, 5, 0.5])
    assert_allclose(shifts, 3 * t)
    assert_allclose(variances, t + 2 * t**2 + 4 * t**2 * np.minimum(t, 2) ** 2)


@pytest.mark.parametrize(
    ("estimator", "name"),
    [(MDN, "parabola"), (MDN, "line"), (FixedKernelMDN, "line"), (GMCM, "line")],
)
def test_density_follows_the_trend_and_widens(estimator, name):
    model, edge = fit_curve(estimator, name)
    x = np.array([10.5, 11, 13])
    distribution = predict_distribution(model, x[:, None])
    assert (compute_coverage(distribution, CURVES[name](x)) > 0.75).all()
    widths = np.diff(distribution.interval(0.9), axis=0)[0]
    assert (np.diff(widths) > 0).all()
    assert widths[-1] < 12
    at_edge = predict_distribution(model, edge + np.array([[0], [1e-9]]))
    assert_allclose(*at_edge.icdf([0.05, 0.5, 0.95], outer=True), atol=1e-3)


@pytest.mark.parametrize("estimator", [*NETWORKS, GMCM])
def test_methods_agree_with_the_quantile_function(estimator):
    model, _ = fit_curve(estimator, "line")
    X = np.array([[5], [13], [-1e300]])
    distribution, levels = predict_distribution(model, X), (np.arange(4000) + 0.5) / 4000
    quantiles, median = distribution.icdf(levels, outer=True), distribution.median()
    deviations = quantiles.std(axis=1)
    assert_allclose(distribution.cdf(median), 0.5, atol=1e-6)
    assert_allclose(distribution.pdf(median), 1 / 4000 / np.diff(quantiles)[:, 1999], rtol=1e-3)
    assert_allclose((distribution.mean() - quantiles.mean(axis=1)) / deviations, 0, atol=0.05)
    assert_allclose(distribution.cdf(median, outer=True)[1], distribution[1].cdf(median))
    assert_allclose(distribution.logpdf(median), distribution.logpdf(median, outer=True).diagonal())
    draws = distribution.sample(2000, rng=0)
    assert_allclose((draws < median).mean(axis=0), 0.5, atol=0.04)
    if estimator is not GMCM:
        assert_allclose(model.log_density(X, median), distribution.logpdf(median), atol=1e-6)


@pytest.mark.parametrize("estimator", NETWORKS)
def test_row_has_the_same_quantiles_alone_and_in_a_batch(estimator):
    model, _ = fit_curve(estimator, "line")
    X = np.r_[np.linspace(1, 9, 50), 13][:, None]
    alone = [model.predict_quantiles(X[[row]], [0.1, 0.9])[0] for row in (0, 50)]
    assert_allclose(model.predict_quantiles(X, [0.1, 0.9])[[0, 50]], alone)


@pytest.mark.parametrize("estimator", [*NETWORKS, GMCM])
def test_disagreeing_features_widen_and_irrelevant_ones_do_not(estimator):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 3))
    X[:, 1] = X[:, 0] + 0.03 * X[:, 1]
    model = fit_model(estimator, X, X[:, 0] + NOISE * rng.normal(size=400))
    rows = np.array([[0, 0, 0], [0, 0, 100], [1.5, -1.5, 0]])
    distribution = predict_distribution(model, rows)
    assert (compute_coverage(distribution, rows[:, 0]) > 0.75).all()
    inside, irrelevant, disagreeing = np.diff(distribution.interval(0.9), axis=0)[0]
    assert irrelevant < 1.5 * inside < disagreeing


@pytest.mark.parametrize("estimator", NETWORKS)
def test_angle_keeps_turning_beside_a_count(estimator):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 300)
    y = np.c_[(20 * x + 10 * rng.normal(size=300)) % 360, rng.poisson(1 + 3 * x)]
    model = fit_model(estimator, x[:, None], y, period=[360, None])
    distribution = model.predict_distribution([[13.0]])
    assert_allclose(distribution.marginal(0).median(), 260, atol=30)
    # The mean count is 31 at the edge, and 40 here.
    low, median, high = distribution.marginal(1).icdf([0.05, 0.5, 0.95])
    assert low < 40 < high
    assert median > 35
    assert_allclose(model.log_density([[13.0]], [[260, 40]]), distribution.logpdf([260, 40]), 1e-5)


def test_forecast_keeps_the_weekly_cycle():
    days = np.arange(330)
    X = pd.DataFrame({"date": pd.date_range("2020", periods=330)})
    truth = 0.05 * days + 2 * np.sin(2 * np.pi * days / 7)
    model = fit_model(MDN, X[:300], truth[:300] + NOISE * np.random.default_rng(0).normal(size=300))
    assert_allclose(model.predict(X[300:]), truth[300:], atol=0.6)


def test_conditional_counts_follow_the_trend_within_their_support():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 400)
    model = fit_model(GMCM, x[:, None], rng.poisson(1 + 3 * x))
    distribution = predict_distribution(model, np.array([[10], [13], [-20]]))
    medians, (lows, highs) = distribution.median(), distribution.interval(0.9)
    assert_array_equal(medians, medians.round())
    assert medians[1] > medians[0] + 5
    assert lows[1] < 40 < highs[1]
    assert lows[2] == medians[2] == 0


@pytest.mark.parametrize("estimator", NETWORKS)
def test_intervals_from_six_rows_cover_on_average(estimator):
    coverages = []
    for seed in range(16):
        x, noise = np.random.default_rng(seed).normal(size=(2, 206))
        model = fit_model(estimator, x[:6, None], (x + NOISE * noise)[:6])
        coverages.append(compute_coverage(model.predict_distribution(x[6:, None]), x[6:]).mean())
    assert 0.85 < np.mean(coverages) < 0.98
