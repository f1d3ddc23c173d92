"""Level columns, against dense NumPy and SciPy."""

import numpy as np
import pytest
from scipy import stats

from mdnreg._gmcm.latent import LatentMixture
from mdnreg._gmcm.level_kernels import LevelKernels
from mdnreg._gmcm.levels import match_level_frequencies
from mdnreg._gmcm.model import create_joint_model
from mdnreg._margins import ScipyMargin

WEIGHTS = np.array([0.6, 0.4])
MEANS = np.array([[-1.0, 0, 0], [1.5, 0, 1]])
COVARIANCES = np.array([[[1, 0, 0.5], [0, 1, 0], [0.5, 0, 1]], np.diag([0.5, 1, 2])])
PROBABILITIES = np.array([[0.7, 0.2, 0.1], [0.05, 0.15, 0.8]])
LATENT = LatentMixture(WEIGHTS, MEANS, COVARIANCES, {1: PROBABILITIES})
EDGES = np.r_[0, (WEIGHTS @ PROBABILITIES).cumsum()]


@pytest.fixture(scope="module")
def model():
    margin = ScipyMargin.from_distribution(stats.uniform(), np.array([0.2, 0.7]), np.ones(2))
    return create_joint_model([margin] * 3, LATENT)


def compute_terms(u):
    """Return each component's term of the copula's density."""
    y = np.column_stack([LATENT.scores_to_latent(j, stats.norm.ppf(u[:, j])) for j in (0, 2)])
    levels = EDGES.searchsorted(u[:, 1]) - 1
    means, covariances = MEANS[:, ::2], COVARIANCES[:, ::2, ::2]
    scales = np.sqrt(covariances.diagonal(0, 1, 2))
    margins = np.einsum("k,knj->nj", WEIGHTS, stats.norm.pdf(y, means[:, None], scales[:, None]))
    joint = [
        stats.multivariate_normal(*pair).pdf(y) for pair in zip(means, covariances, strict=True)
    ]
    ratios = (PROBABILITIES / np.diff(EDGES))[:, levels]
    return WEIGHTS[:, None] * joint * ratios / margins.prod(axis=1)


def test_density_and_responsibilities(model):
    u = np.random.default_rng(0).random((50, 3))
    terms = compute_terms(u)
    np.testing.assert_allclose(model.compute_log_density(u, 1), np.log(terms.sum(0)), atol=1e-9)
    np.testing.assert_allclose(model.compute_responsibilities(u, 1).T, terms / terms.sum(0))
    np.testing.assert_array_equal(model.predict_component(u, 1), terms.argmax(0))


def test_conditional_of_a_level_column(model):
    midpoints = (EDGES[1:] + EDGES[:-1]) / 2
    rows = np.column_stack([np.full(3, 0.6), midpoints, np.full(3, 0.3)])
    expected = compute_terms(rows).sum(0) * np.diff(EDGES)
    expected /= expected.sum()
    np.testing.assert_allclose(model.compute_level_probabilities(rows, 1, 1)[0], expected)
    cdf = model.compute_conditional(rows, 1, 1).cdf(midpoints)
    np.testing.assert_allclose(cdf, expected.cumsum() - expected / 2, atol=1e-9)


@pytest.mark.parametrize("to_scores", [False, True])
def test_level_kernels_equal_the_tabulated_mixture(to_scores):
    kernels = LevelKernels.from_frequencies(np.array([0.9, 1e-4, 0.07, 0.0299]))
    tabulated = LatentMixture(*kernels.parameters)
    values = np.linspace(-3, 3, 201)
    if to_scores:
        values = (kernels.means + values).ravel()
    values = np.r_[values, -60, 90, -np.inf, np.inf, np.nan]
    actual, expected = (
        mixture.map_margin(0, values, to_scores=to_scores) for mixture in (kernels, tabulated)
    )
    np.testing.assert_allclose(actual[0], expected[0], atol=1e-9)
    np.testing.assert_allclose(actual[1][:-3], expected[1][:-3], atol=1e-8)


def test_moments_of_a_column_with_many_levels():
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(np.ones(100), 2)
    latent = LatentMixture(WEIGHTS, MEANS, COVARIANCES, {1: probabilities})
    margin = ScipyMargin.from_distribution(stats.uniform(), np.array([0.2, 0.7]), np.ones(2))
    model, rows = create_joint_model([margin] * 3, latent), rng.random((3, 3))
    widths = WEIGHTS @ probabilities
    expected = model.compute_level_probabilities(rows, 1, 1) @ (widths.cumsum() - widths / 2)
    np.testing.assert_allclose(model.compute_conditional(rows, 1, 1).mean(), expected, atol=1e-6)


def test_conditional_given_a_level(model):
    grid = (np.arange(4000) + 0.5) / 4000
    rows = np.column_stack([grid, np.full(4000, 0.9), np.full(4000, 0.3)])
    densities = compute_terms(rows).sum(0)
    actual = model.compute_conditional(rows[:1], 0, 1).cdf(0.5)
    np.testing.assert_allclose(actual, densities[:2000].sum() / densities.sum(), atol=1e-3)


def test_samples_and_completed_rows_follow_the_density(model):
    rng = np.random.default_rng(0)
    samples = model.sample(40_000, rng, 1)
    assert stats.kstest(samples[:, 1], "uniform").pvalue > 0.01
    masked = np.where(rng.random(samples.shape) < 0.5, np.nan, samples)
    completed = model.complete_rows(masked, rng, 1)
    np.testing.assert_array_equal(completed[masked == masked], masked[masked == masked])
    uniforms = stats.qmc.Sobol(3, rng=0).random(2**14)
    densities = compute_terms(uniforms).sum(0)
    expected = np.cov(uniforms.T, aweights=densities)
    for rows in samples, completed:
        np.testing.assert_allclose(np.cov(rows.T), expected, atol=2e-3)


def test_match_level_frequencies():
    frequencies = np.array([0.5, 0.1, 0.4])
    matched = match_level_frequencies(WEIGHTS, PROBABILITIES, frequencies)
    np.testing.assert_allclose(WEIGHTS @ matched, frequencies, rtol=1e-12)
    np.testing.assert_allclose(matched.sum(axis=1), 1, rtol=1e-12)
    assert matched.min() > 0
    assert np.abs(matched - PROBABILITIES).max() < 0.1
