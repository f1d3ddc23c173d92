"""Joint tail probabilities, against one-dimensional quadrature and against samples."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from mdnreg import GMCM, GaussianMixtureCopula
from mdnreg._gmcm.latent import LatentMixture


def make_factor_copula(loadings):
    correlation = np.outer(loadings, loadings)
    np.fill_diagonal(correlation, 1)
    return GaussianMixtureCopula([1.0], np.zeros((1, len(loadings))), correlation[None])


def compute_factor_cdf(loadings, u):
    """Integrate over the common factor, given which the columns are independent."""
    factor, step = np.linspace(-30, 30, 6001, retstep=True)
    z = (special.ndtri(u) - np.outer(factor, loadings)) / np.sqrt(1 - loadings**2)
    return step * np.exp(special.logsumexp(stats.norm.logpdf(factor) + special.log_ndtr(z).sum(1)))


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("u", [0.99, 1e-3, 1e-9])
@pytest.mark.parametrize(
    "loadings",
    [np.full(20, 0.5**0.5), np.full(50, 0.5**0.5), np.linspace(-0.6, 0.95, 8), np.r_[0.9, -0.9]],
    ids=["20 columns", "50 columns", "mixed signs", "negative pair"],
)
def test_cdf_and_ccdf_have_a_small_relative_error(loadings, u):
    copula, point = make_factor_copula(loadings), np.full(len(loadings), u)
    expected = compute_factor_cdf(loadings, point)
    assert_allclose([copula.cdf(point), copula.ccdf(1 - point)], expected, rtol=0.02)


def test_nearly_duplicate_columns():
    copula = make_factor_copula(np.array([1 - 1e-10, 1 - 1e-10, 1 - 1e-10, 0]))
    assert_allclose(copula.cdf([[1e-8, 1e-6, 0.5, 0.5]]), 0.5e-8, rtol=1e-3)
    opposite = make_factor_copula(np.array([1 - 1e-10, -1 + 1e-10, 0]))
    assert_allclose(opposite.cdf([[0.1, 0.1, 0.5], [0.7, 0.7, 0.5]]), [0, 0.2], atol=1e-3)


@pytest.mark.parametrize("columns", [[0, 1], [0, 1, 2]])
@pytest.mark.parametrize("is_upper", [False, True])
def test_level_columns_match_samples(columns, is_upper):
    means, covariances = np.array([[-1.0, 0, 0], [1.5, 0, 1]]), np.tile(np.eye(3), (2, 1, 1))
    levels = {1: np.array([[0.7, 0.2, 0.1], [0.05, 0.15, 0.8]])}
    latent = LatentMixture(np.array([0.6, 0.4]), means, covariances, levels)
    latent, rng = latent.select_columns(np.array(columns)), np.random.default_rng(0)
    samples, z = latent.sample(50_000, rng), rng.normal(size=(8, len(columns)))
    z[0, 1] = np.nan
    is_outside = samples[:, None] < z if is_upper else samples[:, None] > z
    expected = (~is_outside.any(axis=2)).mean(axis=0)
    assert_allclose(latent.compute_cdf(z, rng, is_upper=is_upper), expected, atol=0.008)


def test_angles_count_from_zero_and_ccdf_excludes_a_point_mass():
    rng = np.random.default_rng(0)
    rain = np.maximum(rng.normal(size=600), 0)
    X = np.c_[rain, (rng.normal(-10, 30, 600) + 20 * rain) % 360]
    model = GMCM(1, period=[None, 360], random_state=0).fit(X)
    samples = model.sample(50_000, rng=0)[:, None]
    rows = np.array([[0, 20], [1, 340], [0.5, 180], [0, np.nan], [np.nan, 350]])
    assert_allclose(model.cdf(rows), (~(samples > rows).any(axis=2)).mean(axis=0), atol=0.008)
    assert_allclose(model.ccdf(rows), (~(samples <= rows).any(axis=2)).mean(axis=0), atol=0.008)


def test_only_an_ordered_category_has_a_cdf():
    rng = np.random.default_rng(0)
    sizes = pd.Categorical.from_codes(rng.integers(3, size=300), ["S", "M", "L"], ordered=True)
    frame = pd.DataFrame({"size": sizes, "region": rng.choice(["north", "east", "west"], 300)})
    model = GMCM(1, random_state=0).fit(frame)
    for method in model.cdf, model.ccdf:
        with pytest.raises(ValueError, match="column 'region' is categorical"):
            method(frame)
    expected = [np.mean(sizes <= size) for size in sizes[:5]]
    assert_allclose(model.cdf(frame[:5].assign(region=np.nan)), expected, atol=0.02)
