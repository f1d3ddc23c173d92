"""Mixtures with enough kernels for the core's interval tree, against the search without it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mdnreg._core.mixture1d import MIN_INDEXED_KERNELS
from mdnreg.distributions import Mixture

N_KERNELS = 16
N_COPIES = -(-MIN_INDEXED_KERNELS // N_KERNELS)


@pytest.mark.parametrize(
    ("period", "n_rows", "n_kernel_rows"),
    [(None, 1, 1), (None, 3, 1), (None, 3, 3), (360, 1, 1), (360, 2, 2)],
)
def test_repeating_kernels_changes_no_result(period, n_rows, n_kernel_rows):
    rng = np.random.default_rng(0)
    weights = rng.dirichlet(np.ones(N_KERNELS), n_rows) * (rng.random((n_rows, N_KERNELS)) < 0.9)
    weights /= weights.sum(axis=1, keepdims=True)
    means = rng.uniform(-360, 360, (n_kernel_rows, N_KERNELS))
    means[:, :2] = -0.1, 0.2
    scales = 10 ** rng.uniform(-1, 0.3, means.shape)
    scales[:, -1] = 100
    expected = Mixture(weights, means, scales, period=period)
    arrays = weights / N_COPIES, means, scales
    actual = Mixture(*(np.tile(array, N_COPIES) for array in arrays), period=period)
    assert_allclose(actual.mode(), expected.mode(), atol=1e-8)
    assert_allclose(actual.entropy(), expected.entropy(), 1e-8)
    assert_allclose(actual.hdr(0.9), expected.hdr(0.9), atol=1e-8)
    assert_allclose(actual.modes(), expected.modes(), atol=1e-8)
    y = [-20.0, 100.0]
    assert_allclose(actual.crps(y, outer=True), expected.crps(y, outer=True), 1e-8)


def test_separate_modes_merge_into_the_heavy_ones():
    weights = np.random.default_rng(0).uniform(1, 2, 301)
    weights[[50, 150, 250]] = 300
    weights /= weights.sum()
    # The wider gaps are the lowest antimodes, so they separate the three remaining basins.
    means = 8.0 * np.arange(301) + 4 * (np.arange(301) // 101)
    locations, masses = Mixture(weights, means, 1.0).modes(0.25)
    order = locations[0].argsort()
    assert_allclose(locations[0, order], means[[50, 150, 250]], atol=1e-8)
    assert_allclose(masses[0, order], np.add.reduceat(weights, [0, 101, 202]), atol=1e-8)
