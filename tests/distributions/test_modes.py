"""The global mode, the local modes and the highest-density regions of `Mixture`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mdnreg.distributions import Mixture
from tests.distributions import cases
from tests.distributions.cases import N_ROWS, PERIODS, compute_difference

pytestmark = [
    pytest.mark.usefixtures("each_instruction_set"),
    pytest.mark.parametrize("period", PERIODS),
]


@pytest.fixture(params=[cases.make_random_mixture, cases.make_grid_mixture])
def dist(request, period):
    return request.param(period)


def test_mode_maximizes_density(dist):
    for row, mode in zip(dist[:20], dist.mode(), strict=False):
        density = cases.tabulate_density(row, 1500)[1]
        left, mode_density, right = np.exp(
            cases.compute_logpdf(row, mode + np.array([-1e-4, 0, 1e-4]))
        )
        assert mode_density >= max(density.max(), left, right)


def test_mode_mass_is_probability_between_antimodes(dist):
    locations, masses = dist.modes(0, min_dip=0)
    assert not (np.diff(masses) > 0).any()
    assert_array_equal(np.isnan(locations), np.isnan(masses))
    for i in range(0, N_ROWS, 3):
        y, density, width = cases.tabulate_density(dist[i])
        is_increasing = density > np.roll(density, 1)
        maxima = np.flatnonzero(is_increasing & ~np.roll(is_increasing, -1))
        basin = np.cumsum(is_increasing & ~np.roll(is_increasing, 1))
        basin = basin % len(maxima) if dist.period else np.clip(basin, *basin[maxima[[0, -1]]])
        expected = width * np.bincount(basin, density)[basin[maxima]]
        assert np.isfinite(masses[i]).sum() == len(maxima)
        distances = abs(
            compute_difference(locations[i, : len(maxima)], y[maxima, None], dist.period)
        )
        assert distances.min(axis=1).max() < width
        assert_allclose(
            masses[i, distances.argmin(axis=1)], expected, atol=2 * width * density.max()
        )


@pytest.mark.parametrize(("min_mass", "min_dip"), [(0.01, 0.01), (0.2, 0), (0, 0.5), (0.9, 0.9)])
def test_merging_preserves_total_mass_and_mode_locations(dist, min_mass, min_dip):
    locations, masses = dist.modes(min_mass, min_dip=min_dip)
    assert_allclose(np.nansum(masses, axis=1), 1, rtol=1e-13)
    assert np.nanmin(masses) >= min_mass
    for merged_locations, maxima in zip(locations, dist.modes(0, min_dip=0).locations, strict=True):
        assert np.isin(merged_locations[np.isfinite(merged_locations)], maxima).all()


def test_ensemble_mixture_has_three_modes(period):
    dist = cases.make_ensemble_mixture(period, 200)
    locations, masses = dist.modes()
    assert_allclose(masses, np.tile([0.5, 0.3, 0.2], (200, 1)), atol=3e-3)
    assert abs(compute_difference(locations, np.array([0, 100, 220]), period)).max() < 5
    assert_allclose(compute_difference(dist.mode(), locations[:, 0], period), 0, atol=1e-8)
    assert np.isfinite(dist.hdr(0.9)).sum() == 200 * 3 * 2


def test_narrow_low_mass_kernel_is_global_mode_but_is_merged(period):
    dist = Mixture([0.7, 0.299, 0.001], [100, 200, 230], [5, 10, 1e-4], period=period)
    assert_allclose(dist.mode(), 230)
    assert_allclose(dist.modes(), [[[100, 200]], [[0.7, 0.3]]], rtol=1e-6)
    assert dist.modes(1e-4).masses.shape == (1, 3)


def test_modes_below_min_dip_are_merged(period):
    dist = Mixture([0.5, 0.5], [-1.02, 1.02], 1, period=period)
    assert dist.modes().masses.shape == (1, 1)
    assert_allclose(dist.modes(min_dip=0).masses, [[0.5, 0.5]])


def test_modes_separated_by_zero_density(period):
    dist = Mixture([0.5, 0.3, 0.2], [0, 90, 200], [1e-6, 1e-3, 1e-5], period=period)
    locations, masses = dist.modes()
    assert_allclose(compute_difference(locations, np.array([0, 90, 200]), period), 0, atol=1e-11)
    assert_allclose(masses, [[0.5, 0.3, 0.2]])
    assert_is_highest_density(dist, 0.9, dist.hdr(0.9)[0], 1e-6)


def assert_is_highest_density(row, coverage, intervals, tolerance=1e-9):
    low, high = intervals[np.isfinite(intervals[:, 0])].T
    assert (np.diff(low) > 0).all()
    assert_allclose((row.cdf(high) - row.cdf(low) + (low > high)).sum(), coverage, atol=tolerance)
    levels = cases.compute_logpdf(row, np.r_[low, high])
    assert np.ptp(levels) < tolerance
    y, density, _ = cases.tabulate_density(row, 500)
    is_inside = ((y[:, None] > low) ^ (y[:, None] > high) ^ (low > high)).any(axis=1)
    assert_array_equal(is_inside, density > np.exp(levels[0]))


def test_hdr_is_level_set_with_requested_coverage(dist):
    coverages = np.resize([1e-4, 0.1, 0.5, 0.9, 0.99, 1 - 1e-9], N_ROWS)
    for row, coverage, intervals in zip(
        dist, coverages, dist[:N_ROWS].hdr(coverages), strict=False
    ):
        assert_is_highest_density(row, coverage, intervals)


def make_near_tie_mixture(kind, period, n_rows=600, n_kernels=12):
    """Return kernels of nearly equal maximum density, so that the modes of a row nearly tie."""
    rng = np.random.default_rng(0)
    n_kernel_rows = 1 if kind.startswith("shared") else n_rows
    min_log_scale = {"narrow": -5, "shared": 0.7, "shared narrow": -3}.get(kind, -1)
    min_log_scale = 1.25 if kind.endswith("regular") else min_log_scale
    scales = 10 ** rng.uniform(min_log_scale, 1.3, (n_kernel_rows, n_kernels))
    means = rng.uniform(0, 360, (n_kernel_rows, n_kernels))
    if kind.endswith("regular"):
        means = np.arange(n_kernels) * 30 + rng.normal(0, 0.1, means.shape)
    elif kind == "nested":
        # Place narrow kernels of low density near the means of broad ones.
        means[:, ::2] = means[:, 1::2] + scales[:, 1::2] * rng.normal(
            0, 0.2, (n_rows, n_kernels // 2)
        )
    weights = scales * rng.uniform(0.99, 1, (n_rows, n_kernels))
    if kind == "nested":
        weights[:, ::2] *= 10 ** rng.uniform(-5, 0, (n_rows, n_kernels // 2))
    return Mixture(weights / weights.sum(1, keepdims=True), means, scales, period=period)


@pytest.mark.parametrize(
    "kind", ["ties", "narrow", "regular", "nested", "shared", "shared narrow", "shared regular"]
)
def test_global_mode_is_highest_local_maximum(kind, period):
    dist = make_near_tie_mixture(kind, period)
    maxima = np.nan_to_num(dist.modes(0, min_dip=0).locations)
    max_log_density = np.max([dist.logpdf(y) for y in np.hstack([maxima, dist.means]).T], axis=0)
    assert (dist.logpdf(dist.mode()) > max_log_density - 1e-10).all()
