"""MDN on each kind of feature and of signal, against the true density or a linear model."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import stats
from sklearn.linear_model import BayesianRidge

from mdnreg import MDN

NOISE = 0.3


def fit_mdn(X, y, sample_weight=None, **options):
    return MDN(random_state=0, **options).fit(X, y, sample_weight)


def add_noise(means, scale=NOISE):
    return np.asarray(means) + np.random.default_rng(99).normal(0, scale, np.shape(means))


def compute_regret(X, means, scale=NOISE, **options):
    """Fit the first half, and return the nats per row below the true density on the second."""
    y, n = add_noise(means, scale), len(means) // 2
    true_score = stats.norm.logpdf(y, means, scale)[n:].sum() / (len(y) - n)
    return true_score - fit_mdn(X[:n], y[:n], **options).score(X[n:], y[n:])


def compute_coverage(model, X, y):
    low, high = model.predict_distribution(X).interval(0.9)
    return np.mean((low < y) & (y < high))


def make_shop_data(n_rows, n_levels):
    """Return a frame, and the mean of the target. Each half has every level."""
    rng = np.random.default_rng(0)
    levels, x = np.arange(n_rows) % n_levels, rng.normal(size=n_rows)
    frame = pd.DataFrame({"x": x, "shop": [f"shop {level}" for level in levels]})
    return frame, stats.zscore(rng.normal(size=n_levels))[levels] + x


@pytest.mark.parametrize(("n_rows", "n_levels"), [(1200, 30), (3000, 300)])
def test_category_is_near_a_random_effects_model(n_rows, n_levels):
    """With m rows for each level, that model's variance is 1 + 1 / m times that of the noise."""
    expected = np.log1p(2 * n_levels / n_rows) / 2
    assert compute_regret(*make_shop_data(n_rows, n_levels)) < expected + 0.07


def test_category_may_be_the_only_feature():
    X, means = make_shop_data(1200, 30)
    assert compute_regret(X[["shop"]], means - X["x"].to_numpy()) < 0.08


def test_row_names_are_ignored():
    X, means = make_shop_data(600, 6)
    with pytest.warns(UserWarning, match="not seen during fit"):
        regret = compute_regret(X.assign(name=[f"row {k}" for k in range(600)]), means)
    assert regret < compute_regret(X, means) + 0.03


@pytest.mark.parametrize("n_levels", [2, 3, 5, 30])
def test_unseen_level_and_first_missing_value_are_covered(n_levels):
    X, means = make_shop_data(600, n_levels)
    model = fit_mdn(X, y := add_noise(means))
    for change in {"shop": "another"}, {"shop": X["shop"].mask(X.index >= 0)}, {"x": np.nan}:
        with pytest.warns(UserWarning, match="widened"):
            assert compute_coverage(model, X.assign(**change), y) > 0.8


def test_missing_level_has_its_own_effect():
    X, means = make_shop_data(600, 8)
    is_missing = np.arange(600) % 5 == 0
    X["shop"] = X["shop"].mask(is_missing)
    assert compute_regret(X, np.where(is_missing, X["x"] + 4, means)) < 0.1


def test_category_is_learned_under_large_sample_weights():
    X, means = make_shop_data(600, 30)
    y = add_noise(means)
    assert fit_mdn(X, y, np.full(600, 1e6), n_networks=2).score(X, y) > -0.5


def test_memory_is_linear_in_the_levels():
    """A dense indicator matrix would take 80,000 bytes for each level, in single precision."""
    X, means = make_shop_data(20_000, 10_000)
    tracemalloc.start()
    try:
        fit_mdn(X, add_noise(means), n_networks=1, n_hidden=16, tol=1)
        assert tracemalloc.get_traced_memory()[1] < 4000 * 10_000
    finally:
        tracemalloc.stop()


def test_fit_ignores_the_thread_count_and_a_power_of_two():
    X, means = make_shop_data(300, 10)
    y, scaled = add_noise(means), X.assign(x=X["x"] * 2.0**40)
    expected = fit_mdn(X, y, n_networks=2, n_threads=1).log_density(X, y)
    model = fit_mdn(scaled, y, n_networks=2, n_threads=2)
    assert_array_equal(model.log_density(scaled, y), expected)


