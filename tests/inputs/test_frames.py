"""Frames with categories and dates, through every call that takes the X of an MDN."""

import pickle
from functools import cache, partial
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import mdnreg
from mdnreg import MDN, FixedKernelMDN, metrics, plot
from mdnreg.metrics import _model_adapter
from support.entry_points import NETWORKS, SMALL, flatten_result, parametrize_over
from tests.inputs.cases import capture_coordinates

SHOPS = np.array(["East", "North", "South", "West"])
SHOP_EFFECTS, NOISE = np.array([0.0, 3, -2, 1]), 0.3


def make_frame(n_rows, seed):
    rng = np.random.default_rng(seed)
    codes, x = rng.integers(len(SHOPS), size=n_rows), rng.normal(size=n_rows)
    days = pd.to_timedelta(rng.integers(60, size=n_rows), "D")
    X = pd.DataFrame(
        {"x": x, "shop": SHOPS[codes], "day": pd.Timestamp("2024-01-01", tz="Asia/Tokyo") + days}
    )
    return X, x + SHOP_EFFECTS[codes] + rng.normal(0, NOISE, n_rows)


TRAIN_X, TRAIN_Y = make_frame(300, 0)
X, Y = make_frame(40, 1)
CONVERTERS = {
    "category": lambda frame: frame.astype({"shop": "category"}),
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "record batch": pa.RecordBatch.from_pandas,
    "objects": lambda frame: frame.to_numpy(object),
    "rows": lambda frame: frame.to_numpy(object).tolist(),
}
CALLS = {
    "predict": lambda model, X, y: model.predict(X),
    "predict_quantiles": lambda model, X, y: model.predict_quantiles(X, [0.1, 0.9]),
    "predict_distribution": lambda model, X, y: model.predict_distribution(X).cdf(y),
    "score": lambda model, X, y: model.score(X, y),
    "Dask y": lambda model, X, y: model.score(X, da.from_array(y, 15)),
    "log_score": metrics.log_score,
    "coverage": metrics.coverage,
    "Scorer": metrics.Scorer("neg_crps"),
    "density": capture_coordinates(plot.density),
    "pit_histogram": capture_coordinates(plot.pit_histogram),
    "density_map": partial(capture_coordinates(plot.density_map), feature=1, colorbar=False),
}


@cache
def get_model(entry=NETWORKS["FixedKernelMDN"]):
    return entry.make_estimator().fit(TRAIN_X, TRAIN_Y)


def make_quick_estimator(**options):
    return FixedKernelMDN(8, 5, basis_width=1, whiten=False, random_state=0, **options)


def test_categories_are_learned():
    true_score = -stats.norm(scale=NOISE).entropy()
    assert get_model().score(*make_frame(1000, 2)) > true_score - 0.4


@parametrize_over(CALLS, "call")
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_libraries_give_equal_results(call):
    expected = flatten_result(call(get_model(), X, Y))
    for name, convert in CONVERTERS.items():
        assert_array_equal(flatten_result(call(get_model(), convert(X), Y)), expected, err_msg=name)


@parametrize_over(CALLS, "call")
def test_unseen_values_give_one_warning(call, monkeypatch):
    monkeypatch.setattr(_model_adapter, "MAX_BLOCK_ROWS", 16)
    is_kept = np.arange(len(X)) % 3 > 0
    frame = X.assign(shop=X["shop"].where(is_kept, "Airport"), day=X["day"].where(is_kept))
    with pytest.warns(UserWarning, match="'day' has missing.*'shop'.*'Airport'") as records:
        result = flatten_result(call(get_model(), frame, Y))
    # A point of an unseen level has no coordinate in the map.
    assert call is CALLS["density_map"] or np.isfinite(result).all()
    assert len(records) == 1
    assert Path(records[0].filename).parent == Path(__file__).parent


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_libraries_and_zero_weight_rows_give_equal_fits():
    expected = make_quick_estimator().fit(X, Y).predict(X)
    for convert in CONVERTERS.values():
        assert_array_equal(make_quick_estimator().fit(convert(X), Y).predict(convert(X)), expected)
    padded = pd.concat([X.assign(shop="Airport", x=np.nan), X])
    model = make_quick_estimator().fit(padded, np.r_[Y, Y], np.repeat([0, 1], len(X)))
    assert_allclose(model.predict(X), expected)


