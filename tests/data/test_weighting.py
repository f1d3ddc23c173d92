"""The effective sample size of weighted, duplicated, grouped and ordered rows."""

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy.signal import lfilter

from mdnreg import GMCM, DiffusionKDE
from mdnreg._data.chunked_dataset import ChunkedDataset
from mdnreg._data.column_ranges import make_training_dataset
from mdnreg._data.groups import encode_groups
from mdnreg._data.joint_dependence import apply_design_effects, estimate_serial_effect
from mdnreg._data.weighting import find_repeated_features, rescale_weights

N_ROWS = 2000
RNG = np.random.default_rng(0)
NORMAL = RNG.normal(size=(N_ROWS, 3))
IS_POSITIVE = RNG.random((N_ROWS, 1)) < 0.5
LEVELS = RNG.integers(40, size=N_ROWS)
BOOTSTRAP = RNG.integers(N_ROWS, size=N_ROWS)
SERIES = lfilter([1], [1, -0.98], NORMAL, axis=0)

CONTINUOUS_TABLES = {
    "one column": NORMAL[:, :1],
    "three columns": NORMAL,
    "rounded columns": NORMAL.round(2),
    "binary and continuous": np.c_[IS_POSITIVE, NORMAL[:, 0]],
    "missing values": np.where(IS_POSITIVE & [True, False, False], np.nan, NORMAL),
    "point mass": np.exp(NORMAL[:, :1]) * IS_POSITIVE,
    "joint point mass": np.exp(NORMAL) * IS_POSITIVE,
}
TIED_TABLES = {
    "rounded": NORMAL[:, :2].round(1),
    "logs of counts": np.log1p(RNG.geometric(0.02, (N_ROWS, 1))),
    "heaps": np.where(IS_POSITIVE, NORMAL[:, :1].round(1), NORMAL[:, :1]),
    "correlated ratings": (NORMAL[:, :1] + 0.5 * RNG.normal(size=(N_ROWS, 8))).round(),
    "attributes of levels": np.c_[NORMAL[LEVELS], RNG.poisson(2, N_ROWS)],
    "list prices": np.exp(NORMAL[RNG.geometric(0.05, N_ROWS), :1]),
}


def make_dataset(table, weights=None):
    weights = np.ones(len(table)) if weights is None else weights
    return ChunkedDataset.from_arrays(table, np.empty((len(table), 0)), weights)


def compute_size(table, weights=None, weight_type="auto"):
    return rescale_weights(make_dataset(table, weights), weight_type, "X").weight_sum


def compute_kish_size(weights):
    return weights.sum() ** 2 / (weights @ weights)


@pytest.mark.parametrize("name", CONTINUOUS_TABLES | TIED_TABLES)
def test_independent_rows_and_their_table_of_counts_keep_their_size(name):
    table = (CONTINUOUS_TABLES | TIED_TABLES)[name]
    assert compute_size(table) == N_ROWS
    assert compute_size(*np.unique(table, axis=0, return_counts=True)) == N_ROWS


@pytest.mark.parametrize("name", CONTINUOUS_TABLES)
def test_resampled_rows_have_the_size_of_their_counts(name):
    table = CONTINUOUS_TABLES[name]
    # With a point mass, the design effect is estimated from half of the rows.
    expected = pytest.approx(compute_kish_size(np.bincount(BOOTSTRAP)), rel=0.06)
    assert compute_size(table[BOOTSTRAP]) == expected
    assert compute_size(*np.unique(table[BOOTSTRAP], axis=0, return_counts=True)) == expected
    assert compute_size(np.tile(table, (5, 1))) == pytest.approx(N_ROWS, rel=0.01)
    assert compute_size(np.tile(table, (5, 1)), weight_type="frequency") == 5 * N_ROWS


@pytest.mark.parametrize("name", CONTINUOUS_TABLES | TIED_TABLES)
def test_integer_survey_weights_are_relative(name):
    weights = np.random.default_rng(1).integers(500, 1500, N_ROWS)
    actual = compute_size((CONTINUOUS_TABLES | TIED_TABLES)[name], weights)
    assert actual == pytest.approx(compute_kish_size(weights))


def test_relative_weight_type_overrides_a_table_of_counts():
    table, counts = np.unique(TIED_TABLES["rounded"], axis=0, return_counts=True)
    assert compute_size(table, counts, "relative") == pytest.approx(compute_kish_size(counts))


def test_many_copies_of_one_row_count_once():
    assert compute_size(NORMAL[np.r_[:N_ROWS, [5] * 500]]) == pytest.approx(N_ROWS)


