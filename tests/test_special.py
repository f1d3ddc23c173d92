import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import log_softmax, logsumexp, softmax

from mdnreg import special
from support.copula_oracles import compute_exact_tail
from tests import fixed_kernel_oracles as oracles

PROBLEM = oracles.make_random_problem(20, 3, 2)
WEIGHTS, BASIS, DENSITIES, _ = PROBLEM


def test_tables_match_scipy():
    y, means, widths = np.linspace(-400, 400, 11), np.array([10.0, 350.0]), np.array([2.0, 30.0])
    assert_allclose(
        special.gaussian_log_kernels(y, means, widths), stats.norm.logpdf(y[:, None], means, widths)
    )
    expected = stats.vonmises.logpdf(np.radians(y[:, None] - means), widths) + np.log(np.pi / 180)
    assert_allclose(special.circular_log_kernels(y, means, widths, period=360), expected)


def test_posteriors_work_in_log_space():
    rng = np.random.default_rng(0)
    logits, log_kernels = 500 * rng.normal(size=(2, 300, 4))
    log_joint = log_softmax(logits, axis=1) + log_kernels
    original_logits = logits.copy()
    posteriors, log_density = special.posteriors(logits, log_kernels)
    assert_allclose(posteriors, softmax(log_joint, axis=1), atol=1e-12)
    assert_allclose(log_density, logsumexp(log_joint, axis=1), atol=1e-11)
    assert_array_equal(logits, original_logits)


@pytest.mark.parametrize(
    "convert_layout",
    [np.ascontiguousarray, np.asfortranarray, lambda a: np.asfortranarray(a[:, ::-1])[:, ::-1]],
)
def test_threaded_block_sums_match_the_dense_result(convert_layout):
    weights, basis, densities, sample_weight = problem = oracles.make_random_problem(30_000, 20, 8)
    arguments = weights, convert_layout(basis), convert_layout(densities), sample_weight
    loss, gradient = special.loss_and_gradient(*arguments, n_threads=3)
    expected_loss, expected_gradient = oracles.compute_loss_and_gradient(*problem)
    assert loss == pytest.approx(expected_loss, rel=1e-13)
    assert_allclose(gradient, expected_gradient, atol=1e-11)
    assert_array_equal(gradient, special.loss_and_gradient(*arguments, n_threads=1)[1])
    product = special.hessian_product(*arguments[:3], weights, sample_weight)
    assert_allclose(
        special.block_hessian(*arguments) @ weights.ravel(), product.ravel(), atol=1e-10
    )


def test_block_hessian_matches_dense_numpy():
    assert_allclose(special.block_hessian(*PROBLEM), oracles.compute_hessian(*PROBLEM), atol=1e-14)


def test_gamma_of_a_tiny_hessian_ignores_the_callers_errstate():
    with np.errstate(all="raise"):
        assert special.effective_parameters([[1e-305]], 1e-300) == pytest.approx(1e-5, rel=1e-4)