@parametrize_over(NETWORKS)
def test_single_rows_pickle_and_model_file_agree(entry, tmp_path):
    model = get_model(entry)
    expected = model.log_density(X, Y)
    assert_allclose(
        [model.log_density(X[i : i + 1], Y[i : i + 1])[0] for i in range(5)], expected[:5]
    )
    mdnreg.save(model, tmp_path / "model")
    retyped = X.assign(shop=" " + X["shop"].str.upper(), day=X["day"].dt.tz_convert("UTC"))
    for other in pickle.loads(pickle.dumps(model)), mdnreg.load(tmp_path / "model"):
        assert_array_equal(other.log_density(retyped, Y), expected)


def test_forms_of_categorical_features_agree(tmp_path):
    frame = X[["x"]].assign(shop=10.0 * SHOPS.searchsorted(X["shop"]))
    expected = make_quick_estimator().fit(X[["x", "shop"]], Y).predict(X[["x", "shop"]])
    by_index = pd.Series({"shop": True, "x": False})
    for value in ["shop"], frame.columns[1:], np.array(["shop"]), [1], np.array([0, 1], bool):
        model = make_quick_estimator(categorical_features=value).fit(frame, Y)
        mdnreg.save(model, tmp_path / "model")
        assert_array_equal(mdnreg.load(tmp_path / "model").predict(frame), expected)
    for table, value in (frame, by_index), (frame.to_numpy(), [1]), (frame.values.tolist(), (1,)):
        model = make_quick_estimator(categorical_features=value).fit(table, Y)
        assert_array_equal(model.predict(table), expected)
    model = make_quick_estimator(categorical_features=None)
    assert_array_equal(
        model.fit(frame.astype({"shop": "category"}), Y).predict(frame),
        make_quick_estimator().fit(frame, Y).predict(frame),
    )


@pytest.mark.parametrize(
    "value", ["auto", "shop", 1, True, [3], [-1], [1.0], ["size"], [True], ["shop", 1], [[1]], None]
)
def test_invalid_categorical_features_raise(value):
    with pytest.raises((TypeError, ValueError), match="categorical_features"):
        MDN(categorical_features=value).fit(X, Y)


def test_unsupported_combinations_raise():
    lazy_array = da.from_array(SMALL[:40])
    with pytest.raises(TypeError, match="categorical_features does not support a Dask array"):
        MDN(categorical_features=[0]).fit(lazy_array, Y)
    with pytest.raises(TypeError, match="X is a Dask array"):
        get_model().predict(lazy_array)
    with pytest.raises(TypeError, match="X is a LazyFrame"):
        MDN().fit(pl.from_pandas(X).lazy(), Y)
    with pytest.raises(ValueError, match="feature_period is 4 for X column 'shop'"):
        MDN(feature_period={"shop": 4}).fit(X, Y)
    with pytest.raises(ValueError, match="feature names"):
        get_model().predict(pa.Table.from_pandas(X[["shop", "x", "day"]]))
    frame = pd.DataFrame(SMALL[:40])
    with pytest.raises(ValueError, match=r"X has the columns \[1, 0, 2\]"):
        make_quick_estimator().fit(frame, Y).predict(frame[[1, 0, 2]])


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.Table.from_pandas])
def test_pipelines_pass_frames_through(convert):
    pipeline = make_pipeline(FunctionTransformer(), make_quick_estimator())
    scores = cross_val_score(pipeline, convert(X), Y, scoring=metrics.Scorer(), cv=2)
    assert_array_equal(scores, cross_val_score(pipeline[-1], X, Y, scoring=metrics.Scorer(), cv=2))
    draw_map = partial(capture_coordinates(plot.density_map), feature="x", row=3, colorbar=False)
    pipeline.fit(convert(X), Y)
    assert_allclose(draw_map(pipeline, convert(X), Y), draw_map(pipeline[-1], X, Y))


@pytest.mark.parametrize("row", [None, 0])
def test_density_map_labels_levels_and_dates(row):
    draw_map = partial(plot.density_map, get_model(), TRAIN_X, TRAIN_Y, row=row)
    ax = draw_map(feature="shop", ax=Figure().add_subplot())
    assert [label.get_text() for label in ax.get_xticklabels()] == list(SHOPS)
    (image,) = ax.images
    densities = np.asarray(image.get_array())
    means = np.linspace(*image.get_extent()[2:], len(densities)) @ densities / densities.sum(axis=0)
    rows = TRAIN_X if row is None else TRAIN_X.iloc[[row] * len(SHOPS)].assign(shop=SHOPS)
    expected = pd.Series(get_model().predict_distribution(rows).mean()).groupby(rows["shop"].values)
    assert_allclose(means, expected.mean(), atol=0.2)
    ax = draw_map(feature="day", ax=Figure().add_subplot())
    assert "Feb" in [label.get_text() for label in ax.get_xticklabels()]