def test_point_mass_keeps_its_probability_among_duplicates():
    values = CONTINUOUS_TABLES["point mass"][BOOTSTRAP]
    assert DiffusionKDE().fit(values).pmf([0.0]) == pytest.approx(np.mean(values == 0), abs=1e-3)


def test_large_dataset_is_tested_on_a_sample(monkeypatch):
    monkeypatch.setattr("mdnreg._data.weighting.MAX_TESTED_ROWS", 100)
    monkeypatch.setattr("mdnreg._data.weighting.SAMPLE_VALUES", 0)
    assert compute_size(np.tile(NORMAL, (5, 1))) == pytest.approx(N_ROWS, rel=0.1)
    assert compute_size(np.tile(NORMAL.round(), (5, 1))) == 5 * N_ROWS


def test_dask_chunks_give_the_same_weights():
    table, weights = SERIES[np.sort(BOOTSTRAP)], np.exp(NORMAL[:, 0]) * (LEVELS > 0)
    results = []
    for X in table, da.from_array(table, (700, 3)):
        dataset = rescale_weights(make_training_dataset(GMCM(), X, None, weights), "auto", "X")
        dataset = apply_design_effects(dataset, encode_groups(np.arange(N_ROWS) // 4, dataset))
        results.append(dataset.get_active_weights())
    np.testing.assert_allclose(*results, rtol=1e-6)


def test_repeated_feature_vectors_are_groups():
    assert_array_equal(
        find_repeated_features(make_dataset(NORMAL[LEVELS])), pd.factorize(LEVELS)[0]
    )
    for features in NORMAL, NORMAL[LEVELS % 10], NORMAL.round(), LEVELS[:, None] / 7:
        assert find_repeated_features(make_dataset(features)) is None


@pytest.mark.parametrize(
    "convert",
    [list, np.array, pd.Series, pd.Categorical, pl.Series, lambda x: [(label, 1) for label in x]],
)
def test_labels_of_any_type_give_the_same_codes(convert):
    dataset = make_dataset(NORMAL[:5], np.array([1, 0, 1, 1, 1]))
    assert_array_equal(encode_groups(convert(list("zbazc")), dataset), [0, 1, 0, 2])


@pytest.mark.parametrize(
    "groups",
    [
        [1.0, np.nan, 2.0],
        ["a", None, "b"],
        pd.array(["a", None, "b"], "string"),
        pd.Categorical([1, None, 2]),
        pl.Series([1, None, 2]),
        np.array(["2020", "NaT", "2021"], "M8[Y]"),
        np.ma.masked_equal([1, 0, 2], 0),
    ],
)
def test_null_label_raises(groups):
    with pytest.raises(ValueError, match=r"groups\[1\] is null"):
        encode_groups(groups, make_dataset(NORMAL[:3]))


def test_groups_count_once_if_their_rows_are_nearly_equal_and_fully_if_unrelated():
    values = NORMAL[LEVELS, 0] + 1e-3 * NORMAL[:, 1]
    assert DiffusionKDE().fit(values, groups=LEVELS).effective_sample_size_ == pytest.approx(
        40, 0.1
    )
    assert DiffusionKDE().fit(NORMAL[:, 0], groups=LEVELS).effective_sample_size_ == N_ROWS


def test_series_is_tempered_in_the_information_criteria():
    model = GMCM(1, marginals="ranks", random_state=0).fit(SERIES)
    size, penalty = model.effective_sample_size_, 2 * model.n_parameters_
    assert size < N_ROWS / 2
    assert "reduced by row order" in model.summary()
    deviance = -2 * size * model.copula_.logpdf(model.transform(SERIES)).mean()
    assert model.aic(SERIES) == pytest.approx(deviance + penalty, rel=1e-3)
    assert model.bic(SERIES) == pytest.approx(deviance + penalty / 2 * np.log(size), rel=1e-3)


@pytest.mark.parametrize("n_clusters", [2, 10, 40])
def test_sorted_rows_are_not_a_series(n_clusters):
    labels = LEVELS % n_clusters
    table = 10 * NORMAL[labels] + NORMAL[:, :1] + 0.01 * NORMAL
    rounded = table.round()
    for rows in (
        table,
        table[labels.argsort(kind="stable")],
        table[table[:, 0].argsort()],
        rounded[(-rounded[:, 1]).argsort(kind="stable")],
        rounded[np.lexsort(rounded.T)],
        table.repeat(3, axis=0),
    ):
        assert estimate_serial_effect(rows.T) == 1
