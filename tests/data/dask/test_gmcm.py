"""The GMCM on Dask arrays, against the same rows in memory."""

import pickle

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.base import clone

from mdnreg import GMCM, load, save
from tests.data.dask.cases import (
    assert_same_error,
    copy_with,
    fail_on_compute,
    make_two_clusters,
    make_unknown_length_array,
)

N_ROWS = 30_000
GAUSSIAN_MIXTURE = make_two_clusters(N_ROWS + 5000, 0)
SKEWED = np.exp(GAUSSIAN_MIXTURE / 2)
WITH_MISSING = np.where(
    np.random.default_rng(1).random(GAUSSIAN_MIXTURE.shape) < 0.2, np.nan, SKEWED
)
UNEVEN_CHUNKS = (100, 0, 9000, 1, 20_899)
TABLES = {
    "gaussian mixture": GAUSSIAN_MIXTURE,
    "skewed": SKEWED,
    "missing values": WITH_MISSING,
    "rounded and sorted": np.round(np.r_[SKEWED[SKEWED[:N_ROWS, 0].argsort()], SKEWED[N_ROWS:]], 1),
    "one column": SKEWED[:, :1],
}


def fit_in_memory(model, X, **arguments):
    """Fit a copy of `model` without the size limit that these tests set."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mdnreg._gmcm.defaults.MAX_IN_MEMORY_VALUES", np.inf)
        return clone(model).fit(X, **arguments)


def test_dask_array_that_fits_in_memory_gives_the_same_model():
    X, model = WITH_MISSING[:6000], GMCM(2, random_state=0)
    actual, expected = (fit_in_memory(model, array) for array in (da.from_array(X, 2500), X))
    assert_allclose(actual.score_samples(X), expected.score_samples(X), atol=1e-9)


@pytest.mark.parametrize("table_name", TABLES)
def test_held_out_likelihood_matches_in_memory_fit(table_name):
    X, X_test = np.split(TABLES[table_name], [N_ROWS])
    weights = np.random.default_rng(2).integers(3, size=N_ROWS) * (np.arange(N_ROWS) >= 100)
    model = GMCM(2, random_state=0).fit(da.from_array(X, (UNEVEN_CHUNKS, 2)), sample_weight=weights)
    expected = fit_in_memory(model, X, sample_weight=weights)
    # The margins are fitted to only 4,000 rows, which also costs about 0.015 nats in memory.
    assert model.score(X_test) == pytest.approx(expected.score(X_test), abs=0.025)


@pytest.mark.parametrize(
    "marginals", [[stats.norm(0, 1)] * 3, "auto"], ids=["copula", "gaussian mixture"]
)
def test_final_optimization_uses_all_rows(marginals):
    X = GAUSSIAN_MIXTURE[:N_ROWS] / 2
    model = GMCM(2, marginals=marginals, tol=1e-8, random_state=0)
    model, expected = model.fit(make_unknown_length_array(X, 8000)), fit_in_memory(model, X)
    assert model.is_gaussian_mixture_ == (marginals == "auto")
    # A fit to the sample alone would score about 2e-3 lower.
    assert model.score(X) == pytest.approx(expected.score(X), abs=1e-5)


def test_margins_cover_rows_outside_sample():
    X = np.c_[SKEWED[:N_ROWS, :2], np.zeros(N_ROWS), np.full(N_ROWS, np.nan)]
    X[[7, 20_001], 2], X[[3, 9001, 17_002, 29_003], 3] = 1, [1, 2, 4, 8]
    model = GMCM(1, marginals={0: stats.uniform}, random_state=0).fit(da.from_array(X, 8000))
    assert np.isfinite(model.score_samples(X)).all()


def test_duplicate_column_does_not_affect_other_columns():
    X = SKEWED[:N_ROWS, [0, 1, 2, 0]]
    model = GMCM(2, random_state=0).fit(da.from_array(X, 8000))
    expected = GMCM(2, random_state=0).fit(da.from_array(X[:, :3], 8000))
    without_duplicate = copy_with(X, (slice(None), 3), np.nan)
    assert model.score(without_duplicate) == pytest.approx(expected.score(X[:, :3]), abs=0.005)


@pytest.fixture(scope="module")
def fitted_model():
    return GMCM(random_state=0).fit(da.from_array(WITH_MISSING[:N_ROWS], 8000))


@pytest.mark.parametrize(
    "method",
    [
        "score_samples",
        "anomaly_score",
        "predict",
        "predict_proba",
        "cdf",
        "ccdf",
        "conditional_cdf",
        "inverse_rosenblatt",
        "transform",
        "inverse_transform",
        "impute",
    ],
)
def test_row_wise_methods_are_lazy(fitted_model, method):
    X = (
        WITH_MISSING[N_ROWS : N_ROWS + 200]
        if not method.startswith("inverse")
        else stats.norm.cdf(GAUSSIAN_MIXTURE[:200] / 2)
    )
    with dask.config.set(scheduler=fail_on_compute):
        lazy = getattr(fitted_model, method)(make_unknown_length_array(X, (70, 2)))
    expected = getattr(fitted_model, method)(X)
    assert (lazy.dtype, lazy.shape[1:]) == (expected.dtype, expected.shape[1:])
    assert_allclose(lazy.compute(), expected, atol=1e-3 if method in ("cdf", "ccdf") else 1e-9)


def test_other_methods_are_eager(fitted_model, tmp_path):
    X = WITH_MISSING[N_ROWS:]
    lazy = make_unknown_length_array(X, 2000)
    for method in (fitted_model.score, fitted_model.aic, fitted_model.bic):
        assert method(lazy) == pytest.approx(method(X))
    assert_allclose(*(fitted_model.conditional(array, 0).median() for array in (lazy, X)))
    with pytest.raises(ValueError, match="0 sample"):
        fitted_model.score(lazy[lazy[:, 0] < 0])
    assert b"dask" not in pickle.dumps(fitted_model)
    save(fitted_model, tmp_path / "model")
    assert load(tmp_path / "model").score(X) == fitted_model.score(X)


@pytest.mark.parametrize(
    "arguments",
    [
        (copy_with(GAUSSIAN_MIXTURE, (20_000, 1), np.inf),),
        (copy_with(GAUSSIAN_MIXTURE, (slice(None), 2), 1.0),),
        (copy_with(GAUSSIAN_MIXTURE, (slice(None), 1), np.nan),),
        (copy_with(GAUSSIAN_MIXTURE, slice(2, None), np.nan),),
        (GAUSSIAN_MIXTURE * [1, 1e-307, 1],),
        (GAUSSIAN_MIXTURE, None, -np.ones(len(GAUSSIAN_MIXTURE))),
    ],
)
def test_invalid_data_raise_in_memory_errors(arguments):
    assert_same_error(GMCM().fit, arguments)


def test_large_numpy_array_is_fitted_in_chunks():
    X, X_test = np.split(WITH_MISSING.astype(np.float32), [N_ROWS])
    model, expected = (GMCM(2, random_state=0).fit(array) for array in (X, da.from_array(X, 8000)))
    assert model.score(X_test) == pytest.approx(expected.score(X_test), abs=1e-6)
