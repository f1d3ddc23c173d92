"""The paths that many targets and Dask arrays take, against those of small inputs."""

import itertools
import pickle

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from mdnreg import MDN, DiffusionKDE, metrics
from mdnreg._data.dask import prediction
from mdnreg._margins import diffusion_kde
from mdnreg._mdn import predictor
from mdnreg.distributions import JointMixture, _factors
from support.entry_points import JOINT, MARGINS, NETWORKS, TEST

N_TARGETS = 9


@pytest.fixture(scope="module")
def problem():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 2))
    y = X[:, :1] + rng.normal(size=(150, 1)) + rng.normal(size=(150, N_TARGETS))
    model = MDN(n_networks=1, n_kernels=2, covariance="full", random_state=0)
    return model.fit(X, y), X, y


def test_deferred_factors_give_same_results(problem, monkeypatch):
    model, X, y = problem
    stored, features = model.predict_distribution(X), X.copy()
    monkeypatch.setattr(predictor, "KERNEL_BLOCK_BYTES", 0)
    monkeypatch.setattr(predictor, "MAX_STORED_FACTOR_BYTES", 0)
    monkeypatch.setattr(_factors, "FACTOR_BLOCK_BYTES", 0)
    deferred = model.predict_distribution(features)
    features[:] = 0
    assert isinstance(getattr(deferred, "_base", deferred)._factors, _factors.DeferredFactors)
    prior = JointMixture(1.0, np.zeros(N_TARGETS), 3.0)
    for compute in (
        lambda dist: dist.correlation_factors,
        lambda dist: pickle.loads(pickle.dumps(dist)).logpdf(y),
        lambda dist: dist.logpdf(y[:3], outer=True),
        lambda dist: dist.sample(2, rng=0),
        lambda dist: dist.covariance(),
        lambda dist: dist.variance("model"),
        lambda dist: dist.mode(),
        lambda dist: dist.modes().masses,
        lambda dist: dist[y[:, 0] > 0].logpdf(y[0]),
        lambda dist: dist[-1].logpdf(y),
        lambda dist: dist[:0].mean(),
        lambda dist: dist.marginal([3, 1]).logpdf(y[:, [3, 1]]),
        lambda dist: dist.conditional({0: y[:, 0]}).mean(),
        lambda dist: dist.multiply(prior).mean(),
        lambda dist: dist.average().logpdf(y[:3]),
    ):
        assert_allclose(compute(deferred), compute(stored), 1e-10)


@pytest.mark.parametrize("resolution", [None, 0.2, 2.0, [0.5, 0.5] + [0] * (N_TARGETS - 2)])
def test_log_score_of_network_equals_that_of_its_distribution(problem, resolution):
    model, X, y = problem
    expected = metrics.log_score(model.predict_distribution(X), y, resolution=resolution)
    assert_allclose(metrics.log_score(model, X, y, resolution=resolution), expected, 1e-6)


@pytest.mark.parametrize(("resolution", "tolerance"), [(0.1, 1e-5), (0.5, 3e-3), (2.0, 1e-3)])
def test_cells_of_four_correlated_targets(resolution, tolerance):
    normal = stats.multivariate_normal(np.zeros(4), 0.5 + 0.5 * np.eye(4))
    y = normal.rvs(30, random_state=0)
    nodes, weights = np.divide(np.polynomial.legendre.leggauss(8), 2)
    offsets = resolution * np.array(list(itertools.product(nodes, repeat=4)))
    products = np.prod(list(itertools.product(weights, repeat=4)), axis=1)
    expected = np.log(normal.pdf(y[:, None] + offsets) @ products)
    mixture = JointMixture(
        1.0, np.zeros(4), 1.0, correlation_factors=np.linalg.cholesky(normal.cov)
    )
    assert_allclose(metrics.log_score(mixture, y, resolution=resolution), expected, atol=tolerance)


@pytest.mark.parametrize(
    ("resolutions", "correlation", "tolerance"),
    [
        ([1.0, 1.0], 0.9, 1e-6),
        ([2.0, 0.0, 1e-12], 0.5, 1e-6),
        ([5.0, 0.0, 5.0, 5.0], 0.5, 1e-4),
        ([2.0] * 5, 0.5, 0.02),
        # Quadrature with 3 nodes per target would be wrong by several nats.
        ([20.0] * 5, 0.0, 1e-9),
        # Moment matching alone.
        ([1.5] * 7, 0.5, 0.03),
    ],
)
def test_wide_cells_against_an_integral_over_the_common_factor(resolutions, correlation, tolerance):
    resolutions, n_targets = np.array(resolutions), len(resolutions)
    factor = np.linalg.cholesky(correlation + (1 - correlation) * np.eye(n_targets))
    weights, scales = np.array([0.3, 0.7]), np.array([1.0, 2.0])
    mixture = JointMixture(
        weights, np.zeros((2, n_targets)), scales[:, None], correlation_factors=factor
    )
    y, common = mixture.sample(20, rng=0)[:, 0], np.linspace(-9, 9, 181)
    # The axes are the kernel, the row, the target and the common factor.
    kernel_scales = scales[:, None, None, None]
    noise = stats.norm(0, kernel_scales * np.sqrt(1 - correlation))
    distances = np.abs(y[..., None] - kernel_scales * np.sqrt(correlation) * common)
    widths = np.maximum(resolutions, 1e-4)[:, None]
    densities = (noise.sf(distances - widths / 2) - noise.sf(distances + widths / 2)) / widths
    integrals = np.trapezoid(densities.prod(axis=2) * stats.norm.pdf(common), common)
    actual = metrics.log_score(mixture, y, resolution=resolutions)
    assert_allclose(actual, np.log(weights @ integrals), rtol=0, atol=tolerance)


@pytest.mark.parametrize("function", [metrics.log_score, metrics.crps, metrics.coverage])
def test_metrics_compute_dask_arrays_in_parts(function, monkeypatch):
    monkeypatch.setattr(prediction, "PART_VALUES", 100)
    table = TEST[:200]
    for model, arrays, options in [
        (NETWORKS["MDN"].model, (table[:, :2], table[:, 2]), {}),
        (JOINT["GMCM"].model, (table,), {"target": 2}),
        (MARGINS["KDE"].model, (table[:, 2],), {}),
    ]:
        expected, X = function(model, *arrays, **options), da.from_array(arrays[0], chunks=70)
        assert_allclose(function(model, X, *arrays[1:], **options), expected, 1e-6)


def test_kde_fits_sample_of_large_dask_array(monkeypatch):
    monkeypatch.setattr(diffusion_kde, "MAX_COLLECTED_VALUES", 10_000)
    monkeypatch.setattr(diffusion_kde, "MAX_SAMPLED_VALUES", 5000)
    x = np.maximum(np.random.default_rng(0).normal(size=40_000), 0)
    kde = DiffusionKDE().fit(da.from_array(x, chunks=10_000))
    # The tolerance is three standard errors of the sample's cdf.
    assert_allclose(kde.cdf([0.0, 1.0, 2.0]), stats.norm.cdf([0, 1, 2]), atol=0.021)
    assert_array_equal(np.isfinite(kde.score_samples(x)), True)
    x[12_345] = np.nan
    with pytest.raises(ValueError, match="contains NaN"):
        kde.fit(da.from_array(x, chunks=10_000))
