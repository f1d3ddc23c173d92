"""The surrogate regressions and the random effects, against dense linear algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mdnreg._mdn.level_effects import Grouping
from mdnreg._mdn.screening.surrogate import fit_ridge
from mdnreg._mdn.screening.terms import TermScreener


def test_terms_are_those_of_the_generating_function():
    rng = np.random.default_rng(0)
    inputs, sample_weight = rng.normal(size=(20, 1000)), np.ones(1000)
    noise, screener = rng.normal(size=1000), TermScreener(inputs, sample_weight)
    response = np.cos(2 * inputs[2]) + np.tanh(inputs[5] * inputs[11]) + 0.5 * noise
    terms = screener.select_terms(response - response.mean())
    assert {entry.term.input_indices for entry in terms} == {(2,), (5, 11)}
    assert screener.select_terms(noise - noise.mean()) == []


def test_ridge_posterior_matches_the_dense_formulae():
    rng = np.random.default_rng(0)
    X, prior_scales = rng.normal(size=(40, 6)), rng.uniform(0.5, 1, 6)
    y = X.sum(axis=1) + rng.normal(size=40)
    rows = np.c_[X, y].T
    posterior = fit_ridge(rows @ rows.T, prior_scales, 40)
    covariance = posterior.axes @ posterior.axes.T / posterior.noise_variance
    prior_precision = np.linalg.inv(covariance) - X.T @ X
    assert_allclose(
        prior_precision * prior_scales**2,
        np.eye(6) * prior_precision[0, 0] * prior_scales[0] ** 2,
        atol=1e-9,
    )
    assert_allclose(posterior.mean, covariance @ X.T @ y)
    assert posterior.gamma == pytest.approx(np.trace(X @ covariance @ X.T))
    marginal = np.eye(40) + X @ np.linalg.solve(prior_precision, X.T)
    error_ratio = y @ np.linalg.solve(marginal, y) / (y @ y)
    expected = -(40 * np.log(error_ratio) + np.linalg.slogdet(marginal)[1]) / 2
    # The floor on the noise variance changes the fifth digit.
    assert posterior.log_evidence == pytest.approx(expected, rel=1e-4)


def test_random_effects_match_ridge_regression_on_indicators():
    rng = np.random.default_rng(0)
    codes = rng.integers(200, size=1000)
    y = 2 * rng.normal(size=200)[codes] + rng.normal(size=1000)
    effects = Grouping.from_codes(0, codes.astype(float), 200, np.ones(1000)).fit_effects(y)
    # The last entry is that of an unseen level, which keeps its prior.
    ratio, indicators = effects.variances[-1], np.eye(200)[codes]
    covariance = np.linalg.inv(indicators.T @ indicators + np.eye(200) / ratio)
    assert ratio == pytest.approx(4, rel=0.25)
    assert_allclose(effects.means[1:-1], covariance @ indicators.T @ (y - y.mean()), atol=1e-12)
    assert_allclose(effects.variances[1:-1], covariance.diagonal())
