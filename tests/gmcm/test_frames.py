"""Frames with mixed dtypes, in and out of `GMCM` and `GMCMImputer`."""

import datetime
import io
from decimal import Decimal
from functools import cache

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

from mdnreg import GMCM, GMCMImputer, load, metrics, save
from mdnreg.distributions import Categorical

REGIONS = np.array(["west", "north", "east", "south"])


def sample_equicorrelated(rng, n_rows, n_columns, correlation=0.6):
    factor, noise = rng.normal(size=(n_rows, 1)), rng.normal(size=(n_rows, n_columns))
    return np.sqrt(correlation) * factor + np.sqrt(1 - correlation) * noise


def reload_model(model):
    file = io.BytesIO()
    save(model, file)
    return load(io.BytesIO(file.getvalue()))


@cache
def make_typed_frame():
    rng, n_rows = np.random.default_rng(0), 60
    times = pd.Timestamp("2021-03-01") + pd.to_timedelta(rng.integers(0, 5000, n_rows), unit="h")
    frame = pd.DataFrame(
        {
            "single": rng.normal(size=n_rows).round(1).astype(np.float32),
            "tens": 10 * rng.integers(0, 10**5, n_rows),
            "count": rng.poisson(3, n_rows).astype(np.uint8),
            "flag": rng.random(n_rows) < 0.5,
            "text": rng.choice(REGIONS, n_rows),
            "grade": pd.Categorical(rng.choice(["low", "high"], n_rows), ["low", "high"], True),
            "nullable": pd.array(rng.poisson(3, n_rows), "Int32"),
            "nanoseconds": times.as_unit("ns") + pd.to_timedelta(rng.integers(0, 999, n_rows)),
            "zoned": times[::-1].tz_localize("UTC").tz_convert("Europe/Paris"),
            "date": rng.permutation(times.date),
            "duration": pd.to_timedelta(rng.integers(0, 900, n_rows), unit="m"),
            "time": [datetime.time(*pair) for pair in rng.integers(0, 24, (n_rows, 2))],
            "decimal": [Decimal(int(cents)) / 100 for cents in rng.integers(1, 9999, n_rows)],
            "user": [f"user{index}" for index in range(n_rows)],
        }
    )
    frame.loc[:9, ["text", "grade", "nullable", "nanoseconds", "zoned", "duration"]] = None
    return frame


@cache
def fit_households():
    z = sample_equicorrelated(np.random.default_rng(0), 1000, 4)
    frame = pd.DataFrame(
        {
            "children": np.digitize(z[:, 0], [0.4, 1.3, 1.9]),
            "income": np.exp(z[:, 1]),
            "owner": z[:, 2] > 0,
            "region": REGIONS[np.digitize(z[:, 3], [-0.7, 0, 0.7])],
        }
    )
    return frame, GMCM(random_state=0).fit(frame)


CONVERTERS = {
    "pandas": lambda frame: frame.set_axis(frame.index[::-1]),
    "pandas with Arrow": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "Arrow": pa.table,
}


def get_dtypes(table):
    return table.schema.types if isinstance(table, pa.Table) else list(table.dtypes)


@pytest.mark.parametrize("library", CONVERTERS)
def test_results_have_the_training_columns_and_dtypes(library):
    table = CONVERTERS[library](make_typed_frame())
    model = reload_model(GMCM(1, tol=1e-2, random_state=0).fit(table))
    imputed = [model.impute(table), *model.impute(table, n_draws=1, rng=0)]
    quantiles = model.inverse_transform(np.full((3, table.shape[1]), 0.3))
    for result in *imputed, quantiles, model.sample(50, rng=0), model.sample(0):
        assert type(result) is type(table)
        assert get_dtypes(result) == get_dtypes(table)
        assert nw.from_native(result).columns == list(make_typed_frame())
        assert not nw.from_native(result).null_count().to_numpy().any()
    for result in imputed:
        for original in nw.from_native(table).iter_columns():
            kept = nw.from_native(result)[original.name].filter(~original.is_null())
            assert kept.to_list() == original.drop_nulls().to_list()


def test_samples_are_multiples_of_each_resolution():
    frame = make_typed_frame()[["single", "tens", "zoned", "duration", "decimal"]]
    samples = GMCM(1, random_state=0).fit(frame).sample(500, rng=0)
    assert_array_equal(samples["single"], samples["single"].astype(float).round(1).astype("f4"))
    assert not (samples["tens"] % 10).any()
    assert not (samples["zoned"].dt.minute | samples["zoned"].dt.microsecond).any()
    assert not (samples["duration"].dt.total_seconds() % 60).any()
    assert not any(value % Decimal("0.01") for value in samples["decimal"])


