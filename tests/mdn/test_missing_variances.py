"""The density of a row with a NaN in a column that had few or none in training."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from mdnreg import MDN, FixedKernelMDN, metrics

pytestmark = pytest.mark.filterwarnings("ignore:.*are widened:UserWarning")

N_TRAIN = 600
ESTIMATORS = {
    "MDN": lambda **options: MDN(n_networks=2, random_state=0, n_threads=1, **options),
    "FixedKernelMDN": lambda **options: FixedKernelMDN(random_state=0, n_threads=1, **options),
}


@pytest.fixture(params=ESTIMATORS)
def make_estimator(request):
    return ESTIMATORS[request.param]


def draw_normal_data():
    values = np.random.default_rng(0).normal(size=(N_TRAIN + 1000, 4))
    return values[:, :3], values[:, 3]


def delete_test_values(X, columns):
    X_test = X[N_TRAIN:].copy()
    X_test[:, columns] = np.nan
    return X_test


@pytest.mark.parametrize(("noise_scale", "n_missing"), [(0.3, 0), (0.3, 2), (0.03, 0), (1e-5, 0)])
def test_density_is_close_to_the_marginalized_one(make_estimator, noise_scale, n_missing):
    X, noise = draw_normal_data()
    y = X[:, 0] + X[:, 1] + noise_scale * noise
    X[:n_missing, 0] = np.nan
    model, y_test = make_estimator().fit(X[:N_TRAIN], y[:N_TRAIN]), y[N_TRAIN:]
    for columns in [0], [0, 1]:
        X_test = delete_test_values(X, columns)
        distribution = model.predict_distribution(X_test)
        assert 0.8 < metrics.coverage(distribution, y_test, level=0.9) < 0.99
        expected = -stats.norm(scale=np.sqrt(len(columns) + noise_scale**2)).entropy()
        # Without widening the loss is several nats. Ignoring the other column too would lose 0.33.
        assert model.score(X_test, y_test) > expected - 0.4
        assert_allclose(model.log_density(X_test, y_test), distribution.logpdf(y_test), atol=1e-4)
    irrelevant_score = model.score(delete_test_values(X, [2]), y_test)
    assert irrelevant_score > model.score(X[N_TRAIN:], y_test) - 0.03


def test_circular_target(make_estimator):
    X, noise = draw_normal_data()
    y = (40 * X[:, 0] + 40 * X[:, 1] + 10 * noise) % 360
    model = make_estimator(period=360).fit(X[:N_TRAIN], y[:N_TRAIN])
    expected = -stats.norm(scale=np.hypot(40, 10)).entropy()
    assert model.score(delete_test_values(X, [0]), y[N_TRAIN:]) > expected - 0.3


def test_modes_stay_narrow_if_only_their_weights_depend_on_the_column():
    X, noise = draw_normal_data()
    y = 3 * np.sign(X[:, 0] + np.random.default_rng(1).logistic(size=len(X))) + 0.1 * noise
    model = ESTIMATORS["MDN"]().fit(X[:N_TRAIN], y[:N_TRAIN])
    expected = -stats.norm(scale=0.1).entropy() - np.log(2)
    assert model.score(delete_test_values(X, [0]), y[N_TRAIN:]) > expected - 0.15


def test_frequent_informative_missing_values_are_not_widened():
    X, noise = draw_normal_data()
    is_missing = X[:, 2] > 0.8
    y = np.where(is_missing, 6, X[:, 0]) + 0.3 * noise
    X[is_missing, 0] = np.nan
    model = ESTIMATORS["MDN"]().fit(X[:N_TRAIN, :2], y[:N_TRAIN])
    low, high = model.predict_quantiles(X[is_missing, :2], stats.norm.cdf([-1, 1])).mean(axis=0)
    assert high - low == pytest.approx(2 * 0.3, rel=0.3)


def test_missing_trend_feature_widens_only_its_own_target():
    X, noise = draw_normal_data()
    y = X[:, :2] + 1e-5 * np.c_[noise, noise + 0.1 * X[:, 2]]
    model = ESTIMATORS["MDN"]().fit(X[:N_TRAIN, :2], y[:N_TRAIN])
    X_test, y_test = delete_test_values(X[:, :2], [0]), y[N_TRAIN:]
    distribution = model.predict_distribution(X_test)
    assert_allclose(distribution.standard_deviation().mean(axis=0), [1, 1e-5], rtol=0.15)
    censored = np.tile([1, 0], (len(y_test), 1))
    exact = stats.norm(X[:N_TRAIN, 0].mean(), X[:N_TRAIN, 0].std())
    expected = exact.logsf(y_test[:, 0]) + distribution.marginal(1).logpdf(y_test[:, 1])
    assert_allclose(model.log_density(X_test, y_test, censored), expected, atol=1e-3)