def test_date_gives_trend_season_and_weekends():
    days = np.random.default_rng(0).integers(1461, size=3000)
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")
    means = days / 500 + np.sin(2 * np.pi * days / 365.25) + 2 * (dates.day_of_week >= 5)
    assert compute_regret(pd.DataFrame({"day": dates}), means) < 0.06


def test_daily_cycle_is_forecast():
    times = pd.date_range("2021-01-01", periods=2400, freq="h")
    means = np.sin(2 * np.pi * times.hour / 24) + 2 * ((times.hour > 8) & (times.hour < 17))
    X, y = pd.DataFrame({"time": times}), add_noise(means)
    true_score = stats.norm.logpdf(y, means, NOISE)[2000:].mean()
    assert fit_mdn(X[:2000], y[:2000]).score(X[2000:], y[2000:]) > true_score - 0.05


def test_ten_cycles_of_a_sine_are_resolved():
    X = np.random.default_rng(0).random((3000, 1))
    assert compute_regret(X, np.sin(20 * np.pi * X[:, 0]), scale=0.1) < 0.08


@pytest.mark.parametrize(("n_rows", "n_features"), [(60, 15), (100, 30), (120, 120)])
def test_dense_linear_signal_matches_bayesian_ridge(n_rows, n_features):
    X = np.random.default_rng(0).normal(size=(n_rows + 2000, n_features))
    y = add_noise(X.sum(axis=1) / n_features**0.5, 0.5)
    train, (X_test, y_test) = (X[:n_rows], y[:n_rows]), (X[n_rows:], y[n_rows:])
    ridge = stats.norm.logpdf(y_test, *BayesianRidge().fit(*train).predict(X_test, return_std=True))
    assert fit_mdn(*train).score(X_test, y_test) > ridge.mean() - 0.05


def test_uncorrelated_signal_is_found_among_irrelevant_features():
    X = np.random.default_rng(0).normal(size=(1200, 20))
    # Without the signal, the regret is 0.94.
    assert compute_regret(X, np.sin(3 * X[:, 0])) < 0.2


def test_interaction_is_found_among_irrelevant_features():
    X = np.random.default_rng(0).normal(size=(1200, 30))
    # Without the signal, the regret is 1.25.
    assert compute_regret(X, X[:, 0] * X[:, 1]) < 0.2


def test_many_linear_targets_match_least_squares():
    X = np.random.default_rng(0).normal(size=(1000, 12))
    y, design = add_noise(X + add_noise(np.zeros((1000, 1)))[::-1]), np.c_[X, np.ones(1000)]
    errors = y - design @ np.linalg.lstsq(design[:500], y[:500])[0]
    reference = stats.multivariate_normal(cov=errors[:500].T @ errors[:500] / (500 - 13))
    score = fit_mdn(X[:500], y[:500]).score(X[500:], y[500:])
    assert score > reference.logpdf(errors[500:]).mean() - 0.1


def test_log_uniform_feature_is_resolved_at_every_magnitude():
    log_x = np.random.default_rng(0).uniform(0, 14, 1200)
    assert compute_regret(np.exp(log_x)[:, None], log_x / 2) < 0.1


def test_sentinel_does_not_hide_the_other_values():
    x = np.random.default_rng(0).normal(size=1200)
    is_sentinel = np.arange(1200) % 10 == 0
    assert compute_regret(np.where(is_sentinel, -9999, x)[:, None], x * ~is_sentinel) < 0.06


def test_rounding_error_is_not_a_feature():
    x = np.random.default_rng(0).normal(size=300)
    model = fit_mdn(np.c_[x, (x + 0.3) - x], add_noise(x))
    assert model.predict([[1, np.float32(0.3)]])[0] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("n_levels", [4, 50])
def test_pure_noise_has_no_information_gain(n_levels):
    X, means = make_shop_data(300, n_levels)
    model = fit_mdn(X, add_noise(0 * means))
    assert model.information_gain_ == 0
    assert not model.feature_relevance_.any()
