"""The calibration and the order of anomaly scores."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from mdnreg import GMCM


def make_rows(n, d, seed=0):
    rng = np.random.default_rng(seed)
    return 0.5 * rng.normal(size=(n, d)) + 0.85 * rng.normal(size=(n, 1))


def mask_values(X, fraction):
    return np.where(np.random.default_rng(1).random(X.shape) < fraction, np.nan, X)


@pytest.fixture(scope="module")
def gaussian():
    return GMCM(1, marginals=stats.norm(), random_state=0).fit(make_rows(20_000, 12))


def test_new_rows_are_calibrated_after_an_optimistic_fit():
    X = np.random.default_rng(0).normal(size=(2200, 50))
    model = GMCM(random_state=0).fit(X[:200])
    for rows in X[200:], mask_values(X[200:], 0.2):
        scores = model.anomaly_score(rows)
        assert np.mean(scores > 0.99) < 0.025
        assert np.mean(scores > 0.5) == pytest.approx(0.5, abs=0.12)


def test_every_missing_pattern_matches_the_chi_square_distribution(gaussian):
    X, covariance = mask_values(1.2 * make_rows(300, 12, 1), 0.3), gaussian.copula_.covariances[0]
    X[0] = np.nan
    expected = [0.0]
    for row in X[1:]:
        is_observed = ~np.isnan(row)
        solution = np.linalg.solve(covariance[is_observed][:, is_observed], row[is_observed])
        expected.append(stats.chi2.cdf(row[is_observed] @ solution, is_observed.sum()))
    scores = gaussian.anomaly_score(X)
    # The mean of 128 stratified draws has a standard error of about 0.05 standard deviations.
    assert np.sqrt(np.mean((scores - expected) ** 2)) < 0.025
    assert_allclose(gaussian.anomaly_score(X[7:9]), scores[7:9], atol=1e-12)


@pytest.mark.parametrize("n_missing", [0, 1, 5])
def test_scores_keep_their_order_in_the_far_tail(gaussian, n_missing):
    X = np.outer(np.geomspace(1.5, 1e6, 200), np.resize([1.0, -1.0], 12))
    X[:, :n_missing] = np.nan
    scores = gaussian.anomaly_score(X)
    assert (np.diff(scores) > 0).all()
    assert 0.999 < scores[0] < scores[-1] < 1


@pytest.mark.parametrize("n_rows", [300, 2000])
@pytest.mark.parametrize(("bad_value", "n_columns"), [(-9999, 1), (-9999, 3), (0, 1), (0, 3)])
def test_repeated_bad_value_is_an_anomaly(n_rows, bad_value, n_columns):
    X, n_bad = 50 + 10 * make_rows(n_rows + 2000, 3), n_rows // 100
    X[:n_bad, :n_columns] = bad_value
    model = GMCM(2, random_state=0).fit(X[:n_rows])
    scores = model.anomaly_score(X)
    assert scores[:n_bad].min() > 0.999
    assert np.mean(scores[n_rows:] > 0.99) < 0.025
    assert model.anomaly_score([[80, 20, 50]]) > 0.99
    assert (model.quantile_residuals(X[:n_bad])[:, 0] < -4).all()


def test_scores_of_a_point_mass_do_not_depend_on_units():
    X = np.maximum(make_rows(1000, 2), [0, -np.inf])
    scores = [GMCM(1, random_state=0).fit(X * s).anomaly_score(X * s) for s in (2.0**-10, 2.0**10)]
    assert_allclose(*scores, atol=0.01)
    assert np.mean(scores[0][X[:, 0] == 0] > 0.99) < 0.02
