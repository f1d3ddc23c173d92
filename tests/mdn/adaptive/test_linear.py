"""The Bayesian linear regression, against scikit-learn and dense linear algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.linear_model import BayesianRidge, Ridge

from mdnreg._mdn.adaptive.linear import N_SHRINKAGES, LinearRegression, _validate_shrinkage
from mdnreg._mdn.screening.ridge import maximize_ridge_evidence


def make_linear_data(n_rows, n_features):
    rng = np.random.default_rng(0)
    X = 1 + rng.normal(size=(n_rows, n_features))
    return X, 3 + X @ rng.normal(size=n_features) / n_features**0.5 + rng.normal(0, 0.5, n_rows)


@pytest.mark.parametrize("shape", [(200, 5), (60, 30), (70, 100)])
def test_evidence_matches_dense_gaussian_process(shape):
    X, y = make_linear_data(*shape)
    X, y, ratios = X - 1, y - y.mean(), np.geomspace(1e-3, 10, 20)
    eigenvalues, eigenvectors = np.linalg.eigh(X.T @ X)
    optimum = maximize_ridge_evidence(
        eigenvalues, (y @ X @ eigenvectors)[None], np.array([y @ y]), np.zeros(1), len(y), ratios
    )
    kernels = [np.eye(len(y)) + ratio * X @ X.T for ratio in (0, *ratios)]
    variances = [y @ np.linalg.solve(kernel, y) / len(y) for kernel in kernels]
    null, *log_evidences = (
        stats.multivariate_normal.logpdf(y, cov=variance * kernel)
        for variance, kernel in zip(variances, kernels, strict=True)
    )
    best = np.argmax(log_evidences)
    log_determinant = np.linalg.slogdet(kernels[best + 1])[1]
    expected = ratios[best], variances[best + 1], log_determinant, log_evidences[best] - null
    assert_allclose(np.ravel(optimum), expected)


@pytest.mark.parametrize("shape", [(200, 5), (100, 30), (300, 100)])
def test_regression_matches_bayesian_ridge(shape):
    """The tolerances allow for the grid of penalties, and for the intercept's degree of freedom."""
    X, y = make_linear_data(*shape)
    fit, expected = LinearRegression.fit(X.T, y[None], np.ones(len(y))), BayesianRidge().fit(X, y)
    assert_allclose(y - fit.residuals[0], expected.predict(X), atol=0.05)
    assert fit.covariance.item() == pytest.approx(1 / expected.alpha_, rel=0.05)
    gamma = shape[1] - expected.lambda_ * np.trace(expected.sigma_)
    assert fit.gammas.item() == pytest.approx(gamma, rel=0.05)
    if shape[1] < 100:
        centered = X - X.mean(axis=0)
        leverages = expected.alpha_ * np.sum(centered @ expected.sigma_ * centered, axis=1)
        roots = fit.leverage_root @ np.c_[X, np.ones(len(y))].T
        assert_allclose(np.sum(roots**2, axis=0), leverages + 1 / len(y), rtol=0.05)


def test_more_inputs_than_rows_give_a_ridge_solution():
    X, y = make_linear_data(70, 100)
    fit = LinearRegression.fit(X.T, y[None], np.ones(70))
    # At a ridge solution, the gradient of the squared error is the penalty times the coefficients.
    penalty = np.median(fit.residuals @ X / fit.coefficients)
    assert_allclose(fit.coefficients[0], Ridge(penalty).fit(X, y).coef_, atol=1e-6)


def test_weights_count_as_repeats():
    X, y = make_linear_data(50, 4)
    y, counts = np.c_[y, y + X[:, 0] ** 2], np.arange(50) % 4
    weighted = LinearRegression.fit(X.T, y.T, counts.astype(float))
    X, y = X.repeat(counts, axis=0), y.repeat(counts, axis=0)
    repeated = LinearRegression.fit(X.T, y.T, np.ones(len(y)))
    for name in "coefficients", "intercepts", "predictive_covariance", "log_occam_factor":
        assert_allclose(getattr(weighted, name), getattr(repeated, name))


@pytest.mark.parametrize("common_scale", [0, 0.7, 5])
def test_shrinkage_matches_explicit_leave_one_out(common_scale):
    rng, n_rows = np.random.default_rng(0), 25
    z = rng.normal(size=(n_rows, 6)) + common_scale * rng.normal(size=(n_rows, 1))
    z /= np.sqrt(np.mean(z**2, axis=0))

    def compute_score(shrinkage):
        others = (z.T @ z - z[:, :, None] * z[:, None]) / (n_rows - 1)
        covariances = (1 - shrinkage) * others + shrinkage * np.eye(6)
        distances = np.einsum("ni,nij,nj->", z, np.linalg.inv(covariances), z)
        return -distances - np.linalg.slogdet(covariances)[1].sum()

    expected = max(np.geomspace(1e-4, 1, N_SHRINKAGES), key=compute_score)
    assert _validate_shrinkage(z.T / n_rows**0.5, np.ones(n_rows), 1e-4) == pytest.approx(expected)