def test_gamma_with_biases_is_the_trace_formula():
    root = np.random.default_rng(0).normal(size=(8, 5))
    hessian, biases = root @ root.T, np.arange(8) % 4 == 0
    covariance = np.linalg.inv(hessian + np.diag(np.where(biases, 0.01, 0.7)))
    expected = np.sum(1 - 0.7 * np.diag(covariance)[~biases])
    assert special.effective_parameters(hessian, 0.7, biases) == pytest.approx(expected)
    assert special.effective_parameters(hessian, 0.7, [0, 4]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (special.gaussian_log_kernels, ([0], [0, 1], [1, 1, 1]), "scales has shape"),
        (special.gaussian_log_kernels, ([0], [0], 0), "scales must be positive"),
        (special.gaussian_log_kernels, ([np.nan], [0], 1), "y contains NaN"),
        (special.gaussian_log_kernels, ([], [0], 1), "y has shape"),
        (special.gaussian_log_kernels, (["1"], [0], 1), "y must be an array of real numbers"),
        (special.circular_log_kernels, ([0], [0], -1), "concentrations must be non-negative"),
        (special.circular_log_kernels, ([0], [0], 1, 0), "period must be positive"),
        (special.posteriors, ([[0, 0]], [[0]]), "log_kernels has shape"),
        (special.posteriors, ([[0]], [[-np.inf]]), "a finite value in each row"),
        (special.loss_and_gradient, (WEIGHTS, BASIS[:, :1], DENSITIES), "basis has shape"),
        (special.loss_and_gradient, (WEIGHTS, BASIS, DENSITIES[1:]), "densities has shape"),
        (special.loss_and_gradient, (WEIGHTS, BASIS, np.log(DENSITIES)), "not their logarithms"),
        (special.loss_and_gradient, (WEIGHTS, BASIS, 0 * DENSITIES), "row of zeros"),
        (special.loss_and_gradient, (WEIGHTS, BASIS * np.nan, DENSITIES), "NaN"),
        (
            special.loss_and_gradient,
            (WEIGHTS, BASIS, DENSITIES, -np.ones(20)),
            "sample_weight must be non-negative",
        ),
        (special.block_hessian, (WEIGHTS, BASIS * np.nan, DENSITIES), "NaN"),
        (special.block_hessian, (WEIGHTS, BASIS, DENSITIES * np.inf), "infinity"),
        (special.block_hessian, (np.ones((2000, 2000)), *np.ones((2, 1, 2000))), "GB of memory"),
        (special.hessian_product, (WEIGHTS, BASIS, DENSITIES, WEIGHTS.T), "direction has shape"),
        (special.effective_parameters, ([[1, 2], [0, 1]], 1), "symmetric"),
        (special.effective_parameters, (1e200 * np.eye(2), 1), "no entry beyond 1e100"),
        (special.effective_parameters, (np.eye(2), 0), "alpha must be positive"),
        (special.effective_parameters, (np.eye(2), 1, [2]), "biases must index"),
    ],
)
def test_invalid_input_raises_an_error_that_names_it(function, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(*arguments)


@pytest.mark.parametrize("padding", [0, 10_000], ids=["root search", "quantile table"])
@pytest.mark.parametrize("seed", range(4))
def test_mixture_quantiles_match_mpmath(seed, padding):
    rng = np.random.default_rng(seed)
    weights = np.array([1e-6, 1e-3, 0.3, 0.7 - 1e-3 - 1e-6])
    mixture = weights, 10.0**seed * rng.normal(size=4), np.exp(2 * rng.normal(size=4))
    u = [*np.geomspace(1e-300, 1e-9, 12), 1e-6, 1e-3, 0.3, *rng.random(8), 1 - 1e-6, 1 - 1e-15]
    y = special.mixture_icdf(u + [0.5] * padding, *mixture)[: len(u)]
    with mp.workdps(40):
        for level, point, cdf in zip(u, y, special.mixture_cdf(y, *mixture), strict=True):
            side, expected_tail = (1, level) if level < 0.5 else (-1, 1 - level)
            step = 2 * side * abs(np.spacing(point))
            low, tail, high = (
                compute_exact_tail(point + k * step, *mixture, side) for k in (-1, 0, 1)
            )
            assert abs(tail / expected_tail - 1) <= 1e-11 or low <= expected_tail <= high
            assert abs(cdf / compute_exact_tail(point, *mixture, 1) - 1) <= 1e-11


def test_mixture_functions_keep_shapes():
    mixture = [0.7, 0.3], [-2.0, 3.0], [0.5, 1.0]
    assert special.mixture_icdf(np.full((2, 3), 0.5), *mixture).shape == (2, 3)
    assert special.mixture_cdf(0.0, *mixture).shape == ()
    assert_allclose(special.mixture_icdf(0.5, [1.0], [[1.0], [2.0]], [1.0]), [1, 2])
    with pytest.raises(ValueError, match="u must lie in"):
        special.mixture_icdf(1.5, *mixture)


@pytest.mark.parametrize("seed", range(12))
def test_tabulated_quantiles_invert_the_cdf(core, seed):
    rng = np.random.default_rng(seed)
    weights = 10 ** rng.uniform(-6 if seed % 2 else -1, 0, (1, 4))
    means = 10.0 ** (seed % 3) * rng.normal(size=(1, 4))
    mixture = weights / weights.sum(), means, np.exp(rng.normal(size=(1, 4))), 0.0
    u = np.concatenate([rng.random(9000), 10 ** rng.uniform(-9, 0, 3001), [0.5, 0, 1]])[:, None]
    y, lower_tail, upper_tail = np.empty((3, *u.shape))
    core("mixture1d").icdf(*mixture, u, y)
    core("mixture1d").cdf(*mixture, y[:-2], lower_tail[:-2])
    core("mixture1d").ccdf(*mixture, y[:-2], upper_tail[:-2])
    assert_allclose(
        np.where(u < 0.5, lower_tail, upper_tail)[:-2], np.minimum(u, 1 - u)[:-2], rtol=2e-12
    )
    assert_array_equal(y[-2:, 0], [-np.inf, np.inf])
