"""Rosenblatt transforms and the conditionals of every entry, against `conditional` and samples."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from mdnreg import GMCM
from mdnreg._gmcm import entry_conditionals
from mdnreg._gmcm.entry_conditionals import compute_quantile_residuals
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._gmcm.model import create_joint_model
from mdnreg._gmcm.rosenblatt import apply_rosenblatt, invert_rosenblatt
from mdnreg._margins import ScipyMargin


def make_clusters(n, d, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, d)) + rng.normal(size=(n, 1)) + 4 * rng.integers(2, size=(n, 1))


def mask_values(X, fraction=0.3):
    return np.where(np.random.default_rng(1).random(X.shape) < fraction, np.nan, X)


def assert_independent_uniforms(u):
    assert max(stats.kstest(column, "uniform").statistic for column in u.T) < 0.03
    assert_allclose(np.corrcoef(u.T), np.eye(u.shape[1]), atol=0.05)


def compute_conditional_cdfs(model, X, is_sequential=False):
    """Return the midpoints of the jumps, with one conditioning for each column."""
    out, columns = np.full(X.shape, np.nan), np.arange(X.shape[1])
    for j in columns:
        rows = X[is_observed := ~np.isnan(X[:, j])]
        others = np.where(is_sequential & (columns > j), np.nan, rows)
        distribution = model.compute_conditional(others, int(j), 1)
        out[is_observed, j] = distribution.cdf(rows[:, j]) - distribution.pmf(rows[:, j]) / 2
    return out


@pytest.fixture(scope="module")
def continuous():
    return GMCM(2, random_state=0).fit(np.exp(make_clusters(800, 4) / 3))


@pytest.fixture(scope="module")
def constrained():
    z = make_clusters(800, 4)
    X = np.c_[np.maximum(z[:, 0], 0), z[:, 1], np.digitize(z[:, 2], [0, 2, 4]), z[:, 3]]
    return GMCM(2, random_state=0).fit(X)


@pytest.fixture(scope="module")
def with_levels():
    covariances = np.array([[[1, 0, 0.5], [0, 1, 0], [0.5, 0, 1]], np.diag([0.5, 1, 2])])
    levels = {1: np.array([[0.7, 0.2, 0.1], [0.05, 0.15, 0.8]])}
    means = np.array([[-1.0, 0, 0], [1.5, 0, 1]])
    margin = ScipyMargin.from_distribution(stats.uniform(), np.array([0.2, 0.7]), np.ones(2))
    latent = LatentMixture(np.array([0.6, 0.4]), means, covariances, levels)
    return create_joint_model([margin] * 3, latent)


@pytest.fixture(params=["continuous", "with_levels"])
def point_model(request):
    """A model whose observations are all points."""
    model = request.getfixturevalue(request.param)
    return getattr(model, "_model", model)


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_rosenblatt_matches_sequential_conditionals(point_model, missing_fraction):
    rng = np.random.default_rng(0)
    X = mask_values(point_model.sample(200, rng), missing_fraction)
    u = apply_rosenblatt(point_model, X, rng, 1)
    assert_allclose(u, compute_conditional_cdfs(point_model, X, True), atol=1e-8)
    assert_allclose(invert_rosenblatt(point_model, u, 1), X, rtol=1e-6)


@pytest.mark.parametrize("name", ["continuous", "constrained"])
def test_rosenblatt_gives_independent_uniforms_and_is_invertible(request, name):
    model = request.getfixturevalue(name)
    X = model.inverse_rosenblatt(np.random.default_rng(0).random((5000, 4)))
    assert_allclose(np.corrcoef(X.T), np.corrcoef(model.sample(5000, rng=0).T), atol=0.04)
    u = model.rosenblatt(X)
    assert_independent_uniforms(u)
    assert_allclose(model.inverse_rosenblatt(u), X, rtol=1e-6, atol=1e-9)


def test_rosenblatt_round_trip_of_a_frame():
    z = make_clusters(300, 3)
    region = np.array(["west", "north", "east"])[np.digitize(z[:, 0], [0, 3])]
    frame = pd.DataFrame({"region": region, "owner": z[:, 1] > 2, "income": z[:, 2]})
    model = GMCM(2, random_state=0).fit(frame)
    pd.testing.assert_frame_equal(model.inverse_rosenblatt(model.rosenblatt(frame)), frame)
    # A category's cdf is small if its level is improbable.
    rows = frame[:2].assign(region=["west", "east"], owner=True, income=6.0)
    improbable, probable = model.conditional_cdf(rows)[:, 0]
    assert improbable < 0.05 < 0.4 < probable


def test_inverse_rosenblatt_checks_probabilities(continuous):
    with pytest.raises(ValueError, match=r"X\[0, 1\]=1.5"):
        continuous.inverse_rosenblatt([[0.5, 1.5, 0.5, 0.5]])
    assert not np.isnan(continuous.inverse_rosenblatt([[0, 1, 0.5, 1], [1, 0, 0, 0]])).any()


@pytest.mark.usefixtures("each_instruction_set")
def test_residuals_match_one_conditional_for_each_column(point_model):
    model = replace(point_model, latent=replace(point_model.latent))
    X = mask_values(model.sample(200, np.random.default_rng(0)))
    cdfs = special.ndtr(compute_quantile_residuals(model, X, [], 1))
    assert_allclose(cdfs, compute_conditional_cdfs(model, X), atol=1e-8)


def test_conditional_cdf_with_intervals(constrained):
    X = mask_values(constrained.sample(300, rng=0), 0.1)
    # Both match the moments of each interval, but with different columns left out.
    expected = compute_conditional_cdfs(constrained._model, X)
    assert_allclose(constrained.conditional_cdf(X), expected, atol=0.03)


def test_residuals_of_discrete_columns_in_distant_components():
    rng = np.random.default_rng(0)
    trend = rng.integers(35, size=600)
    X = np.c_[np.abs(trend - 12) * 9 + trend % 3, trend, rng.poisson(1 + trend / 5)]
    model = GMCM(4, discrete=True, random_state=0).fit(X)
    assert np.mean(np.abs(model.quantile_residuals(model.sample(1000, rng=0))) > 3) < 0.01


def test_largest_residual_is_the_altered_column():
    X = make_clusters(1030, 30)
    model, rows = GMCM(2, random_state=0).fit(X[:1000]), X[1000:]
    rows[range(30), range(30)] += np.where(rows.mean(axis=1) > 2, -7, 7)
    assert_array_equal(np.abs(model.quantile_residuals(rows)).argmax(axis=1), range(30))


@pytest.mark.parametrize("name", ["continuous", "constrained", "with_levels"])
def test_imputation_by_row_matches_conditional_medians(request, monkeypatch, name):
    monkeypatch.setattr(entry_conditionals, "MAX_COLUMNWISE_COLUMNS", 0)
    model = request.getfixturevalue(name)
    model = getattr(model, "_model", model)
    X = mask_values(model.sample(200, np.random.default_rng(0)))
    medians = [model.compute_conditional(X, j, 1).median() for j in range(X.shape[1])]
    expected = np.where(np.isnan(X), np.transpose(medians), X)
    assert_allclose(model.impute_missing(X, 1), expected, atol=1e-7)
