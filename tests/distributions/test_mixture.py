"""The methods of `Mixture` against SciPy, quadrature and dense grids."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats
from scipy.special import entr, softmax

from mdnreg.distributions import Mixture
from tests.distributions import cases
from tests.distributions.cases import N_ROWS, PERIODS, compute_difference

pytestmark = pytest.mark.usefixtures("each_instruction_set")


@pytest.fixture(params=PERIODS)
def dist(request):
    return cases.make_random_mixture(request.param)


def test_density_and_responsibilities(dist):
    y = np.linspace(-400, 800, N_ROWS)
    terms = np.vstack([cases.compute_log_terms(row, v) for row, v in zip(dist, y, strict=True)])
    assert_allclose(dist.logpdf(y), np.logaddexp.reduce(terms, axis=1), rtol=1e-12)
    assert_allclose(dist.responsibilities(y), softmax(terms, axis=1), rtol=1e-10, atol=1e-300)


def test_moments_and_entropy(dist):
    expected = []
    for row in dist:
        y, density, width = cases.tabulate_density(row)
        if dist.period:
            radius = dist.period / (2 * np.pi)
            resultant = width * density @ np.exp(1j * y / radius)
            mean = radius * np.angle(resultant) % dist.period
            variance = -2 * radius**2 * np.log(abs(resultant))
        else:
            mean = width * density @ y
            variance = width * density @ (y - mean) ** 2
        expected.append([mean, variance, variance**0.5, width * entr(density).sum()])
    expected = np.transpose(expected)
    assert_allclose([dist.mean(), dist.variance(), dist.standard_deviation()], expected[:3], 1e-11)
    assert_allclose(dist.entropy(), expected[3], atol=1e-8, rtol=0)


def test_entropy_of_disjoint_kernels():
    weights, scales = np.array([0.2, 0.5, 0.3]), np.array([1e-6, 1.0, 1e-3])
    expected = entr(weights).sum() + weights @ stats.norm.entropy(scale=scales)
    assert_allclose(Mixture(weights, [-100, 0, 1e4], scales).entropy(), expected, atol=1e-7)


def test_variance_splits_into_noise_and_model():
    dist = Mixture([0.25, 0.75], [0, 4], [1, 2], model_variances=[[0.4, 2.0], [0, 0]])
    assert_allclose(dist.variance(), [6.25, 6.25])
    assert_allclose(dist.variance(part="model"), [1.6, 0])
    assert_allclose(dist.variance(part="noise"), [4.65, 6.25])
    assert_array_equal(Mixture(1, 0, 1).variance(part="model"), [0])


def test_median_and_interval_leave_equal_tails(dist):
    coverage = np.linspace(0.05, 0.999, N_ROWS)
    low, high = dist.interval(coverage)
    origin_cdf = dist.cdf(dist.mean() + dist.period / 2) if dist.period else 0
    for point, mass in (low, (1 - coverage) / 2), (dist.median(), 0.5), (high, (1 + coverage) / 2):
        assert_allclose((dist.cdf(point) - origin_cdf) % 1, mass, atol=1e-12)


def test_zero_coverage_interval_does_not_wrap(dist):
    low, high = dist.interval(0)
    assert (low <= high).all()


def test_linear_crps_matches_quadrature():
    dist, y = cases.make_random_mixture(), np.linspace(-50, 400, N_ROWS)
    scores = dist.crps(y)
    for i in 0, 17, N_ROWS - 1:
        kernels, weights = stats.norm(dist.means[i], dist.scales[i]), dist.weights[i]
        below, above = np.linspace(-1e3, y[i], 4001), np.linspace(y[i], 1400, 4001)
        expected = integrate.simpson((kernels.cdf(below[:, None]) @ weights) ** 2, x=below)
        expected += integrate.simpson((kernels.sf(above[:, None]) @ weights) ** 2, x=above)
        assert_allclose(scores[i], expected, rtol=1e-8)


def test_circular_crps_matches_fourier_series():
    """Distance along the circle is pi / 2 - 4 / pi times the sum of cos(j t) / j**2 over odd j."""
    dist, y, j = cases.make_random_mixture(360), np.linspace(-50, 400, N_ROWS), np.arange(1, 400, 2)
    for row, point, score in zip(dist, y, dist.crps(y), strict=True):
        grid, density, width = cases.tabulate_density(row, 1024)
        moments = width * np.fft.fft(density)[j] * np.exp(1j * j * np.radians(point - grid[0]))
        series = ((moments.real - abs(moments) ** 2 / 2) / j**2).sum()
        assert_allclose(score, np.degrees(np.pi / 4 - 4 / np.pi * series), rtol=1e-9)


def test_circular_crps_of_narrow_kernels_matches_linear_crps():
    parameters, y = ([0.4, 0.6], [-0.002, 0.001], [0.001, 0.0005]), [-0.001, 0.0, 0.004, 90]
    assert_allclose(Mixture(*parameters, period=360).crps(y), Mixture(*parameters).crps(y), 1e-7)


@pytest.mark.parametrize("period", PERIODS)
def test_shared_kernels_match_per_row_kernels(period):
    shared = cases.make_grid_mixture(period)
    repeated = Mixture(shared.weights, shared.means.copy(), shared.scales.copy(), period=period)
    assert_allclose(compute_difference(shared.mode(), repeated.mode(), period), 0, atol=1e-8)
    assert_allclose(shared.crps(100.0), repeated.crps(100.0), rtol=1e-13)
    assert_allclose(shared.entropy(), repeated.entropy(), rtol=1e-12)


def test_samples_follow_the_cdf(dist):
    u = np.array([row.cdf(y) for row, y in zip(dist, dist.sample(1000, rng=0).T, strict=True)])
    assert stats.kstest(u, "uniform", axis=1).pvalue.min() > 1e-4
    assert abs(np.corrcoef(u) - np.eye(N_ROWS)).max() < 0.15


def test_zero_weight_kernel_does_not_affect_results(dist):
    columns = (dist.weights, 0.0), (dist.means, 1e4), (dist.scales, 1e-3)
    padded = Mixture(*(np.insert(a, [0, 4], v, axis=1) for a, v in columns), period=dist.period)
    for method in "mode", "entropy", "variance", "median", "modes":
        assert_allclose(getattr(padded, method)(), getattr(dist, method)(), rtol=1e-9)
    for method in "logpdf", "logcdf", "icdf", "hdr", "crps":
        assert_allclose(getattr(padded, method)(0.3), getattr(dist, method)(0.3), rtol=1e-9)
    assert_array_equal(padded.sample(20, rng=0), dist.sample(20, rng=0))


def test_quantiles_and_tails_at_support_endpoints():
    line, circle = Mixture(1, 0, 1), Mixture(1, 350, 20, period=360)
    assert_array_equal([line.icdf([0, 1]), line.iccdf([1, 0])], [[-np.inf, np.inf]] * 2)
    assert_allclose(line.interval([0, 1]), [[0, -np.inf], [0, np.inf]], atol=1e-15)
    assert_allclose([circle.cdf([0, 360]), circle.ccdf([360, 0])], [[0, 1]] * 2, atol=1e-14)
    assert_array_equal(circle.icdf([0, 1]), [0, np.nextafter(360, 0)])
    low, high = circle.interval(1)
    assert_allclose((high - low) % 360, 360)


def test_hdr_extends_symmetrically_over_uniform_background():
    dist = Mixture([0.25, 0.25, 0.5], [90, 270, 0], [1, 1, np.inf], period=360)
    assert_allclose(dist.hdr(0.75), [[[45, 135], [225, 315]]])


def test_modes_are_found_despite_rounding_in_uniform_background():
    scales = 10 ** np.array([7.5, -0.5, -5.5, 7.5])
    dist = Mixture(0.25, [135, 90, 225, 315], scales, period=360)
    assert_allclose(dist.mode(), 225)
    assert_allclose(np.sort(dist.modes().locations), [[90, 225]])


def test_infinite_scale_gives_circular_uniform():
    dist = Mixture(1, 10, np.inf, period=360)
    assert_allclose(dist.pdf([0, 100]), 1 / 360)
    assert_allclose([dist.cdf(90), dist.icdf(0.25), dist.crps(7)], [[0.25], [90], [45]])
    assert_allclose(dist.entropy(), np.log(360))
    assert dist.variance() == np.inf
    assert_array_equal(dist.modes().masses, [[1]])
    assert 0 <= dist.mode() < 360
    assert_allclose(np.diff(dist.hdr([0.25, 0.5])).ravel() % 360, [90, 180])
    assert stats.kstest(dist.sample(1000, rng=0).ravel() / 360, "uniform").pvalue > 1e-3


@pytest.mark.parametrize("concentration", [0.1, 0.49, 0.51, 3.0, 1e6])
def test_angle_samples_follow_von_mises(concentration):
    dist = Mixture(1, np.pi, concentration**-0.5, period=2 * np.pi)
    draws = dist.sample(50_000, rng=0).ravel() - np.pi
    assert stats.kstest(draws, stats.vonmises(concentration).cdf).pvalue > 1e-3


def test_samples_have_normal_tails_and_no_autocorrelation():
    draws = Mixture([0.5, 0.5], [-100, 100], 1).sample(400_000, rng=0).ravel()
    side = np.sign(draws)
    noise = draws - 100 * side
    assert_allclose(np.mean(abs(noise) > 3), 2 * stats.norm.sf(3), rtol=0.1)
    correlations = np.corrcoef([side[1:], side[:-1], noise[1:], noise[:-1], abs(noise[1:])])
    assert abs(correlations - np.eye(5)).max() < 0.007


def test_narrow_circular_kernel_does_not_affect_other_rows():
    """Each tile contains rows with and without a Fourier series."""
    scales = np.where(np.arange(N_ROWS) % 3, 1.0, 1e-3)[:, None] * [5, 30]
    dist, y = Mixture([0.3, 0.7], [100, 200], scales, period=360), np.linspace(1, 359, N_ROWS)
    for name, values in ("logcdf", [y]), ("icdf", [y / 360]), ("crps", [y]), ("entropy", []):
        row_results = [getattr(dist[i], name)(*(v[i] for v in values))[0] for i in range(N_ROWS)]
        assert_allclose(getattr(dist, name)(*values), row_results, rtol=1e-12)
