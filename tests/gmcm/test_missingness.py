"""Tests of the GMCM on values whose missingness depends on other columns."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from mdnreg import GMCM, DiffusionKDE, load, save

ROW_COUNT, CORRELATION = 4000, 0.9


def make_scores(column_count=4, row_count=ROW_COUNT):
    rng = np.random.default_rng(0)
    shared, noise = rng.normal(size=(row_count, 1)), rng.normal(size=(row_count, column_count))
    return np.sqrt(CORRELATION) * shared + np.sqrt(1 - CORRELATION) * noise


def draw_logistic_mask(scores):
    return np.random.default_rng(1).random(len(scores)) < special.expit(2 * scores - 1.2)


def remove_values(X, is_missing):
    incomplete = np.array(X, float)
    incomplete[is_missing, 1] = np.nan
    return incomplete


def fit_model(X, **options):
    return GMCM(random_state=0, n_threads=1, **options).fit(X)


def measure_margin_error(model, values, column=1):
    """Return the largest difference from the empirical cdf of the observed and missing `values`."""
    points = np.quantile(values, np.linspace(0.02, 0.98, 49), method="nearest")
    return np.abs(model.marginals_[column].cdf(points) - (values[:, None] <= points).mean(0)).max()


@pytest.mark.parametrize("mechanism", ["logistic", "upper threshold", "lower threshold"])
def test_imputation_is_as_accurate_as_the_true_regression(mechanism, tmp_path):
    Z = make_scores()
    is_missing = {
        "logistic": draw_logistic_mask(Z[:, 0]),
        "upper threshold": Z[:, 0] > 0.5,
        "lower threshold": Z[:, 0] < -0.5,
    }[mechanism]
    X = remove_values(np.exp(Z), is_missing)
    save(fit_model(X), tmp_path / "model.mdnreg")
    model, actual = load(tmp_path / "model.mdnreg"), Z[is_missing, 1]
    errors = np.log(model.impute(X)[is_missing, 1]) - actual
    expected = Z[is_missing][:, [0, 2, 3]].sum(axis=1) * CORRELATION / (1 + 2 * CORRELATION)
    assert np.linalg.norm(errors) < 1.08 * np.linalg.norm(expected - actual)
    low, high = model.conditional(X[is_missing], 1).interval(0.9)
    assert 0.84 < np.mean((low < np.exp(actual)) & (np.exp(actual) < high)) < 0.96
    assert abs(np.log(model.marginals_[1].median()[0])) < 0.1


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (special.ndtr, {}),
        (lambda z: stats.poisson(3).ppf(special.ndtr(z)), {}),
        (lambda z: z > 0.3, {}),
        (lambda z: np.maximum(np.expm1(z), 0), {}),
        (lambda z: (40 * z + 180) % 360, {"period": {1: 360}}),
        (np.exp, {"marginals": "diffusion"}),
        (np.exp, {"marginals": "ranks"}),
        (np.asarray, {"marginals": {1: stats.norm}}),
    ],
    ids=["bounded", "count", "boolean", "point mass", "angle", "diffusion", "ranks", "family"],
)
def test_margin_describes_all_rows(transform, options, tmp_path):
    Z = make_scores(3, 2000)
    X, is_missing = np.c_[Z[:, 0], transform(Z[:, 1]), Z[:, 2]], draw_logistic_mask(Z[:, 0])
    save(fit_model(remove_values(X, is_missing), **options), tmp_path / "model.mdnreg")
    # The observed values alone are wrong by 0.19.
    assert measure_margin_error(load(tmp_path / "model.mdnreg"), X[:, 1]) < 0.04


def test_cluster_that_is_mostly_missing_keeps_its_weight():
    rng = np.random.default_rng(2)
    labels = rng.integers(2, size=(2000, 1))
    X = np.exp((make_scores(3, 2000) * np.where(labels, [1, -1, 1], 1) + 6 * labels) / 3)
    is_missing = rng.random(len(X)) < np.where(X[:, 0] > np.e, 0.8, 0.1)
    assert measure_margin_error(fit_model(remove_values(X, is_missing)), X[:, 1]) < 0.04


def test_bound_that_missingness_causes_is_not_kept():
    Z = make_scores(2, 2000)
    X = np.c_[Z[:, 0], Z[:, 0] + 0.002 * Z[:, 1] ** 3]
    incomplete = remove_values(X, X[:, 0] > 0.5)
    assert DiffusionKDE().fit(X[X[:, 0] <= 0.5, 1]).support().high[0] < 0.6
    assert measure_margin_error(fit_model(incomplete, n_components=1), X[:, 1]) < 0.04


def test_wide_table_is_corrected_in_groups():
    Z = make_scores(30, 300)
    X = np.exp(Z)
    X[np.ix_(draw_logistic_mask(Z[:, 0]), range(1, 20))] = np.nan
    model = fit_model(X, n_components=1)
    assert max(measure_margin_error(model, np.exp(Z[:, j]), j) for j in range(20)) < 0.1


def test_categories_cause_and_have_missing_values():
    rng, Z = np.random.default_rng(3), make_scores(2, 3000)
    regions = np.array(list("cadb"))[np.digitize(Z[:, 0], [-0.7, 0, 0.7])]
    frame = pd.DataFrame({"region": regions, "income": np.exp(Z[:, 1])})
    is_missing = rng.random(len(Z)) < frame["region"].map({"c": 0, "a": 0.1, "d": 0.5, "b": 0.8})
    model = fit_model(frame.assign(income=frame["income"].mask(is_missing)))
    assert measure_margin_error(model, np.exp(Z[:, 1])) < 0.04
    model = fit_model(frame.assign(region=frame["region"].mask(draw_logistic_mask(Z[:, 1]))))
    frequencies = model.sample(20_000, rng=0)["region"].value_counts(normalize=True).sort_index()
    assert_allclose(
        frequencies, frame["region"].value_counts(normalize=True).sort_index(), atol=0.03
    )


def test_values_missing_completely_at_random_leave_the_margins_unchanged():
    X = np.exp(make_scores(4, 1000))
    X[np.random.default_rng(1).random(X.shape) < 0.2] = np.nan
    observed = X[~np.isnan(X[:, 1]), 1]
    expected = DiffusionKDE(adaptive=True).fit(observed).cdf(observed)
    assert_array_equal(fit_model(X).marginals_[1].cdf(observed), expected)
