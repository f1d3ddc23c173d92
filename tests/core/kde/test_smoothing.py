"""Tests of the compiled density estimation loops and splines against NumPy references."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import trapezoid


@pytest.mark.parametrize("is_weighted", [False, True])
def test_linear_binning_matches_hat_functions(core, is_weighted):
    rng = np.random.default_rng(0)
    x, weights, out = np.r_[1, 4, rng.uniform(1, 4, 50)], rng.random(52), np.zeros(7)
    core("kde").bin_linearly(x, weights if is_weighted else None, 1.0, 0.5, out)
    hat_functions = np.maximum(1 - np.abs(x - np.linspace(1, 4, 7)[:, None]) / 0.5, 0)
    assert_allclose(out, hat_functions @ weights if is_weighted else hat_functions.sum(axis=1))


def test_plug_in_time_matches_numerical_integration(core):
    """The oracle integrates squared Hermite functions numerically, with no cosine transform."""
    x = np.random.default_rng(0).normal(250, 15, 40)
    grid = np.linspace(0, 500, 2001)

    def compute_roughness(order, time):
        u = (grid[:, None] - x) / time**0.5
        terms = np.polynomial.HermiteE.basis(order)(u) * stats.norm.pdf(u)
        return trapezoid(terms.mean(axis=1) ** 2, grid) / time ** (order + 1)

    roughness = compute_roughness(7, 60.0)
    for s in range(6, 1, -1):
        constant = (1 + 0.5 ** (s + 0.5)) / 3 * np.prod(np.arange(1, 2 * s, 2)) / (np.pi / 2) ** 0.5
        roughness = compute_roughness(s, (constant / (40 * roughness)) ** (2 / (3 + 2 * s)))
    power = (2 * np.cos(np.pi * np.arange(501)[:, None] * x / 500).mean(axis=1)) ** 2
    assert_allclose(
        core("kde").compute_plug_in_time(power, 40, 60.0), (80 * np.pi**0.5 * roughness) ** -0.4
    )


def test_diffusion_and_diagonal_match_dense_inverse(core):
    pilot, masses, conductances = np.random.default_rng(0).random((3, 20))
    differences = np.diff(np.eye(20), axis=0)
    laplacian = differences.T @ np.diag(conductances[1:]) @ differences
    step = np.diag(pilot) @ np.linalg.inv(np.diag(pilot) + laplacian)
    out, diagonal = np.empty((2, 20))
    core("kde").diffuse_masses(pilot, conductances[1:], masses, out, diagonal)
    assert_allclose(out, step @ step @ masses)
    assert_allclose(diagonal, np.diag(step @ step))


def test_long_diffusion_converges_to_pilot_with_tiny_masses(core):
    pilot, out, diagonal = np.geomspace(1, 1e-100, 20), np.empty(20), np.empty(20)
    core("kde").diffuse_masses(pilot, np.full(19, 1e30), np.ones(20), out, diagonal)
    assert_allclose(out, 20 * pilot / pilot.sum())


def test_one_em_step_matches_reference(core):
    rng = np.random.default_rng(0)
    y, counts, variances, penalties, background = rng.random((5, 16))
    images, counts = np.array([y, -y]), 50 * counts
    kernels = np.array([[0.3, 0.2, 0.5], [0.7, 0.9, 0.3]])

    def compute_terms(kernels):
        weights, means, kernel_variances = kernels.T[:, :, None, None]
        variance_factor = np.exp(-variances / (2 * kernel_variances))
        return weights * stats.norm.pdf(images, means, np.sqrt(kernel_variances)) * variance_factor

    responsibilities = (
        compute_terms(kernels) * counts / (compute_terms(kernels).sum(axis=(0, 1)) + background)
    )
    mass = responsibilities.sum(axis=(1, 2))
    means = (responsibilities * images).sum(axis=(1, 2)) / mass
    squares = (images - means[:, None, None]) ** 2 + variances + penalties / mass[:, None, None]
    expected = np.c_[mass / mass.sum(), means, (responsibilities * squares).sum(axis=(1, 2)) / mass]
    log_likelihood = core("kde").fit_mixture(
        images, counts, variances, penalties, background, kernels, 1, 0.0
    )
    assert_allclose(kernels, expected)
    assert_allclose(
        log_likelihood, counts @ np.log(compute_terms(expected).sum(axis=(0, 1)) + background)
    )


@pytest.mark.parametrize("n_knots", [2, 3, 37])
def test_spline_matches_rational_formula_and_inverts(core, n_knots):
    rng = np.random.default_rng(0)
    knots, scores = rng.exponential(size=(2, n_knots)).cumsum(axis=1)
    derivatives, x = (
        rng.lognormal(0, 2, n_knots),
        np.r_[knots[:-1], rng.uniform(*knots[[0, -1]], 200)],
    )
    k = knots.searchsorted(x, "right") - 1

    def evaluate_spline(x):
        t, secant = (x - knots[k]) / np.diff(knots)[k], (np.diff(scores) / np.diff(knots))[k]
        correction = (derivatives[k] + derivatives[k + 1] - 2 * secant) * t * (1 - t)
        rise = (secant * t * t + derivatives[k] * t * (1 - t)) / (secant + correction)
        return scores[k] + np.diff(scores)[k] * rise

    table = SimpleNamespace(
        standardized_knots=knots,
        normal_scores=scores - 3,
        derivatives=derivatives,
        location=0.0,
        scale=1.0,
        low=-np.inf,
        high=np.inf,
        has_linear_tails=False,
    )
    splines = core("kde").Splines({1: table}, 4.0)
    z, log_derivative, round_trip = np.zeros((3, 2, len(x)))
    splines.forward(np.array([x, x]), z, log_derivative)
    splines.inverse(z, round_trip)
    assert_allclose(z[1] + 3, evaluate_spline(x))
    assert_allclose(np.exp(log_derivative[1]), evaluate_spline(x + 1e-30j).imag * 1e30)
    assert_allclose(round_trip, [0 * x, x])


@pytest.mark.parametrize("n_points", [1, 3000])
def test_fraction_above_matches_direct_count(core, n_points):
    rng = np.random.default_rng(0)
    sorted_values = np.sort(
        np.r_[-np.inf, rng.standard_cauchy(500).round(1), 1e-9 * rng.random(99)]
    )
    points = np.r_[sorted_values[-1], -np.inf, np.inf, sorted_values, rng.standard_cauchy(3000)][
        :n_points
    ]
    expected = (sorted_values > points[:, None]).mean(axis=1)
    core("kde").compute_fraction_above(sorted_values, points)
    assert_allclose(points, expected, atol=1e-15)
