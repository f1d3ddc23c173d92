"""The equations and orderings that samples and imputations of a `GMCM` satisfy."""

import io
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import ks_2samp

from mdnreg import GMCM, load, save
from mdnreg._data.lattice import infer_lattice
from mdnreg._gmcm import defaults


def fit_model(X, n_components=1):
    return GMCM(n_components, random_state=0).fit(X)


def make_sum_table(n_rows=500, decimals=None):
    parts = np.random.default_rng(0).lognormal(0, 0.7, (n_rows, 3))
    parts = parts if decimals is None else parts.round(decimals)
    return np.c_[parts, parts.sum(axis=1)]


@cache
def fit_sum_model():
    return fit_model(make_sum_table(decimals=2), 2)


def compute_residuals(rows):
    return rows[..., :3].sum(axis=-1) - rows[..., 3]


def assert_margins_match(samples, X):
    for sampled, observed in zip(samples.T, X.T, strict=True):
        # This is the 5% critical value for a sample of the true distribution.
        assert ks_2samp(sampled, observed, method="asymp").statistic < 1.36 / np.sqrt(len(X))


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1e9, 0), (1, 1e6)])
def test_samples_satisfy_a_sum(scale, offset):
    X = make_sum_table()
    samples = (fit_model(scale * X + offset, "auto").sample(3000, rng=0) - offset) / scale
    assert_allclose(compute_residuals(samples), 0, atol=1e-7)
    assert_margins_match(samples, X)


@pytest.mark.parametrize("given", [None, {3: 4.0}, {0: 1.0, 3: 1.2}, {0: 0.5, 1: 2.0}])
def test_sum_holds_with_given_values_and_the_resolution(given):
    samples = fit_sum_model().sample(500, given=given, rng=0)
    assert_allclose(compute_residuals(samples), 0, atol=1e-9)
    assert_array_equal(samples, samples.round(2))
    assert samples.min() >= 0
    for column, value in (given or {}).items():
        assert (samples[:, column] == value).all()


def test_imputations_satisfy_a_sum():
    complete = make_sum_table(decimals=2)
    is_missing = np.random.default_rng(1).random(complete.shape) < 0.4
    X, model = np.where(is_missing, np.nan, complete), fit_sum_model()
    for rows in model.impute(X), *model.impute(X, n_draws=2, rng=0):
        assert_allclose(compute_residuals(rows), 0, atol=1e-9)
        assert_array_equal(rows[~is_missing], complete[~is_missing])


@pytest.mark.parametrize("given", [[1, 1, 1, 4], {0: 3.0, 3: 2.0}])
def test_contradicting_condition_names_the_constraint(given):
    with pytest.raises(ValueError, match=r"given has probability 0.*x3"):
        fit_sum_model().sample(5, given=given, rng=0)


def test_constraints_are_saved():
    file = io.BytesIO()
    save(fit_sum_model(), file)
    restored = load(io.BytesIO(file.getvalue()))
    assert_array_equal(restored.sample(50, rng=0), fit_sum_model().sample(50, rng=0))
    assert "x3 = x0 + x1 + x2" in restored.summary()


def test_sum_is_found_without_complete_rows():
    rng = np.random.default_rng(1)
    X = np.c_[make_sum_table(), rng.normal(size=(500, 8))]
    X[rng.random(X.shape) < 0.35] = np.nan
    assert_allclose(compute_residuals(fit_model(X).sample(200, rng=0)), 0, atol=1e-9)


def test_separately_rounded_percentages_sum_to_100_up_to_rounding():
    X = (100 * np.random.default_rng(0).dirichlet([2, 3, 4], 500)).round(1)
    samples = fit_model(X).sample(2000, rng=0)
    assert_allclose(samples.sum(axis=1), 100, atol=0.11)
    assert_margins_match(samples, X)


def test_indicators_of_one_category_keep_their_frequencies():
    rng = np.random.default_rng(0)
    indicators = np.eye(4)[rng.choice(4, 200, p=[0.4, 0.3, 0.2, 0.1])]
    samples = fit_model(np.c_[indicators, rng.normal(size=200)], "auto").sample(2000, rng=0)[:, :4]
    assert (samples.sum(axis=1) == 1).all()
    assert_allclose(samples.mean(axis=0), indicators.mean(axis=0), atol=0.05)


def test_duplicate_column_in_other_units():
    celsius, other = np.random.default_rng(0).normal(15, 8, (2, 200))
    samples = fit_model(np.c_[celsius, other, 1.8 * celsius + 32]).sample(200, rng=0)
    assert_allclose(samples[:, 2], 1.8 * samples[:, 0] + 32, atol=1e-9)


def test_samples_satisfy_an_ordering():
    rng = np.random.default_rng(0)
    start = rng.uniform(0, 1000, 500)
    X = np.c_[start, start + rng.exponential(5, 500)]
    model = fit_model(X, "auto")
    assert_margins_match(samples := model.sample(3000, rng=0), X)
    conditioned = model.sample(500, given={1: 3.0}, rng=0)
    for rows in samples, conditioned, model.impute(np.c_[start, np.full(500, np.nan)]):
        assert (rows[:, 0] < rows[:, 1]).all()


def test_dates_satisfy_an_ordering_and_an_equation():
    rng = np.random.default_rng(0)
    arrival = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, 300), unit="D")
    stay = pd.to_timedelta(1 + rng.poisson(2, 300), unit="D")
    frame = pd.DataFrame({"arrival": arrival, "departure": arrival + stay, "stay": stay})
    given = {"departure": pd.Timestamp("2024-06-01")}
    for condition in None, given:
        samples = fit_model(frame).sample(500, given=condition, rng=0)
        assert (samples["arrival"] + samples["stay"] == samples["departure"]).all()
        samples = fit_model(frame.drop(columns="stay")).sample(500, given=condition, rng=0)
        assert (samples["arrival"] < samples["departure"]).all()


@pytest.mark.parametrize("shape", [(6, 8), (12, 14), (60, 6)])
def test_independent_columns_have_no_constraints(shape):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape) + rng.normal(size=shape[1])
    X[:, :2] = np.arange(shape[0])[:, None] == 0
    assert "Constraints" not in fit_model(X).summary()


def test_one_violation_outside_the_sample_rejects_a_constraint(monkeypatch):
    monkeypatch.setattr(defaults, "MAX_DOMAIN_ROWS", 50)
    X = make_sum_table()
    X[123, 3] = X[123, :3].min() / 2
    assert "Constraints" not in fit_model(X).summary()


@pytest.mark.parametrize("resolution", [1000, 1, 0.25, 0.01, 1e-7, 1 / 60])
def test_lattice_is_recovered(resolution):
    values = resolution * np.unique(np.random.default_rng(0).integers(0, 500, 200))
    assert_allclose(infer_lattice(values).resolution, resolution)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_unrounded_values_have_no_lattice(dtype):
    values = np.random.default_rng(0).normal(size=200).astype(dtype)
    assert not infer_lattice(np.unique(values).astype(float)).step
