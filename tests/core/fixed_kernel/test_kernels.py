import mpmath as mp
import numpy as np
from numpy.testing import assert_allclose

from support.mpmath_oracles import evaluate_with_mpmath

# An odd length leaves a remainder at every vector width.
N_SAMPLES = 67


def test_gaussian_table_matches_mpmath(core):
    y = np.r_[np.linspace(-5, 5, N_SAMPLES - 3), 1e-300, 1e9, -1e100]
    means, scales = np.array([0, 1.5, -2, 1e9, 3]), np.array([1, 1e-9, 1e9, 0.3, 1e-40])
    table = np.empty((5, N_SAMPLES))
    core("fixed_kernel").gaussian_log_kernels(y, means, scales, table)
    expected = evaluate_with_mpmath(
        lambda y, m, s: -(((y - m) / s) ** 2) / 2 - mp.log(s * mp.sqrt(2 * mp.pi)),
        y,
        means[:, None],
        scales[:, None],
    )
    assert_allclose(table, expected, rtol=1e-15, atol=4e-15)


def test_circular_table_matches_mpmath_at_any_concentration(core):
    concentrations = np.r_[0, 1e-300, np.geomspace(1e-3, 1e4, 40), 11.999, 12, 1e12, 1e300]
    y = np.r_[np.linspace(-0.99, 0.99, N_SAMPLES - 3), 0.25, 0.25 + 2.0**-30, 0.75]
    table = np.empty((len(concentrations), N_SAMPLES))
    means = np.full(len(concentrations), 0.25)
    core("fixed_kernel").circular_log_kernels(y, means, concentrations, 1.0, table)
    log_normalizers = evaluate_with_mpmath(
        lambda s: -mp.log(mp.besseli(0, s) * mp.exp(-s)), concentrations
    )
    versines = evaluate_with_mpmath(lambda t: 2 * mp.sinpi(t) ** 2, y - 0.25)
    expected = log_normalizers[:, None] - concentrations[:, None] * versines
    assert_allclose(table, expected, rtol=4e-15, atol=6e-15)


def test_softmax_matches_mpmath_over_the_whole_range_of_exp(core):
    logits = np.vstack([np.zeros(5 * N_SAMPLES), -np.geomspace(1e-10, 700, 5 * N_SAMPLES)])
    values, log_sums = logits.copy(), np.empty(5 * N_SAMPLES)
    core("fixed_kernel").softmax_columns(values, log_sums)
    assert_allclose(
        values[1], evaluate_with_mpmath(lambda z: 1 / (1 + mp.exp(-z)), logits[1]), rtol=6e-16
    )
    assert_allclose(
        log_sums, evaluate_with_mpmath(lambda z: mp.log1p(mp.exp(z)), logits[1]), atol=3e-16, rtol=0
    )


def test_softmax_handles_huge_and_infinite_logits(core):
    values, log_sums = np.array([[1e300, -1e300, 3.0], [0, -1e300, -np.inf]]), np.empty(3)
    core("fixed_kernel").softmax_columns(values, log_sums)
    assert_allclose(values, [[1, 0.5, 1], [0, 0.5, 0]])
    assert_allclose(log_sums, [1e300, -1e300, 3])
