"""Labelled columns are never read by position, and masked or empty Dask arrays are not data."""

import io

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mdnreg import GMCM, MDN, DiffusionKDE, FixedKernelMDN, load, metrics, save
from support.entry_points import JOINT, NETWORKS, SMALL

LABELS = {
    "strings": ["u", "v", "w"],
    "integers": [2, 0, 1],
    "floats": [0.5, 1.5, 2.5],
    "tuples": [("a", 0), ("a", 1), ("b", 0)],
}
SMALL_OPTIONS = {"n_kernels": 2, "n_hidden": 3, "n_networks": 1, "random_state": 0}


def save_and_load(model):
    save(model, file := io.BytesIO())
    return load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("kind", ["integers", "floats", "tuples"])
@pytest.mark.parametrize("model", [MDN(**SMALL_OPTIONS), GMCM(1)], ids=["MDN", "GMCM"])
def test_reordered_features_raise(model, kind):
    X, y = pd.DataFrame(SMALL, columns=LABELS[kind]), SMALL[::-1, 0]
    for fitted in model.fit(X, y), save_and_load(model):
        assert fitted.score(X, y) == fitted.score(SMALL, y)
        with pytest.raises(ValueError, match="order"):
            fitted.score(X.iloc[:, ::-1], y)


def test_reordered_uniforms_raise():
    model = GMCM(1).fit(pd.DataFrame(SMALL))
    with pytest.raises(ValueError, match="order"):
        model.inverse_transform(pd.DataFrame(np.full((1, 3), 0.5), columns=[1, 0, 2]))


@pytest.mark.parametrize("kind", LABELS)
def test_reordered_targets_raise(kind):
    # The second target has a point mass, so that the prediction is transformed.
    values = np.c_[SMALL[:, 0], np.maximum(SMALL[:, 1], 0), SMALL[:, 2]]
    X, y = SMALL[::-1, :1], pd.DataFrame(values, columns=LABELS[kind])
    model = save_and_load(MDN(**SMALL_OPTIONS).fit(X, y))
    distribution = model.predict_distribution(X)
    for evaluate, columns in [
        (lambda y: model.score(X, y), [0, 1, 2]),
        (lambda y: model.log_density(da.from_array(X), y), [0, 1, 2]),
        (lambda y: metrics.log_score(model, X, y), [0, 1, 2]),
        (lambda y: metrics.crps(distribution, y), [0, 1, 2]),
        (distribution.logpdf, [0, 1, 2]),
        (distribution.pmf, [0, 1, 2]),
        (distribution.responsibilities, [0, 1, 2]),
        (distribution[0].pdf, [0, 1, 2]),
        (lambda y: distribution.logpdf(y.iloc[0]), [0, 1, 2]),
        (distribution.marginal([2, 0]).logpdf, [2, 0]),
        (distribution.conditional({0: 0.0}).logpdf, [1, 2]),
    ]:
        evaluate(y.iloc[:, columns])
        with pytest.raises(ValueError, match="order"):
            evaluate(y.iloc[:, columns[::-1]])
    with pytest.raises(ValueError, match="order"):
        distribution.marginal([0, 2]).multiply(distribution.marginal([2, 0]))


@pytest.mark.parametrize("labels", [["u", "v"], [1, 0]])
def test_series_of_options_is_read_by_its_index(labels):
    y, index = pd.DataFrame(SMALL[:, 1:], columns=labels), labels[::-1]
    options = {"n_kernels": pd.Series([4, 6], index), "period": pd.Series([9, None], index)}
    model = FixedKernelMDN(**options, n_centers=3, random_state=0).fit(SMALL[:, :1], y)
    assert model.n_kernels_.tolist() == [6, 4]
    assert model.predict_distribution(SMALL[:1, :1]).period == (None, 9)
    model = GMCM(1, marginals=pd.Series(["ranks", None], index)).fit(y)
    assert_allclose(model.transform(y)[:, 1], y.iloc[:, 1].rank() / 121)
    assert "1 ranks" in model.summary()


def test_masked_dask_value_is_missing():
    masked = da.from_array(np.ma.masked_greater(np.r_[SMALL[:-1], [[0, 0, 1e6]]], 1e5), chunks=50)
    with pytest.raises(ValueError, match="NaN"):
        DiffusionKDE().fit(masked[:, 2])
    with pytest.raises(ValueError, match="NaN"):
        metrics.crps(NETWORKS["MDN"].model, SMALL[:, :2], masked[:, 2])
    with pytest.raises(ValueError, match="groups must not contain nulls"):
        DiffusionKDE().fit(SMALL[:, 2], groups=masked[:, 2])
    model = JOINT["GMCM"].model
    assert_allclose(model.score_samples(masked), model.score_samples(masked.compute()))


def test_filtered_dask_array_is_scored_unless_it_is_empty():
    table, model, expected = (
        da.from_array(SMALL, chunks=50),
        NETWORKS["MDN"].model,
        SMALL[SMALL[:, 0] > 0],
    )
    filtered, empty = table[table[:, 0] > 0], table[table[:, 0] > 9]
    assert_array_equal(
        metrics.crps(model, filtered[:, :2], filtered[:, 2]),
        metrics.crps(model, expected[:, :2], expected[:, 2]),
    )
    for method in JOINT["GMCM"].model.bic, JOINT["GMCM"].model.aic, GMCM(1).fit, DiffusionKDE().fit:
        with pytest.raises(ValueError, match="X has 0 sample"):
            method(empty)
