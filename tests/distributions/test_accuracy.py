"""Accuracy of every instruction set against mpmath, from the center to the far tails."""

from functools import cache
from itertools import pairwise

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from mdnreg.distributions import Mixture

pytestmark = pytest.mark.usefixtures("each_instruction_set")

LINEAR_PARAMETERS = {
    "standard": ([1.0], [0.0], [1.0]),
    "low-weight broad kernel": ([1 - 1e-6, 1e-6], [0.0, 3.0], [0.01, 100.0]),
    "separated": ([0.001, 0.6, 0.399], [-1e4, 0.0, 50.0], [1.0, 1e-3, 2.0]),
    "offset": ([0.3, 0.7], [1e9, 1e9 + 4], [1.0, 0.5]),
    "tiny": ([0.3, 0.7], [-1e-90, 2e-90], [1e-90, 3e-91]),
    "huge": ([0.3, 0.7], [-1e90, 2e90], [1e90, 3e89]),
}
CONCENTRATIONS = [1e-3, 1.0, 12.0, 40.0, 1e3, 1e8]


def to_float_columns(rows):
    return np.array(rows, dtype=float).T


@cache
@mp.workdps(340)
def make_linear_case(name):
    """Return a mixture, points y, and the log density, log CDF and log CCDF at y."""
    dist = Mixture(*LINEAR_PARAMETERS[name])
    z = np.array([-37.0, -20, -8, -3, -0.7, 0, 0.2, 1.5, 6, 12, 37])
    y = (dist.means.T + dist.scales.T * z).ravel()
    weight_sum = mp.fsum(LINEAR_PARAMETERS[name][0])

    def compute_reference(function, y, side=1):
        kernels = zip(*LINEAR_PARAMETERS[name], strict=True)
        return mp.log(sum(w / weight_sum * function(side * y, side * m, s) for w, m, s in kernels))

    logs = [
        [
            compute_reference(mp.npdf, v),
            compute_reference(mp.ncdf, v),
            compute_reference(mp.ncdf, v, -1),
        ]
        for v in y
    ]
    return dist, y, *to_float_columns(logs)


def integrate_arc(start, stop, concentration):
    """Return the integral of exp(s (cos(2 pi t) - 1)), split at its critical points."""
    critical_points = [t / 2 for t in range(-2, 3) if start < t / 2 < stop]
    integral = 0
    for endpoints in pairwise([start, *critical_points, stop]):
        min_distance, max_distance = sorted(abs(t - mp.nint(t)) for t in endpoints)
        max_cosine = mp.cospi(2 * min_distance)
        # Beyond this, the density has fallen by more than exp(-50).
        max_distance = min(
            max_distance, mp.acos(max(max_cosine - 50 / mp.mpf(concentration), -1)) / (2 * mp.pi)
        )
        # mpmath's tolerance is absolute, so it is given an integral near 1.
        mean = mp.quad(
            lambda x, a=min_distance, b=max_distance, max_cosine=max_cosine: mp.exp(
                concentration * (mp.cospi(2 * (a + (b - a) * x)) - max_cosine)
            ),
            [0, 1],
            method="gauss-legendre",
            maxdegree=5,
        )
        integral += mean * (max_distance - min_distance) * mp.exp(concentration * (max_cosine - 1))
    return integral


@cache
@mp.workdps(40)
def make_circular_case(concentration):
    """Return a circular mixture, points y, and the log density, log CDF and log CCDF at y."""
    weights, means = [1 - 2.0**-20, 2.0**-20], [0.375, 0.96875]
    scale = 1 / (2 * np.pi * concentration**0.5)
    y = (np.array(means)[:, None] + min(scale, 0.009) * np.array([-36, -5, 0.4, 3])).ravel()
    y = np.r_[y, 1e-12, 0.5, 0.875, 1 - 2.0**-40]
    s = 1 / (2 * mp.pi * scale) ** 2
    normalizer = mp.besseli(0, s) * mp.exp(-s)

    def compute_reference(y):
        sums = 0
        for w, m in zip(weights, map(mp.mpf, means), strict=True):
            density = mp.exp(s * (mp.cospi(2 * (y - m)) - 1))
            sums += w * np.array(
                [density, integrate_arc(-m, y - m, s), integrate_arc(y - m, 1 - m, s)]
            )
        density, lower_tail, upper_tail = sums / normalizer
        return [
            mp.log(density),
            mp.log(lower_tail) if lower_tail < 0.5 else mp.log1p(-upper_tail),
            mp.log(upper_tail) if upper_tail < 0.5 else mp.log1p(-lower_tail),
        ]

    return (
        Mixture(weights, means, scale, period=1),
        y,
        *to_float_columns([compute_reference(v) for v in y]),
    )


@pytest.fixture(params=[*LINEAR_PARAMETERS, *CONCENTRATIONS])
def case(request):
    return (make_linear_case if request.param in LINEAR_PARAMETERS else make_circular_case)(
        request.param
    )


def test_density_matches_mpmath(case):
    dist, y, log_density, _, _ = case
    assert_allclose(dist.logpdf(y), log_density, rtol=1e-14, atol=1e-14)
    assert_allclose(dist.pdf(y), np.exp(log_density), rtol=2e-12, atol=1e-307)


