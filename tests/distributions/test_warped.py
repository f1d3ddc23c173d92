"""Warped against SciPy's log-normal, and against dense grids."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from mdnreg.distributions import Mixture, Warped
from mdnreg.distributions._transform import SmoothTransform

pytestmark = pytest.mark.usefixtures("each_instruction_set")


class LogWarp:
    knots = np.geomspace(1e-6, 1e6, 2000)

    def forward(self, x):
        with np.errstate(divide="ignore"):
            z = np.log(np.maximum(x, 0))
        return z, np.where(x > 0, -z, -np.inf)

    def inverse(self, z):
        return np.exp(z)


MEANS, SCALES = np.array([0.0, 1.0, -1.0]), np.array([0.5, 0.2, 1.0])
LOG_NORMAL = Warped(Mixture(1.0, MEANS[:, None], SCALES[:, None]), SmoothTransform(LogWarp()))
ORACLE = stats.lognorm(SCALES, scale=np.exp(MEANS))
MULTIMODAL = Warped(
    Mixture([0.3, 0.695, 0.005], [0.0, 2.0, 4.0], [0.2, 0.15, 0.01]), SmoothTransform(LogWarp())
)


@pytest.mark.parametrize(
    ("method", "scipy_method"),
    [(n, n) for n in ("pdf", "logpdf", "cdf", "logcdf")]
    + [("ccdf", "sf"), ("logccdf", "logsf"), ("icdf", "ppf"), ("iccdf", "isf")],
)
def test_pointwise_methods_match_scipy(method, scipy_method):
    method, scipy_method = getattr(LOG_NORMAL, method), getattr(ORACLE, scipy_method)
    values = np.array([0.9, 1e-3, 0.0])
    assert_allclose(method(values), scipy_method(values), rtol=1e-9)
    assert_allclose(method(values[:, None]), scipy_method(values), rtol=1e-9)
    assert_allclose(method(0.5), scipy_method(0.5), rtol=1e-9)
    assert_allclose(method(values[1:], outer=True), scipy_method(values[1:, None]).T, rtol=1e-9)
    with pytest.raises(ValueError, match="one value for each of the 3 rows"):
        method([0.1, 0.2])


def test_statistics_match_scipy():
    assert_allclose(LOG_NORMAL.mean(), ORACLE.mean())
    assert_allclose(LOG_NORMAL.median(), ORACLE.median())
    assert_allclose(LOG_NORMAL.standard_deviation(), ORACLE.std())
    assert_allclose(LOG_NORMAL.entropy(), ORACLE.entropy(), atol=1e-5)
    assert_allclose(LOG_NORMAL.interval(0.8), ORACLE.interval(0.8))
    assert_allclose(LOG_NORMAL.mode(), np.exp(MEANS - SCALES**2), rtol=1e-6)
    assert not LOG_NORMAL.variance("model").any()


def test_samples_follow_cdf():
    draws = LOG_NORMAL.sample(4000, rng=0)
    assert stats.kstest(ORACLE.cdf(draws).ravel(), "uniform").pvalue > 0.01


@pytest.mark.parametrize("distribution", [LOG_NORMAL[0], MULTIMODAL])
def test_crps_equals_integrated_squared_cdf_error(distribution):
    y = np.array([0.3, 2.0, 9.0])
    x = np.linspace(1e-9, 200, 400_001)
    expected = integrate.trapezoid((distribution.cdf(x) - (x >= y[:, None])) ** 2, x)
    assert_allclose(distribution.crps(y), expected, rtol=2e-3)
    assert_allclose(distribution.crps(y, outer=True), [expected], rtol=2e-3)


def test_crps_does_not_depend_on_batch():
    batch_scores = LOG_NORMAL.crps([1.0, 2.0, 3.0])
    assert_allclose([row.crps(y)[0] for y, row in enumerate(LOG_NORMAL, 1)], batch_scores)


def test_mode_locations_and_masses():
    locations, masses = MULTIMODAL.modes()
    assert_allclose(locations, np.exp([[2 - 0.15**2, -(0.2**2)]]), rtol=1e-5)
    assert_allclose(masses, [[0.7, 0.3]], atol=1e-6)
    assert_allclose(MULTIMODAL.modes(0).masses, [[0.695, 0.3, 0.005]], atol=1e-6)
    # On the data's scale the mode with less mass has the higher density.
    assert MULTIMODAL.mode() == pytest.approx(locations[0, 1])


@pytest.mark.parametrize("coverage", [0.05, 0.5, 0.99])
def test_hdr_has_coverage_and_equal_endpoint_densities(coverage):
    endpoints = MULTIMODAL.hdr(coverage).ravel()
    assert np.diff(MULTIMODAL.cdf(endpoints))[::2].sum() == pytest.approx(coverage, abs=1e-6)
    assert_allclose(MULTIMODAL.pdf(endpoints), MULTIMODAL.pdf(endpoints[0])[0], rtol=0.01)


def test_rows_with_widely_different_locations_and_scales():
    rng = np.random.default_rng(0)
    means, scales = rng.uniform(-30, 30, 50), 10 ** rng.uniform(-6, 0, 50)
    dist = Warped(Mixture(1.0, means[:, None], scales[:, None]), SmoothTransform(LogWarp()))
    mean = np.exp(means + scales**2 / 2)
    assert_allclose(dist.mean(), mean, rtol=1e-10)
    assert_allclose(dist.variance(), mean**2 * np.expm1(scales**2), rtol=1e-7)
    assert_allclose(dist.mode(), np.exp(means - scales**2), rtol=1e-6)
    # The closed form of a log-normal's score, at its median.
    score = 2 * mean * (stats.norm.cdf(scales) - stats.norm.cdf(scales / 2**0.5))
    assert_allclose(dist.crps(np.exp(means)), score, rtol=2e-3)
    assert dist[:0].mode().shape == dist[:0].mean().shape == dist[:0].crps(1.0).shape == (0,)


class NarrowStepWarp:
    """The identity plus a narrow step, which creates a mode of low mass and high density at 1."""

    knots = 1 + 1e-5 * np.arange(-6.0, 7)

    def forward(self, x):
        step = stats.norm(1, 1e-5)
        return x + 1e-3 * step.cdf(x), np.log1p(1e-3 * step.pdf(x))

    def inverse(self, z):
        x = np.r_[-1e3, 1 + 1e-5 * np.linspace(-9, 9, 2001), 1e3]
        return np.interp(z, self.forward(x)[0], x)


def test_mode_between_quadrature_nodes_is_found_from_warp_knots():
    dist = Warped(Mixture(1.0, [[0.0], [-3.0]], 1.1), SmoothTransform(NarrowStepWarp()))
    assert_allclose(dist.mode(), [1, -3], atol=1e-6)
