"""The standard normal's distribution functions, against mpmath and SciPy."""

import mpmath as mp
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import ndtri
from scipy.stats import multivariate_normal, qmc


def test_normal_scores_match_scipy(core):
    lower_tail = np.geomspace(5e-324, 0.5, 999)
    u = np.r_[lower_tail, 1 - lower_tail, np.linspace(0, 1, 1001), np.nan][None]
    z = np.empty_like(u)
    core("copula").to_normal_scores(u, 0.0, 1.0, z)
    assert_allclose(z, ndtri(u), rtol=2e-15, atol=1e-15)


def test_uniforms_match_mpmath(core):
    z = np.linspace(-37, 9, 300)[None]
    expected, u = [float(mp.ncdf(score)) for score in z[0]], np.empty_like(z)
    core("copula").to_uniforms(z.copy(), 0.0, 1.0, u)
    # The term in z * z bounds the error from rounding that square.
    assert (np.abs(u / expected - 1) < 1e-15 * (2 + z * z / 4)).all()
    core("copula").to_uniforms(np.array([[-np.inf, np.nan, np.inf]]), 0.0, 1.0, u[:, :3])
    assert_array_equal(u[0, :3], [0, np.nan, 1])


def test_multivariate_cdf_matches_scipy(core):
    rng = np.random.default_rng(0)
    correlation, limits = np.corrcoef(rng.normal(size=(4, 8))), rng.normal(size=(4, 6))
    limits[1:3, 0] = 40.0
    draws, out = qmc.Sobol(3, rng=rng).random(2048).T.copy(), np.zeros(6)
    core("copula").TiltedOrthant(correlation, draws).add_cdf(limits, 0.5, out)
    assert_allclose(2 * out, multivariate_normal(cov=correlation).cdf(limits.T), atol=1e-4)
