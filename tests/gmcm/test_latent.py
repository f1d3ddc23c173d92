import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, ndtr, softmax
from scipy.stats import kstest, multivariate_normal, norm

from mdnreg._gmcm.latent import LatentMixture
from support import copula_oracles as oracles


@pytest.fixture
def mixture():
    """A new mixture for each test, since it caches the tables of the first instruction set."""
    return oracles.make_random_mixture(np.random.default_rng(0), 3, 4)


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize(("n_components", "d"), [(1, 2), (3, 4), (7, 9)])
def test_density_and_responsibilities_with_missing_values(n_components, d):
    rng = np.random.default_rng(d)
    mixture = oracles.make_random_mixture(rng, n_components, d)
    z = 2 * rng.normal(size=(250, d))
    z[:20][rng.random((20, d)) < 0.4] = z[0] = np.nan
    expected = oracles.compute_log_density(*mixture.parameters, z)
    assert_allclose(mixture.compute_log_density(z, 1), expected, atol=1e-9)
    assert mixture.compute_log_density(z, 1)[0] == 0
    terms = oracles.compute_log_terms(
        *mixture.parameters, oracles.compute_latent_points(*mixture.parameters, z)
    )
    assert_allclose(mixture.compute_responsibilities(z, 1), softmax(terms.T, axis=1), atol=1e-9)


@pytest.mark.usefixtures("each_instruction_set")
def test_extreme_normal_scores(mixture):
    z = np.random.default_rng(0).normal(size=(60, 4)) * np.geomspace(5, 1e4, 60)[:, None]
    expected = oracles.compute_log_density(*mixture.parameters, z)
    assert_allclose(mixture.compute_log_density(z, 1), expected, rtol=1e-9)
    assert np.isfinite(mixture.compute_log_density(z * 1e300, 1)).all()
    assert_allclose(mixture.compute_responsibilities(z * 1e300, 1).sum(axis=1), 1)


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("n_copies", [1, 200])
def test_normal_score_round_trip(mixture, n_copies):
    magnitudes = [*np.geomspace(1e-2, 1e4, 40), 30.0, 1e8, 1e10, 1e200, np.inf]
    z = np.tile([*magnitudes, 0.0, np.nan, *np.negative(magnitudes)], (n_copies, 1))
    assert_allclose(
        mixture.latent_to_scores(1, mixture.scores_to_latent(1, z)), z, rtol=1e-11, atol=1e-13
    )
    assert mixture.scores_to_latent(0, np.empty((0, 3))).shape == (0, 3)


def test_density_is_independent_of_thread_count_and_batch_size(mixture):
    z = mixture.sample(70_000, np.random.default_rng(0))
    single_threaded = mixture.compute_log_density(z, 1)
    assert_array_equal(mixture.compute_log_density(z, 3), single_threaded)
    assert_allclose(mixture.compute_log_density(z[:5], 1), single_threaded[:5], atol=1e-11)
    assert min(kstest(column, "norm").pvalue for column in z[:10_000].T) > 1e-3


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("min_scale", [1.0, 1e-4])
def test_tables_between_distant_components(min_scale):
    scales = np.array([1.0, min_scale, 0.3])[:, None, None]
    mixture = LatentMixture([0.5, 0.3, 0.2], [[0.0], [9.0], [-30.0]], scales**2)
    z = np.linspace(-6, 6, 5003)
    y, log_densities = mixture.map_margin(0, z)
    terms = oracles.compute_log_terms(*mixture.parameters, y[:, None])
    assert_allclose(ndtr((y - mixture.means) / scales[:, 0]).T @ mixture.weights, ndtr(z), 1e-10)
    assert_allclose(log_densities, logsumexp(terms, axis=0), atol=1e-9)
    assert_allclose(mixture.map_margin(0, y, to_scores=True), [z, log_densities], atol=1e-9)


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("missing_fraction", [0.0, 0.1, 0.9])
def test_conditionals_and_labels_with_missing_values(missing_fraction):
    rng = np.random.default_rng(0)
    mixture, y = oracles.make_random_mixture(rng, 9, 5), rng.normal(size=(200, 5))
    y[rng.random(y.shape) < missing_fraction] = np.nan
    terms, labels = oracles.compute_log_terms(*mixture.parameters, y), np.empty(200, np.intp)
    mixture.evaluator.predict_component(y.T.copy(), labels)
    assert_array_equal(labels, terms.argmax(axis=0))
    weights, means, scales = np.empty((3, 9, 200))
    mixture.evaluator.compute_conditional(y.T.copy(), 2, weights, means, scales)
    y[:, 2] = np.nan
    marginal_terms = oracles.compute_log_terms(*mixture.parameters, y)
    y[:, 2] = rng.normal(size=200)
    joint_terms = oracles.compute_log_terms(*mixture.parameters, y)
    assert_allclose(weights, softmax(marginal_terms, axis=0), atol=1e-12)
    assert_allclose(norm.logpdf(y[:, 2], means, scales), joint_terms - marginal_terms, atol=1e-10)


