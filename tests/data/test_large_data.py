"""Memory-mapped arrays of any dtype are read without being copied."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mdnreg import MDN, FixedKernelMDN
from mdnreg._mdn.fixed import defaults as fixed_defaults

SMALL_GRID = {"n_kernels": 12, "n_centers": 6, "basis_width": 1.0, "kernel_smoothness": 1.0}
MODELS = {
    "MDN": lambda: MDN(2, 7, n_networks=1, max_iter=64, tol=1e9, random_state=0),
    "early stopping": lambda: MDN(2, 3, regularization="early_stopping", tol=0.01, random_state=0),
    "FixedKernelMDN": lambda: FixedKernelMDN(**SMALL_GRID, period=50, random_state=0),
}


@pytest.fixture(autouse=True)
def _limit_memory_budgets(monkeypatch):
    """Make small datasets take the code paths of large ones."""
    monkeypatch.setattr("mdnreg._data.chunked_dataset.CHUNK_VALUES", 2**15)
    monkeypatch.setattr("mdnreg._data.chunked_dataset.CACHE_BYTES", 2**19)
    monkeypatch.setattr("mdnreg._data.dataset.CACHE_BYTES", 2**19)
    monkeypatch.setattr("mdnreg._mdn.defaults.MAX_DESCRIPTION_ROWS", 2000)
    monkeypatch.setattr("mdnreg._mdn.fixed.defaults.MAX_SCREENING_ROWS", 500)
    monkeypatch.setattr("mdnreg._mdn.adaptive.defaults.MAX_SAMPLED_VALUES", 0)


def make_memory_maps(directory, **arrays):
    for name, values in arrays.items():
        np.save(directory / name, values)
    return [np.load(directory / f"{name}.npy", mmap_mode="r") for name in arrays]


def make_data(n_rows, n_features):
    rng = np.random.default_rng(0)
    X = np.zeros((n_rows, n_features), np.float32)
    X[:, :2] = rng.normal(size=(n_rows, 2))
    return (
        X,
        (5 * X[:, 0] + rng.normal(0, 2, n_rows)).astype(np.int16),
        rng.integers(3, size=n_rows),
    )


@pytest.mark.parametrize("name", MODELS)
def test_dtypes_and_zero_weight_rows_do_not_change_fit(name, tmp_path):
    X, y, weights = make_data(30_000, 3)
    X[weights == 0, 1] = np.nan
    memory_maps = make_memory_maps(tmp_path, X=X, y=y, weights=weights.astype(np.uint8))
    X, y, weights = (array[weights > 0].astype(float) for array in (X, y, weights))
    model, expected = MODELS[name]().fit(*memory_maps), MODELS[name]().fit(X, y, weights)
    # Different blocks change the rounding, so the optimizer may stop at another point within `tol`.
    assert model.score(X, y) == pytest.approx(expected.score(X, y), abs=1e-5)
    assert_allclose(model.log_density(X, y), expected.log_density(X, y), atol=0.02)
    with pytest.warns(UserWarning, match="X column 1 has missing values"):
        model.predict(memory_maps[0])
    X_float32 = X.astype(np.float32)
    assert_array_equal(model.log_density(X_float32, y.astype(int)), model.log_density(X, y))
    assert_array_equal(model.predict(X_float32[:5000]), model.predict(X[:5000]))


@pytest.mark.parametrize("name", MODELS)
def test_fit_and_score_do_not_copy_data(name, tmp_path):
    X, y, weights = make_data(100_000, 100)
    X, y, weights = make_memory_maps(tmp_path, X=X, y=y, weights=weights)
    model = MODELS[name]().set_params(n_threads=1)
    tracemalloc.start()
    try:
        model.fit(X, y, weights).score(X, y, weights)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # A float64 copy of the rows with positive weight would be a third larger than X.
    assert peak_bytes < X.nbytes / 2


def test_few_full_passes_approximate_newton_fit(monkeypatch):
    X, y, _ = make_data(100_000, 2)
    monkeypatch.setattr(fixed_defaults, "INTERMEDIATE_SAMPLE_ROWS", 25_000)
    model = MODELS["FixedKernelMDN"]().fit(X, y)
    monkeypatch.setattr(fixed_defaults, "MAX_DIRECT_FIT_ROWS", len(X))
    expected = MODELS["FixedKernelMDN"]().fit(X, y)
    assert model.n_iter_ <= 2 * fixed_defaults.REFINEMENT_INTERVAL
    assert model.score(X, y) == pytest.approx(expected.score(X, y), abs=1e-3)
    assert model.log_evidence_ == pytest.approx(expected.log_evidence_, abs=1e-3 * len(X))


def test_nearly_constant_target_is_described_from_its_rare_values():
    X, _, _ = make_data(40_000, 2)
    y = np.zeros(len(X))
    y[[5, 20_010, 39_990]] = 7, 8, 9
    model = MODELS["MDN"]().fit(X, y)
    assert model.resolution_ == pytest.approx(1)
    assert np.isfinite(model.log_density(X, y)).all()
