from types import SimpleNamespace

import numpy as np
import pytest
from scipy.signal import lfilter

from mdnreg import MDN, FixedKernelMDN, metrics
from mdnreg._mdn.dependence import CrossValidation, PilotPredictions


def simulate_autoregression(rng, correlation, shape):
    return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], rng.normal(size=shape), axis=0)


def make_independent_rows(rng, n_rows, n_features):
    X = rng.normal(size=(n_rows, n_features))
    return X, X[:, 0] + rng.normal(size=n_rows)


@pytest.mark.parametrize(("estimator", "n_features"), [(MDN, 5), (FixedKernelMDN, 3)])
def test_autocorrelated_rows_are_tempered(estimator, n_features):
    rng = np.random.default_rng(0)
    series = simulate_autoregression(rng, 0.95, (2000, n_features + 1))
    model = estimator(random_state=0).fit(series[:, 1:], series[:, 0] + series[:, 1])
    # Two such series have the design effect (1 + 0.95**2) / (1 - 0.95**2), which is 19.5.
    assert 3 < 2000 / model.effective_sample_size_ < 30
    assert 0.84 < metrics.coverage(model, *make_independent_rows(rng, 3000, n_features)) < 0.96
    assert "row order" in model.summary()


def test_grouped_rows_are_tempered():
    rng = np.random.default_rng(1)
    subject_X, subject_y = make_independent_rows(rng, 100, 4)
    groups = rng.permutation(np.arange(2000) // 20)
    X = subject_X[groups] + 0.02 * rng.normal(size=(2000, 4))
    y = subject_y[groups] + 0.1 * rng.normal(size=2000)
    model = MDN(random_state=0).fit(X, y, groups=groups)
    assert 90 < model.effective_sample_size_ < 150
    assert 0.84 < metrics.coverage(model, *make_independent_rows(rng, 3000, 4)) < 0.96


def test_full_tempering_is_chosen_even_if_partial_tempering_predicts_worse(monkeypatch):
    log_density_by_effect = {1.0: -2.3, 5.0: -2.6, 25.0: -1.5}

    def predict_all_rows(self, training_rows, design_effects):
        return PilotPredictions(np.zeros((1, 4)), np.full(4, log_density_by_effect[design_effects]))

    monkeypatch.setattr(CrossValidation, "predict_all_rows", predict_all_rows)
    batch = SimpleNamespace(sample_weight=np.ones(4))
    assert CrossValidation(None, None, batch, np.arange(4) < 2).choose_exponent(25.0) == 1


def test_groups_without_a_common_effect_change_nothing():
    X, y = make_independent_rows(np.random.default_rng(2), 400, 2)
    grouped = MDN(random_state=0).fit(X, y, groups=np.arange(400) // 8)
    assert grouped.effective_sample_size_ == 400
    np.testing.assert_array_equal(grouped.predict(X), MDN(random_state=0).fit(X, y).predict(X))


def test_slow_features_with_independent_noise_keep_their_size():
    rng = np.random.default_rng(3)
    X = simulate_autoregression(rng, 0.95, (800, 2))
    y = X[:, 0] + np.sin(2 * X[:, 1]) + 0.3 * rng.normal(size=800)
    assert MDN(random_state=0).fit(X, y).effective_sample_size_ == 800


@pytest.mark.parametrize("key", ["feature", "descending feature", "target"])
def test_sorted_rows_keep_their_size(key):
    """The features are correlated and the noise is small, so adjacent rows are alike."""
    rng = np.random.default_rng(4)
    X = rng.normal(size=(500, 1)) + 0.3 * rng.normal(size=(500, 2))
    y = np.sin(3 * X[:, 0]) + X[:, 1] + 0.001 * rng.normal(size=500)
    order = np.argsort({"feature": X[:, 0], "descending feature": -X[:, 0], "target": y}[key])
    assert MDN(random_state=0).fit(X[order], y[order]).effective_sample_size_ == 500
