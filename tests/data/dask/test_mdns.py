"""The two networks on Dask arrays, against the same rows in memory."""

import pickle
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError

from mdnreg import MDN, FixedKernelMDN, load, save
from mdnreg.datasets import make_inverse_sine
from tests.data.dask.cases import (
    MODELS,
    SMALL_GRID,
    assert_same_error,
    copy_with,
    fail_on_compute,
    make_unknown_length_array,
)

N_ROWS = 36_000
X, Y = make_inverse_sine(N_ROWS + 2000, rng=0)
X = np.c_[X, np.random.default_rng(1).normal(size=len(X))]
(X, X_TEST), (Y, Y_TEST) = np.split(X, [N_ROWS]), np.split(Y, [N_ROWS])
WEIGHTS = np.random.default_rng(2).integers(3, size=N_ROWS) * (np.arange(N_ROWS) >= 100)
# One chunk has no rows, and one has only zero-weight rows.
UNEVEN_CHUNKS = (100, 0, 9000, 1, 26_899)
QUASI_NEWTON_MODELS = {
    "early stopping": lambda: MDN(2, 3, regularization="early_stopping", tol=0.01, random_state=0),
    "bfgs": lambda: MDN(2, 3, regularization="evidence_bfgs", max_iter=16, tol=1e9, random_state=0),
    "fixed early stopping": lambda: FixedKernelMDN(
        **SMALL_GRID, regularization="early_stopping", tol=0.01, random_state=0
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def model_name(request):
    return request.param


@pytest.fixture(scope="module")
def fitted_model(model_name):
    return MODELS[model_name]().fit(X, Y, WEIGHTS)


def assert_same_model(model, expected):
    # A block's Hessian is summed in single precision, so the steps depend on the blocks.
    differences = model.log_density(X_TEST, Y_TEST) - expected.log_density(X_TEST, Y_TEST)
    assert abs(differences.mean()) < 1e-4
    assert_allclose(differences, 0, atol=0.01 if isinstance(model, FixedKernelMDN) else 1e-4)


ARGUMENTS = {
    "uneven": lambda: (
        da.from_array(X, chunks=(UNEVEN_CHUNKS, 1)),
        da.from_array(Y, chunks=7000),
        da.from_array(WEIGHTS, chunks=N_ROWS),
    ),
    "unknown": lambda: (
        make_unknown_length_array(X),
        make_unknown_length_array(Y[:, None], 9000),
        WEIGHTS,
    ),
    "numpy y": lambda: (da.from_array(X, chunks=(UNEVEN_CHUNKS, 2)), Y, WEIGHTS.tolist()),
    "numpy X": lambda: (X, da.from_array(Y, chunks=7000), make_unknown_length_array(WEIGHTS)),
}


@pytest.mark.parametrize("layout", ARGUMENTS)
def test_any_chunking_matches_in_memory_model_and_scores(model_name, fitted_model, layout):
    arguments = ARGUMENTS[layout]()
    assert_same_model(MODELS[model_name]().fit(*arguments), fitted_model)
    densities = fitted_model.log_density(*arguments[:2])
    assert isinstance(densities, da.Array)
    assert_allclose(densities.compute(), fitted_model.log_density(X, Y), rtol=1e-5, atol=1e-5)
    assert fitted_model.score(*arguments) == pytest.approx(fitted_model.score(X, Y, WEIGHTS))
    assert fitted_model.score(*arguments[:2]) == pytest.approx(fitted_model.score(X, Y))


@pytest.mark.parametrize("make_model", QUASI_NEWTON_MODELS.values(), ids=QUASI_NEWTON_MODELS)
def test_quasi_newton_methods_sum_over_chunks(make_model):
    assert_same_model(make_model().fit(*ARGUMENTS["uneven"]()), make_model().fit(X, Y, WEIGHTS))


def test_fitted_model_contains_no_dask_objects(model_name, fitted_model, tmp_path):
    model = MODELS[model_name]().fit(*ARGUMENTS["uneven"]())
    assert b"dask" not in pickle.dumps(model)
    assert not hasattr(model, "target_names_in_")
    save(model, tmp_path / "model")
    assert_same_model(load(tmp_path / "model"), fitted_model)


def test_predictions_are_lazy(fitted_model):
    with dask.config.set(scheduler=fail_on_compute):
        modes = fitted_model.predict(make_unknown_length_array(X_TEST, 300))
        densities = fitted_model.log_density(da.from_array(X_TEST, 300), da.from_array(Y_TEST, 700))
    assert_allclose(modes.compute(), fitted_model.predict(X_TEST), atol=1e-5)
    assert densities.chunks == ((300,) * 6 + (200,),)
    lazy = da.from_array(X_TEST, 300)
    assert_array_equal(
        *(fitted_model.predict_distribution(array).mean() for array in (lazy, X_TEST))
    )


def test_short_chunks_are_merged_and_computed_once(model_name, fitted_model, monkeypatch):
    monkeypatch.setattr("mdnreg._data.dask.chunking.MAX_SHORT_CHUNK_FRACTION", 0.25)
    monkeypatch.setattr("mdnreg._data.dask.dataset.MAX_PERSISTED_BYTES", X.nbytes + Y.nbytes)
    row_counts = []

    def read_chunk(chunk):
        row_counts.append(len(chunk))
        return chunk

    lazy = da.from_array(X, (1000, 2)).map_blocks(read_chunk, meta=X[:0])
    assert_same_model(MODELS[model_name]().fit(lazy, Y, WEIGHTS), fitted_model)
    assert sum(row_counts) == N_ROWS
    densities = fitted_model.log_density(lazy, Y)
    assert densities.chunks == ((32_000, 4000),)
    assert_allclose(densities.compute(), fitted_model.log_density(X, Y), rtol=1e-5, atol=1e-5)


def test_return_std_with_several_targets_and_feature_names():
    frame, targets = pd.DataFrame(X[:300], columns=["a", "b"]), np.c_[Y, X[:, 1] + Y][:300]
    model = MDN(n_networks=1, prediction="mean", random_state=0).fit(frame, targets)
    with pytest.warns(UserWarning, match="valid feature names") as caught:
        lazy = model.predict(da.from_array(X[:300], (70, 1)), return_std=True)
    assert len(caught) == 1
    assert [array.shape for array in lazy] == [(300, 2)] * 2
    assert_allclose(dask.compute(*lazy), model.predict(frame, return_std=True), rtol=1e-5)


INVALID_ARGUMENTS = {
    "infinite X": (copy_with(X, (20_000, 1), np.inf), Y, None),
    "infinite X of weight 0": (copy_with(X, (0, 1), -np.inf), Y, WEIGHTS),
    "complex X": (copy_with(X, 0, 1j), Y, None),
    "1-D X": (X[:, 0], Y, None),
    "empty X": (X[:0], Y[:0], None),
    "two rows": (X[:2], Y[:2], None),
    "no y": (X, None, None),
    "short y": (X, Y[1:], None),
    "missing y": (X, copy_with(Y, -1, np.nan), None),
    "constant y": (X, np.c_[Y, np.ones(N_ROWS)], None),
    "y constant in weighted rows": (X, WEIGHTS > 0, WEIGHTS),
    "short weights": (X, Y, WEIGHTS[1:]),
    "negative weight": (X, Y, copy_with(WEIGHTS, 15_000, -1.0)),
    "missing weight": (X, Y, copy_with(WEIGHTS, 15_000, np.nan)),
    "zero weights": (X, Y, np.zeros(N_ROWS)),
    "one dominant weight": (X, Y, copy_with(np.ones(N_ROWS), 15_000, 1e300)),
}


@pytest.mark.parametrize("arguments", INVALID_ARGUMENTS.values(), ids=INVALID_ARGUMENTS)
def test_invalid_training_data_raise_in_memory_errors(arguments):
    assert_same_error(MDN().fit, arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        INVALID_ARGUMENTS[key]
        for key in ("infinite X", "short y", "missing y", "negative weight", "zero weights")
    ]
    + [(X[:, :1], Y, None), (X, np.c_[Y, Y], None)],
)
def test_invalid_scoring_data_raise_in_memory_errors(fitted_model, arguments):
    assert_same_error(fitted_model.score, arguments)


def test_text_raises_and_first_missing_value_warns(fitted_model):
    with pytest.raises(TypeError, match="X column 0 must be an array of real numbers"):
        MDN().fit(da.from_array(np.full((50, 2), "a")), Y[:50])
    with pytest.warns(UserWarning, match="X column 0 has missing values"):
        fitted_model.score(da.from_array(copy_with(X[:50], (9, 0), np.nan)), Y[:50])


COUNTS, CAP = np.floor(np.exp(2 * Y)), 0.8
FLAGS = np.where(Y > CAP, 1.0, 0.0)
# The options, y, `censored` and the message. Each invalid row is unlikely to be in a sample.
INVALID_TARGETS = {
    "outside bounds": ({"bounds": (0, None)}, copy_with(COUNTS, 30_001, -2.5), None, r"y .*-2\.5"),
    "not a multiple": ({"discrete": True}, copy_with(COUNTS, 30_001, 2.5), None, r"y .*2\.5"),
    "invalid flag": ({}, Y, copy_with(FLAGS, 30_001, 2.0), "censored .*got 2 in row 30001"),
    "missing flag": ({}, Y, copy_with(FLAGS, 30_001, np.nan), "censored .*nan in row 30001"),
    "short flags": ({}, Y, FLAGS[1:], "censored must have the shape"),
    "all censored": ({}, Y, np.ones(N_ROWS), "censored leaves y"),
}


@pytest.mark.parametrize("case", INVALID_TARGETS)
def test_invalid_targets_raise_in_memory_errors(case):
    options, y, censored, message = INVALID_TARGETS[case]

    def fit_model(X, y, censored):
        MDN(**options, random_state=0).fit(X, y, censored=censored)

    with pytest.raises(ValueError, match=message):
        fit_model(X, y, censored)
    assert_same_error(fit_model, (X, y, censored))


@pytest.mark.parametrize("case", ["invalid flag", "short flags"])
def test_invalid_flags_in_scoring_raise_in_memory_errors(fitted_model, case):
    _, y, flags, _ = INVALID_TARGETS[case]
    assert_same_error(lambda X, y, flags: fitted_model.score(X, y, censored=flags), (X, y, flags))


@pytest.mark.parametrize(
    ("y", "censored"),
    [(COUNTS, None), (np.clip(Y, 0.2, CAP), FLAGS > 0)],
    ids=["counts", "point mass and censoring"],
)
def test_transformed_targets_match_in_memory_model(model_name, y, censored):
    lazy_X, lazy_y = da.from_array(X, (UNEVEN_CHUNKS, 1)), da.from_array(y, 7000)
    lazy_flags = None if censored is None else da.from_array(censored, 11_000)
    expected = MODELS[model_name]().fit(X, y, WEIGHTS, censored=censored)
    model = MODELS[model_name]().fit(lazy_X, lazy_y, WEIGHTS, censored=lazy_flags)
    score = model.score(X, y, censored=censored)
    assert score == pytest.approx(expected.score(X, y, censored=censored), abs=1e-4)
    for flags in censored, lazy_flags:
        assert model.score(lazy_X, lazy_y, censored=flags) == pytest.approx(score)
    assert model.score(X, y, censored=lazy_flags) == pytest.approx(score)
    with dask.config.set(scheduler=fail_on_compute):
        quantiles = model.predict_quantiles(da.from_array(X_TEST, 300), [0.1, 0.5, 0.9])
    assert quantiles.shape == (len(X_TEST), 3)
    assert_allclose(quantiles.compute(), model.predict_quantiles(X_TEST, [0.1, 0.5, 0.9]), 1e-5)


def test_score_accepts_huge_weights_and_rejects_empty_input(fitted_model):
    lazy, huge_weights = da.from_array(X_TEST, 700), np.full(len(X_TEST), 1e307)
    for array in (lazy, X_TEST):
        assert fitted_model.score(array, Y_TEST, huge_weights) == pytest.approx(
            fitted_model.score(X_TEST, Y_TEST)
        )
    with pytest.raises(ValueError, match="0 sample"):
        fitted_model.score(lazy[lazy[:, 0] > 9], Y_TEST[:0])


def test_unfitted_model_and_non_array_collections_raise():
    with pytest.raises(NotFittedError):
        MDN().predict(da.from_array(X))
    with pytest.raises(TypeError, match=r"X\.to_dask_array"):
        MDN().fit(dask.delayed(X), Y)


def test_dask_is_not_imported_without_a_dask_array():
    script = (
        "import sys, mdnreg; X, y = mdnreg.datasets.make_inverse_sine(50, rng=0);"
        "mdnreg.FixedKernelMDN().fit(X, y).score(X, y); sys.exit('dask' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
