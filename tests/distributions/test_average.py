"""`average` against the weighted mean of the rows' densities."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mdnreg.distributions import JointMixture, JointWarped, Mixture, Warped, _average
from mdnreg.distributions._rescaled import RescaledWarped
from tests.distributions.test_joint_warped import FLOOR, LOG


def make_parameters(n_rows, *target_shape):
    rng = np.random.default_rng(0)
    shape = n_rows, 4, *target_shape
    weights = rng.dirichlet(np.ones(4), n_rows)
    return weights, rng.normal(0, 2, shape), rng.uniform(0.2, 1, shape)


@pytest.mark.parametrize(("n_rows", "tolerance"), [(50, 1e-12), (5000, 2e-3)])
@pytest.mark.parametrize("kind", ["line", "circle", "shared", "point mass"])
def test_density_is_weighted_mean_of_rows(kind, n_rows, tolerance, monkeypatch):
    monkeypatch.setattr(_average, "KERNELS_PER_BLOCK", 2**12)
    weights, means, scales = make_parameters(n_rows)
    if kind == "shared":
        means, scales = means[0], scales[0]
    elif kind == "circle":
        scales[0] = np.inf
    dist = Mixture(weights, means, scales, period=5 if kind == "circle" else None)
    dist = Warped(dist, FLOOR) if kind == "point mass" else dist
    y, sample_weight = np.arange(0, 5, 0.25), np.arange(n_rows) % 3
    average = dist.average(1e300 * sample_weight)
    assert (type(average), len(average)) == (type(dist), 1)
    expected = np.average(dist.pdf(y, outer=True), axis=0, weights=sample_weight)
    assert_allclose(average.pdf(y), expected, rtol=tolerance)


def test_rescaled_rows_are_averaged_in_target_units():
    warped = Warped(Mixture(1.0, np.zeros((1500, 1)), 0.5), LOG)
    dist = RescaledWarped(warped, np.linspace(0, 3, 1500), np.linspace(1, 2, 1500))
    y, sample_weight = np.linspace(1, 8, 15), np.arange(1500)
    expected = np.average(dist.pdf(y, outer=True), axis=0, weights=sample_weight)
    assert_allclose(dist.average(sample_weight).pdf(y), expected, rtol=0.01)


def test_merging_preserves_moments():
    weights, means, scales = make_parameters(5000)
    dist = Mixture(weights, means + 1e6, scales, model_variances=0.1 * scales**2)
    average = dist.average()
    assert average.weights.size < 2000
    assert_allclose(average.mean(), dist.mean().mean(), rtol=1e-13)
    assert_allclose(average.variance(), dist.variance().mean() + dist.mean().var(), rtol=1e-8)
    assert_allclose(average.variance("model"), dist.variance("model").mean())


def test_resampling_keeps_cdf_and_widest_kernel():
    means = np.random.default_rng(0).normal(size=(20_000, 1)) * [1, 0]
    dist = Mixture([1 - 1e-12, 1e-12], means, [1e-7, 100])
    average, y = dist.average(), np.linspace(-3, 3, 7)
    assert average.weights.size == _average.MAX_AVERAGE_KERNELS
    assert_allclose(average.cdf(y), (means[:, :1] < y).mean(axis=0), atol=1e-4)
    assert_allclose(average.logpdf(300.0), dist[0].logpdf(300.0))


@pytest.mark.parametrize(("n_rows", "tolerance"), [(50, 1e-12), (6000, 0.05)])
def test_joint_density_is_mean_of_rows(n_rows, tolerance):
    base = JointMixture(*make_parameters(n_rows, 2), correlation_factors=[[1, 0], [0.6, 0.8]])
    y = [[0.0, 0.0], [1.0, -1.0], [0.5, 2.0]]
    for dist in base, JointWarped(base, [FLOOR, None]):
        assert_allclose(dist.average().pdf(y), dist.pdf(y, outer=True).mean(axis=0), rtol=tolerance)


@pytest.mark.parametrize("sample_weight", [[1.0], [1, -1, 1], [0, 0, 0], [1, np.nan, 1]])
def test_invalid_sample_weight_raises(sample_weight):
    with pytest.raises(ValueError, match="sample_weight"):
        Mixture(*make_parameters(3)).average(sample_weight)


def test_empty_distribution_raises():
    with pytest.raises(ValueError, match="at least 1 row"):
        Mixture(*make_parameters(3))[:0].average()