def test_missing_values_in_nearly_identical_columns():
    covariance = np.full((3, 3), 1 - 1e-13) + 1e-13 * np.eye(3)
    covariance[0, 1:] = covariance[1:, 0] = 0.5
    mixture = LatentMixture([1.0], np.zeros((1, 3)), covariance[None])
    y = np.array([[0.3, np.nan, np.nan], [0.3, 1.0, np.nan], [np.nan, np.nan, -2.0]])
    assert_allclose(
        mixture.evaluate_mixture(y.T)[1],
        oracles.compute_log_terms(*mixture.parameters, y)[0],
        atol=1e-8,
    )


def test_samples_are_independent_of_thread_count_and_pickling(mixture):
    single_threaded = mixture.sample(40_000, np.random.default_rng(0), 1)
    unpickled = pickle.loads(pickle.dumps(mixture))
    assert_array_equal(unpickled.sample(40_000, np.random.default_rng(0), 3), single_threaded)
    assert len(np.unique(single_threaded[:, 0])) == len(single_threaded)


def test_standardizing_margins_preserves_the_copula(mixture):
    z, standardized = (
        np.random.default_rng(0).normal(size=(50, 4)),
        mixture.standardize_margins().sort_by_weight(),
    )
    assert_allclose(
        standardized.compute_log_density(z, 1), mixture.compute_log_density(z, 1), atol=1e-10
    )
    assert_allclose(
        [standardized.get_margin(2).mean(), standardized.get_margin(2).variance()],
        [[0], [1]],
        atol=1e-14,
    )


def test_gaussian_copula_parameter_count():
    assert LatentMixture(np.ones(1), np.zeros((1, 5)), np.eye(5)[None]).n_parameters == 10


@pytest.mark.usefixtures("each_instruction_set")
def test_cdf_matches_the_empirical_cdf(mixture):
    rng = np.random.default_rng(0)
    samples, z = mixture.sample(100_000, rng), rng.normal(1, 1, (12, 4))
    z[0, 1:] = z[1, 0] = z[2] = np.nan
    z[3, 0], z[4, 0] = np.inf, -np.inf
    cdf = mixture.compute_cdf(z, rng)
    assert_allclose(cdf, (~(samples[:, None] > z)).all(axis=2).mean(axis=0), atol=0.006)
    assert_allclose(cdf[[0, 2, 4]], [ndtr(z[0, 0]), 1, 0], atol=1e-12)


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("rho", [-0.999999, -0.6, 0.0, 0.3, 0.95, 0.999999])
def test_bivariate_normal_cdf(rho):
    limits = np.vstack([np.random.default_rng(0).normal(0, 2, (20, 2)), [[0, 0], [1, 1.001]]])
    correlation = np.array([[1, rho], [rho, 1]])
    expected = multivariate_normal(cov=correlation).cdf(limits)
    normal = LatentMixture(np.ones(1), np.zeros((1, 2)), correlation[None])
    assert_allclose(normal.compute_cdf(limits, np.random.default_rng(0)), expected, atol=1e-12)
