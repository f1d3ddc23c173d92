"""Tests of the expected margin of a Gaussian mixture."""

import pickle

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mdnreg._gmcm.mixture_margin import MixtureMargin

# Weights, means and scales.
KERNELS = [0.3, 0.7, 0.0], [-2.0, 3.0, 0.0], [0.5, 1.5, 9.0]


@pytest.mark.parametrize("x", [-1e7, -300.0, -9.0, 0.1, 3.0, 20.0, 500.0])
def test_forward_and_inverse_match_mpmath(x):
    margin, side = MixtureMargin(*KERNELS), 1 if x < 3 else -1
    z, log_derivative = margin.forward(np.array(x))
    with mpmath.workdps(50):
        kernels = list(zip(*KERNELS, strict=True))
        tail = sum(w * mpmath.ncdf(side * (mpmath.mpf(x) - m) / s) for w, m, s in kernels)
        expected = mpmath.findroot(lambda t: mpmath.log(mpmath.ncdf(side * t) / tail), float(z))
        derivative = sum(w * mpmath.npdf(x, m, s) for w, m, s in kernels) / mpmath.npdf(expected)
    assert_allclose(z, float(expected), rtol=1e-11)
    assert_allclose(log_derivative, float(mpmath.log(derivative)), atol=1e-6)
    assert_allclose(margin.inverse(z), x, rtol=1e-10)


def test_pickled_margin_handles_non_finite_values():
    margin = MixtureMargin(*KERNELS)
    margin, special = pickle.loads(pickle.dumps(margin)), np.array([[-np.inf, np.nan, np.inf]])
    z, log_derivative = margin.forward(special)
    assert_array_equal(z, special, strict=True)
    assert_array_equal(log_derivative, [[-np.inf, np.nan, -np.inf]])
    assert_array_equal(margin.inverse(special), special, strict=True)
    assert (np.diff(margin.knots) > 0).all()