def test_tails_match_mpmath(case):
    dist, y, _, lower_tail, upper_tail = case
    # A relative error of one rounding in an exponent of -700 is 1e-13 in the tail.
    # The endpoints of an arc are also rounded, as fractions of the period.
    tolerances = {"rtol": 2e-12 + 1e-15 * (dist.period or 0) / dist.scales.min(), "atol": 1e-306}
    assert_allclose(dist.cdf(y), np.exp(lower_tail), **tolerances)
    assert_allclose(dist.ccdf(y), np.exp(upper_tail), **tolerances)
    assert_allclose(dist.logcdf(y), lower_tail, **tolerances)
    assert_allclose(dist.logccdf(y), upper_tail, **tolerances)


def test_quantiles_invert_mpmath_tails(case):
    dist, y, log_density, lower_tail, upper_tail = case
    for inverse, log_tail in (dist.icdf, lower_tail), (dist.iccdf, upper_tail):
        is_testable = (log_tail > -700) & (log_tail < -1e-3) & (log_tail - log_density < 300)
        # A relative error in the tail moves the quantile by that times tail / density.
        tolerance = 2e-12 * np.exp((log_tail - log_density)[is_testable]) + 4 * np.spacing(
            abs(y[is_testable])
        )
        assert is_testable.any()
        assert (abs(inverse(np.exp(log_tail[is_testable])) - y[is_testable]) <= tolerance).all()


@pytest.mark.parametrize(
    "name", ["standard", "low-weight broad kernel", "separated", "tiny", "huge"]
)
def test_extreme_quantiles_invert_tails(name):
    dist, u = Mixture(*LINEAR_PARAMETERS[name]), [5e-324, 1e-310, 1e-300, 1e-200, 1e-17]
    for side, points in (1, dist.icdf(u)), (-1, dist.iccdf(u)):
        with mp.workdps(30):
            kernels = list(zip(*LINEAR_PARAMETERS[name], strict=True))
            tails = [sum(w * mp.ncdf(side * y, side * m, s) for w, m, s in kernels) for y in points]
            assert_allclose([float(mp.log(tail)) for tail in tails], np.log(u), rtol=1e-12)


@pytest.mark.parametrize("concentration", CONCENTRATIONS)
def test_extreme_circular_quantiles_invert_cdf(concentration):
    dist, u = make_circular_case(concentration)[0], [1e-300, 1e-200, 1e-100, 1e-17]
    assert_allclose(dist.logcdf(dist.icdf(u)), np.log(u), rtol=1e-12)


def test_log_probabilities_are_finite_until_squared_distance_overflows():
    dist, y = Mixture([0.5, 0.5], [0.0, 1.0], [1.0, 2.0]), np.array([1e10, 1e100, 1e154])
    for logs in dist.logpdf(y), dist.logccdf(y), dist.logcdf(-y):
        assert_allclose(logs, -((y / 2) ** 2) / 2, rtol=1e-9)
    assert dist.logpdf(1e300) == dist.logccdf(1e300) == -np.inf
    assert dist.logcdf(1e300) == dist.cdf(-1e300) == 0
    assert_allclose(dist.responsibilities([1e100, 1e300]).sum(axis=1), 1)


def test_circular_kernel_statistics_match_closed_forms():
    concentrations = np.geomspace(1e-3, 1e8, 23)
    dist = Mixture(1.0, 6.2, concentrations[:, None] ** -0.5, period=2 * np.pi)
    with mp.workdps(40):
        lengths = [mp.besseli(1, s) / mp.besseli(0, s) for s in concentrations]
        variances, entropies = to_float_columns(
            [
                [-2 * mp.log(length), mp.log(2 * mp.pi * mp.besseli(0, s)) - s * length]
                for s, length in zip(concentrations, lengths, strict=True)
            ]
        )
    assert_allclose(dist.variance(), variances, rtol=1e-12)
    assert_allclose(dist.entropy(), entropies, atol=1e-9, rtol=0)
    for center in dist.mean(), dist.median(), dist.mode(), dist.modes().locations[:, 0]:
        assert_allclose(center, 6.2, atol=1e-10, rtol=0)
    assert_allclose(dist.hdr(0.9)[:, 0].T, dist.interval(0.9), atol=1e-9, rtol=0)


def test_gaussian_kernel_statistics_match_closed_forms():
    scales = np.geomspace(1e-99, 1e99, 23)
    dist, z = Mixture(1.0, 3 * scales[:, None], scales[:, None]), 1.959963984540054
    for center in dist.mean(), dist.median(), dist.mode(), dist.modes().locations[:, 0]:
        assert_allclose(center, 3 * scales, rtol=1e-13)
    assert_allclose(dist.standard_deviation(), scales, rtol=1e-14)
    assert_allclose(dist.entropy(), np.log(scales * np.sqrt(2 * np.pi * np.e)), atol=1e-10, rtol=0)
    assert_allclose(dist.hdr(0.95)[:, 0], np.outer(scales, [3 - z, 3 + z]), rtol=1e-10)
    assert_allclose(dist.crps(3 * scales), scales * (2**0.5 - 1) / np.pi**0.5, rtol=1e-14)
