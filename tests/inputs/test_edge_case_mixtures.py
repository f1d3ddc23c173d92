"""Mixtures with redundant, distant or very small components."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from mdnreg import GMCM, special
from support.entry_points import COPULA, ESTIMATORS, NETWORKS, parametrize_over, to_uniforms


def make_clusters(weights, separation, n_rows=3000):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(weights)), np.rint(np.multiply(weights, n_rows)).astype(int))
    return rng.normal(size=(n_rows, 2)) + separation * rng.permutation(labels)[:, None]


MIXTURES = {
    "one component": (make_clusters([1], 0) @ [[1, 1], [0, 1]], 1),
    "more components than clusters": (make_clusters([1], 0), 8),
    "well separated": (make_clusters([0.3, 0.7], 1000), "auto"),
    "identical columns": (make_clusters([1], 0)[:, [0, 0]], "auto"),
    "a weight of 0.001": (make_clusters([0.999, 0.001], 30), 2),
}
LEVELS = np.array([0.01, 0.2, 0.5, 0.9, 0.99])


@parametrize_over(ESTIMATORS)
@parametrize_over(MIXTURES, "case")
def test_edge_case_mixtures_have_accurate_quantiles(entry, case):
    table, n_components = case
    parameter = {GMCM: "n_components", NETWORKS["MDN"].factory: "n_kernels"}.get(entry.factory)
    model = entry.fit(table, **{parameter: n_components} if parameter else {})
    distribution = entry.predict_last_column(model, table)
    assert np.isfinite(entry.log_density(model, table)).all()
    quantiles = distribution.icdf(LEVELS, outer=True)
    for level, quantile in zip(LEVELS, quantiles.T, strict=True):
        assert_allclose(distribution.cdf(quantile), level, rtol=1e-6)
    samples = distribution.sample(3000 // len(distribution), rng=0).ravel()
    assert stats.ks_2samp(samples, table[:, 1], method="asymp").statistic < 0.05


@parametrize_over(COPULA)
@parametrize_over(MIXTURES, "case")
def test_edge_case_mixtures_give_valid_copula(entry, case):
    table, n_components = case
    copula, u = entry.fit(table, n_components=n_components), to_uniforms(table)
    scales = np.sqrt(copula.covariances[:, 0, 0])
    margin = stats.norm.cdf(copula.latent(u)[:, :1], copula.means[:, 0], scales) @ copula.weights
    assert_allclose(margin, u[:, 0], rtol=1e-9)
    assert copula.logpdf(u).mean() > -1e-3
    assert_allclose(np.corrcoef(copula.sample(3000, rng=0).T), np.corrcoef(u.T), atol=0.06)


@pytest.mark.parametrize("weight", [0.5, 0.001])
def test_quantiles_between_distant_kernels(weight):
    u = weight * np.array([1e-3, 0.5, 0.999])
    actual = special.mixture_icdf(u, [weight, 1 - weight], [0, 1e6], [1, 1])
    assert_allclose(actual, stats.norm.ppf(u / weight), atol=1e-8)
