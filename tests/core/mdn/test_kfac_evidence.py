"""Gamma and the log determinant from Kronecker factors, against dense linear algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mdnreg._mdn.adaptive.curvature import LayerFactors


def make_factor(values):
    """Return the core's storage for a matrix, or for a diagonal if `values` is one-dimensional."""
    values = np.asarray(values, dtype=float)
    zeros = np.zeros(len(values))
    return np.vstack([zeros, values] if values.ndim == 1 else [zeros, zeros, np.tril(values)])


@pytest.mark.parametrize(("n_rows", "n_weights"), [(150, 40), (150, 150), (100, 400)])
@pytest.mark.parametrize("strength", [0.1, 30, 1e4, 1e18])
def test_prior_inflation_gives_gamma_and_determinant_of_a_sample(core, n_rows, n_weights, strength):
    """The oracle is eq. 13 on the Fisher matrix of `n_rows` samples from the population."""
    population_eigenvalues = strength * 100 / np.arange(1, n_weights + 1) ** 1.5
    samples = np.random.default_rng(0).normal(size=(n_rows, n_weights))
    samples *= np.sqrt(population_eigenvalues / n_rows)
    eigenvalues = np.linalg.svd(samples, compute_uv=False) ** 2
    # The only column is an output bias, whose prior variance is taken to be 4.
    factors = [LayerFactors(make_factor(population_eigenvalues), make_factor([0.25]))]
    gammas = np.empty(n_weights)
    kappa, gamma, log_determinant = core("mdn").compute_evidence_terms(
        factors, np.ones(n_weights), n_rows, gammas, 0
    )
    assert_allclose(gammas, population_eigenvalues / (population_eigenvalues + kappa))
    assert gamma <= n_rows
    # The tolerances allow for the sampling error of a single draw.
    assert gamma == pytest.approx((eigenvalues / (eigenvalues + 1)).sum(), rel=0.03)
    assert log_determinant == pytest.approx(np.log1p(eigenvalues).sum(), rel=0.05)


def test_gammas_match_dense_kronecker_product(core):
    rng = np.random.default_rng(0)
    factors, precisions, expected = [], [], []
    for shape in (3, 5), (19, 4):
        left, right = (np.cov(rng.normal(size=(size, 30))) for size in shape)
        row_precisions, column_precisions = (rng.uniform(0.5, 3, size) for size in shape)
        if factors:
            # The prior that the core assumes for the output biases.
            column_precisions[-1] = column_precisions[0] / 4
        factors.append(LayerFactors(make_factor(left), make_factor(right)))
        precisions.append(np.outer(row_precisions, column_precisions).ravel())
        variances = np.diag(np.linalg.inv(np.kron(left, right) + np.diag(precisions[-1])))
        expected.append(1 - precisions[-1] * variances)
    precisions = np.concatenate(precisions)
    gammas = np.empty(len(precisions))
    kappa, *_ = core("mdn").compute_evidence_terms(factors, precisions, 1e12, gammas, 1)
    assert kappa == pytest.approx(1)
    assert_allclose(gammas, np.concatenate(expected))
