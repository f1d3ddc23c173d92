"""Relevant features, high frequencies and categories, against the true density or a baseline."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import BayesianRidge

from mdnreg import FixedKernelMDN

N_TEST_ROWS = 2000


def fit_model(X, y, seed=0, sample_weight=None, **options):
    """Fit all but the last N_TEST_ROWS rows."""
    model = FixedKernelMDN(random_state=seed, n_threads=1, **options)
    return model.fit(X[:-N_TEST_ROWS], y[:-N_TEST_ROWS], sample_weight)


def compute_excess_nll(model, X, y, mean, scale):
    """Return the test NLL of `model`, less that of the normal density that generated `y`."""
    expected = stats.norm.logpdf(y, mean, scale)[-N_TEST_ROWS:].mean()
    return expected - model.score(X[-N_TEST_ROWS:], y[-N_TEST_ROWS:])


def compute_coverage(model, X, y):
    low, high = model.predict_distribution(X).interval(0.9)
    return np.mean((low <= y) & (y <= high))


@pytest.mark.parametrize(
    "compute_moments",
    [
        pytest.param(lambda X: (np.sin(3 * X[:, 4]), 0.2), id="nonlinear"),
        pytest.param(lambda X: (X[:, 1] * X[:, 7], 0.4), id="interaction"),
        pytest.param(lambda X: (0, np.exp(0.6 * X[:, 3])), id="scale"),
    ],
)
def test_effect_is_found_among_irrelevant_features(compute_moments):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(800 + N_TEST_ROWS, 30))
    mean, scale = compute_moments(X)
    y = rng.normal(mean, scale, len(X))
    model = fit_model(X, y)
    assert model.supervised_metric_
    assert compute_excess_nll(model, X, y, mean, scale) < 0.12
    assert not fit_model(X, y, n_centers=5, whiten=True).supervised_metric_


@pytest.mark.parametrize(("n_rows", "n_features"), [(100, 30), (300, 150)])
def test_dense_linear_signal_is_close_to_bayesian_ridge(n_rows, n_features):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows + N_TEST_ROWS, n_features))
    y = rng.normal(X.sum(axis=1) / n_features**0.5, 0.5)
    model, ridge = fit_model(X, y), BayesianRidge().fit(X[:n_rows], y[:n_rows])
    assert compute_excess_nll(model, X, y, *ridge.predict(X, return_std=True)) < 0.1
    assert 0.84 < compute_coverage(model, X[n_rows:], y[n_rows:]) < 0.95


@pytest.mark.parametrize("seed", [0, 3, 9])
def test_search_resolves_five_cycles(seed):
    rng = np.random.default_rng(0)
    X = rng.random((500 + N_TEST_ROWS, 1))
    mean = np.sin(10 * np.pi * X[:, 0])
    y = rng.normal(mean, 0.1)
    assert compute_excess_nll(fit_model(X, y, seed), X, y, mean, 0.1) < 0.15


def make_level_table(n_levels, n_rows=1500):
    """Return a generator, a frame, its level codes, and a standard normal effect for each row."""
    rng = np.random.default_rng(0)
    codes = rng.integers(n_levels, size=n_rows + N_TEST_ROWS)
    frame = pd.DataFrame({"x": rng.normal(size=len(codes)), "shop": [f"s{k}" for k in codes]})
    return rng, frame, codes, stats.zscore(rng.normal(size=n_levels))[codes]


@pytest.mark.filterwarnings("ignore:X column 'shop'")
def test_rare_and_unseen_levels_have_nominal_coverage():
    rng, frame, _, effects = make_level_table(500)
    y = rng.normal(frame["x"] + effects, 0.3)
    model, test_frame, test_y = fit_model(frame, y), frame[-N_TEST_ROWS:], y[-N_TEST_ROWS:]
    # With three rows for each level, the exact posterior has an excess of about 0.22.
    assert compute_excess_nll(model, frame, y, frame["x"] + effects, 0.3) < 0.32
    assert 0.85 < compute_coverage(model, test_frame, test_y) < 0.94
    assert 0.84 < compute_coverage(model, test_frame.assign(shop="new"), test_y) < 0.96


def test_levels_affect_the_scale():
    rng, frame, _, effects = make_level_table(25)
    scale = np.exp(0.6 * effects)
    y = rng.normal(frame["x"], scale)
    assert compute_excess_nll(fit_model(frame, y), frame, y, frame["x"], scale) < 0.1


def test_frequent_levels_have_their_own_slopes():
    rng, frame, codes, _ = make_level_table(3)
    mean = frame["x"] * (codes - 1)
    y = rng.normal(mean, 0.3)
    assert compute_excess_nll(fit_model(frame, y), frame, y, mean, 0.3) < 0.1


def test_levels_affect_an_angle():
    rng, frame, _, effects = make_level_table(25)
    y = rng.normal(3 * effects, 0.3)
    assert (
        compute_excess_nll(fit_model(frame, y, period=2 * np.pi), frame, y, 3 * effects, 0.3) < 0.1
    )


@pytest.mark.filterwarnings("ignore:X column 'shop'")
def test_weighted_row_names_have_no_effect():
    rng, frame, _, _ = make_level_table(3, n_rows=400)
    frame["shop"] = [f"row {index}" for index in range(len(frame))]
    y, sample_weight = rng.normal(frame["x"], 0.3), rng.integers(1, 4, 400)
    model = fit_model(frame, y, sample_weight=sample_weight)
    assert compute_excess_nll(model, frame, y, frame["x"], 0.3) < 0.1
