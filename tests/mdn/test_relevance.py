"""`feature_relevance_` and `information_gain_`, against the exact values of simulated problems."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_selection import SelectFromModel

from mdnreg import MDN
from mdnreg._mdn.replacements import draw_replacements


def draw_normal_data(n_features, n_rows=600):
    values = np.random.default_rng(0).normal(size=(n_rows, n_features + 1))
    return values[:, 1:], values[:, 0]


def fit_model(X, y, **options):
    return MDN(**{"n_networks": 2, "random_state": 0, "n_threads": 1} | options).fit(X, y)


@pytest.mark.parametrize("noise_scale", [1, 0.05])
def test_linear_problem_matches_mutual_information(noise_scale):
    (X, noise), slopes = draw_normal_data(4), np.array([4, 2, 1, 0])
    model = fit_model(X, X @ slopes + noise_scale * noise)
    ratios = (slopes / noise_scale) ** 2
    # The tolerances allow for a few hundred Monte Carlo draws.
    assert model.information_gain_ == pytest.approx(np.log1p(ratios.sum()) / 2, abs=0.25)
    assert_allclose(model.feature_relevance_, np.log1p(ratios) / np.log1p(ratios).sum(), atol=0.08)
    assert model.feature_relevance_.sum() == pytest.approx(1)
    assert f"{model.information_gain_:.2g} nats per row" in model.summary()
    selector = SelectFromModel(model, threshold=0.02, prefit=True)
    assert_array_equal(selector.get_support(), slopes > 0)


def test_duplicates_rank_between_unique_and_irrelevant_columns():
    X, noise = draw_normal_data(3)
    model = fit_model(X[:, [0, 0, 1, 2]], 2 * X[:, 0] + 0.5 * X[:, 1] + 0.3 * noise)
    *duplicates, unique, irrelevant = model.feature_relevance_
    assert unique > 3 * max(duplicates) > 3 * irrelevant


def test_binary_column_has_at_most_one_bit():
    X, noise = draw_normal_data(2)
    is_positive = X[:, 0] > 0
    model = fit_model(np.c_[is_positive, X[:, 1]], 20 * is_positive + X[:, 1] + 0.2 * noise)
    losses = np.array([np.log(2), np.log1p(1 / 0.2**2) / 2])
    assert_allclose(model.feature_relevance_, losses / losses.sum(), atol=0.1)


def test_scale_only_and_categorical_columns():
    X, noise = draw_normal_data(3)
    levels = np.random.default_rng(1).integers(6, size=len(X))
    frame = pd.DataFrame({"scale": X[:, 0], "kind": pd.Categorical(levels), "unused": X[:, 1]})
    model = fit_model(frame, 2 * (levels % 3) + np.exp(X[:, 0] / 2) * noise)
    scale, kind, unused = model.feature_relevance_
    assert kind > scale > 0.1 > 5 * unused


@pytest.mark.parametrize("regularization", ["evidence", "early_stopping"])
def test_bimodal_noise_has_no_relevance(regularization):
    X, noise = draw_normal_data(5, 300)
    model = fit_model(X, noise + 4 * np.sign(noise), regularization=regularization)
    assert model.information_gain_ == 0
    assert_array_equal(model.feature_relevance_, np.zeros(5))
    assert "no feature is relevant" in model.summary()
    assert "%" not in model.summary()


def test_relevance_is_independent_of_thread_count():
    X, noise = draw_normal_data(3, 100)
    first, second = (fit_model(X, X.sum(axis=1) + noise, n_threads=n) for n in (1, 2))
    assert first.information_gain_ == second.information_gain_
    assert_array_equal(first.feature_relevance_, second.feature_relevance_)


def test_replacements_have_the_conditional_variance():
    Z, _ = draw_normal_data(5, 512)
    levels = np.random.default_rng(1).integers(10, size=512)
    X = np.c_[Z[:, :2], Z[:, 0] + Z[:, 1] + 0.5 * Z[:, 2], Z[:, 3], np.cos(Z[:, 3]), levels]
    X = np.c_[X, levels % 3, Z[:, 4]]
    columns = np.array([2, 4, 6, 7])
    values = draw_replacements(X, columns, np.arange(8), np.arange(512))
    fractions = values.var(axis=2, ddof=1).mean(axis=1) / X[:, columns].var(axis=0)
    assert_allclose(fractions, [0.25 / 2.25, 0, 0, 1], atol=0.05)
    assert all(np.isin(row, X[:, j]).all() for row, j in zip(values, columns, strict=True))