@pytest.mark.parametrize("frequency", ["MS", "ME", "QS"])
def test_samples_keep_the_day_of_the_month(frequency):
    rng = np.random.default_rng(0)
    dates = rng.choice(pd.date_range("2015-01-01", periods=60, freq=frequency), 100)
    frame = pd.DataFrame({"date": dates, "amount": rng.normal(size=100).round(1)})
    frame.loc[0, "amount"] = 0.123456
    samples = GMCM(1, random_state=0).fit(frame).sample(300, rng=0)
    assert samples["date"].isin(pd.date_range("1990-01-01", "2050-01-01", freq=frequency)).all()
    assert_array_equal(samples["amount"], samples["amount"].round(1))


def test_samples_reproduce_the_dependence_between_types():
    frame, model = fit_households()
    samples = model.sample(20_000, rng=0)
    assert samples["children"].isin(range(4)).all()
    assert_allclose(samples.corr(numeric_only=True), frame.corr(numeric_only=True), atol=0.08)
    # A fraction of 250 rows has a standard error of 0.03, and the model smooths that noise.
    owners = [table.groupby("region")["owner"].mean() for table in (samples, frame)]
    assert_allclose(*owners, atol=0.07)


def test_numeric_frame_gives_arrays_unless_set_output_asks():
    frame = fit_households()[0][:100].drop(columns="region")
    model = GMCM(1, random_state=0).fit(frame)
    samples = model.sample(5, rng=0)
    assert type(samples) is type(model.impute(frame)) is np.ndarray
    expected = pd.DataFrame(samples, columns=frame.columns).astype(frame.dtypes)
    assert_frame_equal(model.set_output(transform="pandas").sample(5, rng=0), expected)
    assert_array_equal(model.set_output(transform="polars").sample(5, rng=0).to_numpy(), samples)


def test_declared_categories_of_an_array_keep_their_values():
    rng = np.random.default_rng(0)
    X = np.c_[rng.choice([7.0, 20.5, 300.0], 100), rng.normal(size=100)]
    samples = GMCM(1, categorical_features=[0], random_state=0).fit(X).sample(100, rng=0)
    assert samples.dtype == np.float64
    assert set(samples[:, 0]) == {7, 20.5, 300}


def test_retyped_level_matches_and_unseen_level_is_missing():
    frame, model = fit_households()
    rows = frame[:4]
    retyped = rows.assign(region=" " + rows["region"].str.upper())
    assert_array_equal(model.score_samples(retyped), model.score_samples(rows))
    with pytest.warns(UserWarning, match="'region'.*'overseas'"):
        scores = model.score_samples(rows.assign(region="overseas"))
    assert_array_equal(scores, model.score_samples(rows.assign(region=None)))
    with pytest.warns(UserWarning, match="'region'"):
        assert (model.impute(rows.assign(region="overseas"))["region"] == "overseas").all()


def test_identifiers_are_neither_modelled_nor_copied():
    frame = fit_households()[0][:200]
    with_names = frame.assign(name=[f"person{index}" for index in range(200)]).iloc[:, [0, 4, 1, 3]]
    without_names = with_names.drop(columns="name")
    model, expected = (GMCM(2, random_state=0).fit(table) for table in (with_names, without_names))
    assert_allclose(model.score_samples(with_names), expected.score_samples(without_names))
    names = model.sample(300, rng=0)["name"]
    assert names.is_unique
    assert not names.isin(with_names["name"]).any()
    assert "person" not in repr(model._table_schema.features[1].levels.values)
    with pytest.raises(ValueError, match=r"'name'.*identifiers"):
        model.conditional(with_names, "name")


def test_conditional_of_a_category_is_the_ratio_of_densities():
    frame, model = fit_households()
    rows = frame[:20].assign(children=np.nan, owner=np.nan)
    distribution = model.conditional(rows, "region")
    densities = np.exp([model.score_samples(rows.assign(region=level)) for level in REGIONS])
    expected = densities / densities.sum(axis=0)
    assert_allclose([distribution.pmf(level) for level in REGIONS], expected, rtol=1e-6)
    assert_array_equal(distribution.mode(), REGIONS[expected.argmax(axis=0)])
    assert_array_equal(model.impute(rows.assign(region=None))["region"], distribution.mode())


def test_metrics_take_a_numeric_target_of_a_mixed_frame():
    frame, model = fit_households()
    expected = model.conditional(frame[:20], "income").cdf(frame["income"][:20])
    assert_allclose(metrics.pit(model, frame[:20], target="income"), expected)
    with pytest.raises(TypeError, match="'region' is categorical"):
        metrics.pit(model, frame[:20], target="region")


def test_categorical_distribution():
    distribution = Categorical(["a", "b", 3], [[0.2, 0.8, 0], [0.5, 0, 0.5]])
    assert_allclose(distribution.logpdf(["b", "other"]), [np.log(0.8), -np.inf])
    assert_allclose(distribution[1].entropy(), np.log(2))
    assert_allclose((distribution.sample(5000, rng=0) == "a").mean(axis=0), [0.2, 0.5], atol=0.02)
    with pytest.raises(ValueError, match="sum to 1"):
        Categorical(["a", "b"], [[0.2, 0.2]])


