import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax

from mdnreg._gmcm.fitting.em import run_em
from mdnreg._gmcm.fitting.likelihood import BlockLikelihood, SortedLikelihood
from mdnreg._gmcm.fitting.maximization import Objective
from mdnreg._gmcm.fitting.reproducibility import compute_penalized_loss
from mdnreg._gmcm.missing_patterns import MissingPatternBatch
from mdnreg._utils.parallel import Workers, start_workers
from support import copula_oracles as oracles

pytestmark = pytest.mark.usefixtures("each_instruction_set")
parametrize_likelihood_classes = pytest.mark.parametrize(
    "likelihood_class", [SortedLikelihood, BlockLikelihood]
)


def compute_central_differences(function, x, step=1e-6):
    return [
        (function(x + offset)[0] - function(x - offset)[0]) / (2 * step)
        for offset in step * np.eye(len(x))
    ]


@pytest.mark.parametrize(
    ("n", "n_components", "d", "separation"), [(20, 2, 2, 1), (900, 3, 3, 2), (900, 2, 2, 9)]
)
@parametrize_likelihood_classes
def test_value_and_gradient(likelihood_class, n, n_components, d, separation):
    rng = np.random.default_rng(n)
    mixture = oracles.make_random_mixture(rng, n_components, d, separation)
    z, sample_weight = mixture.sample(n, rng), 3 * rng.random(n)
    z[: n // 3] = z[: n // 3].round(1)
    z[rng.random(z.shape) < 0.1] = np.nan
    z[0, 0], sample_weight[1] = -12.0, 0.0
    likelihood = likelihood_class(
        MissingPatternBatch.from_columns(z.T, sample_weight), Workers(), tolerance=1e-10
    )
    expected = sample_weight @ oracles.compute_log_density(*mixture.parameters, z)
    assert_allclose(likelihood(mixture.parameters)[0], expected, atol=1e-6)
    objective = Objective(likelihood, mixture)
    x = 0.02 * rng.normal(size=len(objective.coordinate_scales))
    assert_allclose(
        objective(x)[1], compute_central_differences(objective, x), rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize(("n_components", "d"), [(2, 6), (9, 5)])
def test_per_row_missing_patterns_match_long_runs(n_components, d):
    rng = np.random.default_rng(0)
    mixture, y = oracles.make_random_mixture(rng, n_components, d), rng.normal(size=(d, 40))
    y[1:][rng.random((d - 1, 40)) < 0.4] = np.nan
    results = []
    for n_copies in 1, 30:
        points = MissingPatternBatch.from_columns(
            y.repeat(n_copies, axis=1), np.full(40 * n_copies, 1 / n_copies)
        )
        y_gradient = np.zeros_like(points.values)
        value, gradient = points.compute_log_likelihood(mixture.parameters, Workers(), y_gradient)
        results.append(np.r_[value, gradient.flat, y_gradient[:, ::n_copies].ravel() * n_copies])
    assert_allclose(*results, atol=1e-8)
    assert_allclose(
        value, logsumexp(oracles.compute_log_terms(*mixture.parameters, y.T), axis=0).sum()
    )


def test_gradient_of_the_idr_loss():
    z = np.random.default_rng(0).normal(size=(300, 3))
    likelihood = SortedLikelihood(
        MissingPatternBatch.from_columns(z.T, np.ones(300)), Workers(), tolerance=1e-10
    )
    x = np.array([0.8, 0.5, -0.2, 0.7])
    expected = compute_central_differences(lambda x: compute_penalized_loss(likelihood, x), x)
    assert_allclose(compute_penalized_loss(likelihood, x)[1], expected, atol=1e-7)


@parametrize_likelihood_classes
def test_interpolation_is_accurate_and_independent_of_thread_count(likelihood_class):
    rng = np.random.default_rng(0)
    mixture = oracles.make_random_mixture(rng, 8, 5, separation=4)
    z = mixture.sample(20_000, rng)
    points = MissingPatternBatch.from_columns(z.T, np.ones(len(z)))
    value, gradient = likelihood_class(points, Workers())(mixture.parameters)
    assert_allclose(value, mixture.compute_log_density(z, 1).sum(), atol=1e-7 * len(z), rtol=0)
    with start_workers(3) as workers:
        threaded = likelihood_class(points, workers)(mixture.parameters)
    assert threaded[0] == value
    assert_array_equal(threaded[1], gradient)


def test_em_step_with_missing_values():
    rng = np.random.default_rng(0)
    start = oracles.make_random_mixture(rng, 2, 3, separation=0.5)
    y, min_variances = rng.normal(size=(400, 3)), np.array([0.0, 0.1, 0.2])
    y[:100, 2] = np.nan
    fit = run_em(
        MissingPatternBatch.from_columns(y.T, np.ones(400)), start, min_variances, 1, 0.0, Workers()
    ).latent
    for k, responsibilities in enumerate(
        softmax(oracles.compute_log_terms(*start.parameters, y), axis=0)
    ):
        mean, covariance, count = start.means[k], start.covariances[k], responsibilities.sum()
        coefficients, imputed = np.linalg.solve(covariance[:2, :2], covariance[:2, 2]), y.copy()
        imputed[:100, 2] = mean[2] + (y[:100, :2] - mean[:2]) @ coefficients
        expected = np.cov(imputed.T, aweights=responsibilities, bias=True)
        expected[2, 2] += (
            responsibilities[:100].sum()
            / count
            * (covariance[2, 2] - coefficients @ covariance[:2, 2])
        )
        expected += np.diag((0.5 * expected.diagonal() + 0.01) / count + min_variances)
        assert_allclose(fit.weights[k], count / 400, rtol=1e-3)
        assert_allclose(fit.means[k], responsibilities @ imputed / count)
        assert_allclose(fit.covariances[k], expected, rtol=1e-5)