def test_conditional_samples_have_the_gaussian_conditional_moments():
    rng = np.random.default_rng(0)
    X = sample_equicorrelated(rng, 3000, 4)
    X[:, 2:] += rng.normal(size=(3000, 1))
    draws = GMCM(1, random_state=0).fit(X).sample(20_000, given={0: 1.0, 1: 0.0}, rng=0)
    covariance, means = np.cov(X.T), X.mean(axis=0)
    slopes = np.linalg.solve(covariance[:2, :2], covariance[:2, 2:]).T
    assert (draws[:, :2] == [1, 0]).all()
    assert_allclose(draws[:, 2:].mean(0), means[2:] + slopes @ ([1, 0] - means[:2]), atol=0.04)
    expected = covariance[2:, 2:] - slopes @ covariance[:2, 2:]
    assert_allclose(np.cov(draws[:, 2:].T), expected, atol=0.06)


def test_every_form_of_given_has_the_same_result():
    frame, model = fit_households()
    expected = model.sample(20, given={"region": "east", "children": 1}, rng=0)
    assert expected.dtypes.equals(frame.dtypes)
    assert (expected["region"] == "east").all()
    row = [1, np.nan, None, "east"]
    one_row = pd.DataFrame([row], columns=frame.columns)
    for given in {3: "East", 0: 1.0}, row, one_row, one_row.iloc[0]:
        assert_frame_equal(model.sample(20, given=given, rng=0), expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"age": 3}, "given names the column 'age'"),
        ({"region": "overseas"}, "'overseas' in column 'region'.*levels"),
        ({"children": 1.5}, "'children'.*probability 0"),
        ({"children": -1}, "'children'.*probability 0"),
        ({"income": np.inf}, "'income'.*finite"),
        ({"income": "high"}, "'high' in column 'income'"),
        ({"income": [1, 2]}, "'income'"),
        ([1, 2], "row of 4 values"),
    ],
)
def test_invalid_condition_is_named(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_households()[1].sample(3, given=given)


def test_multiple_imputation_keeps_the_spread():
    rng = np.random.default_rng(0)
    complete = sample_equicorrelated(rng, 1500, 3)
    X = np.where(rng.random(complete.shape) < 0.3, np.nan, complete)
    model = GMCM(1, random_state=0).fit(X)
    draws = model.impute(X, n_draws=5, rng=0)
    assert draws.shape == (5, 1500, 3)
    assert_array_equal(np.where(np.isnan(X), np.nan, draws), np.tile(X, (5, 1, 1)))
    assert_allclose(np.cov(draws.reshape(-1, 3).T), np.cov(complete.T), atol=0.06)
    with pytest.raises(ValueError, match="n_draws"):
        model.impute(X, n_draws=0)
    pipeline = make_pipeline(GMCMImputer(1, random_state=0), LinearRegression())
    assert pipeline.fit(X, complete.sum(axis=1)).score(X, complete.sum(axis=1)) > 0.85
    assert_array_equal(pipeline[0].transform(X), model.impute(X))


def test_imputer_fills_a_constant_column_with_its_value():
    frame = fit_households()[0][:100].assign(year=2020.0, country="Chile")
    incomplete = frame.mask(np.eye(100, 6, dtype=bool) & ~frame.columns.isin(["owner"]))
    incomplete.loc[50, "year"] = 2021
    imputed = reload_model(GMCMImputer(1, random_state=0).fit(frame)).transform(incomplete)
    assert imputed.dtypes.equals(frame.dtypes)
    assert (imputed["country"] == "Chile").all()
    assert_array_equal(imputed["year"], incomplete["year"].fillna(2020))


def test_summary_reports_the_data_and_the_centres():
    rng = np.random.default_rng(0)
    is_large = rng.random(600) < 0.4
    sizes = np.where(is_large, 500, 100) + rng.normal(size=600)
    frame = pd.DataFrame({"size": sizes, "depth": 50 * is_large + rng.normal(size=600)})
    frame.loc[:59, "depth"] = np.nan
    model = GMCM(2, random_state=0).fit(frame)
    summary = model.summary()
    assert "10.0% of depth" in summary
    assert f"{model.bic(frame):,.1f}" in summary
    assert f"{model.score_samples(frame).sum():,.1f}" in summary
    centres = [float(text.split(",")[0]) for text in summary.split("size=")[1:]]
    labels = model.predict(frame)
    assert_allclose(centres, [np.median(sizes[labels == k]) for k in range(2)], atol=0.3)
    assert reload_model(model).summary() == summary
